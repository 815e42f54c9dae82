"""protobuf's wire format: a message is fields, each a varint tag and then a value.

tag = field number << 3 | wire type
VARINT   7 bits per byte, low bits first; the top bit is the continuation bit
LEN      a varint length, then that many bytes: text, a message, or packed numbers
FIXED32, FIXED64
"""

from tfrecast.kernels.jit import compile_helper
from tfrecast.kernels.memory import (
    Array,
    count_leading_zeros,
    count_ones,
    count_trailing_zeros,
    likely,
    load8,
    load64,
    store64,
    uint64,
)

VARINT, FIXED64, LEN, FIXED32 = 0, 1, 2, 5
FIELD_1, FIELD_2, FIELD_3 = (number << 3 | LEN for number in (1, 2, 3))

# A Feature's kind is the number of the field that it sets.
NO_KIND, BYTES_LIST, FLOAT_LIST, INT64_LIST = range(4)
KIND_NAMES = ("no kind", "bytes_list", "float_list", "int64_list")

# No field has this tag and no varint ends at this position.
INVALID = -1

TOP_BITS = 0x8080808080808080 - (1 << 64)
# Multiplying by this gathers the top bits of all eight bytes in the highest byte.
_GATHER_TOP_BITS = 0x0002040810204081
_MAX_VARINT_BYTES = 10


@compile_helper
def read_varint(data: Array, position: int, end: int) -> tuple[int, int]:
    """Returns the value and the next position, which is INVALID if it is truncated or too long."""
    value = shift = 0
    while position < end and shift < 7 * _MAX_VARINT_BYTES:
        byte = load8(data, position)
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
        shift += 7
    return 0, INVALID


@compile_helper
def read_field(data: Array, position: int, end: int) -> tuple[int, int, int]:
    """Returns the tag of the field at `position`, and the start and end of its value."""
    if likely(position + 1 < end):
        tag, size = load8(data, position), load8(data, position + 1)
        if likely((tag | size << 8) & 0x8087 == LEN) and likely(position + 2 + size <= end):
            return tag, position + 2, position + 2 + size
    return _read_long_field(data, position, end)


@compile_helper
def _read_long_field(data: Array, position: int, end: int) -> tuple[int, int, int]:
    tag, start = read_varint(data, position, end)
    size = INVALID
    if start != INVALID:
        wire_type = tag & 7
        if wire_type in (LEN, VARINT):
            value, after = read_varint(data, start, end)
            if after != INVALID:
                start, size = (after, value) if wire_type == LEN else (start, after - start)
        elif wire_type in (FIXED32, FIXED64):
            size = 4 if wire_type == FIXED32 else 8
    if size < 0 or size > end - start:
        return INVALID, end, end
    return tag, start, start + size


@compile_helper
def count_varints(data: Array, start: int, end: int) -> int:
    """Returns the count of packed varints, or INVALID if one is truncated or too long."""
    if likely((start < end) & (end <= start + 8) & (start + 8 <= len(data))):
        last_bytes = (~load64(data, start) & TOP_BITS) << 8 * (8 - (end - start))
        return count_ones(last_bytes) if last_bytes < 0 else INVALID
    count = pending = 0
    while start + 8 <= end:
        last_bytes = ~load64(data, start) & TOP_BITS
        if not last_bytes or pending + (count_trailing_zeros(last_bytes) >> 3) >= _MAX_VARINT_BYTES:
            break
        count += count_ones(last_bytes)
        pending = count_leading_zeros(last_bytes) >> 3
        start += 8
    for position in range(start, end):
        is_last = load8(data, position) < 0x80
        count += is_last
        pending = 0 if is_last else pending + 1
        if pending == _MAX_VARINT_BYTES:
            return INVALID
    return INVALID if pending else count


@compile_helper
def _read_valid_varint(data: Array, start: int, end: int) -> tuple[int, int]:
    """`read_varint` for a well-formed varint, without a branch on its unpredictable length."""
    word = load64(data, start) if likely(start + 8 <= len(data)) else TOP_BITS
    last_bytes = ~word & TOP_BITS
    if not likely(last_bytes != 0):
        return read_varint(data, start, end)
    return _decode_varint(word), start + (count_trailing_zeros(last_bytes) >> 3) + 1


