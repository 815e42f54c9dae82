"""Checks that a DuckDB result type has a dtype, and suggests a cast otherwise."""

from typing import Any

from tfrecast.errors import UsageError

_SUPPORTED_TYPES = {
    *("boolean", "float", "double", "varchar", "blob", "date"),
    *("tinyint", "smallint", "integer", "bigint", "utinyint", "usmallint", "uinteger", "ubigint"),
    *("timestamp", "timestamp_s", "timestamp_ms", "timestamp_ns"),
    *("timestamp with time zone", "timestamptz_ns"),
}
_CASTS = {"decimal": "DOUBLE", "hugeint": "BIGINT", "uhugeint": "UBIGINT", "null": "BIGINT"}
_ALTERNATIVES = {
    "interval": "for a number of seconds use `epoch(...)`",
    "struct": "or add each field as a separate column",
    "null": "or cast it to another type",
}


def check_result_type(sql: str, result_type: Any) -> None:
    element, brackets = result_type, ""
    while element.id in ("list", "array"):
        element, brackets = element.children[0][1], brackets + "[]"
    type_name = element.id.strip('"')
    if type_name not in _SUPPORTED_TYPES:
        cast = f"cast it: `({sql})::{_CASTS.get(type_name, 'VARCHAR')}{brackets}`"
        hint = f"{cast}; {_ALTERNATIVES[type_name]}" if type_name in _ALTERNATIVES else cast
        raise UsageError(f"its result is {result_type}, which has no matching dtype", hint)
