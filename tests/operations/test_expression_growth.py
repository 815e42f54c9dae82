"""Size guards reject a row whose values exceed the size limit, and change no other result."""

import duckdb
import pyarrow as pa
import pytest

from support.growing_expressions import GROWING, LARGE, SCHEMA_TEXT, build_row, nest_expression
from support.operations import apply_options
from tfrecast import Schema
from tfrecast.errors import UsageError
from tfrecast.operations.builder import build_operations
from tfrecast.operations.sql import growth
from tfrecast.operations.sql.guards import add_size_guards

SCHEMA = Schema.parse(SCHEMA_TEXT)


def build_table(*sizes):
    return pa.Table.from_pylist([build_row(size) for size in sizes], SCHEMA.arrow_schema)


def assert_equal_to_duckdb(sql, table):
    expected = duckdb.connect().from_arrow(table).project(sql).to_arrow_table().column(0)
    actual, errors = apply_options(SCHEMA, table, add=(("x", sql),))
    assert (actual["x"].to_pylist(), errors) == (expected.to_pylist(), {})


@pytest.mark.parametrize("name", GROWING)
def test_guarded_result_equals_unguarded_result(name):
    assert add_size_guards(GROWING[name], ["s", "tokens"]) is not None
    assert_equal_to_duckdb(GROWING[name], build_table(1, 1))


@pytest.mark.parametrize(
    "sql",
    [
        "replace(s, 'b', s)",
        "regexp_replace(s, 'a', s)",
        "printf('order 99999999999: %*d and a long suffix', 3, n * n)",
        "format('order 99999999999: {:{}}', n * n, 3)",
        "len([tokens[i] + n for i in range(1, n)])",
        "len([s[i : i + 2] for i in range(100)])",
        "len([tokens[i : i + 2] for i in range(20)])",
        "[left(s, t) || right(s, t) || substr(s, -t) || s[-t:] for t in tokens[2:4]]",
        "[tokens[t:1:-1][1] for t in tokens[2:4]]",
        "len(repeat([s::VARIANT], 2))",
        "len(list_resize([DATE '2020-01-01'], 2, DATE '2021-01-01'))",
        "[t / list_sum(tokens) for t in tokens[:9]]",
        "[t for t in tokens[:9] if t IN tokens]",
        "list_reduce(tokens[:9000], lambda total, t: total + t)",
        "len(list_reduce(tokens[:3000]::VARCHAR[], lambda total, t: total || ' ' || t))",
        "len(json_pretty(to_json([{a: [t]} for t in tokens[:30000]])))",
        "array_to_string(tokens[:3], sep := repeat('-', 2))",
        "strftime(DATE '2020-01-01', repeat('%Y', 2))",
        "list_reverse(range(3))[:-:-1] || [1e3::BIGINT, -2]",
        "repeat('''\\', 2) || E'\\n' || (DATE '2020-01-01' + INTERVAL 1 DAY) || 1.50",
        "list_resize([n], 2, NULL)::VARCHAR",
    ],
)
def test_large_row_with_small_result_is_accepted(sql):
    assert_equal_to_duckdb(sql, build_table(LARGE, 3))


@pytest.mark.parametrize(
    "sql",
    [
        *("n + 1", "s || '-' || n::VARCHAR", "replace(s, 'a', 'bc')", "string_split(s, ' ')"),
        *("[t + n for t in tokens if t > 0]", "printf('%05d', n)", "array_to_string(tokens, ',')"),
    ],
)
def test_bounded_growth_needs_no_guard(sql):
    assert add_size_guards(sql, ["s", "tokens"]) is None


@pytest.mark.parametrize("innermost", ["s", "'a'"])
def test_guards_grow_linearly_with_nesting(innermost):
    shallow, deep = (
        add_size_guards(nest_expression("repeat(@, 1)", d, innermost), ["s"]) for d in (6, 12)
    )
    assert len(deep) < 3 * len(shallow)


def test_growth_tables_name_existing_functions():
    rows = duckdb.connect().sql("SELECT function_name FROM duckdb_functions()").fetchall()
    names = {*growth.SIZE_FORMULAS, *growth.GROWTH_FACTORS, *growth.NON_COPYING_FUNCTIONS}
    names |= {*growth.SLICE_FORMULAS, *growth.REDUCE_FUNCTIONS}
    assert names - {name for (name,) in rows} == {"ARRAY_SLICE"}


@pytest.mark.parametrize(
    ("template", "innermost", "max_depth"),
    [("@ + 1", "n", 255), ("upper(@)", "s", 255), ("abs(@)", "len(repeat(s, n))", 253)],
)
def test_depth_limit_is_256_levels(template, innermost, max_depth):
    assert_equal_to_duckdb(nest_expression(template, max_depth, innermost), build_table(2))
    for depth in (max_depth + 1, 900, 5000):
        with pytest.raises(UsageError, match="limit of 256 levels"):
            build_operations(SCHEMA, add=(("x", nest_expression(template, depth, innermost)),))


def test_nested_macros_are_rejected_before_expansion():
    assert_equal_to_duckdb(nest_expression("nullif(@, 'b')", 6), build_table(2))
    with pytest.raises(UsageError, match="limit of 1,024 times"):
        build_operations(SCHEMA, add=(("x", nest_expression("nullif(@, 'b')", 11)),))
