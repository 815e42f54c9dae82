"""An output of tfrecast is read with its saved schema, and only if it matches its report."""

import json
import shutil

import apache_beam as beam
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from support.conversions import flip_bits, parametrize_formats
from support.datasets import PROJECT
from support.interception import use_loop_executor
from tfrecast import DataError, Schema, UsageError
from tfrecast.options import Options
from tfrecast.output.committer import OutputCommitter
from tfrecast.output.journal import Journal
from tfrecast.pipelines import convert, diff, infer, read, stats, validate
from tfrecast.pipelines.commands.streaming import read_head
from tfrecast.pipelines.launch.runners import Runner
from tfrecast.transforms import Convert

SCHEMA = Schema.parse("""
features:
  id: int64
  big: uint64
  score: {dtype: float64, encoding: raw}
  tags: {key: tag-list, dtype: int64, shape: [-1]}
  label: {dtype: uint8, labels: [cat, dog]}
  image: {dtype: bytes, media: image, nullable: true}
  day: int32
""")
ROWS = [
    {
        "id": index,
        "big": 2**64 - 1,
        "score": index + 0.1,
        "tags": [7],
        "label": index % 2,
        "image": b"\x89PNG" if index else None,
        "day": index % 3,
    }
    for index in range(24)
]
TREE = {"split": "train=0.5,eval=0.5", "partition_by": "day"}
JOURNAL = Journal("a" * 32, []).to_json()


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    use_loop_executor(monkeypatch)
    monkeypatch.chdir(tmp_path)
    pq.write_table(pa.Table.from_pylist(ROWS, SCHEMA.arrow_schema), "source.parquet")


def write_output(output="out", **options):
    return convert("source.parquet", output, SCHEMA, **{"format": "tfrecord"} | options)


def read_rows(input, **options):
    return sorted(read(input, **options).read_all().to_pylist(), key=lambda row: row["id"])


def drop_day(rows):
    return [{name: value for name, value in row.items() if name != "day"} for row in rows]


@pytest.mark.parametrize("layout_options", [{}, TREE], ids=["flat", "tree"])
@pytest.mark.parametrize(
    "options",
    [{"format": "tfrecord"}, {"format": "parquet"}, {"format": "parquet", "huggingface": True}],
    ids=["tfrecord", "parquet", "huggingface"],
)
def test_every_command_uses_the_saved_schema(tmp_path, cli, options, layout_options):
    write_output(**options, **layout_options)
    assert read("out/**").schema == SCHEMA.arrow_schema
    assert read_rows("out/**") == ROWS
    inference = infer("out")
    assert (inference.schema.features, inference.records) == (SCHEMA.features, len(ROWS))
    assert validate("out")["status"] == "succeeded"
    assert "uint64" in json.dumps(stats("out"))
    assert str(2**64 - 1) in cli("head", "--input", "out").out
    assert diff("source.parquet", "out/**", SCHEMA)["equal"]
    convert("out/**", "copy")
    assert pq.read_table("copy").sort_by("id").to_pylist() == ROWS
    convert("out", "records", format="tfrecord")
    assert diff("out", "records")["equal"]


def test_convert_transform_uses_the_saved_schema_and_checks_the_report(tmp_path):
    write_output(partition_by="day")
    with beam.Pipeline(FnApiRunner()) as pipeline:
        _ = pipeline | Convert(input="out", output="copy")
    assert pq.read_table("copy").sort_by("id").to_pylist() == ROWS
    shutil.rmtree("out/day=1")
    with pytest.raises(DataError, match="day=1"):
        _ = beam.Pipeline(FnApiRunner()) | Convert(input="out", output="other")


@parametrize_formats
def test_parts_of_an_output_use_the_saved_schema(tmp_path, format):
    write_output(format=format, **TREE)
    train = read_rows("out/train")
    assert sorted(train + read_rows("out", input_split="eval"), key=lambda row: row["id"]) == ROWS
    expected = [row for row in ROWS if row["day"] == 1]
    assert read_rows("out/*/day=1/*") == expected
    (shard,) = (tmp_path / "out/train/day=1").iterdir()
    (tmp_path / "link").symlink_to("out/train/day=1")
    for path in ("out/train/day=1", shard, "link"):
        assert read_rows(path) == drop_day(row for row in expected if row in train)


