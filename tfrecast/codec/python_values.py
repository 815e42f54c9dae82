"""`to_dict` and `to_example`: conversion between one record and plain Python values."""

from collections.abc import Mapping
from datetime import date
from typing import Any

import numpy as np
import pyarrow as pa
from google.protobuf.message import DecodeError

from tfrecast.codec import hints
from tfrecast.codec.batches import decode, encode, require_schema
from tfrecast.codec.casts import cast_values
from tfrecast.codec.messages import SequenceExample
from tfrecast.codec.parser import Parser
from tfrecast.codec.records import Records
from tfrecast.codec.validation_result import Reason, ValidationResult, get_first_error
from tfrecast.errors import DataError
from tfrecast.kernels.index import MALFORMED
from tfrecast.kernels.memory import as_bytes
from tfrecast.kernels.text import is_text_value
from tfrecast.schema.feature import Element, make_list_type
from tfrecast.schema.schema import INVALID_KEY_CHARACTER, Schema
from tfrecast.schema.times import UNIT_NAMES, count_since_epoch, to_python_time

_SEQUENCE_TYPES = (list, tuple, np.ndarray)


def to_dict(record: bytes, schema: Schema | None = None) -> dict[str, Any]:
    """Returns one serialized Example or SequenceExample as plain values.

    Without a schema, a single value is unwrapped, text becomes `str`, a Feature with no kind is
    None, and a feature list is a list of lists.
    """
    if schema is not None:
        return to_python_rows(decode([record], schema), schema)[0]
    result = ValidationResult(1)
    Parser().parse_records(Records.from_payloads([record]), result)
    if result.violations:
        raise get_first_error(result.violations)
    try:
        message = SequenceExample.FromString(record)
    except DecodeError:
        explanation = hints.explain_not_example(MALFORMED, record)
        raise DataError(*explanation, Reason.NOT_EXAMPLE.value) from None
    row: dict[str, object] = {}
    for key, feature in sorted(message.context.feature.items()):
        values = _get_values(feature)
        row[key] = values[0] if values is not None and len(values) == 1 else values
    for key, steps in sorted(message.feature_lists.feature_list.items()):
        if key in row:
            hint = "pass a schema that gives them different names"
            raise DataError("it is both a feature and a feature list", hint, feature=key)
        row[key] = [_get_values(step) for step in steps.feature]
    return row


def to_python_rows(batch: pa.RecordBatch, schema: Schema) -> list[dict[str, Any]]:
    """Like `batch.to_pylist()`, but also supports times that `datetime` cannot represent."""
    units = {feature.name: feature.time_unit for feature in schema.features if feature.time_unit}
    for name in units:
        counts = batch[name].view(_to_integer_type(batch[name].type))
        batch = batch.set_column(batch.schema.get_field_index(name), name, counts)
    return [
        row | {name: _counts_to_times(row[name], unit) for name, unit in units.items()}
        for row in batch.to_pylist()
    ]


def _to_integer_type(arrow_type: pa.DataType) -> pa.DataType:
    if pa.types.is_list(arrow_type):
        return make_list_type(_to_integer_type(arrow_type.value_type))
    return pa.type_for_alias(f"int{arrow_type.bit_width}")


def _counts_to_times(counts: list | int | None, unit: str) -> object:
    if isinstance(counts, list):
        return [_counts_to_times(item, unit) for item in counts]
    return None if counts is None else to_python_time(counts, unit)


def to_example(
    values: Mapping[str, object], schema: Schema | None = None, *, round: bool = False
) -> bytes:
    """Serializes plain values, lists and NumPy arrays. Raises `DataError` if one would change.

    Without a schema, arrays are flattened, a list of lists becomes a feature list, and a float
    that is not a float32 needs `round=True`. With one, its own `round` options apply.
    """
    for key in values:
        if not isinstance(key, str) or INVALID_KEY_CHARACTER.search(key):
            raise DataError("a key must be text with no control characters", feature=str(key))
    if schema is not None:
        require_schema(schema)
        return encode(_to_batch(values, schema), schema)[0]
    message = SequenceExample()
    message.context.SetInParent()
    for key, value in values.items():
        items = value if isinstance(value, list | tuple) else ()
        if any(isinstance(item, _SEQUENCE_TYPES) for item in items):
            steps = message.feature_lists.feature_list[key].feature
            for step in items:
                _fill_feature(steps.add(), key, step, round)
        else:
            _fill_feature(message.context.feature[key], key, value, round)
    return message.SerializeToString(deterministic=True)


