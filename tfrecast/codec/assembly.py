"""Assembles the features that a record stores by rows or under several keys.

row_lengths   2 0 1        [[a, b], [], [c]], where a, b and c are rows
shape_key     1 2 2 2 0 3  a is 1 x 2, b is 2 x 2 and c is 0 x 3
key           a b c        concatenated, or one bytes value per row
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise

import numpy as np

from tfrecast.codec import hints
from tfrecast.codec.flat_column import FlatColumn, nest_rows, to_offsets
from tfrecast.codec.raw_and_tensors import unpack_cells
from tfrecast.codec.validation_result import Checker, Reason
from tfrecast.formatting import format_count, quote_text
from tfrecast.kernels.memory import Array
from tfrecast.limits import MAX_RECORD_BYTES
from tfrecast.schema.feature import VARIABLE, Encoding

# More values than any record can contain. Counts are clamped to it to prevent overflow.
_MAX_VALUE_COUNT = 2 * MAX_RECORD_BYTES
_KEYS_HINT = "check the schema's keys, their order and the shape, or fix the record at its source"


def assemble_feature(
    data: Array, stored: FlatColumn, sizes: Mapping[str, FlatColumn], checker: Checker
) -> FlatColumn | None:
    """Returns the cells built from the values in `stored` and the size columns in `sizes`.

    Each step relies on the preceding checks, so this returns None at the first violation.
    """
    feature, violations = checker.feature, checker.result.violations
    for key, column in sizes.items():
        _check_sizes(key, column, stored, checker)
    if violations:
        return None
    present = np.any([column.get_presence() for column in (stored, *sizes.values())], axis=0)
    row_counts = _count_rows(stored, sizes, present, checker)
    if violations:
        return None
    first_rows, dims = to_offsets(row_counts, np.int64), None
    if feature.shape_key is not None:
        dims = sizes[feature.shape_key].values.reshape(-1, len(feature.row.shape)).astype(float)
    read_rows = _unpack_rows if feature.is_by_rows else _split_rows
    rows = read_rows(data, stored, first_rows, dims, checker)
    if violations:
        return None
    if feature.row_lengths:
        lengths = [sizes[key] for key in feature.row_lengths]
        offsets = [lengths[0].get_offsets(), *(to_offsets(level.values) for level in lengths)]
    else:
        offsets = [first_rows.astype(np.int32)]
    cells = nest_rows(rows, offsets, present, stored.record_offsets)
    if feature.is_ragged:
        return cells
    if dims is not None:
        cells.dims = np.zeros((len(cells), dims.shape[1]))
        cells.dims[present] = dims
    # Unlike empty raw bytes, an empty list of rows is missing where the shape is fixed.
    return replace(cells, nesting=None, origin=None if feature.is_by_rows else rows.origin)


def _check_sizes(key: str, sizes: FlatColumn, stored: FlatColumn, checker: Checker) -> None:
    if sizes.record_offsets is not None and stored.record_offsets is not None:
        step_counts, expected = np.diff(sizes.record_offsets), np.diff(stored.record_offsets)
        record_checker = Checker(checker.feature, checker.result)
        _check_counts(expected, checker.feature.key, step_counts, key, record_checker, "step")

    def explain_row(index: int) -> tuple[str, str]:
        return f"{quote_text(key)} contains the invalid size {sizes.values[index]}", _KEYS_HINT

    invalid = np.flatnonzero((sizes.values < 0) | (sizes.values > MAX_RECORD_BYTES))
    checker = replace(checker, record_offsets=sizes.record_offsets)
    checker.fail_values(Reason.WRONG_SHAPE, sizes, invalid, explain_row)


def _count_rows(
    stored: FlatColumn, sizes: Mapping[str, FlatColumn], present: Array, checker: Checker
) -> Array:
    """Returns the row count of each cell, and checks that all keys agree on it."""
    feature = checker.feature
    for outer, inner in pairwise(feature.row_lengths):
        expected = _sum_ranges(sizes[outer].values, sizes[outer].get_offsets())
        _check_counts(expected, outer, sizes[inner].get_counts(), inner, checker)
    for key, copy in zip(feature.row_lengths, feature.shape_row_lengths, strict=False):
        _check_copy(sizes[key], key, sizes[copy], copy, checker)
    if feature.row_lengths:
        count_key = feature.row_lengths[-1]
        row_counts = _sum_ranges(sizes[count_key].values, sizes[count_key].get_offsets())
        if feature.is_by_rows:
            _check_counts(row_counts, count_key, stored.get_counts(), feature.key, checker)
    else:
        count_key = feature.key
        row_counts = (stored.get_counts() if feature.is_by_rows else present).astype(np.int64)
    if feature.shape_key is not None:
        expected, dims = row_counts * len(feature.row.shape), sizes[feature.shape_key]
        _check_counts(expected, count_key, dims.get_counts(), feature.shape_key, checker)
    return row_counts


def _check_copy(
    lengths: FlatColumn, key: str, copy: FlatColumn, copy_key: str, checker: Checker
) -> None:
    if not np.array_equal(lengths.get_counts(), copy.get_counts()):
        _check_counts(lengths.get_counts(), key, copy.get_counts(), copy_key, checker)
        return
    differs = _sum_ranges(lengths.values != copy.values, lengths.get_offsets()) > 0
    message = f"{quote_text(key)} and {quote_text(copy_key)} contain different lengths"
    checker.fail_cells(Reason.WRONG_SHAPE, differs, lambda cell: (message, _KEYS_HINT))


def _unpack_rows(
    data: Array, ranges: FlatColumn, first_rows: Array, dims: Array | None, checker: Checker
) -> FlatColumn:
    """Returns the rows of a feature that stores one bytes value per row."""
    row, row_checker = checker.feature.row, checker.make_row_checker(first_rows)
    rows = unpack_cells(data, FlatColumn(ranges.values), row_checker)
    if dims is not None:
        expected = _count_values(dims)
        _check_counts(expected, str(row.shape_key), rows.get_counts(), row.key, row_checker)
    elif row.fixed_count:
        mismatched = rows.get_counts() != row.fixed_count
        row_checker.fail_cells(Reason.WRONG_SHAPE, mismatched, hints.explain_shape(row, rows))
    return replace(rows, offsets=rows.offsets if row.shape else None, present=None, dims=dims)


def _split_rows(
    data: Array, stored: FlatColumn, first_rows: Array, dims: Array | None, checker: Checker
) -> FlatColumn:
    """Returns the rows of concatenated values. They are valid only if there are no violations."""
    feature, row = checker.feature, checker.feature.row
    if feature.row_lengths:
        checker = replace(checker, feature=replace(row, shape=(VARIABLE, *row.sizes)))
    if feature.is_packed:
        stored = unpack_cells(data, stored, checker)
    if feature.encoding == Encoding.TENSOR and stored.dims is not None:
        mismatched = (stored.dims[:, 1:] != row.sizes).any(axis=1) & stored.get_presence()
        explain = hints.explain_shape(checker.feature, stored)
        checker.fail_unreadable(Reason.WRONG_SHAPE, mismatched, explain)
    if dims is None:
        # The lengths are not validated yet, so they must not determine an allocation size.
        expected = np.minimum(np.diff(first_rows), _MAX_VALUE_COUNT) * row.fixed_count
    else:
        expected = _sum_ranges(_count_values(dims), first_rows)
    _check_counts(expected, feature.keys[-1], stored.get_counts(), feature.key, checker)
    offsets = None
    if dims is not None:
        offsets = to_offsets(_count_values(dims))
    elif row.shape and not checker.result.violations:
        offsets = to_offsets(np.full(first_rows[-1], row.fixed_count))
    values, string_offsets = stored.values, stored.string_offsets
    return FlatColumn(values, string_offsets, offsets, dims=dims, origin=stored.origin)


def _count_values(dims: Array) -> Array:
    """Returns the value count of each row."""
    return np.minimum(dims.prod(axis=1), _MAX_VALUE_COUNT).astype(np.int64)


def _sum_ranges(values: Array, offsets: Array) -> Array:
    return np.diff(to_offsets(values, np.int64)[offsets])


def _check_counts(
    expected: Array, count_key: str, actual: Array, key: str, checker: Checker, unit: str = "value"
) -> None:
    def explain_row(cell: int) -> tuple[str, str]:
        amount = format_count(int(expected[cell]), unit)
        requirement = f"{quote_text(count_key)} requires {amount} under {quote_text(key)}"
        return f"{requirement}, found {actual[cell]}", _KEYS_HINT

    checker.fail_cells(Reason.WRONG_SHAPE, expected != actual, explain_row)
