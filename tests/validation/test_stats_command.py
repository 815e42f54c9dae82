"""`stats`, `convert --stats` and the baseline checks, end to end."""

import json
from pathlib import Path

import apache_beam as beam
import duckdb
import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from support.api import Convert, convert, stats
from support.conversions import SMALL_SIZES, read_report
from support.datasets import read_files
from support.interception import intercept_calls
from support.records import make_example, write_tfrecords
from tfrecast import DataError


def make_records(ids, score=lambda n: n % 7 + 0.5):
    return [
        make_example({"id": n, "score": score(n), "tag": f"t{n % 3}" if n % 4 == 0 else None})
        for n in ids
    ]


def read_statistics(output):
    return json.loads(output.with_suffix(".meta").joinpath("stats.json").read_text())


@pytest.fixture
def schema(tmp_path):
    path = tmp_path / "schema.yaml"
    path.write_text(
        "features:\n  id: int64\n  score: float32\n  tag: {dtype: string, nullable: true}"
    )
    return path


@pytest.fixture
def run_convert(cli, tmp_path, schema):
    def convert_payloads(payloads, *flags, output="out"):
        source = write_tfrecords(tmp_path / "in.tfrecord", payloads)
        paths = "--input", source, "--schema", schema, "--output", tmp_path / output
        return cli("convert", *paths, "--overwrite", *flags)

    return convert_payloads


def test_statistics_describe_written_rows_for_any_worker_count(tmp_path, schema):
    source = write_tfrecords(
        tmp_path / "in", [*make_records(range(300)), b"bad", *make_records(range(900))]
    )
    options = {"where": "id % 5 > 0", "columns": "id,score", "max_rejects": 1, "sizes": SMALL_SIZES}
    single_worker = stats(source, schema, direct_num_workers=1, **options)
    convert(source, tmp_path / "out", schema, stats=True, direct_num_workers=3, **options)
    assert read_statistics(tmp_path / "out") == single_worker
    assert list(single_worker["columns"]) == ["id", "score"]
    query = "SELECT count(id), min(id), max(id), avg(id), stddev_pop(id) FROM read_parquet(?)"
    (expected,) = duckdb.connect().execute(query, [f"{tmp_path}/out/*.parquet"]).fetchall()
    actual = [
        single_worker["columns"]["id"][name] for name in ("count", "min", "max", "mean", "std")
    ]
    assert actual == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(
    "options", [{"num_shards": 3}, {"shuffle_seed": 1}, {"format": "tfrecord"}]
)
def test_every_write_strategy_counts_each_row_once(tmp_path, schema, options):
    source = write_tfrecords(tmp_path / "in", make_records(range(400)))
    convert(source, tmp_path / "out", schema, stats=True, sizes=SMALL_SIZES, **options)
    assert read_statistics(tmp_path / "out")["columns"]["id"]["histogram"]["counts"] == [1] * 400


def test_each_split_has_separate_statistics(tmp_path, run_convert):
    run_convert(
        make_records(range(200)),
        "--stats",
        "--split",
        "train=70%,eval=30%",
        "--partition_by",
        "tag",
    )
    written, read = read_statistics(tmp_path / "out"), stats(tmp_path / "out")
    assert written["rows"] == read["rows"] == 200
    for name, rows in read_report(tmp_path / "out.meta")["splits"].items():
        assert written["splits"][name]["rows"] == rows
        assert written["splits"][name]["columns"]["id"] == read["splits"][name]["columns"]["id"]


def test_table_flags_anomalies_and_escapes_text(cli, tmp_path):
    rows = [
        make_example(
            {"[red]a\u202e": "\u009b2J", "rare": n if n < 9 else None, "tail": 1.2**n},
            {"steps": [[1, 2]] * (n % 3)},
        )
        for n in range(40)
    ]
    source = write_tfrecords(tmp_path / "in", rows)
    code, out, err = cli("stats", "--input", source)
    lines = {line.split()[0]: line for line in out.splitlines()}
    assert code == 0 and "\u009b" not in out and "\u202e" not in out, err
    assert "constant" in lines["[red]a\\u202e"] and "mostly null" in lines["rare"]
    assert "skewed" in lines["tail"] and "█" in lines["tail"] and "length 0 to 2" in lines["steps"]
    empty = json.loads(cli("stats", "--input", source, "--where", "false", "--json").out)
    assert (empty["rows"], empty["columns"]["tail"]["mean"]) == (0, None)


def test_bad_record_fails_stats_or_warns_with_max_rejects(cli, tmp_path, schema):
    source = write_tfrecords(tmp_path / "in", [*make_records(range(5)), b"bad"])
    with pytest.raises(DataError):
        stats(source, schema)
    code, _, err = cli("stats", "--input", source, "--schema", schema, "--max_rejects", 1)
    assert code == 0 and "exclude 1 bad record" in err


