"""TFDS directories whose JSON files omit keys of the records or record counts of the shards."""

import pytest

from support.datasets import make_records
from support.directories import read_ids_by_directory, write_tfds
from support.records import make_example, write_tfrecords
from support.tfds_directories import make_features_dict, make_tensor, write_tfds_directory
from tfrecast import Schema
from tfrecast.errors import DataError
from tfrecast.pipelines import convert, infer, read, validate

pytestmark = pytest.mark.usefixtures("loop_executor")

LAST_SHARD = "pets-train.tfrecord-00001-of-00002"


def write_version_1(directory, **split):
    return write_tfds_directory(directory, split={"shardLengths": None, "numShards": "2"} | split)


def test_key_missing_from_features_json_is_inferred(tmp_path):
    data = write_tfds_directory(tmp_path / "in", make_features_dict({"id": make_tensor("int32")}))
    report = convert(data, tmp_path / "out")
    assert report["warnings"] == [
        'feature "name" is not in features.json; it is inferred from the records'
    ]
    table = read(data).read_all()
    assert table.to_pylist() == [{"id": index, "name": f"row {index}"} for index in range(3)]
    assert table["id"].type == "int32"


def test_extra_key_of_one_split_is_nullable(tmp_path):
    write_tfds(tmp_path, {"train": [[0]], "test": [[1]]})
    write_tfrecords(
        tmp_path / "toy-test.tfrecord-00000-of-00001", [make_example({"id": 1, "url": "u"})]
    )
    assert validate(tmp_path)["status"] == "succeeded"
    assert read(tmp_path, input_split="test").read_all()["url"].to_pylist() == ["u"]


def test_extra_key_after_the_sample_has_a_hint_that_works(tmp_path):
    data = write_tfds_directory(tmp_path / "in")
    write_tfrecords(data / LAST_SHARD, [make_example({"id": 2, "url": "u"})])
    with pytest.raises(DataError, match=r"`tfrecast infer`.*`ignore: \[url\]`"):
        convert(data, tmp_path / "out")
    schema = Schema.parse(infer(data).text + "ignore: [url]")
    assert convert(data, tmp_path / "out", schema)["records_written"] == 3


@pytest.mark.parametrize("statistics", [{"numExamples": "3"}, None])
def test_split_without_shard_lengths_converts(cli, tmp_path, statistics):
    data = write_version_1(tmp_path / "in", statistics=statistics)
    convert(data, tmp_path / "out")
    assert read_ids_by_directory(tmp_path / "out") == {"train": [0, 1, 2]}
    assert len(cli("head", "--input", data).out.splitlines()) == 3


@pytest.mark.parametrize("ids", [[], [2, 3]])
def test_split_total_is_checked(tmp_path, ids):
    data = write_version_1(tmp_path / "in", statistics={"numExamples": "3"})
    write_tfrecords(data / LAST_SHARD, make_records(ids))
    with pytest.raises(DataError, match=f"has {2 + len(ids)} records, and .* says 3"):
        convert(data, tmp_path / "out")
    if not ids:
        report = convert(data, tmp_path / "out", allow_damaged=True)
        assert (report["records_written"], len(report["damaged"])) == (2, 1)


def test_missing_shard_without_a_length(tmp_path):
    data = write_version_1(tmp_path, statistics={"numExamples": "3"})
    (data / LAST_SHARD).unlink()
    assert validate(data)["error"]["reason"] == "missing_shards"
    assert validate(data, allow_missing_shards=True)["status"] == "succeeded"
