import os
import shutil
from pathlib import Path

import duckdb
import google_crc32c
import pytest

from support.api import convert
from support.conversions import (
    PARSED_NUMBERED_SCHEMA,
    SMALL_SIZES,
    list_names,
    read_ids,
    read_report,
)
from support.datasets import make_records, read_files, write_dataset
from support.interception import intercept_calls, use_loop_executor
from support.records import frame_records, make_example, read_tfrecords, write_tfrecords
from tfrecast import Schema
from tfrecast.conversion.reading import ConvertBundles
from tfrecast.conversion.shard_writing import WriteShards

STORED_OUTPUT = Path(__file__).parent / "format_version_1"


@pytest.fixture
def run_failing_rebuild(rebuild, restore_earlier_output, output, meta):
    """Runs a rebuild, asserts that the output is unchanged, and returns its exit code and error."""

    def run_rebuild(*flags, **options):
        before = read_files(output), read_report(meta), read_files(meta / "rejects")
        outcome = rebuild("--overwrite", *flags, **options)
        assert (read_files(output), read_report(meta), read_files(meta / "rejects")) == before
        # After an environment error, checkpoints may remain for the next run.
        ignored = ["staging"] if outcome.code == 3 else []
        assert [name for name in list_names(meta) if name not in ignored] == [
            "failed",
            "pieces.ledger",
            "rejects",
            "report.json",
            "schema.yaml",
        ]
        error = read_report(meta / "failed")["error"]
        assert error["message"] in outcome.err
        return outcome.code, error.get("reason") or error["message"]

    return run_rebuild


def test_missing_input_fails(run_failing_rebuild, data):
    shutil.rmtree(data)
    assert run_failing_rebuild() == (1, "no_input")


def test_missing_shards_fail_unless_allowed(run_failing_rebuild, rebuild, data, output):
    (data / "data-00001-of-00002").unlink()
    assert run_failing_rebuild() == (1, "missing_shards")
    assert rebuild("--overwrite", "--allow_missing_shards").code == 0
    assert read_ids(output) == list(range(6))


def test_min_rows_is_enforced(run_failing_rebuild, rebuild):
    assert run_failing_rebuild("--min_rows", 11) == (1, "too_few_rows")
    assert rebuild("--overwrite", "--min_rows", 10).code == 0


def rewrite_preserving_mtime(path):
    before = path.stat()
    write_tfrecords(path, read_tfrecords(path)[::-1])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    "change",
    [
        lambda path: path.write_bytes(path.read_bytes() + frame_records(make_records([1]))[:-1]),
        lambda path: write_tfrecords(path.with_name("_new"), make_records([5] * 6)).replace(path),
        rewrite_preserving_mtime,
        lambda path: path.unlink(),
    ],
    ids=["still being written", "replaced at the same size", "rewritten in place", "deleted"],
)
@pytest.mark.parametrize("changed", [0, 1], ids=["after it was read", "before it is read"])
def test_input_modified_during_run_fails(changed, change, run_failing_rebuild, data, monkeypatch):
    files = sorted(data.iterdir())
    intercept_calls(
        monkeypatch, ["open_file"], lambda _, p: p == str(files[1]) and change(files[changed])
    )
    assert run_failing_rebuild() == (1, "input_changed")


def test_lost_shard_fails_row_count_check(run_failing_rebuild, monkeypatch):
    run_task = WriteShards.run_task
    monkeypatch.setattr(
        WriteShards, "run_task", lambda *arguments: {"": run_task(*arguments)[""][1:]}
    )
    assert run_failing_rebuild("--num_shards", 2) == (
        3,
        "read 10 records, but wrote 5 and rejected 0",
    )


def test_bundles_cancelled_by_lost_attempt_are_not_counted_as_read(
    run_failing_rebuild, data, monkeypatch
):
    use_loop_executor(monkeypatch)
    write_dataset(data, [200, 200])
    run_task = ConvertBundles.run_task

    def run_after_cancellation(stage, bundle):
        stage.input_pass.staging.cancel_later_bundles(0)
        return run_task(stage, bundle)

    monkeypatch.setattr(ConvertBundles, "run_task", run_after_cancellation)
    code, message = run_failing_rebuild(sizes=SMALL_SIZES)
    assert (code, message.endswith("the rest was not read")) == (3, True)


def test_report_fields(tmp_path, output, meta):
    text = b"""
features: {id: int64, a: {dtype: int64, nullable: true}, b: {dtype: int64, default: 7}}
sequence_features: {s: int64}
"""
    records = [
        make_example({"id": 0}),
        make_example({"id": 1, "a": 1}, {"s": [1]}),
        make_example({"a": 1}),
    ]
    data = write_tfrecords(tmp_path / "in", records, "gzip")
    report = convert(data, output, Schema.parse(text, "s.yaml"), num_shards=2, max_rejects=1)
    assert report == read_report(meta)
    assert (report["format_version"], report["status"], report["error"]) == (1, "succeeded", None)
    assert [report[f"records_{counter}"] for counter in ("read", "written", "rejected")] == [
        3,
        2,
        1,
    ]
    assert report["inputs"] == [
        {"path": str(data), "bytes": data.stat().st_size, "compression": "gzip", "records": 3}
    ]
    assert report["shards"] == [
        {
            "path": name,
            "rows": 1,
            "bytes": len(content),
            "checksum": f"crc32c:{google_crc32c.value(content):08x}",
        }
        for name, content in sorted(read_files(output).items())[1:]
    ]
    assert report["columns"] == {
        "id": {"nulls": 0, "defaults": 0},
        "a": {"nulls": 1, "defaults": 0},
        "b": {"nulls": 0, "defaults": 2},
        "s": {"nulls": 0, "defaults": 0, "absent_lists": 1},
    }
    (violation,) = report["violations"]
    assert (violation["feature"], violation["reason"], violation["count"]) == ("id", "missing", 1)
    assert (report["options"]["num_shards"], report["options"]["max_rejects"]) == (2, "1")
    assert set(report["timings"]) == {"total_seconds", "work_seconds", "framing_seconds"}
    assert (meta / "schema.yaml").read_bytes() == text


def test_format_version_1_output_is_readable_and_replaceable(rebuild, output, meta, tmp_path):
    shutil.copytree(STORED_OUTPUT, output.parent)
    stored = read_report(meta)
    assert duckdb.sql(f"FROM read_parquet('{meta}/rejects/*')").shape == (1, 7)
    report = convert(output, tmp_path / "again", meta / "schema.yaml")
    assert read_ids(tmp_path / "again") == [0, 1, 2]
    assert stored.keys() <= report.keys()
    assert "pass --overwrite" in rebuild().err
    assert rebuild("--overwrite").code == 0
    assert (read_ids(output), list_names(meta)) == (
        list(range(10)),
        ["pieces.ledger", "report.json", "schema.yaml"],
    )


def test_newer_format_version_is_not_overwritten(rebuild, data, output, meta):
    convert(data, output, PARSED_NUMBERED_SCHEMA)
    text = (meta / "report.json").read_text()
    (meta / "report.json").write_text(text.replace('"format_version": 1', '"format_version": 2'))
    outcome = rebuild("--overwrite")
    assert (outcome.code, "upgrade tfrecast" in outcome.err) == (2, True)


def test_partial_shard_set_warns(cli, data, output, schema_file):
    job = "--input", min(data.iterdir()), "--schema", schema_file
    for outcome in (cli("convert", *job, "--output", output), cli("validate", *job)):
        assert (outcome.code, "warning: read 1 of 2 shards" in outcome.err) == (0, True)
