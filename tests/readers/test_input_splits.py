import json

import pyarrow as pa
import pytest

from support.api import convert, infer, read, validate
from support.conversions import (
    PARSED_NUMBERED_SCHEMA,
    SMALL_SIZES,
    convert_in_bundles,
    parametrize_formats,
)
from support.directories import read_ids_by_directory, write_files
from support.records import make_example, write_tfrecords
from tfrecast.errors import DataError, UsageError

pytestmark = pytest.mark.usefixtures("loop_executor")

TWO_SPLITS = {"train-0": [0, 1], "train-1": [2], "test-0": [3, 4]}


def write_one_id_per_file(root, names):
    return write_files(root, {name: [index] for index, name in enumerate(names.split())})


def read_ids(*arguments, **options):
    return read(*arguments, **options).read_all()["id"].to_pylist()


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("train/a eval/a eval/b", {"train": [0], "eval": [1, 2]}),
        ("Split-train/a.gz Split-unlabelled/a.gz", {"train": [0], "unlabelled": [1]}),
        ("train/a", {"train": [0]}),
        (
            "training/a validation/a test.tfrecord",
            {"training": [0], "validation": [1], "test": [2]},
        ),
        ("train0001.x Test.x coco_val.record-0-of-1", {"train": [0], "test": [1], "val": [2]}),
        ("a-0-of-1.train a-0-of-1.test", {"train": [0], "test": [1]}),
        ("test_data-train test_data-test", {"train": [0], "test": [1]}),
        ("train-0 train_dev-0", {"train": [0], "train_dev": [1]}),
        ("training-0 testing.x", {"training": [0], "testing": [1]}),
        ("train-0 train-1", {".": [0, 1]}),
        ("train.x test_iid.x test_ood.x", {"train": [0], "test_iid": [1], "test_ood": [2]}),
        ("toy-val_a.tfrecord toy-val_b.tfrecord.gz", {"val_a": [0], "val_b": [1]}),
        ("test-0 test-hard-0 test-hard-1", {"test": [0], "test_hard": [1, 2]}),
        ("in_domain_test ood_test train", {"in_domain_test": [0], "ood_test": [1], "train": [2]}),
        ("dev_r1-0-of-1 dev_r2-0-of-1", {"dev_r1": [0], "dev_r2": [1]}),
        ("test_2019-0-of-1 test_2020-0-of-1", {"test_2019": [0], "test_2020": [1]}),
        ("test/a test_ood.tfrecord", {"test": [0], "test_ood": [1]}),
        ("train_shuffled test_clean", {"train": [0], "test": [1]}),
        ("train-0-of-2-9f.x train-1-of-2-c4.x test.x", {"train": [0, 1], "test": [2]}),
        ("train-2027-01-01-0-of-1 train-2027-01-02-0-of-1", {".": [0, 1]}),
        ("train-0f3a9c1e train-part3 train0001 train0002 train_shard_4", {".": [0, 1, 2, 3, 4]}),
        ("testimony training_logs", {".": [0, 1]}),
        ("contest restrain", {".": [0, 1]}),
    ],
)
def test_splits_are_inferred_from_names(tmp_path, names, expected):
    report = convert(
        write_one_id_per_file(tmp_path / "in", names), tmp_path / "out", PARSED_NUMBERED_SCHEMA
    )
    assert read_ids_by_directory(tmp_path / "out") == expected
    assert report["splits"] == {name: len(ids) for name, ids in expected.items() if name != "."}
    assert report["warnings"] == []


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("2027-01-01/a 2027-01-02/a", "has subdirectories"),
        ("_SUCCESS 2027-01-01/a 2027-01-02/a", "has subdirectories"),
        ("training_logs/a testimony/a", "has subdirectories"),
        ("train/a test/a logs/a", "has subdirectories"),
        ("train/a Split-train/a", "has subdirectories"),
        ("train/a test/a extra", "extra belongs to none"),
        ("train-0 test-0 extra", "extra belongs to none"),
    ],
)
def test_ambiguous_splits_are_rejected(tmp_path, names, message):
    with pytest.raises(UsageError, match=message):
        convert(
            write_one_id_per_file(tmp_path / "in", names), tmp_path / "out", PARSED_NUMBERED_SCHEMA
        )


