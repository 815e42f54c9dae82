"""Serializes and parses stats.json. docs/statistics.md describes each field."""

import base64
import json
import math
from bisect import bisect_left
from collections.abc import Callable, Iterable
from fractions import Fraction
from functools import partial, reduce
from itertools import accumulate
from typing import Any

from tfrecast.errors import UsageError
from tfrecast.kernels.counting import FLOAT
from tfrecast.kernels.sketches import OBSERVED, PREFIX, SIZE, WORD
from tfrecast.schema.feature import Feature
from tfrecast.schema.schema import Schema
from tfrecast.schema.times import format_time
from tfrecast.validation.distribution import Distribution, Number
from tfrecast.validation.frequencies import PREFIX_BYTES
from tfrecast.validation.statistics import (
    ColumnStatistics,
    NumericStatistics,
    Statistics,
    TableStatistics,
    TextStatistics,
)
from tfrecast.version import VERSION

FORMAT_VERSION = 1
_PERCENTILES = (1, 5, 25, 50, 75, 95, 99)
_TOP_VALUES = 10
_EMPTY_DISTRIBUTION = dict.fromkeys(
    ("min", "max", "mean", "std", "quantiles", "quantile_error", "histogram")
)

Json = dict[str, Any]


def describe_statistics(
    statistics: Statistics | None, schema: Schema, splits: Iterable[str]
) -> Json:
    """`statistics` is None if there were no rows."""
    tables = statistics.splits if statistics else {}
    empty = TableStatistics(0, (ColumnStatistics(),) * len(schema.features))
    total = reduce(TableStatistics.merge_with, (tables[name] for name in sorted(tables)), empty)
    document = {"format_version": FORMAT_VERSION, "tfrecast_version": VERSION}
    by_split = {name: _describe_table(tables.get(name, empty), schema) for name in splits}
    return document | _describe_table(total, schema) | {"splits": by_split}


def dump_statistics(document: Json) -> bytes:
    return json.dumps(document, allow_nan=False).encode() + b"\n"


def parse_statistics(text: bytes, path: str) -> Json:
    try:
        document = json.loads(text)
    except ValueError, RecursionError:
        document = None
    required_keys = {"format_version", "tfrecast_version", "rows", "columns", "splits"}
    if not isinstance(document, dict) or not document.keys() >= required_keys:
        raise make_baseline_error(path)
    if document["format_version"] != FORMAT_VERSION:
        raise UsageError(
            f"{path} is in the format of tfrecast {document['tfrecast_version']}, not {VERSION}",
            "upgrade tfrecast, or choose another --baseline",
        )
    return document


def make_baseline_error(path: str) -> UsageError:
    hint = "choose another --baseline, or run once with --stats instead of --max_drift"
    return UsageError(f"{path} does not contain valid tfrecast statistics", hint)


def _describe_table(table: TableStatistics, schema: Schema) -> Json:
    pairs = zip(schema.features, table.columns, strict=True)
    columns = {f.name: _describe_column(column, f, table.row_count) for f, column in pairs}
    return {"rows": table.row_count, "columns": columns}


def _describe_column(column: ColumnStatistics, feature: Feature, row_count: int) -> Json:
    nulls = 0 if feature.is_sequence else column.null_count
    infinities = column.negative_infinities + column.positive_infinities
    fields: Json = {
        "dtype": feature.dtype,
        "count": row_count - nulls,
        "nulls": nulls,
        "values": 0,
        "nans": column.nan_count,
        "infinities": infinities,
        **_EMPTY_DISTRIBUTION,
        "distinct": 0,
        "top": [],
        "top_error": 0,
    }
    if column.numbers:
        fields |= _describe_numbers(column.numbers, feature)
    if feature.is_text:
        fields |= _describe_texts(column.texts, feature) if column.texts else {"sizes": None}
    fields["values"] += column.nan_count + infinities
    if infinities:
        fields |= _add_infinities(fields, column)
    if feature.time_unit:
        fields["unit"] = feature.time_unit
    if feature.shape or feature.is_sequence:
        fields["lengths"] = column.lengths and _describe_distribution(column.lengths, {})
    if feature.is_sequence:
        fields["null_steps"] = column.null_count
    return fields


