"""Timestamps and dates, and feature inference from Arrow types."""

import io
import random
from datetime import UTC, date, datetime, timedelta, timezone

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.codec import decode_with_errors, make_schema, recast_records, reencode_records
from support.records import make_example, write_tfrecords
from tfrecast import DataError, Schema, SchemaError, decode, encode, to_dict, to_example
from tfrecast.codec.from_arrow import infer_feature
from tfrecast.pipelines import convert

NOON = datetime(2024, 2, 29, 12, tzinfo=UTC)
SECONDS = int(NOON.timestamp())
DAY = (NOON.date() - date(1970, 1, 1)).days
UNITS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def make_timestamp_schema(unit, extra_options=""):
    return make_schema(f"{{dtype: timestamp, unit: {unit}, {extra_options}}}")


@pytest.mark.parametrize("unit", UNITS_PER_SECOND)
def test_timestamp_round_trips_in_each_unit(unit):
    record = make_example({"x": SECONDS * UNITS_PER_SECOND[unit]})
    batch = decode([record], make_timestamp_schema(unit))
    assert batch["x"].equals(pa.array([NOON], pa.timestamp(unit, "UTC")))
    assert encode(batch, make_timestamp_schema(unit)) == [record]


@pytest.mark.parametrize("encoding", ["int64_list", "raw", "tensor"])
@pytest.mark.parametrize(("dtype", "value"), [("date", NOON.date()), ("timestamp, unit: us", NOON)])
def test_time_lists_round_trip_in_each_encoding(dtype, value, encoding):
    options = f"{{dtype: {dtype}, encoding: {encoding}, shape: [-1, 2], nullable: true}}"
    schema, row = make_schema(options, "sequence_features"), {"x": [[[value, value]], None, []]}
    assert to_dict(to_example(row, schema), schema) == row


@pytest.mark.parametrize(
    ("schema", "count", "python_value"),
    [
        (make_schema("date"), DAY, NOON.date()),
        (make_schema("date"), 2**31 - 1, np.datetime64(2**31 - 1, "D")),
        (make_timestamp_schema("ms"), -1, datetime(1969, 12, 31, 23, 59, 59, 999_000, UTC)),
        (make_timestamp_schema("s"), 10**15, np.datetime64(10**15, "s")),
        (make_timestamp_schema("ns"), 1, np.datetime64(1, "ns")),
    ],
)
def test_python_time_values_are_exact(schema, count, python_value):
    record = make_example({"x": count})
    assert repr(to_dict(record, schema)["x"]) == repr(python_value)
    assert to_example({"x": python_value}, schema) == to_example({"x": count}, schema) == record


def test_to_example_accepts_mixed_time_types():
    tokyo = NOON.astimezone(timezone(timedelta(hours=9)))
    times = [NOON.date(), tokyo, NOON.replace(tzinfo=None), np.datetime64("2024-02-29T12", "h")]
    schema = make_timestamp_schema("s", "shape: [-1]")
    assert to_example({"x": times}, schema) == make_example({"x": [DAY * 86_400, *[SECONDS] * 3]})
    assert to_example({"x": np.array([1, 2], "M8[D]")}, schema) == make_example(
        {"x": [86_400, 172_800]}
    )
    with pytest.raises(DataError, match="whole days"):
        to_example({"x": [NOON.date(), NOON]}, make_schema("{dtype: date, shape: [2]}"))


def test_pandas_timestamp_preserves_nanoseconds():
    timestamp_value = pytest.importorskip("pandas").Timestamp(1001, tz="Asia/Tokyo")
    assert to_example({"x": timestamp_value}, make_timestamp_schema("ns")) == make_example(
        {"x": 1001}
    )


@pytest.mark.parametrize("source", UNITS_PER_SECOND)
@pytest.mark.parametrize("target", UNITS_PER_SECOND)
def test_unit_conversion_matches_arrow(source, target):
    rng = random.Random(0)
    counts = [rng.randint(-9, 9) * 10 ** rng.randrange(16) for _ in range(25)]
    for count in [*counts, 9_223_372_036, -9_223_372_037]:
        record, array = (
            make_example({"x": count}),
            pa.array([count], pa.timestamp(source, "Asia/Tokyo")),
        )
        try:
            expected = [make_example({"x": array.cast(pa.timestamp(target, "UTC"))[0].value})]
        except pa.ArrowInvalid:
            expected = "lossy"
        assert (
            call_or_get_reason(
                reencode_records,
                [record],
                make_timestamp_schema(source),
                make_timestamp_schema(target),
            )
            == expected
        )
        assert (
            call_or_get_reason(encode, pa.table({"x": array}), make_timestamp_schema(target))
            == expected
        )


def call_or_get_reason(function, *arguments):
    try:
        return function(*arguments)
    except DataError as error:
        return error.reason


@pytest.mark.parametrize(
    ("source", "count", "target", "expected"),
    [
        (make_schema("int64"), SECONDS, make_timestamp_schema("s"), [{"x": NOON}]),
        (make_timestamp_schema("ms"), 5, make_schema("int8"), [{"x": 5}]),
        (make_schema("date"), DAY, make_timestamp_schema("us"), [{"x": NOON.replace(hour=0)}]),
        (make_timestamp_schema("s"), -86_400, make_schema("date"), [{"x": date(1969, 12, 31)}]),
        (make_timestamp_schema("s"), SECONDS, make_schema("date"), "lossy"),
        (make_schema("date"), 10**6, make_timestamp_schema("ns"), "lossy"),
        (make_schema("int64"), 2**31, make_schema("date"), "lossy"),
    ],
)
def test_output_schema_converts_times(source, count, target, expected):
    assert (
        call_or_get_reason(recast_records, [make_example({"x": count})], source, target) == expected
    )


