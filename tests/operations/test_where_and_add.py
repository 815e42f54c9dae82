import multiprocessing
import os
import pickle
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import duckdb
import numpy as np
import pyarrow as pa
import pytest

from support.operations import FILE, apply_options, decode_rows, make_table, run_operations
from tfrecast import Schema, decode, encode
from tfrecast.codec.records import Records
from tfrecast.codec.validation_result import ValidationResult
from tfrecast.errors import UsageError
from tfrecast.operations.builder import build_operations
from tfrecast.operations.sql.engine import SqlEngine

SCHEMA = Schema.parse("""
features:
  id: int64
  ts: int64
  lang: {dtype: string, nullable: true}
  image/width: {dtype: int32, nullable: true}
  tokens: {dtype: int64, shape: [-1]}
""")
CONDITIONS = [
    *("len(tokens) > 0", "lang = 'en'", '"image/width" > 3 OR lang IS NULL', "true", "false"),
    *("ID % 3 = 0 -- a comment", "lang.upper() LIKE 'E%'", "id IN (1, 5, 7)", "3 IN tokens"),
    *("len([id for id in tokens if id > 4]) > 1", "len(tokens) > 0 AND id // len(tokens) > 2"),
]
VALUE_EXPRESSIONS = [
    *("epoch_ms(ts)::DATE", "[t + id for t in tokens]", "tokens[1]", "'text'", "id / 7", "lang"),
    *("list_transform(tokens, lambda t, i: t * i)", "coalesce(lang, '') || id", "encode(lang)"),
    *("to_timestamp(ts // 1000) + INTERVAL 1 DAY", "year(to_timestamp(ts // 1000))", "[[id], [2]]"),
    *("(to_json({a: id}) -> 'a')::INT", "[id, 2]::INT[2]", "TRY(lang::INT)", "hash(lang)"),
    *("repeat(lang, 2)", "repeat(tokens, 2)", "lpad(lang, 5, '.')", "range(id % 4)", "range(2, 5)"),
    *("generate_series(id, 0, -9)", "list_resize(tokens, 4, 0)", "len(list_resize(tokens, 3))"),
    *("len(range(epoch_ms(0), epoch_ms(id), INTERVAL 2 MILLISECOND))", "range(1, id, 0)"),
    *("len(generate_series(DATE '2020-01-01', DATE '2020-03-01', INTERVAL 1 MONTH))",),
    *("bitstring('1', 3)::VARCHAR", "lang.repeat(2)", "TRY(rpad(lang, 3, 'x'))"),
]


def generate_table(count=30, seed=0):
    rng = random.Random(seed)
    rows = [
        (
            index,
            rng.randrange(2 * 10**12),
            rng.choice(["en", "é", "12", "", None]),
            rng.choice([None, *range(8)]),
            [rng.randrange(9) for _ in range(rng.randrange(4))],
        )
        for index in range(count)
    ]
    return pa.table(list(zip(*rows, strict=True)), schema=SCHEMA.arrow_schema)


@pytest.fixture(scope="module")
def oracle():
    connection = duckdb.connect()
    connection.execute("SET TimeZone = 'UTC'")
    return connection


@pytest.mark.parametrize("seed", range(2 * len(VALUE_EXPRESSIONS)))
def test_results_equal_duckdb_query(seed, oracle):
    table, where = generate_table(seed=seed), CONDITIONS[seed % len(CONDITIONS)]
    first, second = (
        VALUE_EXPRESSIONS[seed % len(VALUE_EXPRESSIONS)],
        random.Random(seed).choice(VALUE_EXPRESSIONS),
    )
    add = (("first", first), ("second", second), ("is_null", "first IS NULL"))
    expected = oracle.from_arrow(table).filter(where)
    for name, sql in add:
        expected = expected.project(f"*, {sql} AS {name}")

    actual, errors = apply_options(SCHEMA, table, where=where, add=add)

    assert (actual.to_pylist(), errors) == (expected.to_arrow_table().to_pylist(), {})


def test_rows_preserve_order_and_origin():
    add = (("file", "_file"), ("record", "_record"))
    actual = apply_options(SCHEMA, generate_table(5000), where="_record % 3 = 1", add=add).table
    assert actual["record"].to_pylist() == actual["id"].to_pylist() == list(range(1, 5000, 3))
    assert set(actual["file"].to_pylist()) == {FILE}


def test_schema_column_shadows_origin_column_and_keyword():
    schema = Schema.parse("features: {_record: string, user: string}")
    table = make_table(schema, _record=["a"], user=["b"])
    assert apply_options(schema, table, add=(("x", "_record || user"),)).table["x"].to_pylist() == [
        "ab"
    ]


def test_names_differing_by_case_resolve_exactly_or_raise():
    schema = Schema.parse("features: {ab: int64, AB: int64}")
    table = make_table(schema, ab=[1], AB=[2])
    actual = apply_options(schema, table, add=(("x", "AB + 0"), ("y", "ab + x * 10"))).table
    assert actual.to_pylist() == [{"ab": 1, "AB": 2, "x": 2, "y": 21}]
    for sql in ("ab < AB", "Ab > 0"):
        with pytest.raises(UsageError, match="ignores case"):
            build_operations(schema, where=sql)


