"""Reads buckets from spill files, in as few requests as their chunks allow."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfrecast.errors import StorageError
from tfrecast.kernels.memory import allocate_array, as_bytes
from tfrecast.kernels.packing import PADDING, find_rows
from tfrecast.output.row_packing import PackedRows
from tfrecast.output.spills import INDEX_SCHEMA, SpillFile, estimate_memory
from tfrecast.output.staging import StagingDirectory
from tfrecast.storage.base import Bytes, Storage

# Takes a file name, an offset and a size.
ReadRange = Callable[[str, int, int], Bytes]


class SpillChunk(NamedTuple):
    name: str
    start: int
    size: int
    rows: int


class _Sized(Protocol):
    """A chunk or a bucket."""

    @property
    def rows(self) -> int: ...

    @property
    def size(self) -> int: ...


class SpillReader:
    """Reads the buckets of one task, and each file's index only once."""

    def __init__(
        self, read_range: ReadRange, storage: Storage, buckets: Iterable[tuple[str, int]]
    ) -> None:
        """`buckets` holds pairs of a directory and a bucket index."""
        self._read_bytes, self._map_requests = read_range, storage.map_requests
        self._buckets = set(buckets)
        self._indexes: dict[str, dict[tuple[str, int], list[SpillChunk]]] = {}

    @staticmethod
    def from_staging(staging: StagingDirectory, buckets: Iterable[tuple[str, int]]) -> SpillReader:
        storage, directory = staging.storage, staging.get_path("")

        def read_range(name: str, start: int, size: int) -> Bytes:
            return storage.read_bytes(directory + name, start, size)

        return SpillReader(read_range, storage, buckets)

    def list_chunks(self, files: list[SpillFile], directory: str, bucket: int) -> list[SpillChunk]:
        """Returns the chunks of `bucket` in `directory`, in write order."""
        if unread := [file for file in files if file.name not in self._indexes]:
            self._map_requests(self._read_index, unread)
        return [c for file in files for c in self._indexes[file.name].get((directory, bucket), ())]

    def load_rows(self, chunks: list[SpillChunk]) -> PackedRows:
        """Returns the packed rows of `chunks`, concatenated."""
        *offsets, size = accumulate((chunk.size for chunk in chunks), initial=0)
        *first_rows, rows = accumulate((chunk.rows for chunk in chunks), initial=0)
        data, starts = allocate_array(size + PADDING), allocate_array(rows, np.int64)

        def store_chunk(index: int, content: memoryview) -> None:
            chunk, offset, row = chunks[index], offsets[index], first_rows[index]
            data.data[offset : offset + chunk.size] = content
            if not find_rows(data, offset, offset + chunk.size, starts[row : row + chunk.rows]):
                raise _make_corruption_error(chunk.name)

        self._fetch_chunks(chunks, store_chunk)
        return PackedRows(as_bytes(data), starts, np.diff(starts, append=size))

    def read_batches(self, chunks: list[SpillChunk], schema: pa.Schema) -> list[pa.RecordBatch]:
        """Returns the batches of `chunks`, which must be Arrow IPC messages."""
        contents: dict[int, memoryview] = {}
        self._fetch_chunks(chunks, contents.__setitem__)
        messages = (pa.py_buffer(contents[index]) for index in range(len(chunks)))
        return [pa.ipc.read_record_batch(message, schema) for message in messages]

    def _fetch_chunks(
        self, chunks: list[SpillChunk], on_chunk: Callable[[int, memoryview], None]
    ) -> None:
        """Calls `on_chunk` with each chunk's index and bytes. Adjacent chunks share a request."""
        requests: list[list[int]] = []
        end = None
        for index in sorted(range(len(chunks)), key=chunks.__getitem__):
            name, start, size, _ = chunks[index]
            if (name, start) != end:
                requests.append([])
            requests[-1].append(index)
            end = name, start + size

        def fetch_group(indexes: list[int]) -> None:
            first, last = chunks[indexes[0]], chunks[indexes[-1]]
            rest = self._read_range(first.name, first.start, last.start + last.size)
            for index in indexes:
                on_chunk(index, rest[: chunks[index].size])
                rest = rest[chunks[index].size :]

        self._map_requests(fetch_group, requests)

    def _read_range(self, name: str, start: int, end: int) -> memoryview:
        fetched = memoryview(self._read_bytes(name, start, end - start))
        if len(fetched) != end - start:
            raise _make_corruption_error(name)
        return fetched

    def _read_index(self, file: SpillFile) -> None:
        message = pa.py_buffer(self._read_range(file.name, file.index_start, file.size))
        index = pa.ipc.read_record_batch(message, INDEX_SCHEMA)
        directories, buckets = map(pa.array, zip(*self._buckets, strict=True))
        in_directories = pc.is_in(index["folder"], directories)
        index = index.filter(pc.and_(in_directories, pc.is_in(index["bucket"], buckets)))
        chunks = self._indexes[file.name] = defaultdict(list)
        for directory, bucket, rows, start, size in zip(*index.to_pydict().values(), strict=True):
            chunks[directory, bucket].append(SpillChunk(file.name, start, size, rows))


def group_by_memory[Part: _Sized](
    parts: list[Part], rows: range | None, max_bytes: int
) -> Iterator[tuple[list[Part], range]]:
    """Yields consecutive `parts` that fit `max_bytes` of memory, or a single larger part.

    Each group comes with its part of `rows`, relative to the group. Omits parts outside `rows`.
    """
    low, high = (rows.start, rows.stop) if rows is not None else (0, sum(p.rows for p in parts))
    group: list[Part] = []
    first = end = used_bytes = 0
    for part in parts:
        if end >= high:
            break
        memory = estimate_memory(part.rows, part.size)
        if group and used_bytes + memory > max_bytes:
            yield group, range(max(low - first, 0), end - first)
            group, first, used_bytes = [], end, 0
        end += part.rows
        if end > low:
            group.append(part)
            used_bytes += memory
        else:
            first = end
    if group:
        yield group, range(max(low - first, 0), min(high, end) - first)


def _make_corruption_error(name: str) -> StorageError:
    message = f"the staged file {name} did not read back as it was written"
    return StorageError(message, "check the storage; nothing was published, so run again")