def test_no_glob_is_hinted_for_directories_named_like_splits(tmp_path):
    with pytest.raises(UsageError, match="has subdirectories") as raised:
        read(
            write_one_id_per_file(tmp_path, "train/a test_iid/a test_ood/a"), PARSED_NUMBERED_SCHEMA
        )
    assert "*" not in raised.value.hint


def test_split_count_is_limited(tmp_path):
    for index in range(1001):
        (tmp_path / f"train_class{index}").touch()
    with pytest.raises(UsageError, match="1,001 splits"):
        read(tmp_path, PARSED_NUMBERED_SCHEMA)


def test_one_split_word_among_other_files_is_merged_with_a_warning(tmp_path):
    report = convert(
        write_one_id_per_file(tmp_path / "in", "dev-0 prod-0"),
        tmp_path / "out",
        PARSED_NUMBERED_SCHEMA,
    )
    assert read_ids_by_directory(tmp_path / "out") == {".": [0, 1]}
    assert "--input_split dev" in report["warnings"][0]


def test_one_schema_is_inferred_across_splits(tmp_path):
    write_tfrecords(tmp_path / "in/train", [make_example({"id": 0, "label": 1})])
    write_tfrecords(tmp_path / "in/test", [make_example({"id": 1})])
    assert [f.nullable for f in infer(tmp_path / "in").schema.features] == [False, True]
    assert convert(tmp_path / "in", tmp_path / "out")["splits"] == {"train": 1, "test": 1}


def duplicate_rows(batch):
    return pa.concat_batches([batch, batch])


@pytest.mark.parametrize(
    "options",
    [{}, {"num_shards": 3}, {"rows_per_shard": 100}, {"shuffle_seed": 1}, {"map": duplicate_rows}],
    ids=lambda options: next(iter(options), "default"),
)
def test_options_apply_within_each_split(tmp_path, options):
    files = {"0-test": range(10), "0-train": range(10, 700), "1-test": range(700, 900)}
    report = convert_in_bundles(write_files(tmp_path / "in", files), tmp_path / "out", **options)
    expected = {"test": [*range(10), *range(700, 900)], "train": list(range(10, 700))}
    for split, actual in read_ids_by_directory(tmp_path / "out").items():
        assert sorted(actual) == sorted(expected[split] * (2 if "map" in options else 1))
        assert (actual == expected[split]) == options.keys().isdisjoint({"shuffle_seed", "map"})
    rows = [shard["rows"] for shard in report["shards"] if shard["path"].startswith("test/")]
    if "num_shards" in options or "rows_per_shard" in options:
        assert rows == ([70] * 3 if "num_shards" in options else [100, 100, 10])


def test_partitions_are_nested_in_splits(tmp_path):
    options = {"add": "odd=id % 2", "partition_by": "odd"}
    convert(
        write_files(tmp_path / "in", TWO_SPLITS),
        tmp_path / "out",
        PARSED_NUMBERED_SCHEMA,
        **options,
    )
    expected = {"train/odd=0": [0, 2], "train/odd=1": [1], "test/odd=0": [4], "test/odd=1": [3]}
    assert read_ids_by_directory(tmp_path / "out") == expected


def test_glob_merges_splits_and_input_split_selects_one(tmp_path):
    data = write_files(tmp_path / "in", TWO_SPLITS)
    convert(
        data,
        tmp_path / "one",
        PARSED_NUMBERED_SCHEMA,
        input_split="train",
        split="a=50%,b=50%",
        min_rows=0,
    )
    assert sorted(read_ids(tmp_path / "one/**")) == [0, 1, 2]
    assert read_ids(data / "*", PARSED_NUMBERED_SCHEMA) == [3, 4, 0, 1, 2]
    assert read_ids(data / "train*", PARSED_NUMBERED_SCHEMA, input_split="train") == [0, 1, 2]
    with pytest.raises(UsageError, match="did you mean `train`"):
        read(data, PARSED_NUMBERED_SCHEMA, input_split="trian")
    with pytest.raises(UsageError, match="--split would mix"):
        convert(data, tmp_path / "out", split="a=50%,b=50%")


