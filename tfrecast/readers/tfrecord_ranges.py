"""Finds the record boundaries of an uncompressed file by scanning its record headers.

A payload can contain well-formed TFRecords, so a valid header does not imply a boundary. Every
scan starts at offset 0 or at a known boundary. The caller must verify speculative boundaries.
"""

from collections.abc import Iterator
from itertools import zip_longest
from typing import BinaryIO

import numpy as np

from tfrecast.kernels.framing import FRAME_BYTES, HEADER_BYTES, find_header, scan_frames
from tfrecast.kernels.memory import Array, allocate_array, as_bytes
from tfrecast.limits import MAX_RECORD_BYTES
from tfrecast.readers.base import FileRange, RecordMap
from tfrecast.readers.compression import detect_compression
from tfrecast.readers.discovery import InputFile
from tfrecast.readers.tfrecord_blocks import get_declared_size

# After a record larger than this fraction of a window, seeking over the next is likely faster too.
_SEEK_THRESHOLD_RATIO = 1 / 32


def _read_window(file: BinaryIO, position: int, buffer: Array) -> Array:
    file.seek(position)
    return as_bytes(buffer[: file.readinto(buffer.data)])  # type: ignore[attr-defined]


def _scan_record_ends(file: BinaryIO, position: int, max_window: int) -> Iterator[Array]:
    """Yields arrays of the declared end offsets of records, from `position` to any damage."""
    buffer, window = allocate_array(max_window), max_window
    while True:
        data = _read_window(file, position, buffer[:window])
        frames = scan_frames(data, check_payloads=False)
        tail, ends = data[frames.offsets[-1] :], position + frames.offsets[1:]
        length = get_declared_size(tail)
        if length is not None and not frames.has_bad_length and length <= MAX_RECORD_BYTES:
            ends = np.append(ends, position + int(frames.offsets[-1]) + FRAME_BYTES + length)
            window = HEADER_BYTES if length > max_window * _SEEK_THRESHOLD_RATIO else max_window
        if not len(ends):
            return
        yield ends
        position = int(ends[-1])


def split_file(
    stream: BinaryIO, file: InputFile, offsets: list[int], window: int
) -> list[FileRange]:
    """Splits at the first boundary at or after each offset. The last range has any damage."""
    path, ranges, index, split_count = file.path, [FileRange(file.path)], 0, 0
    if detect_compression(stream, path) != "none":
        return ranges
    for ends in _scan_record_ends(stream, 0, window):
        while split_count < len(offsets) and offsets[split_count] <= ends[-1]:
            end_index = int(np.searchsorted(ends, offsets[split_count]))
            position, split_count = int(ends[end_index]), split_count + 1
            if ranges[-1].start < position < file.size:
                following = FileRange(path, position, first_record=index + end_index + 1)
                ranges[-1:] = ranges[-1]._replace(end=position), following
        if split_count == len(offsets):
            break
        index += len(ends)
    return ranges


def split_file_speculatively(
    stream: BinaryIO, file: InputFile, offsets: list[int], window: int
) -> list[FileRange]:
    """Reads only around `offsets`, and nearly always finds the boundaries of `split_file`."""
    first = next(_scan_record_ends(stream, 0, HEADER_BYTES), None)
    # Falls back to a full scan if speculation already fails on the first record.
    if first is None or _find_speculative_boundary(stream, 1, window) != first[0]:
        return split_file(stream, file, offsets, window)
    candidates = (_find_speculative_boundary(stream, offset, window) for offset in offsets)
    starts = sorted({0, *filter(None, candidates)})
    bounds = zip_longest(starts, starts[1:])
    return [FileRange(file.path, a, b, is_speculative=len(starts) > 1) for a, b in bounds]


def _find_speculative_boundary(file: BinaryIO, position: int, window: int) -> int | None:
    """Returns the first header whose successors are valid to the window's end; few nested are."""
    buffer = allocate_array(window)
    while len(data := _read_window(file, position, buffer)) >= HEADER_BYTES:
        start = 0
        while (start := find_header(data, start)) >= 0:
            frames = scan_frames(data[start:], check_payloads=False)
            if not frames.has_bad_length:
                return position + start
            start += int(frames.offsets[-1])
        position += len(data) - HEADER_BYTES + 1
    return None


def map_records(stream: BinaryIO, file: InputFile, spacing: int, window: int) -> RecordMap | None:
    """Returns an entry about every `spacing` bytes, or None for a compressed or damaged file."""
    if detect_compression(stream, file.path) != "none":
        return None
    record_map, index, position = RecordMap([0], [0]), 0, 0
    for ends in _scan_record_ends(stream, 0, window):
        position, index = int(ends[-1]), index + len(ends)
        if position >= min(record_map.offsets[-1] + spacing, file.size):
            record_map.indexes.append(index)
            record_map.offsets.append(position)
        if position >= file.size:
            break
    return record_map if position == file.size else None


def skip_records(stream: BinaryIO, file_range: FileRange, window: int) -> FileRange:
    """Returns `file_range` with its start advanced by `skip_count` records."""
    count, first_record = file_range.skip_count, file_range.first_record + file_range.skip_count
    for ends in _scan_record_ends(stream, file_range.start, window):
        if count <= len(ends):
            start = int(ends[count - 1])
            return file_range._replace(start=start, first_record=first_record, skip_count=0)
        count -= len(ends)
    # The file has changed since it was mapped, which the checks before the commit detect.
    return file_range
