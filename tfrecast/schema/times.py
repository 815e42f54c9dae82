"""Exact conversions of times to and from integer counts of a unit since 1970-01-01 UTC."""

import re
from datetime import UTC, date, datetime, timedelta
from fractions import Fraction

import numpy as np

TIMESTAMP_UNITS = ("s", "ms", "us", "ns")
DAYS = "D"
# Keyed by NumPy's unit name.
NANOSECONDS = {DAYS: 86_400 * 10**9, "s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
UNIT_NAMES = {
    DAYS: "days",
    "s": "seconds",
    "ms": "milliseconds",
    "us": "microseconds",
    "ns": "nanoseconds",
}
# Parquet has no seconds unit, so seconds are stored as int64 milliseconds.
MAX_SECONDS = (2**63 - 1) // 1000

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
# `fromisoformat` would drop the digits past microseconds.
_FRACTION = re.compile(r"(?<=[Tt ]\d\d:\d\d:\d\d)[.,](\d{1,30})")


def count_since_epoch(time: str | date | np.datetime64, unit: str) -> Fraction:
    """Treats a naive `time` as UTC. Raises `ValueError` for text that is not ISO 8601."""
    if isinstance(time, np.datetime64):
        source_unit, multiplier = np.datetime_data(time.dtype)
        if source_unit in NANOSECONDS:
            nanoseconds = int(time.astype(np.int64)) * multiplier * NANOSECONDS[source_unit]
            return Fraction(nanoseconds, NANOSECONDS[unit])
        time = str(np.datetime_as_string(time, "D" if source_unit in ("Y", "M") else None))
    text = time if isinstance(time, str) else time.isoformat()
    truncated_text = _FRACTION.sub("", text, count=1)
    if "." in truncated_text or "," in truncated_text:
        raise ValueError(f"only seconds may have a fraction: {text}")
    truncated = datetime.fromisoformat(truncated_text)
    seconds = (truncated.replace(tzinfo=truncated.tzinfo or UTC) - _EPOCH) // timedelta(seconds=1)
    digits = _FRACTION.search(text)
    fraction = Fraction(f"0.{digits[1] if digits else 0}")
    return (seconds + fraction) * NANOSECONDS["s"] / NANOSECONDS[unit]


def to_python_time(count: int, unit: str) -> date | np.datetime64:
    """Returns a `date` or UTC `datetime`; a `datetime64` for ns or years outside 1 to 9999."""
    time = np.datetime64(count, unit)  # type: ignore[call-overload]
    converted = time.item()
    if isinstance(converted, datetime):
        return converted.replace(tzinfo=UTC)
    return converted if isinstance(converted, date) else time


def format_time(count: int, unit: str) -> str | int:
    """Returns ISO 8601 text for a schema, or `count` if the year is outside 1 to 9999."""
    text = str(np.datetime64(count, unit))  # type: ignore[call-overload]
    if not re.match(r"(?!0000)\d{4}-", text):
        return count
    return text if unit == DAYS else f"{text}Z"
