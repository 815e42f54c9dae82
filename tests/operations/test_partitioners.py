import pickle
import random
import shlex
from datetime import date
from fractions import Fraction

import duckdb
import pytest

from support.partitioning import (
    HASH_CODE_NAMESPACE,
    assign_directories,
    make_partitioner,
    make_rows,
)
from tfrecast import DataError, Schema, UsageError
from tfrecast.codec.validation_result import ValidationResult
from tfrecast.operations.nested_partitioner import check_directories

EQUAL_SPLITS = {"train": Fraction(1, 2), "eval": Fraction(1, 2)}
NULL = "__HIVE_DEFAULT_PARTITION__"
SCHEMA = Schema.parse("""
features:
  user: int64
  group: float32
  blob: bytes
  tags: {dtype: string, shape: [-1]}
  _hidden: int64
  .dot: int64
  image/label: int64
sequence_features:
  steps: int64
""")


def make_keyed_rows(dtype, values):
    declaration = {"dtype": dtype} if isinstance(dtype, str) else dtype
    features = {"id": "int64", "k": declaration | {"nullable": True}}
    return make_rows(features, id=range(len(values)), k=values)


def declare_timestamp(unit):
    return {"dtype": "timestamp", "unit": unit}


@pytest.mark.parametrize(
    ("dtype", "names"),
    [
        ("int8", {-7: "-7", 0: "0", 1: "1", None: NULL}),
        ("uint64", {2**64 - 1: "18446744073709551615"}),
        ("bool", {True: "true", False: "false", None: NULL}),
        ("string", {None: NULL}),
        ("string", {"../x": "..%2Fx", "%41": "%2541", "a b+é": "a b+é", "_x": "_x", None: NULL}),
        ("string", {"\0\n\x7f": "%00%0A%7F", "a=b:c\\": "a%3Db%3Ac%5C", "{[]}": "%7B%5B%5D}"}),
        ("string", {"NULL": "%4EULL", "null": "%6Eull", "nulls": "nulls", "é" * 126: "é" * 126}),
        ("string", {"x._COPYING_": "x%2E_COPYING_", "Inc.": "Inc%2E", "..": ".%2E"}),
        ("date", {date(2027, 1, 31): "2027-01-31", date.min: "0001-01-01", None: NULL}),
        (declare_timestamp("s"), {0: "1970-01-01 00%3A00%3A00", None: NULL}),
        (
            declare_timestamp("ms"),
            {-750: "1969-12-31 23%3A59%3A59.25", 10_000: "1970-01-01 00%3A00%3A10"},
        ),
        (declare_timestamp("ns"), {1000: "1970-01-01 00%3A00%3A00.000001"}),
    ],
)
def test_directory_names_encode_values(dtype, names):
    directories = assign_directories(make_keyed_rows(dtype, [*names, *names]), partition_by=("k",))
    assert directories == [f"k={name}" for name in names.values()] * 2


