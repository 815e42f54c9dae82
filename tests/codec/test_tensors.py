import struct

import pyarrow as pa
import pytest

from support.codec import decode_with_errors, is_identical, make_schema
from support.records import make_example
from support.wire import FIXED32, VARINT, encode_field, encode_tensor, encode_varint
from tfrecast.codec.batches import decode_batches, raise_first_error
from tfrecast.limits import MIB

FLOAT32, INT32, UINT8, STRING, COMPLEX64, HALF = 1, 3, 4, 7, 8, 19


def encode_int_values(*values):
    return encode_field(7, b"".join(map(encode_varint, values)))


VALUES = {
    "scalar": (
        "float32",
        encode_tensor(FLOAT32, [], encode_field(5, struct.pack("<f", 1.5), FIXED32)),
        1.5,
    ),
    "content takes precedence": (
        "uint8, shape: [2]",
        encode_tensor(UINT8, [2], encode_int_values(9), encode_field(4, b"\1\2")),
        [1, 2],
    ),
    "last value repeats": (
        "int32, shape: [3]",
        encode_tensor(INT32, [3], encode_int_values(1, -2)),
        [1, -2, -2],
    ),
    "last string repeats": (
        "string, shape: [2]",
        encode_tensor(STRING, [2], encode_field(8, b"a")),
        ["a", "a"],
    ),
    "strings as content": (
        "string, shape: [2]",
        encode_tensor(STRING, [2], encode_field(4, b"\0\2ab")),
        ["", "ab"],
    ),
    "no values mean zeros": ("int32, shape: [-1, -1]", encode_tensor(INT32, [2, 1]), [[0], [0]]),
    "half bit patterns": (
        "float16",
        encode_tensor(HALF, [], encode_field(13, encode_varint(0x3C00), VARINT)),
        1.0,
    ),
    "inner zero": ("int32, shape: [-1, -1]", encode_tensor(INT32, [2, 0]), [[], []]),
    "pad": (
        "int32, shape: [2, 2], pad: 0",
        encode_tensor(INT32, [1, 2], encode_int_values(7)),
        [[7, 7], [0, 0]],
    ),
}
VIOLATIONS = {
    "other dtype": (
        "int64",
        encode_tensor(INT32, []),
        "bad_tensor",
        "{dtype: int32, encoding: tensor",
    ),
    "complex": ("float32", encode_tensor(COMPLEX64, []), "bad_tensor", "a tensor of complex64"),
    "empty bytes": ("int32, nullable: true", b"", "bad_tensor", "not a TensorProto"),
    "short content": (
        "int32",
        encode_tensor(INT32, [], encode_field(4, b"\1")),
        "bad_tensor",
        "its own shape",
    ),
    "long list": (
        "int32",
        encode_tensor(INT32, [], encode_int_values(1, 2)),
        "bad_tensor",
        "more values than",
    ),
    "truncated strings": (
        "bytes",
        encode_tensor(STRING, [], encode_field(4, b"\2a")),
        "bad_tensor",
        "its own shape",
    ),
    "300 in uint8": (
        "uint8",
        encode_tensor(UINT8, [], encode_int_values(300)),
        "bad_tensor",
        "cannot hold",
    ),
    "unknown size": (
        "int32, shape: [-1]",
        encode_tensor(INT32, [-1]),
        "bad_tensor",
        "not a TensorProto",
    ),
    "other rank": ("int32", encode_tensor(INT32, [1]), "wrong_shape", "declare `shape: [1]`"),
    "transposed": (
        "int32, shape: [2, 3]",
        encode_tensor(INT32, [3, 2]),
        "wrong_shape",
        "shape [3, 2]",
    ),
    "empty": (
        "int32, shape: [2], default: 0",
        encode_tensor(INT32, [0]),
        "wrong_shape",
        "shape [0]",
    ),
    "not square": (
        "int32, shape: [n, n]",
        encode_tensor(INT32, [1, 2]),
        "dimension_mismatch",
        "n is 1",
    ),
    "short rows cannot be padded": (
        "int32, shape: [2, 3], pad: 0",
        encode_tensor(INT32, [1, 2]),
        "wrong_shape",
        "found shape [1, 2]",
    ),
    "invalid text": (
        "string",
        encode_tensor(STRING, [], encode_field(8, b"\xff")),
        "invalid_utf8",
        "UTF-8",
    ),
    "oversized shape": (
        "int32, shape: [-1]",
        encode_tensor(INT32, [2**28 + 1]),
        "too_large",
        "1 GiB",
    ),
    "overflow": (
        "uint8, shape: [-1, -1]",
        encode_tensor(UINT8, [2**32, 2**32]),
        "too_large",
        "1 GiB",
    ),
    "many empty lists": (
        "uint8, shape: [-1, -1]",
        encode_tensor(UINT8, [2**30, 0]),
        "too_large",
        "1 GiB",
    ),
    "many empty strings": (
        "bytes, shape: [-1]",
        encode_tensor(STRING, [2**30]),
        "too_large",
        "1 GiB",
    ),
    "repeated long string": (
        "bytes, shape: [-1]",
        encode_tensor(STRING, [2**21], encode_field(8, bytes(1000))),
        "too_large",
        "1 GiB",
    ),
    "high rank": ("uint8", encode_tensor(UINT8, [1] * 17), "too_large", "16 dimensions"),
}


def make_tensor_schema(options):
    return make_schema(f"{{encoding: tensor, dtype: {options}}}")


@pytest.mark.parametrize(("options", "value", "expected"), VALUES.values(), ids=VALUES)
def test_decodes_value(options, value, expected):
    rows, _ = decode_with_errors([make_example({"x": value})], make_tensor_schema(options))
    assert is_identical(rows, [{"x": expected}])


@pytest.mark.parametrize(
    ("options", "value", "reason", "expected_text"), VIOLATIONS.values(), ids=VIOLATIONS
)
def test_reports_violation(options, value, reason, expected_text):
    _, errors = decode_with_errors([make_example({"x": value})], make_tensor_schema(options))
    (error,) = errors[0]
    assert error.reason == reason
    assert expected_text in str(error)


@pytest.mark.parametrize(
    ("options", "features"),
    [
        ("{dtype: uint8, encoding: tensor, shape: [-1]}", {"x": encode_tensor(UINT8, [10 * MIB])}),
        (f"{{dtype: uint8, shape: [{10 * MIB}], pad: 0}}", {"x": 1}),
        (f"{{dtype: uint8, shape: [{10 * MIB}], default: 0}}", {}),
    ],
    ids=["tensor", "pad", "default"],
)
def test_expanding_records_decode_in_bounded_batches(options, features):
    initial_bytes, row_count = pa.total_allocated_bytes(), 0
    for batch in decode_batches(
        [make_example(features)] * 20, make_schema(options), raise_first_error
    ):
        assert pa.total_allocated_bytes() - initial_bytes < 100 * MIB
        row_count += len(batch)
    assert row_count == 20
