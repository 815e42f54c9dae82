"""Reads and writes TFRecord files a block at a time, with both CRCs of every record.

This is faster than Beam's reader, and avoids importing TensorFlow, which takes seconds.
"""

import itertools
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import google_crc32c
import numpy as np
from isal import igzip

BLOCK_BYTES = 2 << 20
_HEADER_BYTES = 12  # The length and its CRC.
_FRAME_BYTES = 16  # The header and the payload's CRC.
_LENGTH = struct.Struct("<Q")


class FileRange(NamedTuple):
    """A file, or a byte range of complete records in an uncompressed file."""

    path: Path
    start: int = 0
    stop: int | None = None


def open_file(path: Path, mode: str) -> BinaryIO:
    return igzip.open(path, mode) if path.suffix == ".gz" else open(path, mode)


def read_batches(
    ranges: Iterable[FileRange], block_bytes: int = BLOCK_BYTES
) -> Iterator[list[bytes]]:
    """Yields CRC-checked records in batches of about `block_bytes`. A batch may span files."""
    block = b""
    for file_range in ranges:
        for chunk in _read_chunks(file_range, block_bytes):
            block += chunk
            if len(block) >= block_bytes:
                records, block = _parse_frames(block)
                if records:
                    yield records
    records, block = _parse_frames(block)
    if block:
        raise ValueError("the last record is truncated")
    if records:
        yield records


def read_records(path: Path) -> Iterator[bytes]:
    return itertools.chain.from_iterable(read_batches([FileRange(path)]))


def split_file(path: Path, range_bytes: int) -> Iterator[FileRange]:
    """Scans the headers, and lazily yields ranges of about `range_bytes`."""
    start = position = 0
    with open(path, "rb", buffering=BLOCK_BYTES) as file:
        while header := file.read(_LENGTH.size):
            if position - start >= range_bytes:
                yield FileRange(path, start, position)
                start = position
            position = file.seek(position + _LENGTH.unpack(header)[0] + _FRAME_BYTES)
    yield FileRange(path, start, position)


def frame_records(records: list[bytes]) -> bytes:
    """Returns `records` in TFRecord framing."""
    lengths = _get_lengths(records)
    headers = np.rec.fromarrays([lengths, _compute_length_crcs(lengths)], formats="<u8,<u4")
    parts = [b""] * (3 * len(records))
    parts[0::3] = headers.view(np.ndarray).view("V12").tolist()
    parts[1::3] = records
    parts[2::3] = _compute_masked_crcs(records).view("V4").tolist()
    return b"".join(parts)


def _read_chunks(file_range: FileRange, size: int) -> Iterator[bytes]:
    with open_file(file_range.path, "rb") as file:
        file.seek(file_range.start)
        stop = file_range.stop
        while chunk := file.read(size if stop is None else min(size, stop - file.tell())):
            yield chunk


def _parse_frames(block: bytes) -> tuple[list[bytes], bytes]:
    """Returns the complete records in `block`, and the remaining bytes."""
    records = []
    position, last_start, unpack = 0, len(block) - _FRAME_BYTES, _LENGTH.unpack_from
    while position <= last_start and (end := position + unpack(block, position)[0]) <= last_start:
        records.append(block[position + _HEADER_BYTES : end + _HEADER_BYTES])
        position = end + _FRAME_BYTES
    if records:
        _check_crcs(block, records)
    return records, block[position:]


def _check_crcs(block: bytes, records: list[bytes]) -> None:
    lengths = _get_lengths(records)
    ends = np.cumsum(lengths + _FRAME_BYTES)
    word_at = np.ndarray(len(block) - 3, "<u4", block, strides=1)
    if not (
        np.array_equal(word_at[ends - lengths - 8], _compute_length_crcs(lengths))
        and np.array_equal(word_at[ends - 4], _compute_masked_crcs(records))
    ):
        raise ValueError("a record fails its CRC")


def _get_lengths(records: list[bytes]) -> np.ndarray:
    return np.fromiter(map(len, records), np.int64, len(records))


def _compute_length_crcs(lengths: np.ndarray) -> np.ndarray:
    distinct, index = np.unique(lengths, return_inverse=True)
    return _compute_masked_crcs([_LENGTH.pack(length) for length in distinct.tolist()])[index]


def _compute_masked_crcs(values: list[bytes]) -> np.ndarray:
    crcs = np.fromiter(map(google_crc32c.value, values), "<u4", len(values))
    return (crcs >> 15 | crcs << 17) + np.uint32(0xA282EAD8)
