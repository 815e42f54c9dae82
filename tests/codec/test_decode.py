import numpy as np
import pytest

from support.codec import decode_with_errors, is_identical, make_schema
from support.records import EmptyList, make_example
from support.wire import VARINT, encode_entry, encode_field
from tfrecast import DataError, Schema, decode, to_dict
from tfrecast.codec import parser

ABSENT = object()
NO_INTS = EmptyList("int64_list")
NAN, INF = float("nan"), float("inf")


def make_record(value):
    return make_example({} if value is ABSENT else {"x": value})


def to_raw_bytes(values, dtype):
    return np.array(values, dtype).tobytes()


VALUES = {
    "default for an absent key": ("dtype: int8, default: 7", ABSENT, 7),
    "default for no kind": ("dtype: string, default: none", None, "none"),
    "default for an empty list": ("dtype: float32, default: 0.5", EmptyList("float_list"), 0.5),
    "empty text is a value": ("dtype: string, default: none", "", ""),
    "scalar default fills": ("dtype: int8, shape: [2, 2], default: 1", NO_INTS, [[1, 1], [1, 1]]),
    "list default": ("dtype: string, shape: [2], default: [a, '']", ABSENT, ["a", ""]),
    "empty default": ("dtype: bool, shape: [-1, 2], default: []", ABSENT, []),
    "default of empty lists": ("dtype: int8, shape: [2, -1], default: [[], []]", None, [[], []]),
    "default tensor with no values": (
        "dtype: int8, encoding: tensor, shape: [-1, -1], default: [[]]",
        ABSENT,
        [[]],
    ),
    "raw default": ("dtype: float16, encoding: raw, default: 1.5", ABSENT, 1.5),
    "tensor default": ("dtype: string, encoding: tensor, default: a", ABSENT, "a"),
    "null for an absent key": ("dtype: bytes, nullable: true", ABSENT, None),
    "null for no kind": ("dtype: int8, shape: [-1], nullable: true", None, None),
    "null for an empty fixed list": ("dtype: int8, shape: [2, 2], nullable: true", NO_INTS, None),
    "empty list is not null": ("dtype: int8, shape: [-1], nullable: true", NO_INTS, []),
    "empty list takes no default": ("dtype: int8, shape: [-1], default: [1]", NO_INTS, []),
    "empty list of another kind": ("dtype: string, shape: [-1]", NO_INTS, []),
    "pad": ("dtype: int8, shape: [2, 2], pad: -1", [1, 2, 3], [[1, 2], [3, -1]]),
    "pad text": ("dtype: string, shape: [3], pad: <pad>", ["a"], ["a", "<pad>", "<pad>"]),
    "pad an empty list": ("dtype: int8, shape: [2], pad: 0, default: 1", NO_INTS, [0, 0]),
    "pad leaves null": ("dtype: int8, shape: [2], pad: 0, nullable: true", ABSENT, None),
    "pad raw bytes": ("dtype: uint8, encoding: raw, shape: [2], pad: 9", b"\1", [1, 9]),
    "inner variable": ("dtype: int8, shape: [2, -1]", [1, 2, 3, 4], [[1, 2], [3, 4]]),
    "inclusive bounds": ("dtype: int8, shape: [-1], min: 1, max: 2", [1, 2], [1, 2]),
    "bound of 0.1": ("dtype: float32, max: 0.1", 0.1, float(np.float32(0.1))),
    "null is within bounds": ("dtype: int8, min: 1, nullable: true", ABSENT, None),
    "round": ("dtype: float16, round: true", 0.1, float(np.float16(0.1))),
    "widened double": ("dtype: float64", 0.1, float(np.float32(0.1))),
    "uint64 keeps its bits": ("dtype: uint64", -1, 2**64 - 1),
    "bool from a float": ("dtype: bool, encoding: float_list", 1.0, True),
    "largest exact integer": ("dtype: int32, encoding: float_list", -(2.0**24), -(2**24)),
    "raw is little-endian": ("dtype: int16, encoding: raw", b"\1\2", 513),
    "raw bools": ("dtype: bool, encoding: raw, shape: [2]", b"\1\0", [True, False]),
    "empty raw": ("dtype: int32, encoding: raw, shape: [-1]", b"", []),
}

