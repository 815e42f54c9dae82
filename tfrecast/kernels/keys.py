"""A hash table that assigns indexes to feature keys, in order of first occurrence."""

from typing import NamedTuple

import numpy as np

from tfrecast.kernels.jit import compile_helper
from tfrecast.kernels.memory import Array, copy_bytes, int64, likely, load8, load64, uint64

TABLE_FULL = -1
_EMPTY = -1
_MIX = 0x9E3779B97F4A7C15 - (1 << 64)

KEY = np.dtype(
    [
        ("hash", np.int64),
        ("start", np.int64),
        ("size", np.int64),
        # A feature and a feature list may have the same name.
        ("is_list", np.int64),
        # Totals over the current block, which bound the size of the key's column.
        ("cells", np.int64),
        ("values", np.int64),
        ("bytes", np.int64),
    ]
)


class KeyTable(NamedTuple):
    slots: Array
    keys: Array
    text: Array
    # The number of keys, and of bytes of `text`, in use.
    used: Array

    @staticmethod
    def from_capacity(capacity: int, text_bytes: int) -> KeyTable:
        """`capacity` must be a power of two."""
        # A low load factor keeps collisions, and therefore branch mispredictions, rare.
        slots = np.full(16 * capacity, _EMPTY, np.int32)
        text = np.empty(text_bytes + 8, np.uint8)
        return KeyTable(slots, np.zeros(capacity, KEY), text, np.zeros(2, np.int64))

    def get_name(self, key: int) -> bytes:
        start, size = self.keys[key].item()[1:3]
        return self.text[start : start + size].tobytes()


@compile_helper
def _load_word(data: Array, position: int, end: int) -> int:
    """Loads 8 bytes at `position`; those at or after `end` are zero."""
    if likely(position + 8 <= len(data)):
        return load64(data, position) & ~(-256 << 8 * (min(end - position, 8) - 1))
    word = 0
    for byte in range(end - position):
        word |= load8(data, position + byte) << 8 * byte
    return word


@compile_helper
def _mix_bits(word: int) -> int:
    word *= _MIX
    return word ^ ((word >> 32) & 0xFFFFFFFF)


@compile_helper
def find_key(table: KeyTable, data: Array, start: int, end: int, is_list: int) -> int:
    """Returns the index of the key `data[start:end]`, inserting it if new, or TABLE_FULL."""
    size = end - start
    digest, position = 0, start
    while position < end:
        digest = _mix_bits(digest ^ _load_word(data, position, end))
        position += 8
    mask = len(table.slots) - 1
    slot = ((digest * _MIX) >> 32) & mask
    while True:
        index = int64(table.slots[uint64(slot)])
        if not likely(index != _EMPTY):
            break
        key = table.keys[uint64(index)]
        if likely((key["hash"] == digest) & (key["size"] == size) & (key["is_list"] == is_list)):
            # `_mix_bits` is invertible, so the hash and the other words determine the first word.
            differs, offset = 0, 8
            while offset < size:
                stored = _load_word(table.text, key["start"] + offset, key["start"] + size)
                differs |= stored ^ _load_word(data, start + offset, end)
                offset += 8
            if likely(differs == 0):
                return index
        slot = (slot + 1) & mask
    index, text_start = table.used[0], table.used[1]
    if index == len(table.keys) or text_start + size > len(table.text):
        return TABLE_FULL
    key = table.keys[index]
    key["hash"], key["start"], key["size"], key["is_list"] = digest, text_start, size, is_list
    table.used[0], table.used[1] = index + 1, copy_bytes(table.text, text_start, data, start, size)
    table.slots[slot] = index
    return index
