"""Schemas built from features.json. tests/integration/test_tfds.py compares them with TFDS."""

import json
from pathlib import Path

import pytest

from support.records import make_example, write_tfrecords
from support.tfds_directories import (
    PACKAGE,
    make_features_dict,
    make_node,
    make_sequence,
    make_tensor,
    write_tfds_directory,
)
from tfrecast import DataError, Schema
from tfrecast.codec.parser import Key
from tfrecast.inference.inferred_feature import InferredFeature
from tfrecast.inference.tfds import infer_tfds_schema
from tfrecast.readers.tfds import find_tfds
from tfrecast.storage.registry import StorageRegistry


def infer_schema(directory, features, keys=None, safe_names=False):
    """`keys` are the keys that inference from records returns. If None, it must not be called."""

    def infer_features():
        assert keys, "the records were read"
        return [InferredFeature(Key(key, False), {"dtype": "int64"}) for key in keys]

    dataset = find_tfds(StorageRegistry(None), str(write_tfds_directory(directory, features)))
    # The default records do not have the keys of `features`.
    for shard in directory.glob("*.tfrecord-*"):
        shard.write_bytes(b"")
    return infer_tfds_schema(StorageRegistry(None), dataset, infer_features, safe_names)


def make_legacy_node(python_class, **content):
    return {"type": f"{PACKAGE}.module.{python_class}", "content": content}


def make_class_label(count):
    return make_node("ClassLabel", "classLabel", numClasses=str(count))


LEGACY_INT = make_legacy_node("Tensor", shape=[], dtype="int32")
CASES = {
    "optional": (make_tensor("int8", optional=True), "x: {dtype: int8, nullable: true}"),
    "empty": (make_tensor("int8", 0), "x: {dtype: int8, shape: [-1]}"),
    "bfloat16": (make_tensor("bfloat16"), "x: float32"),
    "zlib steps": (
        make_sequence(make_tensor("float64", 2, encoding="zlib"), 5),
        "x: {dtype: float64, encoding: zlib_rows, shape: [5, 2]}",
    ),
    "ragged": (
        make_sequence(make_sequence(make_tensor("bool"))),
        "x: {key: x/ragged_flat_values, dtype: bool, shape: [-1, -1],"
        " row_lengths: [x/ragged_row_lengths_0]}",
    ),
    "packed audio": (
        make_node("Audio", "audio", dtype="int16", shape={"dimensions": ["-1"]}, encoding="BYTES"),
        "x: {dtype: int16, encoding: raw, shape: [-1]}",
    ),
    "token ids": (
        make_node("Text", "jsonFeature", json='{"use_encoder": true}'),
        "x: {dtype: int64, shape: [-1]}",
    ),
    "message as text": (
        make_legacy_node("Tensor")
        | {"content": '{"dtype": "uint8"}', "proto_cls": "TensorFeature"},
        "x: uint8",
    ),
    "legacy tensor": (
        make_legacy_node("Tensor", shape=[None, 3], dtype="float32"),
        "x: {dtype: float32, shape: [-1, 3]}",
    ),
    "legacy sequence": (
        make_legacy_node(
            "Sequence", feature=make_legacy_node("FeaturesDict", features=LEGACY_INT), length=None
        ),
        "x/features: {dtype: int32, shape: [-1]}",
    ),
    "legacy label": (
        make_legacy_node("ClassLabel", num_classes=4),
        "x: {dtype: int64, min: -1, max: 3}",
    ),
    "legacy box": (make_legacy_node("BBoxFeature"), "x: {dtype: float32, shape: [4]}"),
    "legacy video": (
        make_legacy_node("Video", shape=[8, None, None, 3], encoding_format="png"),
        "x: {dtype: bytes, shape: [8], media: image}",
    ),
    "legacy audio": (
        make_legacy_node("Audio", shape=[None], dtype="int64", file_format=None, sample_rate=None),
        "x: {dtype: int64, shape: [-1]}",
    ),
    "legacy translation": (make_legacy_node("Translation", languages=["en"]), "x/en: string"),
}


@pytest.mark.parametrize("case", CASES)
def test_feature_node_yields_expected_declaration(tmp_path, case):
    feature, declaration = CASES[case]
    inference = infer_schema(tmp_path, make_legacy_node("FeaturesDict", x=feature))
    assert inference.schema == Schema.parse(f"features:\n  {declaration}")
    assert (inference.records, inference.warnings) == (3, [])


