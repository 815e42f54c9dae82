"""Selects rows of conformed columns, in any order."""

import numpy as np

from tfrecast.codec.flat_column import FlatColumn, nest_rows, to_offsets
from tfrecast.kernels.memory import Array, as_bytes, concat_ranges


def take_rows(column: FlatColumn, rows: Array) -> FlatColumn:
    """Returns the given `rows` of `column`. Tensors keep their dimensions, even if empty."""
    cells, record_offsets = rows, None
    if column.record_offsets is not None:
        cells, record_offsets = _expand_ranges(column.record_offsets, rows)
    if column.nesting is not None:
        taken = _take_ragged(column, column.nesting.offsets, cells)
    elif column.offsets is None:
        taken = _take_scalars(column, cells)
    else:
        taken = _take_lists(column, cells)
    taken.record_offsets, taken.origin = record_offsets, column.origin
    if column.present is not None:
        taken.present = column.present.take(cells)
    if column.dims is not None:
        taken.dims = column.dims[cells]
    return taken


def _expand_ranges(offsets: Array, indexes: Array) -> tuple[Array, Array]:
    """Returns the item indexes of the ranges of `offsets` at `indexes`, and their new offsets."""
    starts, counts = _get_ranges(offsets, indexes)
    taken = to_offsets(counts)
    return np.repeat(starts - taken[:-1], counts) + np.arange(taken[-1]), taken


def _take_ragged(column: FlatColumn, levels: tuple[Array, ...], indexes: Array) -> FlatColumn:
    taken = []
    for offsets in levels:
        indexes, level = _expand_ranges(offsets, indexes)
        taken.append(level)
    return nest_rows(take_rows(column.get_rows(), indexes), taken, None, None)


def _take_scalars(column: FlatColumn, cells: Array) -> FlatColumn:
    if column.string_offsets is None:
        return FlatColumn(column.values.take(cells))
    starts, sizes = _get_ranges(column.string_offsets, cells)
    return FlatColumn(_join_ranges(column.values, starts, sizes), to_offsets(sizes))


def _take_lists(column: FlatColumn, cells: Array) -> FlatColumn:
    starts, counts = _get_ranges(column.get_offsets(), cells)
    if column.string_offsets is None:
        return FlatColumn(_join_ranges(column.values, starts, counts), offsets=to_offsets(counts))
    first_bytes = column.string_offsets.take(starts)
    byte_counts = column.string_offsets[starts + counts] - first_bytes
    text = _join_ranges(column.values, first_bytes, byte_counts)
    sizes = _join_ranges(np.diff(column.string_offsets), starts, counts)
    return FlatColumn(text, to_offsets(sizes), to_offsets(counts))


def _get_ranges(offsets: Array, indexes: Array) -> tuple[Array, Array]:
    """Returns the start and the length of the ranges of `offsets` at `indexes`."""
    starts = offsets.take(indexes)
    return starts, offsets[1:].take(indexes) - starts


def _join_ranges(values: Array, starts: Array, counts: Array) -> Array:
    width = np.int64(values.itemsize)
    return concat_ranges(as_bytes(values), starts * width, counts * width).view(values.dtype)
