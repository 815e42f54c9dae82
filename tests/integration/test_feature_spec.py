"""The printed feature spec, run by TensorFlow, returns the values that tfrecast stored."""

import math
import random
import zlib
from itertools import pairwise

import numpy as np
import pytest

from support.codec import is_identical, make_schema
from support.records import EmptyList, make_example, write_tfrecords
from support.schemas import generate_row, generate_schema
from tfrecast import Schema, decode, encode, to_example
from tfrecast.inference.feature_spec import generate_feature_spec

tf = pytest.importorskip("tensorflow")

NO_INTEGERS = EmptyList("int64_list")


def execute_code(code):
    namespace = {}
    exec(code, namespace)
    return namespace


def to_lists(value):
    if not isinstance(value, tf.RaggedTensor):
        return np.asarray(value.numpy(), object if value.dtype == tf.string else None).tolist()
    items, splits = to_lists(value.values), value.row_splits.numpy()
    return [items[start:end] for start, end in pairwise(splits)]


def parse_records(code, records):
    """Parses `records` through tf.data, which traces `parse` as a graph."""
    parse = tf.autograph.experimental.do_not_convert(execute_code(code)["parse"])
    dataset = tf.data.Dataset.from_tensor_slices(records).map(parse)
    return [{name: to_lists(value) for name, value in row.items()} for row in dataset]


def to_bytes(value):
    if isinstance(value, list):
        return list(map(to_bytes, value))
    return value.encode() if isinstance(value, str) else value


def check_cell(actual, cell, feature):
    is_variable_list = feature.encoding.endswith("_list") and feature.sizes.count(-1) == 1
    if feature.nullable and is_variable_list and cell is None:
        assert np.size(actual) == 0
    elif feature.nullable and not is_variable_list:
        assert is_identical(actual, [] if cell is None else [to_bytes(cell)]), feature
    else:
        assert is_identical(actual, to_bytes(cell)), feature


@pytest.mark.parametrize("seed", [*range(8), 13, 37])
def test_random_schemas_parse_to_stored_values(seed):
    rng = random.Random(seed)
    schema = generate_schema(rng)
    rows = [generate_row(rng, schema) for _ in range(8)]
    records = [to_example(row, schema) for row in rows]
    for actual, row in zip(
        parse_records(generate_feature_spec(schema), records), rows, strict=True
    ):
        assert actual.keys() == row.keys()
        for feature in schema.features:
            pair = actual[feature.name], row[feature.name]
            for cells in zip(*pair, strict=True) if feature.is_sequence else [pair]:
                check_cell(*cells, feature)


def encode_raw(dtype, *values):
    return np.array(values, dtype).tobytes()


def serialize_tensor(dtype, values):
    return tf.io.serialize_tensor(tf.constant(values, dtype)).numpy()


# A declaration of x, then for each record its features and the expected value.
CASES = [
    ("bool, default: true", ({}, True), ({"x": None}, True), ({"x": 0}, False)),
    ("int8, shape: [2, 2], default: -1", ({}, [[-1, -1], [-1, -1]])),
    ("string, shape: [2], default: [é, '\"']", ({}, ["é".encode(), b'"'])),
    ("float32, shape: [2], default: [.nan, -.inf]", ({}, [math.nan, -math.inf])),
    ("float64, default: 0.25", ({}, 0.25), ({"x": 0.5}, 0.5)),
    (f"uint64, default: {2**64 - 1}", ({}, 2**64 - 1), ({"x": -2}, 2**64 - 2)),
    ("uint32, encoding: raw, shape: [2], default: 7", ({}, [7, 7])),
    ("int64, shape: [-1], default: []", ({}, []), ({"x": [1, 2]}, [1, 2])),
    ("int64, shape: [-1, 2], default: [[1, 2]]", ({}, [[1, 2]]), ({"x": NO_INTEGERS}, [])),
    ("int16, encoding: tensor, shape: [-1, 2], default: []", ({}, [])),
    ("int32, shape: [2], pad: 9, default: 0", ({}, [0, 0]), ({"x": NO_INTEGERS}, [9, 9])),
    ("bytes, shape: [2], pad: z, nullable: true", ({}, []), ({"x": "a"}, [[b"a", b"z"]])),
    (
        "int8, encoding: tensor, shape: [2, 1], pad: 0",
        ({"x": serialize_tensor("int8", [[4]])}, [[4], [0]]),
    ),
    ("timestamp, unit: ns, encoding: raw", ({"x": encode_raw("i8", 2**62 + 1)}, 2**62 + 1)),
    ("date, default: 1970-01-03", ({}, 2), ({"x": -1}, -1)),
    (
        "float64, encoding: zlib, shape: [-1], nullable: true",
        ({"x": zlib.compress(encode_raw("f8", 0.1))}, [[0.1]]),
        ({"x": zlib.compress(b"")}, [[]]),
        ({}, []),
    ),
    (
        "float16, encoding: raw_rows, shape: [-1, 2], default: []",
        ({"x": [encode_raw("f2", 1, 2), encode_raw("f2", 3, 4)]}, [[1.0, 2.0], [3.0, 4.0]]),
        ({}, []),
    ),
    (
        "uint64, encoding: zlib_rows, shape: [-1, 2, -1], default: []",
        (
            {"x": [zlib.compress(encode_raw("u8", 1, 2)), zlib.compress(b"")]},
            [[[1], [2]], [[], []]],
        ),
        ({}, []),
    ),
    (
        "int64, shape: [-1, -1], shape_key: s, nullable: true",
        ({"x": [1, 2], "s": [2, 1]}, [[[1], [2]]]),
        ({"x": NO_INTEGERS, "s": [2, 0]}, [[[], []]]),
        ({}, []),
    ),
    (
        "bool, encoding: raw_rows, shape: [-1, -1, -1], shape_key: s",
        ({"x": [b"\1\0", b"\0"], "s": [2, 1, 1, 1]}, [[[True], [False]], [[False]]]),
    ),
    (
        "string, shape: [-1, -1, -1], row_lengths: [m, n], nullable: true",
        ({"x": ["a", "b"], "m": [0, 2], "n": [2, 0]}, [[], [[b"a", b"b"], []]]),
        ({}, []),
    ),
    (
        "int16, encoding: raw_rows, shape: [-1, -1, 2], row_lengths: [n]",
        ({"x": [encode_raw("i2", 1, 2)], "n": [0, 1]}, [[], [[1, 2]]]),
    ),
    (
        "int8, encoding: raw_rows, shape: [-1, -1, -1], row_lengths: [n], shape_key: s,"
        " shape_row_lengths: [m]",
        ({"x": [b"\1", b"\2\3"], "n": [2, 0], "m": [2, 0], "s": [1, 2]}, [[[1], [2, 3]], []]),
    ),
]


