"""Bounds the memory of expressions such as `[tokens[i:] for i in range(len(tokens))]`."""

from collections.abc import Iterable
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfrecast.kernels.memory import Array
from tfrecast.limits import MIB

# Large, since most lambdas copy nothing and each slice costs a query.
_WORST_CASE_BYTES = 256 * MIB


def slice_by_memory(batch: pa.RecordBatch, captured: Iterable[str]) -> list[pa.RecordBatch]:
    """Returns slices that stay small if each `captured` value is copied for each row element."""
    lengths = dict(zip(batch.schema.names, map(_get_lengths, batch.columns), strict=True))
    copy_bytes = sum(lengths[n] * (batch[n].nbytes / max(lengths[n].sum(), 1)) for n in captured)
    max_bytes = np.cumsum(copy_bytes * sum(lengths.values()))
    ends = np.flatnonzero(np.diff(max_bytes // _WORST_CASE_BYTES)) + 1
    return [batch[start:end] for start, end in pairwise([0, *ends.tolist(), len(batch)])]


def _get_lengths(array: pa.Array) -> Array:
    if pa.types.is_list(array.type):
        return pc.list_value_length(array).fill_null(0).to_numpy()
    if array.type in (pa.string(), pa.binary()):
        return pc.binary_length(array).fill_null(0).to_numpy()
    return np.zeros(len(array), np.int32)
