"""Spill files, through which rows reach their shard without passing through a Beam shuffle.

    | chunk | chunk | ... | index: the directory, bucket, rows, start and size of each chunk |

A chunk is packed rows or an Arrow IPC batch, and the index is such a batch. One file holds every
directory and bucket that its writer produced, so the file count grows with the writer count,
not with writers times shards.
"""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa

from tfrecast.kernels.memory import Array, allocate_array, as_bytes, concat_ranges
from tfrecast.output.row_packing import PackedRows, RowPacker, has_integer_lists
from tfrecast.output.sink import ROOT_DIRECTORY, OutputBatch
from tfrecast.output.staging import StagedFile, StagingDirectory
from tfrecast.sizes import Sizes
from tfrecast.storage.base import Writable, get_basename, translate_os_errors
from tfrecast.storage.checksum import ChecksumWriter

INDEX_SCHEMA = pa.schema(
    [("folder", pa.string()), *((name, pa.int64()) for name in ("bucket", "rows", "start", "size"))]
)
# A row's offset, size and sort index, and their copies during the sort.
_ROW_OVERHEAD_BYTES = 48


def estimate_memory(rows: int, size: int) -> int:
    """Returns the memory needed to reorder `rows` packed rows of `size` bytes in total."""
    return size + _ROW_OVERHEAD_BYTES * rows


def is_ipc_chunk(directory: str, is_shuffled: bool, schema: pa.Schema) -> bool:
    """Whether chunks are Arrow batches, since packing would neither sort nor shrink the rows."""
    keeps_order = directory == ROOT_DIRECTORY and not is_shuffled
    return keeps_order and not any(map(has_integer_lists, schema.types))


class SpillFile(NamedTuple):
    """Small, since a large shuffle's tasks name millions of these."""

    # Relative to the staging directory.
    name: str
    index_start: int
    size: int


class Spill(NamedTuple):
    staged: StagedFile
    index_start: int
    directories: list[str]
    # With a row for each of `directories` and a column for each bucket.
    rows: Array
    sizes: Array

    @property
    def file(self) -> SpillFile:
        return SpillFile(get_basename(self.staged.path), self.index_start, self.staged.bytes)


class BucketSampler(NamedTuple):
    """Assigns each row uniformly at random to one of `bucket_count` buckets of its directory."""

    bucket_count: int
    rng: np.random.Generator


@contextmanager
def open_scratch_file(staging: StagingDirectory) -> Iterator[IO[bytes]]:
    """Yields an anonymous file on the worker's disk, which is freed even after a kill."""
    directory = staging.get_path() if staging.storage.is_local else tempfile.gettempdir()
    with translate_os_errors(directory), tempfile.TemporaryFile(dir=directory) as file:
        yield file


@contextmanager
def open_spill(
    staging: StagingDirectory, sizes: Sizes, sampler: BucketSampler | None
) -> Iterator[SpillWriter]:
    path = staging.generate_path("spill")
    with ExitStack() as stack:
        is_local = staging.storage.is_local
        scratch = None if is_local else stack.enter_context(open_scratch_file(staging))
        file = stack.enter_context(staging.storage.create_file(path))
        yield SpillWriter(path, file, sizes, sampler, scratch)