def check_original_and_reencoded(schema, records, values):
    actual = parse_records(
        generate_feature_spec(schema), records + encode(decode(records, schema), schema)
    )
    assert is_identical([row["x"] for row in actual], values * 2)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_feature_options_parse_in_context_and_sequence(case):
    options, (stored, values) = f"{{dtype: {case[0]}}}", zip(*case[1:], strict=True)
    check_original_and_reencoded(
        make_schema(options), list(map(make_example, stored)), list(values)
    )

    schema = make_schema(options, "sequence_features")
    steps = {key: [step.get(key) for step in stored] for key in schema.features[0].keys}
    check_original_and_reencoded(
        schema, [make_example(None, steps), make_example()], [list(values), []]
    )


@pytest.mark.parametrize(
    ("declaration", "payload", "value"),
    [
        ("bytes", b"\xff", b"\xff"),
        ("{dtype: uint8, encoding: zlib, shape: [-1, 1]}", zlib.compress(b"\1\2"), [[1], [2]]),
        ("{dtype: float64, encoding: tensor}", serialize_tensor("float64", 0.1), 0.1),
    ],
    ids=["bytes", "zlib", "tensor"],
)
def test_non_example_records_parse(declaration, payload, value):
    code = generate_feature_spec(Schema.parse(f"record:\n  x: {declaration}"))
    assert parse_records(code, [payload]) == [{"x": value}]


def test_names_are_escaped_in_generated_code():
    names = ["a'] + 1/0 #", '"""', "\\", "é\u2028\u202e\x85", "{x}", "a b/c.d"]
    features = {name: {"dtype": "int8", "labels": names} for name in names}
    features["v"] = {"dtype": "int64", "shape": [names[0], -1]}
    code = generate_feature_spec(Schema.from_dict({"features": features}))
    assert code.replace("\n", "").isprintable()
    assert execute_code(code)["labels"] == dict.fromkeys(names, names)
    row = dict.fromkeys(names, 2)
    assert parse_records(code, [make_example(row | {"v": [1, 2]})]) == [row | {"v": [[1], [2]]}]


def test_cli_feature_spec_parses_input_and_output(cli, tmp_path):
    records = [make_example({"id": n, "tags": ["a"] * (n + 1)}) for n in range(2)]
    data = write_tfrecords(tmp_path / "in", records)
    inferred = cli("infer", "--input", data, "--feature_spec").out
    assert execute_code(inferred)["feature_spec"]["id"] == tf.io.FixedLenFeature([], tf.int64)
    assert parse_records(inferred, records) == [
        {"id": 0, "tags": [b"a"]},
        {"id": 1, "tags": [b"a"] * 2},
    ]

    (tmp_path / "to.yaml").write_text("features: {id: {dtype: float64, encoding: raw}}")
    options = ["--format", "tfrecord", "--output_schema", tmp_path / "to.yaml"]
    assert cli("convert", "--input", data, "--output", tmp_path / "out", *options).code == 0
    saved = cli("infer", "--feature_spec", "--schema", tmp_path / "out.meta/schema.yaml").out
    written = list(tf.data.TFRecordDataset(sorted((tmp_path / "out").glob("part-*"))))
    assert is_identical(parse_records(saved, written), [{"id": 0.0}, {"id": 1.0}])
    assert cli("infer", "--input", data, "--schema", tmp_path / "to.yaml").code == 2
    (tmp_path / "job.yaml").write_text(f"input: {data}\nschema: not_written_yet.yaml")
    assert cli("infer", "--config", tmp_path / "job.yaml", "--feature_spec").out == inferred