VIOLATIONS = {
    "absent key": ("dtype: int8", ABSENT, "missing", "expected a value (int8, shape [])"),
    "no kind": ("dtype: int8, shape: [-1]", None, "missing", "`nullable: true`"),
    "empty fixed list": ("dtype: int8, shape: [2]", NO_INTS, "missing", "found none"),
    "pad needs a list": ("dtype: int8, shape: [2], pad: 0", ABSENT, "missing", "found none"),
    "too long to pad": ("dtype: int8, shape: [1], pad: 0", [1, 2], "wrong_shape", "at most 1"),
    "too short": ("dtype: int8, shape: [3], default: 0", [1, 2], "wrong_shape", "`pad: 0`"),
    "not a multiple": ("dtype: int8, shape: [-1, 2]", [1, 2, 3], "wrong_shape", "a multiple of 2"),
    "wrong kind": ("dtype: int8, nullable: true", 1.0, "wrong_kind", "`encoding: float_list`"),
    "bytes for numbers": ("dtype: int8, shape: [-1]", b"a", "wrong_kind", "`encoding: raw`"),
    "300 as uint8": ("dtype: uint8", 300, "lossy", "300 does not fit uint8"),
    "2 as bool": ("dtype: bool", 2, "lossy", "2 does not fit bool"),
    "raw 2 as bool": ("dtype: bool, encoding: raw", b"\2", "lossy", "2 does not fit bool"),
    "0.5 as integer": ("dtype: int8, encoding: float_list", 0.5, "lossy", "0.5 does not fit"),
    "NaN as integer": ("dtype: int64, encoding: float_list", NAN, "lossy", "nan does not fit"),
    "above 2^24": ("dtype: int64, encoding: float_list", 2.0**24 + 2, "lossy", "exceeds 2^24"),
    "0.1 as float16": ("dtype: float16", 0.1, "lossy", "`round: true`"),
    "round cannot overflow": ("dtype: float16, round: true", 1e6, "lossy", "does not fit float16"),
    "below min": ("dtype: int8, shape: [-1], min: 0", [0, -1], "out_of_bounds", "-1 is outside"),
    "fractional bound": ("dtype: int8, min: 0.5", 0, "out_of_bounds", "min 0.5"),
    "exact large bound": (f"dtype: int64, max: {2**62}", 2**62 + 1, "out_of_bounds", "outside"),
    "NaN has no bounds": ("dtype: float32, min: -.inf", NAN, "out_of_bounds", "nan is outside"),
    "signalling NaN": (
        "dtype: float32, encoding: raw, min: 0",
        to_raw_bytes(0x7F800001, "<u4"),
        "out_of_bounds",
        "nan is outside",
    ),
    "infinity exceeds a large bound": ("dtype: float32, max: 1e39", INF, "out_of_bounds", "inf is"),
    "truncated character": (
        "dtype: string, shape: [2]",
        [b"\xc3", b"\xa9"],
        "invalid_utf8",
        "bytes`",
    ),
    "empty raw scalar": ("dtype: int8, encoding: raw, default: 0", b"", "wrong_shape", "found 0"),
    "odd raw size": ("dtype: int16, encoding: raw, shape: [-1]", b"abc", "wrong_shape", "found 3"),
    "raw too long to pad": (
        "dtype: int8, encoding: raw, shape: [2], pad: 0",
        b"abc",
        "wrong_shape",
        "expected at most 2 bytes",
    ),
    "two raw values": ("dtype: int8, encoding: raw", [b"a", b"b"], "wrong_shape", "1 bytes value"),
}