def _add_infinities(finite: Json, column: ColumnStatistics) -> Json:
    """JSON has no infinities, so they are encoded as strings."""
    below = ["-Infinity"] if column.negative_infinities else []
    above = ["Infinity"] if column.positive_infinities else []
    bounds = [*below, *([finite["min"], finite["max"]] if column.numbers else []), *above]
    distinct = finite["distinct"] + len(below + above)
    return {"min": bounds[0], "max": bounds[-1], "distinct": distinct}


def _describe_numbers(numbers: NumericStatistics, feature: Feature) -> Json:
    distribution, frequencies = numbers
    if distribution.level == 0:
        (words, counts), error = distribution.bins, 0
        distinct = len(words)
    else:
        words, counts = frequencies.entries[:, WORD], frequencies.entries[:, OBSERVED]
        error = frequencies.error
        estimate = max(frequencies.estimate_cardinality(), distribution.bins.shape[1])
        distinct = min(estimate, distribution.size)
    frequent = dict(zip(distribution.decode_values(words), counts.tolist(), strict=True))
    format_value: Callable[[Any], object] = bool if feature.dtype == "bool" else _keep_value
    if feature.time_unit:
        format_value = partial(format_time, unit=feature.time_unit)
    fields = _describe_distribution(distribution, frequent if error else {}, format_value)
    if feature.time_unit:
        fields["mean"] = format_value(round(distribution.get_mean()))
    top = [{"value": format_value(value), "count": n} for value, n in sorted(frequent.items())]
    fields |= {"values": distribution.size, "distinct": distinct}
    return fields | _rank_top_values(top, error)


def _keep_value(value: Number) -> Number:
    return value


def _rank_top_values(entries: list[Json], error: int) -> Json:
    """Omits the values that may be no more frequent than a value without an entry."""
    frequent = (entry for entry in entries if entry["count"] > error)
    ranked = sorted(frequent, key=lambda entry: -entry["count"])
    return {"top": ranked[:_TOP_VALUES], "top_error": error}


def _describe_texts(texts: TextStatistics, feature: Feature) -> Json:
    def format_text(text: bytes) -> object:
        if feature.dtype == "bytes":
            return {"base64": base64.b64encode(text).decode()}
        # Truncation may split a character.
        return text.decode(errors="ignore")

    frequencies = texts.frequencies
    entries = sorted(
        (entry[PREFIX:].tobytes()[: entry[SIZE]], int(entry[SIZE]), int(entry[OBSERVED]))
        for entry in frequencies.entries
    )
    top = [
        {"value": format_text(text), "count": count}
        | ({"size": size} if size > PREFIX_BYTES else {})
        for text, size, count in entries
    ]
    return {
        "values": texts.sizes.size,
        "min": format_text(texts.minimum),
        "max": format_text(texts.maximum),
        "distinct": min(frequencies.estimate_cardinality(), texts.sizes.size),
        **_rank_top_values(top, frequencies.error),
        "sizes": _describe_distribution(texts.sizes, {}),
        "hash_counts": frequencies.buckets.tolist(),
    }


def _describe_distribution(
    distribution: Distribution,
    frequent: dict[Number, int],
    format_value: Callable[[Any], object] = _keep_value,
) -> Json:
    (lows, highs), counts = distribution.get_bin_edges(), distribution.bins[1].tolist()
    bounds, quantiles = list(accumulate(counts)), {}
    error: Number = 0
    for percent in _PERCENTILES:
        rank = -(-distribution.size * percent // 100)
        index = bisect_left(bounds, rank)
        low, high, count = lows[index], highs[index], counts[index]
        fraction = Fraction(2 * (rank - bounds[index] + count) - 1, 2 * count)
        value = _interpolate_bin(low, high, fraction, distribution.kind == FLOAT)
        # A value that fills most of its bin, as 0 or a default may, is the better estimate.
        value = next((v for v, n in frequent.items() if low <= v <= high and 2 * n > count), value)
        quantiles[str(percent / 100)] = format_value(value)
        error = max(error, value - low, high - value)
    return {
        "min": format_value(lows[0]),
        "max": format_value(highs[-1]),
        "mean": float(distribution.get_mean()),
        "std": distribution.get_std(),
        "quantiles": quantiles,
        "quantile_error": error,
        "histogram": {"lows": lows, "highs": highs, "counts": counts},
    }


def _interpolate_bin(low: Number, high: Number, fraction: Fraction, is_float: bool) -> Number:
    if is_float:
        return float(Fraction(low) + (Fraction(high) - Fraction(low)) * fraction)
    return low + math.floor((int(high) - int(low) + 1) * fraction)
