"""A schema has value semantics: it can be derived, pickled and formatted as YAML."""

import dataclasses
import math
import pickle
import random

import pyarrow as pa
import pytest

from support.codec import is_identical
from support.reference import nest_values
from support.schemas import generate_row, generate_schema
from tfrecast import Schema, SchemaError, UsageError, decode, encode
from tfrecast.codec.from_arrow import infer_feature
from tfrecast.schema.matching import check_tfrecord_shapes

TEXT = b"""# Mine.
features:
  image: {dtype: uint8, encoding: raw, shape: [height, width]}  # pixels
  mask: {dtype: bool, shape: [height, width]}
  height: int64
  width: {dtype: int64}
  boxes: {key: image/boxes, dtype: float32, shape: [objects, 4]}
"""
IMAGES = Schema.parse(TEXT, "images.yaml")
NAMES = ["on", "null", "007", "1e3", "a: b", "#", "<<", "~", "é", "\u2028", '"', "? ", "k" * 2000]
VALUES = {
    "string": ["", "no", "1", "a\nb", "é\0"],
    "bytes": [b"", b"\xff", b"text"],
    "bool": [True, False],
    "uint64": [0, 2**64 - 1],
    "int8": [-128, 0, 5],
    "float16": [0.1, -0.0, 65504, math.inf, math.nan],
    "float32": [0.1, 1e-45, 3e38, -math.inf, math.nan],
    "float64": [0.1, 5e-324, 1e22, math.nan],
    "date": [0, -(2**31), "0001-01-01", "2024-02-29"],
    "timestamp": [-1, 10**15, "2024-02-29T01:02:03+05:30"],
}
BOUNDS = [{}, {"min": -1e300, "max": 1e300}, {"max": math.inf}, {"min": -0.1}, {"max": 10**17}]


def round_trip_pickle(value):
    return pickle.loads(pickle.dumps(value))


def select_columns(schema, *names):
    by_name = {feature.name: feature for feature in schema.features}
    return schema.with_features(by_name.get(name, name) for name in names)


def test_parsed_schema_keeps_source_and_file():
    for schema in (IMAGES, round_trip_pickle(IMAGES)):
        assert (schema, schema.to_yaml(), schema.file) == (IMAGES, TEXT, "images.yaml")


def test_derived_schema_regenerates_yaml():
    derived = round_trip_pickle(
        dataclasses.replace(IMAGES, features=IMAGES.features[:1:-1], ignore=["*"])
    )
    assert derived == Schema(IMAGES.features[:1:-1], ("*",))
    assert derived.shape_order == (1, 2, 0)
    assert derived.to_yaml().decode().splitlines() == [
        "features:",
        "  boxes: {key: image/boxes, dtype: float32, shape: [objects, 4]}",
        "  width: int64",
        "  height: int64",
        'ignore: ["*"]',
    ]


def test_cached_properties_are_not_pickled():
    schema = Schema.parse(TEXT)
    before = pickle.dumps(schema)
    decode([], schema), schema.is_ignored("x"), hash(schema)
    assert pickle.dumps(schema) == before


@pytest.mark.parametrize(
    ("features", "expected"),
    [((), "no features"), (IMAGES.features[:1], "one dimension"), (IMAGES.features * 2, "twice")],
)
def test_constructor_rejects_invalid_features(features, expected):
    with pytest.raises(SchemaError, match=expected):
        Schema(features)


def generate_options(rng):
    dtype = rng.choice(list(VALUES))
    shape = rng.choice([[], [1], [2], [2, 2], [-1], [-1, 2], [2, -1, 3], ["null", -1]])
    dims = [size if size in (1, 2, 3) else rng.randrange(3) for size in shape]
    values = rng.choices(VALUES[dtype], k=math.prod(dims))
    optional = {
        "key": rng.choice(NAMES) + str(rng.random()),
        "sequence": True,
        "default": rng.choice([nest_values(values, dims), values, *values[:1]]),
        "pad": rng.choice(VALUES[dtype]),
        **dict.fromkeys(["nullable", "round", "allow_nan"], True),
        **rng.choice(BOUNDS),
    }
    options = {"dtype": dtype, "shape": shape, "encoding": rng.choice(["tensor", "raw"])}
    if dtype == "timestamp":
        options["unit"] = rng.choice(["s", "ms", "us", "ns"])
    return options | {option: value for option, value in optional.items() if rng.random() < 0.35}


def generate_feature(rng, name):
    while True:
        try:
            return Schema.from_dict({"features": {name: generate_options(rng)}}).features[0]
        except SchemaError:
            continue


def test_yaml_parses_back_to_an_equal_schema():
    rng = random.Random(0)
    for _ in range(100):
        features = [generate_feature(rng, name) for name in rng.sample(NAMES, rng.randint(1, 5))]
        schema = Schema(features, rng.sample(NAMES, rng.randrange(3)))
        assert Schema.parse(schema.to_yaml()) == schema == round_trip_pickle(schema), (
            schema.to_yaml()
        )


@pytest.mark.parametrize("names", [("image", "width", "height"), ("image", "height"), ("boxes",)])
def test_inferable_shapes_are_unchanged(names):
    derived = select_columns(IMAGES, *names)
    check_tfrecord_shapes(derived)
    assert set(derived.features) < set(IMAGES.features)
    assert tuple(derived.arrow_schema.names) == names


def test_uninferable_shape_is_rejected_only_for_tfrecord():
    derived = round_trip_pickle(select_columns(IMAGES, "image"))
    assert derived.arrow_schema.field("image") == IMAGES.arrow_schema.field("image")
    with pytest.raises(UsageError, match=r'(?s)"height" and "width" is dropped.*encoding: tensor'):
        check_tfrecord_shapes(derived)


@pytest.mark.parametrize("name", ["width", "objects"])
def test_new_column_does_not_bind_existing_dimension(name):
    others = (feature for feature in IMAGES.features if feature.name != name)
    derived = IMAGES.with_features(
        [*others, dataclasses.replace(IMAGES.features[3], name=name, key=name)]
    )
    row = {"image": [[1, 2]], "mask": [[True, False]], "height": 1, "width": 2, "boxes": []}
    records = encode(pa.RecordBatch.from_pylist([row | {name: 9}]), derived)
    assert decode(records, Schema.parse(derived.to_yaml())).to_pylist() == [row | {name: 9}]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["boxes", infer_feature("image/boxes", pa.int8())], 'same key as "boxes"'),
        (["boxes", "boxes"], "given twice"),
        ([infer_feature("a\udc80", pa.int8())], "rename it"),
        ([], "no column"),
    ],
)
def test_conflicting_columns_are_rejected(names, expected):
    with pytest.raises(UsageError, match=expected):
        select_columns(IMAGES, *names)


def test_random_column_selection_round_trips():
    rng = random.Random(0)
    for _ in range(60):
        schema = generate_schema(rng)
        selected = rng.sample(schema.features, rng.randint(1, len(schema.features)))
        name = rng.choice(["size", "n", "m", "other"])
        derived = schema.with_features(
            [
                *(feature for feature in selected if feature.name != name),
                infer_feature(name, pa.int8()),
            ]
        )
        rows = [generate_row(rng, schema) | {name: 7} for _ in range(4)]
        batch = pa.RecordBatch.from_pylist(rows, derived.arrow_schema)
        decoded = decode(encode(batch, derived), Schema.parse(derived.to_yaml()))
        assert is_identical(decoded.to_pylist(), batch.to_pylist()), derived.to_yaml()
