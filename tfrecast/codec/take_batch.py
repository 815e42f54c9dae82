"""Selects rows of a batch. Arrow's `take` is slow on long lists."""

import pyarrow as pa

from tfrecast.codec.flat_column import to_offsets
from tfrecast.kernels.memory import Array

# Above this mean length, copying each list as a range is faster than gathering its values.
_LONG_LIST_LENGTH = 48


def take_rows(batch: pa.RecordBatch, rows: Array) -> pa.RecordBatch:
    indexes = pa.array(rows)
    columns = [
        _take_lists(column, rows) if _has_long_lists(column) else column.take(indexes)
        for column in batch.columns
    ]
    return pa.RecordBatch.from_arrays(columns, schema=batch.schema)


def _has_long_lists(column: pa.Array) -> bool:
    return pa.types.is_list(column.type) and column.nbytes > 4 * _LONG_LIST_LENGTH * len(column)


def _take_lists(lists: pa.ListArray, rows: Array) -> pa.Array:
    offsets = lists.offsets.to_numpy()
    starts, sizes = offsets[rows], offsets[rows + 1] - offsets[rows]
    values = pa.ListViewArray.from_arrays(starts, sizes, lists.values).flatten()
    nulls = lists.is_null().take(rows) if lists.null_count else None
    return pa.ListArray.from_arrays(to_offsets(sizes), values, lists.type, mask=nulls)
