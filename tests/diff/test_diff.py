import json
import math
import os
import signal
import sys
import tempfile
import threading
from datetime import date
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.api import convert, diff
from support.conversions import PARSED_NUMBERED_SCHEMA, SMALL_SIZES, flip_bits
from support.datasets import PROJECT, make_records, write_dataset
from support.processes import run_command, wait_until
from support.records import EmptyList, make_example, write_tfrecords
from support.tfds_directories import write_tfds_directory
from tfrecast import DataError, Schema
from tfrecast.diff.digest_matcher import open_scratch_database


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def diff_tables(a, b, **options):
    pq.write_table(pa.table(a), "a")
    pq.write_table(pa.table(b), "b")
    return diff("a", "b", reader="scan", **options)


def make_array(data_type, *values):
    return pa.array(values, data_type)


NON_CANONICAL_NAN = np.array([0xFFF0_0000_0000_0001], np.uint64).view(np.float64)
DOUBLE_EDGES = [2**53 + 2, -(2**63), -3, 0]
EQUAL_CASES = {
    "integer widths": (make_array("int8", -1, None), make_array("int64", None, -1)),
    "signs": (make_array("uint64", 2**63 - 1, 0), make_array("int64", 2**63 - 1, 0)),
    "float widths": (make_array("float32", 0.1, math.inf), [float(np.float32(0.1)), math.inf]),
    "NaNs": (make_array("float32", math.nan), NON_CANONICAL_NAN),
    "integral floats": (DOUBLE_EDGES, list(map(float, DOUBLE_EDGES))),
    "booleans": ([True, False, None], [1, 0, None]),
    "units": (
        make_array(pa.timestamp("ms"), -5, None),
        make_array(pa.timestamp("ns"), -5 * 10**6, None),
    ),
    "dates": ([date(2027, 1, 4), None], [None, date(2027, 1, 4)]),
    "text and bytes": (["é", "", None], [None, b"", "é".encode()]),
    "no rows": (make_array("int64"), make_array("int32")),
}
DIFFERENT_CASES = {
    "zeros": ([0.0], [-0.0]),
    "zero and an integer": ([0], [-0.0]),
    "rounded float": (make_array("float32", 0.1), [0.1]),
    "rounded integer": ([2**53 + 1], [float(2**53)]),
    "wrapped integer": (make_array("uint64", 2**64 - 1), [-1]),
    "fraction": ([1], [1.5]),
    "wrapped time": (make_array(pa.timestamp("ms"), 2**58), make_array(pa.timestamp("ns"), 0)),
    "finer time": (make_array(pa.timestamp("ms"), 1), make_array(pa.timestamp("us"), 1001)),
    "null and zero": ([None, 1], [0, 1]),
    "null and NaN": ([None, 1.0], [math.nan, 1.0]),
    "null and empty text": ([None, "a"], ["", "a"]),
    "null and empty list": ([None, [1]], [[], [1]]),
    "duplicates": ([1, 1, 2], [1, 2, 2]),
    "order in a list": ([[1, 2]], [[2, 1]]),
    "list boundaries": ([[[1], [2, 3]]], [[[1, 2], [3]]]),
    "text boundaries": ([["a", "bc"]], [["ab", "c"]]),
}


@pytest.mark.parametrize("case", EQUAL_CASES)
def test_equal_values(case):
    a, b = EQUAL_CASES[case]
    assert diff_tables({"x": a}, {"x": b})["equal"]


@pytest.mark.parametrize("case", DIFFERENT_CASES)
def test_different_values(case):
    a, b = DIFFERENT_CASES[case]
    result = diff_tables({"x": a}, {"x": b})
    assert (result["equal"], result["differing_columns"]) == (False, {"x": 1})


def test_value_moved_between_columns_differs():
    assert not diff_tables({"x": ["a"], "y": ["bc"]}, {"x": ["ab"], "y": ["c"]})["equal"]


def test_unpaired_and_incomparable_columns_are_reported(cli):
    a, b = (
        {"id": [1], "x": [1], "y": [1], "old": [1]},
        {"new": [1], "y": [[1]], "x": ["1"], "id": [1]},
    )
    assert diff_tables(a, b, columns="i*")["equal"]
    code, out, _ = cli("diff", "a", "b")
    assert code == 1
    assert out.splitlines()[2:] == [
        "different: 1 row equal in the columns compared, 0 only in A, 0 only in B",
        'column "old": only in A',
        'column "new": only in B',
        'column "x": cannot compare int64 in A with string in B',
        'column "y": cannot compare int64 in A with list of int64 in B',
    ]
    for invalid_arguments in (["--key", "x"], ["--columns", "z"], ["c"]):
        assert cli("diff", "a", "b", *invalid_arguments).code == 2
    assert cli("diff", "a").code == 2
    Path("job.yaml").write_text("input: [a, b]\ncolumns: id\n")
    assert [cli("diff", "--config", "job.yaml", *paths).code for paths in ("", "ab")] == [2, 0]