class SpillWriter:
    """Preserves the row order within each directory and bucket.

    With `scratch`, buffers chunks in that file and writes them sorted by bucket, so that reading a
    bucket from an object store takes one request. The chunks are identical either way.
    """

    def __init__(
        self,
        path: str,
        file: Writable,
        sizes: Sizes,
        sampler: BucketSampler | None = None,
        scratch: IO[bytes] | None = None,
    ) -> None:
        self._path, self._file, self._sizes = path, ChecksumWriter(file), sizes
        self._sampler, self._bucket_count = sampler, sampler.bucket_count if sampler else 1
        self._scratch = scratch
        # The index of each directory seen so far.
        self.directories: dict[str, int] = {}
        # Tables of slot, rows, start and size; slot = directory index * bucket count + bucket.
        self._chunks, self._scratch_chunks = [np.zeros((0, 4), np.int64)], list[Array]()
        self._buffer = allocate_array(0)
        # The slots, starts and sizes of the rows in the buffer.
        self._buffered: list[tuple[Array, Array, Array]] = []
        self._used_bytes = self._row_count = 0

    def write_batch(self, batch: OutputBatch) -> None:
        directories = batch.assignment.directories if batch.assignment else [ROOT_DIRECTORY]
        first_slots = self._get_first_slots(directories)
        if directories == [ROOT_DIRECTORY] and is_ipc_chunk(
            ROOT_DIRECTORY, self._sampler is not None, batch.data.schema
        ):
            message = batch.data.serialize()
            chunk = first_slots[0], len(batch), self._file.size, len(message)
            self._chunks.append(np.array([chunk], np.int64))
            self._file.write(message)
            return
        packer = RowPacker(batch.data)
        start = self._reserve_bytes(len(batch), packer.size)
        _, starts, sizes = packer.pack_rows(self._buffer, start)
        indexes = batch.assignment.indexes if batch.assignment else 0
        self._buffer_rows(first_slots[indexes], starts, sizes)
        if not batch.assignment and not self._sampler:
            # No sort is needed, so write the rows while they are in the CPU cache.
            self._scratch = None
            self._flush_buffer()

    def write_packed_rows(self, rows: PackedRows, directory: str) -> None:
        """`rows` must be contiguous in their buffer."""
        for data, starts, sizes in rows.split_by_size(self._sizes.block):
            first, size = int(starts[0]), int(sizes.sum())
            start = self._reserve_bytes(len(starts), size)
            self._buffer[start : start + size] = data[first : first + size]
            first_slot = self._get_first_slots([directory])[0]
            self._buffer_rows(first_slot, starts + (start - first), sizes)

    def finish_spill(self) -> Spill:
        self._flush_buffer()
        self._drain_scratch()
        self._buffer, directories = allocate_array(0), list(self.directories)
        slots, rows, starts, sizes = np.concatenate(self._chunks).T
        indexes, buckets = np.divmod(slots, self._bucket_count)
        columns = [pa.array(directories, pa.string()).take(indexes), buckets, rows, starts, sizes]
        index_start = self._file.size
        self._file.write(pa.record_batch(columns, INDEX_SCHEMA).serialize())
        slot_count = len(directories) * self._bucket_count
        totals = (np.bincount(slots, weights, slot_count) for weights in (rows, sizes))
        tables = (total.astype(np.int64).reshape(-1, self._bucket_count) for total in totals)
        staged = StagedFile(self._path, int(rows.sum()), self._file.size, self._file.checksum)
        return Spill(staged, index_start, directories, *tables)

    def _get_first_slots(self, directories: list[str]) -> Array:
        indexes = [self.directories.setdefault(d, len(self.directories)) for d in directories]
        return np.array(indexes, np.int32) * self._bucket_count

    def _reserve_bytes(self, rows: int, size: int) -> int:
        """Reserves `size` bytes of the buffer for `rows` rows, and returns their offset."""
        required_bytes = estimate_memory(self._row_count + rows, self._used_bytes + size)
        if required_bytes > self._sizes.spill_buffer:
            self._flush_buffer()
        if size > len(self._buffer):
            self._buffer = allocate_array(max(size, self._sizes.spill_buffer))
        self._used_bytes, self._row_count = self._used_bytes + size, self._row_count + rows
        return self._used_bytes - size

    def _buffer_rows(self, first_slots: Array, starts: Array, sizes: Array) -> None:
        # With a dtype narrower than int32, NumPy's random values would depend on batch boundaries.
        buckets = np.zeros(len(starts), np.int32)
        if self._sampler:
            rng = self._sampler.rng
            buckets = rng.integers(self._bucket_count, size=len(starts), dtype=np.int32)
        self._buffered.append((first_slots + buckets, starts, sizes))

    def _flush_buffer(self) -> None:
        if not self._buffered:
            return
        slots, starts, sizes = map(np.concatenate, zip(*self._buffered, strict=True))
        self._buffered, self._used_bytes, self._row_count = [], 0, 0
        counts = np.bincount(slots)
        filled = np.flatnonzero(counts)
        totals = np.bincount(slots, sizes).astype(np.int64)[filled]
        first = self._scratch.tell() if self._scratch else self._file.size
        chunks = np.column_stack([filled, counts[filled], first + totals.cumsum() - totals, totals])
        (self._scratch_chunks if self._scratch else self._chunks).append(chunks)
        # NumPy sorts narrow integers by radix.
        order = np.argsort(slots.astype(np.min_scalar_type(len(counts))), kind="stable")
        rows = PackedRows(as_bytes(self._buffer), starts, sizes).take_rows(order)
        for part in rows.split_by_size(self._sizes.block // 4):
            (self._scratch or self._file).write(concat_ranges(*part).data)
        if self._scratch and self._scratch.tell() >= self._sizes.max_task:
            self._drain_scratch()

    def _drain_scratch(self) -> None:
        if not self._scratch or not self._scratch_chunks:
            return
        self._scratch.flush()
        chunks, self._scratch_chunks = np.concatenate(self._scratch_chunks), []
        self._chunks.append(chunks := chunks[np.argsort(chunks[:, 0], kind="stable")])
        for chunk in chunks:
            start, size, chunk[2] = int(chunk[2]), int(chunk[3]), self._file.size
            for offset in range(start, start + size, self._sizes.block):
                part = min(self._sizes.block, start + size - offset)
                self._file.write(os.pread(self._scratch.fileno(), part, offset))
        self._scratch.seek(0)
