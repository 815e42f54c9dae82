"""Every dtype and shape of Parquet output, as each widely used reader sees it."""

import functools
import io
import math
import operator
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import duckdb
import fastparquet
import numpy as np
import pandas
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.parquet import assert_lossless_conversion, make_portable_table
from support.records import EmptyList, make_example, write_tfrecords
from support.spark import spark as spark
from tfrecast import Schema
from tfrecast.output.parquet import ParquetWriter
from tfrecast.pipelines import convert
from tfrecast.schema.feature import (
    DTYPES,
    TEXT_DTYPES,
    TIME_DTYPES,
    get_default_encoding,
    make_list_type,
)
from tfrecast.schema.times import DAYS, NANOSECONDS, TIMESTAMP_UNITS
from tfrecast.sizes import Sizes

TYPES = {dtype: {"dtype": dtype} for dtype in DTYPES if dtype != "timestamp"}
TYPES |= {f"timestamp_{unit}": {"dtype": "timestamp", "unit": unit} for unit in TIMESTAMP_UNITS}
TYPES["float64"] |= {"encoding": "raw"}
# Each shape's options, and its cell in row `n`, made of three values.
SHAPES = {
    "scalar": ({}, lambda n, a, b, c: a),
    "nullable": ({"nullable": True}, lambda n, a, b, c: a if n % 4 else None),
    "absent": ({"nullable": True}, lambda n, a, b, c: None),
    "fixed": ({"shape": [2]}, lambda n, a, b, c: [a, b]),
    "variable": (
        {"shape": [-1], "nullable": True},
        lambda n, a, b, c: [[a, b, c], [], None][n % 3],
    ),
    "empty": ({"shape": [-1]}, lambda n, a, b, c: []),
    "matrix": ({"shape": [2, 2]}, lambda n, a, b, c: [[a, b], [c, a]]),
    "nested": ({"shape": [-1, 2]}, lambda n, a, b, c: [[a, b], [c, a]][: n % 3]),
    "steps": ({"nullable": True}, lambda n, a, b, c: [a, None, b][: n % 4]),
    "list_steps": ({"shape": [-1], "nullable": True}, lambda n, a, b, c: [[a], [], None][: n % 4]),
}
ROW_COUNT = 40


