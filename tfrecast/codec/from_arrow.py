"""Flattens Arrow columns for validation and encoding."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfrecast.codec.casts import to_declared_unit
from tfrecast.codec.conform import Column, conform_columns
from tfrecast.codec.flat_column import FlatColumn, find_ranges, nest_rows, to_offsets
from tfrecast.codec.validation_result import Checker, Reason, ValidationResult
from tfrecast.errors import DataError
from tfrecast.kernels.memory import Array, as_bytes
from tfrecast.limits import MAX_RANK
from tfrecast.schema.feature import (
    TEXT_DTYPES,
    TIME_DTYPES,
    VARIABLE,
    Encoding,
    Feature,
    get_default_encoding,
    make_list_type,
)
from tfrecast.schema.schema import Schema
from tfrecast.schema.times import DAYS

_LIST_VIEW_TYPES = (pa.ListViewType, pa.LargeListViewType)
_LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, *_LIST_VIEW_TYPES)
_BINARY_TYPES = (pa.binary(), pa.large_binary(), pa.binary_view())


def from_batch(batch: pa.RecordBatch, schema: Schema, result: ValidationResult) -> list[FlatColumn]:
    """Returns columns that conform to `schema`, barring violations. An absent column is null."""
    arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
    if len(arrays) < batch.num_columns:
        raise DataError("two columns have the same name", "rename one of them")
    columns = [
        from_array(arrays.pop(feature.name, pa.nulls(len(batch))), feature, result)
        for feature in schema.features
    ]
    for name in arrays:
        if not schema.is_ignored(name):
            hint = "declare it, drop the column, or list it under `ignore:`"
            raise DataError("the schema does not declare it", hint, Reason.UNDECLARED.value, name)
    return conform_columns(columns, schema, result)


def infer_feature(name: str, arrow_type: pa.DataType) -> Feature | None:
    """Returns the nullable feature that stores `arrow_type` losslessly, or None."""
    array, rank = normalize_array(pa.nulls(0, arrow_type)), 0
    while is_list(array.type):
        array, rank = normalize_array(array.flatten()), rank + 1
    dtype = get_dtype(array.type)
    if dtype is None or rank > MAX_RANK:
        return None
    encoding = Encoding.RAW if dtype == "float64" else get_default_encoding(dtype)
    encoding = Encoding.TENSOR if rank > 1 else encoding
    unit = array.type.unit if dtype == "timestamp" else None
    return Feature(name, name, dtype, encoding, (VARIABLE,) * rank, nullable=True, unit=unit)


def is_list(arrow_type: pa.DataType) -> bool:
    return isinstance(arrow_type, _LIST_TYPES) and not pa.types.is_map(arrow_type)


def replace_items(lists: pa.Array, items: pa.Array) -> pa.Array:
    """Returns lists of `items` with the lengths and nulls of `lists`."""
    offsets = pa.array(to_offsets(get_list_lengths(lists)))
    return pa.ListArray.from_arrays(offsets, items, mask=lists.is_null())


def get_dtype(arrow_type: pa.DataType) -> str | None:
    if arrow_type in (pa.string(), pa.large_string(), pa.string_view()):
        return "string"
    if arrow_type in _BINARY_TYPES or pa.types.is_fixed_size_binary(arrow_type):
        return "bytes"
    if pa.types.is_timestamp(arrow_type):
        return "timestamp"
    if pa.types.is_date(arrow_type):
        return "date"
    if pa.types.is_floating(arrow_type):
        return f"float{arrow_type.bit_width}"
    is_integral = pa.types.is_integer(arrow_type) or pa.types.is_boolean(arrow_type)
    return str(arrow_type) if is_integral else None


def _get_time_unit(arrow_type: pa.DataType) -> str | None:
    if pa.types.is_timestamp(arrow_type):
        return arrow_type.unit
    return {pa.date32(): DAYS, pa.date64(): "ms"}.get(arrow_type)


def normalize_array(array: pa.Array) -> pa.Array:
    """Returns the same values in a representation that all Arrow functions accept."""
    if isinstance(array, pa.FixedShapeTensorArray):
        return _tensors_to_lists(array)
    if isinstance(array, pa.ExtensionArray):
        return normalize_array(array.storage)
    if isinstance(array, pa.DictionaryArray):
        return normalize_array(array.dictionary).take(array.indices)
    if isinstance(array, pa.RunEndEncodedArray):
        return normalize_array(pc.run_end_decode(array))
    if array.type == pa.string_view():
        return array.cast(pa.large_string())
    return array.cast(pa.large_binary()) if array.type == pa.binary_view() else array


def _tensors_to_lists(tensors: pa.Array) -> pa.Array:
    """Returns nested lists for the shape check. Permuted tensors are unchanged and fail later."""
    shape, order, flat = tensors.type.shape, tensors.type.permutation or [], tensors.storage
    if order != sorted(order):
        return tensors
    if len(shape) < 2 or 0 in shape:
        return flat
    size = flat.type.list_size
    items = flat.values.slice(flat.offset * size, len(flat) * size)
    for length in reversed(shape[1:]):
        items = pa.FixedSizeListArray.from_arrays(items, length)
    return pa.FixedSizeListArray.from_arrays(items, shape[0], mask=flat.is_null())


def get_list_lengths(lists: pa.Array) -> Array:
    return pc.list_value_length(lists).fill_null(0).to_numpy()


def get_validity(array: pa.Array) -> Array:
    return array.is_valid().to_numpy(zero_copy_only=False)


def _make_type_error(array: pa.Array, feature: Feature) -> DataError:
    message = f"expected {feature.arrow_type} ({feature.declaration}), found values of {array.type}"
    hint = "cast the column, or declare its actual dtype and shape"
    return DataError(message, hint, Reason.WRONG_KIND.value, feature.name)


def from_array(original: pa.Array, feature: Feature, result: ValidationResult) -> Column:
    array, checker = normalize_array(original), Checker(feature, result)
    if feature.is_sequence:
        if pa.types.is_null(array.type):
            array = array.cast(feature.arrow_type)
        if not is_list(array.type):
            raise _make_type_error(original, feature)
        checker.record_offsets = to_offsets(get_list_lengths(array))
        array = normalize_array(array.flatten())
    flatten = _flatten_ragged if feature.is_ragged else _flatten_cells
    return flatten(array, original, checker), checker


def _flatten_ragged(array: pa.Array, original: pa.Array, checker: Checker) -> FlatColumn:
    feature, present = checker.feature, get_validity(array)
    first_rows, levels = np.arange(len(array) + 1, dtype=np.int32), []
    for _ in range(feature.outer_rank):
        if pa.types.is_null(array.type):
            array = pa.nulls(len(array), make_list_type(pa.null()))
        if not is_list(array.type):
            raise _make_type_error(original, feature)
        levels.append(to_offsets(get_list_lengths(array)))
        first_rows, array = levels[-1][first_rows], normalize_array(array.flatten())
        _reject_nulls(array, first_rows, checker)
    row_checker = checker.make_row_checker(first_rows)
    if feature.row.shape:
        rows = _flatten_cells(array, array, row_checker)
    else:
        rows = _extract_values(array, original, feature)
        rows = to_declared_unit(rows, _get_time_unit(array.type), row_checker)
    return nest_rows(rows, levels, present, checker.record_offsets)


def _reject_nulls(items: pa.Array, offsets: Array, checker: Checker) -> None:
    if items.null_count:
        has_null = np.zeros(len(offsets) - 1, np.bool_)
        has_null[find_ranges(offsets, np.flatnonzero(~get_validity(items)))] = True
        message = "a list holds a null, which a record cannot store"
        hint = "replace or remove the null"
        checker.fail_unreadable(Reason.MISSING, has_null, lambda _: (message, hint))


def _flatten_cells(array: pa.Array, original: pa.Array, checker: Checker) -> FlatColumn:
    feature, present = checker.feature, get_validity(array)
    if not feature.shape and not is_list(array.type):
        # Scalars keep a slot for each null, which avoids copying the values twice.
        cells = _extract_values(array, original, feature)
        cells.present = present if array.null_count else None
        cells.record_offsets = checker.record_offsets
        return to_declared_unit(cells, _get_time_unit(array.type), checker)
    offsets, levels = np.arange(len(array) + 1, dtype=np.int32), []
    while is_list(array.type):
        lengths = get_list_lengths(array)
        levels.append(_get_common_length(lengths, offsets, present, checker))
        offsets, array = to_offsets(lengths)[offsets], normalize_array(array.flatten())
        _reject_nulls(array, offsets, checker)
    if not levels:
        offsets = to_offsets(present)
        array = array.drop_null()
    # A flat list is valid for any shape, and empty lists need not be nested to the full rank.
    missing_rank = len(feature.shape) - len(levels)
    if len(levels) > 1 and (missing_rank < 0 or (missing_rank > 0 and len(array))):
        raise _make_type_error(original, feature)
    cells = _extract_values(array, original, feature)
    cells.offsets, cells.present, cells.record_offsets = offsets, present, checker.record_offsets
    if len(levels) > 1:
        cells.dims = np.column_stack(levels + [np.full(len(present), np.nan)] * missing_rank)
    return to_declared_unit(cells, _get_time_unit(array.type), checker)


def _get_common_length(lengths: Array, offsets: Array, present: Array, checker: Checker) -> Array:
    """Returns the common length of each cell's lists at one level; NaN if it has no lists."""
    counts = np.diff(offsets)
    common = np.full(len(counts), np.nan)
    nonempty = (counts > 0) & present
    common[nonempty] = lengths[offsets[:-1][nonempty]]
    ragged = np.zeros(len(counts), np.bool_)
    ragged[find_ranges(offsets, np.flatnonzero(lengths != np.repeat(common, counts)))] = True
    message = "the inner lists differ in length"
    hint = "pad them, declare `row_lengths`, or declare the feature under `sequence_features:`"
    checker.fail_unreadable(Reason.WRONG_SHAPE, ragged & present, lambda _: (message, hint))
    return common


def _extract_values(array: pa.Array, original: pa.Array, feature: Feature) -> FlatColumn:
    if pa.types.is_null(array.type):
        array = array.cast(feature.element_type)
    dtype = get_dtype(array.type)
    is_undeclared_time = dtype in TIME_DTYPES and not feature.time_unit
    if dtype is None or is_undeclared_time or feature.is_text != (dtype in TEXT_DTYPES):
        raise _make_type_error(original, feature)
    if feature.is_text:
        strings = array.cast(pa.large_binary()).fill_null(b"")
        _, offsets, data = strings.buffers()
        ends = np.frombuffer(offsets, np.int64)[strings.offset : strings.offset + len(strings) + 1]
        values = as_bytes(data or b"")[ends[0] : ends[-1]]
        return FlatColumn(values, (ends - ends[0]).astype(np.int32))
    if dtype in TIME_DTYPES:
        array = array.view(pa.type_for_alias(f"int{array.type.bit_width}"))
    if array.null_count:
        array = array.fill_null(pa.scalar(0).cast(array.type))
    return FlatColumn(array.to_numpy(zero_copy_only=False))
