"""Self-describing inputs require no --schema in any command."""

import json

import apache_beam as beam
import duckdb
import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from support.conversions import PARSED_NUMBERED_SCHEMA, convert_in_bundles
from support.directories import read_ids_by_directory, write_files, write_tfds
from tfrecast import Schema
from tfrecast.errors import DataError, UsageError
from tfrecast.pipelines import convert, infer, read, validate
from tfrecast.transforms import Convert

pytestmark = pytest.mark.usefixtures("loop_executor")

SECOND_SHARD = "toy-train.tfrecord-00001-of-00002"


@pytest.fixture
def tfds(tmp_path):
    return write_tfds(tmp_path / "toy/1.0.0", {"train": [[0, 1], [2, 3]], "extra": [[4]]})


@pytest.fixture
def parquet(tmp_path):
    query = "select range::int as id, 'row ' || range as name, range % 2 as odd from range(4)"
    duckdb.sql(f"copy ({query}) to '{tmp_path}/table' (format parquet, partition_by odd)")
    return tmp_path / "table"


@pytest.mark.parametrize(
    ("fixture_name", "options"), [("tfds", {"input_split": "train"}), ("parquet", {})]
)
def test_every_command_uses_embedded_schema(request, cli, tmp_path, fixture_name, options):
    data = request.getfixturevalue(fixture_name)
    assert infer(data).schema.features[0].dtype == "int32"
    assert validate(data)["status"] == "succeeded"
    assert json.loads(cli("head", "--input", data, "--where", "id = 1").out)["name"] == "row 1"
    table = read(data, **options).read_all()
    assert sorted(table["id"].to_pylist()) == [0, 1, 2, 3]
    convert(data, tmp_path / "out", **options)
    with beam.Pipeline(FnApiRunner()) as pipeline:
        pipeline | Convert(input=data, output=tmp_path / "composed", **options)
    assert read(tmp_path / "out").read_all() == read(tmp_path / "composed").read_all() == table


def test_parquet_schema_includes_partition_keys(parquet):
    assert read(parquet).read_all().sort_by("id")["odd"].to_pylist() == list("0101")


def test_plain_tfrecords_require_schema(tmp_path):
    data = write_files(tmp_path / "in", {"a": [0]})
    for command in (read, validate):
        with pytest.raises(UsageError, match="needs --schema"):
            command(data)
    with pytest.raises(UsageError, match="needs --schema"):
        beam.Pipeline(FnApiRunner()) | Convert(input=data, output=tmp_path / "out")


def test_explicit_schema_validates_and_casts(tfds):
    assert (
        read(tfds, PARSED_NUMBERED_SCHEMA, input_split="extra").schema.field("id").type == "int64"
    )
    bounded_schema = Schema.parse("features:\n  id: {dtype: int8, max: 2}\nignore: [name]\n")
    assert validate(tfds, bounded_schema)["records_rejected"] == 2


def test_tfds_reads_only_listed_shards(tfds, tmp_path):
    write_files(tfds, {"toy-train.tfrecord-00000-of-00001": [9]})
    report = convert(tfds.parent, tmp_path / "out")
    assert read_ids_by_directory(tmp_path / "out") == {"train": [0, 1, 2, 3], "extra": [4]}
    assert len(report["skipped"]) == 3
    assert "does not list: toy-train.tfrecord-00000-of-00001" in report["warnings"][0]
    with pytest.raises(UsageError, match="overlaps the input"):
        convert(tfds.parent, tfds.parent / "out")


@pytest.mark.parametrize("ids", [[], [2], [2, 3, 4]])
def test_shard_with_wrong_record_count_fails(cli, tfds, tmp_path, ids):
    write_files(tfds, {SECOND_SHARD: ids})
    with pytest.raises(DataError, match=r"dataset_info\.json says 2") as raised:
        convert(tfds, tmp_path / "out", max_rejects="100%")
    assert (raised.value.reason, raised.value.file) == (
        "wrong_record_count",
        f"{tfds}/{SECOND_SHARD}",
    )
    assert validate(tfds)["error"]["reason"] == "wrong_record_count"
    with pytest.raises(DataError, match="says 2"):
        read(tfds, input_split="train").read_all()
    assert [cli("head", "--input", tfds, "-n", n).code for n in (1, 9)] == [0, 1]


def test_allow_damaged_accepts_missing_records_but_not_extra_records(tfds, tmp_path):
    write_files(tfds, {SECOND_SHARD: [2]})
    report = convert(tfds, tmp_path / "out", allow_damaged=True)
    assert [damage["reason"] for damage in report["damaged"]] == ["wrong_record_count"]
    write_files(tfds, {SECOND_SHARD: [2, 3, 4]})
    with pytest.raises(DataError, match="has 3 records"):
        convert(tfds, tmp_path / "long", allow_damaged=True)


@pytest.mark.parametrize("options", [{}, {"num_shards": 7, "input_split": "train"}])
def test_record_counts_are_summed_across_bundles(tmp_path, options):
    data = write_tfds(tmp_path / "in", {"train": [range(900), [], range(5)]})
    assert convert_in_bundles(data, tmp_path / "out", **options)["records_written"] == 905


def test_sampling_skips_record_count_check(tfds):
    (tfds / "features.json").unlink()
    assert infer(tfds, sample=1).schema == PARSED_NUMBERED_SCHEMA
    assert read(tfds, input_split="extra").read_all().num_rows == 1


def test_missing_shard_fails_unless_allowed_or_in_unselected_split(tfds, tmp_path):
    (tfds / SECOND_SHARD).unlink()
    with pytest.raises(DataError, match=SECOND_SHARD) as raised:
        convert(tfds, tmp_path / "out")
    assert raised.value.reason == "missing_shards"
    assert validate(tfds, input_split="extra")["status"] == "succeeded"
    report = convert(tfds, tmp_path / "out", allow_missing_shards=True)
    assert report["splits"] == {"train": 2, "extra": 1}
    assert SECOND_SHARD in report["warnings"][0]


def test_multiple_tfds_directories_require_equal_features(tfds, tmp_path):
    other = write_tfds(tmp_path / "other", {"train": [[5]]})
    assert convert([tfds, other], tmp_path / "out")["splits"] == {"train": 5, "extra": 1}
    features = other / "features.json"
    features.write_text(features.read_text().replace("int32", "int8"))
    with pytest.raises(UsageError, match="different features"):
        infer([tfds, other])
