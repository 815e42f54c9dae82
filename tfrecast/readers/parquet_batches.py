"""Reads some columns of a row group, in batches that are bounded by their decoded size.

pyarrow reads a fixed number of rows regardless of their size. The footer states a column's value
count and page sizes, but not the expanded size of dictionary-encoded text. Such text is therefore
read as indexes, and is expanded only after the batch has been resized.

A row above `MAX_RECORD_BYTES` is never expanded. A batch of one row and no columns represents it.
"""

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import pairwise

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tfrecast.codec.from_arrow import is_list, normalize_array, replace_items
from tfrecast.limits import MAX_RECORD_BYTES
from tfrecast.readers.parquet_columns import ParquetColumn, flatten_structs
from tfrecast.readers.parquet_file import (
    DamagedFileError,
    ParquetFile,
    get_byte_range,
    make_corruption_error,
    translate_corruption,
)
from tfrecast.readers.parquet_pages import ListChunk, SplitChunk
from tfrecast.sizes import Sizes

# The maximum size of a number, an offset or an index.
_VALUE_BYTES = 8
_INDEX_BYTES = 4
_INITIAL_ROWS, _GROWTH_FACTOR = 8, 8
# The batch limit for large list and text columns, where long rows may follow many short ones.
_MAX_SKEWED_ROWS = 64
_MIN_BUFFER_BYTES = 64 * 1024
_PREFIX_ENCODING = "DELTA_BYTE_ARRAY"
# Finding long rows requires a second read, which is skipped below this expansion ratio.
_MIN_EXPANSION = 2
_OVERSIZED_ROW = pa.record_batch([pa.nulls(1)], names=[""]).select([])

_BatchStream = tuple[pq.ParquetReader, Iterator[pa.RecordBatch]]


def read_row_group(
    file: ParquetFile, group_index: int, columns: list[ParquetColumn], sizes: Sizes
) -> Iterator[pa.RecordBatch]:
    """Yields batches with an array for each column, then each INT96 column in nanoseconds."""
    group, rows = file.row_groups[group_index], 0
    with translate_corruption():
        for batch in _RowGroupReader(file, group_index, columns, sizes).read_batches():
            rows += len(batch)
            if rows > group.num_rows:
                break
            yield batch
    if rows != group.num_rows:
        message = f"row group {group_index} has {rows:,} rows, not {group.num_rows:,}"
        raise make_corruption_error(message)