NON_EXAMPLES = {
    "not protobuf": b"\xff",
    "truncated": make_example({"x": 1})[:-1],
    "field in the record": make_example({"x": 1}) + encode_field(3, b""),
    "field in the features": encode_field(1, encode_field(2, b"")),
    "field in an entry": encode_field(1, encode_field(1, encode_field(3, b""))),
    "field in a feature": encode_field(1, encode_entry(b"other", encode_field(4, b""))),
    "field in a list": encode_field(
        1, encode_entry(b"other", encode_field(3, encode_field(2, b"\1", VARINT)))
    ),
    "field in a feature list": encode_field(2, encode_entry(b"other", encode_field(2, b""))),
    "control character in a key": make_example({"a\nb": 1}),
    "non-UTF-8 key": encode_field(1, encode_entry(b"\xff", b"")),
}

BOXES = Schema.parse("""
features:
  boxes: {dtype: int8, shape: [objects, 2], nullable: true}
  labels: {dtype: string, shape: [objects], default: []}
  grid: {dtype: int8, shape: [objects, -1], nullable: true}
""")


@pytest.mark.parametrize(("options", "value", "expected"), VALUES.values(), ids=VALUES)
@pytest.mark.parametrize("section", ["features", "sequence_features"])
def test_decodes_value(section, options, value, expected):
    record = make_record(value)
    if section == "sequence_features":
        record, expected = make_example({}, {"x": [None if value is ABSENT else value]}), [expected]
    rows, errors = decode_with_errors([record] * 2, make_schema(f"{{{options}}}", section))
    assert not errors
    assert is_identical(rows, [{"x": expected}] * 2)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("options", "value", "reason", "expected_text"), VIOLATIONS.values(), ids=VIOLATIONS
)
def test_reports_violation(options, value, reason, expected_text):
    _, errors = decode_with_errors([make_record(value)], make_schema(f"{{{options}}}"))
    (error,) = errors[0]
    assert (error.feature, error.reason) == ("x", reason)
    assert expected_text in str(error)


@pytest.mark.parametrize("record", NON_EXAMPLES.values(), ids=NON_EXAMPLES)
def test_non_examples_are_rejected_when_all_keys_are_ignored(record):
    schema = Schema.parse("features: {x: {dtype: int8, nullable: true}}\nignore: ['*']")
    rows, errors = decode_with_errors([make_example({"x": 1}), record, b""], schema)
    assert rows == [{"x": 1}, {"x": None}]
    assert [error.reason for error in errors[1]] == ["not_example"]


def test_defaults_and_padding_apply_per_row():
    schema = make_schema("{dtype: string, shape: [2], pad: p, default: [d, e]}")
    records = map(make_record, [ABSENT, ["a"], ["b", "c"], None, EmptyList("bytes_list")])
    expected = [["d", "e"], ["a", "p"], ["b", "c"], ["d", "e"], ["p", "p"]]
    assert decode(records, schema)["x"].to_pylist() == expected


def test_undeclared_keys_and_lists_are_violations_unless_ignored():
    schema = Schema.parse("features: {label: int8}\nignore: [debug/*]")
    records = [
        make_example({"label": 1, "debug/a": 2}, {"debug/b": [1]}),
        make_example({"lable": 1}),
    ]
    rows, errors = decode_with_errors(records, schema)
    assert rows == [{"label": 1}]
    assert [(e.feature, e.reason) for e in errors[1]] == [
        ("label", "missing"),
        ("lable", "undeclared"),
    ]
    assert 'if the key "lable" was intended' in errors[1][0].hint
    _, errors = decode_with_errors([make_example({}, {"label": [1]})], schema)
    assert ["move it under `sequence_features:`" in error.hint for error in errors[0]] == [True] * 2


def test_empty_list_resolves_dimension_from_later_feature():
    schema = Schema.parse("""
    features:
      none: int8
      x: {dtype: int8, shape: [n, none]}
      y: {dtype: int8, shape: [n]}
    """)
    assert to_dict(make_example({"none": 0, "x": NO_INTS, "y": [1, 2]}), schema)["x"] == [[], []]