@compile_helper
def _decode_varint(word: int) -> int:
    """Decodes the varint at the start of `word`, which must end within its eight bytes."""
    last_bytes = ~word & TOP_BITS
    word &= last_bytes ^ (last_bytes - 1)
    word = (word & 0x007F007F007F007F) | (word & 0x7F007F007F007F00) >> 1
    word = (word & 0x00003FFF00003FFF) | (word & 0x3FFF00003FFF0000) >> 2
    return (word & 0x000000000FFFFFFF) | (word & 0x0FFFFFFF00000000) >> 4


@compile_helper
def _decode_words(target: Array, start: int, end: int) -> None:
    """Replaces each word with its first varint, in a loop that the compiler vectorizes."""
    for word in range((end - start) >> 3):
        store64(target, start + 8 * word, _decode_varint(load64(target, start + 8 * word)))


@compile_helper
def _has_eight_bit_run(bits: int) -> bool:
    bits &= bits << 1
    bits &= bits << 2
    return bits & bits << 4 != 0


@compile_helper
def unpack_varints(data: Array, start: int, end: int, target: Array, cursor: int) -> int:
    """Writes well-formed packed varints as int64 and returns the position after them."""
    # `last_bytes` marks each byte that ends a varint, so that values have no data dependencies.
    undecoded = cursor
    while start + 72 <= end:
        base, last_bytes = start, 0
        for word in range(8):
            flags = (~load64(data, base + 8 * word) & TOP_BITS) * _GATHER_TOP_BITS
            last_bytes |= (flags >> 56 & 0xFF) << 8 * word
        if _has_eight_bit_run(~last_bytes):
            _decode_words(target, undecoded, cursor)
            while last_bytes:
                store64(target, cursor, _read_valid_varint(data, start, end)[0])
                cursor, start = cursor + 8, base + count_trailing_zeros(last_bytes) + 1
                last_bytes &= last_bytes - 1
            undecoded = cursor
        # Each of these varints fits in a word, so it is copied to `target` now and decoded later.
        while last_bytes:
            store64(target, cursor, load64(data, start))
            cursor, start = cursor + 8, base + count_trailing_zeros(last_bytes) + 1
            last_bytes &= last_bytes - 1
    _decode_words(target, undecoded, cursor)
    while start < end:
        value, start = _read_valid_varint(data, start, end)
        store64(target, cursor, value)
        cursor += 8
    return cursor


@compile_helper
def measure_varint(value: int) -> int:
    # 9/64 is close enough to 1/7 for up to 64 bits.
    return (640 - 9 * count_leading_zeros(value | 1)) >> 6


@compile_helper
def measure_field(size: int) -> int:
    """Returns the byte size of a LEN field with a one-byte tag and a value of `size` bytes."""
    return 1 + measure_varint(size) + size


@compile_helper
def write_varint(target: Array, cursor: int, value: int) -> int:
    while value & ~0x7F:
        target[uint64(cursor)] = value & 0x7F | 0x80
        value = (value >> 7) & 0x01FFFFFFFFFFFFFF
        cursor += 1
    target[uint64(cursor)] = value
    return cursor + 1


@compile_helper
def write_varint_word(target: Array, cursor: int, value: int) -> int:
    """`write_varint` with no branch on the length. It may overwrite the 7 bytes that follow."""
    if not likely((value >> 56 == 0) & (cursor + 8 <= len(target))):
        return write_varint(target, cursor, value)
    size = measure_varint(value)
    word = (value & 0x000000000FFFFFFF) | (value & 0x00FFFFFFF0000000) << 4
    word = (word & 0x00003FFF00003FFF) | (word & 0x0FFFC0000FFFC000) << 2
    word = (word & 0x007F007F007F007F) | (word & 0x3F803F803F803F80) << 1
    store64(target, cursor, word | 0x0080808080808080 >> 64 - 8 * size)
    return cursor + size


@compile_helper
def write_tagged(target: Array, cursor: int, tag: int, value: int) -> int:
    """Writes a VARINT field, or the tag and length prefix of a LEN field."""
    target[uint64(cursor)] = tag
    return write_varint(target, cursor + 1, value)