def test_output_of_format_version_1(tmp_path):
    stored = PROJECT / "tests/output/format_version_1"
    shutil.copytree(stored, "old", copy_function=shutil.copyfile)
    # That release saved no checksum of schema.yaml, and inference would give int64.
    (tmp_path / "old/out.meta/schema.yaml").write_text("features:\n  id: uint8\n  name: string\n")
    table = read("old/out").read_all()
    assert (table.schema.field("id").type, len(table)) == (pa.uint8(), 3)
    shard = tmp_path / "old/out/part-00000-of-00002.tfrecord"
    shard.write_bytes(flip_bits(shard.read_bytes(), 30))
    with pytest.raises(DataError, match="size or checksum"):
        read("old/out")


@parametrize_formats
def test_outputs_below_partition_directories_get_those_keys(format):
    write_output("lake/site=a/out", format=format)
    write_output("lake/site=b/out", format=format, columns="id,big")
    rows = read_rows("lake/*/out")
    assert [row for row in rows if row["site"] == "a"] == [row | {"site": "a"} for row in ROWS]
    assert {(row["big"], row["score"]) for row in rows if row["site"] == "b"} == {(2**64 - 1, None)}


def test_records_that_no_saved_schema_describes_need_a_schema(tmp_path):
    write_output()
    write_output("other", add="big=id")
    with pytest.raises(UsageError, match='declare "big" differently'):
        read(["out", "other"])
    shutil.copytree("out", "plain")
    with pytest.raises(UsageError, match="has no saved schema"):
        read(["out", "plain"])
    saved = tmp_path / "out.meta/schema.yaml"
    saved.write_text(saved.read_text().replace("int32", "int8"))
    with pytest.raises(UsageError, match="has been edited"):
        read("out")
    assert read_rows("out", schema=saved) == ROWS
    saved.unlink()
    with pytest.raises(UsageError, match="is missing"):
        read("out")


def test_parquet_without_its_saved_schema_is_read_by_its_footers(tmp_path, caplog):
    write_output(format="parquet")
    (tmp_path / "out.meta/schema.yaml").unlink()
    assert read_rows("out") == ROWS
    assert "Parquet footers" in caplog.text


@parametrize_formats
def test_safe_names_apply_to_the_saved_schema(format):
    write_output(format=format, add='"a-b"=big', columns="id,a-b")
    convert("out", "copy", safe_names=True)
    assert pq.read_table("copy").to_pylist()[0] == {"id": 0, "a_b": 2**64 - 1}


def test_safe_names_apply_to_a_huggingface_media_column():
    media = {"key": "image", "dtype": "bytes", "media": "image", "nullable": True}
    schema = Schema.from_dict({"features": {"a-b": media}, "ignore": ["*"]})
    convert("source.parquet", "out", schema, huggingface=True)
    convert("out", "copy", safe_names=True)
    assert pq.read_table("copy").to_pylist() == [{"a_b": row["image"]} for row in ROWS]


@parametrize_formats
def test_nested_and_encoded_features_round_trip(format):
    schema = Schema.parse("""
features:
  id: int64
  size: int8
  grid: {dtype: float16, encoding: zlib, shape: [size, -1]}
  tensor: {dtype: int16, encoding: tensor, shape: [-1, -1]}
  ragged: {dtype: string, shape: [-1, -1], row_lengths: [lengths]}
  time: {dtype: timestamp, unit: ms, nullable: true}
  part: {key: source_part, dtype: string, nullable: true}
sequence_features:
  steps: {dtype: uint16, nullable: true}
""")
    row = {"size": 1, "grid": [[0.5, 2]], "tensor": [[1], [2]], "ragged": [["a"], []]}
    rows = [
        row | {"id": 0, "time": 1, "part": "007", "steps": [1, None]},
        row | {"id": 1, "time": None, "part": None, "steps": []},
    ]
    table = pa.Table.from_pylist(rows, schema.arrow_schema)
    pq.write_table(table, "source.parquet")
    convert("source.parquet", "out", schema, format=format, partition_by="part")
    assert read("out").read_all().sort_by("id").equals(table)


def test_parquet_output_whose_keys_and_names_are_swapped(tmp_path):
    pq.write_table(pa.table({"id": [1], "x": [2], "y": [3], "z": [0]}), "source.parquet")
    features = {
        "id": "int64",
        "x": {"key": "y", "dtype": "int8"},
        "y": {"key": "x", "dtype": "int8"},
    }
    convert("source.parquet", "out", Schema.from_dict({"features": features, "ignore": ["z"]}))
    assert read_rows("out") == [{"id": 1, "x": 3, "y": 2}]


