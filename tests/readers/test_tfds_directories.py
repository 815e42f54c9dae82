"""Detection of a TFDS directory and its shards."""

import os

import pytest

from support.interception import intercept_calls
from support.tfds_directories import write_tfds_directory
from tfrecast import DataError, UsageError
from tfrecast.limits import MAX_TFDS_METADATA_BYTES
from tfrecast.readers.tfds import find_tfds
from tfrecast.storage.registry import StorageRegistry


def find_dataset(directory):
    return find_tfds(StorageRegistry(None), str(directory))


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


@pytest.mark.parametrize("name", ["pets", "_pets", "{SPLIT}"])
def test_shard_paths_and_record_counts_are_listed(tmp_path, name):
    write_tfds_directory(tmp_path, name=name)
    create_files(tmp_path, f"{name}-train.array_record-00000-of-00002")
    shard = f"{tmp_path}/{name}-train.tfrecord"
    assert find_dataset(tmp_path).splits == {
        "train": {f"{shard}-00000-of-00002": 2, f"{shard}-00001-of-00002": 1}
    }


def test_filepath_template_is_applied(tmp_path):
    write_tfds_directory(tmp_path, split={"filepathTemplate": "{SPLIT}/{SHARD_INDEX}.{NUM_SHARDS}"})
    paths = [f"{tmp_path}/train/0000{shard}.00002" for shard in (0, 1)]
    assert list(find_dataset(tmp_path).splits["train"]) == paths


@pytest.mark.parametrize("ancestor", ["", "pets", "pets/small"])
def test_single_nested_version_is_found(tmp_path, ancestor):
    directory = write_tfds_directory(tmp_path / "pets/small/1.0.0")
    write_tfds_directory(tmp_path / "pets/small/incomplete.A1B2C3_2.0.0")
    create_files(tmp_path, "downloads/archive.zip", "pets/.config/metadata.json")
    assert find_dataset(tmp_path / ancestor).directory == str(directory)


def test_several_versions_are_listed(tmp_path):
    for name in ("big/1.0.0", "big/2.0.0", "small/1.0.0"):
        write_tfds_directory(tmp_path / name)
    with pytest.raises(UsageError, match=r"big/1.0.0, big/2.0.0, small/1.0.0\n"):
        find_dataset(tmp_path)


def test_incomplete_search_selects_no_version(tmp_path):
    write_tfds_directory(tmp_path / "a/1.0.0")
    for index in range(50):
        (tmp_path / f"b{index}").mkdir()
    with pytest.raises(UsageError, match=r"a/1.0.0, \.\.\."):
        find_dataset(tmp_path)


def test_other_data_beside_version_prevents_detection(tmp_path):
    write_tfds_directory(tmp_path / "pets/1.0.0")
    create_files(tmp_path, "wild/data.tfrecord")
    assert find_dataset(tmp_path) is None


@pytest.mark.parametrize("template", ["{}/part", "{}/a/b/c/d/e/part", "day={}/hour=1/part"])
def test_ordinary_tree_is_not_traversed(tmp_path, monkeypatch, template):
    create_files(tmp_path, *map(template.format, range(50)))
    calls = []
    intercept_calls(monkeypatch, ["list_directory"], lambda *call: calls.append(call))
    assert find_dataset(tmp_path) is None
    assert len(calls) <= 4


@pytest.mark.parametrize("content", ["", "{", "[]", '{"splits": {"train": {"num_examples": 3}}}'])
def test_unrelated_dataset_info_file_is_ignored(tmp_path, content):
    (tmp_path / "dataset_info.json").write_text(content)
    assert find_dataset(tmp_path) is None


def test_non_directory_is_not_a_dataset(tmp_path):
    create_files(tmp_path, "file")
    assert [find_dataset(tmp_path / name) for name in ("file", "absent", "*")] == [None] * 3


@pytest.mark.parametrize(
    ("split", "cause"),
    [
        ({"filepathTemplate": "../{SHARD_INDEX}"}, "inside the directory"),
        ({"filepathTemplate": "/data/{SHARD_INDEX}"}, "inside the directory"),
        ({"filepathTemplate": "file:///{SHARD_INDEX}"}, "inside the directory"),
        ({"filepathTemplate": "a\0{SHARD_INDEX}"}, "inside the directory"),
        ({"filepathTemplate": "{SPLIT}"}, "two shards"),
        ({"filepathTemplate": "{COLOUR}"}, "unknown variable"),
        ({"filepathTemplate": "x" * 5000}, "too long"),
        ({"name": ".."}, "cannot name a split"),
        ({"name": "a/b"}, "cannot name a split"),
        ({"name": None}, "cannot name a split"),
        ({"shardLengths": ["-1"]}, "not a count"),
        ({"shardLengths": [1.5]}, "not a count"),
        ({"shardLengths": "12"}, "record counts"),
        ({"shardLengths": [], "numShards": "-2"}, "not a count"),
        ({"shardLengths": [], "numShards": "9" * 18}, "more than"),
        ({"shardLengths": []}, "no shards"),
    ],
)
def test_invalid_split_metadata_raises(tmp_path, split, cause):
    with pytest.raises(DataError, match=cause) as raised:
        find_dataset(write_tfds_directory(tmp_path, split=split))
    assert raised.value.file == f"{tmp_path}/dataset_info.json"


@pytest.mark.parametrize(
    "content", [b"", b'{"splits": [', b"\xff\xfe\xfd", b"[" * 100_000], ids=len
)
def test_invalid_json_raises(tmp_path, content):
    (write_tfds_directory(tmp_path) / "dataset_info.json").write_bytes(content)
    with pytest.raises(DataError, match="not valid JSON"):
        find_dataset(tmp_path)


def test_oversized_json_raises(tmp_path):
    os.truncate(write_tfds_directory(tmp_path) / "dataset_info.json", MAX_TFDS_METADATA_BYTES + 1)
    with pytest.raises(DataError, match="the limit is"):
        find_dataset(tmp_path)


@pytest.mark.parametrize("declared_format", ["array_record", "tfrecord"])
def test_tfrecord_shards_are_required_regardless_of_declared_format(tmp_path, declared_format):
    write_tfds_directory(tmp_path, fileFormat=declared_format)
    create_files(tmp_path, "pets-train.array_record-00000-of-00002")
    for shard in find_dataset(tmp_path).splits["train"]:
        os.remove(shard)
    with pytest.raises(DataError, match=r"no TFRecord shards.*array_record"):
        find_dataset(tmp_path)
