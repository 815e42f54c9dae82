"""The second pass over a block: copies each declared key's values into flat column buffers.

All columns share three buffers, in which each column has a separate region:

    values    int64s, float32s, the bytes of strings, or the byte ranges of packed values
    offsets   int32s: the start of each string, each cell's values and each record's cells
    states    for each cell, whether it is present, absent or invalid
"""

from typing import NamedTuple

import numpy as np

from tfrecast.kernels.index import Index
from tfrecast.kernels.jit import compile_helper, compile_kernel
from tfrecast.kernels.memory import (
    Array,
    allocate_array,
    copy_bytes,
    int64,
    likely,
    load64,
    store64,
    uint64,
)
from tfrecast.kernels.wire import BYTES_LIST, FLOAT_LIST, INT64_LIST, NO_KIND, unpack_varints

# Column modes. SPANS is for raw and tensor values: it stores each value's byte range as a RUN.
STRINGS, FLOATS, INTS, BYTE_RANGES = BYTES_LIST, FLOAT_LIST, INT64_LIST, 4
_KIND_OF_MODE = np.array([NO_KIND, BYTES_LIST, FLOAT_LIST, INT64_LIST, BYTES_LIST])
_WIDTH_OF_MODE = np.array([0, 0, 4, 8, 8])

# The state of an invalid cell is WRONG + its kind.
ABSENT, PRESENT, INVALID_CELL = 0, 1, 2

# The roles of a key that has no column.
IGNORED, UNDECLARED = -1, -2

# Short values are copied as two 8-byte words, which may overrun the end of a region.
_PADDING = 16


class Column(NamedTuple):
    mode: int
    # A single-valued column accepts at most one value per cell, and reserves a slot if absent.
    is_single: int
    is_list: int
    # The constraints on a valid cell, derived from `mode` and `is_single`.
    kind: int
    max_values: int
    # The index of this column's entry in the current record.
    entry: int
    # The next write offset in each region.
    value: int
    state: int
    string_end: int
    cell_end: int
    record_end: int
    # Running totals.
    absent: int
    wrong: int
    absent_lists: int


COLUMN = np.dtype([(name, np.int64) for name in Column._fields])


class Buffers(NamedTuple):
    values: Array
    offsets: Array
    states: Array
    # The value count of each invalid cell.
    value_counts: Array


@compile_helper
def _push_end(offsets: Array, index: int, size: int) -> int:
    offsets[uint64(index)] = offsets[uint64(index - 1)] + size
    return index + 1


@compile_helper
def _copy_run(target: Array, cursor: int, data: Array, start: int, size: int) -> int:
    if not likely((size <= _PADDING) & (start + _PADDING <= len(data))):
        return copy_bytes(target, cursor, data, start, size)
    store64(target, cursor, load64(data, start))
    store64(target, cursor + 8, load64(data, start + 8))
    return cursor + size


@compile_helper
def _gather_cell(data: Array, index: Index, cell: np.void, column: np.void, out: Buffers) -> None:
    mode, count, cursor = column["mode"], int64(cell["count"]), column["value"]
    state = PRESENT
    if not likely(count != 0):
        if cell["kind"] == NO_KIND or column["is_single"]:
            state = ABSENT
            column["absent"] += 1
    elif not likely((cell["kind"] == column["kind"]) & (count <= column["max_values"])):
        state = INVALID_CELL + cell["kind"]
        out.value_counts[column["state"]] = count
        column["wrong"] += 1
        count = 0
    out.states[uint64(column["state"])] = state
    column["state"] += 1
    if count:
        run_index = int64(cell["first_run"])
        while run_index < cell["end_run"]:
            run = index.runs[uint64(run_index)]
            run_index += 1
            start, end = int64(run["start"]), int64(run["end"])
            if mode == INTS:
                cursor = unpack_varints(data, start, end, out.values, cursor)
            elif mode == BYTE_RANGES:
                store64(out.values, cursor, start | end << 32)
                cursor += 8
            else:
                cursor = _copy_run(out.values, cursor, data, start, end - start)
                if mode == STRINGS:
                    column["string_end"] = _push_end(out.offsets, column["string_end"], end - start)
    elif column["is_single"]:
        store64(out.values, cursor, 0)
        cursor += _WIDTH_OF_MODE[mode]
        if mode == STRINGS:
            column["string_end"] = _push_end(out.offsets, column["string_end"], 0)
    column["value"] = cursor
    if not column["is_single"]:
        column["cell_end"] = _push_end(out.offsets, column["cell_end"], count)


@compile_kernel
def _gather_columns(data: Array, index: Index, roles: Array, columns: Array, out: Buffers) -> bool:
    has_undeclared = False
    for row in range(len(index.status)):
        # Later entries overwrite earlier ones: the last duplicate key wins.
        for entry_index in range(index.first_entry[row], index.first_entry[row + 1]):
            role = roles[index.entries[uint64(entry_index)]["key"]]
            if role >= 0:
                columns[uint64(role)]["entry"] = entry_index
            has_undeclared |= role == UNDECLARED
        # Schema order keeps the branches predictable across records, regardless of key order.
        for column_index in range(len(columns)):
            column = columns[column_index]
            entry = index.entries[uint64(column["entry"])]
            first, end = int64(entry["first_cell"]), int64(entry["end_cell"])
            if column["is_list"]:
                if column["entry"] == 0:
                    column["absent_lists"] += 1
                    end = first
                column["record_end"] = _push_end(out.offsets, column["record_end"], end - first)
            column["entry"] = 0
            while first < end:
                _gather_cell(data, index, index.cells[uint64(first)], column, out)
                first += 1
    return has_undeclared


class GatherResult(NamedTuple):
    buffers: Buffers
    # Each column's COLUMN before and after the pass; the offsets delimit its regions.
    before: Array
    after: Array
    has_undeclared: bool


def gather_columns(
    data: Array, index: Index, keys: Array, roles: Array, columns: Array
) -> GatherResult:
    """`roles` maps each of `keys` to a column index, IGNORED or UNDECLARED."""
    row_count = len(index.status)
    totals: Array = np.zeros(len(columns), keys.dtype)
    totals[roles[roles >= 0]] = keys[roles >= 0]
    is_list, is_single, mode = columns["is_list"], columns["is_single"], columns["mode"]
    cells = np.where(is_list, totals["cells"], row_count)
    values = np.where(is_single, cells, totals["values"])
    value_bytes = np.where(mode == STRINGS, totals["bytes"], values * _WIDTH_OF_MODE[mode])
    offset_counts = [values * (mode == STRINGS), cells * (1 - is_single), row_count * is_list]

    before = columns.copy()
    before["kind"], before["max_values"] = _KIND_OF_MODE[mode], np.where(is_single, 1, len(data))
    before["value"], value_total = _allocate_regions((value_bytes + _PADDING + 63) & ~63)
    before["state"], state_total = _allocate_regions(cells)
    starts, offset_total = _allocate_regions(np.hstack(offset_counts) + 1)
    before["string_end"], before["cell_end"], before["record_end"] = np.split(starts + 1, 3)
    buffers = Buffers(
        allocate_array(value_total),
        allocate_array(offset_total, np.int32),
        allocate_array(state_total),
        allocate_array(state_total, np.int32),
    )
    buffers.offsets[starts] = 0
    after = before.copy()
    return GatherResult(buffers, before, after, _gather_columns(data, index, roles, after, buffers))


def _allocate_regions(sizes: Array) -> tuple[Array, int]:
    ends = np.cumsum(sizes)
    return ends - sizes, int(ends[-1])