def add_extra_shard(directory):
    shard = next((directory / "out/train/day=1").iterdir())
    (directory / "out/train/day=9").mkdir()
    shutil.copy(shard, directory / "out/train/day=9")


def truncate_shard(directory):
    (target,) = (directory / "out/train/day=1").iterdir()
    target.write_bytes(b"")


FAULTS = {
    "unfinished_output": lambda path: (path / "out.meta/publishing.json").write_bytes(JOURNAL),
    "missing_shards": lambda path: shutil.rmtree(path / "out/train/day=1"),
    "output_changed": add_extra_shard,
}


@pytest.mark.parametrize(
    ("reason", "damage"), [*FAULTS.items(), ("output_changed", truncate_shard)]
)
def test_every_command_rejects_output_that_differs_from_its_report(tmp_path, cli, reason, damage):
    write_output(**TREE)
    damage(tmp_path)
    for input in ("out/train", "out/**", "out/*/day=*", "out/train/*/*.tfrecord"):
        with pytest.raises(DataError) as raised:
            read(input)
        assert raised.value.reason == reason
    assert validate("out")["error"]["reason"] == reason
    for command in ("stats", "head", "infer"):
        assert cli(command, "--input", "out").code == 1
    assert cli("convert", "--input", "out", "--output", "copy").code == 1
    assert not (tmp_path / "copy").exists()
    outcome = cli("diff", "out", "out")
    assert (outcome.code, "out.meta" in outcome.err) == (1, True)


def test_missing_partition_fails_only_if_selected(tmp_path, caplog):
    write_output(partition_by="day")
    shutil.rmtree("out/day=1")
    assert read_rows("out/day=[02]") == [row for row in ROWS if row["day"] != 1]
    assert len(read_rows("out/day=0")) == 8
    # As a shell expands `out/day=*`.
    with pytest.raises(DataError, match="day=1"):
        read(["out/day=0", "out/day=2"])
    assert len(read_rows("out", allow_missing_shards=True)) == 16
    assert "lacks 1 shard" in caplog.text


def test_missing_split_fails_only_if_selected():
    report = write_output(**TREE)
    shutil.rmtree("out/eval")
    assert len(read_rows("out", input_split="train")) == report["splits"]["train"]
    with pytest.raises(DataError, match="eval/"):
        read("out")


def test_same_size_shard_from_another_run_is_rejected(tmp_path):
    write_output(columns="id")
    write_output("other", add="id=id + 1", columns="id")
    (shard,) = (tmp_path / "other").glob("part-*")
    assert shard.stat().st_size == (tmp_path / "out" / shard.name).stat().st_size
    shutil.copy(shard, "out")
    with pytest.raises(DataError, match="size or checksum"):
        read("out")
    assert "checksum" in convert("out", "copy", allow_damaged=True)["warnings"][0]
    (tmp_path / "out.meta").rename("renamed")
    assert read_rows("out", schema=tmp_path / "renamed/schema.yaml")[0] == {"id": 1}


def test_head_detects_a_commit_during_the_read(tmp_path):
    write_output()
    options = Options.from_mapping("head", {"input": str(tmp_path / "out"), "reader": "scan"})
    rows, _ = read_head(options, Runner.from_flags("head", []).stores, print)
    next(rows)
    (tmp_path / "out.meta/publishing.json").write_bytes(JOURNAL)
    with pytest.raises(DataError, match="unfinished commit"):
        list(rows)


def test_interrupted_commit_is_rejected_until_rerun(monkeypatch):
    write_output(partition_by="day")
    options = {"partition_by": "day", "add": "day=day + 3", "overwrite": True}

    def fail(*arguments):
        raise OSError("disk failure")

    with monkeypatch.context() as patch:
        patch.setattr(OutputCommitter, "_delete_other_files", fail)
        with pytest.raises(Exception, match="disk failure"):
            write_output(**options)
    with pytest.raises(DataError, match="unfinished commit"):
        convert("out", "copy")
    write_output(**options)
    assert read_rows("out") == [row | {"day": row["day"] + 3} for row in ROWS]


@pytest.mark.parametrize(
    ("name", "reason"), [("publishing.json", "unfinished_output"), ("report.json", "input_changed")]
)
def test_commit_during_the_read_is_detected(tmp_path, name, reason):
    write_output()

    def start_commit(batch):
        (tmp_path / "out.meta" / name).write_bytes(JOURNAL)
        return batch

    with pytest.raises(DataError) as raised:
        convert("out", "copy", map=start_commit)
    assert raised.value.reason == reason
    assert not (tmp_path / "copy").exists()
