"""Converts values between dtypes, and reports those that would change or are out of bounds."""

from dataclasses import replace

import numpy as np

from tfrecast.codec import hints
from tfrecast.codec.flat_column import FlatColumn
from tfrecast.codec.validation_result import Checker, Reason
from tfrecast.kernels.memory import Array
from tfrecast.kernels.text import find_invalid_utf8
from tfrecast.schema.feature import NO_LABEL, Encoding
from tfrecast.schema.times import MAX_SECONDS, NANOSECONDS, UNIT_NAMES, format_time

# Above this, float32 cannot represent every integer, so the writer may already have lost digits.
MAX_FLOAT32_INTEGER = 1 << 24
_NO_INDEXES = np.zeros(0, np.int64)


def cast_values(values: Array, target: np.dtype, rounding: bool = False) -> tuple[Array, Array]:
    """Returns `values` cast to `target`, and the indexes of the values that change."""
    if values.dtype == target:
        return values, _NO_INDEXES
    with np.errstate(all="ignore"):
        converted = values.astype(target)
        if target.kind != "f":
            changed = _find_outside(values, *_get_int_range(target))
            if values.dtype.kind == "f":
                changed = np.union1d(changed, np.flatnonzero(values != np.trunc(values)))
            return converted, changed
        if values.dtype.itemsize < target.itemsize:
            return converted, _NO_INDEXES
        if rounding:
            unchanged = np.isfinite(converted) | ~np.isfinite(values)
        elif values.dtype.kind == "f":
            unchanged = (converted == values) | np.isnan(values)
        else:
            # Comparing directly would round the integer too.
            restored, overflowed = cast_values(converted, values.dtype)
            unchanged = restored == values
            unchanged[overflowed] = False
    return converted, np.flatnonzero(~unchanged)


