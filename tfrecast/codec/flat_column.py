"""A column's values in flat arrays: the representation for checks, casts and encoding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from tfrecast.kernels.memory import Array, as_bytes, concat_ranges, insert_pattern
from tfrecast.schema.feature import Encoding, Feature


def to_offsets(counts: Array, dtype: DTypeLike = np.int32) -> Array:
    offsets = np.zeros(len(counts) + 1, dtype)
    np.cumsum(counts, out=offsets[1:])
    return offsets


def find_ranges(offsets: Array, indexes: Array) -> Array:
    """Returns, for each of `indexes`, the index of the range of `offsets` that contains it."""
    return np.searchsorted(offsets, indexes, side="right") - 1


class Nesting(NamedTuple):
    """The partition of a ragged feature's cells into rows. An absent cell has no rows."""

    # Per outer axis, the offsets of its lists into the next axis, or into the rows.
    offsets: tuple[Array, ...]
    # The `offsets` and `dims` of the rows, as `FlatColumn` defines them for cells.
    row_offsets: Array | None
    dims: Array | None

    def get_first_rows(self) -> Array:
        """Returns the index of each cell's first row."""
        return reduce(lambda starts, offsets: offsets[starts], self.offsets)


@dataclass(slots=True)
class FlatColumn:
    """A cell is the content of one Feature: a record's value, or one step of its feature list."""

    # Numbers, or the bytes of all the strings.
    values: Array
    string_offsets: Array | None = None
    # Offsets of the cells into the values. None means one slot per cell, even an absent one.
    offsets: Array | None = None
    # None means that all cells are present.
    present: Array | None = None
    # Offsets of the records into the cells. None means one cell per record.
    record_offsets: Array | None = None
    # Each cell's shape, if the source stores one, as floats; NaN is an unknown size.
    dims: Array | None = None
    # The stored encoding, if the values were decoded directly from a record.
    origin: Encoding | None = None
    # Replaces `dims` for a ragged feature.
    nesting: Nesting | None = None

    def __len__(self) -> int:
        if self.offsets is not None:
            return len(self.offsets) - 1
        return len(self.values) if self.string_offsets is None else len(self.string_offsets) - 1

    def get_presence(self) -> Array:
        return np.ones(len(self), np.bool_) if self.present is None else self.present

    def get_offsets(self) -> Array:
        return np.arange(len(self) + 1, dtype=np.int32) if self.offsets is None else self.offsets

    def get_counts(self) -> Array:
        return np.diff(self.get_offsets())

    def get_rows(self) -> FlatColumn:
        """Returns the rows of a ragged feature, one cell per row."""
        assert self.nesting is not None
        _, offsets, dims = self.nesting
        return FlatColumn(self.values, self.string_offsets, offsets, dims=dims, origin=self.origin)

    def to_lists(self) -> FlatColumn:
        """Returns the same cells with `offsets` set, and no slots for absent cells."""
        if self.offsets is not None:
            return self
        if self.present is None:
            return replace(self, offsets=self.get_offsets())
        return self.take_values(np.flatnonzero(self.present), to_offsets(self.present))

    def take_values(self, indexes: Array, offsets: Array) -> FlatColumn:
        if self.string_offsets is None:
            return replace(self, values=self.values[indexes], offsets=offsets)
        sizes = np.diff(self.string_offsets)[indexes]
        values = concat_ranges(as_bytes(self.values), self.string_offsets[indexes], sizes)
        return replace(self, values=values, string_offsets=to_offsets(sizes), offsets=offsets)

    def extend_cells(self, cells: Array, repeats: Array, pattern: tuple) -> FlatColumn:
        """Appends `pattern` to each of `cells`, as many times as `repeats` specifies."""
        positions, counts = self.get_offsets()[cells + 1], self.get_counts()
        counts[cells] += repeats * len(pattern)
        if self.string_offsets is None:
            fill = np.array(pattern, self.values.dtype)
            values = insert_pattern(self.values, positions, repeats, fill)
            return replace(self, values=values, offsets=to_offsets(counts))
        text = as_bytes(b"".join(pattern))
        sizes = np.array([len(value) for value in pattern], np.int32)
        values = insert_pattern(self.values, self.string_offsets[positions], repeats, text)
        sizes = insert_pattern(np.diff(self.string_offsets), positions, repeats, sizes)
        offsets = to_offsets(counts)
        return replace(self, values=values, string_offsets=to_offsets(sizes), offsets=offsets)

    def get_shapes(self, feature: Feature) -> Array:
        """Returns the dimensions of each cell, which must conform to `feature`; 0 if absent."""
        if self.dims is not None:
            return np.nan_to_num(self.dims).astype(np.int64)
        if len(feature.shape) == 1:
            return self.get_counts().astype(np.int64)[:, None]
        return self.get_presence()[:, None] * np.array(feature.sizes, np.int64)


def nest_rows(
    rows: FlatColumn, offsets: Sequence[Array], present: Array | None, record_offsets: Array | None
) -> FlatColumn:
    """Groups `rows` into cells by `offsets`, which has one array per outer axis."""
    nesting = Nesting(tuple(offsets), rows.offsets, rows.dims)
    first_rows = nesting.get_first_rows()
    return replace(
        rows,
        offsets=first_rows if rows.offsets is None else rows.offsets[first_rows],
        present=present,
        record_offsets=record_offsets,
        dims=None,
        nesting=nesting,
    )