def get_extreme_values(name):
    """Returns edge values of a type. Times are unit counts in the range of every reader."""
    options = TYPES[name]
    dtype = options["dtype"]
    if dtype == "bool":
        return [True, False]
    if dtype == "string":
        return ["", "a\0", "é😀\uffff", "long" * 2000, " "]
    if dtype == "bytes":
        return [b"", b"a\0", b"\xff\x80", bytes(range(256)) * 30]
    if dtype in TIME_DTYPES:
        # pandas holds dates, when fastparquet reads them, as 64 bits of nanoseconds.
        max_nanoseconds = 2**63 - 1 if name in ("date", "timestamp_ns") else 60 * 10**18 - 1
        max_count = max_nanoseconds // NANOSECONDS[options.get("unit", DAYS)]
        return [-max_count, -1, 0, 1, max_count]
    if dtype.startswith("float"):
        limits = np.finfo(dtype)
        finite = [limits.min, limits.max, limits.smallest_subnormal, 1 + limits.eps]
        return [*map(float, finite), 0.0, -0.0, math.inf, -math.inf, math.nan]
    limits = np.iinfo(dtype)
    return [limits.min, limits.max, limits.max // 2 + 1, 0, 1]


def make_cells(name, shape):
    values = get_extreme_values(name)
    triples = ([values[(n + step) % len(values)] for step in range(3)] for n in range(ROW_COUNT))
    return [SHAPES[shape][1](n, *triple) for n, triple in enumerate(triples)]


def to_stored_value(cell, name):
    """Returns `cell` in the form that `make_example` accepts."""
    if cell is None:
        return None
    values = np.array(cell, object).ravel().tolist()
    if name == "float64":
        return np.array(values, "<f8").tobytes()
    if not values:
        return EmptyList(get_default_encoding(TYPES[name]["dtype"]))
    is_integer = name not in TEXT_DTYPES and not name.startswith("float")
    return [(value + 2**63) % 2**64 - 2**63 for value in values] if is_integer else values


def to_comparable(value, scale=1):
    """Returns a form in which -0.0 differs from 0.0, 1 differs from 1.0, and NaN equals NaN."""
    if isinstance(value, list):
        return [to_comparable(item, scale) for item in value]
    if isinstance(value, bool | float):
        return repr(value)
    # Spark reads uint64 as a decimal.
    return int(value) * scale if isinstance(value, int | Decimal) else value


def get_expected_values(name, shape):
    is_time = TYPES[name]["dtype"] in TIME_DTYPES
    return to_comparable(
        make_cells(name, shape), NANOSECONDS[TYPES[name].get("unit", DAYS)] if is_time else 1
    )


def get_actual_values(column):
    """Returns the values of `column`, with times in nanoseconds regardless of their unit."""
    element, levels = column.type, 0
    while element.num_fields:
        element, levels = element.value_type, levels + 1
    if not pa.types.is_temporal(element):
        return to_comparable(column.to_pylist())
    integer_type = pa.type_for_alias(f"int{element.bit_width}")
    for _ in range(levels):
        integer_type = pa.large_list(integer_type)
    return to_comparable(
        column.cast(integer_type).to_pylist(), NANOSECONDS[getattr(element, "unit", DAYS)]
    )


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    directory = tmp_path_factory.mktemp("readers")
    sections = {"features": {"id": "int64"}, "sequence_features": {}}
    records = [({"id": index}, {}) for index in range(ROW_COUNT)]
    for name, options in TYPES.items():
        for shape, (shape_options, _) in SHAPES.items():
            column, is_sequence = f"{name}_{shape}", shape.endswith("steps")
            sections["sequence_features" if is_sequence else "features"][column] = (
                options | shape_options
            )
            for (context, lists), cell in zip(records, make_cells(name, shape), strict=True):
                if is_sequence:
                    lists[column] = [to_stored_value(step, name) for step in cell]
                else:
                    context[column] = to_stored_value(cell, name)
    data = write_tfrecords(directory / "in", [make_example(*record) for record in records])
    convert(data, directory / "out", Schema.from_dict(sections))
    return directory / "out"


def write_row_groups(path, batches):
    file = io.BytesIO()
    writer = ParquetWriter(file, batches[0].schema, None, Sizes(row_group=1))
    for batch in batches:
        writer.write_batch(batch)
    writer.close()
    path.write_bytes(file.getvalue())


def assert_all_values_match(table):
    for name in TYPES:
        for shape in SHAPES:
            assert get_actual_values(table[f"{name}_{shape}"]) == get_expected_values(
                name, shape
            ), (name, shape)


READERS = {
    "pyarrow": pq.read_table,
    "duckdb": lambda path: duckdb.read_parquet(f"{path}/*.parquet").to_arrow_table(),
    "polars": lambda path: polars.read_parquet(path).to_arrow(),
    # With NumPy's dtypes, pandas turns integers among nulls into floats.
    "pandas": lambda path: pa.table(pandas.read_parquet(path, dtype_backend="pyarrow")),
}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_reader_gets_every_value(output, read):
    assert_all_values_match(read(output))


def test_spark_gets_every_value(output, spark):
    spark.conf.set("spark.sql.legacy.parquet.nanosAsLong", "true")
    try:
        assert_all_values_match(spark.read.parquet(str(output)).toArrow())
    finally:
        spark.conf.unset("spark.sql.legacy.parquet.nanosAsLong")


def test_spark_written_files_convert_losslessly(spark, tmp_path):
    table = make_portable_table()
    vectors = table["vector"].cast(pa.list_(pa.float32()))
    frame = spark.createDataFrame(table.drop_columns("vector").append_column("vector", vectors))
    frame.coalesce(1).write.parquet(str(tmp_path / "in"))
    (file,) = tmp_path.glob("in/*.parquet")
    assert pq.read_metadata(file).schema.column(4).physical_type == "INT96"
    assert_lossless_conversion(tmp_path / "in", tmp_path / "out")


def test_spark_rejects_nanosecond_timestamps(output, spark):
    with pytest.raises(Exception, match="NANOS"):
        spark.read.parquet(str(output)).collect()


@pytest.mark.parametrize("name", TYPES)
def test_fastparquet_gets_every_value_of_scalars_and_flat_lists(output, name):
    """fastparquet does not support nested lists."""
    shapes = ["scalar", "nullable", "absent", "fixed", "variable", "empty", "steps"]
    columns = [f"{name}_{shape}" for shape in shapes]
    frame = pandas.read_parquet(output, engine="fastparquet", columns=columns)
    # Through pandas, integers become floats unless statistics rule out nulls. fastparquet's own
    # call keeps them.
    with_nulls = [f"{name}_nullable", f"{name}_absent"]
    direct = [*with_nulls, f"{name}_scalar"] if name in ("uint32", "uint64") else with_nulls
    frame[direct] = fastparquet.ParquetFile(str(output)).to_pandas(direct)

    def normalize_value(value):
        if isinstance(value, list):
            return list(map(normalize_value, value))
        if value is pandas.NA or value is pandas.NaT:
            return None
        if isinstance(value, pandas.Timestamp):
            value = value.to_datetime64()
        if isinstance(value, np.datetime64):
            return int(value.astype(np.int64)) * NANOSECONDS[np.datetime_data(value.dtype)[0]]
        return to_comparable(value.item() if isinstance(value, np.generic) else value)

    for shape, column in zip(shapes, columns, strict=True):
        expected, values = get_expected_values(name, shape), normalize_value(frame[column].tolist())
        if column in with_nulls and name.startswith(("float", "string")):
            # pandas marks their nulls with NaN.
            expected, values = (
                [None if v == "nan" else v for v in vs] for vs in (expected, values)
            )
        assert values == expected, shape


@pytest.mark.parametrize("element", ["string", "int64", "float32"])
def test_fastparquet_reads_lists_of_unique_values(tmp_path, element):
    values = pa.array(range(90_000)).cast(element)
    lists = pa.ListArray.from_arrays(
        range(0, len(values) + 1, 9), values, make_list_type(values.type)
    )
    write_row_groups(tmp_path / "a.parquet", [pa.record_batch({"x": lists})])
    frame = pandas.read_parquet(tmp_path / "a.parquet", engine="fastparquet")
    assert frame["x"].tolist() == lists.to_pylist()


def test_only_portable_encodings_are_written(output):
    (shard,) = output.glob("*.parquet")
    chunks = pq.read_metadata(shard).row_group(0).to_dict()["columns"]
    used = {encoding for chunk in chunks for encoding in chunk["encodings"]}
    assert used == {"PLAIN", "RLE_DICTIONARY", "RLE"}


def test_special_column_names_round_trip(tmp_path, spark):
    row = {"a": [0.5, 1.5], "a.list.element": 1, "a.list": "x", ".": 2, "b/c d,é=`'\"": 3}
    features = {name: "string" if name == "a.list" else "int64" for name in row}
    schema = Schema.from_dict({"features": features | {"a": {"dtype": "float32", "shape": [2]}}})
    convert(write_tfrecords(tmp_path / "in", [make_example(row)] * 9), tmp_path / "out", schema)
    for read in [*READERS.values(), lambda path: spark.read.parquet(str(path)).toArrow()]:
        assert read(tmp_path / "out").to_pylist() == [row] * 9


EPOCH, MICROSECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1)
NULLS = [None, None]
# Each column's type, its three row groups, and the values that it is compared with.
FILTER_CASES = {
    "late_nan": (pa.float32(), [[1, 2], [1, math.nan], NULLS], [1.0, 1e9]),
    "early_nan": (pa.float64(), [[math.nan, 1], [math.nan] * 2, [1, 1]], [1.0]),
    "zeros": (pa.float64(), [[-0.0, -0.0], [0.0, 0.0], [-0.0, 1]], [0.0, -0.0]),
    "uint8": (pa.uint8(), [[1, 2], [1, 255], NULLS], [255]),
    "uint32": (pa.uint32(), [[1, 2], [1, 2**32 - 1], [2**31, None]], [1, 2**32 - 1]),
    "uint64": (pa.uint64(), [[1, 2], [1, 2**64 - 1], [2**63, None]], [1, 2**64 - 1]),
    "int64": (pa.int64(), [NULLS, [-(2**63), 2**63 - 1], [2**53 + 1] * 2], [2**53]),
    "flag": (pa.bool_(), [[True, True], [False, None], NULLS], [True]),
    "text": (pa.string(), [["", "a\0"], ["a", "é"], ["\uffff", "😀"]], ["", "é", "😀"]),
    "long_text": (pa.string(), [["a", "b"], ["a", "z" * 5000], ["z" * 300, None]], ["z" * 300]),
    "blob": (pa.binary(), [[b"", b"a"], [b"a", b"\xff"], [b"\x80", b"\xff\0"]], [b"\xff\0"]),
    "millis": (pa.timestamp("ms", "UTC"), [[0, 0], [-1, 1], NULLS], [EPOCH, EPOCH + MICROSECOND]),
    "seconds": (pa.timestamp("s", "UTC"), [[0, 0], [-1, 1], NULLS], [EPOCH + MICROSECOND]),
    "micros": (pa.timestamp("us", "UTC"), [[1, 1], [-1, 2], NULLS], [EPOCH + MICROSECOND]),
    "day": (pa.date32(), [[1, 1], [-1, 2], NULLS], [date(1970, 1, 2)]),
}
COMPARISONS = {"==": operator.eq, "!=": operator.ne, "<": operator.lt, ">": operator.gt}


