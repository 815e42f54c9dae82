"""Chooses each Parquet column's encoding and codec from a sample of its first row group.

pyarrow's defaults hash every value into a dictionary and compress every page, which on floats,
identifiers and images costs most of the time and saves nothing.

The only encodings are PLAIN and the dictionary. Some readers give wrong values for the others.
"""

import math
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tfrecast.limits import MIB

_SAMPLE_VALUES = 8192
_SAMPLE_BYTES = MIB
# Statistics of longer values prune nothing, and cost a comparison and a copy.
_LONG_VALUE_BYTES = 256
# pyarrow falls back to PLAIN once a dictionary exceeds this size.
_DICTIONARY_BYTES = MIB
# Pages that fit the CPU cache are faster to write, unless they hold only a few values.
_PAGE_BYTES = 256 * 1024
_MAX_PAGE_ROWS = 65536
# Maximum growth in file size accepted for skipping a dictionary or compression.
_MAX_SIZE_RATIO = 1.1


class _LeafProfile(NamedTuple):
    """The leaf values of one column. Sizes are estimates for the row group."""

    path: str
    value_bytes: float
    uses_dictionary: bool
    has_statistics: bool
    encoded_bytes: float
    min_bytes: float


def choose_settings(table: pa.Table, compression: str | None) -> dict[str, Any]:
    """Returns `pq.ParquetWriter` arguments. Without `compression`, uses snappy where effective."""
    leaves = list(map(_profile_column, table.column_names, table.columns, strict=True))
    uncompressed = _select_uncompressed_leaves(leaves)
    max_width = max(leaf.value_bytes for leaf in leaves)
    page_bytes = int(min(max(16 * max_width, _PAGE_BYTES), 8 * _PAGE_BYTES))
    # A page ends only between batches, so values longer than a number need small ones.
    batch_size = _MAX_PAGE_ROWS if max_width <= 8 else math.ceil(page_bytes / max_width / 4)
    with_dictionary = [leaf for leaf in leaves if leaf.uses_dictionary]
    with_statistics = [leaf for leaf in leaves if leaf.has_statistics]
    return {
        "use_dictionary": _get_exclusive_paths(leaves, with_dictionary),
        "compression": compression
        or {leaf.path: "snappy" for leaf in leaves}
        | dict.fromkeys(_get_exclusive_paths(leaves, uncompressed), "none"),
        "write_statistics": _get_exclusive_paths(leaves, with_statistics),
        "data_page_size": page_bytes,
        "max_rows_per_page": _MAX_PAGE_ROWS,
        "write_batch_size": batch_size,
        # Every type here maps to a Parquet type, so readers need no copy of the Arrow schema.
        "store_schema": False,
    }


def _get_exclusive_paths(leaves: list[_LeafProfile], chosen: list[_LeafProfile]) -> list[str]:
    """Returns the paths that belong only to `chosen` leaves.

    pyarrow applies a setting by dotted path, which a list `a` shares with `a.list.element`.
    """
    path_counts = Counter(leaf.path for leaf in leaves)
    chosen_counts = Counter(leaf.path for leaf in chosen)
    return [path for path, count in chosen_counts.items() if count == path_counts[path]]


def _select_uncompressed_leaves(leaves: list[_LeafProfile]) -> list[_LeafProfile]:
    """Returns the least compressible `leaves`, as many as `_MAX_SIZE_RATIO` allows."""
    remaining_bytes = (_MAX_SIZE_RATIO - 1) * sum(leaf.min_bytes for leaf in leaves)
    # Dictionary indices compress quickly, and their ratio is not estimated.
    plain = [leaf for leaf in leaves if leaf.encoded_bytes and not leaf.uses_dictionary]
    skipped = []
    for leaf in sorted(plain, key=lambda leaf: -leaf.min_bytes / leaf.encoded_bytes):
        saving = leaf.encoded_bytes - leaf.min_bytes
        # Always compress a column that halves, however large the file: it may be read alone.
        if saving <= min(remaining_bytes, leaf.encoded_bytes / 2):
            remaining_bytes -= max(saving, 0)
            skipped.append(leaf)
    return skipped


def _profile_column(name: str, column: pa.ChunkedArray) -> _LeafProfile:
    values, path = max(column.chunks, key=len, default=pa.array([], column.type)), name
    rows = len(values)
    sample_fraction = rows / max(len(column), 1)
    while pa.types.is_list(values.type):
        values, path = values.flatten(), f"{path}.list.element"
    if len(values) > 8 * _SAMPLE_VALUES * rows:
        # A long row may start unlike the rest, and pyarrow keeps a dictionary until its end.
        stride = len(values) // _SAMPLE_VALUES
        values, sample_fraction = values[::stride], sample_fraction / stride
    is_scalar = path == name
    valid_count = len(values) - values.null_count
    is_measurable = valid_count and not pa.types.is_boolean(values.type)
    size = _estimate_value_bytes(values) if is_measurable else 1
    is_short_scalar = is_scalar and size < _LONG_VALUE_BYTES
    has_statistics = is_short_scalar and not _has_unsafe_statistics(values.type)
    # With pandas 3, fastparquet reads lists of PLAIN strings as nulls.
    needs_dictionary = not is_scalar and pa.types.is_string(values.type)
    sample = _sample_values(values, _SAMPLE_VALUES, size)
    if not is_measurable or len(sample) < (1 if 2 * size > _SAMPLE_BYTES else 2):
        return _LeafProfile(path, size, needs_dictionary, has_statistics, 0, 0)

    count = valid_count / sample_fraction
    plain_bytes = count * size
    indexed_bytes = _estimate_dictionary_bytes(values, sample, count, size)
    if indexed_bytes * _MAX_SIZE_RATIO < plain_bytes and not (
        is_scalar and _has_unsafe_dictionary(sample)
    ):
        return _LeafProfile(path, size, True, has_statistics, indexed_bytes, indexed_bytes)
    min_bytes = min(plain_bytes, indexed_bytes, plain_bytes * _estimate_compression_ratio(sample))
    return _LeafProfile(path, size, needs_dictionary, has_statistics, plain_bytes, min_bytes)