def test_replaced_column_keeps_index_and_key():
    schema = Schema.parse("features: {a: {dtype: int64, key: old/a}, b: int64}")
    (operation,) = build_operations(schema, add=(("a", "a::VARCHAR"),))
    actual = run_operations([operation], schema, make_table(schema, a=[1], b=[2])).table
    assert (actual.column_names, actual.to_pylist()) == (["a", "b"], [{"a": "1", "b": 2}])
    assert (operation.preserved_columns, operation.schema.features[0].key) == ({"b"}, "old/a")


@pytest.mark.parametrize(
    ("declaration", "values"),
    [
        ("uint64", [0, 2**64 - 1, None]),
        ("int8", [-128, 127, None]),
        ("float16", [65504.0, 2.0**-24, -0.0, float("nan")]),
        ("float64, encoding: raw", [0.1, float("-inf"), -0.0, 5e-324]),
        ("bytes", [b"\xff\0", b"", None]),
        ("string", ["a\0b", "\U0001f600", ""]),
        ("timestamp, unit: ns", [1_700_000_000_123_456_789, -1, None]),
        ("timestamp, unit: s", [1_700_000_000, -1]),
        ("date", [-700_000, 0, None]),
        ("bool, shape: [-1]", [[True, False], [], None]),
        ("uint8, shape: [2, -1]", [[[1], [2]], [[], []], None]),
    ],
)
def test_values_round_trip_through_duckdb_and_record(declaration, values):
    schema = Schema.parse(f"features: {{x: {{dtype: {declaration}, nullable: true}}}}")
    table = make_table(schema, x=values)
    operations = build_operations(schema, add=(("y", "CASE WHEN _record >= 0 THEN x END"),))
    actual, output_schema = run_operations(operations, schema, table).table, operations[0].schema
    read_back = decode(encode(actual, output_schema), Schema.parse(output_schema.to_yaml()))
    assert str(read_back["y"].cast(table["x"].type)) == str(table["x"].chunk(0))


def test_copied_column_keeps_declaration():
    schema = Schema.parse("features: {x: {dtype: float16, shape: [2, 2], encoding: raw}}")
    (operation,) = build_operations(schema, add=(("y", "x"),))
    assert operation.schema.features[1].declaration == schema.features[0].declaration


def test_per_step_result_is_feature_list():
    schema = Schema.parse("sequence_features: {s: {dtype: int64, shape: [-1], nullable: true}}")
    table = make_table(schema, s=[[[1], None, [2, 3]], []])
    actual, errors = apply_options(
        schema, table, add=(("s", "if(len(s) > 0, list_reverse(s), NULL)"),)
    )
    assert actual["s"].to_pylist() == [[[2, 3], None, [1]]]
    assert errors[1].message == "a feature list cannot be null"


@pytest.mark.parametrize(
    ("sql", "reason", "expected_message"),
    [
        ("(id * 200)::TINYINT", "expression_failed", "--add x: Conversion Error: Type INT64"),
        ("9223372036854775807 + id", "expression_failed", "Overflow"),
        ("1 // (id - 1)", "expression_failed", "Division by zero"),
        ("if(id = 1, 'infinity', '2020-01-01')::DATE", "expression_failed", "infinite"),
        ("[if(id = 1, '-infinity', '2020-01-01')::TIMESTAMP]", "expression_failed", "infinite"),
        ("[nullif(id, 1)]", "missing", "a list holds a null"),
        ("[[1], range(id + 1)]", "wrong_shape", "differ in length"),
        ("len(repeat('x', id * 10_000_000_000))", "too_large", "1 GiB"),
        ("TRY(range(id * 1_000_000_000))", "too_large", "1 GiB"),
        ("list_resize([1], id * 1_000_000_000, 0)", "too_large", "1 GiB"),
        ("lpad('x', (id * 2_000_000_000)::INT, 'y')", "too_large", "1 GiB"),
    ],
)
def test_failing_row_is_rejected(sql, reason, expected_message):
    actual, errors = apply_options(SCHEMA, generate_table(2), add=(("x", sql),))
    assert (actual["id"].to_pylist(), list(errors), errors[1].reason) == ([0], [1], reason)
    assert expected_message in errors[1].message


def test_timestamp_infinite_in_duckdb_is_rejected():
    schema = Schema.parse("features: {t: {dtype: timestamp, unit: ns}}")
    actual, errors = apply_options(
        schema, make_table(schema, t=[0, 2**63 - 1]), add=(("y", "year(t)"),)
    )
    assert (actual["y"].to_pylist(), list(errors)) == ([1970], [1])