def test_seconds_are_rejected_at_parquet_overflow_boundary():
    max_seconds = 2**63 // 1000
    records = [
        make_example({"x": count})
        for count in (max_seconds, -max_seconds, max_seconds + 1, -max_seconds - 1)
    ]
    pq.write_table(pa.table(decode(records[:2], make_timestamp_schema("s"))), file := io.BytesIO())
    assert pq.read_table(file)["x"].cast(pa.int64()).to_pylist() == [
        max_seconds * 1000,
        -max_seconds * 1000,
    ]
    assert [
        call_or_get_reason(decode, [record], make_timestamp_schema("s")) for record in records[2:]
    ] == ["lossy"] * 2


def test_times_are_rejected_as_numbers():
    assert call_or_get_reason(encode, pa.table({"x": [NOON]}), make_schema("int64")) == "wrong_kind"


@pytest.mark.parametrize(
    ("unit", "text", "count"),
    [
        ("s", "2024-02-29T12:00:00Z", SECONDS),
        ("Seconds", "2024-02-29 13:30+01:30", SECONDS),
        ("s", "2024-02-29", DAY * 86_400),
        ("ms", "1969-12-31T23:59:59.5", -500),
        ("ns", "1970-01-01T00:00:00.123456789Z", 123_456_789),
        ("us", "-7", -7),
    ],
)
def test_defaults_and_bounds_are_iso_text_or_counts(unit, text, count):
    (feature,) = make_timestamp_schema(unit, f"default: {text}, min: {text}").features
    assert (feature.default, feature.min) == ((count,), count)


def test_from_dict_accepts_times():
    options = {"default": NOON, "min": date(1970, 1, 2), "max": np.datetime64(2 * 10**18, "ns")}
    schema = Schema.from_dict({"features": {"x": {"dtype": "timestamp", "unit": "s"} | options}})
    assert schema == make_timestamp_schema("s", f"default: {SECONDS}, min: 86400, max: 2000000000")


def test_bounds_are_reported_as_times():
    schema = make_schema("{dtype: date, min: 2024-01-01, default: 2024-02-29}")
    rows, errors = decode_with_errors([make_example(), make_example({"x": 0})], schema)
    assert rows == [{"x": NOON.date()}]
    assert errors[1][0].message == "1970-01-01 is outside min 2024-01-01"


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        ("timestamp", "needs a unit"),
        ("{dtype: timestamp, unit: m}", "use one of s, ms, us, ns"),
        ("{dtype: date, unit: s}", "applies to timestamps"),
        ("{dtype: date, default: 01/02/2024}", "is not a time"),
        ("{dtype: date, min: 1.5}", "is not a time"),
        ("{dtype: date, max: 2024-01-01T12:00}", "not in whole days"),
        ("{dtype: date, default: 3000000000}", "does not fit date"),
        ("{dtype: timestamp, unit: us, min: 2024-01-01T00:00:00.0000001}", "whole microseconds"),
        ("{dtype: timestamp, unit: ns, default: 9999-01-01}", "too far from 1970"),
        ("{dtype: timestamp, unit: s, default: 10000000000000000}", "too far from 1970"),
    ],
)
def test_invalid_time_options_raise(options, expected_text):
    with pytest.raises(SchemaError, match=f"(?s)1 error.*{expected_text}"):
        make_schema(options)


ARRAYS = [
    pa.array([True, None]),
    pa.array([2**64 - 1, None], pa.uint64()),
    pa.array([0.1, None]),
    pa.array([[0.1], [], None], pa.large_list(pa.float64())),
    pa.array([0.5, None], pa.float32()).cast(pa.float16()),
    pa.array([[1, 2], None], pa.list_(pa.int8(), 2)),
    pa.array([[["a"], ["b"]], [[], []], [], None]),
    pa.array(["é", None], pa.string_view()),
    pa.array(["a", None]).dictionary_encode(),
    pa.array([b"\xff", None], pa.binary(1)),
    pa.array([NOON, None], pa.timestamp("ms", "Asia/Tokyo")),
    pa.array([[[NOON.date()]], None]),
    pa.array([NOON.date(), None], pa.date64()),
]


@pytest.mark.parametrize("array", ARRAYS, ids=lambda array: str(array.type))
def test_inferred_feature_is_lossless(array):
    schema = Schema((infer_feature("x", array.type),))
    batch = decode(encode(pa.table({"x": array}), schema), Schema.parse(schema.to_yaml()))
    assert batch["x"].to_pylist() == array.to_pylist()


def test_inferred_feature_preserves_tensor_rank():
    assert infer_feature("x", pa.fixed_shape_tensor(pa.int8(), [2, 3])).shape == (-1, -1)


@pytest.mark.parametrize(
    "arrow_type",
    [
        *(pa.null(), pa.decimal128(5, 2), pa.duration("s"), pa.time32("s")),
        *(pa.list_(pa.struct({"a": pa.int8()})), pa.map_(pa.string(), pa.int8())),
    ],
    ids=str,
)
def test_unsupported_types_infer_no_feature(arrow_type):
    assert infer_feature("x", arrow_type) is None


def test_duckdb_reads_converted_times(tmp_path):
    schema = Schema.parse("features: {at: {dtype: timestamp, unit: s}, day: date}")
    data = write_tfrecords(tmp_path / "data", [make_example({"at": SECONDS, "day": DAY})])
    convert(data, tmp_path / "out", schema)
    table = duckdb.connect().read_parquet(str(tmp_path / "out" / "*.parquet"))
    assert table.select('epoch("at"), "day"').fetchall() == [(SECONDS, NOON.date())]
