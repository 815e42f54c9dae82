"""Common schema errors: each hint names the correct declaration."""

import numpy as np
import pytest

from support.codec import make_schema
from support.records import make_example
from support.wire import encode_field, encode_tensor
from tfrecast import DataError, Schema, to_dict

DOUBLES = np.array([0.1, 1 + 2**-52, 5e-324, -0.0])
DOUBLE_TENSOR = encode_tensor(2, [4], encode_field(4, DOUBLES.tobytes()))
IMAGE = (np.arange(10_000) % 251).astype(np.uint8).reshape(100, 100)


def decode_value(value, options):
    return to_dict(make_example({"x": value}), make_schema(options))["x"]


def get_error_lines(value, options):
    with pytest.raises(DataError) as raised:
        decode_value(value, options)
    return str(raised.value).split("\n  ")


@pytest.mark.parametrize(
    ("encoding", "value"), [("raw", DOUBLES.tobytes()), ("tensor", DOUBLE_TENSOR)]
)
def test_doubles_decode_bit_exactly(encoding, value):
    doubles = decode_value(value, f"{{dtype: float64, shape: [4], encoding: {encoding}}}")
    assert np.array(doubles).tobytes() == DOUBLES.tobytes()


def test_scalar_and_string_list_defaults():
    schema = Schema.parse("""
    features:
      age: {dtype: int32, default: 0}
      parents: {dtype: string, shape: [2], default: ["", ""]}
      likes: {dtype: string, shape: [-1], default: []}
    """)
    full = {"age": 3, "parents": ["Ann", "Bo"], "likes": ["a", "b", "c"]}
    assert to_dict(make_example(full), schema) == full
    assert to_dict(make_example(), schema) == {"age": 0, "parents": ["", ""], "likes": []}


def test_list_declared_as_scalar():
    assert get_error_lines([1, 2, 3, 4], "int64") == [
        'record 0: feature "x"',
        "expected 1 value (int64, shape []), found 4",
        "hint: declare `shape: [4]`, or `shape: [-1]` if the length varies",
    ]
    assert decode_value([1, 2, 3, 4], "{dtype: int64, shape: [-1]}") == [1, 2, 3, 4]
    assert decode_value([1, 2, 3, 4], "{dtype: int64, shape: [8], pad: 0}") == [
        1,
        2,
        3,
        4,
        0,
        0,
        0,
        0,
    ]


def test_integer_image_declared_as_bytes():
    pixels = IMAGE.ravel().tolist()
    assert get_error_lines(pixels, "bytes")[1:] == [
        "expected bytes_list (bytes, shape []), found int64_list with 10,000 values",
        "hint: declare `{dtype: int64, shape: [10000]}`",
    ]
    assert decode_value(pixels, "{dtype: uint8, shape: [100, 100]}") == IMAGE.tolist()
    as_raw = decode_value(IMAGE.tobytes(), "{dtype: uint8, shape: [100, 100], encoding: raw}")
    assert as_raw == IMAGE.tolist()


def test_raw_bytes_with_wrong_element_width():
    assert get_error_lines(DOUBLES.tobytes(), "{dtype: float32, encoding: raw, shape: [4]}")[
        1:
    ] == [
        "expected 16 bytes (float32 as raw, shape [4]), found 32",
        "hint: that is 8 bytes for each element, not 4:"
        " declare the dtype as float64, int64 or uint64",
    ]


@pytest.mark.parametrize(
    "options",
    [
        "dtype: float64, shape: [4]",
        "dtype: float64, shape: [-1]",
        "dtype: uint8, shape: [-1]",
        "dtype: uint8, shape: [100], pad: 0",
    ],
)
def test_tensor_declared_as_raw(options):
    _, message, hint = get_error_lines(DOUBLE_TENSOR, f"{{encoding: raw, {options}}}")
    assert message.endswith("found a serialized TensorProto")
    assert hint == "hint: declare `{dtype: float64, encoding: tensor, shape: [4]}`"


def test_raw_bytes_declared_as_tensor():
    hint = get_error_lines(DOUBLES.tobytes(), "{dtype: float64, encoding: tensor, shape: [4]}")[2]
    assert "declare `encoding: raw`" in hint