def test_failed_rows_have_separate_messages_and_nulls_pass():
    table = generate_table(200)
    actual, errors = apply_options(SCHEMA, table, where="id > 9", add=(("x", "lang::INT"),))
    langs = dict(enumerate(table["lang"].to_pylist()[10:], 10))
    assert actual["id"].to_pylist() == [n for n, lang in langs.items() if lang in ("12", None)]
    assert len(errors) + len(actual) == len(langs)
    assert all(f"'{langs[index]}'" in error.message for index, error in errors.items())


def decode_and_record_queries(row_count, monkeypatch):
    validation, queries, evaluate = ValidationResult(row_count), [], SqlEngine.evaluate_sql
    records = Records.from_payloads(encode(generate_table(row_count), SCHEMA))
    rows = decode_rows(SCHEMA, records, np.arange(row_count), validation)
    monkeypatch.setattr(
        SqlEngine, "evaluate_sql", lambda *args: queries.append(1) or evaluate(*args)
    )
    return rows, validation, queries


def test_failures_run_one_query_per_distinct_message(monkeypatch):
    (operation,) = build_operations(SCHEMA, where="(coalesce(lang, '') || 'x')::INT > 0")
    rows, validation, queries = decode_and_record_queries(500, monkeypatch)
    assert operation.transform_rows(rows, validation) is None
    (violation,) = validation.violations
    assert (len(violation.rows), len(queries)) == (500, 2)
    assert (len(set(violation.format_messages(np.arange(500)))), len(queries)) == (4, 7)


@pytest.mark.parametrize("sql", ["('x' || id)::INT", "('x' || id || len(tokens))::INT"])
def test_query_count_for_distinct_failures_is_bounded(sql, monkeypatch):
    (operation,) = build_operations(SCHEMA, add=(("x", sql),))
    rows, validation, queries = decode_and_record_queries(5000, monkeypatch)
    assert operation.transform_rows(rows, validation) is None
    messages = validation.violations[0].format_messages(np.arange(5000))
    assert len(queries) == 102
    assert all(f"'x{index}" in message for index, message in enumerate(messages[:100]))
    # A message must not quote the value of another row.
    (summary,) = set(messages[100:])
    assert ("only 100 distinct failures" in summary, "'x" in summary) == (True, False)


@pytest.mark.parametrize("sql", ["repeat('x', 1_000_000)", "repeat('x', 1_000_000 + id)"])
def test_block_with_large_result_is_split(sql):
    actual = apply_options(SCHEMA, generate_table(100), add=(("x", sql),)).table
    assert len(actual) == 100
    assert max(chunk.nbytes for chunk in actual["x"].chunks) < 50 << 20


def test_lambda_capturing_list_is_evaluated_in_small_slices(monkeypatch):
    schema, sizes, evaluate = (
        Schema.parse("features: {x: {dtype: int64, shape: [-1]}}"),
        [],
        SqlEngine.evaluate_sql,
    )
    table = make_table(schema, x=[[index] * 3000 for index in range(20)])
    monkeypatch.setattr(
        SqlEngine, "evaluate_sql", lambda *args: sizes.append(len(args[2])) or evaluate(*args)
    )
    actual = apply_options(schema, table, add=(("y", "[x[i:][1] for i in range(1, 3)]"),)).table
    assert actual["y"].to_pylist() == [[index] * 2 for index in range(20)]
    assert 1 < max(sizes) < 10


def test_always_true_condition_does_not_copy_rows():
    rows = decode_rows(
        SCHEMA,
        Records.from_payloads(encode(generate_table(), SCHEMA)),
        np.arange(30),
        ValidationResult(30),
    )
    assert (
        build_operations(SCHEMA, where="id >= 0")[0].transform_rows(rows, ValidationResult(30))
        is rows
    )


def test_threads_and_forked_processes_return_equal_rows():
    operations = build_operations(SCHEMA, where="id % 2 = 0", add=(("x", "range(id)"),))
    operations, table = pickle.loads(pickle.dumps(operations)), generate_table()
    expected = run_operations(operations, SCHEMA, table)
    with ThreadPoolExecutor(4) as threads:
        assert all(
            threads.map(lambda _: run_operations(operations, SCHEMA, table) == expected, range(16))
        )
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(run_operations, (operations, SCHEMA, table)).get(30) == expected


def test_result_ignores_locale_and_duckdb_import_is_lazy():
    script = """if True:
        import sys
        from support.operations import apply_options, make_table
        from tfrecast import Schema
        schema = Schema.parse("features: {t: {dtype: timestamp, unit: s}}")
        table = make_table(schema, t=[0])
        apply_options(schema, table, columns=("t",), map=lambda batch: batch)
        print("duckdb" in sys.modules)
        result = apply_options(schema, table, add=(("x", "concat(t::DATE, ' ', year(t))"),))
        print(result.table["x"][0])
    """
    environment = {
        "TZ": "America/Los_Angeles",
        "LC_ALL": "th_TH",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    stdout = subprocess.check_output([sys.executable, "-c", script], env=os.environ | environment)
    assert stdout.decode().splitlines() == ["False", "1970-01-01 1970"]
