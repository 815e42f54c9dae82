"""Sketches for cardinality (HyperLogLog) and the most frequent values (Misra-Gries)."""

import math
from typing import NamedTuple

import numpy as np

from tfrecast.kernels import sketches
from tfrecast.kernels.counting import Counts, TextCounts
from tfrecast.kernels.memory import Array
from tfrecast.kernels.sketches import PREFIX, REGISTER_BITS, SIZE

# A count is then underestimated by at most 1/65 of the total.
_MAX_ENTRIES = 64
PREFIX_BYTES = 48
_TEXT_BUCKETS = 128


class Frequencies(NamedTuple):
    registers: Array
    # A row for each value that may be frequent: see kernels/sketches.py.
    entries: Array
    # The maximum underestimate of a value's count, whether or not it has an entry.
    error: int
    # Text has no histogram, so it is counted by hash. Numbers have no buckets.
    buckets: Array

    @staticmethod
    def from_numbers(distinct: Counts) -> Frequencies:
        return _build_sketch(distinct, SIZE, 0)

    @staticmethod
    def from_texts(texts: TextCounts, data: Array, offsets: Array) -> Frequencies:
        sketch = _build_sketch(texts.distinct, PREFIX + PREFIX_BYTES // 8, _TEXT_BUCKETS)
        entries = sketch.entries
        sketches.fill_prefixes(data, offsets, texts.items, entries, entries.view(np.uint8))
        return sketch

    def merge_with(self, other: Frequencies) -> Frequencies:
        entries = np.concatenate((self.entries, other.entries))
        scratch = np.empty(len(entries), np.int64)
        count, error = sketches.merge_frequent(entries, len(self.entries), _MAX_ENTRIES, scratch)
        return Frequencies(
            np.maximum(self.registers, other.registers),
            entries[:count],
            self.error + other.error + error,
            self.buckets + other.buckets,
        )

    def estimate_cardinality(self) -> int:
        """Uses Ertl's estimator (arXiv:1702.01284), which is unbiased at any cardinality."""
        if not self.error:
            return len(self.entries)
        size, nonzero = len(self.registers), self.registers[self.registers > 0]
        zero_ratio = 1 - len(nonzero) / size
        correction = zero_ratio + sum(zero_ratio ** (2**k) * 2 ** (k - 1) for k in range(1, 32))
        weight = size * correction + float(np.sum(0.5 ** nonzero.astype(np.float64)))
        return round(size * size / (2 * math.log(2) * weight))


def _build_sketch(distinct: Counts, field_count: int, bucket_count: int) -> Frequencies:
    entries = np.empty((_MAX_ENTRIES, field_count), np.int64)
    registers = np.empty(1 << REGISTER_BITS, np.uint8)
    buckets = np.empty(bucket_count, np.int64)
    count, error = sketches.update_sketches(*distinct, registers, buckets, entries)
    return Frequencies(registers, entries[:count], error, buckets)
