"""Parses an expression, collects its references, and checks that it depends on one row only."""

import functools
import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import duckdb

from tfrecast.errors import UsageError
from tfrecast.limits import MAX_EXPRESSION_DEPTH, MAX_MACRO_COPIES
from tfrecast.operations.sql.engine import SqlEngine

Node = dict[str, Any]

_FORBIDDEN_CLASSES = {
    "WINDOW": "a window function",
    "SUBQUERY": "a subquery (for `x = ANY(list)`, write `x IN list`)",
    "STAR": "`*` or COLUMNS",
    "POSITIONAL_REFERENCE": "a column's position",
    "PARAMETER": "a parameter",
    "DEFAULT": "DEFAULT",
}
_MULTIROW_REASON = "returns several rows for one"
_VOLATILE_REASON = "depends on more than the row"
# The catalog does not identify these as unsafe.
_FORBIDDEN_FUNCTIONS = {
    "unnest": _MULTIROW_REASON,
    "unlist": _MULTIROW_REASON,
    "error": "is volatile; filter such rows out, or bound the column in the schema",
    "version": _VOLATILE_REASON,
    "json_serialize_plan": _VOLATILE_REASON,
}
_ONE_ROW_HINT = (
    "an expression must always return the same value for the same row; write a date as a"
    " constant, sample with `hash(id) % 100 < 5`, and sum a list with `list_sum`"
)
_TOO_DEEP = f"it is nested too deeply: it exceeds the limit of {MAX_EXPRESSION_DEPTH} levels"
_NESTING_HINT = "split it into several --add options, or flatten it: `concat(a, b, c)`"
_MAX_FORMATTED_HEIGHT = 32
SCHEMAS = ("system", "main", "pg_catalog")
# A function that is per-query only for time zones, which are fixed, has a consistent overload too.
_CATALOG_QUERY = """
SELECT lower(function_name), bool_or(function_type IN ('aggregate', 'window')),
    bool_or(stability = 'VOLATILE') OR NOT bool_or(stability = 'CONSISTENT'),
    list(macro_definition) FILTER (function_type = 'macro'),
    bool_and(coalesce(regexp_full_match(return_type,
        'BOOLEAN|U?(TINY|SMALL|BIG|HUGE)?INT(EGER)?|FLOAT|DOUBLE|DECIMAL|DATE|TIME[A-Z_ ]*|INTERVAL'
    ), false))
FROM duckdb_functions()
WHERE internal AND function_type IN ('scalar', 'aggregate', 'window', 'macro')
GROUP BY ALL
"""


class Reference(NamedTuple):
    """A name that no lambda declares: `a`, or `a.b` in two parts."""

    parts: tuple[str, ...]
    # Before `->` a name is a column of JSON, or else the variable of an old-style lambda.
    is_optional: bool
    is_in_lambda: bool


@dataclass
class Syntax:
    references: list[Reference] = field(default_factory=list)
    is_bare_name: bool = False


class _Function(NamedTuple):
    is_aggregate: bool
    is_unstable: bool | None
    macros: list[str] | None
    has_fixed_size_result: bool


def parse_syntax(sql: str) -> Syntax:
    """Raises `UsageError` unless `sql` is one expression, and a function of one row."""
    root = parse_expression(sql)
    _check_nesting(root)
    syntax = Syntax(is_bare_name=root["class"] == "COLUMN_REF")
    _visit_node(root, {}, syntax)
    syntax.is_bare_name = syntax.is_bare_name and len(syntax.references[0].parts) == 1
    return syntax


def _check_nesting(root: Node) -> None:
    pending = [(root, 1, 1)]
    while pending:
        node, depth, copy_count = pending.pop()
        if depth > MAX_EXPRESSION_DEPTH:
            raise UsageError(_TOO_DEEP, _NESTING_HINT)
        if copy_count > MAX_MACRO_COPIES:
            message = (
                "it nests macros such as `nullif` and `split_part` so deeply that DuckDB would copy"
                f" an argument more than the limit of {MAX_MACRO_COPIES:,} times"
            )
            raise UsageError(message, _NESTING_HINT)
        copy_count *= _count_argument_copies(node.get("function_name", "").lower())
        pending += [(child, depth + 1, copy_count) for child in iter_children(node)]


