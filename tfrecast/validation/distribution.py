"""The distribution of finite numbers: exact bounds and sums, and a histogram for quantiles.

A bin holds the numbers that agree in their leading binary digits. Each level drops one more digit,
and a histogram is at the finest level at which its numbers occupy at most `MAX_BINS` bins. So it
depends on the numbers alone, and not on their order or on how they were divided into blocks.
"""

import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from tfrecast.kernels import sketches
from tfrecast.kernels.counting import FLOAT, MIN_WORD, UNSIGNED, Counts, flip_negative
from tfrecast.kernels.memory import Array

MAX_BINS = 512
# Every float64 is an integer multiple of 2**-1074, so sums of them are kept as integers.
_FLOAT_BITS = 1074
# Floats beyond 2**400 or below its inverse are scaled, so that their squares stay in range.
_SAFE_EXPONENT = 400

Number = int | float


class Distribution(NamedTuple):
    # How int64 words encode numbers: see kernels/counting.py.
    kind: int
    size: int
    # Encoded as words.
    minimum: int
    maximum: int
    # The sums of the words and of their squares; of floats, in units of 2**-1074.
    total: int
    square_sum: int
    level: int
    # A row with the first word of each bin, and a row of counts.
    bins: Array

    @staticmethod
    def from_counts(distinct: Counts, kind: int) -> Distribution:
        """`distinct.words` must be ascending and non-empty."""
        minimum, maximum = distinct.words.item(0), distinct.words.item(-1)
        sums = _sum_floats(distinct) if kind == FLOAT else _sum_integers(distinct)
        size, median, total, deviations = sums
        square_sum = deviations + median * (2 * total - size * median)
        level, bins = _build_bins(*distinct, kind, 0)
        return Distribution(kind, size, minimum, maximum, total, square_sum, level, bins)

    def merge_with(self, other: Distribution) -> Distribution:
        merged = np.empty((2, self.bins.shape[1] + other.bins.shape[1]), np.int64)
        sketches.merge_sorted(self.bins, other.bins, merged)
        return Distribution(
            self.kind,
            self.size + other.size,
            min(self.minimum, other.minimum),
            max(self.maximum, other.maximum),
            self.total + other.total,
            self.square_sum + other.square_sum,
            *_build_bins(merged[0], merged[1], self.kind, max(self.level, other.level)),
        )

    def decode_values(self, words: Array | list[int]) -> list[Number]:
        words = np.asarray(words, np.int64)
        if self.kind == FLOAT:
            return np.asarray(flip_negative(words)).view(np.float64).tolist()  # type: ignore[arg-type]
        return ((words ^ MIN_WORD).view(np.uint64) if self.kind == UNSIGNED else words).tolist()

    def get_mean(self) -> Fraction:
        mean = Fraction(self.total, self.size * self._unit)
        return mean - MIN_WORD if self.kind == UNSIGNED else mean

    def get_std(self) -> float:
        """Returns the population standard deviation, as NumPy's `std` does."""
        scaled_variance = max(self.size * self.square_sum - self.total**2, 0)
        # With 64 more bits, since the root is rounded down.
        return math.isqrt(scaled_variance << 128) / (self.size * self._unit << 64)

    @property
    def _unit(self) -> int:
        return 1 << _FLOAT_BITS if self.kind == FLOAT else 1

    def get_bin_edges(self) -> tuple[list[Number], list[Number]]:
        """Returns the inclusive lower and upper bounds of each bin."""
        ends = np.empty_like(self.bins[0])
        sketches.fill_bin_ends(self.bins[0], self.kind, self.level, ends)
        if self.kind == FLOAT:
            # The word -1 is -0.0, which counts as 0 and so lies in the next bin.
            ends[ends == -1] = -2
        starts = np.maximum(self.bins[0], self.minimum)
        return self.decode_values(starts), self.decode_values(np.minimum(ends, self.maximum))


def _build_bins(words: Array, counts: Array, kind: int, min_level: int) -> tuple[int, Array]:
    bins = np.empty((3, MAX_BINS), np.int64)
    level, bin_count = sketches.fill_bins(words, counts, kind, min_level, bins)
    return level, bins[:2, :bin_count].copy()


def _sum_integers(distinct: Counts) -> tuple[int, int, int, int]:
    size, median, high, low, deviations = sketches.sum_integers(*distinct)
    return size, median, (high << 32) + low, int(deviations)


def _sum_floats(distinct: Counts) -> tuple[int, int, int, int]:
    max_magnitude = max(distinct.words.item(-1), ~distinct.words.item(0))
    exponent = (max_magnitude >> 52) - 1023
    shift = exponent - max(-_SAFE_EXPONENT, min(exponent, _SAFE_EXPONENT))
    size, median, parts, deviations = sketches.sum_floats(*distinct, 2.0**-shift)
    bits = _FLOAT_BITS + shift
    total = sum(_to_fixed_point(part, bits) for part in parts)
    return size, _to_fixed_point(median, bits), total, _to_fixed_point(deviations, 2 * bits)


def _to_fixed_point(value: float, bits: int) -> int:
    numerator, denominator = value.as_integer_ratio()
    return (numerator << bits) >> (denominator.bit_length() - 1)
