"""Copies one field of many rows between its column and the packed rows.

    row       | size: 5 | field | field | ... |
    values    | the values' bytes |
    lengths   | for each: 1 byte, or LONG and 4 bytes |
    integers  | width: 1 | the low `width` bytes of each |

Row `n` has the column's items from `bounds[n]` to `bounds[n + 1]`. `cursors[n]` is the offset of
its next field; each call advances it. Short values are copied as `PADDING` bytes, so that much
padding must follow each row that is written, the end of `data`, and a column that is read.
"""

import numpy as np

from tfrecast.kernels.jit import compile_helper, compile_kernel
from tfrecast.kernels.memory import (
    Array,
    copy_bytes,
    int64,
    load8,
    load32,
    load64,
    store64,
    store_bytes,
    uint64,
)

SIZE_BYTES, PADDING = 5, 16
_SIZE_MASK = 256**SIZE_BYTES - 1
_LONG, _LONG_BYTES = 255, 4


@compile_helper
def _copy_value(target: Array, cursor: int, source: Array, start: int, size: int) -> None:
    if size <= PADDING and start + PADDING <= len(source):
        store64(target, cursor, load64(source, start))
        store64(target, cursor + 8, load64(source, start + 8))
    else:
        copy_bytes(target, cursor, source, start, size)


@compile_kernel
def put_sizes(sizes: Array, cursors: Array, data: Array) -> None:
    for row in range(len(cursors)):
        store_bytes(data, cursors[row], sizes[row], SIZE_BYTES)
        cursors[row] += SIZE_BYTES


@compile_kernel
def find_rows(data: Array, position: int, end: int, starts: Array) -> bool:
    """Fills `starts` with the row offsets from `position`. False unless the last ends at `end`."""
    for row in range(len(starts)):
        if position >= end:
            return False
        starts[row] = position
        position += load64(data, position) & _SIZE_MASK
    return position == end


@compile_kernel
def measure_values(width: int, bounds: Array, sizes: Array) -> None:
    for row in range(len(sizes)):
        sizes[row] += (bounds[row + 1] - bounds[row]) * width


@compile_kernel
def put_values(values: Array, width: int, bounds: Array, cursors: Array, data: Array) -> None:
    for row in range(len(cursors)):
        size = (bounds[row + 1] - bounds[row]) * width
        _copy_value(data, cursors[row], values, bounds[row] * width, size)
        cursors[row] += size


@compile_kernel
def get_values(values: Array, width: int, bounds: Array, cursors: Array, data: Array) -> None:
    for row in range(len(cursors)):
        size = (bounds[row + 1] - bounds[row]) * width
        _copy_value(values, bounds[row] * width, data, cursors[row], size)
        cursors[row] += size


@compile_kernel
def measure_lengths(offsets: Array, bounds: Array, sizes: Array) -> None:
    for row in range(len(sizes)):
        item, size = int64(bounds[row]), 0
        while item < bounds[row + 1]:
            size += 1 + _LONG_BYTES * (offsets[uint64(item + 1)] - offsets[uint64(item)] >= _LONG)
            item += 1
        sizes[row] += size


@compile_kernel
def put_lengths(offsets: Array, bounds: Array, cursors: Array, data: Array) -> None:
    for row in range(len(cursors)):
        item, position = int64(bounds[row]), cursors[row]
        while item < bounds[row + 1]:
            length = offsets[uint64(item + 1)] - offsets[uint64(item)]
            data[uint64(position)] = min(length, _LONG)
            position, item = position + 1, item + 1
            if length >= _LONG:
                store_bytes(data, position, length, _LONG_BYTES)
                position += _LONG_BYTES
        cursors[row] = position


@compile_kernel
def get_lengths(offsets: Array, bounds: Array, cursors: Array, data: Array) -> None:
    item = total = offsets[0] = 0
    for row in range(len(cursors)):
        position = cursors[row]
        while item < bounds[row + 1]:
            length = load8(data, position)
            position, item = position + 1, item + 1
            if length == _LONG:
                length = load32(data, position)
                position += _LONG_BYTES
            total += length
            offsets[uint64(item)] = total
        cursors[row] = position


@compile_kernel
def measure_integers(values: Array, widths: Array, bounds: Array, sizes: Array) -> None:
    """Adds each row's field size to `sizes`, and stores its integer width in `widths`."""
    for row in range(len(sizes)):
        items, bits = values[bounds[row] : bounds[row + 1]], 0
        for item in range(len(items)):
            bits |= items[item]
        widths[row] = 8 if bits >> 32 else 4 if bits >> 16 else 2 if bits >> 8 else 1
        sizes[row] += 1 + len(items) * widths[row]


@compile_helper
def _cast_values(target: Array, source: Array) -> None:
    for item in range(len(source)):
        target[item] = source[item]


@compile_kernel
def put_integers(values: Array, widths: Array, bounds: Array, cursors: Array, data: Array) -> None:
    for row in range(len(cursors)):
        items = values[bounds[row] : bounds[row + 1]]
        width, position = int64(widths[row]), cursors[row]
        data[position] = width
        cursors[row] += 1 + len(items) * width
        field = data[position + 1 : cursors[row]]
        if width == 1:
            _cast_values(field, items)
        elif width == 2:
            _cast_values(field.view(np.uint16), items)
        elif width == 4:
            _cast_values(field.view(np.uint32), items)
        else:
            _cast_values(field.view(np.int64), items)


@compile_kernel
def get_integers(values: Array, bounds: Array, cursors: Array, data: Array) -> None:
    for row in range(len(cursors)):
        items, position = values[bounds[row] : bounds[row + 1]], cursors[row]
        width = load8(data, position)
        cursors[row] += 1 + len(items) * width
        field = data[position + 1 : cursors[row]]
        if width == 1:
            _cast_values(items, field)
        elif width == 2:
            _cast_values(items, field.view(np.uint16))
        elif width == 4:
            _cast_values(items, field.view(np.uint32))
        else:
            _cast_values(items, field.view(np.int64))
