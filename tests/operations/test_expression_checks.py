"""Invalid expressions are rejected before any data is read."""

import duckdb
import pytest

from tfrecast import Schema
from tfrecast.errors import UsageError
from tfrecast.operations.builder import build_operations
from tfrecast.operations.sql.syntax import parse_syntax

SCHEMA = Schema.parse("""
features:
  stars: int64
  lang: string
  tokens: {dtype: int64, shape: [-1]}
  image/width: int64
  image/class/label: int64
  a.b: int64
  day: date
  order: int64
""")


def get_usage_error(**options):
    with pytest.raises(UsageError) as caught:
        build_operations(SCHEMA, **options)
    return str(caught.value)


@pytest.mark.parametrize(
    ("sql", "expected_message"),
    [
        ("sum(stars)", "`sum` is an aggregate"),
        ("count(*)", "is an aggregate"),
        ("stars.SUM()", "`sum` is an aggregate"),
        ("geomean(stars)", "`geomean` is a macro in which `avg` is an aggregate"),
        ("row_number() OVER ()", "a window function"),
        ("(SELECT 1)", "a subquery"),
        ("stars IN (FROM 'other.csv')", "a subquery"),
        ("unnest(tokens)", "several rows"),
        ("unlist(tokens)", "several rows"),
        ("generate_subscripts(tokens, 1)", "several rows"),
        ("*", "COLUMNS"),
        ("COLUMNS('s.*') + 1", "COLUMNS"),
        ("#1", "position"),
        ("stars + $1", "a parameter"),
        ("stars + ?", "a parameter"),
        ("1; SELECT 2", "one expression"),
        ("1; SET threads = 4", "one expression"),
        ("1, 2", "one expression"),
        ("1 FROM range(3)", "one expression"),
        ("1 WHERE false", "one expression"),
        ("1 LIMIT 1", "one expression"),
        ("1 UNION SELECT 2", "one expression"),
        ("DISTINCT stars", "one expression"),
        ("stars AS s", "one expression"),
        ("1) + (2", "syntax error"),
        ("stars +", "syntax error"),
        ("", "--add x ``"),
        ("1\0 + 2", "NUL"),
        ("'\udcff'", "not UTF-8"),
        ("+".join(["stars"] * 900), "nested too deeply"),
        *(
            (sql, "depends on more than the row")
            for sql in (
                *("random()", "[t + random() for t in tokens]", "uuid()", "system.main.random()"),
                *("now()", "today()", "current_date", "CURRENT_TIMESTAMP", "localtime"),
                *("ago(INTERVAL 1 DAY)", "age(day)", "day.age()", "pg_postmaster_start_time()"),
                *("current_setting('threads')", "getvariable('a')", "version()", "current_schema"),
            )
        ),
        ("lenn(tokens)", 'Did you mean "len"?'),
        ("len(stars)", "len(BIGINT)"),
        ("list_transform(tokens, t -> t + 1)", "lambda x"),
        ("stars > 'many'", "Could not convert string 'many'"),
        ("day > '2024-13-01'", "2024-13-01"),
        ("regexp_matches(lang, '(')", "missing )"),
        ("repeat('x', 10_000_000_000)", "1 GiB"),
        ("strs + 1", "did you mean `stars`?"),
        ("[t for t in tokens] || [t]", 'no column "t"'),
        ('"image/widht"', 'did you mean `"image/width"`?'),
        ("image/width > 3", 'double quotes, "image/width"'),
        ("image/class/label", 'double quotes, "image/class/label"'),
        ("order > 1", 'double quotes, "order"'),
        ("stars = ANY(tokens)", "x IN list"),
        ("a.b", 'double quotes, "a.b"'),
        ('lang = "en"', "for text, write 'en'"),
        ("stars * 1.5", "DECIMAL(21,1), which has no matching dtype"),
    ],
    ids=lambda text: ascii(text[:30]),
)
def test_invalid_expression_raises_specific_error(sql, expected_message):
    assert expected_message in get_usage_error(add=(("x", sql),))


@pytest.mark.parametrize(
    "sql",
    [
        *("stars * 1.5", "[t * 1.5 for t in tokens]", "list_sum(tokens)", "NULL", "[]"),
        *(
            "INTERVAL 1 DAY",
            "{a: stars}",
            "MAP {1: 2}",
            "TIME '10:00'",
            "stars::BIT",
            "md5(lang)::UUID",
        ),
    ],
)
def test_suggested_cast_is_accepted(sql):
    cast = get_usage_error(add=(("x", sql),)).split("cast it: `")[1].split("`")[0]
    assert build_operations(SCHEMA, add=(("x", cast),))[0].schema.features[-1].name == "x"


@pytest.mark.parametrize("sql", ["stars", "lang", "[true]", "NULL"])
def test_condition_must_be_boolean(sql):
    assert "not true or false" in get_usage_error(where=sql)


@pytest.mark.parametrize(
    ("name", "expected_message"),
    [("", "cannot name"), ("a\n", "cannot name"), ("Stars", "ignore case")],
)
def test_invalid_column_name_is_rejected(name, expected_message):
    assert expected_message in get_usage_error(add=((name, "1"),))


def test_condition_cannot_reference_added_columns():
    assert 'no column "x"' in get_usage_error(where="x > 0", add=(("x", "1"),))


def test_no_macro_is_rejected_for_unparsable_definition():
    macros = "SELECT DISTINCT function_name FROM duckdb_functions() WHERE function_type = 'macro'"
    errors = {}
    for (name,) in duckdb.connect().sql(macros).fetchall():
        try:
            parse_syntax(f'"{name}"(a, b)')
        except UsageError as error:
            errors[name] = error.message
    assert {"ago", "pg_sleep", "wavg"} <= errors.keys()
    assert not {"list_reverse", "split_part", "nullif", "array_to_string"} & errors.keys()
    causes = ("more than the row", "many rows", "several rows", "subquery", "volatile")
    assert [text for text in errors.values() if not any(c in text for c in causes)] == []
