"""Encodes cells as bytes that are equal only for equal cells, and hashes those to 128 bits.

A cell is written in parts, one level after another, so that earlier parts give each one's size:

    [[1, 2], null, []]  ->  3 | 2 -1 0 | 1 2           lengths, with -1 for null; then numbers
    ["ab", ""]          ->  2 | 2 0 | ab               text is a list of bytes
    7, null             ->  1 | 7,  0 | 0              a number that may be null follows a flag

Numbers are written in a form that holds every value of both datasets' dtypes. Which parts there
are, and their dtypes, depends on the pair of columns alone: never on the side or on the values.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_128_digest

from tfrecast.codec.flat_column import to_offsets
from tfrecast.diff.pairing import Pair
from tfrecast.kernels.memory import Array
from tfrecast.schema.times import NANOSECONDS

# One number or one byte string for each row.
type Part = Array | pa.LargeBinaryArray
# The offsets of each row's items on a level. None on the first level, with one item per row.
type _Bounds = Array | None

_NULL_LENGTH = -1
# A 64-bit integer that is a multiple of this fits the 53 bits of a double.
_DOUBLE_STEP = 2**11
_NO_SEPARATOR = pa.scalar(b"", pa.large_binary())


def encode_column(column: pa.Array, pair: Pair) -> list[Part]:
    """Encodes `column`, which holds the values of either feature of `pair`."""
    parts, bounds = [], None
    while pa.types.is_list(column.type):
        lengths = _get_lengths(column)
        parts.append(_group_by_row(lengths, bounds))
        bounds, column = _get_inner_bounds(lengths, bounds), column.flatten()
    if pair[0].is_text:
        return [*parts, *_encode_text(column, bounds)]
    numbers = _get_values(column)
    if any(feature.nullable and not feature.shape for feature in pair):
        is_valid = _unpack_bits(column, 0) if column.null_count else np.ones(len(column), np.bool_)
        parts.append(_group_by_row(is_valid, bounds))
        numbers = np.where(is_valid, numbers, numbers.dtype.type(0))
    if pair[0].dtype == "timestamp":
        components = _unify_unit(numbers, column.type.unit, pair)
    else:
        components = _unify_dtype(numbers, pair)
    return [*parts, *(_group_by_row(component, bounds) for component in components)]


def encode_constant(text: str, row_count: int) -> list[Part]:
    return _encode_text(pa.repeat(text.encode(errors="surrogateescape"), row_count), None)


def compute_digests(parts: Sequence[Part], row_count: int) -> Array:
    """Returns a 128-bit digest for each row, as two uint64 values."""
    if not parts:
        return np.zeros((row_count, 2), np.uint64)
    # Fixed-size parts are joined first, grouped by dtype, which is much faster for wide rows.
    fixed: dict[np.dtype, list[Array]] = defaultdict(list)
    variable: list[Part] = []
    for part in parts:
        (fixed[part.dtype] if isinstance(part, np.ndarray) else variable).append(part)
    blocks = [
        _group_by_row(np.array(same_dtype).T.ravel(), np.arange(row_count + 1) * len(same_dtype))
        for same_dtype in fixed.values()
    ]
    encoded = pc.binary_join_element_wise(*blocks, *variable, _NO_SEPARATOR)
    joined = b"".join(map(xxh3_128_digest, encoded.to_numpy(zero_copy_only=False)))
    return np.frombuffer(joined, np.uint64).reshape(row_count, 2)


def _group_by_row(items: Array, bounds: _Bounds) -> Part:
    if bounds is None:
        return items
    buffers = [None, pa.py_buffer(bounds * items.itemsize), pa.py_buffer(items)]
    return pa.Array.from_buffers(pa.large_binary(), len(bounds) - 1, buffers)


def _get_inner_bounds(lengths: Array, bounds: _Bounds) -> Array:
    starts = to_offsets(np.maximum(lengths, 0), np.int64)
    return starts if bounds is None else starts[bounds]


# These read Arrow's buffers directly, because compute call overhead dominates on short columns.


def _view_buffer(column: pa.Array, index: int, dtype: type | str, count: int = -1) -> Array:
    return np.frombuffer(column.buffers()[index] or b"", dtype, count)


def _unpack_bits(column: pa.Array, index: int) -> Array:
    end = column.offset + len(column)
    bits = np.unpackbits(_view_buffer(column, index, np.uint8), count=end, bitorder="little")
    return bits[column.offset :].view(np.bool_)


def _get_values(column: pa.Array) -> Array:
    """Returns times as integer counts. The value at a null is undefined."""
    if pa.types.is_boolean(column.type):
        return _unpack_bits(column, 1)
    is_signed = pa.types.is_signed_integer(column.type) or pa.types.is_temporal(column.type)
    kind = "i" if is_signed else "f" if pa.types.is_floating(column.type) else "u"
    end = column.offset + len(column)
    return _view_buffer(column, 1, f"{kind}{column.type.byte_width}", end)[column.offset :]


def _get_offsets(column: pa.Array) -> Array:
    if not len(column):
        # An empty Arrow array may have no offsets buffer.
        return np.zeros(1, np.int32)
    return _view_buffer(column, 1, np.int32, column.offset + len(column) + 1)[column.offset :]


def _get_lengths(column: pa.Array) -> Array:
    lengths = np.diff(_get_offsets(column))
    if column.null_count:
        return np.where(_unpack_bits(column, 0), lengths, _NULL_LENGTH)
    return lengths


def _encode_text(column: pa.Array, bounds: _Bounds) -> list[Part]:
    lengths = _get_lengths(column)
    if column.null_count and np.diff(_get_offsets(column))[lengths == _NULL_LENGTH].any():
        # In Arrow, a null may span a non-empty byte range.
        column = column.drop_null()
    text = _view_buffer(column, 2, np.uint8)[_get_offsets(column)[0] :]
    return [_group_by_row(lengths, bounds), _group_by_row(text, _get_inner_bounds(lengths, bounds))]


def _unify_unit(counts: Array, unit: str, pair: Pair) -> tuple[Array, ...]:
    """Returns the quotient and remainder in the coarser unit: the finer one could overflow."""
    units = {NANOSECONDS[str(feature.unit)] for feature in pair}
    return np.divmod(counts, max(units) // NANOSECONDS[unit]) if len(units) > 1 else (counts,)


def _unify_dtype(numbers: Array, pair: Pair) -> tuple[Array, ...]:
    dtypes = [feature.numpy_type for feature in pair]
    common = np.result_type(*dtypes)
    if common.kind != "f":
        return (numbers.astype(common, copy=False),)
    # Widening a signalling NaN sets the floating-point invalid flag.
    with np.errstate(invalid="ignore"):
        if all(dtype.kind == "f" or dtype.itemsize < 8 for dtype in dtypes):
            return (_canonicalize_nans(numbers.astype(common, copy=False)),)
        # No dtype represents both, so an integer is split into its high and low bits.
        numbers = numbers.astype({"f": "f8", "u": "u8"}.get(numbers.dtype.kind, "i8"))
        low = np.where(numbers % 1 == 0, numbers % _DOUBLE_STEP, 0)
        return _canonicalize_nans((numbers - low).astype(np.float64)), low.astype(np.uint16)


def _canonicalize_nans(floats: Array) -> Array:
    is_nan = np.isnan(floats)
    return np.where(is_nan, np.nan, floats) if is_nan.any() else floats
