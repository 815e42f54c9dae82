"""Kernels for the sketches in tfrecast/validation. counting.py defines their words and counts."""

import numpy as np

from tfrecast.kernels.counting import FLOAT, MIN_WORD, UNSIGNED, clear_array, flip_negative
from tfrecast.kernels.hashing import mix_bits
from tfrecast.kernels.jit import compile_helper, compile_kernel
from tfrecast.kernels.memory import Array, copy_bytes, count_leading_zeros, int64, uint64

WORD_BITS = 64
REGISTER_BITS = 11
# The fields of a frequent-value entry. An entry for text also has its size and its first bytes.
WORD, CREDIT, OBSERVED, SIZE, PREFIX = range(5)
# Masks the high half of a float64's significand, whose product with a count is exact.
_HIGH_BITS_MASK = -(1 << 27)


@compile_helper
def _find_median(words: Array, counts: Array) -> tuple[int, int]:
    """Returns the median word and the total count."""
    total = 0
    for item in range(len(counts)):
        total += counts[item]
    item, cumulative = 0, counts[0]
    while 2 * cumulative < total:
        item += 1
        cumulative += counts[item]
    return words[item], total


@compile_kernel
def sum_integers(words: Array, counts: Array) -> tuple[int, int, int, int, float]:
    """Returns the count, median, sums of high and low 32 bits, and sum of squared deviations."""
    median, total = _find_median(words, counts)
    high, low, squares = 0, 0, 0.0
    for item in range(len(words)):
        word, count = words[item], counts[item]
        high += (word >> 32) * count
        low += (word & 0xFFFFFFFF) * count
        deviation = np.float64(uint64(max(word, median)) - uint64(min(word, median)))
        squares += deviation * deviation * count
    return total, median, high, low, squares


@compile_helper
def _as_float(bits: int) -> float:
    return np.int64(bits).view(np.float64)


@compile_helper
def _add_compensated(total: float, error: float, term: float) -> tuple[float, float]:
    """Knuth's TwoSum. Returns the rounded sum and the accumulated rounding error."""
    rounded = total + term
    added = rounded - total
    return rounded, error + ((total - (rounded - added)) + (term - added))


@compile_kernel
def sum_floats(words: Array, counts: Array, scale: float) -> tuple:
    """Returns the count, median, partial sums and squared deviations of values times `scale`."""
    word, total = _find_median(words, counts)
    median = _as_float(flip_negative(word)) * scale
    high = high_error = low = low_error = squares = 0.0
    for item in range(len(words)):
        bits, count = flip_negative(words[item]), np.float64(counts[item])
        value, leading = _as_float(bits) * scale, _as_float(bits & _HIGH_BITS_MASK) * scale
        high, high_error = _add_compensated(high, high_error, leading * count)
        low, low_error = _add_compensated(low, low_error, (value - leading) * count)
        squares += (value - median) * (value - median) * count
    return total, median, (high, high_error, low, low_error), squares


@compile_helper
def _count_unused_bits(word: int, kind: int) -> int:
    """An integer's leading zeros are not significant, so small integers get separate bins."""
    if kind == FLOAT:
        return 0
    return count_leading_zeros(word ^ (MIN_WORD if kind == UNSIGNED else word >> 63))


@compile_helper
def _get_bin_mask(word: int, kind: int, level: int) -> int:
    """Returns a mask of the bits that may differ between the words of one bin."""
    return (1 << max(level - _count_unused_bits(word, kind), 0)) - 1


@compile_kernel
def fill_bin_ends(starts: Array, kind: int, level: int, ends: Array) -> None:
    for item in range(len(starts)):
        ends[item] = starts[item] | _get_bin_mask(starts[item], kind, level)


@compile_helper
def _find_finest_level(words: Array, kind: int, level: int, max_bins: int, joins: Array) -> int:
    """`joins` is scratch space: for each level, the adjacent words that first share a bin there."""
    clear_array(joins)
    for item in range(1, len(words)):
        differing = WORD_BITS - count_leading_zeros(words[item] ^ words[item - 1])
        join = differing + _count_unused_bits(words[item], kind) if differing else 0
        joins[uint64(min(join, WORD_BITS))] += 1
    bins = len(words)
    for finer in range(WORD_BITS):
        bins -= joins[finer]
        if finer >= level and bins <= max_bins:
            break
    return finer


