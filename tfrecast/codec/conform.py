"""Conforms columns to a schema: missing values, padding, shapes and named dimensions.

Decoding, re-encoding and `encode` all use this module, so they share every check.
"""

from dataclasses import replace

import numpy as np

from tfrecast.codec import hints
from tfrecast.codec.casts import to_declared
from tfrecast.codec.flat_column import FlatColumn, find_ranges, to_offsets
from tfrecast.codec.validation_result import Checker, Reason, ValidationResult
from tfrecast.kernels.memory import Array, as_bytes, insert_pattern
from tfrecast.schema.dimensions import is_size_column
from tfrecast.schema.feature import VARIABLE, Encoding
from tfrecast.schema.schema import Schema

Column = tuple[FlatColumn, Checker]
# The size of each named dimension in each record; NaN while it is unknown.
DimensionSizes = dict[str, Array]

_OFFSET_BYTES = 4


def conform_columns(
    columns: list[Column], schema: Schema, result: ValidationResult
) -> list[FlatColumn]:
    """Returns one column per feature. They are valid only if `result` has no violations."""
    sizes = {name: np.full(result.row_count, np.nan) for name in schema.dimension_names}
    conformed = [cells for cells, _ in columns]
    unresolved = []
    for index in schema.shape_order:
        cells, checker = columns[index]
        feature = checker.feature
        cells = to_declared(cells, checker)
        if cells.offsets is None and not feature.shape:
            cells = _fill_scalars(cells, checker)
        elif cells.nesting is not None:
            filled = _fill_ragged(cells, cells.nesting.offsets[0], checker)
            _check_outer_axes(filled, checker, sizes)
            cells = _check_shape(filled, checker, sizes)
            if feature.row.dimension_names:
                unresolved.append((index, filled, checker))
        else:
            filled = _fill_lists(cells.to_lists(), checker)
            cells = _check_shape(filled, checker, sizes)
            has_named_axes = feature.dimension_names and len(feature.shape) > 1
            if has_named_axes and (filled.get_presence() & (filled.get_counts() == 0)).any():
                unresolved.append((index, filled, checker))
        if feature.name in sizes and is_size_column(feature):
            sizes[feature.name] = np.where(cells.get_presence(), cells.values, np.nan).astype(float)
        conformed[index] = cells
    # An empty list does not determine all of its dimensions, but a later feature or step may.
    for index, filled, checker in [] if result.violations else unresolved:
        conformed[index] = _check_shape(filled, checker, sizes)
    return conformed


def _find_defaulted(present: Array | None, checker: Checker) -> Array | None:
    """Counts or reports missing cells. Returns the indexes that take the default, or None."""
    feature, counts = checker.feature, checker.result.counts
    missing = 0 if present is None else len(present) - int(np.count_nonzero(present))
    counts[feature.name, "nulls"] = missing if feature.nullable else 0
    if present is None or not missing or feature.nullable:
        return None
    if feature.default is None:
        explain = hints.explain_missing(feature, checker.result.undeclared_keys)
        checker.fail_cells(Reason.MISSING, ~present, explain, variants=present)
        return None
    counts[feature.name, "defaults"] += missing
    return np.flatnonzero(~present)


def _fill_scalars(cells: FlatColumn, checker: Checker) -> FlatColumn:
    missing = _find_defaulted(cells.present, checker)
    if missing is None or checker.feature.default is None:
        return cells
    (default,) = checker.feature.default
    if cells.string_offsets is None or not isinstance(default, bytes):
        values = cells.values.copy()
        values[missing] = default
        return replace(cells, values=values, present=None)
    checker.result.reserve_bytes(len(missing) * len(default))
    positions, sizes = cells.string_offsets[missing], np.diff(cells.string_offsets)
    sizes[missing] = len(default)
    values = insert_pattern(cells.values, positions, np.ones_like(missing), as_bytes(default))
    return replace(cells, values=values, string_offsets=to_offsets(sizes), present=None)


def _fill_ragged(cells: FlatColumn, outermost: Array, checker: Checker) -> FlatColumn:
    if checker.feature.fixed_count:
        cells = replace(cells, present=np.diff(outermost) > 0)
    # The only default is the empty list, which an absent cell already holds.
    defaulted = _find_defaulted(cells.present, checker)
    return cells if defaulted is None else replace(cells, present=None)


