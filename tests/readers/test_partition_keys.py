import json
import random
from datetime import UTC, date, datetime

import pytest

from support.conversions import (
    PARSED_NUMBERED_SCHEMA,
    convert_in_bundles,
    parametrize_formats,
    read_rejects,
)
from support.datasets import NUMBERED_SCHEMA
from support.directories import write_files
from support.parquet import write_parquet
from support.records import make_example, write_tfrecords
from tfrecast import Schema
from tfrecast.errors import DataError, UsageError
from tfrecast.pipelines import convert, infer, read, validate

pytestmark = pytest.mark.usefixtures("loop_executor")

NULL = "__HIVE_DEFAULT_PARTITION__"
TABLE = {"dt=1/region=eu/a": [0], "dt=2/region=a%2Fb/a": [1], f"dt=2/region={NULL}/a": [2]}


def extend_schema(*lines):
    return Schema.parse(NUMBERED_SCHEMA + "".join(f"{line}\n" for line in lines))


def read_rows(data, schema, *columns):
    table = read(data, schema).read_all().sort_by("id")
    return list(zip(*(table[name].to_pylist() for name in columns), strict=True))


@pytest.mark.parametrize("pattern", ["", "**", "*", "*/*/a", "dt={1,2}", "dt=[12]/*"])
def test_keys_below_the_root_are_inferred_as_strings(tmp_path, pattern):
    data = write_files(tmp_path / "above=1", TABLE) / pattern
    schema = infer(data).schema
    assert [f.name for f in schema.features] == ["id", "name", "dt", "region"]
    assert read_rows(data, schema, "dt", "region") == [("1", "eu"), ("2", "a/b"), ("2", None)]


def test_head_shows_keys_without_a_schema(cli, tmp_path):
    out = cli("head", "--input", write_files(tmp_path, TABLE), "-n", 1).out
    assert json.loads(out) == {"id": 0, "name": "row 0", "dt": "1", "region": "eu"}


@pytest.mark.parametrize(
    ("declaration", "text", "value"),
    [
        ("int8", "-007", -7),
        ("uint64", str(2**64 - 1), 2**64 - 1),
        ("bool", "TRUE", True),
        ("float32", "1.5E2", 150.0),
        ("float32", "0.1", 0.10000000149011612),
        ("float64", "0.1", 0.1),
        ("date", "2027-01-31", date(2027, 1, 31)),
        (
            "{dtype: timestamp, unit: ms}",
            "2027-01-31 08%3A00%3A00.25",
            datetime(2027, 1, 31, 8, 0, 0, 250_000, UTC),
        ),
        ("string", "100%+%C3%A9=", "100%+é="),
        ("bytes", "%FF", b"\xff"),
        ("{dtype: int64, default: 3}", NULL, 3),
    ],
)
def test_values_are_parsed_to_their_dtype(tmp_path, declaration, text, value):
    data = write_files(tmp_path, {f"k={text}/a": [0, 1]})
    assert read_rows(data, extend_schema(f"  k: {declaration}"), "k") == [(value,)] * 2


@pytest.mark.parametrize(
    ("declaration", "text", "reason"),
    [
        ("int8", "128", "wrong_kind"),
        ("int64", "1_0", "wrong_kind"),
        ("int64", "1.5", "wrong_kind"),
        ("float32", "16777217", "lossy"),
        ("float64", "1e999", "wrong_kind"),
        ("date", "2027-01-31 08%3A00%3A00", "wrong_kind"),
        ("string", "%FF", "wrong_kind"),
        ("string", NULL, "missing"),
        ("{dtype: int64, max: 3}", "4", "out_of_bounds"),
        ("{dtype: int64, shape: [2]}", "4", "wrong_shape"),
    ],
)
def test_invalid_key_value_rejects_records(tmp_path, declaration, text, reason):
    data = write_files(tmp_path, {f"k={text}/a": [0, 1]})
    (group,) = validate(data, extend_schema(f"  k: {declaration}"))["violations"]
    assert (group["feature"], group["reason"], group["count"]) == ("k", reason, 2)


def test_only_records_in_invalid_directory_are_rejected(tmp_path):
    data = write_files(tmp_path / "in", {"k=1/a": [0], "k=x/a": [1], "k=3/a": [2]})
    schema = extend_schema("  k: {dtype: int64, nullable: true}")
    report = convert(data, tmp_path / "out", schema, max_rejects=1)
    assert (report["records_written"], report["warnings"]) == (2, [])
    assert [row["file"] for row in read_rejects(tmp_path / "out.meta")] == [f"{data}/k=x/a"]


def test_partition_key_can_define_dimension_size(tmp_path):
    write_tfrecords(
        tmp_path / "n=2/a", [make_example({"v": [1, 2]}), make_example({"v": [1, 2, 3]})]
    )
    schema = Schema.parse("features:\n  n: int64\n  v: {dtype: int64, shape: [n]}\n")
    (group,) = validate(tmp_path, schema)["violations"]
    assert (group["feature"], group["count"], group["first"]["record_index"]) == ("v", 1, 1)


def test_undeclared_key_error_has_both_hints(tmp_path):
    data = write_files(tmp_path / "in", {"dt=1/a": [0]}) / "**"
    with pytest.raises(DataError, match=r"`dt: string`.*`ignore: \[dt\]`"):
        convert(data, tmp_path / "out", PARSED_NUMBERED_SCHEMA)
    assert read(data, extend_schema("ignore: [dt]")).read_all().column_names == ["id", "name"]


