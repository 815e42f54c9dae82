"""UTF-8 validation."""

import numpy as np

from tfrecast.kernels.jit import compile_helper, compile_kernel
from tfrecast.kernels.memory import Array, as_bytes, load8, load64
from tfrecast.kernels.wire import TOP_BITS


@compile_helper
def is_utf8(data: Array, position: int, end: int) -> bool:
    while position < end:
        if position + 8 <= end and not load64(data, position) & TOP_BITS:
            position += 8
            continue
        lead = load8(data, position)
        position += 1
        if lead < 0x80:
            continue
        trailing = 1 if lead < 0xE0 else 2 if lead < 0xF0 else 3
        if lead < 0xC2 or lead > 0xF4 or position + trailing > end:
            return False
        # The second byte's range rules out overlong forms, surrogates and values past U+10FFFF.
        low = 0xA0 if lead == 0xE0 else 0x90 if lead == 0xF0 else 0x80
        high = 0x9F if lead == 0xED else 0x8F if lead == 0xF4 else 0xBF
        for _ in range(trailing):
            if not low <= load8(data, position) <= high:
                return False
            low, high = 0x80, 0xBF
            position += 1
    return True


@compile_helper
def is_text(data: Array, start: int, end: int) -> bool:
    """Whether the bytes are UTF-8 with no control character other than tab, LF and CR."""
    # Raw numbers are often valid UTF-8, hence the check for control characters.
    has_control = False
    for position in range(start, end):
        byte = load8(data, position)
        has_control |= (byte < 0x20) & (byte != 9) & (byte != 10) & (byte != 13)
    return not has_control and is_utf8(data, start, end)


@compile_kernel
def _find_invalid(data: Array, offsets: Array, invalid: Array) -> int:
    top_bits = 0
    for position in range(len(data)):
        top_bits |= load8(data, position)
    count = 0
    if top_bits & 0x80:
        for index in range(len(invalid)):
            if not is_utf8(data, offsets[index], offsets[index + 1]):
                invalid[count] = index
                count += 1
    return count


def find_invalid_utf8(data: Array, offsets: Array) -> Array:
    """Returns the indexes of the strings that are not valid UTF-8, each validated separately."""
    invalid = np.empty(len(offsets) - 1, np.int64)
    return invalid[: _find_invalid(as_bytes(data), offsets, invalid)]


@compile_kernel
def is_text_value(value: Array) -> bool:
    return is_text(value, 0, len(value))
