"""One side of a comparison: read completely once, then again in files with unmatched rows."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tfrecast.codec.take_batch import take_rows
from tfrecast.conversion.processor import RecordProcessor, process_records
from tfrecast.errors import DataError
from tfrecast.formatting import format_count
from tfrecast.kernels.memory import Array
from tfrecast.limits import MIB
from tfrecast.output.sink import OutputBatch
from tfrecast.readers.base import FileRange
from tfrecast.readers.discovery import InputFile
from tfrecast.storage.registry import StorageRegistry
from tfrecast.validation import dataset_checks
from tfrecast.validation.dataset_checks import ErrorPolicy
from tfrecast.validation.metrics import ReadMetrics
from tfrecast.validation.scan import Scan

# Limits memory: each digest is temporarily a Python object, far larger than a small row.
_MAX_ROWS = 100_000
_BYTES_PER_COLUMN = 32 * 1024
_MAX_CONCAT_BYTES = 12 * MIB


class IndexedRows(NamedTuple):
    data: pa.RecordBatch
    # Zero-based row indexes in the complete dataset, in input order.
    indexes: Array
    split: str | None

    def iter_slices(self, size: int) -> Iterator[IndexedRows]:
        for start in range(0, len(self.indexes), size):
            indexes = self.indexes[start : start + size]
            yield IndexedRows(self.data.slice(start, size), indexes, self.split)


@dataclass
class Dataset:
    path: str
    # Describes the source of the schema, for the result.
    schema_origin: str
    # Feature lists that must be in every row, since an absent one is read as an empty one.
    never_null: tuple[str, ...]
    # It neither filters nor routes rows, so each record is one row.
    processor: RecordProcessor
    files: list[InputFile]
    stores: StorageRegistry
    thread_count: int
    _metrics: ReadMetrics = field(default_factory=ReadMetrics)

    def read_all_rows(self) -> Iterator[IndexedRows]:
        """Raises at the end if any record was invalid. Call it once, before any other method."""
        ranges = [FileRange(file.path) for file in self.files]
        scan = Scan(ranges, ErrorPolicy(), thread_count=self.thread_count, metrics=self._metrics)
        yield from _index_rows(process_records(self.processor, scan), 0)
        self.check_input()
        for name in self.never_null:
            if null_count := self._metrics.counts[name, "absent_lists"]:
                raise DataError(
                    f"it is null in {format_count(null_count, 'row')}, but is a feature list",
                    "to read nulls as empty, pass this side's schema as --schema_a or --schema_b",
                    "missing",
                    name,
                    self.path,
                )

    def check_input(self) -> None:
        """Raises if a record was invalid, or if a file has changed since it was listed."""
        metrics, schema = self._metrics, self.processor.schema
        dataset_checks.check_read_result(self.files, self.stores, metrics, ErrorPolicy(), schema)

    @property
    def row_count(self) -> int:
        return self._metrics.records_read

    def read_rows_at(self, index_chunks: Iterator[Array]) -> Iterator[IndexedRows]:
        """Yields the rows at `index_chunks`, which are arrays of ascending row indexes."""
        pending = _IndexQueue(index_chunks)
        for file, start, end in self._get_row_ranges():
            if not pending.has_any_below(end):
                continue
            scan = Scan([FileRange(file.path)], ErrorPolicy(), thread_count=self.thread_count)
            for rows in _index_rows(process_records(self.processor, scan), start):
                indexes = pending.take_below(rows.indexes[-1] + 1)
                if len(indexes) == len(rows.indexes):
                    yield rows
                elif len(indexes):
                    data = take_rows(rows.data, indexes - rows.indexes[0])
                    yield IndexedRows(data, indexes, rows.split)
                if not pending.has_any_below(end):
                    break
            else:
                self.check_input()
                dataset_checks.check_records([file], scan.metrics, scan.policy)

    def locate_row(self, index: int) -> tuple[str, int]:
        """Returns the file that holds row `index`, and the row's record index in that file."""
        ranges = self._get_row_ranges()
        return next((file.path, index - start) for file, start, end in ranges if index < end)

    def _get_row_ranges(self) -> Iterator[tuple[InputFile, int, int]]:
        file_logs = self._metrics.log.files
        counts = (file_logs[f.path].records if f.path in file_logs else 0 for f in self.files)
        bounds = list(accumulate(counts, initial=0))
        return zip(self.files, bounds, bounds[1:], strict=False)


def _index_rows(batches: Iterator[OutputBatch], start: int) -> Iterator[IndexedRows]:
    groups = groupby(batches, lambda b: b.assignment.directories[0] if b.assignment else None)
    for split, split_batches in groups:
        for data in _concat_batches(batch.data for batch in split_batches):
            rows = IndexedRows(data, np.arange(start, start + len(data)), split)
            yield from rows.iter_slices(_MAX_ROWS)
            start += len(data)


def _concat_batches(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Concatenates short batches to amortize the per-column overhead of wide rows."""
    for first in batches:
        buffered, size = [first], first.get_total_buffer_size()
        min_size = min(first.num_columns * _BYTES_PER_COLUMN, _MAX_CONCAT_BYTES)
        while size < min_size and (batch := next(batches, None)) is not None:
            buffered.append(batch)
            size += batch.get_total_buffer_size()
        yield pa.concat_batches(buffered) if len(buffered) > 1 else first


class _IndexQueue:
    """A queue of ascending row indexes that holds one chunk in memory."""

    def __init__(self, chunks: Iterator[Array]) -> None:
        self._chunks = chunks
        self._buffer = np.empty(0, np.int64)

    def has_any_below(self, end: int) -> bool:
        while not len(self._buffer) and (chunk := next(self._chunks, None)) is not None:
            self._buffer = chunk
        return bool(len(self._buffer) and self._buffer[0] < end)

    def take_below(self, end: int) -> Array:
        chunks = [np.empty(0, np.int64)]
        while self.has_any_below(end):
            below, self._buffer = np.split(self._buffer, [np.searchsorted(self._buffer, end)])
            chunks.append(below)
        return np.concatenate(chunks)