def _get_values(feature: Any) -> list[str | Element] | None:
    kind = feature.WhichOneof("kind")
    if kind is None:
        return None
    values = list(getattr(feature, kind).value)
    if kind == "bytes_list" and all(is_text_value(as_bytes(value)) for value in values):
        return [value.decode() for value in values]
    return values


def _make_kind_error(key: str, cause: object) -> DataError:
    hint = "pass numbers of 64 bits at most, text or bytes, with one kind in each list"
    return DataError(f"a record cannot store this: {cause}", hint, Reason.WRONG_KIND.value, key)


def _fill_feature(feature: Any, key: str, value: Any, rounding: bool) -> None:
    if value is None:
        return
    is_numpy = isinstance(value, np.ndarray | np.generic) and not np.ma.is_masked(value)
    if is_numpy and value.dtype.kind in "biuf":
        numbers = np.ravel(value)
    else:
        items = _unwrap_numpy(np.ravel(value) if isinstance(value, np.ndarray) else value)
        array = _to_arrow(key, items if isinstance(value, _SEQUENCE_TYPES) else [items])
        if array.null_count:
            raise _make_kind_error(key, "a list with None")
        if not len(array) or array.type in (pa.string(), pa.binary()):
            feature.bytes_list.SetInParent()
            feature.bytes_list.value.extend(array.cast(pa.binary()).to_pylist())
            return
        numbers = array.to_numpy(zero_copy_only=False)
        if numbers.dtype.kind not in "biuf":
            raise _make_kind_error(key, array.type)
    is_float = numbers.dtype.kind == "f"
    stored, changed = cast_values(numbers, np.dtype(np.float32 if is_float else np.int64), rounding)
    if len(changed):
        message = f"{numbers[changed[0]].item()!r} would become {stored[changed[0]].item()!r}"
        hint = "pass a schema with `encoding: raw` or `encoding: tensor`"
        if is_float and not rounding:
            hint += ", or accept the loss with `round=True`"
        raise DataError(message, hint, Reason.LOSSY.value, key)
    target = feature.float_list if is_float else feature.int64_list
    target.SetInParent()
    target.value.extend(stored.tolist())


def _unwrap_numpy(value: object) -> Any:
    """Returns `value` with NumPy arrays and numbers as Python ones; floats widen exactly."""
    if isinstance(value, np.ndarray | np.generic):
        # Times would lose their unit and pass as integers.
        return value if value.dtype.kind in "mM" else value.tolist()
    return [_unwrap_numpy(item) for item in value] if isinstance(value, list | tuple) else value


def _times_to_counts(key: str, value: object, unit: str) -> object:
    """Returns `value` with times as counts of `unit`. Arrow would truncate some times."""
    if isinstance(value, np.ndarray) and not value.ndim:
        value = value[()]
    if isinstance(value, _SEQUENCE_TYPES):
        return [_times_to_counts(key, item, unit) for item in value]
    if not isinstance(value, date | np.datetime64):
        return value
    # NaT in NumPy and pandas.
    if value != value:
        return None
    count = count_since_epoch(value, unit)
    if count.denominator != 1 or abs(count) >= 2**63:
        message = f"{value} cannot be stored as 64 bits of whole {UNIT_NAMES[unit]}"
        raise DataError(message, "declare a `unit` that can represent it", Reason.LOSSY.value, key)
    return int(count)


def _to_arrow(key: str, items: list[object], unsigned: pa.DataType = None) -> pa.Array:
    try:
        try:
            return pa.array(items)
        except OverflowError:
            # Arrow infers int64 for integers, and larger ones may fit a uint64 column.
            return pa.array(items, unsigned)
    except (OverflowError, UnicodeError, pa.ArrowException) as error:
        raise _make_kind_error(key, error) from None


def _to_batch(values: Mapping[str, object], schema: Schema) -> pa.RecordBatch:
    unsigned = {f.name: f.arrow_type for f in schema.features if f.dtype == "uint64"}
    # A batch with no columns would have no rows.
    row = {schema.features[0].name: None, **values}
    for feature in schema.features:
        if feature.time_unit and feature.name in row:
            row[feature.name] = _times_to_counts(feature.name, row[feature.name], feature.time_unit)
    arrays = {key: _to_arrow(key, [_unwrap_numpy(row[key])], unsigned.get(key)) for key in row}
    return pa.RecordBatch.from_pydict(arrays)