@pytest.fixture(scope="module")
def filter_files(tmp_path_factory):
    """Paths of tfrecast's file, and of the same rows without statistics or dictionaries."""
    directory, batches = tmp_path_factory.mktemp("filters"), []
    for index in range(3):
        # Repeated, so that the writer uses dictionary encoding.
        columns = {name: pa.array(c[1][index] * 8, c[0]) for name, c in FILTER_CASES.items()}
        batches.append(pa.record_batch({"id": range(16 * index, 16 * index + 16), **columns}))
    write_row_groups(directory / "tfrecast.parquet", batches)
    baseline = {"write_statistics": False, "use_dictionary": False, "store_schema": False}
    pq.write_table(pa.Table.from_batches(batches), directory / "baseline.parquet", **baseline)
    return str(directory / "tfrecast.parquet"), str(directory / "baseline.parquet")


def filter_in_duckdb(path, name, comparison, value):
    query = f'SELECT id FROM read_parquet(?) WHERE "{name}" {comparison} ?'
    return [row[0] for row in duckdb.execute(query, [path, value]).fetchall()]


def filter_in_pyarrow(path, name, comparison, value):
    literal = pa.scalar(value, pa.uint64() if name == "uint64" else None)
    return pq.read_table(path, filters=[(name, comparison, literal)])["id"].to_pylist()


