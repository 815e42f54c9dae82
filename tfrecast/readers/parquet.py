"""The source for Parquet files. A `FileRange`'s `start` and `end` are row indexes."""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import pyarrow as pa

from tfrecast.codec.key_presence import KeyTracker
from tfrecast.codec.parser import Key
from tfrecast.readers.base import FileRange, FileSummary, ReadLog, RecordMap
from tfrecast.readers.discovery import InputFile
from tfrecast.readers.parquet_batches import read_row_group, resize_batches
from tfrecast.readers.parquet_block import ColumnSelection, ParquetBlock
from tfrecast.readers.parquet_file import DamagedFileError, ParquetFile, has_parquet_magic
from tfrecast.schema.schema import Schema
from tfrecast.sizes import Sizes
from tfrecast.storage.registry import StorageRegistry

# A range that starts inside a row group reads all the preceding rows of the group. If a group
# exceeds `spacing` by this factor, spilling is faster.
_MAX_GROUP_SPACING_RATIO = 4


def is_parquet(stores: StorageRegistry, file: InputFile) -> bool:
    """Checks only the leading magic number, so a truncated file matches too."""
    storage = stores.get_storage(file.path)
    return file.size > 0 and has_parquet_magic(bytes(storage.read_bytes(file.path, 0, 8)))


@dataclass(frozen=True)
class ParquetSource:
    stores: StorageRegistry
    sizes: Sizes
    # A footer does not reveal damaged pages, so its row counts are then unusable for planning.
    allow_damaged: bool = False

    def read_blocks(
        self, ranges: Iterable[FileRange], log: ReadLog, skip_damage: bool, schema: Schema | None
    ) -> Iterator[ParquetBlock]:
        for file_range in ranges:
            summary = log.files.setdefault(file_range.path, FileSummary("parquet"))
            row = file_range.first_record + file_range.skip_count
            try:
                file = self.open_file(file_range.path)
                selection = ColumnSelection.from_file(file, schema)
                if schema is not None:
                    _record_keys(selection, schema, log)
                batches = self._read_batches(file, file_range, selection, log)
                for batch in resize_batches(batches, self.sizes.block):
                    summary.records += len(batch)
                    yield ParquetBlock(file_range.path, row, batch, selection, schema)
                    row += len(batch)
            except DamagedFileError as damage:
                error = replace(damage.error, file=file_range.path, record_index=row)
                log.damage_errors.append(error)
                if not skip_damage:
                    return

    def _read_batches(
        self, file: ParquetFile, file_range: FileRange, selection: ColumnSelection, log: ReadLog
    ) -> Iterator[pa.RecordBatch]:
        offsets = file.row_offsets
        first, row_count = file_range.first_record + file_range.skip_count, offsets[-1]
        end = row_count if file_range.end is None else file_range.end
        if file_range.max_records is not None:
            end = min(end, first + file_range.max_records)
        for group_index in range(bisect_right(offsets, first) - 1, bisect_left(offsets, end)):
            row = offsets[group_index]
            for batch in read_row_group(file, group_index, selection.projected, self.sizes):
                selected = batch[max(first - row, 0) : end - row]
                row += len(batch)
                if len(selected):
                    log.bytes_read += file.stream.size * len(selected) // row_count
                    yield selected
                if row >= end and end < offsets[group_index + 1]:
                    return

    def split_file(self, file: InputFile, offsets: list[int], speculate: bool) -> list[FileRange]:
        try:
            parquet_file = self.open_file(file.path)
        except DamagedFileError:
            return [FileRange(file.path)]
        ends = list(accumulate(group.total_byte_size for group in parquet_file.row_groups))
        targets = (ends[-1] * offset / file.size for offset in offsets if ends)
        rows = parquet_file.row_offsets
        split_rows = {rows[min(bisect_left(ends, target) + 1, len(ends))] for target in targets}
        if self.allow_damaged:
            # The range with the first damage must be the last, so that no later row is read.
            end = self._find_damage(parquet_file, max(split_rows - {rows[-1]}, default=0))
            split_rows = {row for row in split_rows if row <= end}
        bounds = pairwise(sorted({0, *split_rows, rows[-1]}))
        return [FileRange(file.path, a, b, a) for a, b in bounds] or [FileRange(file.path)]

    def _find_damage(self, file: ParquetFile, end_row: int) -> int:
        """Returns the first row of the first damaged row group before `end_row`, or `end_row`."""
        columns = ColumnSelection.from_file(file, None).projected
        for index in range(bisect_left(file.row_offsets, end_row)):
            try:
                batches = read_row_group(file, index, columns, self.sizes)
                deque(resize_batches(batches, self.sizes.block), maxlen=0)
            except DamagedFileError:
                return file.row_offsets[index]
        return end_row

    def map_records(
        self, file: InputFile, spacing: int, local_copy: str | None = None
    ) -> RecordMap | None:
        if self.allow_damaged:
            return None
        try:
            parquet_file = self.open_file(file.path)
        except DamagedFileError:
            return None
        max_rows = _MAX_GROUP_SPACING_RATIO * spacing * parquet_file.row_offsets[-1] / file.size
        if any(group.num_rows > max_rows for group in parquet_file.row_groups):
            return None
        return RecordMap(parquet_file.row_offsets, parquet_file.row_offsets)

    def open_file(self, path: str) -> ParquetFile:
        return ParquetFile(self.stores.get_storage(path), path)


def _record_keys(selection: ColumnSelection, schema: Schema, log: ReadLog) -> None:
    tracker = KeyTracker(schema, log.keys)
    for feature in schema.features:
        if feature.name in selection.matched:
            tracker.record_declared(feature)
    for name in selection.ignored:
        tracker.record_ignored(Key(name, False))