@pytest.mark.parametrize(
    ("dtype", "valid", "invalid", "expected_hint"),
    [
        ("string", "a", "", "k=nullif(k, '')"),
        ("string", "a", NULL, f"nullif(k, '{NULL}')"),
        ("string", "x" * 253, "x" * 254, "md5(k)"),
        ("string", "a", "é" * 127, "md5(k)"),
        ("string", "a", "/" * 85, "md5(k)"),
        ("date", 2932896, 2932897, "unit"),
        ("date", -719162, -719163, "unit"),
        (declare_timestamp("s"), 0, 1_800_000_000_000, "unit"),
        (declare_timestamp("ns"), 1000, 1001, "k::DATE"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_value_that_would_not_round_trip_is_violation(dtype, valid, invalid, expected_hint):
    rows, validation = make_keyed_rows(dtype, [valid, invalid, None, invalid]), ValidationResult(4)
    assert (
        make_partitioner(rows.schema, EQUAL_SPLITS, partition_by=("k",)).assign_rows(
            rows, validation
        )
        is None
    )
    (violation,) = validation.violations
    assert violation.rows.tolist() == [1, 3]
    error = violation.to_error(1)
    assert (error.reason, error.feature, error.record_index) == ("bad_partition", "k", 3)
    assert expected_hint in error.hint.replace('\\"k\\"', "k")


def test_levels_nest_in_specified_order_and_are_picklable():
    rng = random.Random(0)
    a, b = ([rng.randrange(5) for _ in range(200)] for _ in range(2))
    rows = make_rows(dict.fromkeys(["a", "b", "id"], "int64"), a=a, b=b, id=range(200))
    options = {"split": EQUAL_SPLITS, "split_by": ("id",), "partition_by": ("b", "a")}
    assert assign_directories(rows, **options) == [
        f"{HASH_CODE_NAMESPACE['split_of']({'id': n}, EQUAL_SPLITS)}/b={b[n]}/a={a[n]}"
        for n in range(200)
    ]
    partitioner = make_partitioner(rows.schema, **options)
    assert pickle.loads(pickle.dumps(partitioner)) == partitioner


@pytest.mark.parametrize("values", [[], ["a"]])
def test_only_non_empty_directories_are_listed(values):
    directories = assign_directories(
        make_keyed_rows("string", values), split=EQUAL_SPLITS, partition_by=("k",)
    )
    assert len(directories) == len(values)


def test_no_partitioner_is_built_without_options():
    assert make_partitioner(SCHEMA) is None


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"split": EQUAL_SPLITS, "split_by": ("usr",)}, "(?s)--split_by.*mean `user`.*--columns"),
        ({"partition_by": ("zzz",)}, "(?s)--partition_by.*the columns are user, group.*--columns"),
        ({"partition_by": ("user", "user")}, "twice"),
    ],
)
def test_unknown_or_duplicate_column_raises(options, pattern):
    with pytest.raises(UsageError, match=pattern):
        make_partitioner(SCHEMA, **options)


@pytest.mark.parametrize(
    ("column", "value", "pattern"),
    [
        ("group", "1.5", "floats"),
        ("blob", "'a'::BLOB", "bytes"),
        ("tags", "['a']", "a list"),
        ("steps", "[1]", "a list"),
        ("_hidden", "1", "starts with _"),
        (".dot", "1", "starts with ."),
        ("image/label", "1", 'has "/"'),
    ],
)
def test_unsupported_partition_column_has_executable_hint(column, value, pattern):
    with pytest.raises(UsageError, match=pattern) as raised:
        make_partitioner(SCHEMA, partition_by=(column,))
    (option,) = shlex.split(raised.value.hint.partition("--add ")[2])
    query = f'SELECT {option.removeprefix("part=")} FROM (SELECT {value} AS "{column}")'
    assert isinstance(duckdb.sql(query).fetchall()[0][0], int | str)


def test_partitioning_by_every_column_raises():
    with pytest.raises(UsageError, match="every column"):
        make_partitioner(make_keyed_rows("int64", []).schema, partition_by=("id", "k"))


def test_partition_count_above_limit_raises():
    directories = [f"k={index}" for index in range(10_000)]
    check_directories(directories * 2)
    with pytest.raises(DataError, match="more than 10,000") as raised:
        check_directories([*directories, "k=x"])
    assert raised.value.reason == "too_many_partitions"


@pytest.mark.parametrize(
    ("directories", "pattern"),
    [
        (["k=eu", "k=EU"], '"k=EU" and "k=eu"'),
        (["t/a=X/b=1", "t/a=x/b=2"], '"t/a=X" and "t/a=x"'),
        (["a=1/b=É", "a=1/b=é"], '"a=1/b=É" and "a=1/b=é"'),
        (["k=\xe9", "k=e\u0301"], "Unicode form"),
    ],
)
def test_directories_differing_by_case_or_unicode_form_raise(directories, pattern):
    with pytest.raises(DataError, match=pattern) as raised:
        check_directories(directories)
    assert raised.value.reason == "partition_collision"
    check_directories(
        [f"{parent}/{directory}" for parent, directory in zip("pq", directories, strict=True)]
    )
