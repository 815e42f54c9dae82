"""The first pass over a block: validates each record's structure and indexes its values.

    Example, SequenceExample   1: Features, 2: FeatureLists
    Features, FeatureLists     1: map entry, repeated
    map entry                  1: key, 2: Feature or FeatureList
    FeatureList                1: Feature, repeated
    Feature                    one of 1: BytesList, 2: FloatList, 3: Int64List
    each list                  1: a value, or packed values, repeated

A record is a range of *entries*, one for each key. An entry is a range of *cells*, one for each
Feature. A cell is a range of *runs*: one bytes value, or contiguous numbers. A single unpacked
number is also a run, so later passes handle only one form. The index is independent of the schema.
"""

from typing import NamedTuple

import numpy as np

from tfrecast.kernels.jit import compile_helper, compile_kernel
from tfrecast.kernels.keys import TABLE_FULL, KeyTable, find_key
from tfrecast.kernels.memory import Array, int64, uint64
from tfrecast.kernels.wire import (
    BYTES_LIST,
    FIELD_1,
    FIELD_2,
    FIELD_3,
    FIXED32,
    INT64_LIST,
    INVALID,
    LEN,
    NO_KIND,
    VARINT,
    count_varints,
    read_field,
)

OK, MALFORMED, UNKNOWN_FIELD, INDEX_FULL, KEYS_FULL = range(5)

# Unsigned, so that numba omits the negative-index check.
ENTRY = np.dtype([(name, np.uint32) for name in ("key", "first_cell", "end_cell")])
CELL = np.dtype([(name, np.uint32) for name in ("kind", "count", "first_run", "end_run")])
RUN = np.dtype([(name, np.uint32) for name in ("start", "end")])

# The tag of an unpacked value, indexed by kind.
_UNPACKED_TAGS = np.array([FIELD_1, FIELD_1, 1 << 3 | FIXED32, 1 << 3 | VARINT])


class Index(NamedTuple):
    # For each record: its status, and the index of its first entry. An invalid record has none.
    status: Array
    first_entry: Array
    entries: Array
    cells: Array
    runs: Array


@compile_helper
def _get_error_status(tag: int) -> int:
    return MALFORMED if tag == INVALID else UNKNOWN_FIELD


class _Cell(NamedTuple):
    """A CELL that is being parsed, with the total byte size of its runs."""

    kind: int
    values: int
    first_run: int
    end_run: int
    size: int


@compile_helper
def _merge_feature(
    data: Array, position: int, end: int, runs: Array, cell: _Cell
) -> tuple[int, _Cell]:
    kind, values, first_run, end_run, size = cell
    while position < end:
        tag, inner, position = read_field(data, position, end)
        if (tag & 7 != LEN) | (tag < FIELD_1) | (tag > FIELD_3):
            return _get_error_status(tag), cell
        if tag >> 3 != kind:
            values, end_run = 0, first_run
        kind = tag >> 3
        while inner < position:
            tag, start, inner = read_field(data, inner, position)
            if tag != FIELD_1 and tag != _UNPACKED_TAGS[kind]:
                return _get_error_status(tag), cell
            count = _count_values(data, start, inner, kind)
            if count == INVALID:
                return MALFORMED, cell
            if end_run == len(runs):
                return INDEX_FULL, cell
            run = runs[uint64(end_run)]
            run["start"], run["end"] = start, inner
            values, end_run, size = values + count, end_run + 1, size + inner - start
    return OK, _Cell(kind, values, first_run, end_run, size)


@compile_helper
def _count_values(data: Array, start: int, end: int, kind: int) -> int:
    size = end - start
    if kind == INT64_LIST:
        return count_varints(data, start, end)
    return 1 if kind == BYTES_LIST else INVALID if size & 3 else size >> 2


@compile_helper
def _store_cell(cells: Array, slot: int, cell: _Cell) -> bool:
    if slot == len(cells):
        return False
    stored = cells[uint64(slot)]
    stored["kind"], stored["count"] = cell.kind, cell.values
    stored["first_run"], stored["end_run"] = cell.first_run, cell.end_run
    return True