def test_named_dimension_must_match_across_features():
    records = [
        make_example({"boxes": [1, 2, 3, 4], "labels": ["a", "b"], "grid": [5, 6]}),
        make_example({"boxes": [1, 2], "labels": ["a", "b"]}),
        make_example({"boxes": NO_INTS}),
        make_example({"boxes": [1, 2]}),
        make_example({"labels": ["a"], "grid": [5, 6]}),
    ]
    rows, errors = decode_with_errors(records, BOXES)
    assert rows == [
        {"boxes": [[1, 2], [3, 4]], "labels": ["a", "b"], "grid": [[5], [6]]},
        {"boxes": [], "labels": [], "grid": None},
        {"boxes": None, "labels": ["a"], "grid": [[5, 6]]},
    ]
    assert errors.keys() == {1, 3}
    assert errors[1][0].message.endswith("shape [objects] where objects is 1, found 2 values")


@pytest.mark.parametrize("encoding", ["int64_list", "raw"])
def test_dimension_uses_size_column_despite_other_invalid_records(encoding):
    schema = Schema.parse(f"""
    features:
      image: {{dtype: int8, shape: [height, width]}}
      height: {{dtype: int64, encoding: {encoding}}}
      width: {{dtype: int64, encoding: {encoding}}}
    """)
    encode_size = (lambda size: to_raw_bytes(size, "<i8")) if encoding == "raw" else int

    def make_image_record(**sizes):
        return make_example(
            {"image": [1, 2], **{name: encode_size(size) for name, size in sizes.items()}}
        )

    sizes = [(1, 2), (2, 1), (2, 2), (-1, -2), (2**62, 2**62)]
    rows, errors = decode_with_errors(
        [*(make_image_record(height=h, width=w) for h, w in sizes), make_image_record()], schema
    )
    assert [row["image"] for row in rows] == [[[1, 2]], [[1], [2]]]
    assert [errors[row][0].reason for row in errors] == ["missing", *["dimension_mismatch"] * 3]


def test_decodes_feature_list_steps():
    schema = make_schema("{dtype: int8, shape: [n], nullable: true}", "sequence_features")
    lists = [{"x": [[1, 2], None, [3, 4]]}, {}, {"x": []}, {"x": [None, [1], [2, 3]]}, {"x": [5]}]
    rows, errors = decode_with_errors([make_example({}, steps) for steps in lists], schema)
    assert [row["x"] for row in rows] == [[[1, 2], None, [3, 4]], [], [], [[5]]]
    assert errors[3][0].message.startswith("step 2: expected int8, shape [n] where n is 1")


def test_feature_and_feature_list_can_share_key():
    schema = Schema.parse("features: {x: int8}\nsequence_features: {y: {key: x, dtype: string}}")
    assert to_dict(make_example({"x": 1}, {"x": ["a"]}), schema) == {"x": 1, "y": ["a"]}


def test_error_record_index_is_global_across_blocks():
    records = [make_record(bytes(3_000_000))] * 7
    assert decode(records, make_schema("bytes")).num_rows == 7
    with pytest.raises(DataError) as raised:
        decode([*records, make_record(1)], make_schema("bytes"))
    assert raised.value.record_index == 7


def test_decodes_ten_thousand_features():
    row = {f"feature_{index}": index for index in range(10_000)}
    schema = Schema.parse("features:\n" + "".join(f"  {name}: int16\n" for name in row))
    assert to_dict(make_example(row), schema) == row
    with pytest.raises(DataError, match='if the key "Feature_0" was intended'):
        to_dict(make_example({name.title(): value for name, value in row.items()}), schema)


def test_unique_keys_decode_across_key_table_resets(monkeypatch):
    schema = Schema.parse("features: {x: int64}\nignore: [id*]")
    monkeypatch.setattr(parser, "_MAX_CACHED_KEYS", 1500)
    for call in range(6):
        unique_entries = b"".join(
            encode_entry(b"id%d/%d" % (call, index), b"") for index in range(1000)
        )
        assert to_dict(encode_field(1, unique_entries) + make_record(call), schema) == {"x": call}