@functools.cache
def _count_argument_copies(name: str) -> int:
    """Returns how often the macro `name` repeats its most used parameter; 1 for other functions."""
    function = _load_catalog().get(name) if name else None
    counts = Counter[str]()
    pending = [parse_expression(sql) for sql in ((function and function.macros) or [])[:1]]
    while pending:
        node = pending.pop()
        counts.update(node.get("column_names", []))
        pending += iter_children(node)
    return max(counts.values(), default=1)


def has_fixed_size_result(name: str) -> bool:
    return bool(name) and name in _load_catalog() and _load_catalog()[name].has_fixed_size_result


def allocates_result(name: str) -> bool:
    """Returns False for unknown functions and list-aggregating macros such as `list_sum`."""
    function = _load_catalog().get(name) if name else None
    return function is not None and not (function.macros or [""])[0].startswith("list_aggr(")


def format_expression(root: Node) -> str:
    """The inverse of `parse_expression`. It modifies `root`."""
    # DuckDB reads JSON only 256 levels deep, so tall subtrees are formatted separately.
    parts: dict[str, str] = {}

    def extract_subtrees(node: Node) -> int:
        height = 1
        for child in iter_children(node):
            height = max(height, 1 + extract_subtrees(child))
        if height < _MAX_FORMATTED_HEIGHT or node["class"] in ("LAMBDA", "TYPE"):
            return height
        sql = _deserialize_expression(node)
        placeholder = f"part_{hashlib.sha256(sql.encode()).hexdigest()}"
        parts[placeholder] = f"({sql})"
        node.clear()
        node.update(parse_expression(placeholder))
        return 1

    extract_subtrees(root)
    sql = _deserialize_expression(root)
    for placeholder, part in reversed(parts.items()):
        sql = sql.replace(placeholder, part)
    return sql


def _deserialize_expression(root: Node) -> str:
    statement = {"node": _get_empty_clauses() | {"select_list": [root]}}
    tree = json.dumps({"error": False, "statements": [statement]})
    return str(_fetch_rows("SELECT json_deserialize_sql(?)", tree)[0][0].removeprefix("SELECT "))


def _fetch_rows(query: str, *parameters: str) -> list[Any]:
    return SqlEngine.get_instance().connection.execute(query, parameters).fetchall()


def reject_keyword(name: str) -> None:
    """Raises `UsageError` if `name` has a value without a row, as `current_date` has."""
    if name.isidentifier():
        try:
            SqlEngine.get_instance().connection.sql(f'SELECT "{name}"')
        except duckdb.Error:
            return
        raise UsageError(f"`{name}` {_VOLATILE_REASON}", _ONE_ROW_HINT)


@functools.cache
def get_reserved_words() -> frozenset[str]:
    """Returns the keywords that must be quoted as column names."""
    query = "SELECT keyword_name FROM duckdb_keywords() WHERE keyword_category = 'reserved'"
    return frozenset(word for (word,) in _fetch_rows(query))


def _parse_statements(sql: str) -> list[Node]:
    if "\0" in sql or sql.encode(errors="replace").decode() != sql:
        raise UsageError("it contains a NUL or bytes that are not UTF-8", "use `chr(...)` instead")
    try:
        tree = json.loads(_fetch_rows("SELECT json_serialize_sql(?)", f"SELECT {sql}")[0][0])
    except RecursionError:
        raise UsageError(_TOO_DEEP, _NESTING_HINT) from None
    if tree["error"] and "max_expression_depth" in tree["error_message"]:
        raise UsageError(_TOO_DEEP, _NESTING_HINT)
    if tree["error"] and tree["error_type"] == "parser":
        hint = "write a DuckDB expression, with 'text' in single quotes and \"names\" in double"
        raise UsageError(tree["error_message"], hint)
    return [statement["node"] for statement in tree.get("statements", [])]


