"""Reads the pages of a list column without decoding their values, which pyarrow cannot do.

    chunk      an optional dictionary page, then data pages; each is a Thrift header and a body
    v1 body    compressed together: a 4-byte size, repetition levels, definition levels, values
    v2 body    repetition levels, definition levels, compressed values
    levels     runs: a varint of count << 1 and a level, or of groups << 1 | 1 and bit-packed levels

Each value has a repetition level, which is 0 if it starts a row.
"""

import io
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from tfrecast.readers import thrift
from tfrecast.readers.parquet_file import ParquetFile, get_byte_range

# Field ids in parquet.thrift, of PageHeader and of the headers within it.
_UNCOMPRESSED_SIZE, _COMPRESSED_SIZE, _CRC, _V1, _DICTIONARY, _V2 = 2, 3, 4, 5, 7, 8
_VALUE_COUNT, _V1_LEVEL_ENCODING, _V2_LEVEL_BYTES = 1, 4, 6
# Of FileMetaData, RowGroup, ColumnChunk and ColumnMetaData.
_ROW_COUNT, _ROW_GROUPS, _KEY_VALUES, _COLUMNS, _METADATA = 3, 4, 5, 1, 3
_CHUNK_VALUE_COUNT, _CHUNK_BYTES, _DATA_OFFSET, _DICTIONARY_OFFSET = 5, 7, 9, 11
_RLE = 3
_MAGIC = b"PAR1"
_LENGTH_BYTES = 4
_BUFFER_BYTES = 1 << 20
_GROUPS_PER_SLICE = 16
# pyarrow reports a malformed page when it reaches it, after yielding the preceding rows.
_MALFORMED = (ValueError, LookupError, TypeError, OverflowError, OSError, pa.ArrowException)

# A repetition level, and the number of consecutive values that have it.
type Run = tuple[int, int]


class Page(NamedTuple):
    header: thrift.Struct
    body: bytes
    # Indexes among the chunk's values. Empty unless this is a data page.
    values: range


class SplitChunk(NamedTuple):
    """An in-memory Parquet file in which only one column chunk is readable."""

    stream: pa.BufferReader
    footer: pq.FileMetaData
    # For each row that was split, the number of rows that replace it.
    row_counts: dict[int, int]