def test_key_classifies_rows_as_added_removed_or_changed(cli):
    a = {"id": [1, 2, 3, 4], "x": [[0.5] * 9, [], [math.nan], []], "y": [b"a", b"b", b"c", b"d"]}
    b = {
        "id": [5, 4, 3, 1],
        "x": [[], [], [math.nan], [0.5] * 8 + [1]],
        "y": [b"", b"d", None, b"a"],
    }
    result = diff_tables(a, b, key="id")
    assert result["by_key"] == {
        "key": ["id"],
        "added": 1,
        "removed": 1,
        "changed": 2,
        "ambiguous_keys": 0,
    }
    assert result["differing_columns"] == {"x": 1, "y": 1}
    assert [e["changed_columns"] for e in result["examples"]] == [[], [], ["x"], ["y"]]
    out = cli("diff", "a", "--key", "id", "b").out
    assert "changed: id=1\n  from a, record 0 to b, record 3\n  x[8]: 0.5 -> 1.0\n" in out
    code, out, _ = cli("diff", "--json", "a", "b", "--key=id")
    assert code == 1
    assert json.loads(out)["examples"][3]["a"]["values"]["y"] == {"base64": "Yw=="}


def test_equal_rows_match_before_duplicate_keys_are_paired():
    a = {"id": [1, 1, 1, None, None], "x": [1, 2, 3, 4, 5]}
    b = {"id": [1, 1, 1, None], "x": [3, 9, 1, 6]}
    result = diff_tables(a, b, key="id")
    assert result["by_key"] == {
        "key": ["id"],
        "added": 0,
        "removed": 1,
        "changed": 2,
        "ambiguous_keys": 1,
    }


def test_differences_are_located_across_files_and_blocks(tmp_path):
    write_dataset(tmp_path / "a", [300, 0, 300, 300], "gzip")
    write_tfrecords(
        tmp_path / "b", make_records(n for n in range(899, -1, -1) if n not in (300, 899))
    )
    result = diff("a", "b", sizes=SMALL_SIZES)
    locations = [(e["a"]["file"][-14:-9], e["a"]["record_index"]) for e in result["examples"]]
    assert locations == [("00002", 0), ("00003", 299)]
    assert [e["a"]["values"]["id"] for e in result["examples"]] == [300, 899]


ENCODED_SCHEMA = Schema.parse("""
features:
  id: {key: user/id, dtype: int32}
  grid: {key: image/raw, dtype: uint8, encoding: raw, shape: [2, 2]}
  score: {dtype: float32, default: 0}
  day: {dtype: date}
sequence_features:
  steps: {dtype: int64, nullable: true}
ignore: [debug]
""")


def write_encoded_records(path):
    records = [
        make_example(
            {"user/id": n, "image/raw": bytes([n, 1, 2, 3]), "day": n % 2, "debug": 1},
            {"steps": [[n], None]},
        )
        for n in range(20)
    ]
    return write_tfrecords(path, records)


@pytest.mark.parametrize("format", ["parquet", "tfrecord"])
def test_records_equal_their_partitioned_output(tmp_path, format):
    data = write_encoded_records(tmp_path / "data")
    convert(
        data, "out", ENCODED_SCHEMA, format=format, split="train=0.5,eval=0.5", partition_by="day"
    )
    result = diff("data", "out", ENCODED_SCHEMA)
    assert (result["equal"], result["matched_rows"]) == (True, 20)
    assert result["warnings"] == [f"only {tmp_path}/out has splits, so they are not compared"]
    assert diff("out", "out")["equal"]
    assert diff("out", "data", schema_b=ENCODED_SCHEMA)["equal"]


def test_default_does_not_mask_nulls_on_other_side(tmp_path):
    convert(write_encoded_records(tmp_path / "data"), "out", ENCODED_SCHEMA)
    (shard,) = (tmp_path / "out").glob("*.parquet")
    table = pq.read_table(shard)
    pq.write_table(table.set_column(2, "score", pa.nulls(20, pa.float32())), shard)
    # With its report, the changed shard would be refused before any row is compared.
    (tmp_path / "out.meta").rename(tmp_path / "renamed")
    assert diff("data", "out", ENCODED_SCHEMA)["differing_columns"] == {"score": 20}


def test_null_feature_list_is_not_treated_as_empty(tmp_path):
    write_tfrecords(tmp_path / "a", [make_example({}, {"x": []})])
    pq.write_table(pa.table({"x": pa.nulls(1, pa.list_(pa.int64()))}), "b")
    schema = Schema.parse("sequence_features:\n  x: {dtype: int64, nullable: true}")
    with pytest.raises(DataError, match="null in 1 row"):
        diff("a", "b", schema)
    assert diff("a", "b", schema, schema_b=schema)["equal"]


