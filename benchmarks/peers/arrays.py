"""Converts a decoder's flat values to their column's type, shape and nulls, with few copies."""

import numpy as np
import pyarrow as pa

from benchmarks.data.columns import Column


def make_column(column: Column, values: pa.Array, offsets: np.ndarray | None) -> pa.Array:
    """`offsets` delimits each record's values, or its steps in a sequence.

    Only columns that are nullable or vary in length need it.
    """
    if column.encoding:
        values = _unpack_tensors(column, values)
    elif values.type != column.element_type:
        values = values.cast(column.element_type)  # Checks ranges, and that strings are UTF-8.
    if column.null_ratio:
        return _insert_nulls(values, offsets)
    if column.length and not column.is_sequence:
        offsets = offsets // column.fixed_size
    return _nest_values(values, column.field.type, offsets)


def get_binary_offsets(values: pa.Array) -> np.ndarray:
    width = np.int64 if pa.types.is_large_binary(values.type) else np.int32
    return np.frombuffer(values.buffers()[1], width, len(values) + 1)


def _nest_values(values: pa.Array, target: pa.DataType, offsets: np.ndarray | None) -> pa.Array:
    if pa.types.is_fixed_size_list(target):
        elements = _nest_values(values, target.value_type, None)
        return pa.FixedSizeListArray.from_arrays(elements, type=target)
    if pa.types.is_list(target):
        elements = _nest_values(values, target.value_type, None)
        return pa.ListArray.from_arrays(offsets.astype(np.int32), elements, type=target)
    return values


def _insert_nulls(values: pa.Array, offsets: np.ndarray) -> pa.Array:
    """Returns nullable scalars from lists of length 0 or 1."""
    present = offsets[1:] != offsets[:-1]
    if np.count_nonzero(present) != len(values):
        raise ValueError("a scalar has several values")
    if not len(values):
        return pa.nulls(len(present), values.type)
    if pa.types.is_primitive(values.type):
        buffers = [pa.py_buffer(values.to_numpy().take(offsets[:-1], mode="clip"))]
    else:
        buffers = [pa.py_buffer(get_binary_offsets(values).take(offsets)), values.buffers()[2]]
    validity = pa.py_buffer(np.packbits(present, bitorder="little"))
    return pa.Array.from_buffers(values.type, len(present), [validity, *buffers])


def _unpack_tensors(column: Column, values: pa.Array) -> pa.Array:
    """Tensors of one shape and dtype have one header, if any, so none has to be parsed."""
    sizes = np.diff(get_binary_offsets(values))
    rows = np.frombuffer(values.buffers()[2], np.uint8, sizes.sum()).reshape(len(values), -1)
    header_bytes = sizes[0] - column.fixed_size * column.element_type.byte_width
    headers, contents = np.hsplit(rows, [header_bytes])
    if (sizes != sizes[0]).any() or (headers != headers[0]).any():
        raise ValueError(f"the tensors of {column.name} differ in shape or dtype")
    return pa.array(contents.ravel().view(column.dtype))
