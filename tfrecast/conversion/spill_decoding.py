"""Decodes spilled rows into batches, in their final order and in bounded memory."""

import os
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tfrecast.conversion.buckets import Bucket, make_sampler, plan_scattered_buckets
from tfrecast.conversion.sharding import ShardRun
from tfrecast.output.row_packing import PackedRows, unpack_rows
from tfrecast.output.spill_reader import SpillChunk, SpillReader, group_by_memory
from tfrecast.output.spills import SpillWriter, is_ipc_chunk, open_scratch_file
from tfrecast.output.staging import SignalPoller, StagingDirectory
from tfrecast.sizes import Sizes
from tfrecast.storage.local import LocalStorage

Batches = Iterator[pa.RecordBatch]


@dataclass(frozen=True)
class SpillDecoder:
    """In each method, `rows` counts from the first row of the first bucket or chunk."""

    staging: StagingDirectory
    sizes: Sizes
    schema: pa.Schema
    signals: SignalPoller

    def read_batches(self, reader: SpillReader, run: ShardRun, seed: int | None) -> Batches:
        buckets, first = [b for b, _ in run.sources], run.sources[0][1].start if run.sources else 0
        rows = range(first, first + sum(run.shard_rows))
        if is_ipc_chunk(run.directory, seed is not None, self.schema):
            return self._read_batch_spills(reader, _list_chunks(reader, buckets), rows)
        if seed is None:
            return self._read_ordered(reader, _list_chunks(reader, buckets), rows)
        return self._read_shuffled(reader, buckets, rows, seed)

    def _read_batch_spills(
        self, reader: SpillReader, chunks: list[SpillChunk], rows: range
    ) -> Batches:
        for group, group_rows in group_by_memory(chunks, rows, self.sizes.batch_read_size):
            table = pa.Table.from_batches(reader.read_batches(group, self.schema))
            table = table.slice(group_rows.start, len(group_rows))
            # A writer's cost for each small batch would outweigh its rows.
            is_fragmented = table.nbytes < len(group) * self.sizes.block // 8
            yield from (table.combine_chunks() if is_fragmented else table).to_batches()
            del table

    def _read_ordered(self, reader: SpillReader, chunks: list[SpillChunk], rows: range) -> Batches:
        for group, group_rows in group_by_memory(chunks, rows, self.sizes.max_bucket):
            selection = slice(group_rows.start, group_rows.stop)
            yield from self._unpack_rows(reader.load_rows(group).take_rows(selection))

    def _read_shuffled(
        self, reader: SpillReader, buckets: list[Bucket], rows: range, seed: int
    ) -> Batches:
        for group, group_rows in group_by_memory(buckets, rows, self.sizes.max_bucket):
            if group[0].exceeds_limit(self.sizes.max_bucket):
                yield from self._read_through_disk(reader, group[0], group_rows, seed)
            else:
                yield from self._unpack_rows(_permute_rows(reader, group, group_rows, seed))

    def _read_through_disk(
        self, reader: SpillReader, bucket: Bucket, rows: range, seed: int
    ) -> Batches:
        """Scatters a bucket that is too large for memory over a worker-local file."""
        bucket_count = bucket.get_fanout(self.sizes.max_bucket)
        scatter = make_sampler(seed, bucket.directory, bucket.index_path, 0, bucket_count)
        with open_scratch_file(self.staging) as file:
            writer = SpillWriter("scratch", file, self.sizes, scatter)
            chunks = _list_chunks(reader, [bucket])
            for group, _ in group_by_memory(chunks, None, self.sizes.max_bucket):
                self.signals.check_running()
                writer.write_packed_rows(reader.load_rows(group), bucket.directory)
            buckets = plan_scattered_buckets([writer.finish_spill()], bucket.index_path)
            file.flush()
            local = SpillReader(
                lambda _, start, size: os.pread(file.fileno(), size, start),
                LocalStorage(),
                [(bucket.directory, index) for index in range(bucket_count)],
            )
            yield from self._read_shuffled(local, buckets[bucket.directory], rows, seed)

    def _unpack_rows(self, rows: PackedRows) -> Batches:
        return (unpack_rows(part, self.schema) for part in rows.split_by_size(self.sizes.block))


def _list_chunks(reader: SpillReader, buckets: list[Bucket]) -> list[SpillChunk]:
    return [c for b in buckets for c in reader.list_chunks(b.files, b.directory, b.index_path[-1])]


def _permute_rows(reader: SpillReader, buckets: list[Bucket], rows: range, seed: int) -> PackedRows:
    offsets = np.cumsum([0, *(bucket.rows for bucket in buckets[:-1])])
    pairs = zip(buckets, offsets, strict=True)
    order = np.concatenate([bucket.make_permutation(seed) + offset for bucket, offset in pairs])
    return reader.load_rows(_list_chunks(reader, buckets)).take_rows(order[rows.start : rows.stop])