@compile_kernel
def fill_bins(words: Array, counts: Array, kind: int, level: int, bins: Array) -> tuple[int, int]:
    """Bins the ascending `words`. Returns the level used, at least `level`, and the bin count.

    `bins` has three rows: starts, counts and scratch space.
    """
    starts, totals = bins[0], bins[1]
    level = _find_finest_level(words, kind, level, len(starts), bins[2])
    last, total, previous = -1, 0, 0
    for item in range(len(words)):
        start = words[item] & ~_get_bin_mask(words[item], kind, level)
        is_new = (start != previous) | (item == 0)
        last, total, previous = last + is_new, counts[item] + (0 if is_new else total), start
        starts[uint64(last)], totals[uint64(last)] = start, total
    return level, last + 1


@compile_kernel
def merge_sorted(first: Array, second: Array, merged: Array) -> None:
    """Each argument has a row of ascending words and a row of counts."""
    left, right, left_count, right_count = 0, 0, first.shape[1], second.shape[1]
    for item in range(merged.shape[1]):
        if right == right_count or (left < left_count and first[0, left] < second[0, right]):
            merged[0, item], merged[1, item] = first[0, left], first[1, left]
            left += 1
        else:
            merged[0, item], merged[1, item] = second[0, right], second[1, right]
            right += 1


@compile_helper
def _find_threshold(counts: Array, size: int, capacity: int) -> int:
    """Returns the minimum count that at most `capacity` of `counts[:size]` exceed."""
    low = high = 0
    for item in range(uint64(size if size > capacity else 0)):
        high = max(high, counts[item])
    while low < high:
        # Thresholds are usually small, so the search is biased toward `low`.
        middle, greater = min((low + high) // 2, 2 * low + 1), 0
        for item in range(uint64(size)):
            greater += counts[item] > middle
        low, high = (middle + 1, high) if greater > capacity else (low, middle)
    return low


@compile_kernel
def update_sketches(
    words: Array, counts: Array, registers: Array, buckets: Array, entries: Array
) -> tuple:
    """Fills HyperLogLog `registers`, `buckets` and `entries`. Returns entry count and threshold.

    If `entries` has a SIZE field, it receives the word's index, for `fill_prefixes`.
    """
    clear_array(registers)
    clear_array(buckets)
    threshold, entry_count = _find_threshold(counts, len(counts), len(entries)), 0
    for item in range(uint64(len(words))):
        word, count = words[item], counts[item]
        # Mixed twice, because one round maps 0 to 0.
        hashed = int64(mix_bits(mix_bits(uint64(word)) + uint64(1)))
        register = uint64(hashed & ((1 << REGISTER_BITS) - 1))
        registers[register] = max(registers[register], count_leading_zeros(hashed) + 1)
        if len(buckets):
            buckets[uint64(hashed & (len(buckets) - 1))] += count
        if count > threshold:
            entries[entry_count, WORD], entries[entry_count, OBSERVED] = word, count
            entries[entry_count, CREDIT] = count - threshold
            if entries.shape[1] > SIZE:
                entries[entry_count, SIZE] = item
            entry_count += 1
    return entry_count, threshold


@compile_kernel
def fill_prefixes(
    data: Array, offsets: Array, items: Array, entries: Array, entry_bytes: Array
) -> None:
    for entry in range(len(entries)):
        item, prefix = items[entries[entry, SIZE]], entry_bytes[entry, 8 * PREFIX :]
        entries[entry, SIZE] = size = offsets[item + 1] - offsets[item]
        clear_array(prefix)
        copy_bytes(prefix, 0, data, int64(offsets[item]), min(size, len(prefix)))


@compile_helper
def _move_entry(entries: Array, target: int, source: int) -> None:
    for field in range(entries.shape[1]):
        entries[target, field] = entries[source, field]


@compile_kernel
def merge_frequent(entries: Array, first: int, capacity: int, keys: Array) -> tuple[int, int]:
    """Merges `entries[:first]` with the rest in place. Returns the entry count and threshold."""
    for entry in range(first):
        keys[entry] = entries[entry, WORD]
    size = first
    for entry in range(first, len(entries)):
        word, match = entries[entry, WORD], 0
        for candidate in range(uint64(first)):
            match += int64(candidate) + 1 if keys[candidate] == word else 0
        if match:
            entries[match - 1, CREDIT] += entries[entry, CREDIT]
            entries[match - 1, OBSERVED] += entries[entry, OBSERVED]
        else:
            _move_entry(entries, size, entry)
            size += 1
    for entry in range(size):
        keys[entry] = entries[entry, CREDIT]
    threshold, entry_count = _find_threshold(keys, size, capacity), 0
    for entry in range(size):
        if keys[entry] > threshold:
            _move_entry(entries, entry_count, entry)
            entries[entry_count, CREDIT] -= threshold
            entry_count += 1
    return entry_count, threshold