def test_media_stored_for_hugging_face_equal_their_records(tmp_path):
    data = write_tfrecords(tmp_path / "data", [make_example({"photo": b"\xff"})])
    schema = Schema.parse("features:\n  photo: {dtype: bytes, media: image}")
    convert(data, "out", schema, huggingface=True)
    assert diff("data", "out", schema)["equal"]


def test_partition_key_uses_dtype_of_other_side(tmp_path):
    write_tfrecords(tmp_path / "a/day=7/data", [make_example({"x": 1})])
    pq.write_table(pa.table({"day": [7], "x": [1]}), "b")
    assert diff("a", "b")["equal"]


def test_tfds_directory_and_empty_file_are_comparable(tmp_path):
    write_tfds_directory(tmp_path / "tfds")
    write_tfrecords(tmp_path / "plain", make_records(range(3)))
    assert diff("tfds", "plain")["equal"]
    write_tfrecords(tmp_path / "empty", [])
    assert diff("empty", "plain")["b"]["unmatched_rows"] == 3


def test_renamed_column_is_matched_by_key(tmp_path):
    write_tfrecords(tmp_path / "a", [make_example({"user/id": 1, "debug": 2})])
    pq.write_table(pa.table({"user/id": [1], "debug": [3]}), "b")
    schema = Schema.parse("features:\n  id: {key: user/id, dtype: int64}\nignore: [debug]")
    assert diff("a", "b", schema)["equal"]


@pytest.mark.parametrize(
    ("a", "b"),
    [([1], [1, 2]), (None, EmptyList("int64_list"))],
    ids=["one value and two", "absent and empty"],
)
def test_inference_hides_no_difference(tmp_path, a, b):
    for name, value in (("a", a), ("b", b)):
        write_tfrecords(tmp_path / name, [make_example({"x": value}), make_example({"x": [7]})])
    result = diff("a", "b")
    assert (result["matched_rows"], result["differing_columns"]) == (1, {"x": 1})


def test_row_in_different_split_differs(tmp_path):
    for name, boundary in (("a", 5), ("b", 6)):
        write_tfrecords(tmp_path / name / "train/data", make_records(range(boundary)))
        write_tfrecords(tmp_path / name / "eval/data", make_records(range(boundary, 9)))
    result = diff("a", "b", key="id")
    assert (result["differing_splits"], result["differing_columns"]) == (1, {})
    assert [result["examples"][0][side]["split"] for side in "ab"] == ["eval", "train"]
    assert diff("a/**", "b")["equal"]
    assert diff("a", "a/eval", input_split="eval")["equal"]


@pytest.mark.parametrize("corrupt_data", [lambda data: data[:-3], lambda data: flip_bits(data, 60)])
def test_corrupt_file_raises_and_removes_temporary_files(tmp_path, monkeypatch, corrupt_data):
    data = write_tfrecords(tmp_path / "a", make_records(range(5)))
    data.write_bytes(corrupt_data(data.read_bytes()))
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    with pytest.raises(DataError):
        diff("a", "a", PARSED_NUMBERED_SCHEMA)
    assert os.listdir("tmp") == []


def test_invalid_record_fails_comparison(tmp_path, cli, schema_file):
    write_tfrecords(tmp_path / "a", [*make_records(range(5)), make_example({"id": 5})])
    code, out, err = cli("diff", "a", "a", "--schema", schema_file)
    assert (code, out, "a, record 5" in err) == (1, "", True)


def test_sigkill_leaves_no_temporary_files(tmp_path):
    script = """
import os, signal, tempfile
from tfrecast.diff.digest_matcher import open_scratch_database
with open_scratch_database(1):
    print(len(os.listdir(tempfile.gettempdir())), flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
"""
    environment = os.environ | {"TMPDIR": str(tmp_path), "PYTHONPATH": str(PROJECT)}
    process = run_command(sys.executable, "-c", script, env=environment)
    assert (process.returncode, process.stdout) == (-signal.SIGKILL, "1\n")
    wait_until(lambda: not os.listdir(tmp_path))


def test_signal_during_query_raises_keyboard_interrupt():
    with pytest.raises(KeyboardInterrupt), open_scratch_database(1) as connection:
        previous_handler = signal.signal(signal.SIGUSR1, signal.default_int_handler)
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGUSR1]).start()
        try:
            connection.execute("SELECT sum(hash(range)) FROM range(10_000_000_000)").fetchall()
        finally:
            signal.signal(signal.SIGUSR1, previous_handler)
