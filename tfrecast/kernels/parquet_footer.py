"""Reads the null counts from a Parquet footer, which uses Thrift's compact protocol.

    struct   fields, then a 0
    field    a byte: the delta from the previous field id << 4 | its type; then the value
    list     a byte: its size << 4 | its items' type; a varint size if that is 15; then the items

pyarrow returns a count only with the minimum and maximum, and aborts if one of those is too short.
"""

import numpy as np

from tfrecast.kernels.jit import compile_helper, compile_kernel
from tfrecast.kernels.memory import Array, load8
from tfrecast.kernels.wire import INVALID, read_varint

UNKNOWN = -1

_STOP, _TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST = range(10)
_STRUCT = 12
_LONG_LIST = 15
_MAX_DEPTH = 16
# The field ids on the path to a count: row_groups, columns, meta_data, statistics and null_count.
_PATH = np.array([4, 1, 3, 12, 3])
_IN_ROW_GROUP, _IN_COLUMN = 1, 2


@compile_helper
def _read_integer(data: Array, position: int) -> tuple[int, int]:
    zigzag, position = read_varint(data, position, len(data))
    return (zigzag >> 1) ^ -(zigzag & 1), position


@compile_helper
def _skip_item(data: Array, position: int, kind: int) -> int:
    if kind <= _BYTE or kind == _DOUBLE:
        return position + (8 if kind == _DOUBLE else 1)
    value, position = read_varint(data, position, len(data))
    is_sized = kind == _BINARY and position != INVALID
    return position + min(max(value, 0), len(data)) if is_sized else position


@compile_helper
def _is_on_path(fields: Array, depth: int) -> bool:
    """Whether the struct at `depth` is on `_PATH`."""
    is_on_path = depth <= len(_PATH)
    for level in range(min(depth, len(_PATH))):
        is_on_path &= fields[level] == _PATH[level]
    return is_on_path


@compile_kernel
def _walk_footer(data: Array, fields: Array, structs_left: Array, counts: Array) -> None:
    """For each depth, `fields` has the last field id, and `structs_left` the remaining items."""
    position = depth = group = column = 0
    while 0 <= position < len(data) and 0 <= depth < _MAX_DEPTH:
        header, position = load8(data, position), position + 1
        if header == _STOP:
            if depth == _IN_ROW_GROUP and _is_on_path(fields, depth):
                group, column = group + 1, 0
            column += depth == _IN_COLUMN and _is_on_path(fields, depth)
            fields[depth], structs_left[depth] = 0, structs_left[depth] - 1
            depth -= structs_left[depth] <= 0
            continue
        kind, item_count = header & 15, 1
        fields[depth] += header >> 4
        if not header >> 4:
            fields[depth], position = _read_integer(data, position)
        if kind in (_TRUE, _FALSE):
            continue
        if kind == _LIST and 0 <= position < len(data):
            header, position = load8(data, position), position + 1
            kind, item_count = header & 15, header >> 4
            if item_count == _LONG_LIST:
                item_count, position = read_varint(data, position, len(data))
        if position == INVALID:
            return
        if kind == _STRUCT:
            structs_left[depth + 1] = item_count
            depth += item_count > 0
        elif kind > _BINARY:
            # Parquet uses no other collection type, so the remaining counts stay UNKNOWN.
            return
        elif depth + 1 == len(_PATH) and _is_on_path(fields, depth + 1):
            count, position = _read_integer(data, position)
            if group < counts.shape[0] and column < counts.shape[1]:
                counts[group, column] = count
        else:
            while item_count > 0 and 0 <= position < len(data):
                position, item_count = _skip_item(data, position, kind), item_count - 1


def read_null_counts(footer: Array, row_group_count: int, column_count: int) -> Array:
    """Returns the null count, or UNKNOWN, for each row group and column."""
    counts = np.full((row_group_count, column_count), UNKNOWN)
    fields, structs_left = np.zeros((2, _MAX_DEPTH + 1), np.int64)
    _walk_footer(footer, fields, structs_left, counts)
    return counts
