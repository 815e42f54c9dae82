"""Measures the drift of a column from its baseline, as docs/statistics.md defines it.

Columns are compared by their entries in stats.json, one metric at a time. Each distance is between
0 and 1, and is 0 if the difference is not statistically significant.
"""

import math
import re
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from tfrecast.schema.feature import TEXT_DTYPES, TIME_DTYPES
from tfrecast.validation.statistics_json import Json

_SIGNIFICANCE_LEVEL = 1e-4
_MIN_ID_DISTINCT_RATIO = 0.9
_IDENTIFIER_NAME = re.compile(r"(.*[^A-Za-z])?(id|ID|Id)|.*[a-z](Id|ID)")
_MIN_ID_CARDINALITY = 100
# The years 2000 to 2100, in seconds since 1970.
_MIN_EPOCH, _MAX_EPOCH = 946_684_800, 4_102_444_800
# A date column may validly have several distinct values in one run, and one in the next.
_MAX_COARSE_TIMES = 31
# The size of short text adds no information to its value, and identifiers grow longer.
_MAX_SHORT_TEXT_BYTES = 64


class Drift(NamedTuple):
    distance: float
    metric: str


class _Proportion(NamedTuple):
    numerator: int
    denominator: int
    # The number of independent observations. The values of one row's list may be correlated.
    sample_size: int


def measure_drift(name: str, before: Json, after: Json) -> Drift:
    """Returns the metric with the maximum distance."""
    return max(_compare_columns(name, before, after), key=lambda drift: drift.distance)


def classify_column(column: Json) -> str:
    """Returns the kind of `column`. Columns of different kinds are compared only by nulls."""
    dtype = column["dtype"]
    kind = "text" if dtype in TEXT_DTYPES else "times" if dtype in TIME_DTYPES else "numbers"
    return f"lists of {kind}" if "lengths" in column else kind


def _compare_columns(name: str, before: Json, after: Json) -> Iterator[Drift]:
    pair = before, after
    row_counts = [column["count"] + column["nulls"] for column in pair]
    nulls = (_Proportion(column["nulls"], n, n) for column, n in zip(pair, row_counts, strict=True))
    yield Drift(_compare_proportions(*nulls), "nulls")
    if classify_column(before) != classify_column(after) or not all(c["count"] for c in pair):
        return
    if "lengths" in before:
        yield from _compare_lists(before, after)
    if not (before["values"] and after["values"]):
        return
    non_finite = (_make_proportion(c, c["nans"] + c["infinities"]) for c in pair)
    yield Drift(_compare_proportions(*non_finite), "NaN or infinite values")
    if not (_count_finite(before) and _count_finite(after)):
        return
    zeros = (_make_proportion(c, _count_zeros(c.get("sizes") or c)) for c in pair)
    yield Drift(_compare_proportions(*zeros), "empty values" if "sizes" in before else "zeros")
    is_time = _is_time(before)
    if not is_time or before["distinct"] > _MAX_COARSE_TIMES or _is_mostly_distinct(before):
        yield Drift(_compare_repetition(before, after), "repeats of one value")
    threshold = _get_critical_value(_get_sample_size(before), _get_sample_size(after))
    if "sizes" in before and before["sizes"]["max"] > _MAX_SHORT_TEXT_BYTES:
        yield Drift(_compare_histograms(before["sizes"], after["sizes"], threshold), "sizes")
    if is_time or _is_identifier(name, before):
        return
    compare_values = _compare_texts if "sizes" in before else _compare_histograms
    yield Drift(compare_values(before, after, threshold), "values")


def _compare_lists(before: Json, after: Json) -> Iterator[Drift]:
    pair = before, after
    empty = (_Proportion(_count_zeros(c["lengths"]), c["count"], c["count"]) for c in pair)
    yield Drift(_compare_proportions(*empty), "empty lists")
    threshold = _get_critical_value(before["count"], after["count"])
    yield Drift(_compare_histograms(before["lengths"], after["lengths"], threshold), "list lengths")
    steps = (_Proportion(c.get("null_steps", 0), _count_items(c), _count_nonempty(c)) for c in pair)
    yield Drift(_compare_proportions(*steps), "null steps")


def _count_items(column: Json) -> int:
    return round(column["lengths"]["mean"] * column["count"])


def _count_finite(column: Json) -> int:
    return column["values"] - column["nans"] - column["infinities"]


def _count_nonempty(column: Json) -> int:
    """Counts the rows that are neither null nor an empty list."""
    return column["count"] - (_count_zeros(column["lengths"]) if "lengths" in column else 0)


