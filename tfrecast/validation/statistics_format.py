"""Compact, human-readable formatting of statistics."""

from typing import Any

from tfrecast.formatting import format_size, quote_text
from tfrecast.schema.feature import TIME_DTYPES
from tfrecast.validation.statistics_json import Json

_MAX_TEXT_LENGTH = 20


def format_percent(count: int, total: int) -> str:
    """Returns 0% and 100% only for exact values."""
    percent = 100 * count / max(total, 1)
    if count in (0, total) or 1 <= percent <= 99:
        return f"{percent:.0f}%"
    return "<1%" if percent < 1 else ">99%"


def format_value(value: Any, dtype: str) -> str:
    if dtype == "string":
        return quote_text(value, _MAX_TEXT_LENGTH)
    if dtype == "bytes":
        return "one value"
    if isinstance(value, float):
        return f"{value:.4g}" if not 1e4 <= abs(value) < 1e15 else f"{value:.0f}"
    return str(value).lower() if isinstance(value, bool) else str(value)


def format_range(column: Json) -> str:
    if column["min"] is None:
        return ""
    if column["dtype"] == "bytes":
        bounds = [format_size(column["sizes"][key]) for key in ("min", "max")]
    else:
        bounds = [format_value(column[key], column["dtype"]) for key in ("min", "max")]
    return " to ".join(dict.fromkeys(bounds))


def format_top_value(column: Json) -> str:
    top = column["top"][0]
    value = format_value(top["value"], column["dtype"])
    return f"{value} ({format_percent(top['count'], column['values'])})"


def summarize_column(column: Json) -> str:
    """Returns one line with each drift metric of `column`."""
    parts = [f"{format_percent(column['nulls'], column['count'] + column['nulls'])} null"]
    if lengths := column.get("lengths"):
        parts.append(f"mean length {lengths['mean']:.4g}")
    if column.get("null_steps"):
        parts.append(f"{column['null_steps']:,} null steps")
    if non_finite_count := column["nans"] + column["infinities"]:
        parts.append(f"{format_percent(non_finite_count, column['values'])} NaN or infinite")
    if column["min"] is not None:
        parts += [format_range(column), f"{column['distinct']:,} distinct"]
    if column["mean"] is not None and column["dtype"] not in TIME_DTYPES:
        parts.append(f"mean {format_value(column['mean'], 'float64')}")
    if sizes := column.get("sizes"):
        parts.append(f"mean size {format_size(sizes['mean'])}")
    if column["top"] and column["top"][0]["count"] > 1:
        parts.append(f"most often {format_top_value(column)}")
    return ", ".join(parts)
