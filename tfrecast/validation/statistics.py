"""Immutable, mergeable statistics of columns, tables and splits, computed for each block."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import numpy as np

from tfrecast.codec.flat_column import FlatColumn
from tfrecast.codec.rows import Rows
from tfrecast.codec.take import take_rows
from tfrecast.kernels import counting
from tfrecast.kernels.counting import FLOAT, SIGNED, UNSIGNED, Counts
from tfrecast.kernels.hashing import as_read_only
from tfrecast.kernels.memory import Array, as_bytes
from tfrecast.operations.partitioner import PartitionAssignment
from tfrecast.schema.feature import Feature
from tfrecast.validation.distribution import Distribution
from tfrecast.validation.frequencies import Frequencies

_NO_SPLIT = ""
_BOUND_BYTES = 256
# Counting takes up to 56 bytes for each value.
_CHUNK_VALUES = 1 << 20


class Mergeable(Protocol):
    def merge_with(self, other: Self) -> Self: ...


def merge_optional[T: Mergeable](first: T | None, second: T | None) -> T | None:
    """None represents an empty input."""
    if first is None or second is None:
        return second if first is None else first
    return first.merge_with(second)


class NumericStatistics(NamedTuple):
    """Covers finite values only."""

    distribution: Distribution
    frequencies: Frequencies

    def merge_with(self, other: NumericStatistics) -> NumericStatistics:
        distribution = self.distribution.merge_with(other.distribution)
        return NumericStatistics(distribution, self.frequencies.merge_with(other.frequencies))


class TextStatistics(NamedTuple):
    # Both bounds are truncated to `_BOUND_BYTES`.
    minimum: bytes
    maximum: bytes
    sizes: Distribution
    frequencies: Frequencies

    def merge_with(self, other: TextStatistics) -> TextStatistics:
        return TextStatistics(
            min(self.minimum, other.minimum),
            max(self.maximum, other.maximum),
            self.sizes.merge_with(other.sizes),
            self.frequencies.merge_with(other.frequencies),
        )


class ColumnStatistics(NamedTuple):
    # Null rows, or the null steps of a sequence, whose rows are never null.
    null_count: int = 0
    lengths: Distribution | None = None
    texts: TextStatistics | None = None
    numbers: NumericStatistics | None = None
    nan_count: int = 0
    negative_infinities: int = 0
    positive_infinities: int = 0

    @staticmethod
    def from_column(column: FlatColumn, feature: Feature) -> ColumnStatistics:
        present = column.present
        null_count = 0 if present is None else len(present) - int(np.count_nonzero(present))
        lengths = _profile_lengths(column, feature)
        if column.offsets is None:
            items, mask = slice(0, len(column)), present if null_count else None
        else:
            items, mask = slice(column.offsets.item(0), column.offsets.item(-1)), None
        statistics = ColumnStatistics(null_count, lengths)
        for start in range(items.start, items.stop, _CHUNK_VALUES):
            chunk = slice(start, min(start + _CHUNK_VALUES, items.stop))
            statistics = statistics.merge_with(_profile_values(column, chunk, mask))
        return statistics

    def merge_with(self, other: ColumnStatistics) -> ColumnStatistics:
        return ColumnStatistics(
            self.null_count + other.null_count,
            merge_optional(self.lengths, other.lengths),
            merge_optional(self.texts, other.texts),
            merge_optional(self.numbers, other.numbers),
            self.nan_count + other.nan_count,
            self.negative_infinities + other.negative_infinities,
            self.positive_infinities + other.positive_infinities,
        )


def _profile_values(column: FlatColumn, items: slice, present: Array | None) -> ColumnStatistics:
    mask = None if present is None else present[items]
    if column.string_offsets is not None:
        offsets = column.string_offsets[items.start : items.stop + 1]
        return ColumnStatistics(texts=_profile_texts(column.values, offsets, mask))
    values = column.values[items] if mask is None else column.values[items].compress(mask)
    if values.dtype.kind == "f":
        return ColumnStatistics(0, None, None, *_profile_floats(values))
    return ColumnStatistics(numbers=_profile_integers(values))


def _profile_lengths(column: FlatColumn, feature: Feature) -> Distribution | None:
    """Returns the length distribution of the outermost list of each non-null row."""
    if column.record_offsets is not None:
        return _profile_sizes(np.diff(column.record_offsets))
    if not feature.shape:
        return None
    nesting = column.nesting
    lengths = np.diff(nesting.offsets[0]) if nesting else column.get_shapes(feature)[:, 0]
    return _profile_sizes(lengths if column.present is None else lengths[column.present])


def _profile_sizes(sizes: Array) -> Distribution | None:
    sizes = sizes.astype(np.int64, copy=False)
    return Distribution.from_counts(counting.count_integers(sizes), SIGNED) if len(sizes) else None


def _profile_texts(data: Array, offsets: Array, present: Array | None) -> TextStatistics | None:
    data, offsets = as_bytes(data), as_read_only(offsets)
    texts = counting.count_texts(data, offsets, present)
    if (sizes := _profile_sizes(texts.sizes)) is None:
        return None
    minimum, maximum = counting.find_text_bounds(data, offsets, texts.items, _BOUND_BYTES)
    return TextStatistics(minimum, maximum, sizes, Frequencies.from_texts(texts, data, offsets))


def _profile_numbers(distinct: Counts, kind: int) -> NumericStatistics:
    distribution = Distribution.from_counts(distinct, kind)
    return NumericStatistics(distribution, Frequencies.from_numbers(distinct))


def _profile_integers(values: Array) -> NumericStatistics | None:
    if not len(values):
        return None
    distinct = counting.count_integers(values.view(np.uint8) if values.dtype == bool else values)
    return _profile_numbers(distinct, UNSIGNED if values.dtype == np.uint64 else SIGNED)


def _profile_floats(values: Array) -> tuple[NumericStatistics | None, int, int, int]:
    """Returns statistics of the finite `values`, and the counts of NaN, -inf and inf."""
    sorted_values = np.sort(values.astype(np.float32) if values.dtype == np.float16 else values)
    boundaries = np.array([np.finfo(sorted_values.dtype).min, np.inf, np.nan], sorted_values.dtype)
    start, end, first_nan = sorted_values.searchsorted(boundaries).tolist()
    finite = sorted_values[start:end]
    statistics = _profile_numbers(counting.count_sorted(finite), FLOAT) if len(finite) else None
    return statistics, len(values) - first_nan, start, first_nan - end


class TableStatistics(NamedTuple):
    row_count: int
    # One for each feature of the rows' schema.
    columns: tuple[ColumnStatistics, ...]

    def merge_with(self, other: TableStatistics) -> TableStatistics:
        columns = map(ColumnStatistics.merge_with, self.columns, other.columns, strict=True)
        return TableStatistics(self.row_count + other.row_count, tuple(columns))


class Statistics(NamedTuple):
    splits: dict[str, TableStatistics]

    def merge_with(self, other: Statistics) -> Statistics:
        splits = dict(self.splits)
        for name, table in other.splits.items():
            splits[name] = splits[name].merge_with(table) if name in splits else table
        return Statistics(splits)


@dataclass(frozen=True)
class Profiler:
    """Computes statistics for a `RecordProcessor`."""

    # Whether the first component of a row's output directory is its split.
    has_splits: bool

    def profile_rows(self, rows: Rows, assignment: PartitionAssignment | None) -> Statistics:
        if assignment is None or not self.has_splits:
            return Statistics({_NO_SPLIT: _profile_table(rows)})
        split_names = [directory.partition("/")[0] for directory in assignment.directories]
        names, split_indexes = np.unique(split_names, return_inverse=True)
        splits, tables = split_indexes[assignment.indexes], {}
        for index, name in enumerate(names.tolist()):
            if len(indexes := np.flatnonzero(splits == index)):
                tables[name] = _profile_table(rows, indexes)
        return Statistics(tables)


def _profile_table(rows: Rows, indexes: Array | None = None) -> TableStatistics:
    """Profiles the rows at `indexes`, or all rows."""
    columns, row_count = rows.columns, rows.count
    if indexes is not None and len(indexes) < row_count:
        columns, row_count = [take_rows(column, indexes) for column in columns], len(indexes)
    statistics = map(ColumnStatistics.from_column, columns, rows.schema.features, strict=True)
    return TableStatistics(row_count, tuple(statistics))
