"""Computes the distinct values of a block and their counts, which are the input of the sketches.

Each value is mapped to an int64 word. For numbers the mapping preserves order:

    signed integer      itself
    uint64              itself - 2**63
    float               its bits as a float64, with all but the sign inverted if it is negative
    text                a hash
"""

from typing import NamedTuple

import numpy as np

from tfrecast.kernels.hashing import as_mask, as_read_only, hash_texts, mix_bits
from tfrecast.kernels.jit import compile_helper, compile_kernel
from tfrecast.kernels.memory import Array, int64, load8, uint64

SIGNED, UNSIGNED, FLOAT = range(3)
MIN_WORD, MAX_WORD = -(2**63), 2**63 - 1
# Counting sort is faster than `np.sort` up to this many slots per value.
_SLOTS_PER_VALUE = 4
_MAX_SLOTS = 1 << 21


class Counts(NamedTuple):
    words: Array
    counts: Array


class TextCounts(NamedTuple):
    distinct: Counts
    # For each distinct word, the index of a string with that hash.
    items: Array
    # The byte length of every present string.
    sizes: Array


@compile_helper
def flip_negative(bits: int) -> int:
    """Converts a float's bits to its word. The conversion is its own inverse."""
    return bits ^ ((bits >> 63) & MAX_WORD)


@compile_helper
def clear_array(array: Array) -> None:
    """Zeroes `array`. `np.zeros` releases the GIL, which costs more than zeroing a small array."""
    for item in range(uint64(len(array))):
        array[item] = 0


@compile_kernel
def _find_bounds(values: Array) -> tuple[int, int]:
    low = high = values[0]
    for item in range(uint64(len(values))):
        low, high = min(low, values[item]), max(high, values[item])
    return int64(low), int64(high)


@compile_kernel
def _count_in_slots(values: Array, low: int, slots: Array, words: Array, counts: Array) -> int:
    clear_array(slots)
    for item in range(uint64(len(values))):
        slots[uint64(int64(values[item]) - low)] += 1
    distinct = 0
    for slot in range(len(slots)):
        # The last slot is nonzero, so this unconditional write is always in bounds.
        words[uint64(distinct)], counts[uint64(distinct)] = low + slot, slots[slot]
        distinct += slots[slot] != 0
    return distinct


@compile_kernel
def _count_runs(ascending: Array, is_float: bool, words: Array, counts: Array) -> int:
    last, run_length, previous = -1, 0, 0
    for item in range(len(ascending)):
        if is_float:
            # Adding 0 turns -0.0 into 0.0.
            bits = np.float64(np.float64(ascending[item]) + 0.0).view(np.int64)
            word = flip_negative(int64(bits))
        else:
            word = int64(ascending[item])
        is_new = (word != previous) | (item == 0)
        last, run_length, previous = last + is_new, 1 if is_new else run_length + 1, word
        words[uint64(last)], counts[uint64(last)] = word, run_length
    return last + 1


def count_sorted(ascending: Array) -> Counts:
    """Counts `ascending`, which must contain finite floats or integers in the int64 range."""
    words, counts = np.empty(len(ascending), np.int64), np.empty(len(ascending), np.int64)
    distinct = _count_runs(ascending, ascending.dtype.kind == "f", words, counts)
    return Counts(words[:distinct], counts[:distinct])


def count_integers(values: Array) -> Counts:
    """Returns the counts in ascending order of word. `values` must not be empty."""
    if values.dtype == np.uint64:
        values = values.view(np.int64) ^ MIN_WORD
    values = as_read_only(values)
    low, high = _find_bounds(values)
    slot_count = high - low + 1
    if slot_count > min(_SLOTS_PER_VALUE * len(values), _MAX_SLOTS):
        return count_sorted(np.sort(values))
    capacity = min(slot_count, len(values))
    words, counts = np.empty(capacity, np.int64), np.empty(capacity, np.int64)
    distinct = _count_in_slots(values, low, np.empty(slot_count, np.uint32), words, counts)
    return Counts(words[:distinct], counts[:distinct])


@compile_kernel
def _count_texts(hashes: Array, offsets: Array, present: Array, slots: Array, out: Array) -> tuple:
    """Each of `slots` is 0 if empty, else 1 + the index of its word among the distinct words."""
    words, counts, items, sizes = out[0], out[1], out[2], out[3]
    clear_array(slots)
    distinct, size_count, mask = 0, 0, uint64(len(slots) - 1)
    for item in range(len(hashes)):
        if len(present) and not present[item]:
            continue
        sizes[uint64(size_count)] = offsets[item + 1] - offsets[item]
        size_count += 1
        word = hashes[item]
        slot = mix_bits(uint64(word)) & mask
        while slots[slot] and words[uint64(slots[slot] - 1)] != word:
            slot = (slot + uint64(1)) & mask
        if slots[slot]:
            counts[uint64(slots[slot] - 1)] += 1
        else:
            words[distinct], counts[distinct], items[distinct] = word, 1, item
            distinct += 1
            slots[slot] = distinct
    return distinct, size_count


def count_texts(data: Array, offsets: Array, present: Array | None) -> TextCounts:
    """Returns the counts in order of first occurrence."""
    hashes = hash_texts(data, offsets)
    slots = np.empty(2 << len(hashes).bit_length(), np.int32)
    out = np.empty((4, len(hashes)), np.int64)
    distinct, size_count = _count_texts(hashes, offsets, as_mask(present), slots, out)
    words, counts, items = out[:3, :distinct]
    return TextCounts(Counts(words, counts), items, out[3, :size_count])


@compile_helper
def _is_less(data: Array, offsets: Array, first: int, second: int) -> bool:
    left, right = int64(offsets[first]), int64(offsets[second])
    left_size, right_size = offsets[first + 1] - left, offsets[second + 1] - right
    for byte in range(min(left_size, right_size)):
        left_byte, right_byte = load8(data, left + byte), load8(data, right + byte)
        if left_byte != right_byte:
            return left_byte < right_byte
    return left_size < right_size


@compile_kernel
def _find_text_bounds(data: Array, offsets: Array, items: Array) -> tuple[int, int]:
    low = high = items[0]
    for index in range(1, len(items)):
        if _is_less(data, offsets, items[index], low):
            low = items[index]
        elif _is_less(data, offsets, high, items[index]):
            high = items[index]
    return low, high


def find_text_bounds(data: Array, offsets: Array, items: Array, max_length: int) -> list[bytes]:
    """Returns the first `max_length` bytes of the minimum and maximum string among `items`."""
    bounds = _find_text_bounds(data, offsets, items)
    return [data[offsets[item] : offsets[item + 1]][:max_length].tobytes() for item in bounds]
