"""Formats statistics as a table, with one line for each column and notes on its anomalies."""

import shutil
import sys

import numpy as np
from rich.cells import cell_len

from tfrecast.formatting import escape_text, format_count
from tfrecast.schema.feature import TIME_DTYPES
from tfrecast.validation.statistics_format import (
    format_percent,
    format_range,
    format_top_value,
    format_value,
)
from tfrecast.validation.statistics_json import Json

_BARS = " ▁▂▃▄▅▆▇█"
_HISTOGRAM_WIDTH = 10
_HEADER = ("column", "type", "null", "distinct", "histogram", "notes", "values")
_RIGHT_ALIGNED = ("null", "distinct")
_GAP = "  "
_DOMINANT_RATIO = 0.9
# In standard deviations between mean and median. An exponential distribution has 0.31.
_SKEW_THRESHOLD = 0.25
# Minimum ratio of a column's range to its 5%-95% quantile range that indicates outliers.
_OUTLIER_RANGE_RATIO = 20
_MIN_SKEW_CARDINALITY = 10


def format_statistics(statistics: Json) -> str:
    tables = {f"{escape_text(name)}: ": table for name, table in statistics["splits"].items()}
    return "\n".join(_format_table(*item) for item in (tables or {"": statistics}).items())


def _format_table(title: str, table: Json) -> str:
    grid = [_HEADER, *(_format_row(name, column) for name, column in table["columns"].items())]
    widths = [max(map(cell_len, cells)) for cells in zip(*grid, strict=True)]
    max_width = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    column_count = format_count(len(grid) - 1, "column")
    lines = [f"{title}{format_count(table['rows'], 'row')}, {column_count}"]
    for *cells, values in grid:
        prefix = _GAP.join(map(_pad_cell, cells, widths[:-1], _HEADER[:-1], strict=True)) + _GAP
        # Values that would wrap get a separate line, so the other cells stay aligned.
        fits = cell_len(prefix + values) <= max_width
        lines += [(prefix + values).rstrip()] if fits else [prefix.rstrip(), f"    {values}"]
    return "\n".join(lines) + "\n"


def _pad_cell(cell: str, width: int, heading: str) -> str:
    padding = " " * (width - cell_len(cell))
    return padding + cell if heading in _RIGHT_ALIGNED else cell + padding


def _format_row(name: str, column: Json) -> tuple[str, ...]:
    is_list = "lengths" in column
    return (
        escape_text(name),
        column["dtype"] + ("[]" if is_list else ""),
        format_percent(column["nulls"], column["count"] + column["nulls"]),
        f"{'~' if column['top_error'] else ''}{column['distinct']:,}",
        _format_bars(_get_bar_heights(column)),
        ", ".join(_list_notes(column)),
        "; ".join(filter(None, [_format_values(column), _format_lengths(column)])),
    )


def _format_values(column: Json) -> str:
    if column["dtype"] == "string" and column["top"] and column["top"][0]["count"] > 1:
        return f"most often {format_top_value(column)}"
    if column["mean"] is None or column["distinct"] == 1 or column["dtype"] in TIME_DTYPES:
        return format_range(column)
    mean, deviation = (format_value(column[name], "float64") for name in ("mean", "std"))
    return f"{format_range(column)}, mean {mean} ± {deviation}"


def _format_lengths(column: Json) -> str:
    lengths = column.get("lengths")
    return f"length {format_range(lengths | {'dtype': 'int64'})}" if lengths else ""


def _list_notes(column: Json) -> list[str]:
    notes, values, top = [], column["values"], column["top"]
    if column["nulls"] > column["count"]:
        notes.append("mostly null" if column["count"] else "all null")
    if column["count"] and not values:
        notes.append("all empty")
    if column["distinct"] == 1 and values > 1:
        notes.append("constant")
    elif top and top[0]["count"] > max(_DOMINANT_RATIO * values, 1):
        notes.append(f"{format_percent(top[0]['count'], values)} one value")
    elif _is_skewed(column):
        notes.append("skewed")
    for label, count in (("NaN", column["nans"]), ("infinite", column["infinities"])):
        if count:
            notes.append(f"{format_percent(count, values)} {label}")
    return notes


def _is_skewed(column: Json) -> bool:
    if column["mean"] is None or column["dtype"] in TIME_DTYPES:
        return False
    quantiles, histogram = column["quantiles"], column["histogram"]
    spread = histogram["highs"][-1] - histogram["lows"][0]
    return column["distinct"] >= _MIN_SKEW_CARDINALITY and (
        abs(column["mean"] - quantiles["0.5"]) > _SKEW_THRESHOLD * column["std"]
        or spread > _OUTLIER_RANGE_RATIO * (quantiles["0.95"] - quantiles["0.05"])
    )


def _get_bar_heights(column: Json) -> list[float]:
    """Returns the counts of equal-width bins; for strings, of the most frequent values."""
    if column["dtype"] == "string":
        return [entry["count"] for entry in column["top"]]
    if not (histogram := (column.get("sizes") or column)["histogram"]):
        return []
    lows, highs, counts = histogram["lows"], histogram["highs"], histogram["counts"]
    minimum, value_range = lows[0], highs[-1] - lows[0]
    if isinstance(minimum, int):
        # An integer has width 1, so in a small range each value gets its own bin.
        highs, value_range = [high + 1 for high in highs], value_range + 1
    if not 0 < value_range < np.inf:
        return [] if value_range else counts
    is_integer = isinstance(value_range, int)
    bin_count = min(value_range, _HISTOGRAM_WIDTH) if is_integer else _HISTOGRAM_WIDTH
    bounds = zip(lows, highs, strict=True)
    edges = [(edge - minimum) / value_range for pair in bounds for edge in pair]
    cumulative = np.repeat(np.cumsum([0, *counts]), 2)[1:-1]
    inner = np.interp(np.arange(1, bin_count) / bin_count, edges, cumulative)
    return np.diff([0, *inner, cumulative[-1]]).tolist()


def _format_bars(heights: list[float]) -> str:
    return "".join(_BARS[int(np.ceil(8 * (height / max(heights))))] for height in heights)