def _estimate_dictionary_bytes(
    values: pa.Array, sample: pa.Array, count: float, value_bytes: float
) -> float:
    """Returns the dictionary-encoded size of `count` values, or infinity on overflow."""
    distinct = _estimate_cardinality(sample, count)
    if len(sample) < distinct < _DICTIONARY_BYTES / value_bytes and count > 64 * len(sample):
        # A small sample misses most of a long tail.
        larger_sample = _sample_values(values, 8 * _SAMPLE_VALUES, value_bytes)
        distinct = _estimate_cardinality(larger_sample, count)
    # A dictionary that overflows late has still encoded most of the values.
    if distinct * value_bytes > 1.5 * _DICTIONARY_BYTES:
        return math.inf
    return count * math.log2(distinct) / 8 + distinct * value_bytes


def _sample_values(values: pa.Array, count: int, value_bytes: float) -> pa.Array:
    """Returns about `count` leading non-null values, limited to about `_SAMPLE_BYTES`."""
    sample_size = max(1, min(count, int(_SAMPLE_BYTES / value_bytes)))
    valid_count = max(len(values) - values.null_count, 1)
    return values[: sample_size * len(values) // valid_count].drop_null()


def _estimate_value_bytes(values: pa.Array) -> float:
    """Parquet has no number narrower than four bytes, and puts a length before each string."""
    if pa.types.is_primitive(values.type):
        return max(values.type.byte_width, 4)
    return values.nbytes / (len(values) - values.null_count)


def _is_stored_as_milliseconds(data_type: pa.DataType) -> bool:
    """Spark truncates a filter's timestamp to milliseconds before it prunes row groups."""
    return bool(pa.types.is_timestamp(data_type) and data_type.unit in ("s", "ms"))


def _has_unsafe_statistics(data_type: pa.DataType) -> bool:
    """Whether a reader may fail, or skip matching rows, because of a minimum and maximum."""
    # Trino reads these as signed, and rejects the file if the maximum is then below the minimum.
    if data_type in (pa.uint32(), pa.uint64()):
        return True
    # Float statistics omit NaN, which may occur in any row group, after the settings are fixed.
    return pa.types.is_floating(data_type) or _is_stored_as_milliseconds(data_type)


def _has_unsafe_dictionary(sample: pa.Array) -> bool:
    """Returns whether Spark's dictionary filtering may skip matching rows."""
    if not pa.types.is_floating(sample.type):
        return _is_stored_as_milliseconds(sample.type)
    # It compares bits there, so `x = 0` does not find -0.0.
    floats = sample.to_numpy()
    return bool(np.signbit(floats[floats == 0]).any())


def _estimate_cardinality(sample: pa.Array, total: float) -> float:
    """Estimates the distinct count of the `total` values from which `sample` was taken."""
    if len(sample) == 1:
        return total
    counts = sample.value_counts().field("counts").to_numpy()
    singletons, doubletons = np.count_nonzero(counts == 1), np.count_nonzero(counts == 2)
    # The Chao1 estimate of unseen values, capped by the sample's rate of singletons.
    chao1 = singletons * (singletons - 1) / (2 * (doubletons + 1))
    unseen = min(chao1, singletons * (total / len(sample) - 1))
    return float(len(counts) + unseen)


def _estimate_compression_ratio(sample: pa.Array) -> float:
    """Returns the snappy-compressed size of `sample` as a fraction of its PLAIN size."""
    length_bytes = 0
    if not pa.types.is_primitive(sample.type):
        length_bytes = 4 * len(sample)
    elif sample.type.byte_width < 4:
        sample = pa.array(sample.to_numpy().astype(np.int32))
    # A slice shares its buffer with other rows, so find its own part.
    data = sample.buffers()[-1]
    if length_bytes:
        offsets = np.frombuffer(sample.buffers()[1], np.int32)
        start, end = offsets[[sample.offset, sample.offset + len(sample)]]
    else:
        start, end = sample.type.byte_width * np.add(sample.offset, [0, len(sample)])
    data = data[start : min(end, start + _SAMPLE_BYTES)]
    # Length prefixes are mostly zero bytes, and are assumed to compress to nothing.
    return len(pa.compress(data, "snappy")) / (len(data) + length_bytes)
