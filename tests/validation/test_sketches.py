"""Statistics of columns against NumPy and exact arithmetic."""

import json
import pickle
import statistics
from collections import Counter
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pytest

from support.statistics import describe_values, profile_values

RNG = np.random.default_rng(7)
SIZE = 6000
NUMBERS = {
    "normal": RNG.normal(size=SIZE).astype(np.float32),
    "large mean": 1e12 + RNG.normal(size=SIZE),
    "half zeros": RNG.lognormal(0, 3, SIZE) * RNG.integers(0, 2, SIZE),
    "near overflow": RNG.uniform(-1, 1, SIZE) * 1.7e308,
    "subnormal": RNG.integers(-9999, 9999, SIZE) * 5e-324,
    "cancelling": np.array([1e16, 1, -1e16] * 7),
    "constant": np.full(SIZE, 0.1),
    "all of int64": np.append(RNG.integers(-(2**63), 2**63, SIZE), [-(2**63), 2**63 - 1]),
    "top of int64": 2**63 - 1 - RNG.integers(0, 900, SIZE),
    "uint64": np.append(RNG.integers(0, 2**64, SIZE, np.uint64), np.uint64([0, 2**64 - 1])),
    "small uint64": RNG.integers(0, 9, SIZE, np.uint64),
    "zipf": RNG.zipf(1.2, SIZE) * RNG.choice([-1, 1], SIZE),
    "int8": RNG.integers(-128, 128, SIZE, np.int8),
}


def check_frequencies(column, counts):
    error, total = column["top_error"], counts.total()
    assert error <= total / 65
    assert column["distinct"] == pytest.approx(len(counts), rel=0.07 if error else 0)
    listed = {entry["value"]: entry["count"] for entry in column["top"]}
    assert all(count <= counts[value] <= count + error for value, count in listed.items())
    min_count = min(listed.values()) if len(listed) == 10 else error
    assert all(value in listed for value, count in counts.items() if count > min_count + error)


@pytest.mark.parametrize("block_count", [1, 7])
@pytest.mark.parametrize("name", NUMBERS)
def test_numeric_statistics_are_within_error_bounds(name, block_count):
    values = NUMBERS[name]
    column, python_values = describe_values(values, block_count), values.tolist()
    assert (column["count"], column["min"], column["max"]) == (
        len(python_values),
        min(python_values),
        max(python_values),
    )
    assert column["mean"] == float(sum(map(Fraction, python_values)) / len(python_values))
    assert column["std"] == pytest.approx(statistics.pstdev(python_values), rel=1e-12, abs=0)
    for quantile, estimate in column["quantiles"].items():
        exact = np.quantile(values, float(quantile), method="inverted_cdf").item()
        assert abs(estimate - exact) <= column["quantile_error"]
        below, up_to = np.mean(values < estimate), np.mean(values <= estimate)
        assert below - 0.01 <= float(quantile) <= up_to + 0.01
    assert column["quantile_error"] == 0 or len(set(python_values)) > 512
    for low, high, count in zip(*column["histogram"].values(), strict=True):
        assert np.count_nonzero((values >= low) & (values <= high)) == count
    check_frequencies(column, Counter(python_values))


def test_histograms_and_distinct_counts_do_not_depend_on_order_or_blocks():
    for name in ("normal", "zipf", "uint64"):
        single_block, merged = (
            describe_values(NUMBERS[name]),
            describe_values(np.sort(NUMBERS[name]), 13),
        )
        assert (single_block["histogram"], single_block["distinct"]) == (
            merged["histogram"],
            merged["distinct"],
        )


@pytest.mark.parametrize("size", [600, 5000, 300_000])
def test_distinct_counts_have_no_bias(size):
    ratios = [describe_values(np.arange(size) + k * 10**6)["distinct"] / size for k in range(8)]
    assert min(ratios) > 0.93 and np.mean(ratios) > 0.975
    duplicated_ratios = [
        describe_values(np.arange(2 * size) // 2 + k * 10**6)["distinct"] / size for k in range(8)
    ]
    assert max(duplicated_ratios) < 1.07 and np.mean(duplicated_ratios) < 1.025


def test_nulls_nans_and_infinities_are_counted_separately():
    column = describe_values([None, np.nan, -np.inf, np.inf, np.inf, -0.0, 0.0, 3.0], 3)
    counts = [column[name] for name in ("count", "nulls", "nans", "infinities", "distinct")]
    assert counts == [7, 1, 1, 3, 4]
    assert (column["min"], column["max"], column["mean"]) == ("-Infinity", "Infinity", 1)
    non_finite = describe_values([np.nan, None])
    assert (non_finite["values"], non_finite["min"], non_finite["mean"]) == (1, None, None)


def test_text_has_bounds_sizes_and_frequent_values():
    words = [f"é{rank}" if rank > 1 else "" for rank in RNG.zipf(1.3, SIZE)]
    column = describe_values([None, *words], 9)
    assert (column["nulls"], column["min"], column["max"]) == (1, "", max(words))
    assert column["sizes"]["mean"] == np.mean([len(word.encode()) for word in words])
    check_frequencies(column, Counter(words))


def test_long_text_is_truncated_at_character_boundary_and_bytes_are_base64():
    assert describe_values(["a" + "é" * 200] * 2)["top"] == [
        {"value": "a" + "é" * 23, "count": 2, "size": 401}
    ]
    column = describe_values([b"\xff", b"\x00"])
    assert (column["min"], column["max"]) == ({"base64": "AA=="}, {"base64": "/w=="})


def test_times_and_bools_are_formatted_by_dtype():
    times = describe_values(pa.array([1, 3, None], pa.timestamp("ns", "UTC")))
    assert (times["mean"], times["std"]) == ("1970-01-01T00:00:00.000000002Z", 1)
    assert describe_values(pa.array([1], pa.date32()))["max"] == "1970-01-02"
    flags = describe_values([True, False, True, True])
    assert (
        json.dumps([flags["min"], flags["mean"], flags["top"][0]["value"]]) == "[false, 0.75, true]"
    )


@pytest.mark.parametrize(
    ("rows", "values", "maximum"),
    [
        ([[1, 2, 3], None, [], [4]], 4, 4),
        ([["a", "b", "c"], None, [], ["d"]], 4, "d"),
        ([[[1, 2], [3, 4], [5, 6]], None, [], [[7, 8]]], 8, 8),
    ],
)
def test_lists_have_length_and_element_statistics(rows, values, maximum):
    column = describe_values(rows, 2)
    assert [column[name] for name in ("count", "nulls", "values", "max")] == [
        3,
        1,
        values,
        maximum,
    ]
    assert column["lengths"]["histogram"]["lows"] == [0, 1, 3]


def test_pickled_state_size_is_bounded():
    for values in (RNG.normal(size=100_000), [f"{n % 999:0100}" for n in RNG.zipf(2, 9999)]):
        assert len(pickle.dumps(profile_values(values, 5)[0])) < 14_000
