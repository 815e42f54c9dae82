"""Computes statistics of each key's values in a block, for schema inference.

Every statistic is a count, or the minimum and maximum of an integer, so results merge by addition
and by taking minima and maxima.
"""

from typing import NamedTuple

import numpy as np

from tfrecast.kernels import tensor
from tfrecast.kernels.index import Index
from tfrecast.kernels.jit import compile_helper, compile_kernel
from tfrecast.kernels.memory import Array, int64, load32
from tfrecast.kernels.signatures import FORMATS, TENSOR, match_signature
from tfrecast.kernels.text import is_text
from tfrecast.kernels.wire import BYTES_LIST, FLOAT_LIST, NO_KIND, read_varint
from tfrecast.limits import MAX_RANK

# Counts. Indexes 0 to 3 count cells: those with no kind, or with values of that kind.
RECORDS, EMPTY, NOT_TEXT, NOT_TENSOR, NANS = range(4, 9)
# SIGNATURE + an index of FORMATS counts the non-empty bytes values with that signature.
SIGNATURE = 9
COUNTS = SIGNATURE + len(FORMATS)
# Ranges. Indexes 1 to 3 are of values: the sizes of bytes, floats as ranks, and integers.
# NaN is excluded from the ranges.
LENGTH, STEPS, TENSOR_DTYPE, TENSOR_RANK = 0, 4, 5, 6
# FIRST_ROW + kind is the range of rows with that kind; TENSOR_DIM + axis, of that axis's sizes.
FIRST_ROW, TENSOR_DIM = 6, 10
RANGES = TENSOR_DIM + MAX_RANK
_INFINITY_RANK = 0x7F800000


class KeyStatistics(NamedTuple):
    """Arrays with a row for each key."""

    counts: Array
    lows: Array
    highs: Array


@compile_helper
def rank_float(bits: int) -> int:
    """Maps a float32's bits to an integer with the same order. The mapping is its own inverse."""
    signed = int64(np.int32(bits))
    return signed ^ (signed >> 31) & 0x7FFFFFFF


@compile_helper
def _widen_range(out: KeyStatistics, key: int, measure: int, low: int, high: int) -> None:
    out.lows[key, measure] = min(out.lows[key, measure], low)
    out.highs[key, measure] = max(out.highs[key, measure], high)


@compile_helper
def _measure_bytes(
    data: Array, start: int, end: int, key: int, out: KeyStatistics, scratch: Array
) -> None:
    signature = match_signature(data, start, end)
    out.counts[key, SIGNATURE + signature] += start < end
    # One counterexample decides each check, so most large values are not scanned.
    if not out.counts[key, NOT_TEXT]:
        out.counts[key, NOT_TEXT] = not is_text(data, start, end)
    if out.counts[key, NOT_TENSOR]:
        return
    # TensorFlow writes the dtype, then the shape. Without this check, two raw bytes could parse.
    status, proto = tensor.NOT_A_TENSOR, scratch[0]
    if signature == TENSOR:
        status = tensor.measure_tensor(data, start, end, proto)
    if status != tensor.OK and not tensor.is_canonical(data, start, end, status, proto):
        out.counts[key, NOT_TENSOR] = 1
        return
    _widen_range(out, key, TENSOR_DTYPE, proto["dtype"], proto["dtype"])
    _widen_range(out, key, TENSOR_RANK, proto["rank"], proto["rank"])
    for axis in range(proto["rank"]):
        _widen_range(out, key, TENSOR_DIM + axis, proto["dims"][axis], proto["dims"][axis])


@compile_helper
def _measure_cell(
    data: Array, index: Index, cell: np.void, key: int, out: KeyStatistics, scratch: Array
) -> None:
    kind = int64(cell["kind"])
    low, high = out.lows[key, kind], out.highs[key, kind]
    for run_index in range(cell["first_run"], cell["end_run"]):
        run = index.runs[run_index]
        start, end = int64(run["start"]), int64(run["end"])
        if kind == BYTES_LIST:
            low, high = min(low, end - start), max(high, end - start)
            _measure_bytes(data, start, end, key, out, scratch)
        elif kind == FLOAT_LIST:
            previous = low, high
            for item in range((end - start) >> 2):
                rank = rank_float(load32(data, start + 4 * item))
                low, high = min(low, rank), max(high, rank)
            # NaNs rank beyond the infinities. Checking for them would slow the loop above.
            if low < ~_INFINITY_RANK or high > _INFINITY_RANK:
                low, high = previous
                for item in range((end - start) >> 2):
                    rank = rank_float(load32(data, start + 4 * item))
                    if ~_INFINITY_RANK <= rank <= _INFINITY_RANK:
                        low, high = min(low, rank), max(high, rank)
                    else:
                        out.counts[key, NANS] += 1
        else:
            while start < end:
                value, start = read_varint(data, start, end)
                low, high = min(low, value), max(high, value)
    _widen_range(out, key, kind, low, high)


@compile_kernel
def _measure_keys(
    data: Array, index: Index, out: KeyStatistics, last_entry: Array, scratch: Array
) -> None:
    for row in range(len(index.status)):
        entries = range(index.first_entry[row], index.first_entry[row + 1])
        for entry_index in entries:
            last_entry[index.entries[entry_index]["key"]] = entry_index
        for entry_index in entries:
            entry = index.entries[entry_index]
            key = int64(entry["key"])
            if last_entry[key] != entry_index:
                continue
            out.counts[key, RECORDS] += 1
            steps = int64(entry["end_cell"]) - int64(entry["first_cell"])
            _widen_range(out, key, STEPS, steps, steps)
            for cell_index in range(entry["first_cell"], entry["end_cell"]):
                cell = index.cells[cell_index]
                kind, count = int64(cell["kind"]), int64(cell["count"])
                out.counts[key, kind if count or kind == NO_KIND else EMPTY] += 1
                if kind != NO_KIND:
                    _widen_range(out, key, LENGTH, count, count)
                    _widen_range(out, key, FIRST_ROW + kind, row, row)
                    _measure_cell(data, index, cell, key, out, scratch)


def measure_keys(data: Array, index: Index, key_count: int) -> KeyStatistics:
    limits = np.iinfo(np.int64)
    out = KeyStatistics(
        np.zeros((key_count, COUNTS), np.int64),
        np.full((key_count, RANGES), limits.max),
        np.full((key_count, RANGES), limits.min),
    )
    _measure_keys(data, index, out, np.zeros(key_count, np.int64), np.zeros(1, tensor.TENSOR))
    return out
