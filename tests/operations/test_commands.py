"""Row operation options, through the command line and the Python API."""

import json
import re
import runpy
import shlex
import shutil
import sys

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.datasets import PROJECT, write_dataset
from support.records import make_example, write_tfrecords
from tfrecast import UsageError
from tfrecast.pipelines import convert, read

LOGS = "features: {id: int64, user: string, ts: int64, tokens: {dtype: int64, shape: [-1]}}"


def read_report(output):
    return json.loads((output.parent / f"{output.name}.meta" / "report.json").read_text())


@pytest.fixture
def input_args(tmp_path, schema_file):
    return ["--input", write_dataset(tmp_path / "in", [10, 10]), "--schema", schema_file]


@pytest.mark.parametrize("output_format", ["parquet", "tfrecord"])
def test_output_equals_duckdb_query_on_plain_conversion(output_format, tmp_path, cli):
    rows = [
        {"id": n, "user": f"u{n % 7}", "ts": n * 10**7, "tokens": [n] * (n % 3 + 1)}
        for n in range(99)
    ]
    data, schema = (
        write_tfrecords(tmp_path / "logs", map(make_example, rows)),
        tmp_path / "logs.yaml",
    )
    schema.write_text(LOGS)
    convert(data, tmp_path / "plain", schema)
    query = "SELECT id, epoch_ms(ts)::DATE AS day, id / 7 AS share, tokens FROM read_parquet(?)"
    expected = duckdb.execute(f"{query} WHERE len(tokens) > 1", [f"{tmp_path}/plain/part*"])

    result = cli(
        *("convert", "--input", data, "--schema", schema, "--output", tmp_path / "out"),
        *("--where", "len(tokens) > 1", "--add", "day=epoch_ms(ts)::DATE", "--add", "share=id / 7"),
        *("--columns", "id,day,share,tok*", "--format", output_format, "--num_shards", 3),
    )

    assert result.code == 0, result.err
    if output_format == "parquet":
        actual = pq.read_table(tmp_path / "out")
    else:
        actual = read(tmp_path / "out", tmp_path / "out.meta/schema.yaml").read_all()
    assert [tuple(row.values()) for row in actual.to_pylist()] == expected.fetchall()
    assert read_report(tmp_path / "out")["records_filtered"] == 33


def test_failure_after_filter_reports_original_record_index(input_args, tmp_path, cli):
    options = ["--where", "id % 2 = 1", "--add", "x=1 // (id - 13)", "--output", tmp_path / "out"]
    failed_run = cli("convert", *input_args, *options)
    assert (failed_run.code, "data-00001-of-00002, record 3" in failed_run.err) == (1, True)

    assert cli("convert", *input_args, *options, "--max_rejects", 1).code == 0
    (reject,) = pq.read_table(tmp_path / "out.meta/rejects").to_pylist()
    assert (reject["record_index"], reject["reason"]) == (3, "expression_failed")
    assert (
        len(pq.read_table(tmp_path / "out")),
        read_report(tmp_path / "out")["records_filtered"],
    ) == (9, 10)


@pytest.mark.parametrize("command", ["convert", "validate", "head"])
@pytest.mark.parametrize(
    "invalid_args",
    [("--where", "idd > 1"), ("--add", "x=now()"), ("--map", "a:b"), ("--columns", "z")],
)
def test_invalid_option_exits_2_without_output(command, invalid_args, input_args, tmp_path, cli):
    output = ["--output", tmp_path / "out"] if command == "convert" else []
    result = cli(command, *input_args, *invalid_args, *output)
    assert (result.code, invalid_args[0] in result.err) == (2, True)
    assert not list(tmp_path.glob("out*"))


def test_map_exception_is_fatal_despite_max_rejects(input_args, tmp_path, cli, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "steps.py").write_text("def fail(batch):\n    raise ValueError('no vocabulary')")
    function = f"{tmp_path}/steps.py:fail"
    result = cli(
        "convert", *input_args, "--map", function, "--max_rejects", 99, "--output", tmp_path / "out"
    )
    assert result.code == 1
    assert "line 2, in fail" in result.err
    assert "ValueError: no vocabulary" in result.err
    assert not (tmp_path / "out").exists()


def test_python_api_accepts_callable_map(input_args, tmp_path):
    _, data, _, schema = input_args
    options = {"where": "id > 17", "add": {"id": "id * 2"}, "columns": ["id"]}
    options["map"] = lambda batch: batch.take(sorted([*range(len(batch))] * 2))
    convert(data, tmp_path / "out", schema, **options)
    assert pq.read_table(tmp_path / "out").to_pydict() == {"id": [36, 36, 38, 38]}
    assert read(data, schema, **options).read_all() == pq.read_table(tmp_path / "out")


def test_documented_commands_succeed(tmp_path, cli, monkeypatch):
    def get_code_blocks(language):
        page = (PROJECT / "docs/choosing-rows.md").read_text()
        return re.findall(rf"^```{language}\n(.*?)^```", page, re.DOTALL | re.MULTILINE)

    shutil.copytree(PROJECT / "configs", tmp_path / "configs")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", ["make_demo_data.py", "demo/data"])
    runpy.run_path("configs/make_demo_data.py", run_name="__main__")
    (tmp_path / "words.py").write_text(*get_code_blocks("python"))
    (tmp_path / "words.yaml").write_text(*get_code_blocks("yaml"))
    for command in get_code_blocks("sh"):
        result = cli(*shlex.split(command.replace("\\\n", ""))[1:])
        assert result.code == 0, result.err
    assert pq.read_table("demo/liked").column_names == ["id", "product", "length"]
    assert pq.read_table("demo/words")["words"][0].as_py() == ["headphones"]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject non-UTF-8 file names")
def test_non_utf8_file_name_fails_file_column(tmp_path, schema_file, cli):
    data = write_dataset(tmp_path / "in\udcff", [1])
    result = cli("head", "--input", data, "--schema", schema_file, "--add", "source=_file")
    assert (result.code, "name is not UTF-8" in result.err) == (1, True)


def test_unpicklable_function_raises_usage_error(tmp_path, schema_file):
    data, generator = write_dataset(tmp_path / "in", [1]), (n for n in range(3))
    with pytest.raises(UsageError, match="cannot be sent to workers"):
        convert(data, tmp_path / "out", schema_file, map=lambda batch: (generator, batch)[1])


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("None", "NoneType"),
        ("batch.rename_columns(['x'])", "lacks"),
    ],
)
def test_map_failure_on_parquet_input_reports_the_cause(body, expected, tmp_path, cli):
    pq.write_table(pa.table({"id": [1, 2]}), tmp_path / "in.parquet")
    (tmp_path / "failing.py").write_text(f"def transform(batch):\n    return {body}")
    result = cli(
        *("convert", "--input", tmp_path / "in.parquet", "--output", tmp_path / "out"),
        *("--map", f"{tmp_path}/failing.py:transform"),
    )
    assert (result.code, expected in result.err) == (1, True), result.err
    assert "record 0" in result.err
