"""Formats the result of `diff` as text."""

from collections.abc import Iterator
from typing import Any

from tfrecast.diff.result import Comparison, Example, ExampleRow
from tfrecast.formatting import escape_text, format_count, quote_text
from tfrecast.pipelines.cli.rows import summarize_value

_MAX_LISTED_COLUMNS = 20
_MAX_LISTED_VALUES = 6
_CONTEXT_CHARACTERS = 10


def format_comparison(result: Comparison) -> list[str]:
    sides = {"A": result["a"], "B": result["b"]}
    lines = [
        f"{label}: {side['path']} ({format_count(side['rows'], 'row')}; schema: {side['schema']})"
        for label, side in sides.items()
    ]
    if result["equal"]:
        lines.append(f"equal: both hold the same {format_count(result['matched_rows'], 'row')}")
    else:
        lines += [*_format_result(result), *_format_columns(result)]
        for example in result["examples"]:
            lines += _format_example(example, result)
    return list(map(escape_text, lines))


def _format_result(result: Comparison) -> Iterator[str]:
    a, b, by_key = result["a"], result["b"], result["by_key"]
    counts = f"{a['unmatched_rows']:,} only in A, {b['unmatched_rows']:,} only in B"
    if by_key:
        counts = "{changed:,} changed, {removed:,} removed, {added:,} added".format_map(by_key)
    is_partial = a["unmatched_columns"] or b["unmatched_columns"] or result["incomparable_columns"]
    scope = " in the columns compared" if is_partial else ""
    yield f"different: {format_count(result['matched_rows'], 'row')} equal{scope}, {counts}"
    if by_key and by_key["ambiguous_keys"]:
        keys = format_count(by_key["ambiguous_keys"], "key")
        yield f"several rows differ under {keys}, and were paired arbitrarily; add to --key"


def _format_columns(result: Comparison) -> Iterator[str]:
    a, b = result["a"], result["b"]
    lines = [f"column {quote_text(name)}: only in A" for name in a["unmatched_columns"]]
    lines += [f"column {quote_text(name)}: only in B" for name in b["unmatched_columns"]]
    lines += [
        f"column {quote_text(name)}: cannot compare {types['a']} in A with {types['b']} in B"
        for name, types in result["incomparable_columns"].items()
    ]
    verb = "changed" if result["by_key"] else "without a match"
    lines += [
        f"column {quote_text(name)}: {format_count(count, 'value')} {verb}"
        for name, count in sorted(result["differing_columns"].items(), key=lambda item: -item[1])
    ]
    yield from lines[:_MAX_LISTED_COLUMNS]
    if len(lines) > _MAX_LISTED_COLUMNS:
        yield f"and {len(lines) - _MAX_LISTED_COLUMNS:,} more columns; --json lists them"
    if result["differing_splits"]:
        yield f"split: {format_count(result['differing_splits'], 'row')} {verb}"
    if result["incomparable_columns"] and "inferred" in (a["schema"], b["schema"]):
        yield "hint: records do not state their dtypes and shapes; pass their --schema"
    if a["unmatched_rows"] and b["unmatched_rows"] and not result["by_key"]:
        if not result["differing_columns"] and not result["differing_splits"]:
            yield "each column has the same values, but they are combined into other rows"
        yield "hint: --key COLUMN shows what changed in each row"


def _format_example(example: Example, result: Comparison) -> Iterator[str]:
    a, b, by_key = example["a"], example["b"], result["by_key"]
    if a and b and by_key:
        yield f"changed: {_format_values(a, by_key['key'])}"
        yield f"  from {_format_location(a)} to {_format_location(b)}"
        for name in example["changed_columns"][:_MAX_LISTED_VALUES]:
            yield f"  {name}{_format_change(a['values'][name], b['values'][name])}"
        if a["split"] and b["split"] and a["split"] != b["split"]:
            yield f"  split: {a['split']} -> {b['split']}"
    elif row := a or b:
        labels = ("removed", "added") if by_key else ("only in A", "only in B")
        first = by_key["key"] if by_key else result["differing_columns"]
        names = list(dict.fromkeys([*first, *row["values"]]))
        yield f"{labels[0] if a else labels[1]}: {_format_values(row, names)}"
        yield f"  at {_format_location(row)}"


def _format_location(row: ExampleRow) -> str:
    return f"{row['file']}, record {row['record_index']}"


def _format_value(value: object) -> str:
    # Full precision distinguishes a float32 from the float64 that it was rounded from.
    return repr(value) if isinstance(value, float) else summarize_value(value)


def _format_values(row: ExampleRow, names: list[str]) -> str:
    pairs = [f"{name}={_format_value(row['values'][name])}" for name in names[:_MAX_LISTED_VALUES]]
    return ", ".join([*pairs, "..."] if len(names) > _MAX_LISTED_VALUES else pairs)


def _format_change(old: Any, new: Any) -> str:
    """Formats the first difference within a list or string, which a summary might omit."""
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, (x, y) in enumerate(zip(old, new, strict=True)):
            if _is_different(x, y):
                return f"[{index}]{_format_change(x, y)}"
    if isinstance(old, str | bytes) and type(old) is type(new):
        pairs = enumerate(zip(old, new, strict=False))
        first = next((index for index, (x, y) in pairs if x != y), min(len(old), len(new)))
        start = max(first - _CONTEXT_CHARACTERS, 0)
        if isinstance(old, bytes):
            return f": {_format_value(old)} -> {_format_value(new)}, differing from byte {first:,}"
        if start:
            return f"[{start}:]: {_format_value(old[start:])} -> {_format_value(new[start:])}"
    return f": {_format_value(old)} -> {_format_value(new)}"


def _is_different(old: Any, new: Any) -> bool:
    if isinstance(old, list) and isinstance(new, list):
        return len(old) != len(new) or any(map(_is_different, old, new, strict=True))
    if isinstance(old, float) and isinstance(new, float):
        # NaN equals NaN here, and the zeros differ.
        return repr(old) != repr(new)
    old, new = (value.encode() if isinstance(value, str) else value for value in (old, new))
    return bool(old != new)
