"""Partition values read back in DuckDB, pyarrow and Spark, with the documented calls."""

from datetime import date

import duckdb
import pyarrow as pa
import pyarrow.dataset as ds
import pytest

from support.conversions import read_report
from support.partitioning import READER_CODE
from support.records import make_example, write_tfrecords
from support.spark import spark as spark

NULL = "__HIVE_DEFAULT_PARTITION__"
TEXTS = [
    *("../x", "a/b", "/", ".", "..", "_x", ".x", "_SUCCESS", "a=b", "a\\b", "x._COPYING_"),
    *("NULL", "null", "None", "007", "1.50", "true", "2027-01-31", "%41", "%", "100%", "A"),
    *("+", "a+b", "a b", " ", " a ", "a.", "*", "[a]", "{a,b}", "?", "#", "'\"", "<|>&;$`~"),
    *("é", "数据", "😀", "\x85\u2028\ufeff", "\0", "a\0b", "x" * 253, "é" * 126),
    "".join(map(chr, [*range(1, 32), 127])),
]
# The declaration, the values as records hold them, and the type in Arrow, DuckDB and Spark.
CASES = {
    "string": ("string", TEXTS, pa.string(), "VARCHAR", "STRING"),
    "int64": ("int64", [-(2**63), -1, 0, 2**63 - 1], pa.int64(), "BIGINT", "LONG"),
    "bool": ("bool", [0, 1], pa.bool_(), "BOOLEAN", "BOOLEAN"),
    "date": ("date", [-719162, -141430, -1, 0, 2932896], pa.date32(), "DATE", "DATE"),
    **{
        unit: (
            f"timestamp, unit: {unit}",
            timestamps,
            pa.timestamp(unit, "UTC"),
            "TIMESTAMPTZ",
            "TIMESTAMP",
        )
        for unit, timestamps in {
            "s": [-62135596800, 0, 253402300799],
            "ms": [-750, 1_800_000_000_120],
            "us": [-1, 1_800_000_000_000_001],
            "ns": [-1000, 1_800_000_000_123_456_000],
        }.items()
    },
}


@pytest.fixture
def convert_partitioned(tmp_path, cli):
    """Returns a function that converts one record for each value, partitioned by `k`."""

    def run_convert(declaration, values, *options):
        records = [
            make_example({"id": index} if value is None else {"id": index, "k": value})
            for index, value in enumerate(values)
        ]
        data, schema = write_tfrecords(tmp_path / "in", records), tmp_path / "schema.yaml"
        schema.write_text(f"features: {{id: int64, k: {{dtype: {declaration}, nullable: true}}}}")
        paths = ("--input", data, "--schema", schema, "--output", tmp_path / "out")
        return cli("convert", *paths, "--partition_by", "k", *options)

    return run_convert


@pytest.mark.parametrize("case", CASES)
def test_partition_values_round_trip(tmp_path, convert_partitioned, spark, case):
    declaration, values, arrow_type, duckdb_type, spark_type = CASES[case]
    values, output = [*values, None], tmp_path / "out"
    assert convert_partitioned(declaration, values).code == 0
    assert len(list(output.iterdir())) == len(values) + len(["_SUCCESS"])

    connection = duckdb.connect()
    connection.execute("SET TimeZone = 'UTC'")
    query = f"FROM read_parquet('{output}/**/*.parquet', hive_types = {{'k': {duckdb_type}}})"
    partitioning = ds.partitioning(pa.schema({"k": arrow_type}), flavor="hive")
    tables = {
        "DuckDB": connection.sql(query).to_arrow_table(),
        "pyarrow": ds.dataset(output, partitioning=partitioning).to_table(),
        "Spark": spark.read.schema(f"id LONG, k {spark_type}").parquet(str(output)).toArrow(),
    }
    expected = pa.array(map(bool, values[:-1]) if case == "bool" else values[:-1], arrow_type)
    for reader, table in tables.items():
        actual = table.sort_by("id")["k"].cast(arrow_type).to_pylist()
        assert actual == [*expected.to_pylist(), None], reader


def test_directory_names_match_spark(tmp_path, convert_partitioned, spark):
    texts = [f"{code}{chr(code)}é" for code in range(1, 128)]
    joined = ["".join(texts[start : start + 16]) for start in range(0, len(texts), 16)]
    assert convert_partitioned("string", [*joined, None]).code == 0
    table = pa.table({"id": range(len(joined) + 1), "k": [*joined, None]})
    spark.createDataFrame(table).write.partitionBy("k").parquet(str(tmp_path / "spark"))
    actual, expected = (
        {path.name for path in tmp_path.glob(f"{name}/k=*")} for name in ("out", "spark")
    )
    assert actual == expected


@pytest.mark.parametrize("value", ["", NULL, "x" * 100_000], ids=["empty", "null's name", "long"])
def test_unrepresentable_partition_value_is_rejected(tmp_path, convert_partitioned, value):
    result = convert_partitioned("string", ["a", value])
    assert result.code == 1
    assert "record 1" in result.err
    assert "--add" in result.err
    assert not (tmp_path / "out").exists() or not list((tmp_path / "out").iterdir())

    assert convert_partitioned("string", ["a", value], "--max_rejects", 1).code == 0
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["_SUCCESS", "k=a"]
    assert read_report(tmp_path / "out.meta")["records_rejected"] == 1


def test_values_that_differ_by_case_fail_the_run(tmp_path, convert_partitioned):
    result = convert_partitioned("string", ["eu", "EU"], "--max_rejects", 2)
    assert result.code == 1
    assert '"k=EU" and "k=eu"' in result.err
    assert not (tmp_path / "out/_SUCCESS").exists()


def test_documented_reader_calls_read_split(tmp_path, monkeypatch, cli, spark):
    monkeypatch.chdir(tmp_path)
    write_tfrecords(
        tmp_path / "in", [make_example({"id": n, "day": 1, "zip": "007"}) for n in range(9)]
    )
    (tmp_path / "schema.yaml").write_text("features: {id: int64, day: date, zip: string}")
    command = "convert --input in --schema schema.yaml --output out --partition_by day,zip"
    assert cli(*command.split(), "--split", "train=50%,eval=50%").code == 0
    count = read_report(tmp_path / "out.meta")["splits"]["train"]
    assert len(READER_CODE) == 3
    for code in READER_CODE:
        namespace = {"spark": spark}
        # Spark keeps its initial working directory.
        exec(code.replace("out/train", f"{tmp_path}/out/train"), namespace)
        rows = namespace["table"].drop_columns("id").to_pylist()
        assert rows == [{"day": date(1970, 1, 2), "zip": "007"}] * count
