"""Wraps conformed columns as Arrow arrays, without copying their values."""

import numpy as np
import pyarrow as pa

from tfrecast.codec.flat_column import FlatColumn, to_offsets
from tfrecast.kernels.memory import Array
from tfrecast.schema.feature import VARIABLE, Feature, make_list_type
from tfrecast.schema.schema import Schema


def to_batch(columns: list[FlatColumn], schema: Schema) -> pa.RecordBatch:
    arrays = [to_array(*column) for column in zip(columns, schema.features, strict=True)]
    return pa.RecordBatch.from_arrays(arrays, schema=schema.arrow_schema)


def _to_bitmap(flags: Array | None) -> pa.Buffer | None:
    return None if flags is None else pa.py_buffer(np.packbits(flags, bitorder="little"))


def _wrap_elements(cells: FlatColumn, feature: Feature, present: Array | None) -> pa.Array:
    values, count = cells.values, len(cells.values)
    if cells.string_offsets is not None:
        count = len(cells.string_offsets) - 1
        buffers = [pa.py_buffer(cells.string_offsets), pa.py_buffer(values)]
    elif feature.dtype == "bool":
        buffers = [_to_bitmap(values)]
    else:
        values = values.astype(np.float32) if feature.dtype == "float16" else values
        buffers = [pa.py_buffer(values)]
    return pa.Array.from_buffers(feature.element_type, count, [_to_bitmap(present), *buffers])


def _wrap_lists(items: pa.Array, offsets: Array, present: Array | None = None) -> pa.Array:
    list_type, buffers = make_list_type(items.type), [_to_bitmap(present), pa.py_buffer(offsets)]
    return pa.Array.from_buffers(list_type, len(offsets) - 1, buffers, children=[items])


def to_array(cells: FlatColumn, feature: Feature) -> pa.Array:
    if cells.nesting is None:
        array = _wrap_cells(cells, feature)
    else:
        array = _wrap_cells(cells.get_rows(), feature.row)
        for axis, offsets in reversed(list(enumerate(cells.nesting.offsets))):
            array = _wrap_lists(array, offsets, None if axis else cells.present)
    return array if cells.record_offsets is None else _wrap_lists(array, cells.record_offsets)


def _wrap_cells(cells: FlatColumn, feature: Feature) -> pa.Array:
    rank = len(feature.shape)
    array = _wrap_elements(cells, feature, None if rank else cells.present)
    if rank == 1:
        array = _wrap_lists(array, cells.get_offsets(), cells.present)
    elif rank:
        shapes = cells.get_shapes(feature)
        for axis in reversed(range(rank)):
            size = feature.sizes[axis]
            if axis and size != VARIABLE:
                offsets = np.arange(0, len(array) + 1, size, dtype=np.int32)
            else:
                offsets = to_offsets(np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1)))
            array = _wrap_lists(array, offsets, None if axis else cells.present)
    return array