def test_stale_statistics_are_deleted_and_unmanaged_file_is_preserved(tmp_path, run_convert):
    path = tmp_path / "out.meta" / "stats.json"
    assert run_convert(make_records(range(9)), "--stats").code == 0 and path.exists()
    assert run_convert(make_records(range(9))).code == 0 and not path.exists()
    path.write_text("mine")
    assert run_convert(make_records(range(9)), "--stats").code == 2
    assert (
        run_convert(make_records(range(9)), "--max_shrink", 0).code == 0
        and path.read_text() == "mine"
    )


@pytest.mark.parametrize(("had_stats", "has_stats"), [(True, True), (True, False), (False, True)])
def test_commit_rollback_preserves_previous_statistics(
    tmp_path, run_convert, monkeypatch, had_stats, has_stats
):
    def fail_schema_move(operation, source, *targets):
        if targets[0].endswith(".meta/schema.yaml") and b"extra" in Path(source).read_bytes():
            raise OSError("no space left")

    run_convert(make_records(range(9)), f"--stats={had_stats}")
    before = read_files(tmp_path / "out.meta")
    intercept_calls(monkeypatch, ["move_file"], fail_schema_move)
    assert run_convert(make_records(range(5)), f"--stats={has_stats}", "--add", "extra=1").code == 3
    after = read_files(tmp_path / "out.meta")
    assert all(after.get(name) == before.get(name) for name in ("stats.json", "report.json"))


def test_drift_preserves_previous_output_and_reports_both_summaries(tmp_path, run_convert):
    drift_args = "--max_drift", 0.1
    code, _, err = run_convert(make_records(range(99)), *drift_args)
    assert code == 0 and "first run" in err
    code, _, err = run_convert(
        make_records(range(500, 599)), *drift_args, "--add", "new=1", "--columns", "id,score,new"
    )
    assert code == 0 and 'appeared since the baseline: "new"' in err
    assert 'disappeared since the baseline: "tag"' in err
    before = read_files(tmp_path / "out"), read_statistics(tmp_path / "out")
    code, _, err = run_convert(make_records(range(99), lambda n: 0.0), *drift_args)
    assert code == 1 and '"score": distance 1' in err and '"id"' not in err
    assert "before: 0% null, 0.5 to 6.5" in err and "after:  0% null, 0, 1 distinct" in err
    assert (read_files(tmp_path / "out"), read_statistics(tmp_path / "out")) == before
    assert read_report(tmp_path / "out.meta" / "failed")["error"]["reason"] == "drifted"
    assert run_convert(make_records(range(99), lambda n: 0.0), "--max_drift", 1).code == 0


def test_drift_error_names_small_split(tmp_path, schema):
    def convert_splits(eval_records):
        write_tfrecords(tmp_path / "in" / "train" / "data", make_records(range(999)))
        write_tfrecords(tmp_path / "in" / "eval" / "data", eval_records)
        convert(tmp_path / "in", tmp_path / "out", schema, overwrite=True, max_drift=0.2)

    convert_splits(make_records(range(30)))
    with pytest.raises(DataError, match='"score" in the split "eval"'):
        convert_splits(make_records(range(30), lambda n: 0.0))


def test_max_shrink_requires_only_report(run_convert):
    run_convert(make_records(range(100)))
    code, _, err = run_convert(make_records(range(79)), "--max_shrink", "20%")
    assert code == 1 and "from 100" in err
    code, _, err = run_convert(make_records(range(80)), "--max_shrink", "20%", "--max_drift", 0)
    assert code == 0 and "had no stats.json" in err


def test_explicit_baseline_is_validated_before_reading_data(tmp_path, run_convert):
    drift_args, meta = ("--max_drift", 0.1, "--baseline"), tmp_path / "good.meta"
    assert run_convert([b"bad"], *drift_args, meta).code == 2
    assert (
        run_convert([b"bad"], "--baseline", meta).code
        == run_convert([b"bad"], "--max_shrink", 20).code
        == 2
    )
    run_convert(make_records(range(99)), "--stats", output="good")
    assert run_convert(make_records(range(99), lambda n: 9.0), *drift_args, meta).code == 1
    corrupt = read_statistics(tmp_path / "good") | {"columns": {"id": {}}}
    for text in ("[", json.dumps(corrupt)):
        (meta / "stats.json").write_text(text)
        assert run_convert([b"bad"], *drift_args, meta).code == 2


def test_convert_transform_applies_drift_check(tmp_path, run_convert, schema):
    run_convert(make_records(range(99)), "--stats")
    source = write_tfrecords(tmp_path / "zeros", make_records(range(99), lambda n: 0.0))
    paths = {"input": source, "output": tmp_path / "out", "schema": schema}
    with pytest.raises(Exception, match="1 column drifted"), beam.Pipeline(FnApiRunner()) as p:
        p | Convert(**paths, overwrite=True, max_drift=0.1)
    assert read_statistics(tmp_path / "out")["columns"]["score"]["max"] == 6.5