def _get_sample_size(column: Json) -> int:
    return min(_count_nonempty(column), _count_finite(column))


def _make_proportion(column: Json, numerator: int) -> _Proportion:
    return _Proportion(numerator, column["values"], min(_count_nonempty(column), column["values"]))


def _count_zeros(distribution: Json) -> int:
    histogram = distribution["histogram"]
    bins = zip(histogram["lows"], histogram["counts"], strict=True)
    return next((count for low, count in bins if low == 0), 0)


def _is_time(column: Json) -> bool:
    if column["dtype"] in (*TIME_DTYPES, *TEXT_DTYPES):
        return column["dtype"] in TIME_DTYPES
    # Quantiles instead of min and max, since a few unknown times may be 0.
    low, high = column["quantiles"]["0.05"], column["quantiles"]["0.95"]
    return any(_MIN_EPOCH * 1000**k <= low and high <= _MAX_EPOCH * 1000**k for k in range(4))


def _is_mostly_distinct(column: Json) -> bool:
    return column["distinct"] >= _MIN_ID_DISTINCT_RATIO * column["values"]


def _is_identifier(name: str, column: Json) -> bool:
    if "lengths" in column or column["dtype"].startswith("float"):
        return False
    is_named = _IDENTIFIER_NAME.fullmatch(name) and column["distinct"] >= _MIN_ID_CARDINALITY
    return bool(is_named) or _is_mostly_distinct(column)


def _get_critical_value(size_a: int, size_b: int) -> float:
    """Returns the critical value of the two-sample Kolmogorov-Smirnov test."""
    return math.sqrt(math.log(2 / _SIGNIFICANCE_LEVEL) / 2 * (1 / size_a + 1 / size_b))


def _apply_threshold(threshold: float, distance: float) -> float:
    return distance if distance > threshold else 0.0


def _compare_proportions(before: _Proportion, after: _Proportion, *, error: float = 0) -> float:
    if not (before.sample_size and after.sample_size):
        return 0.0
    if after.numerator == after.denominator:
        # Fisher's exact test: the probability that all other values are in the baseline.
        others = min(before.denominator - before.numerator, before.sample_size)
        total = before.sample_size + after.sample_size
        log_p = _log_permutations(before.sample_size, others) - _log_permutations(total, others)
        if log_p < math.log(_SIGNIFICANCE_LEVEL):
            return 1.0
    distance = abs(before.numerator / before.denominator - after.numerator / after.denominator)
    threshold = _get_critical_value(before.sample_size, after.sample_size) + error
    return _apply_threshold(threshold, distance)


def _log_permutations(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(n - k + 1)


def _compare_repetition(before: Json, after: Json) -> float:
    def count_repeats(column: Json) -> _Proportion:
        # A value's first occurrence is not a repeat, or a single row would count as constant.
        count = column["top"][0]["count"] if column["top"] else max(column["top_error"], 1)
        return _Proportion(count - 1, _count_finite(column) - 1, _get_sample_size(column) - 1)

    error = max(column["top_error"] / _count_finite(column) for column in (before, after))
    return _compare_proportions(count_repeats(before), count_repeats(after), error=error)


def _compare_histograms(before: Json, after: Json, threshold: float) -> float:
    """Returns the Kolmogorov-Smirnov distance if it exceeds `threshold`, else 0."""
    first, second = before["histogram"], after["histogram"]
    distance = max(_compute_cdf_gap(first, second), _compute_cdf_gap(second, first))
    return _apply_threshold(threshold, distance)


def _compute_cdf_gap(first: Json, second: Json) -> float:
    """Returns a lower bound on the maximum of CDF(`first`) - CDF(`second`)."""
    cdf_a, cdf_b = list(accumulate(first["counts"])), [0, *accumulate(second["counts"])]
    return max(
        count / cdf_a[-1] - cdf_b[bisect_right(second["lows"], high)] / cdf_b[-1]
        for high, count in zip(first["highs"], cdf_a, strict=True)
    )


def _compare_texts(before: Json, after: Json, threshold: float) -> float:
    """Returns the total variation distance, whose sampling error grows with cardinality."""
    old_count, new_count = before["values"], after["values"]
    pairs = list(zip(before["hash_counts"], after["hash_counts"], strict=True))
    distance = sum(abs(a / old_count - b / new_count) for a, b in pairs) / 2
    pooled = ((a + b) / (old_count + new_count) for a, b in pairs)
    variance = 1 / _get_sample_size(before) + 1 / _get_sample_size(after)
    expected = sum(math.sqrt(p * (1 - p) * variance) for p in pooled) / 2
    return min(_apply_threshold(threshold + expected, distance), 1.0)