def test_explicitly_named_directories_give_no_keys_and_warn(tmp_path):
    data = write_files(tmp_path, {"dt=1/a": [0], "dt=2/a": [1]})
    assert validate(data / "dt=1", PARSED_NUMBERED_SCHEMA)["warnings"] == []
    report = validate([data / "dt=1/a", data / "dt=2/a"], PARSED_NUMBERED_SCHEMA)
    assert report["status"] == "succeeded"
    assert "directories such as dt=1" in report["warnings"][0]


@pytest.mark.parametrize(("text", "value"), [("1", 2), ("1", "2"), (NULL, 0)])
def test_record_value_that_differs_from_the_directory(cli, tmp_path, text, value):
    write_tfrecords(
        tmp_path / f"k={text}/a", [make_example({"id": 0}), make_example({"id": 1, "k": value})]
    )
    schema = Schema.parse("features:\n  id: int64\n  k: {dtype: int64, nullable: true}\n")
    (group,) = validate(tmp_path, schema)["violations"]
    assert (group["reason"], group["first"]["record_index"]) == ("also_in_folder", 1)
    code, _, err = cli("head", "--input", tmp_path)
    assert (code, 'different values for "k"' in err) == (1, True)


def test_record_value_that_equals_the_directory(cli, tmp_path):
    data = tmp_path / "in"
    write_tfrecords(data / "k=01/a", [make_example({"id": 0, "k": 1}), make_example({"id": 1})])
    convert(data, tmp_path / "out")
    assert read_rows(tmp_path / "out", None, "id", "k") == [(0, 1), (1, 1)]
    assert json.loads(cli("head", "--input", data, "-n", 1).out) == {"id": 0, "k": 1}


@pytest.mark.parametrize(
    ("text", "value", "other"),
    [
        ("a%2Fb", "a/b", "a"),
        (str(2**62 + 1), 2**62 + 1, 2**62),
        ("0.1", 0.1, 0.2),
        ("NaN", float("nan"), 0.0),
        ("true", True, False),
        ("2027-01-31", date(2027, 1, 31), date(2027, 2, 1)),
        ("2027-01-31%2008%3A00%3A00.000000", datetime(2027, 1, 31, 8, tzinfo=UTC), datetime.min),
    ],
)
def test_parquet_file_that_contains_its_partition_column(tmp_path, text, value, other):
    write_parquet(tmp_path / f"k={text}/a.parquet", {"id": [0], "k": [value]})
    write_parquet(tmp_path / f"k={NULL}/a.parquet", {"id": [1], "k": [None]})
    (actual,), (null,) = read_rows(tmp_path, None, "k")
    assert (str(actual), null) == (str(value), None)
    write_parquet(tmp_path / f"k={text}/b.parquet", {"id": [2, 3], "k": [value, other]})
    (group,) = validate(tmp_path)["violations"]
    assert (group["reason"], group["count"]) == ("also_in_folder", 1)
    assert group["first"]["record_index"] == 1


@pytest.mark.parametrize("pattern", ["", "**"])
@pytest.mark.parametrize("names", ["a=1/x a=2/b=1/x", "a=1/x x", "a=1/x b=1/x", "a=1/a=2/x"])
def test_inconsistent_partition_directories_fail(tmp_path, names, pattern):
    write_files(tmp_path, dict.fromkeys(names.split(), (0,)))
    assert (
        validate(tmp_path / pattern, PARSED_NUMBERED_SCHEMA)["error"]["reason"]
        == "inconsistent_folders"
    )


def test_link_cycle_terminates_with_error(tmp_path):
    write_files(tmp_path / "in", {"a=1/x": [0]})
    (tmp_path / "in/a=1/b=1").symlink_to("..")
    assert (
        validate(tmp_path / "in", PARSED_NUMBERED_SCHEMA)["error"]["reason"]
        == "inconsistent_folders"
    )


@pytest.mark.parametrize("output", ["in/out", "in/dt=1/out"])
def test_output_inside_partitioned_input_is_rejected(tmp_path, output):
    with pytest.raises(UsageError, match="overlaps the input"):
        convert(write_files(tmp_path / "in", TABLE), tmp_path / output)


@parametrize_formats
def test_partitioned_output_round_trips_with_saved_schema(tmp_path, format):
    choose = random.Random(0).choice
    texts = ["a/b", "100%", "%2F", "NULL", "é =#", " x ", "_x", None]
    records = [
        make_example({"id": n, "the text": choose(texts), "day": choose([-1, 20_000]), "ok": n % 2})
        for n in range(200)
    ]
    data = write_tfrecords(tmp_path / "in", records)
    features = {"text": {"key": "the text", "dtype": "string", "nullable": True}}
    schema = Schema.from_dict({"features": features | {"id": "int64", "day": "date", "ok": "bool"}})
    convert_in_bundles(data, tmp_path / "out", schema, format=format, partition_by="day,text,ok")
    round_trip = read(tmp_path / "out", tmp_path / "out.meta/schema.yaml").read_all()
    assert round_trip.sort_by("id") == read(data, schema).read_all()
