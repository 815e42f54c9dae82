"""Inflates and deflates values that are each one zlib stream."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
from isal import isal_zlib

from tfrecast.codec import hints
from tfrecast.codec.flat_column import FlatColumn, to_offsets
from tfrecast.codec.validation_result import Checker, Reason
from tfrecast.kernels.memory import Array, as_bytes
from tfrecast.limits import MAX_RECORD_BYTES, MIB


def inflate_cells(data: Array, ranges: FlatColumn, checker: Checker) -> FlatColumn:
    """Inflates each cell, a RUN of `data` in `ranges.values`. Invalid cells become absent."""
    feature, result, view = checker.feature, checker.result, data.data
    width = feature.numpy_type.itemsize
    max_cell_bytes = feature.fixed_count * width if feature.fixed_count else MAX_RECORD_BYTES + 1
    cells = np.flatnonzero(ranges.get_presence())
    if feature.fixed_count:
        result.reserve_bytes(len(cells) * max_cell_bytes)
    capacity = len(cells) * max_cell_bytes if feature.fixed_count else result.remaining_bytes
    corrupt, oversized = np.zeros(len(ranges), np.bool_), np.zeros(len(ranges), np.bool_)
    inflated, sizes = bytearray(), np.zeros(len(ranges), np.int64)
    streams = zip(cells.tolist(), ranges.values[cells].tolist(), strict=True)
    for done_count, (cell, (start, end)) in enumerate(streams, 1):
        stream, remaining = isal_zlib.decompressobj(), capacity - len(inflated)
        try:
            # One extra byte detects output that exceeds the limit.
            value = stream.decompress(view[start:end], min(max_cell_bytes, remaining) + 1)
        except isal_zlib.error:  # type: ignore[misc]
            value = b""
        if len(value) > max_cell_bytes:
            oversized[cell] = True
        elif len(value) > remaining:
            result.reserve_bytes((capacity + 1) * len(cells) / done_count)
        elif not stream.eof or stream.unused_data:
            corrupt[cell] = True
        else:
            inflated += value
            sizes[cell] = len(value)
        # Splits early if the projected size exceeds `capacity`, because a split repeats this work.
        projected_bytes = len(inflated) * len(cells) / done_count
        if len(inflated) > MIB and result.row_count > 1 and projected_bytes > capacity:
            result.reserve_bytes(projected_bytes)
    if not feature.fixed_count:
        result.reserve_bytes(int(sizes.sum()))
    checker.fail_unreadable(
        Reason.WRONG_SHAPE if feature.fixed_count else Reason.TOO_LARGE,
        oversized,
        lambda cell: hints.explain_inflated_size(feature, max_cell_bytes, checker.has_row_cells),
    )
    checker.fail_unreadable(
        Reason.BAD_ZLIB,
        corrupt,
        lambda cell: hints.explain_zlib(feature, data[slice(*ranges.values[cell].item())]),
    )
    present = ranges.get_presence() & ~corrupt & ~oversized
    return replace(ranges, values=as_bytes(inflated), offsets=to_offsets(sizes), present=present)


def deflate_ranges(data: Array, offsets: Array) -> tuple[Array, Array]:
    """Compresses each range of `data`. Returns the concatenated streams and their offsets."""
    view = data.data
    streams = [isal_zlib.compress(view[start:end]) for start, end in pairwise(offsets.tolist())]
    sizes = np.fromiter(map(len, streams), np.int64, len(streams))
    return as_bytes(b"".join(streams)), to_offsets(sizes)