def parse_expression(sql: str) -> Node:
    match _parse_statements(sql):
        case [{"select_list": [{"alias": ""} as root]} as query] if (
            _get_clauses(query) == _get_empty_clauses()
        ):
            return root
    hint = "omit `;`, AS, FROM and other clauses, and join conditions with AND"
    raise UsageError("it must be one expression", hint)


def _get_clauses(query: Node) -> Node:
    return query | {"select_list": None}


@functools.cache
def _get_empty_clauses() -> Node:
    return _get_clauses(_parse_statements("1")[0])


def iter_children(tree: Any) -> Iterator[Node]:
    """Yields the direct subexpressions of `tree`."""
    for child in tree.values() if isinstance(tree, dict) else tree:
        if isinstance(child, dict) and "class" in child:
            yield child
        elif isinstance(child, dict | list):
            yield from iter_children(child)


def _visit_node(node: Node, variables: dict[str, bool], syntax: Syntax) -> None:
    """`variables` maps each lambda variable in scope to whether it may be a column instead."""
    node_class, parts = node["class"], []
    if node_class in _FORBIDDEN_CLASSES:
        raise UsageError(f"{_FORBIDDEN_CLASSES[node_class]} is not allowed", _ONE_ROW_HINT)
    if node_class == "LAMBDA":
        names = get_variable_names(node["lhs"])
        if node["syntax_type"] == "SINGLE_ARROW":
            variables = dict.fromkeys(names, True) | variables
        else:
            variables = variables | dict.fromkeys(names, False)
    elif node_class == "COLUMN_REF":
        parts = node["column_names"]
    elif node_class == "FUNCTION":
        # `name.upper()` calls a function on a column.
        *parts, name = node["qualified_name"]["path"]
        _check_function(name.lower(), len(node["arguments"]) + bool(parts))
    if parts and variables.get(parts[0].lower(), True):
        is_schema = node_class == "FUNCTION" and parts[0].lower() in SCHEMAS
        is_optional = is_schema or parts[0].lower() in variables
        syntax.references.append(Reference(tuple(parts), is_optional, bool(variables)))
    for child in iter_children(node):
        _visit_node(child, variables, syntax)


def get_variable_names(left: Node) -> list[str]:
    nodes = iter_children(left) if left.get("function_name") == "row" else [left]
    return [node["column_names"][0].lower() for node in nodes if "column_names" in node]


def _check_function(name: str, argument_count: int) -> None:
    # With one argument, `age` is relative to the current date.
    is_volatile = (name, argument_count) == ("age", 1)
    if reason := _VOLATILE_REASON if is_volatile else _get_rejection_reason(name):
        raise UsageError(f"`{name}` {reason}", _ONE_ROW_HINT)


@functools.cache
def _load_catalog() -> dict[str, _Function]:
    return {name: _Function(*fields) for name, *fields in _fetch_rows(_CATALOG_QUERY)}


@functools.cache
def _get_rejection_reason(name: str) -> str | None:
    """Returns why the function `name` is forbidden. DuckDB reports unknown functions itself."""
    if name in _FORBIDDEN_FUNCTIONS:
        return _FORBIDDEN_FUNCTIONS[name]
    if name.startswith("__"):
        return "is internal to DuckDB"
    function = _load_catalog().get(name)
    if function is None:
        return None
    if function.is_aggregate:
        return "is an aggregate of many rows"
    if function.is_unstable:
        return _VOLATILE_REASON
    try:
        for definition in function.macros or []:
            for reference in parse_syntax(definition).references:
                reject_keyword(reference.parts[0])
    except UsageError as error:
        return f"is a macro in which {error.message}"
    return None
