"""Packs the rows of an Arrow batch into one byte string each, and unpacks any selection of them.

A packed row moves with one copy, however many columns it has. It starts with a bit for each column
that says whether it is null. Then come the columns, each from its outermost list inwards. Below
the top level, where nulls are rare, they are stored as a list of positions.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tfrecast.kernels import packing
from tfrecast.kernels.memory import Array, allocate_array, as_bytes
from tfrecast.kernels.packing import PADDING, SIZE_BYTES


class PackedRows(NamedTuple):
    data: Array
    starts: Array
    sizes: Array

    def take_rows(self, rows: Array | slice) -> PackedRows:
        return PackedRows(self.data, self.starts[rows], self.sizes[rows])

    def split_by_size(self, max_bytes: int) -> Iterator[PackedRows]:
        """Yields consecutive rows of at most `max_bytes` in total, or a single larger row."""
        ends, first = np.cumsum(self.sizes), 0
        while first < len(ends):
            limit = ends[first] - self.sizes[first] + max_bytes
            end = max(first + 1, int(np.searchsorted(ends, limit, "right")))
            yield self.take_rows(slice(first, end))
            first = end


def unpack_rows(rows: PackedRows, schema: pa.Schema) -> pa.RecordBatch:
    unpacker, columns = _RowUnpacker(rows), []
    null_bits = [unpacker.read_values(1, unpacker.row_bounds) for _ in range(0, len(schema), 8)]
    for index, dtype in enumerate(schema.types):
        is_valid = null_bits[index // 8] & 2 ** (index % 8) == 0
        validity = None if is_valid.all() else _pack_bits(is_valid)
        columns.append(unpacker.read_array(dtype, unpacker.row_bounds, validity))
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def has_integer_lists(dtype: pa.DataType) -> bool:
    """Returns whether `dtype` is a list of int64, which packing narrows for each row."""
    if not pa.types.is_list(dtype):
        return False
    return bool(pa.types.is_int64(dtype.value_type)) or has_integer_lists(dtype.value_type)


def _unpack_bits(buffer: pa.Buffer, array: pa.Array) -> Array:
    count = array.offset + len(array)
    return np.unpackbits(as_bytes(buffer), count=count, bitorder="little")[array.offset :]


def _pack_bits(flags: Array) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def _has_offsets(dtype: pa.DataType) -> bool:
    return bool(pa.types.is_list(dtype) or pa.types.is_string(dtype) or pa.types.is_binary(dtype))


class RowPacker:
    """Measures the rows of `batch` on construction; `pack_rows` writes them to a buffer."""

    def __init__(self, batch: pa.RecordBatch) -> None:
        # The bounds of a column's top level, where each row has one item.
        self._row_bounds = np.arange(len(batch) + 1, dtype=np.int32)
        self._sizes = np.full(len(batch), SIZE_BYTES, np.int64)
        self._writes: list[Callable[[Array, Array], None]] = []
        columns = batch.columns
        null_bits = np.zeros((-(-len(columns) // 8), len(batch)), np.uint8)
        for index, column in enumerate(columns):
            if column.null_count:
                is_null = _unpack_bits(column.buffers()[0], column) ^ 1
                null_bits[index // 8] |= is_null * 2 ** (index % 8)
        for null_byte in null_bits:
            self._add_values(null_byte, 1, self._row_bounds)
        for column in columns:
            self._add_array(column, self._row_bounds)
        # The buffer size that `pack_rows` requires.
        self.size = int(self._sizes.sum()) + PADDING * len(batch)

    def pack_rows(self, data: Array, start: int) -> PackedRows:
        starts = np.cumsum(self._sizes + PADDING) - self._sizes + (start - PADDING)
        cursors = starts.copy()
        packing.put_sizes(self._sizes, cursors, data)
        for write in self._writes:
            write(cursors, data)
        return PackedRows(as_bytes(data), starts, self._sizes)

    def _add_array(self, array: pa.Array, bounds: Array) -> None:
        dtype, is_nested = array.type, bounds is not self._row_bounds
        if is_nested:
            self._add_nulls(array, bounds)
        buffers = [buffer or b"" for buffer in array.buffers()]
        if _has_offsets(dtype):
            # An empty array may have no buffer.
            offsets = np.zeros(len(array) + 1, np.int32)
            if len(array):
                offsets[:] = np.frombuffer(buffers[1], np.int32, len(offsets), 4 * array.offset)
            child_bounds = self._add_lengths(offsets, bounds)
            if pa.types.is_list(dtype):
                self._add_array(array.values, child_bounds)
            else:
                self._add_values(as_bytes(buffers[2]), 1, child_bounds)
        elif pa.types.is_boolean(dtype):
            self._add_values(_unpack_bits(buffers[1], array), 1, bounds)
        elif is_nested and pa.types.is_int64(dtype):
            # The value in a null slot is undefined, and must not affect a row's size.
            values = array.fill_null(0) if array.null_count else array
            self._add_integers(values.to_numpy(), bounds)
        else:
            width = dtype.byte_width
            self._add_values(as_bytes(buffers[1])[array.offset * width :], width, bounds)

    def _add_values(self, values: Array, width: int, bounds: Array) -> None:
        packing.measure_values(width, bounds, self._sizes)
        self._writes.append(partial(packing.put_values, as_bytes(values), width, bounds))

    def _add_lengths(self, offsets: Array, bounds: Array) -> Array:
        """Returns the bounds of the child array."""
        packing.measure_lengths(offsets, bounds, self._sizes)
        self._writes.append(partial(packing.put_lengths, offsets, bounds))
        return offsets if bounds is self._row_bounds else offsets[bounds]

    def _add_integers(self, values: Array, bounds: Array) -> None:
        widths = np.empty(len(self._sizes), np.uint8)
        packing.measure_integers(values, widths, bounds, self._sizes)
        self._writes.append(partial(packing.put_integers, values, widths, bounds))

    def _add_nulls(self, array: pa.Array, bounds: Array) -> None:
        null_indexes = np.zeros(0, np.int64)
        if array.null_count:
            null_indexes = np.flatnonzero(_unpack_bits(array.buffers()[0], array) == 0)
        offsets = np.searchsorted(null_indexes, bounds).astype(np.int32)
        null_indexes[offsets[0] : offsets[-1]] -= np.repeat(bounds[:-1], np.diff(offsets))
        null_bounds = self._add_lengths(offsets, self._row_bounds)
        self._add_values(null_indexes.astype(np.int32), 4, null_bounds)


class _RowUnpacker:
    def __init__(self, rows: PackedRows) -> None:
        self.row_bounds = np.arange(len(rows.starts) + 1, dtype=np.int32)
        self._data, self._cursors = rows.data, rows.starts + SIZE_BYTES

    def read_array(self, dtype: pa.DataType, bounds: Array, validity: pa.Buffer | None) -> pa.Array:
        count, children = int(bounds[-1]), None
        if _has_offsets(dtype):
            offsets = self._read_offsets(bounds)
            child_bounds = offsets if bounds is self.row_bounds else offsets[bounds]
            buffers = [offsets]
            if pa.types.is_list(dtype):
                child_validity = self._read_validity(child_bounds)
                children = [self.read_array(dtype.value_type, child_bounds, child_validity)]
            else:
                buffers.append(self.read_values(1, child_bounds))
        elif pa.types.is_boolean(dtype):
            buffers = [_pack_bits(self.read_values(1, bounds))]
        elif bounds is not self.row_bounds and pa.types.is_int64(dtype):
            buffers = [allocate_array(count, np.int64)]
            packing.get_integers(buffers[0], bounds, self._cursors, self._data)
        else:
            buffers = [self.read_values(dtype.byte_width, bounds)]
        arrow_buffers = [validity, *map(pa.py_buffer, buffers)]
        return pa.Array.from_buffers(dtype, count, arrow_buffers, children=children)

    def read_values(self, width: int, bounds: Array) -> Array:
        values = allocate_array(int(bounds[-1]) * width + PADDING)
        packing.get_values(values, width, bounds, self._cursors, self._data)
        return values[:-PADDING]

    def _read_offsets(self, bounds: Array) -> Array:
        offsets = allocate_array(int(bounds[-1]) + 1, np.int32)
        packing.get_lengths(offsets, bounds, self._cursors, self._data)
        return offsets

    def _read_validity(self, bounds: Array) -> pa.Buffer | None:
        null_offsets = self._read_offsets(self.row_bounds)
        if not null_offsets[-1]:
            return None
        is_valid = np.ones(bounds[-1], np.bool_)
        null_indexes = self.read_values(4, null_offsets).view(np.int32)
        is_valid[null_indexes + np.repeat(bounds[:-1], np.diff(null_offsets))] = False
        return _pack_bits(is_valid)
