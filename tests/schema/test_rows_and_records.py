"""The options for rows, stored shapes, labels and media, and `record:` schemas."""

import pickle
from dataclasses import replace

import pytest

from tfrecast import Schema
from tfrecast.errors import SchemaError, UsageError
from tfrecast.schema.matching import check_tfrecord_shapes

RAGGED = "dtype: int64, shape: [-1, -1], row_lengths: [n]"


@pytest.mark.parametrize(
    "text",
    [
        "features: {x: {dtype: float64, encoding: zlib, shape: [2, 2]}}",
        "features: {x: {dtype: bool, encoding: zlib_rows, shape: [-1, -1, -1], shape_key: s}}",
        "features: {x: {dtype: int8, encoding: raw_rows, shape: [-1, -1, -1, -1], shape_key: s,"
        " row_lengths: [n], shape_row_lengths: [m]}}",
        f"features: {{x: {{{RAGGED}, default: []}}}}",
        "features: {x: {dtype: int64, labels: [1, 'null', no, '', 'a, b', 01], default: -1}}",
        "features: {x: {dtype: bytes, shape: [-1], media: video}}",
        "record: {x: bytes}\nignore: [day]",
        "record: {x: {dtype: float32, encoding: tensor, shape: [-1, -1]}}",
    ],
)
def test_schema_round_trips_through_yaml_and_pickle(text):
    schema = Schema.parse(text)
    assert Schema.parse(replace(schema).to_yaml()) == schema == pickle.loads(pickle.dumps(schema))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("dtype: string, encoding: zlib", "cannot be stored as zlib"),
        ("dtype: int8, encoding: raw_rows", r"needs a shape such as `\[-1\]`"),
        ("dtype: int8, encoding: raw_rows, shape: [-1, -1, -1]", "only one dimension"),
        ("dtype: int8, shape: [-1], row_lengths: [n]", r"such as `\[-1, -1\]`"),
        ("dtype: int8, shape: [-1, -1, -1], row_lengths: [n]", "one more key"),
        ("dtype: int8, shape: [-1, -1], row_lengths: n", "must be a list"),
        ("dtype: int8, shape: [-1, -1], row_lengths: [x]", "one key twice"),
        ("dtype: int8, shape: [-1, -1], row_lengths: [y]", "same key as"),
        ("dtype: int8, shape_key: s", "no dimension to describe"),
        ("dtype: int8, encoding: tensor, shape: [-1], shape_key: s", "stores its own"),
        (f"{RAGGED}, shape_row_lengths: [m]", "needs `shape_key`"),
        (f"{RAGGED}, default: [[1]]", r"only `\[\]`"),
        ("dtype: float32, labels: [a]", "integer dtypes"),
        ("dtype: int8, labels: [a, b, a]", "2 times"),
        ("dtype: int8, labels: [a], default: 1", "a label index"),
        ("dtype: string, media: image", "applies to `dtype: bytes`"),
        ("dtype: bytes, media: photo", "image, audio, video"),
    ],
)
def test_invalid_option_is_reported(options, expected):
    with pytest.raises(SchemaError, match=expected):
        Schema.parse(f"features: {{x: {{{options}}}, y: int64}}")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{a: bytes, b: bytes}", "one column"),
        ("{a: int64}", "raw, zlib or tensor"),
        ("{a: {dtype: bytes, shape: [-1]}}", "remove `shape`"),
        ("{a: {dtype: bytes, nullable: true}}", "remove `nullable`"),
        ("{a: bytes}\nfeatures: {b: bytes}", "remove the features"),
    ],
)
def test_invalid_record_section_is_reported(text, expected):
    with pytest.raises(SchemaError, match=expected):
        Schema.parse(f"record: {text}")


def test_record_schema_rejects_extra_columns():
    schema, other = Schema.parse("record: {a: bytes}"), Schema.parse("features: {n: int64}")
    assert schema != Schema.parse("features: {a: bytes}")
    extended = schema.with_features(schema.features + other.features)
    with pytest.raises(UsageError, match="cannot store other columns"):
        check_tfrecord_shapes(extended)
    assert extended.with_features(extended.features[:1]) == schema