def _extend_cells(
    cells: FlatColumn, indexes: Array, repeats: Array, pattern: tuple, checker: Checker
) -> FlatColumn:
    if checker.feature.is_text:
        size = sum(len(value) + _OFFSET_BYTES for value in pattern)
    else:
        size = len(pattern) * cells.values.itemsize
    checker.result.reserve_bytes(int(repeats.sum()) * size)
    return cells.extend_cells(indexes, repeats, pattern)


def _fill_lists(cells: FlatColumn, checker: Checker) -> FlatColumn:
    feature = checker.feature
    expected = feature.fixed_count
    # Raw bytes or a stored shape form one value: if empty, it has the wrong shape, not no value.
    is_one_value = cells.origin in (Encoding.RAW, Encoding.TENSOR) or feature.shape_key is not None
    if expected and feature.pad is None and not is_one_value:
        cells = replace(cells, present=cells.get_counts() > 0)
    missing = _find_defaulted(cells.present, checker)
    if missing is not None and feature.default is not None:
        repeats = np.full(len(missing), expected // len(feature.default) if expected else 1)
        cells = _extend_cells(cells, missing, repeats, feature.default, checker)
        cells = replace(cells, present=None)
        if cells.dims is not None:
            cells.dims = cells.dims.copy()
            cells.dims[missing] = [size or np.nan for size in feature.default_shape]
    if expected and feature.pad is not None:
        pad_counts = (expected - cells.get_counts()) * cells.get_presence()
        if cells.dims is not None:
            # Padding appends complete rows; it cannot correct the inner dimensions.
            inner = cells.dims[:, 1:]
            pad_counts *= ((inner == feature.sizes[1:]) | np.isnan(inner)).all(axis=1)
        short = np.flatnonzero(pad_counts > 0)
        cells = _extend_cells(cells, short, pad_counts[short], (feature.pad,), checker)
        if cells.dims is not None:
            cells.dims = cells.dims.copy()
            cells.dims[short, 0] = np.fmax(cells.dims[short, 0], feature.sizes[0])
    return cells


def _check_outer_axes(cells: FlatColumn, checker: Checker, sizes: DimensionSizes) -> None:
    """Checks each list's length against its axis, and records new named sizes in `sizes`."""
    assert cells.nesting is not None
    first_lists = np.arange(len(cells) + 1)
    for axis, offsets in enumerate(cells.nesting.offsets):
        if checker.feature.shape[axis] != VARIABLE:
            list_cells = find_ranges(first_lists, np.arange(len(offsets) - 1))
            present = cells.get_presence()[list_cells]
            _check_axis(axis, np.diff(offsets)[present], list_cells[present], checker, sizes)
        first_lists = offsets[first_lists]


def _check_axis(
    axis: int, lengths: Array, cells: Array, checker: Checker, sizes: DimensionSizes
) -> None:
    size = checker.feature.shape[axis]
    if isinstance(size, str):
        rows = checker.find_rows(cells)
        # Reversed, so that a record's first list defines the size and later lists must match.
        unset = np.flatnonzero(np.isnan(sizes[size][rows]))[::-1]
        sizes[size][rows[unset]] = lengths[unset]
        reason, expected = Reason.DIMENSION_MISMATCH, sizes[size][rows]
    else:
        reason, expected = Reason.WRONG_SHAPE, np.broadcast_to(size, len(lengths))

    def explain_row(index: int) -> tuple[str, str]:
        required = f"lists of {int(expected[index])} along dimension {axis + 1}"
        actual = f"one of length {lengths[index]}"
        message = f"expected {required} ({checker.feature.declaration}), found {actual}"
        return message, "declare that dimension as -1 if its lists may differ"

    invalid = np.flatnonzero(lengths != expected)
    checker.fail_parts(reason, cells[invalid], invalid, explain_row, None)


def _check_shape(cells: FlatColumn, checker: Checker, sizes: DimensionSizes) -> FlatColumn:
    """Checks each cell's value count against the shape, and resolves its dimensions."""
    feature = checker.feature
    if cells.nesting is not None:
        if not feature.row.shape:
            return cells
        row_checker = checker.make_row_checker(cells.nesting.get_first_rows())
        rows = _check_shape(cells.get_rows(), row_checker, sizes)
        return replace(cells, nesting=cells.nesting._replace(dims=rows.dims))
    if feature.shape == (VARIABLE,):
        return replace(cells, dims=None)
    if feature.fixed_count is None or cells.dims is not None:
        cells = replace(cells, dims=_resolve_dims(cells, checker, sizes))
    else:
        counts = cells.get_counts()
        mismatched = (counts != feature.fixed_count) & cells.get_presence()
        variants = None if cells.origin == Encoding.RAW else counts
        explain = hints.explain_shape(feature, cells)
        checker.fail_cells(Reason.WRONG_SHAPE, mismatched, explain, variants)
    return cells if feature.shape else _to_scalars(cells, feature.is_text)


def _to_scalars(cells: FlatColumn, is_text: bool) -> FlatColumn:
    """Returns one slot per cell. A cell of the wrong shape, already reported, becomes absent."""
    counts = cells.get_counts()
    single = (counts == 1) & cells.get_presence()
    if not np.array_equal(counts, single):
        cells = cells.take_values(cells.get_offsets()[:-1][single], to_offsets(single))
    absent, placeholder = np.flatnonzero(~single), (b"" if is_text else 0,)
    cells = cells.extend_cells(absent, np.ones_like(absent), placeholder)
    return replace(cells, present=single if len(absent) else None, offsets=None, dims=None)


def _resolve_dims(cells: FlatColumn, checker: Checker, sizes: DimensionSizes) -> Array:
    feature, present, counts = checker.feature, cells.get_presence(), cells.get_counts()
    rows = checker.find_rows(np.arange(len(cells)))
    named = [(axis, size) for axis, size in enumerate(feature.shape) if isinstance(size, str)]
    declared = np.where(np.array(feature.sizes) == VARIABLE, np.nan, feature.sizes)
    # Column-major, since NumPy is slow to reduce along a short last axis otherwise.
    expected = np.repeat(declared[:, None], len(cells), axis=1).T
    for axis, name in named:
        expected[:, axis] = sizes[name][rows]
    dims, fits, determined = _infer_dims(expected, cells.dims, counts)
    fits &= (np.isnan(expected).sum(axis=1) <= 1) | (counts == 0) | (cells.dims is not None)
    for axis, name in named:
        defines_size = present & fits & determined[:, axis]
        # Reversed, so that a record's first step defines the size and later steps must match.
        unset = np.flatnonzero(defines_size & np.isnan(sizes[name][rows]))[::-1]
        sizes[name][rows[unset]] = dims[unset, axis]
        expected[:, axis] = sizes[name][rows]
        fits &= ~defines_size | (dims[:, axis] == expected[:, axis])
    if (present & ~fits).any():
        declared = np.broadcast_to(declared, expected.shape)
        _, fits_declared, _ = _infer_dims(declared, cells.dims, counts)
        explain = hints.explain_shape(feature, cells)
        checker.fail_cells(Reason.WRONG_SHAPE, present & ~fits_declared, explain)
        explain = hints.explain_mismatch(feature, cells, expected)
        checker.fail_cells(Reason.DIMENSION_MISMATCH, present & fits_declared & ~fits, explain)

    dims[~(present & fits)] = 0
    # With an inner dimension of 0, the outer lists can far outnumber the values.
    checker.result.reserve_bytes(_OFFSET_BYTES * dims[counts == 0].cumprod(axis=1).sum())
    return dims


def _infer_dims(expected: Array, stored: Array | None, counts: Array) -> tuple[Array, Array, Array]:
    """Returns each cell's dimensions, whether they fit, and which ones the values determine."""
    dims = expected
    if stored is not None:
        dims = np.asfortranarray(np.where(np.isnan(stored), expected, stored))
    unknown = np.isnan(dims)
    agrees = ((dims == expected) | np.isnan(expected)).all(axis=1)
    with np.errstate(all="ignore"):
        known = np.where(unknown, 1, dims).prod(axis=1)
        quotient, dims = np.where(known > 0, np.floor(counts / known), 0), dims.copy(order="F")
        # Among several unknown dimensions, the first takes the quotient.
        for axis, is_unknown in enumerate(unknown.T):
            np.copyto(dims[:, axis], quotient, where=is_unknown)
            np.copyto(quotient, counts > 0, where=is_unknown)
        fits = agrees & (dims.prod(axis=1) == counts) & (dims >= 0).all(axis=1)
    solved = (unknown.sum(axis=1) == 1) & (known > 0)
    return dims, fits, ~unknown | solved[:, None]