@compile_helper
def _index_entry(
    data: Array, position: int, end: int, is_list: bool, index: Index, slot: int, table: KeyTable
) -> int:
    first_cell = end_cell = int64(index.entries[uint64(slot - 1)]["end_cell"])
    first_run = int64(index.cells[uint64(first_cell - 1)]["end_run"])
    cell = _Cell(NO_KIND, 0, first_run, first_run, 0)
    key_start = key_end = values = 0
    while position < end:
        tag, inner, position = read_field(data, position, end)
        if tag == FIELD_1:
            key_start, key_end = inner, position
            continue
        if tag != FIELD_2:
            return _get_error_status(tag)
        # A Feature is the entire value; a FeatureList contains one Feature per step.
        while inner < position:
            start, inner = inner, position
            if is_list:
                tag, start, inner = read_field(data, start, position)
                if tag != FIELD_1:
                    return _get_error_status(tag)
            status, cell = _merge_feature(data, start, inner, index.runs, cell)
            if status != OK:
                return status
            if is_list:
                if not _store_cell(index.cells, end_cell, cell):
                    return INDEX_FULL
                end_cell, values = end_cell + 1, values + cell.values
                cell = _Cell(NO_KIND, 0, cell.end_run, cell.end_run, cell.size)
    if not is_list:
        if not _store_cell(index.cells, end_cell, cell):
            return INDEX_FULL
        end_cell, values = end_cell + 1, cell.values
    key = find_key(table, data, key_start, key_end, int64(is_list))
    if key == TABLE_FULL:
        return KEYS_FULL
    entry, totals = index.entries[uint64(slot)], table.keys[uint64(key)]
    entry["key"], entry["first_cell"], entry["end_cell"] = key, first_cell, end_cell
    totals["cells"] += end_cell - first_cell
    totals["values"] += values
    totals["bytes"] += cell.size
    return OK


@compile_helper
def _index_record(
    data: Array, position: int, end: int, index: Index, slot: int, table: KeyTable
) -> tuple[int, int]:
    """Adds entries starting at `slot`. Returns a status and the next free entry slot."""
    while position < end:
        section, inner, position = read_field(data, position, end)
        if section != FIELD_1 and section != FIELD_2:
            return _get_error_status(section), slot
        while inner < position:
            tag, start, inner = read_field(data, inner, position)
            if tag != FIELD_1:
                return _get_error_status(tag), slot
            if slot == len(index.entries):
                return INDEX_FULL, slot
            status = _index_entry(data, start, inner, section == FIELD_2, index, slot, table)
            if status != OK:
                return status, slot
            slot += 1
    return OK, slot


@compile_kernel
def _index_block(data: Array, starts: Array, ends: Array, index: Index, table: KeyTable) -> int:
    # Entry 0 and cell 0 are sentinels: they represent an absent key and precede the real ones.
    absent, no_kind = index.entries[0], index.cells[0]
    absent["first_cell"], absent["end_cell"] = 0, 1
    no_kind["kind"] = no_kind["count"] = no_kind["first_run"] = no_kind["end_run"] = 0
    index.first_entry[0] = 1
    for row in range(len(starts)):
        first = index.first_entry[row]
        status, next_entry = _index_record(data, starts[row], ends[row], index, first, table)
        if status >= INDEX_FULL:
            return status
        index.status[row] = status
        index.first_entry[row + 1] = next_entry if status == OK else first
    return OK


class Indexer:
    """Indexes successive blocks into reused arrays, which grow on demand."""

    def __init__(self) -> None:
        self.table = KeyTable.from_capacity(64, 4096)
        self._allocate_arrays(1024)

    def _allocate_arrays(self, capacity: int) -> None:
        self._arrays = [np.empty(capacity, dtype) for dtype in (ENTRY, CELL, RUN)]

    def reset_keys(self, growth: int = 1) -> None:
        """Replaces `table` with an empty one, `growth` times as large. Key indexes restart at 0."""
        keys, text = self.table.keys, self.table.text
        self.table = KeyTable.from_capacity(growth * len(keys), growth * len(text))

    def index_records(self, data: Array, starts: Array, ends: Array) -> Index:
        """Returns an index that is valid until the next call."""
        count = len(starts)
        while True:
            index = Index(np.empty(count, np.uint8), np.empty(count + 1, np.int64), *self._arrays)
            for total in ("cells", "values", "bytes"):
                self.table.keys[total] = 0
            status = _index_block(data, starts, ends, index, self.table)
            if status == OK:
                return index
            if status == INDEX_FULL:
                self._allocate_arrays(4 * len(index.runs))
            else:
                self.reset_keys(growth=2)
