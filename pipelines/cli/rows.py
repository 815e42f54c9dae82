"""Prints records: complete as JSON lines, or summarized in a table."""

import base64
import json
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from datetime import date
from typing import Any

import numpy as np

from tfrecast.codec.payloads import identify_payload
from tfrecast.formatting import escape_text, format_size, quote_text
from tfrecast.pipelines.cli.output import write_stdout
from tfrecast.schema.schema import Schema

_MAX_TEXT_LENGTH = 40
_MAX_LIST_LENGTH = 4
_COLUMN_GAP = 3
_DTYPE_BY_TYPE = {bool: "bool", int: "int64", float: "float32", str: "string", bytes: "bytes"}


def _has_bytes(value: Any) -> bool:
    return any(map(_has_bytes, value)) if isinstance(value, list) else isinstance(value, bytes)


def _encode_strings(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_encode_strings, value))
    return value.encode() if isinstance(value, str) else value


def unify_value_types(rows: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Coerces each key of `to_dict` rows to a list, or to bytes, if any row has that type."""
    buffer = []
    try:
        for row in rows:
            buffer.append(row)
    finally:
        # The rows before a bad record are still shown, and its error follows them.
        list_keys = {key for row in buffer for key, value in row.items() if isinstance(value, list)}
        binary_keys = {key for row in buffer for key, value in row.items() if _has_bytes(value)}

        def coerce_value(key: str, value: Any) -> Any:
            if key in list_keys and not isinstance(value, list | None):
                value = [value]
            return _encode_strings(value) if key in binary_keys else value

        yield from ({key: coerce_value(key, value) for key, value in row.items()} for row in buffer)


def _format_time(value: date | np.datetime64) -> str:
    if isinstance(value, np.datetime64):
        return str(np.datetime_as_string(value, timezone="UTC"))
    return value.isoformat().replace("+00:00", "Z")


def to_json_value(value: Any) -> Any:
    """Converts bytes, times and non-finite floats, which JSON cannot represent."""
    if isinstance(value, date | np.datetime64):
        return _format_time(value)
    if isinstance(value, list):
        return list(map(to_json_value, value))
    if isinstance(value, dict):
        return {name: to_json_value(item) for name, item in value.items()}
    if isinstance(value, bytes):
        return {"base64": base64.b64encode(value).decode()}
    is_non_finite = isinstance(value, float) and not math.isfinite(value)
    return json.dumps(value) if is_non_finite else value


def print_json_lines(rows: Iterable[dict[str, Any]], schema: Schema | None) -> None:
    for row in rows if schema else unify_value_types(rows):
        # A terminal would interpret the control characters that JSON leaves unescaped.
        line = json.dumps(to_json_value(row), ensure_ascii=sys.stdout.isatty(), allow_nan=False)
        if not write_stdout(line.encode() + b"\n"):
            return


def summarize_value(value: Any, dtype: str | None = None) -> str:
    if value is None:
        return "null"
    if isinstance(value, list):
        is_flat = not any(isinstance(item, list) for item in value[:_MAX_LIST_LENGTH])
        if len(value) <= _MAX_LIST_LENGTH and is_flat:
            text = f"[{', '.join(summarize_value(item, dtype) for item in value)}]"
            if len(text) <= _MAX_TEXT_LENGTH:
                return text
        sizes, level = [], [value]
        while level and all(isinstance(item, list) for item in level):
            lengths = set(map(len, level))
            sizes.append(str(lengths.pop()) if len(lengths) == 1 else "*")
            level = [inner for item in level for inner in item if inner is not None]
        element = dtype or (_DTYPE_BY_TYPE.get(type(level[0]), "") if level else "")
        return f"{element}[{', '.join(sizes)}]"
    if isinstance(value, bytes):
        payload = identify_payload(value)
        return f"{payload.name if payload else 'bytes'}, {format_size(len(value))}"
    if isinstance(value, str):
        return quote_text(value, _MAX_TEXT_LENGTH)
    if isinstance(value, date | np.datetime64):
        return _format_time(value)
    is_narrow_float = isinstance(value, float) and dtype != "float64"
    return str(np.float32(value) if is_narrow_float else value)


def _measure_width(columns: Iterable[Sequence[str]]) -> int:
    from rich.cells import cell_len

    return sum(max(map(cell_len, column)) + _COLUMN_GAP for column in columns)


def _fit_grid(grid: list[Sequence[str]], width: int) -> list[list[Sequence[str]]]:
    """Returns `grid` if it fits `width`; otherwise transposes it and splits it into tables."""
    if _measure_width(zip(*grid, strict=True)) <= width:
        return [grid]
    names, *records = grid
    tables = [[names]]
    for record in records:
        if len(tables[-1]) > 1 and _measure_width([*tables[-1], record]) > width:
            tables.append([names])
        tables[-1].append(record)
    return [list(zip(*columns, strict=True)) for columns in tables]


def print_table(rows: Iterable[dict[str, Any]], schema: Schema | None) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    dtypes = {feature.name: feature.dtype for feature in schema.features} if schema else {}
    rows = rows if schema else unify_value_types(rows)
    records = [
        {escape_text(k): summarize_value(v, dtypes.get(k)) for k, v in row.items()} for row in rows
    ]
    names = list(dict.fromkeys(name for record in records for name in record))
    grid: list[Sequence[str]] = [["record", *names]]
    for index, record in enumerate(records):
        grid.append([str(index), *(record.get(name, "") for name in names)])
    console = Console(markup=False, emoji=False, highlight=False)
    for index, (header, *body) in enumerate(_fit_grid(grid, console.width)):
        columns = (Column(title, overflow="fold") for title in header)
        table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for line in body:
            table.add_row(*line)
        if index:
            console.print()
        console.print(table)