class _RowGroupReader:
    def __init__(
        self, file: ParquetFile, group_index: int, columns: list[ParquetColumn], sizes: Sizes
    ) -> None:
        self._file, self._group_index = file, group_index
        self._columns, self._sizes = columns, sizes
        self._row_count = file.row_groups[group_index].num_rows
        self._chunks = file.get_chunks(group_index, columns)
        chunks = self._chunks.items()
        self._dictionary_columns = [i for i, chunk in chunks if self._is_dictionary_text(chunk)]
        self._estimated_bytes = self._estimate_bytes()

    def _is_dictionary_text(self, chunk: pq.ColumnChunkMetaData) -> bool:
        # A writer falls back to plain encoding when its dictionary is full. Reading such a chunk as
        # indexes would accumulate all its values in memory.
        max_bytes = self._sizes.block + _INDEX_BYTES * chunk.num_values
        return _has_dictionary_text(chunk) and chunk.total_uncompressed_size <= max_bytes

    def _is_expandable(self, index: int) -> bool:
        chunk = self._chunks[index]
        is_compact = _has_dictionary_text(chunk) or _PREFIX_ENCODING in chunk.encodings
        return is_compact and index not in self._dictionary_columns

    def _estimate_bytes(self) -> tuple[int, int]:
        """Returns the decoded size of all columns, and of lists and text, from the footer."""
        total, variable_bytes = self._row_count * _VALUE_BYTES, 0
        for column in self._columns:
            chunk = self._chunks[column.chunk_index]
            is_wide = pa.types.is_fixed_size_binary(column.element_type)
            width = column.element_type.byte_width if is_wide else _VALUE_BYTES
            size = max(chunk.num_values * width, chunk.total_uncompressed_size)
            total += size
            if column.shape or chunk.physical_type == "BYTE_ARRAY":
                variable_bytes += size
        return total, variable_bytes

    def _get_max_rows(self, rows_read: int, bytes_read: int) -> int:
        """Returns the rows per block, or fewer while unread rows account for most bytes."""
        total, variable_bytes = self._estimated_bytes
        rows = max(self._sizes.block * self._row_count // total, 1)
        unread_bytes = total - bytes_read * self._row_count // max(rows_read, 1)
        is_skewed = min(variable_bytes, unread_bytes) > 4 * self._sizes.bundle
        return min(rows, _MAX_SKEWED_ROWS) if is_skewed else rows

    def _find_long_rows(self, value_bytes: dict[int, int]) -> dict[int, dict[int, range]]:
        """Returns each chunk's rows that exceed its share of the limit at `value_bytes` each."""
        sizes = {index: self._chunks[index].num_values * n for index, n in value_bytes.items()}
        if sum(sizes.values()) <= MAX_RECORD_BYTES:
            return {}
        return {
            index: self._open_pages(index).find_long_rows(
                MAX_RECORD_BYTES // (len(sizes) * value_bytes[index])
            )
            for index, size in sizes.items()
            if size > _MIN_EXPANSION * self._chunks[index].total_compressed_size
        }

    def _open_pages(self, index: int) -> ListChunk:
        return ListChunk(self._file, self._group_index, index)

    def _find_expanding_text(self) -> list[int]:
        """Returns the list chunks whose large dictionary may expand a row beyond the limit."""
        chunks = {c.chunk_index: self._chunks[c.chunk_index] for c in self._columns if c.shape}
        max_lengths = {
            index: self._open_pages(index).measure_longest_entry()
            for index, chunk in chunks.items()
            if _has_dictionary_text(chunk) and index not in self._dictionary_columns
        }
        return [index for index, rows in self._find_long_rows(max_lengths).items() if rows]

    def _split_oversized_rows(self) -> dict[int, SplitChunk]:
        """Returns copies of the chunks with oversized rows, in which those can be skipped."""
        lists = (column for column in self._columns if column.shape)
        widths = {c.chunk_index: _get_min_value_bytes(c.element_type) for c in lists}
        long_rows, row_bytes = self._find_long_rows(widths), Counter[int]()
        for index, rows in long_rows.items():
            row_bytes.update({row: len(values) * widths[index] for row, values in rows.items()})
        return {
            index: self._open_pages(index).split_rows(oversized)
            for index, rows in long_rows.items()
            if (oversized := {row: rows[row] for row in rows if row_bytes[row] > MAX_RECORD_BYTES})
        }

    def _open_reader(
        self, columns: list[ParquetColumn], unit: str, rows: int, split: SplitChunk | None = None
    ) -> _BatchStream:
        reader = pq.ParquetReader()
        reader.open(
            (split or self._file).stream,
            metadata=(split or self._file).footer,
            read_dictionary=self._dictionary_columns,
            # Pre-buffering would hold the entire compressed row group in memory.
            pre_buffer=False,
            buffer_size=max(self._sizes.bundle // max(len(self._columns), 16), _MIN_BUFFER_BYTES),
            coerce_int96_timestamp_unit=unit,
            page_checksum_verification=True,
        )
        indexes = [column.chunk_index for column in columns]
        return reader, reader.iter_batches(rows, [self._group_index], indexes, use_threads=False)

    def read_batches(self) -> Iterator[pa.RecordBatch]:
        if not self._row_count:
            return
        ranges = [get_byte_range(chunk) for chunk in self._chunks.values()]
        if any(r.start < 0 or r.stop > self._file.stream.size for r in ranges):
            raise make_corruption_error(f"row group {self._group_index} lies outside the file")
        is_small = sum(map(len, ranges)) <= self._sizes.bundle
        self._file.stream.prefetch_ranges(ranges if is_small else [])
        self._dictionary_columns += self._find_expanding_text()
        if splits := self._split_oversized_rows():
            yield from self._read_split_chunks(splits)
        else:
            yield from self._read_all_rows()

    def _read_split_chunks(self, splits: dict[int, SplitChunk]) -> Iterator[pa.RecordBatch]:
        """Opens one reader per column, since the columns skip different numbers of rows."""
        units = [(column, "us") for column in self._columns]
        units += [(column, "ns") for column in self._columns if column.is_int96]
        streams = [self._open_reader([c], unit, 1, splits.get(c.chunk_index)) for c, unit in units]
        oversized = sorted({row for split in splits.values() for row in split.row_counts})
        batch_rows = min(self._get_max_rows(0, 0), _MAX_SKEWED_ROWS)
        for previous, row in pairwise([-1, *oversized, self._row_count]):
            if previous >= 0:
                yield _OVERSIZED_ROW
                if previous + 1 == self._row_count:
                    return
                for (column, _), stream in zip(units, streams, strict=True):
                    split = splits.get(column.chunk_index)
                    count = split.row_counts.get(previous, 1) if split else 1
                    width = max(_get_min_value_bytes(column.element_type), _VALUE_BYTES)
                    deque(_read_rows(stream, count, self._sizes.block // width + 1), maxlen=0)
            batches = [_read_rows(stream, row - previous - 1, batch_rows) for stream in streams]
            yield from map(_join_columns, zip(*batches, strict=True))

    def _read_all_rows(self) -> Iterator[pa.RecordBatch]:
        max_rows, rows_read, bytes_read = self._get_max_rows(0, 0), 0, 0
        is_expandable = any(map(self._is_expandable, self._chunks))
        rows = min(max_rows, _INITIAL_ROWS) if is_expandable else max_rows
        streams = [self._open_reader(self._columns, "us", rows)]
        if int96_columns := [column for column in self._columns if column.is_int96]:
            streams.append(self._open_reader(int96_columns, "ns", rows))
        for parts in zip(*(batches for _, batches in streams), strict=False):
            batch = _join_columns(parts)
            yield batch
            size = batch.get_total_buffer_size()
            rows_read, bytes_read = rows_read + len(batch), bytes_read + size
            block_rows = self._sizes.block * len(batch) // max(size, 1)
            max_rows = self._get_max_rows(rows_read, bytes_read)
            rows = max(min(max_rows, rows * _GROWTH_FACTOR, 2 * block_rows), 1)
            for reader, _ in streams:
                reader.set_batch_size(rows)


def _read_rows(stream: _BatchStream, row_count: int, batch_rows: int) -> Iterator[pa.RecordBatch]:
    reader, batches = stream
    while row_count > 0:
        reader.set_batch_size(min(row_count, batch_rows))
        if (batch := next(batches, None)) is None:
            raise make_corruption_error("a column ends before its row group does")
        row_count -= len(batch)
        yield batch


def _get_min_value_bytes(element: pa.DataType) -> int:
    if pa.types.is_boolean(element) or pa.types.is_null(element):
        return 1
    try:
        return max(element.byte_width, 1)
    except ValueError:
        return _INDEX_BYTES


def _has_dictionary_text(chunk: pq.ColumnChunkMetaData) -> bool:
    is_text = chunk.physical_type == "BYTE_ARRAY"
    return is_text and any("DICTIONARY" in encoding for encoding in chunk.encodings)


def _join_columns(parts: tuple[pa.RecordBatch, ...]) -> pa.RecordBatch:
    for part in parts:
        part.validate()
    arrays = [leaf for part in parts for array in part.columns for leaf in flatten_structs(array)]
    return pa.record_batch(arrays, names=[""] * len(arrays)) if arrays else parts[0]


def resize_batches(batches: Iterable[pa.RecordBatch], block_bytes: int) -> Iterator[pa.RecordBatch]:
    """Joins small batches and splits large ones. Yields all buffered rows before it raises."""
    pending: list[pa.RecordBatch] = []
    pending_bytes = 0
    try:
        for batch in batches:
            # Measuring raises for a dictionary index that is out of range.
            with translate_corruption():
                parts = list(_split_batch(batch, 2 * block_bytes))
            for part, size in parts:
                is_full = pending_bytes + size > block_bytes
                if pending and (is_full or part.schema != pending[0].schema):
                    yield _concat_batches(pending)
                    pending, pending_bytes = [], 0
                pending.append(part)
                pending_bytes += size
                # Flushes now, since skipping an oversized row is slow and may be unnecessary.
                if part is _OVERSIZED_ROW:
                    yield _concat_batches(pending)
                    pending, pending_bytes = [], 0
    except DamagedFileError:
        if pending:
            yield _concat_batches(pending)
        raise
    if pending:
        yield _concat_batches(pending)


def _concat_batches(batches: list[pa.RecordBatch]) -> pa.RecordBatch:
    if len(batches) == 1:
        return batches[0]
    if not batches[0].num_columns:
        return pa.concat_batches(batches)
    # Concatenated dictionaries could overflow their index type.
    columns = zip(*(batch.columns for batch in batches), strict=True)
    arrays = [pa.concat_arrays(list(map(_decode_dictionaries, parts))) for parts in columns]
    return pa.record_batch(arrays, names=batches[0].schema.names)


def _decode_dictionaries(array: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(array.type):
        return normalize_array(array)
    item_type = array.type
    while is_list(item_type):
        item_type = item_type.value_type
    if not pa.types.is_dictionary(item_type):
        return array
    return replace_items(array, _decode_dictionaries(array.flatten()))


def _split_batch(batch: pa.RecordBatch, max_bytes: int) -> Iterator[tuple[pa.RecordBatch, int]]:
    size = len(batch) * _VALUE_BYTES + sum(map(get_decoded_size, batch.columns))
    if len(batch) == 1 and size > MAX_RECORD_BYTES + _VALUE_BYTES:
        batch = _OVERSIZED_ROW
    if size <= max_bytes or len(batch) == 1:
        yield batch, size
        return
    rows = max(len(batch) * max_bytes // (2 * size), 1)
    for start in range(0, len(batch), rows):
        yield from _split_batch(batch.slice(start, rows), max_bytes)


def get_decoded_size(array: pa.Array) -> int:
    if isinstance(array, pa.ExtensionArray):
        return get_decoded_size(array.storage)
    if is_list(array.type):
        return len(array) * _INDEX_BYTES + get_decoded_size(array.flatten())
    if isinstance(array, pa.DictionaryArray):
        lengths = pc.binary_length(normalize_array(array.dictionary)).take(array.indices)
        return len(array) * _INDEX_BYTES + (pc.sum(lengths).as_py() or 0)
    if array.type in (pa.string_view(), pa.binary_view()):
        return normalize_array(array).nbytes
    return max(array.nbytes, len(array))