class ListChunk:
    def __init__(self, file: ParquetFile, group_index: int, chunk_index: int) -> None:
        self._file, self._group_index, self._chunk_index = file, group_index, chunk_index
        self._metadata = file.row_groups[group_index].column(chunk_index)
        self._bit_width = file.footer.schema.column(chunk_index).max_repetition_level.bit_length()
        codec = self._metadata.compression
        self._codec = {"UNCOMPRESSED": None, "LZ4": "lz4_raw"}.get(codec, codec)

    def measure_longest_entry(self) -> int:
        """Returns the size in bytes of the longest value in the chunk's text dictionary."""
        max_size = position = 0
        with suppress(*_MALFORMED, StopIteration):
            page = next(self._read_pages())
            data = self._decompress_page(page) if _DICTIONARY in page.header else b""
            while position < len(data):
                size = int.from_bytes(data[position : position + _LENGTH_BYTES], "little")
                max_size, position = max(max_size, size), position + _LENGTH_BYTES + size
        return max_size

    def find_long_rows(self, max_values: int) -> dict[int, range]:
        """Returns the value indexes of each row with more than `max_values`, by row index."""
        long_rows: dict[int, range] = {}
        row, row_start, position = -1, 0, 0
        with suppress(*_MALFORMED):
            if self._metadata.num_values <= max_values or not self._may_exceed(max_values):
                return {}
            for page in self._read_pages():
                for level, count in self._decode_levels(page):
                    position += count
                    if level == 0:
                        row, row_start = row + count, position - 1
                    elif position - row_start > max_values and row >= 0:
                        long_rows[row] = range(row_start, position)
        return long_rows

    def _may_exceed(self, max_values: int) -> bool:
        """Tests a cheap upper bound, derived from the pages in which rows start."""
        start = 0
        for page in self._read_pages():
            if page.values.stop - start > max_values:
                return True
            if any(level == 0 for level, _ in self._decode_levels(page)):
                start = page.values.start
        return False

    def split_rows(self, rows: dict[int, range]) -> SplitChunk:
        """Turns each value in `rows` into a row, so that pyarrow can skip them in small batches.

        `rows` is from `find_long_rows`. Pages that have no other values are omitted.
        """
        content, value_count, row_counts = bytearray(_MAGIC), 0, dict.fromkeys(rows, 0)
        with suppress(*_MALFORMED):
            for page in self._read_pages():
                pairs = ((row, _intersect_ranges(rows[row], page.values)) for row in rows)
                overlaps = {row: overlap for row, overlap in pairs if overlap}
                if page.values in overlaps.values():
                    continue
                body = page.body
                if overlaps:
                    runs = _zero_levels(self._decode_levels(page), page.values, overlaps.values())
                    body = self._replace_levels(page, runs)
                content += thrift.encode_struct(page.header) + body
                value_count += len(page.values)
                for row, overlap in overlaps.items():
                    row_counts[row] += len(overlap)
        added_rows = sum(row_counts.values()) - len(rows)
        footer = self._encode_footer(len(content) - len(_MAGIC), value_count, added_rows)
        content += footer + len(footer).to_bytes(_LENGTH_BYTES, "little") + _MAGIC
        stream = pa.BufferReader(content)
        return SplitChunk(stream, pq.read_metadata(stream), row_counts)

    def _encode_footer(self, chunk_bytes: int, value_count: int, added_rows: int) -> bytes:
        footer = thrift.read_struct(io.BytesIO(self._file.read_footer()))
        # The embedded Arrow schema may state a fixed list size, which split rows do not have.
        footer.pop(_KEY_VALUES, None)
        group = footer[_ROW_GROUPS][1][self._group_index]
        group[_ROW_COUNT] += added_rows
        chunk = group[_COLUMNS][1][self._chunk_index][_METADATA]
        chunk.pop(_DICTIONARY_OFFSET, None)
        chunk[_CHUNK_VALUE_COUNT], chunk[_CHUNK_BYTES] = value_count, chunk_bytes
        chunk[_DATA_OFFSET] = len(_MAGIC)
        return thrift.encode_struct(footer)

    def _read_pages(self) -> Iterator[Page]:
        extent, position = get_byte_range(self._metadata), 0
        source = pa.PythonFile(self._file.stream, "r").get_stream(extent.start, len(extent))
        stream = io.BufferedReader(source, _BUFFER_BYTES)
        while position < self._metadata.num_values:
            header = thrift.read_struct(stream)
            body = thrift.read_exact_bytes(stream, min(header[_COMPRESSED_SIZE], len(extent)))
            if _CRC in header and header[_CRC] & 0xFFFFFFFF != zlib.crc32(body):
                raise ValueError("the page fails its checksum")
            data_header = header.get(_V1) or header.get(_V2)
            values = range(position, position + (data_header[_VALUE_COUNT] if data_header else 0))
            yield Page(header, body, values)
            position += len(values)

    def _decompress_page(self, page: Page) -> memoryview:
        if self._codec is None:
            return memoryview(page.body)
        return memoryview(pa.decompress(page.body, page.header[_UNCOMPRESSED_SIZE], self._codec))

    def _split_body(self, page: Page) -> tuple[memoryview, memoryview]:
        """Returns the repetition levels of a data page, and the remainder of its body."""
        if _V2 in page.header:
            data, size = memoryview(page.body), page.header[_V2][_V2_LEVEL_BYTES]
        elif page.header[_V1][_V1_LEVEL_ENCODING] == _RLE:
            data = self._decompress_page(page)
            data, size = data[_LENGTH_BYTES:], int.from_bytes(data[:_LENGTH_BYTES], "little")
        else:
            raise ValueError("the levels have a deprecated encoding")
        return data[:size], data[size:]

    def _decode_levels(self, page: Page) -> Iterator[Run]:
        if remaining := len(page.values):
            for level, count in _decode_runs(bytes(self._split_body(page)[0]), self._bit_width):
                # The last bit-packed group is padded.
                yield level, min(count, remaining)
                if (remaining := remaining - count) <= 0:
                    return

    def _replace_levels(self, page: Page, runs: Iterable[Run]) -> bytes:
        """Returns the new body, and updates the page's header to match."""
        levels = b"".join(thrift.encode_varint(n << 1) + bytes([level]) for level, n in runs)
        old_levels, remainder = self._split_body(page)
        if _V2 in page.header:
            page.header[_V2][_V2_LEVEL_BYTES] = len(levels)
            body = levels + remainder
        else:
            body = len(levels).to_bytes(_LENGTH_BYTES, "little") + levels + remainder
            body = pa.compress(body, self._codec, asbytes=True) if self._codec else body
        page.header[_UNCOMPRESSED_SIZE] += len(levels) - len(old_levels)
        page.header[_COMPRESSED_SIZE] = len(body)
        page.header.pop(_CRC, None)
        return body


def _decode_runs(data: bytes, bit_width: int) -> Iterator[Run]:
    """Yields runs until reading beyond `data` raises ValueError."""
    stream = io.BytesIO(data)
    while True:
        count, is_bit_packed = divmod(thrift.read_varint(stream), 2)
        if not count:
            raise ValueError("a run is empty")
        if not is_bit_packed:
            yield thrift.read_exact_bytes(stream, 1)[0], count
            continue
        for start in range(0, count, _GROUPS_PER_SLICE):
            size = min(count - start, _GROUPS_PER_SLICE) * bit_width
            # Some writers omit the padding of the last group.
            packed = thrift.read_exact_bytes(stream, 1) + stream.read(size - 1)
            yield from _unpack_runs(packed, bit_width)


@lru_cache(4096)
def _unpack_runs(data: bytes, bit_width: int) -> tuple[Run, ...]:
    bits, mask = int.from_bytes(data, "little"), (1 << bit_width) - 1
    levels = (bits >> shift & mask for shift in range(0, 8 * len(data) - bit_width + 1, bit_width))
    return tuple((level, len(list(run))) for level, run in groupby(levels))


def _intersect_ranges(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def _zero_levels(runs: Iterable[Run], values: range, rows: Iterable[range]) -> Iterator[Run]:
    """Yields the levels of `values`, with 0 for those in `rows`. Only a run of 0 crosses rows."""
    position = values.start
    for level, parts in groupby(runs, key=lambda run: run[0]):
        count = sum(count for _, count in parts)
        yield 0 if any(position in row for row in rows) else level, count
        position += count
