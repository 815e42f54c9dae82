"""Finds, verifies and writes the record frames of a TFRecord stream.

| length: 8 | masked CRC of the length: 4 | payload | masked CRC of the payload: 4 |
"""

from typing import NamedTuple

import numpy as np

from tfrecast.kernels.crc import compute_masked_crc
from tfrecast.kernels.jit import compile_helper, compile_kernel
from tfrecast.kernels.memory import Array, allocate_array, load32, load64, store64, store_bytes

LENGTH_BYTES, CRC_BYTES = 8, 4
HEADER_BYTES = LENGTH_BYTES + CRC_BYTES
FRAME_BYTES = HEADER_BYTES + CRC_BYTES


class Frames(NamedTuple):
    """The complete records at the start of a buffer."""

    # The offset of each record's header, followed by the end offset of the last record.
    offsets: Array
    # Whether each payload matches its CRC.
    crc_matches: Array
    # Whether the scan stopped at a header with a CRC mismatch, rather than at an incomplete record.
    has_bad_length: bool


@compile_helper
def _has_valid_crc(data: Array, start: int, end: int) -> bool:
    return compute_masked_crc(data, start, end) == load32(data, end)


@compile_kernel
def _scan_frames(
    data: Array, check_payloads: bool, offsets: Array, matches: Array
) -> tuple[int, bool]:
    count = position = offsets[0] = 0
    while position + HEADER_BYTES <= len(data):
        if not _has_valid_crc(data, position, position + LENGTH_BYTES):
            return count, True
        size = load64(data, position)
        if size < 0 or size > len(data) - position - FRAME_BYTES:
            break
        start = position + HEADER_BYTES
        end = start + size
        matches[count] = not check_payloads or _has_valid_crc(data, start, end)
        count += 1
        position = offsets[count] = end + CRC_BYTES
    return count, False


def scan_frames(data: Array, check_payloads: bool = True) -> Frames:
    """Finds all complete records of `data` in one call. Implements `--reader scan`."""
    capacity = len(data) // FRAME_BYTES
    offsets, matches = allocate_array(capacity + 1, np.int64), allocate_array(capacity, np.bool_)
    count, has_bad_length = _scan_frames(data, check_payloads, offsets, matches)
    return Frames(offsets[: count + 1].copy(), matches[:count].copy(), has_bad_length)


@compile_kernel
def find_header(data: Array, start: int) -> int:
    """Returns the first offset from `start` on that has a length with a matching CRC, or -1."""
    for position in range(start, len(data) - HEADER_BYTES + 1):
        is_plausible = load64(data, position) >> 32 == 0
        if is_plausible and _has_valid_crc(data, position, position + LENGTH_BYTES):
            return position
    return -1


@compile_kernel
def write_frames(data: Array, starts: Array, ends: Array) -> None:
    """Writes the header and the CRC into the bytes reserved around each payload."""
    for record in range(len(starts)):
        start, end = starts[record], ends[record]
        header = start - HEADER_BYTES
        store64(data, header, end - start)
        length_end = header + LENGTH_BYTES
        store_bytes(data, length_end, compute_masked_crc(data, header, length_end), CRC_BYTES)
        store_bytes(data, end, compute_masked_crc(data, start, end), CRC_BYTES)
