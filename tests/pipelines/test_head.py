import json
import subprocess
import sys
import zlib

import pytest

from support.datasets import make_records, write_dataset
from support.records import frame_records, make_example, write_tfrecords
from tfrecast import Schema, to_dict
from tfrecast.pipelines.cli import rows


def parse_json_lines(text):
    return [json.loads(line, parse_constant=pytest.fail) for line in text.splitlines()]


def test_pipe_receives_complete_valid_json(tmp_path, cli):
    values = {"blob": b"\xff\0", "long": list(range(500)), "none": None, "text": "é\n"}
    record = make_example(values | {"odd": [float("nan"), float("-inf")]}, {"steps": [1, [2, 3]]})
    code, out, _ = cli("head", "--input", write_tfrecords(tmp_path / "data", [record]))
    special = {"blob": {"base64": "/wA="}, "odd": ["NaN", "-Infinity"], "steps": [[1], [2, 3]]}
    assert (code, parse_json_lines(out)) == (0, [values | special])


def test_key_has_one_type_in_every_json_row(tmp_path, cli):
    records = [
        make_example({"id": 0, "tags": "a", "blob": "a"}, {"steps": ["a"]}),
        make_example({"id": 1, "tags": ["a", "b"], "blob": b"\xff"}, {"steps": ["a", b"\xff"]}),
        make_example({"id": 2, "tags": None}),
    ]
    out = cli("head", "--input", write_tfrecords(tmp_path / "data", records)).out
    text, binary = {"base64": "YQ=="}, {"base64": "/w=="}
    assert parse_json_lines(out) == [
        {"id": 0, "tags": ["a"], "blob": text, "steps": [[text]]},
        {"id": 1, "tags": ["a", "b"], "blob": binary, "steps": [[text], [binary]]},
        {"id": 2, "tags": None},
    ]


def test_key_has_one_type_in_table(capsys):
    rows.print_table([{"n": 1, "blob": "abc"}, {"n": [], "blob": b"\xff\0"}], None)
    first = capsys.readouterr().out.splitlines()[2]
    assert first.split()[:4] == ["0", "[1]", "bytes,", "3"]


@pytest.mark.parametrize(
    ("options", "count", "text"),
    [
        ({"dtype": "date"}, -1, "1969-12-31"),
        ({"dtype": "date"}, 2_932_897, "10000-01-01"),
        ({"dtype": "timestamp", "unit": "s"}, 61, "1970-01-01T00:01:01Z"),
        ({"dtype": "timestamp", "unit": "s"}, 253_402_300_800, "10000-01-01T00:00:00Z"),
        ({"dtype": "timestamp", "unit": "us"}, -1, "1969-12-31T23:59:59.999999Z"),
        ({"dtype": "timestamp", "unit": "ns"}, 1, "1970-01-01T00:00:00.000000001Z"),
    ],
)
def test_times_are_iso_8601_text(capfd, options, count, text):
    schema = Schema.from_dict({"features": {"at": options, "ats": options | {"shape": [1]}}})
    row = to_dict(make_example({"at": count, "ats": count}), schema)
    rows.print_json_lines([row], schema)
    assert parse_json_lines(capfd.readouterr().out) == [{"at": text, "ats": [text]}]
    rows.print_table([row], schema)
    assert capfd.readouterr().out.split()[-3:] == ["0", text, f"[{text}]"]


def test_rows_before_a_bad_file_are_shown(tmp_path, cli):
    write_tfrecords(tmp_path / "a", make_records(range(2)))
    write_tfrecords(tmp_path / "b", [b"\xff"])
    code, out, _ = cli("head", "--input", tmp_path)
    assert (code, [row["id"] for row in parse_json_lines(out)]) == (1, [0, 1])


@pytest.mark.parametrize("count", [0, 4, 100])
def test_head_continues_into_later_files(tmp_path, cli, schema_file, count):
    data = write_dataset(tmp_path / "in", [3, 0, 3], "gzip")
    out = cli("head", "--input", data, "--schema", schema_file, "-n", count).out
    assert [row["id"] for row in parse_json_lines(out)] == list(range(6))[:count]


def test_head_reads_only_requested_records(tmp_path, cli):
    (tmp_path / "a").write_bytes(frame_records([*make_records(range(2)), b"\xff"]) + b"damage")
    (tmp_path / "b").write_text("no TFRecords here")
    assert cli("head", "--input", tmp_path, "-n", 2).code == 0
    code, _, err = cli("head", "--input", tmp_path, "-n", 3)
    assert code == 1
    assert "a, record 2" in err


def test_head_exits_silently_on_closed_pipe(tmp_path):
    data = write_dataset(tmp_path, [20_000])
    command = [sys.executable, "-m", "tfrecast.pipelines", "head", "--input", data, "-n", "20000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert json.loads(process.stdout.readline())["id"] == 0
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


@pytest.mark.parametrize(
    ("value", "dtype", "expected"),
    [
        (b"\xff\xd8\xff" + bytes(48_000), None, "JPEG, 48 kB"),
        (zlib.compress(b""), None, "zlib, 8 B"),
        (b"", None, "bytes, 0 B"),
        ([0.5] * 768, None, "float32[768]"),
        ([[1, 2], [3, 4]], "uint8", "uint8[2, 2]"),
        ([[1], [2, 3]], None, "int64[2, *]"),
        ([1, 2], None, "[1, 2]"),
        ([], None, "[]"),
        (0.10000000149011612, None, "0.1"),
        (0.10000000149011612, "float64", "0.10000000149011612"),
        ("x" * 99, None, f'"{"x" * 40}..."'),
    ],
    ids=lambda value: str(value)[:12],
)
def test_long_values_are_summarized(value, dtype, expected):
    assert rows.summarize_value(value, dtype) == expected


@pytest.mark.parametrize(("columns", "first_line"), [(200, "record a b"), (40, "record 0")])
def test_table_fits_terminal_and_escapes_text(capsys, monkeypatch, columns, first_line):
    monkeypatch.setenv("COLUMNS", str(columns))
    rows.print_table([{"a": "[red]\x1b[2J\x9b", "b": "y" * 20}] * 2, None)
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].split() == first_line.split()
    assert max(map(len, lines)) <= columns
    assert sum(r'"[red]\u001b[2J\x9b"' in line for line in lines) == 2
