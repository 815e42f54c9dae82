import struct

import pytest

from support.codec import is_identical, make_schema, recast_records, reencode_records
from support.records import EmptyList, make_example
from support.wire import encode_field, encode_tensor
from tfrecast import DataError, Schema, decode

SIX_VALUES = [1, 2, 3, 4, 5, 6]
TENTH_BYTES = struct.pack("<d", 0.1)
TENSOR_3X2 = encode_tensor(4, [3, 2], encode_field(4, bytes(SIX_VALUES)))
ANY_MATRIX = "uint8, encoding: tensor, shape: [-1, -1]"
RAW_DOUBLE = "float64, encoding: raw"

# The input's options and value, the output's options, and the column's value.
CONVERSIONS = {
    "list to raw": (
        "int64, shape: [6]",
        SIX_VALUES,
        "uint8, encoding: raw, shape: [6]",
        SIX_VALUES,
    ),
    "integer to float": ("uint8", 255, "float32", 255.0),
    "rounded double": (RAW_DOUBLE, TENTH_BYTES, "float16, round: true", 0.0999755859375),
    "double to tensor": (RAW_DOUBLE, TENTH_BYTES, "float64, encoding: tensor", 0.1),
    "bytes to text": ("bytes", "é", "string, encoding: tensor", "é"),
    "reshape": ("int8, shape: [3, 2]", SIX_VALUES, "int8, shape: [2, -1]", [[1, 2, 3], [4, 5, 6]]),
    "flatten": (ANY_MATRIX, TENSOR_3X2, "uint8, shape: [-1]", SIX_VALUES),
    "tensor keeps its shape": (ANY_MATRIX, TENSOR_3X2, ANY_MATRIX, [[1, 2], [3, 4], [5, 6]]),
    "fixed shape to any": ("int8, shape: [2, 3]", SIX_VALUES, ANY_MATRIX, [[1, 2, 3], [4, 5, 6]]),
    "scalar to list": ("string", "a", "string, shape: [-1]", ["a"]),
    "list to scalar": ("string, shape: [-1]", ["a"], "string", "a"),
    "pad": ("int8, shape: [-1]", [1], "int8, shape: [3], pad: 0", [1, 0, 0]),
    "null stays null": ("int8, nullable: true", None, "int8, shape: [1], nullable: true", None),
    "null takes a default": ("int8, nullable: true", None, "float32, default: -1", -1.0),
    "default is written": ("int8, default: 3", None, "int8", 3),
    "empty stays empty": ("int8, shape: [-1]", EmptyList("int64_list"), "float32, shape: [-1]", []),
}
VIOLATIONS = {
    "narrowed": ("int64", 300, "uint8", "300 does not fit uint8"),
    "negative as uint64": ("int64", -1, "uint64", "-1 does not fit uint64"),
    "uint64 as int64": ("uint64", -1, "int64", "does not fit int64"),
    "double as float32": (
        RAW_DOUBLE,
        TENTH_BYTES,
        "float32",
        "0.1 would become 0.10000000149011612",
    ),
    "double in a float list": (
        RAW_DOUBLE,
        TENTH_BYTES,
        "float64",
        "`encoding: raw`.*`round: true`",
    ),
    "integer as float32": ("int64", 2**24 + 1, "float32", "16777217 would become 16777216"),
    "integer in a float list": ("int64", 2**25, "int64, encoding: float_list", r"exceeds 2\^24"),
    "fraction in an int64 list": ("float32", 0.5, "float32, encoding: int64_list", "not fit int64"),
    "binary as text": ("bytes", b"\xff", "string", "UTF-8"),
    "null": ("int8, nullable: true", None, "int8", "found none"),
    "count": ("int8, shape: [-1]", SIX_VALUES, "int8, shape: [-1, 4]", "a multiple of 4 values"),
    "bounds": ("int8", 5, "int8, max: 4", "5 is outside max 4"),
}


@pytest.mark.parametrize(
    ("source", "value", "target", "expected"), CONVERSIONS.values(), ids=CONVERSIONS
)
@pytest.mark.parametrize("section", ["features", "sequence_features"])
def test_both_formats_apply_output_schema(section, source, value, target, expected):
    schema, output = (make_schema(f"{{dtype: {options}}}", section) for options in (source, target))
    record = make_example({"x": value})
    if section == "sequence_features":
        record, expected = make_example({}, {"x": [value] * 3}), [expected] * 3
    records, rows = [record] * 2, [{"x": expected}] * 2
    assert is_identical(recast_records(records, schema, output), rows)
    assert is_identical(decode(reencode_records(records, schema, output), output).to_pylist(), rows)


@pytest.mark.parametrize(
    ("source", "value", "target", "expected_text"), VIOLATIONS.values(), ids=VIOLATIONS
)
def test_reports_violation(source, value, target, expected_text):
    schema, output = (make_schema(f"{{dtype: {options}}}") for options in (source, target))
    with pytest.raises(DataError, match=expected_text):
        reencode_records([make_example({"x": value})], schema, output)


def test_output_schema_selects_orders_and_rekeys_columns():
    schema = Schema.parse("features: {a: int8, b: {key: old, dtype: string}, c: int8}")
    output = Schema.parse("features: {b: {key: _new, dtype: string}, a: int8}")
    records = [make_example({"a": 1, "old": "text", "c": 3})]
    assert is_identical(recast_records(records, schema, output), [{"b": "text", "a": 1}])
    assert reencode_records(records, schema, output) == [make_example({"_new": "text", "a": 1})]


def test_null_encodes_as_absent_key_or_step_without_kind():
    schema = Schema.parse("""
    features: {a: int8, b: {dtype: int8, nullable: true}}
    sequence_features: {c: {dtype: int8, nullable: true}}
    """)
    record = make_example({"a": 1, "b": None}, {"c": [EmptyList("int64_list"), 2]})
    assert reencode_records([record], schema, schema) == [make_example({"a": 1}, {"c": [None, 2]})]


def test_omitted_column_is_still_validated():
    schema = Schema.parse("features: {x: int8, y: uint8}")
    with pytest.raises(DataError, match="-1 does not fit uint8"):
        recast_records([make_example({"x": 1, "y": -1})], schema, make_schema("int8"))
