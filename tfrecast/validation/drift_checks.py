"""Checks a dataset against its baseline for `--max_shrink` and `--max_drift`."""

from fractions import Fraction
from typing import NamedTuple

from tfrecast.errors import DataError
from tfrecast.formatting import format_count, format_list, quote_text
from tfrecast.validation.drift import Drift, classify_column, measure_drift
from tfrecast.validation.statistics_format import summarize_column
from tfrecast.validation.statistics_json import Json

_MAX_DETAILED_COLUMNS = 5
_MAX_LISTED_COLUMNS = 50


class _DriftedColumn(NamedTuple):
    drift: Drift
    # None for the whole dataset.
    split: str | None
    before: Json
    after: Json


def check_shrink(before: int, after: int, limit: float, baseline: str) -> None:
    if before - after > Fraction(str(limit)) * before:
        raise DataError(
            f"the row count decreased from {before:,} in {baseline} to {after:,},"
            f" by {1 - after / before:.1%}, which exceeds --max_shrink {limit * 100:g}%",
            "check that the input is complete; if this is expected, run once without --max_shrink",
            "shrunk",
        )


def check_drift(before: Json, after: Json, limit: float, baseline: str) -> list[str]:
    """Compares two stats.json documents. Returns warnings about incomparable columns."""
    changes = _describe_column_changes(before["columns"], after["columns"])
    if not (drifted := _find_drifted_columns(before, after, limit)):
        return changes
    subject = format_count(len(drifted), "column")
    lines = [f"{subject} drifted from {baseline} by more than --max_drift {limit:g}"]
    ranked = sorted(drifted.items(), key=lambda item: -item[1].drift.distance)
    for name, (drift, split, old, new) in ranked[:_MAX_DETAILED_COLUMNS]:
        label = quote_text(name) + ("" if split is None else f" in the split {quote_text(split)}")
        lines.append(f"{label}: distance {drift.distance:.3g}, in its {drift.metric}")
        lines += [f"  before: {summarize_column(old)}", f"  after:  {summarize_column(new)}"]
    if others := [name for name, _ in ranked[_MAX_DETAILED_COLUMNS:]]:
        lines.append(f"also {_format_names(others)}")
    hint = "check the input; if the change is expected, run once with --max_drift 1"
    raise DataError("\n".join(lines + changes), hint, "drifted")


def _find_drifted_columns(before: Json, after: Json, limit: float) -> dict[str, _DriftedColumn]:
    """Also compares each split, since drift in a small split barely affects the totals."""
    tables: list[tuple[str | None, Json, Json]] = [(None, before, after)]
    common_splits = (split for split in after["splits"] if split in before["splits"])
    tables += [(split, before["splits"][split], after["splits"][split]) for split in common_splits]
    drifted = {}
    for split, old_table, new_table in tables:
        for name, new in new_table["columns"].items():
            if name in drifted or (old := old_table["columns"].get(name)) is None:
                continue
            if (drift := measure_drift(name, old, new)).distance > limit:
                drifted[name] = _DriftedColumn(drift, split, old, new)
    return drifted


def _describe_column_changes(before: Json, after: Json) -> list[str]:
    retyped = [
        n for n in after if n in before and classify_column(before[n]) != classify_column(after[n])
    ]
    changes = {
        "appeared": [name for name in after if name not in before],
        "disappeared": [name for name in before if name not in after],
        "changed type": retyped,
    }
    return [
        f"{format_count(len(names), 'column')} {change} since the baseline: {_format_names(names)}"
        for change, names in changes.items()
        if names
    ]


def _format_names(names: list[str]) -> str:
    return format_list([quote_text(name) for name in names], _MAX_LISTED_COLUMNS)
