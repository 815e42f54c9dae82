import numpy as np
import pytest

from support.codec import is_identical, make_schema
from support.records import EmptyList, make_example
from support.wire import encode_field
from tfrecast import DataError, Schema, to_dict, to_example

STORED = {
    "bool": (True, 1),
    "text": ("é", "é"),
    "bytearray": (bytearray(b"\0"), b"\0"),
    "tuple": ((1, 2), [1, 2]),
    "mixed numbers": ([1, 0.5], [1.0, 0.5]),
    "NumPy scalar": (np.float32(0.1), 0.1),
    "NumPy scalars": ([np.uint8(1), np.int64(2)], [1, 2]),
    "array in row order": (np.arange(4).reshape(2, 2).T, [0, 2, 1, 3]),
    "big-endian array": (np.array([1, 2], ">i8"), [1, 2]),
    "array of text": (np.array([["a"], ["b"]]), ["a", "b"]),
    "empty array keeps its kind": (np.zeros(0, np.float32), EmptyList("float_list")),
    "None": (None, None),
}
REJECTED = {
    "0.1": (0.1, "`round=True`"),
    "too large for a float": (1e39, "would become inf"),
    "above int64": (2**63, "cannot store"),
    "uint64 above int64": (np.uint64(2**63), "would become"),
    "None in a list": ([1, None], "a list with None"),
    "masked array": (np.ma.array([1, 2], mask=[False, True]), "a list with None"),
    "mixed kinds": ([1, "a"], "one kind in each list"),
    "dict": ({"a": 1}, "cannot store"),
    "complex": (np.array([1j]), "cannot store"),
    "time": (np.datetime64(1, "ns"), "cannot store"),
    "lone surrogate": ("\udc80", "cannot store"),
}


def test_to_dict_without_a_schema():
    features = {"n": 1, "f": [0.5, 1.0], "t": "a\n", "b": b"\0\1", "no": None}
    record = make_example(
        features | {"none": EmptyList("int64_list")}, {"steps": [1, None, [2, 3]]}
    )
    assert to_dict(record) == features | {"none": [], "steps": [[1], None, [2, 3]]}


@pytest.mark.parametrize(
    "record",
    [
        b"\xff",
        encode_field(3, b""),
        encode_field(1, encode_field(1, encode_field(1, b"\xff") + encode_field(1, b"key"))),
    ],
    ids=["malformed", "unknown field", "replaced non-text key"],
)
def test_to_dict_rejects_non_examples(record):
    with pytest.raises(DataError, match="not an Example"):
        to_dict(record)


def test_to_dict_rejects_feature_and_feature_list_with_same_key():
    with pytest.raises(DataError, match="both a feature and a feature list"):
        to_dict(make_example({"x": 1}, {"x": [2]}))


@pytest.mark.parametrize(("value", "stored"), STORED.values(), ids=STORED)
def test_to_example_without_a_schema(value, stored):
    assert to_example({"x": value}) == make_example({"x": stored})


@pytest.mark.parametrize(("value", "expected_text"), REJECTED.values(), ids=REJECTED)
def test_to_example_rejects_lossy_or_unsupported_value(value, expected_text):
    with pytest.raises(DataError, match=expected_text) as raised:
        to_example({"x": value})
    assert raised.value.feature == "x"


@pytest.mark.parametrize("key", [1, "a\tb", "\udc80"], ids=ascii)
@pytest.mark.parametrize("schema", [None, make_schema("int8")], ids=["plain", "schema"])
def test_to_example_rejects_non_text_key(key, schema):
    with pytest.raises(DataError, match="a key must be text"):
        to_example({key: 1}, schema)


def test_round_allows_precision_loss():
    assert to_example({"x": 0.1}, round=True) == make_example({"x": 0.1})


def test_empty_lists_and_feature_lists_round_trip():
    values = {"empty": [], "steps": [[1], None, []]}
    assert to_dict(to_example(values)) == values
    assert to_dict(to_example({"x": []}), make_schema("{dtype: float32, shape: [-1]}")) == {"x": []}


def test_round_trip_with_a_schema():
    schema = Schema.parse("""
    features:
      absent: {dtype: string, nullable: true}
      image: {dtype: uint8, encoding: raw, shape: [2, 2]}
      boxes: {dtype: float32, shape: [-1, 4]}
      precise: {dtype: float64, encoding: tensor}
      hashes: {dtype: uint64, shape: [-1]}
    sequence_features:
      words: string
    """)
    values = {"image": [[1, 0], [0, 1]], "boxes": [], "precise": 0.1, "hashes": [2**64 - 1, 0]}
    values |= {"words": ["a", "b"]}
    arrays = {
        "image": np.eye(2, dtype=int),
        "boxes": np.zeros((0, 4)),
        "words": np.array(["a", "b"]),
    }
    for inputs in (values, values | arrays):
        assert is_identical(to_dict(to_example(inputs, schema), schema), {"absent": None} | values)


def test_fraction_next_to_large_integer_is_rejected():
    with pytest.raises(DataError):
        to_example({"x": [2**64 - 1, 1.5]}, make_schema("{dtype: uint64, shape: [-1]}"))
