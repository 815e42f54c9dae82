"""Writes the files of a TensorFlow Datasets directory without TFDS."""

import json

from support.datasets import make_records
from support.records import write_tfrecords

PACKAGE = "tensorflow_datasets.core.features"


def make_node(python_class, field, **content):
    return {"pythonClassName": f"{PACKAGE}.module.{python_class}", field: content}


def make_tensor(dtype, *dimensions, **content):
    shape = {"dimensions": list(map(str, dimensions))}
    return make_node("Tensor", "tensor", dtype=dtype, shape=shape, **content)


def make_sequence(feature, length=-1):
    return make_node("Sequence", "sequence", feature=feature, length=str(length))


def make_features_dict(features):
    return make_node("FeaturesDict", "featuresDict", features=features)


NUMBERED_FEATURES = make_features_dict(
    {"id": make_tensor("int32"), "name": make_node("Text", "text")}
)


def write_tfds_directory(directory, features=NUMBERED_FEATURES, name="pets", split=None, **info):
    """Writes ids 0 to 2 in two `train` shards. `split` and `info` override dataset_info.json."""
    for shard, ids in enumerate([range(2), range(2, 3)]):
        write_tfrecords(
            directory / f"{name}-train.tfrecord-0000{shard}-of-00002", make_records(ids)
        )
    splits = [{"name": "train", "shardLengths": ["2", "1"]} | (split or {})]
    (directory / "dataset_info.json").write_text(
        json.dumps({"name": name, "splits": splits} | info)
    )
    if features:
        (directory / "features.json").write_text(json.dumps(features))
    return directory
