"""Compares casts of boundary values between all dtypes with Python's exact arithmetic."""

import math
import struct

import numpy as np
import pytest

from support.codec import decode_with_errors, is_identical, make_schema
from support.records import make_example
from support.schemas import PLAIN_DTYPES
from tfrecast.codec.casts import cast_values
from tfrecast.schema.feature import TEXT_DTYPES

NUMERIC_DTYPES = [dtype for dtype in PLAIN_DTYPES if dtype not in TEXT_DTYPES]
POWERS = (0, 1, 7, 8, 11, 15, 16, 24, 31, 32, 53, 63, 64, 128)
BOUNDARY_VALUES = [
    *(sign * 2**power + delta for power in POWERS for sign in (1, -1) for delta in (-1, 0, 1)),
    *(2**63 - 1024, 2**63 - 2**39, 2**64 - 2048, 2**64 - 2**40, 2**31 - 128, 65504, 65519, 65520),
    *(-0.0, 0.5, -0.5, 0.1, 255.5, 2.0**-24, 2.0**-25, 2.0**-149, 5e-324, 1e308),
    *(math.inf, -math.inf, math.nan),
]
FORMATS = {"float16": "<e", "float32": "<f", "float64": "<d"}


def round_to_float(value, dtype):
    try:
        return struct.unpack(FORMATS[dtype], struct.pack(FORMATS[dtype], float(value)))[0]
    except OverflowError:
        return None


def cast_exactly(value, dtype):
    """Returns `value` as `dtype`, or None if `dtype` cannot represent it exactly."""
    if dtype in FORMATS:
        stored = round_to_float(value, dtype)
        return stored if stored == value or value != value else None
    if dtype == "bool":
        return bool(value) if value in (0, 1) else None
    fits = np.iinfo(dtype).min <= value <= np.iinfo(dtype).max and value == int(value)
    return int(value) if fits else None


def cast_or_none(values, source, target, rounding=False):
    converted, changed = cast_values(np.array(values, source), np.dtype(target), rounding)
    return [None if index in changed else value for index, value in enumerate(converted.tolist())]


def get_boundary_values(dtype):
    return [
        stored for value in BOUNDARY_VALUES if (stored := cast_exactly(value, dtype)) is not None
    ]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("source", NUMERIC_DTYPES)
@pytest.mark.parametrize("target", NUMERIC_DTYPES)
def test_cast_is_exact_or_reported(source, target):
    values = get_boundary_values(source)
    expected = [cast_exactly(value, target) for value in values]
    assert is_identical(cast_or_none(values, source, target), expected)
    # A single value exercises the fast path, which checks only the minimum and maximum.
    assert is_identical([cast_or_none([value], source, target)[0] for value in values], expected)


@pytest.mark.parametrize("source", NUMERIC_DTYPES)
@pytest.mark.parametrize("target", FORMATS)
def test_rounding_returns_nearest_finite_float(source, target):
    values = get_boundary_values(source)
    expected = [round_to_float(value, target) for value in values]
    assert is_identical(cast_or_none(values, source, target, rounding=True), expected)


@pytest.mark.parametrize(("allow_nan", "rejected_rows"), [("true", [2]), ("false", [1, 2])])
def test_bounds_accept_nan_only_with_allow_nan(allow_nan, rejected_rows):
    schema = make_schema(f"{{dtype: float32, shape: [-1], max: 1, allow_nan: {allow_nan}}}")
    values = [[1.0], [0.0, float("nan")], [2.0, float("nan")]]
    _, errors = decode_with_errors([make_example({"x": value}) for value in values], schema)
    assert sorted(errors) == rejected_rows
    assert all(
        ("allow_nan" in row_errors[0].hint) == (row == 1) for row, row_errors in errors.items()
    )
