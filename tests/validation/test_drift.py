"""Drift distances between a column and its baseline."""

import numpy as np
import pyarrow as pa
import pytest

from support.statistics import describe_values
from tfrecast.validation.drift import measure_drift

DAY_SECONDS = 86_400
# Each takes a random generator, a row count and a run index.
COLUMN_GENERATORS = {
    "normal": lambda rng, size, run: rng.normal(size=size),
    "skewed": lambda rng, size, run: rng.zipf(1.5, size),
    "nullable": lambda rng, size, run: pa.array(rng.normal(size=size), mask=rng.random(size) < 0.3),
    "category": lambda rng, size, run: [f"c{n}" for n in rng.integers(0, 200, size)],
    "serial": lambda rng, size, run: 1 + run * size + np.arange(size),
    "text_serial": lambda rng, size, run: [f"u{run * size + n}" for n in range(size)],
    "session_id": lambda rng, size, run: 1 + (run * size + np.arange(size)) // (1 + size // 200),
    "epoch": lambda rng, size, run: 1_800_000_000 + run * DAY_SECONDS + rng.integers(0, 500, size),
    "time": lambda rng, size, run: pa.array(
        (1 + run) * DAY_SECONDS + rng.integers(0, DAY_SECONDS, size), pa.timestamp("s", "UTC")
    ),
    "day": lambda rng, size, run: pa.array([1 + run] * size, pa.date32()),
    "lists": lambda rng, size, run: [[int(n)] * int(n % 20 + 1) for n in rng.integers(1, 99, size)],
}


def measure_distance(before, after, name="x"):
    return measure_drift(name, describe_values(before), describe_values(after)).distance


@pytest.mark.parametrize("name", COLUMN_GENERATORS)
def test_samples_of_same_distribution_have_zero_distance(name):
    rng, generate_column = np.random.default_rng(1), COLUMN_GENERATORS[name]
    for before_size, after_size in [(1, 1), (3, 40), (10, 10), (2000, 1), (100, 100), (2000, 2000)]:
        assert (
            measure_distance(
                generate_column(rng, before_size, 0), generate_column(rng, after_size, 5), name
            )
            == 0
        )


@pytest.mark.parametrize("size", [20, 2000])
@pytest.mark.parametrize("name", COLUMN_GENERATORS)
def test_all_zero_or_all_null_column_has_maximum_distance(name, size):
    before = pa.array(COLUMN_GENERATORS[name](np.random.default_rng(2), size, 0))
    zero = "" if before.type == pa.string() else [0] if name == "lists" else 0
    assert measure_distance(before, pa.array([zero] * size, before.type), name) == 1
    assert measure_distance(before, pa.nulls(size, before.type), name) == 1


def test_lost_rare_value_and_constant_identifier_are_drift():
    clicks = (np.arange(5000) % 100 == 0).astype(np.int64)
    assert measure_distance(clicks, clicks * 0) == 1
    assert measure_distance(np.arange(5000), np.full(5000, 7)) == 1
    assert measure_distance(
        np.arange(5000), np.arange(5000) % 2 * np.arange(5000)
    ) == pytest.approx(0.5, 0.01)


def test_numeric_distance_is_kolmogorov_smirnov_statistic():
    rng = np.random.default_rng(3)
    before, after = np.sort(rng.normal(size=9000)), np.sort(rng.normal(0.5, size=7000))
    points = np.concatenate([before, after])
    gaps = before.searchsorted(points, "right") / 9000 - after.searchsorted(points, "right") / 7000
    assert abs(gaps).max() - 0.01 < measure_distance(before, after) <= abs(gaps).max() + 1e-12
    assert measure_distance(np.arange(999) % 9, np.arange(999) % 9 * 1.0) == 0


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (["a", "b"], ["a", "c"], (0.5, "values")),
        ([1.0, 2.0], [1.0, 2.0, None, None], (0.5, "nulls")),
        ([1.0, 2.0], [1.0, 2.0, np.nan, np.nan], (0.5, "NaN or infinite values")),
        ([[1, 2]], [[1, 2], [1, 2, 1, 2]], (0.5, "list lengths")),
        (["a" * 99, "b" * 99], ["a" * 9, "b" * 9], (1, "sizes")),
    ],
)
def test_each_metric_reports_expected_distance(before, after, expected):
    assert (
        measure_drift("x", describe_values(before * 500), describe_values(after * 500)) == expected
    )