def _get_int_range(dtype: np.dtype) -> tuple[int, int]:
    return (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def _find_outside(values: Array, low: float | None, high: float | None) -> Array:
    """Returns the indexes of NaNs and of values outside [`low`, `high`], compared exactly."""
    low, high = -np.inf if low is None else low, np.inf if high is None else high
    # Python compares integers with floats exactly; NumPy would round one to the other's type.
    if not len(values) or (low <= values.min().item() and values.max().item() <= high):
        return _NO_INDEXES
    if values.dtype.kind == "f":
        with np.errstate(invalid="ignore"):
            doubles = values.astype(np.float64)
        below_high = doubles < float(high) if float(high) > high else doubles <= float(high)
        return np.flatnonzero(~((doubles >= float(low)) & below_high))
    dtype_min, dtype_max = _get_int_range(values.dtype)
    low, high = -(-max(low, dtype_min) // 1), min(high, dtype_max) // 1
    if not low <= high:
        return np.arange(len(values))
    return np.flatnonzero((values < int(low)) | (values > int(high)))


def _convert_cells(
    cells: FlatColumn, target: np.dtype, via_float_list: bool, checker: Checker, hint: str
) -> tuple[Array, Array]:
    values = cells.values
    converted, changed = cast_values(values, target, checker.feature.round)

    def explain_changed(index: int) -> tuple[str, str]:
        value = values[index].item()
        if target.kind == "f" and np.isfinite(converted[index]):
            message = f"{value!r} would become {converted[index].item()!r} as {target}"
            return message, f"{hint}, or accept the loss with `round: true`"
        return f"{value!r} does not fit {target}", hint

    def explain_imprecise(index: int) -> tuple[str, str]:
        message = f"{values[index].item()!r} exceeds 2^24, above which a float list skips integers"
        return message, "store it in an int64 list, or declare a float dtype"

    if via_float_list and checker.feature.numpy_type.kind != "f":
        imprecise = _find_outside(values, -MAX_FLOAT32_INTEGER, MAX_FLOAT32_INTEGER)
        imprecise = np.setdiff1d(imprecise, changed) if target.kind != "f" else imprecise
        changed = np.setdiff1d(changed, imprecise)
        checker.fail_values(Reason.LOSSY, cells, imprecise, explain_imprecise)
    checker.fail_values(Reason.LOSSY, cells, changed, explain_changed)
    return converted, changed


def to_declared_unit(cells: FlatColumn, unit: str | None, checker: Checker) -> FlatColumn:
    """Converts `cells` from `unit` to the feature's time unit. Plain numbers are unchanged."""
    target = checker.feature.time_unit
    if unit is None or target is None or unit == target:
        return cells
    counts = cells.values.astype(np.int64, copy=False)
    if NANOSECONDS[unit] > NANOSECONDS[target]:
        factor = NANOSECONDS[unit] // NANOSECONDS[target]
        max_count = np.iinfo(np.int64).max // factor
        converted, changed = counts * factor, _find_outside(counts, -max_count, max_count)
        problem, hint = "is too far from 1970 to count in", "declare a coarser `unit`"
    else:
        converted, remainders = np.divmod(counts, NANOSECONDS[target] // NANOSECONDS[unit])
        changed = np.flatnonzero(remainders)
        problem, hint = "is not in whole", f"declare `dtype: timestamp, unit: {unit}`"

    def explain_row(index: int) -> tuple[str, str]:
        return f"{format_time(int(counts[index]), unit)} {problem} {UNIT_NAMES[target]}", hint

    checker.fail_values(Reason.LOSSY, cells, changed, explain_row)
    return replace(cells, values=converted)


def to_declared(cells: FlatColumn, checker: Checker) -> FlatColumn:
    """Casts `cells` to the feature's dtype, and checks its bounds."""
    feature = checker.feature
    if cells.string_offsets is not None:
        if feature.dtype == "string":
            _check_utf8(cells, cells.string_offsets, checker)
        return cells
    changed = _NO_INDEXES
    if cells.values.dtype != feature.numpy_type:
        via_float_list = cells.origin == Encoding.FLOAT_LIST
        hint = f"declare `dtype: {cells.values.dtype}`"
        values, changed = _convert_cells(cells, feature.numpy_type, via_float_list, checker, hint)
        cells = replace(cells, values=values)
    if feature.unit == "s":
        _check_seconds(cells, changed, checker)
    if feature.min is not None or feature.max is not None:
        _check_bounds(cells, changed, checker)
    if feature.labels:
        _check_labels(cells, changed, checker)
    return cells


def to_stored(cells: FlatColumn, checker: Checker) -> Array:
    """Returns the values in the dtype that the feature's encoding stores."""
    feature = checker.feature
    if feature.is_text or feature.is_packed:
        return cells.values
    if feature.encoding == Encoding.INT64_LIST and feature.dtype == "uint64":
        return cells.values.view(np.int64)
    via_float_list = feature.encoding == Encoding.FLOAT_LIST
    target = np.dtype(np.float32 if via_float_list else np.int64)
    hint = "write it with `encoding: raw` or `encoding: tensor`"
    return _convert_cells(cells, target, via_float_list, checker, hint)[0]


def _check_seconds(cells: FlatColumn, skipped: Array, checker: Checker) -> None:
    def explain_row(index: int) -> tuple[str, str]:
        message = f"{cells.values[index]} seconds overflow the milliseconds that Parquet stores"
        return message, "if the value has a finer unit than seconds, declare that `unit`"

    outside = np.setdiff1d(_find_outside(cells.values, -MAX_SECONDS, MAX_SECONDS), skipped)
    checker.fail_values(Reason.LOSSY, cells, outside, explain_row)


def _check_bounds(cells: FlatColumn, skipped: Array, checker: Checker) -> None:
    feature, values = checker.feature, cells.values
    outside = _find_outside(values, feature.min, feature.max)
    if feature.allow_nan:
        outside = outside[~np.isnan(values[outside])]

    def format_value(value: float) -> object:
        return format_time(int(value), feature.time_unit) if feature.time_unit else value

    def explain_row(index: int) -> tuple[str, str]:
        bounds = {"min": feature.min, "max": feature.max}
        declared = (f"{name} {format_value(x)}" for name, x in bounds.items() if x is not None)
        hint = "declare `allow_nan: true`" if np.isnan(values[index]) else "widen the bounds"
        message = f"{format_value(values[index])} is outside {' and '.join(declared)}"
        return message, f"fix the value at its source, or {hint}"

    outside = np.setdiff1d(outside, skipped) if len(skipped) else outside
    checker.fail_values(Reason.OUT_OF_BOUNDS, cells, outside, explain_row)


def _check_labels(cells: FlatColumn, skipped: Array, checker: Checker) -> None:
    max_label = len(checker.feature.labels) - 1

    def explain_row(index: int) -> tuple[str, str]:
        expected = f"a label index from 0 to {max_label}, or -1 for none"
        hint = "fix the value at its source, or add its name to `labels`"
        return f"{cells.values[index]} is not {expected}", hint

    outside = np.setdiff1d(_find_outside(cells.values, NO_LABEL, max_label), skipped)
    checker.fail_values(Reason.OUT_OF_BOUNDS, cells, outside, explain_row)


def _check_utf8(cells: FlatColumn, offsets: Array, checker: Checker) -> None:
    def explain_row(index: int) -> tuple[str, str]:
        return hints.explain_utf8(cells.values[offsets[index] : offsets[index + 1]])

    invalid = find_invalid_utf8(cells.values, offsets)
    checker.fail_values(Reason.INVALID_UTF8, cells, invalid, explain_row)