def filter_in_polars(path, name, comparison, value):
    condition = COMPARISONS[comparison](polars.col(name), value)
    return polars.scan_parquet(path).filter(condition).collect()["id"].to_list()


def filter_in_fastparquet(path, name, comparison, value):
    """The filters of fastparquet only skip row groups."""
    if isinstance(value, date):
        value = pandas.Timestamp(value).tz_localize(None).to_datetime64()
    frame = fastparquet.ParquetFile(path).to_pandas(
        ["id", name], filters=[(name, comparison, value)]
    )
    frame = frame.dropna()
    return frame["id"][COMPARISONS[comparison](frame[name], value)].tolist()


def assert_same_rows(filter_rows, filter_files, name):
    matched_rows = []
    for value in FILTER_CASES[name][2]:
        for comparison in COMPARISONS:
            actual, baseline = (filter_rows(path, name, comparison, value) for path in filter_files)
            assert actual == baseline, (comparison, value)
            matched_rows += actual
    assert matched_rows


@pytest.mark.parametrize("name", FILTER_CASES)
@pytest.mark.parametrize(
    "filter_rows", [filter_in_duckdb, filter_in_pyarrow, filter_in_polars, filter_in_fastparquet]
)
def test_filter_pushdown_skips_no_matching_row(filter_files, filter_rows, name):
    assert_same_rows(filter_rows, filter_files, name)


@pytest.mark.parametrize("name", FILTER_CASES)
def test_spark_filter_pushdown_skips_no_matching_row(filter_files, spark, name):
    read = functools.cache(spark.read.parquet)

    def filter_rows(path, name, comparison, value):
        frame, literal = read(path), Decimal(value) if name == "uint64" else value
        return frame.where(COMPARISONS[comparison](frame[name], literal)).select("id").collect()

    assert_same_rows(filter_rows, filter_files, name)


def test_integers_times_and_short_text_keep_their_statistics(filter_files):
    chunks = pq.read_metadata(filter_files[0]).row_group(0).to_dict()["columns"]
    columns_with_statistics = {chunk["path_in_schema"] for chunk in chunks if chunk["is_stats_set"]}
    assert columns_with_statistics >= {"id", "text", "micros", "day"}
    assert "uint64" not in columns_with_statistics