def test_multiple_inputs_are_merged_by_split_name(tmp_path):
    write_one_id_per_file(tmp_path, "a/train/x a/test/x b/train-0 c/other")
    convert([tmp_path / "a", tmp_path / "b"], tmp_path / "out", PARSED_NUMBERED_SCHEMA)
    assert read_ids_by_directory(tmp_path / "out") == {"train": [0, 2], "test": [1]}
    assert read_ids([tmp_path / "a/train", tmp_path / "a/test"], PARSED_NUMBERED_SCHEMA) == [1, 0]
    with pytest.raises(UsageError, match="belongs to none"):
        validate([tmp_path / "a", tmp_path / "c"], PARSED_NUMBERED_SCHEMA)


def test_qualified_splits_of_several_inputs_stay_separate(tmp_path):
    write_one_id_per_file(tmp_path, "a/coco_train a/coco_val_iid b/voc_train b/voc_val_ood")
    convert([tmp_path / "a", tmp_path / "b"], tmp_path / "out", PARSED_NUMBERED_SCHEMA)
    assert read_ids_by_directory(tmp_path / "out") == {
        "train": [0, 2],
        "val_iid": [1],
        "val_ood": [3],
    }
    assert read_ids(tmp_path / "*/*", PARSED_NUMBERED_SCHEMA, input_split="val_ood") == [3]


def test_symlinked_split_is_read(tmp_path):
    write_one_id_per_file(tmp_path / "in", "test/a")
    (tmp_path / "in/valid").symlink_to("test")
    assert convert(tmp_path / "in", tmp_path / "out")["splits"] == {"test": 1, "valid": 1}


def test_read_and_head_do_not_merge_splits(cli, tmp_path):
    data = write_files(tmp_path / "in", TWO_SPLITS)
    with pytest.raises(UsageError, match="input_split='train'"):
        read(data, PARSED_NUMBERED_SCHEMA)
    _, out, err = cli("head", "--input", data)
    assert [json.loads(line)["id"] for line in out.splitlines()] == [0, 1, 2]
    assert "showing the split train" in err
    assert validate(data, PARSED_NUMBERED_SCHEMA)["records_read"] == 5


def test_split_with_all_rows_filtered_fails(tmp_path):
    with pytest.raises(DataError, match='"test" got none'):
        convert(
            write_files(tmp_path / "in", TWO_SPLITS),
            tmp_path / "out",
            PARSED_NUMBERED_SCHEMA,
            where="id < 3",
        )


@parametrize_formats
@pytest.mark.parametrize("partitioned", [{}, {"add": "odd=id % 2", "partition_by": "odd"}])
def test_output_splits_round_trip_with_any_name(tmp_path, format, partitioned):
    data = write_files(tmp_path / "in", {"a": range(50)})
    split = {"2027-01-01": "0.4999999", "logs": "0.5", "empty": "0.0000001"}
    options = {"min_rows": 0, "sizes": SMALL_SIZES}
    first = convert(data, tmp_path / "out", format=format, split=split, **options, **partitioned)
    for index, schema in enumerate([tmp_path / "out.meta/schema.yaml", None]):
        second = convert(tmp_path / "out", tmp_path / f"again{index}", schema, **options)
        assert second["splits"] == first["splits"]


@pytest.mark.parametrize("output", ["in/out", "in/train/out", "in/test", "in"])
def test_output_inside_split_input_is_rejected(tmp_path, output):
    data = write_one_id_per_file(tmp_path / "in", "train/a test/a")
    with pytest.raises(UsageError, match="overlaps the input"):
        convert(data, tmp_path / output, PARSED_NUMBERED_SCHEMA, input_split="train")