def test_labels_are_preserved_as_strings(tmp_path):
    names = ["007", "1e3", "true", "null", "~", "a, b: [c] # d", 'é"\\', "x\x1by", "2020-01-01"]
    (tmp_path / "a-b.c.labels.txt").write_bytes("\r\n".join(names).encode())
    features = make_features_dict(
        {"a": make_sequence(make_features_dict({"b/c": make_class_label(len(names))}))}
    )
    (feature,) = infer_schema(tmp_path, features).schema.features
    assert (feature.name, list(feature.labels)) == ("a/b/c", names)


@pytest.mark.parametrize("labels_content", [b"", b"a\n", b"a\nb\nc\n", b"a\n a\n", b"\xff\nb\n"])
def test_invalid_labels_file_yields_range_and_warning(tmp_path, labels_content):
    (tmp_path / "x.labels.txt").write_bytes(labels_content)
    inference = infer_schema(tmp_path, make_features_dict({"x": make_class_label(2)}))
    (feature,) = inference.schema.features
    assert (feature.labels, feature.max) == ((), 1)
    assert "x.labels.txt" in inference.warnings[0]


@pytest.mark.parametrize(
    "unknown_node",
    [
        {"pythonClassName": "mine.Tensor", "tensor": {"dtype": "int8"}},
        make_node("Novel", "novel"),
        make_tensor("complex64", encoding="bytes"),
        make_sequence(make_tensor("int8", -1)),
    ],
)
def test_unknown_feature_and_unlisted_key_are_inferred_from_records(tmp_path, unknown_node):
    features = make_features_dict(
        {"x": unknown_node, "x/known": make_tensor("int8"), "xy": make_tensor("int8")}
    )
    inference = infer_schema(tmp_path, features, ["unlisted", "x", "x/a", "x/known", "xy"])
    dtypes = {feature.name: feature.dtype for feature in inference.schema.features}
    assert dtypes == {
        "x": "int64",
        "x/a": "int64",
        "x/known": "int8",
        "xy": "int8",
        "unlisted": "int64",
    }
    assert [warning.split()[1] for warning in inference.warnings] == ['"x"', '"unlisted"']


def test_string_feature_is_bytes_if_sampled_values_are_not_utf8(tmp_path):
    features = make_features_dict(
        {"text": make_tensor("string"), "blobs": make_sequence(make_tensor("string"))}
    )
    dataset = find_tfds(StorageRegistry(None), str(write_tfds_directory(tmp_path, features)))
    records = [b"\xff", make_example({"text": "é", "blobs": [b"a", b"\xff"]})]
    write_tfrecords(Path(min(dataset.splits["train"])), records)
    declared = infer_tfds_schema(StorageRegistry(None), dataset, None, False).schema.features
    assert {f.name: f.dtype for f in declared} == {"text": "string", "blobs": "bytes"}


def test_missing_features_json_infers_from_records(tmp_path):
    inference = infer_schema(tmp_path, None, ["id"])
    assert inference.schema == Schema.parse("features: {id: int64}")
    assert "no features.json" in inference.warnings[0]


def test_safe_names_keep_the_keys(tmp_path):
    grid = make_tensor("int8", -1, -1, encoding="bytes")
    features = make_features_dict({"a": make_features_dict({"b": make_tensor("int8"), "c": grid})})
    declared = infer_schema(tmp_path, features, safe_names=True).schema.features
    assert [(f.name, f.key) for f in declared] == [("a_b", "a/b"), ("a_c", "a/c/value")]


@pytest.mark.parametrize(
    "features",
    [
        [1],
        {"pythonClassName": 1, "tensor": {}},
        make_features_dict({}),
        make_features_dict({"x": None}),
        make_features_dict({"x": make_node("Tensor", "tensor")}),
        make_features_dict({"x": make_tensor("int8", "many")}),
        make_features_dict({"x": make_legacy_node("Translation", languages=[1])}),
        make_features_dict({"a/b": LEGACY_INT, "a": make_features_dict({"b": LEGACY_INT})}),
    ],
    ids=lambda features: str(len(json.dumps(features))),
)
def test_malformed_feature_tree_raises_bad_metadata(tmp_path, features):
    with pytest.raises(DataError) as raised:
        infer_schema(tmp_path, features)
    assert (raised.value.reason, raised.value.file) == ("bad_metadata", f"{tmp_path}/features.json")
