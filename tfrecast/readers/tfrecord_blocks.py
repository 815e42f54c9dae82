"""Reads TFRecord files as blocks of records with their source locations.

Both readers are passed in as a `Framer`, so they produce the same blocks and the same errors.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import BinaryIO, NamedTuple

import numpy as np

from tfrecast.codec.decoder import DecoderCache
from tfrecast.codec.flat_column import FlatColumn, find_ranges
from tfrecast.codec.records import Records
from tfrecast.codec.rows import RecordLocations
from tfrecast.codec.validation_result import Reason, ValidationResult, make_violation
from tfrecast.errors import DataError
from tfrecast.kernels.framing import CRC_BYTES, FRAME_BYTES, HEADER_BYTES, LENGTH_BYTES, Frames
from tfrecast.kernels.memory import Array, allocate_array, as_bytes
from tfrecast.limits import MAX_RECORD_BYTES
from tfrecast.readers import damage
from tfrecast.readers.base import FileRange, FileSummary, ReadLog
from tfrecast.readers.compression import Decompressor, detect_compression
from tfrecast.readers.format_detection import (
    SNIFF_BYTES,
    detect_other_format,
    make_not_tfrecord_error,
)
from tfrecast.schema.schema import Schema

Framer = Callable[[Array], Frames]


class _Segment(NamedTuple):
    """Records that are contiguous both in a block and in a file."""

    path: str
    first_record: int
    file_offset: int
    block_offset: int
    frames: Frames


_BAD_CHECKSUM_MESSAGE = (
    "the record fails its CRC, so its bytes changed after it was written",
    "copy or write the file again, or reject such records with --max_rejects",
)


class TFRecordBlock:
    def __init__(self, data: Array, segments: list[_Segment], decoders: DecoderCache) -> None:
        self._segments, self._decoders = segments, decoders
        starts = np.concatenate([s.frames.offsets[:-1] + s.block_offset for s in segments])
        ends = np.append(starts[1:], len(data))
        self._records = Records(as_bytes(data), starts + HEADER_BYTES, ends - CRC_BYTES)
        self._intact = np.concatenate([segment.frames.crc_matches for segment in segments])

    def __len__(self) -> int:
        return len(self._records)

    def get_raw_records(self, rows: Array) -> Records:
        return self._records.select_rows(rows)

    def get_examples(self, rows: Array, validation: ValidationResult) -> Records | None:
        if len(corrupt := np.flatnonzero(~self._intact[rows])):
            violation = make_violation(None, Reason.BAD_CHECKSUM, corrupt, _BAD_CHECKSUM_MESSAGE)
            validation.violations.append(violation)
            return None
        return self.get_raw_records(rows)

    def decode_columns(
        self, rows: Array, schema: Schema, validation: ValidationResult
    ) -> list[FlatColumn] | None:
        if (records := self.get_examples(rows, validation)) is None:
            return None
        return self._decoders.get_decoder(schema).decode_records(records, validation)

    def get_locations(self, rows: Array) -> RecordLocations:
        first_rows = np.cumsum([0, *(len(s.frames.crc_matches) for s in self._segments)])
        segment_indexes = find_ranges(first_rows, rows)
        paths, first_records, file_offsets, block_offsets, _ = zip(*self._segments, strict=True)
        shifts = np.subtract(file_offsets, block_offsets) - HEADER_BYTES
        return RecordLocations(
            np.array(paths, object)[segment_indexes],
            np.array(first_records)[segment_indexes] + rows - first_rows[segment_indexes],
            self._records.starts[rows] + shifts[segment_indexes],
        )


@dataclass
class BlockReader:
    open_file: Callable[[str], BinaryIO]
    framer: Framer
    block_bytes: int
    log: ReadLog

    def read_blocks(
        self, ranges: Iterable[FileRange], skip_damage: bool
    ) -> Iterator[TFRecordBlock]:
        """Small files share a block."""
        self._buffer, self._framed_bytes = allocate_array(self.block_bytes), 0
        self._segments: list[_Segment] = []
        self._decoders = DecoderCache(self.log.keys)
        for file_range in ranges:
            with self.open_file(file_range.path) as file:
                yield from self._read_range(file_range, file)
            if self.log.damage_errors and not skip_damage:
                break
        if self._segments:
            yield self._take_block()

    def _take_block(self) -> TFRecordBlock:
        block = TFRecordBlock(self._buffer[: self._framed_bytes], self._segments, self._decoders)
        self._buffer, self._segments, self._framed_bytes = allocate_array(0), [], 0
        return block

    def _read_range(self, file_range: FileRange, file: BinaryIO) -> Iterator[TFRecordBlock]:
        compression = "none" if file_range.start else detect_compression(file, file_range.path)
        summary = self.log.files[file_range.path] = FileSummary(compression)
        file.seek(file_range.start)
        stream = _open_decompressed(file, compression)
        offset, filled = file_range.start, self._framed_bytes
        base_bytes = self.log.bytes_read - file_range.start
        while True:
            end = None if file_range.end is None else filled + file_range.end - file.tell()
            byte_count, error = _fill_buffer(stream, self._buffer[filled:end])
            filled += byte_count
            self.log.bytes_read = base_bytes + file.tell()
            frames = self._frame_records(filled, file_range, summary)
            if len(frames.crc_matches):
                index = file_range.first_record + summary.records
                segment = _Segment(file_range.path, index, offset, self._framed_bytes, frames)
                self._segments.append(segment)
                summary.records += len(frames.crc_matches)
                offset += int(frames.offsets[-1])
                self._framed_bytes += int(frames.offsets[-1])
            if summary.records == file_range.max_records:
                return
            tail, has_ended = self._buffer[self._framed_bytes : filled], filled < len(self._buffer)
            if error := _diagnose_tail(tail, frames.has_bad_length, has_ended, error):
                if not offset:
                    error = _diagnose_file_start(error, file, file_range.path, compression)
                index = file_range.first_record + summary.records
                error = replace(error, file=file_range.path, record_index=index, byte_offset=offset)
                self.log.damage_errors.append(error)
            if error or has_ended:
                return
            if self._segments:
                # A view would keep the block in memory for as long as its rows are being written.
                tail = tail.copy()
                yield self._take_block()
            filled = self._start_block(tail)

    def _frame_records(self, filled: int, file_range: FileRange, summary: FileSummary) -> Frames:
        start_time = time.thread_time()
        frames = self.framer(as_bytes(self._buffer[self._framed_bytes : filled]))
        self.log.framing_seconds += time.thread_time() - start_time
        if file_range.max_records is None:
            return frames
        count = file_range.max_records - summary.records
        offsets, crc_matches = frames.offsets[: count + 1], frames.crc_matches[:count]
        return Frames(offsets, crc_matches, frames.has_bad_length)

    def _start_block(self, tail: Array) -> int:
        # A large record gets its own block, with capacity for the next record's header.
        size = max(self.block_bytes, (get_declared_size(tail) or 0) + FRAME_BYTES + HEADER_BYTES)
        self._buffer = allocate_array(size)
        self._buffer[: len(tail)] = tail
        return len(tail)


def _open_decompressed(file: BinaryIO, compression: str) -> BinaryIO | Decompressor:
    return file if compression == "none" else Decompressor(file, compression)


def _fill_buffer(stream: BinaryIO | Decompressor, buffer: Array) -> tuple[int, DataError | None]:
    """Reads until `buffer` is full or the stream ends, so that blocks depend only on the data."""
    filled = 0
    try:
        while filled < len(buffer) and (count := stream.readinto(buffer[filled:].data)):  # type: ignore[union-attr]
            filled += count
    except DataError as error:
        return filled, error
    return filled, None


def get_declared_size(tail: Array) -> int | None:
    """Returns the payload size in the header at the start of `tail`, or None if incomplete."""
    return int.from_bytes(tail[:LENGTH_BYTES], "little") if len(tail) >= HEADER_BYTES else None


def _diagnose_tail(
    tail: Array, has_bad_length: bool, has_ended: bool, stream_error: DataError | None
) -> DataError | None:
    """Returns the error, if any, in the bytes after the last complete record."""
    if has_bad_length:
        return damage.make_corrupt_length_error()
    size = get_declared_size(tail)
    if size is not None and size > MAX_RECORD_BYTES:
        return damage.make_record_size_error(size)
    if stream_error or not has_ended or not len(tail):
        return stream_error
    return damage.make_truncated_file_error(len(tail), None if size is None else size + FRAME_BYTES)


def _diagnose_file_start(
    error: DataError, file: BinaryIO, path: str, compression: str
) -> DataError:
    """Refines `error` at offset 0: a file without a valid first header may be another format."""
    if error.reason not in ("corrupt_length", "truncated_file"):
        return error
    # The block's buffer may have held only a few bytes of the file.
    file.seek(0)
    buffer = allocate_array(SNIFF_BYTES)
    start = buffer[: _fill_buffer(_open_decompressed(file, compression), buffer)[0]].tobytes()
    if error.reason == "corrupt_length":
        return detect_other_format(start, path, compression) or make_not_tfrecord_error()
    # The upper half of a real length is zero.
    could_be_header = not any(start[LENGTH_BYTES // 2 : LENGTH_BYTES])
    return error if could_be_header else detect_other_format(start, path, compression) or error
