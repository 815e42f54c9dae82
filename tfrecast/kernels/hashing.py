"""The split hash. docs/splits-and-partitions.md specifies it, and it must never change.

Each value is mapped to a 64-bit word, and a row's total is the sum of one term per word:

    mix(word + column key + position * STEP)        positions count from 1 in each row and column

The terms have no data dependencies, so the loops vectorize.
"""

import numpy as np

from tfrecast.kernels.jit import compile_helper, compile_kernel
from tfrecast.kernels.memory import Array, as_bytes, int64, load8, load64, uint64

# SplitMix64's constants.
_STEP = np.uint64(0x9E3779B97F4A7C15)
_FIRST_FACTOR = np.uint64(0xBF58476D1CE4E5B9)
_SECOND_FACTOR = np.uint64(0x94D049BB133111EB)
_QUIET_NAN = np.uint64(0x7FF8000000000000)
_WORD_BYTES = 8
_ALL_PRESENT = np.empty(0, np.bool_)


@compile_helper
def mix_bits(word: np.uint64) -> np.uint64:
    word = (word ^ (word >> uint64(30))) * _FIRST_FACTOR
    word = (word ^ (word >> uint64(27))) * _SECOND_FACTOR
    return word ^ (word >> uint64(31))


@compile_helper
def _to_word(value: float, is_float: bool) -> np.uint64:
    if not is_float:
        return uint64(int64(value))
    # Adding 0 turns -0.0 into 0.0.
    bits = np.float64(np.float64(value) + 0.0).view(np.uint64)
    return bits if value == value else _QUIET_NAN


@compile_kernel
def _add_scalars(
    totals: Array, values: Array, is_float: bool, present: Array, key: np.uint64
) -> None:
    for row in range(len(totals)):
        if not len(present) or present[row]:
            totals[row] += mix_bits(_to_word(values[row], is_float) + key + _STEP)


@compile_kernel
def _add_lists(
    totals: Array, values: Array, is_float: bool, offsets: Array, key: np.uint64
) -> None:
    for row in range(len(totals)):
        total, salt = uint64(0), key
        for item in range(uint64(offsets[row]), uint64(offsets[row + 1])):
            salt += _STEP
            total += mix_bits(_to_word(values[item], is_float) + salt)
        totals[row] += total


@compile_helper
def _load_tail(data: Array, position: int, count: int) -> int:
    """Loads `count` bytes, fewer than 8, as a little-endian integer."""
    if position + _WORD_BYTES <= len(data):
        return load64(data, position) & ((1 << 8 * count) - 1)
    word = 0
    for byte in range(count):
        word |= load8(data, position + byte) << 8 * byte
    return word


@compile_kernel
def _hash_texts(data: Array, offsets: Array, words: Array) -> None:
    for item in range(len(words)):
        start = int64(offsets[item])
        size = offsets[item + 1] - start
        total, salt, tail_size = uint64(size), _STEP, size % _WORD_BYTES
        for chunk in range(size // _WORD_BYTES):
            total += mix_bits(uint64(load64(data, start + chunk * _WORD_BYTES)) + salt)
            salt += _STEP
        if tail_size:
            total += mix_bits(uint64(_load_tail(data, start + size - tail_size, tail_size)) + salt)
        words[item] = total


@compile_kernel
def finalize_hashes(totals: Array, seed: np.uint64) -> None:
    """Converts `totals` to hashes in place."""
    salt = mix_bits(seed + _STEP)
    for row in range(len(totals)):
        totals[row] = mix_bits(totals[row] + salt)


def as_read_only(array: Array) -> Array:
    """Returns `array` as contiguous and read-only, so that a kernel compiles once per dtype."""
    return as_bytes(np.ascontiguousarray(array)).view(array.dtype)


def as_mask(present: Array | None) -> Array:
    """Returns `present` as a kernel argument, in which an empty mask means all are present."""
    return as_read_only(_ALL_PRESENT if present is None else present)


def hash_texts(data: Array, offsets: Array) -> Array:
    """Returns an int64 hash for each string."""
    words = np.empty(len(offsets) - 1, np.int64)
    _hash_texts(as_bytes(data), as_read_only(offsets), words)
    return words


def add_scalars(totals: Array, values: Array, present: Array | None, key: np.uint64) -> None:
    """Adds the term of each row's scalar to `totals`, for the rows that are `present`."""
    _add_scalars(totals, as_read_only(values), values.dtype.kind == "f", as_mask(present), key)


def add_lists(totals: Array, values: Array, offsets: Array, key: np.uint64) -> None:
    """Adds the terms of `values[offsets[row] : offsets[row + 1]]` to `totals[row]`."""
    _add_lists(totals, as_read_only(values), values.dtype.kind == "f", as_read_only(offsets), key)
