import subprocess
import sys
import threading

import apache_beam as beam
import duckdb
import polars
import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.testing.util import assert_that, equal_to

from support.datasets import (
    NUMBERED_SCHEMA,
    make_records,
    read_files,
    read_parquet_ids,
    write_dataset,
)
from support.interception import intercept_calls
from support.records import frame_records, make_example, read_tfrecords, write_tfrecords
from tfrecast import DataError, Schema, UsageError, to_dict
from tfrecast.pipelines import convert, read
from tfrecast.transforms import Convert, DecodeExamples, EncodeExamples

SCHEMA = Schema.parse(NUMBERED_SCHEMA)
INVALID_RECORD = make_example({"id": [1, 2], "name": "two ids"})


@pytest.mark.parametrize("reader", ["beam", "scan"])
def test_read_keeps_order_over_many_blocks(tmp_path, reader):
    records = [make_example({"id": row_id, "name": "x" * 10_000}) for row_id in range(3000)]
    write_tfrecords(tmp_path / "a", records[:2000])
    write_tfrecords(tmp_path / "b", records[2000:], "gzip")
    batches = list(read(tmp_path, SCHEMA, reader=reader))
    assert len(batches) > 4
    assert [id for batch in batches for id in batch["id"].to_pylist()] == list(range(3000))


def test_read_feeds_duckdb_and_polars(tmp_path):
    data = write_dataset(tmp_path, [3, 2])
    assert duckdb.from_arrow(read(data, SCHEMA)).sum("id").fetchall() == [(10,)]
    assert polars.DataFrame(read(data, SCHEMA))["id"].to_list() == [0, 1, 2, 3, 4]


def test_read_raises_errors_with_their_fields(tmp_path):
    path = write_tfrecords(tmp_path / "data", [*make_records(range(2)), INVALID_RECORD])
    with pytest.raises(DataError) as caught:
        read(path, SCHEMA).read_all()
    error = caught.value
    location = (str(path), 2, len(frame_records(make_records(range(2)))))
    assert (error.file, error.record_index, error.byte_offset) == location
    assert (error.feature, error.reason, error.exit_code) == ("id", "wrong_shape", 1)


def test_read_rejects_damaged_files_and_missing_shards(tmp_path):
    first, second = sorted(write_dataset(tmp_path, [3, 3], "gzip").iterdir())
    second.write_bytes(second.read_bytes()[:-1])
    with pytest.raises(DataError, match="truncated gzip"):
        read(tmp_path, SCHEMA).read_all()
    second.unlink()
    with pytest.raises(DataError, match="1 of 2 shards are missing"):
        read(tmp_path, SCHEMA)
    assert read(first.parent, SCHEMA, allow_missing_shards=True).read_all().num_rows == 3


def test_convert_suggests_a_misspelled_keyword(tmp_path):
    with pytest.raises(UsageError, match="num_shards"):
        convert(tmp_path, tmp_path / "out", SCHEMA, num_shard=2)


def test_convert_adds_no_root_log_handler(tmp_path):
    program = (
        "import logging, sys; from tfrecast.pipelines import convert;"
        "convert(sys.argv[1], sys.argv[2]); assert not logging.root.handlers"
    )
    paths = [write_dataset(tmp_path / "in", [1]), tmp_path / "out"]
    result = subprocess.run([sys.executable, "-c", program, *paths], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_convert_transform_outputs_report_and_releases_lock(tmp_path):
    paths = {"input": write_dataset(tmp_path / "in", [3, 1]), "output": tmp_path / "out"}
    with beam.Pipeline(FnApiRunner()) as pipeline:
        report = pipeline | Convert(**paths, schema=SCHEMA, num_shards=2)
        assert_that(report | beam.Map(lambda report: report["records_written"]), equal_to([4]))
    assert read_parquet_ids(tmp_path / "out") == [[0, 1], [2, 3]]
    assert convert(**paths, schema=SCHEMA, overwrite=True)["status"] == "succeeded"


def test_transforms_validate_arguments_at_construction():
    with pytest.raises(UsageError, match="needs --output"):
        Convert(input="in")
    with pytest.raises(UsageError, match=r"Schema\.load"):
        DecodeExamples("schema.yaml")


def test_dead_letters_contain_invalid_records(tmp_path):
    path = write_tfrecords(
        tmp_path / "data", [*make_records(range(2)), INVALID_RECORD, b"\xff", *make_records([2])]
    )
    with beam.Pipeline(FnApiRunner()) as pipeline:
        records = pipeline | beam.io.ReadFromTFRecord(str(path))
        decoded = records | DecodeExamples(SCHEMA, dead_letter=True)
        decoded.tables | EncodeExamples(SCHEMA) | beam.io.WriteToTFRecord(str(tmp_path / "good"))
        dead_letters = decoded.rejects | beam.Map(
            lambda letter: (letter["reason"], letter["record"])
        )
        assert_that(
            dead_letters, equal_to([("wrong_shape", INVALID_RECORD), ("not_example", b"\xff")])
        )
    good = [record for shard in tmp_path.glob("good*") for record in read_tfrecords(shard)]
    assert sorted(to_dict(record)["id"] for record in good) == [0, 1, 2]


def test_invalid_record_fails_pipeline_by_default():
    pipeline = beam.Pipeline(FnApiRunner())
    pipeline | beam.Create([INVALID_RECORD]) | DecodeExamples(SCHEMA)
    with pytest.raises(Exception, match=r"expected 1 value \(int64, shape \[\]\), found 2"):
        pipeline.run()


def test_applying_convert_neither_locks_nor_writes(tmp_path):
    paths = {"input": write_dataset(tmp_path / "in", [3]), "output": tmp_path / "out"}
    pipeline = beam.Pipeline(FnApiRunner())
    pipeline | Convert(**paths, schema=SCHEMA)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]
    convert(**paths, schema=SCHEMA)
    before = read_files(tmp_path)
    with pytest.raises(Exception, match="pass --overwrite"):
        pipeline.run()
    assert read_files(tmp_path) == before
    with pytest.raises(UsageError, match="pass --overwrite"):
        beam.Pipeline(FnApiRunner()) | Convert(**paths, schema=SCHEMA)


def test_convert_propagates_inference_warnings(tmp_path, caplog):
    report = convert(
        write_tfrecords(tmp_path / "in", [make_example({"x": None})]), tmp_path / "out"
    )
    assert report["warnings"] == caplog.messages
    assert "never has a kind" in caplog.text


@pytest.mark.parametrize("failure", [OSError, KeyboardInterrupt])
def test_failed_convert_transform_keeps_dataset_and_releases_lock(failure, tmp_path, monkeypatch):
    paths = {"input": write_dataset(tmp_path / "in", [4]), "output": tmp_path / "out"}
    convert(**paths, schema=SCHEMA, num_shards=2)

    def fail_move(_, source, target):
        if "/shard-" in source and "part-00001" in target:
            raise failure() if threading.current_thread() is threading.main_thread() else OSError()

    pipeline = beam.Pipeline(FnApiRunner())
    pipeline | Convert(**paths, schema=SCHEMA, num_shards=3, overwrite=True)
    with monkeypatch.context() as patch, pytest.raises((Exception, failure)):
        intercept_calls(patch, ["move_file"], fail_move)
        pipeline.run()
    assert (read_parquet_ids(tmp_path / "out"), (tmp_path / "out/_SUCCESS").exists()) == (
        [[0, 1], [2, 3]],
        True,
    )
    assert convert(**paths, schema=SCHEMA, overwrite=True)["status"] == "succeeded"
