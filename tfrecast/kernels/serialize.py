"""Writes columns as Example and SequenceExample map entries; index.py has the layout.

protobuf is length-prefixed, so a column is measured before it is written. The output is
canonical: key then value, one packed run, and tensors as `tf.io.serialize_tensor` writes them.
"""

from typing import NamedTuple

from tfrecast.kernels.jit import compile_helper, compile_kernel
from tfrecast.kernels.memory import Array, copy_bytes, int64, load64, uint64
from tfrecast.kernels.tensor import CONTENT_TAG, DTYPE_TAG, SIZE_TAG
from tfrecast.kernels.wire import (
    FIELD_1,
    FIELD_2,
    FLOAT_LIST,
    INT64_LIST,
    LEN,
    measure_field,
    measure_varint,
    write_tagged,
    write_varint_word,
)

NO_TENSOR = 0
_STRING_VAL_TAG = 8 << 3 | LEN


class Source(NamedTuple):
    """One column, with its values already cast to the type that the record stores."""

    key: Array
    kind: int
    # The byte size of one value; 0 for strings, which `string_offsets` delimits.
    width: int
    tensor_dtype: int
    is_list: bool
    values: Array
    string_offsets: Array
    cell_offsets: Array
    record_offsets: Array
    present: Array
    dims: Array


@compile_helper
def _get_range(offsets: Array, item: int) -> tuple[int, int]:
    return int64(offsets[uint64(item)]), int64(offsets[uint64(item + 1)])


@compile_helper
def _measure_elements(source: Source, cell: int) -> int:
    """Returns the byte size of a cell's packed numbers, or of its strings with their tags."""
    first, end = _get_range(source.cell_offsets, cell)
    size = 0
    if source.kind == INT64_LIST:
        for value in range(first, end):
            size += measure_varint(load64(source.values, 8 * value))
    elif source.width:
        size = (end - first) * source.width
    else:
        for value in range(first, end):
            start, stop = _get_range(source.string_offsets, value)
            size += measure_field(stop - start)
    return size


@compile_helper
def _write_elements(source: Source, cell: int, string_tag: int, target: Array, cursor: int) -> int:
    first, end = _get_range(source.cell_offsets, cell)
    if source.kind == INT64_LIST:
        # The overrun is safe: the rest of the record and its frame are written later.
        for value in range(first, end):
            cursor = write_varint_word(target, cursor, load64(source.values, 8 * value))
    elif source.width:
        size = (end - first) * source.width
        cursor = copy_bytes(target, cursor, source.values, first * source.width, size)
    else:
        for value in range(first, end):
            start, stop = _get_range(source.string_offsets, value)
            cursor = write_tagged(target, cursor, string_tag, stop - start)
            cursor = copy_bytes(target, cursor, source.values, start, stop - start)
    return cursor


@compile_helper
def _measure_dim(size: int) -> int:
    return 1 + measure_varint(size) if size else 0


@compile_helper
def _measure_shape(source: Source, cell: int) -> int:
    size = 0
    for axis in range(source.dims.shape[1]):
        size += measure_field(_measure_dim(source.dims[cell, axis]))
    return size


@compile_helper
def _measure_tensor(source: Source, cell: int, elements: int) -> int:
    content = measure_field(elements) if source.width and elements else elements
    return 2 + measure_field(_measure_shape(source, cell)) + content


@compile_helper
def _measure_list(source: Source, cell: int, elements: int) -> int:
    """Returns the byte size of a cell's BytesList, FloatList or Int64List."""
    if source.tensor_dtype != NO_TENSOR:
        return measure_field(_measure_tensor(source, cell, elements))
    is_empty_list = source.kind >= FLOAT_LIST and elements == 0
    return elements if is_empty_list or not source.width else measure_field(elements)


@compile_helper
def _write_feature(
    source: Source, cell: int, elements: int, tag: int, target: Array, cursor: int
) -> int:
    if not source.present[cell]:
        return write_tagged(target, cursor, tag, 0)
    size = _measure_list(source, cell, elements)
    cursor = write_tagged(target, cursor, tag, measure_field(size))
    cursor = write_tagged(target, cursor, source.kind << 3 | LEN, size)
    string_tag = FIELD_1
    if source.tensor_dtype != NO_TENSOR:
        string_tag = _STRING_VAL_TAG
        cursor = write_tagged(target, cursor, FIELD_1, _measure_tensor(source, cell, elements))
        cursor = write_tagged(target, cursor, DTYPE_TAG, source.tensor_dtype)
        cursor = write_tagged(target, cursor, FIELD_2, _measure_shape(source, cell))
        for axis in range(source.dims.shape[1]):
            dim = source.dims[cell, axis]
            cursor = write_tagged(target, cursor, FIELD_2, _measure_dim(dim))
            if dim:
                cursor = write_tagged(target, cursor, SIZE_TAG, dim)
        if source.width and elements:
            cursor = write_tagged(target, cursor, CONTENT_TAG, elements)
    elif size > elements:
        cursor = write_tagged(target, cursor, FIELD_1, elements)
    return _write_elements(source, cell, string_tag, target, cursor)


@compile_helper
def _get_cell_range(source: Source, row: int) -> tuple[int, int]:
    if source.is_list:
        return _get_range(source.record_offsets, row)
    return row, row + source.present[row]


@compile_helper
def _measure_entry(source: Source, value_size: int) -> int:
    return measure_field(len(source.key)) + measure_field(value_size)


@compile_kernel
def measure_column(source: Source, element_sizes: Array, value_sizes: Array, totals: Array) -> None:
    """Stores the size of each cell and entry, and adds each entry's size to `totals`."""
    for row in range(len(totals)):
        first, end = _get_cell_range(source, row)
        size = 0
        for cell in range(first, end):
            feature = 0
            if source.present[cell]:
                element_sizes[cell] = _measure_elements(source, cell)
                feature = measure_field(_measure_list(source, cell, element_sizes[cell]))
            size += measure_field(feature) if source.is_list else feature
        value_sizes[row] = size
        if source.is_list or first < end:
            totals[row] += measure_field(_measure_entry(source, size))


@compile_kernel
def write_column(
    source: Source, element_sizes: Array, value_sizes: Array, target: Array, cursors: Array
) -> None:
    """Writes each record's entry at its cursor, and advances the cursor."""
    for row in range(len(cursors)):
        first, end = _get_cell_range(source, row)
        if not source.is_list and first == end:
            continue
        entry_size = _measure_entry(source, value_sizes[row])
        cursor = write_tagged(target, cursors[row], FIELD_1, entry_size)
        cursor = write_tagged(target, cursor, FIELD_1, len(source.key))
        cursor = copy_bytes(target, cursor, source.key, 0, len(source.key))
        if source.is_list:
            cursor = write_tagged(target, cursor, FIELD_2, value_sizes[row])
        tag = FIELD_1 if source.is_list else FIELD_2
        for cell in range(first, end):
            cursor = _write_feature(source, cell, element_sizes[cell], tag, target, cursor)
        cursors[row] = cursor


@compile_kernel
def measure_section(sizes: Array, totals: Array) -> None:
    """Adds the size of a Features or FeatureLists field of each of `sizes` to `totals`."""
    for row in range(len(sizes)):
        totals[row] += measure_field(sizes[row])


@compile_kernel
def write_section_header(tag: int, sizes: Array, target: Array, cursors: Array) -> None:
    for row in range(len(sizes)):
        cursors[row] = write_tagged(target, cursors[row], tag, sizes[row])
