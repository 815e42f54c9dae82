"""Messages and hints for structural violations: the expected and actual value, and the fix."""

import functools
import math
from collections.abc import Iterable

import numpy as np

from tfrecast.codec.flat_column import FlatColumn
from tfrecast.codec.payloads import Payload, identify_payload
from tfrecast.codec.validation_result import Explain
from tfrecast.formatting import find_closest, format_count, quote_text
from tfrecast.kernels import index, tensor
from tfrecast.kernels.memory import Array, as_bytes
from tfrecast.kernels.wire import BYTES_LIST, FLOAT_LIST, KIND_NAMES
from tfrecast.limits import MAX_RANK
from tfrecast.schema.feature import VARIABLE, Encoding, Feature, format_shape
from tfrecast.schema.yaml_tree import format_yaml

_DTYPES_BY_WIDTH = {
    1: "uint8, int8 or bool",
    2: "float16, int16 or uint16 (for bfloat16 only uint16, which gives its bits)",
    4: "float32, int32 or uint32",
    8: "float64, int64 or uint64",
}
_BYTES_HINT = "declare `dtype: bytes` to keep it unchanged"
_MEDIA = dict.fromkeys(("PNG", "JPEG", "GIF", "WebP"), "image") | {"WAV": "audio", "FLAC": "audio"}


def explain_not_example(status: int, record: bytes | Array) -> tuple[str, str]:
    cause = "it is not valid protobuf" if status == index.MALFORMED else "it has unknown fields"
    return _explain_record(cause, record)


def explain_invalid_key(key: bytes, record: Array) -> tuple[str, str]:
    # The message omits the bytes: they may be part of a value that the schema drops.
    return _explain_record(f"a key of {format_count(len(key), 'byte')} is not text", record)


def _explain_record(cause: str, record: bytes | Array) -> tuple[str, str]:
    declaration = "payload: bytes"
    if payload := identify_payload(record):
        cause = f"it is {_describe_payload(payload)[0]}"
        if payload.tensor_info is not None and payload.tensor_info["status"] == tensor.OK:
            variable_shape = [VARIABLE] * int(payload.tensor_info["rank"])
            declaration = f"tensor: {_format_tensor_options(payload.tensor_info, variable_shape)}"
        elif media := _MEDIA.get(payload.name):
            declaration = f"{media}: {{dtype: bytes, media: {media}}}"
    hint = f"to read each record as one value, use the schema `record: {{{declaration}}}`"
    hint += "; if the file is not part of the data, exclude it from the input"
    return f"not an Example or SequenceExample: {cause}", hint


def explain_undeclared(
    key: str, is_list: bool, features: Iterable[Feature], is_inferred: bool = False
) -> tuple[str, str]:
    entry_type, section = ("feature list", "sequence_features") if is_list else ("key", "features")
    match = find_closest(key, (feature.key for feature in features))
    hint = f"declare it under `{section}:`, or drop it with `ignore: {format_yaml([key])}`"
    if match == key:
        hint = f"move it under `{section}:`"
    elif match:
        hint += f"; the schema has the similar key {quote_text(match)}"
    if is_inferred:
        hint = f"save the inferred schema with `tfrecast infer` and pass it as --schema; {hint}"
    return f"the record has this {entry_type}, but the schema does not declare it", hint


def explain_missing(feature: Feature, undeclared_keys: list[str]) -> Explain:
    @functools.cache
    def explain_row() -> tuple[str, str]:
        key = "" if feature.key == feature.name else f" under the key {quote_text(feature.key)}"
        hint = "declare `nullable: true`, or give a `default`"
        if feature.fixed_count and not feature.is_packed and feature.pad is None:
            hint += "; an empty list needs `shape: [-1]`"
        if feature.key in undeclared_keys and not feature.is_sequence:
            hint = "the data has it as a feature list: move it under `sequence_features:`"
        elif match := find_closest(feature.key, undeclared_keys):
            hint += f"; if the key {quote_text(match)} was intended, use that name"
        return f"expected a value{key} ({feature.declaration}), found none", hint

    return lambda cell: explain_row()


def _format_expected(feature: Feature, unit: str = "value", multiplier: int = 1) -> str:
    amount = format_count(abs(math.prod(feature.sizes)) * multiplier, unit)
    if feature.fixed_count is None:
        return f"a multiple of {amount}"
    return amount if feature.pad is None else f"at most {amount}"


def explain_count(feature: Feature, actual: int) -> tuple[str, str]:
    hint = f"declare `shape: [{actual}]`, or `shape: [-1]` if the length varies"
    if actual < (feature.fixed_count or 0):
        fill = '""' if feature.is_text else 0
        hint += f", or fill shorter lists with `pad: {fill}`"
    return f"expected {_format_expected(feature)} ({feature.declaration}), found {actual}", hint


def _format_dims(dims: Iterable[int]) -> str:
    return format_shape(size or VARIABLE for size in dims)


def explain_dims(feature: Feature, dims: Array) -> tuple[str, str]:
    actual = [int(size) for size in np.nan_to_num(dims, nan=VARIABLE)]
    hint = f"declare `shape: {_format_dims(actual)}`, with -1 for each dimension that varies"
    return f"expected {feature.declaration}, found shape {format_shape(actual)}", hint


def explain_shape(feature: Feature, cells: FlatColumn) -> Explain:
    offsets = cells.get_offsets()

    def explain_row(cell: int) -> tuple[str, str]:
        start, end = offsets[cell : cell + 2].tolist()
        if cells.dims is not None:
            return explain_dims(feature, cells.dims[cell])
        if cells.origin == Encoding.RAW:
            return explain_raw(feature, as_bytes(cells.values[start:end]))
        return explain_count(feature, end - start)

    return explain_row


def explain_mismatch(feature: Feature, cells: FlatColumn, expected: Array) -> Explain:
    counts = cells.get_counts()

    def explain_row(cell: int) -> tuple[str, str]:
        sizes = ", ".join(
            f"{name} is {'unknown' if np.isnan(size) else int(size)}"
            for name, size in zip(feature.shape, expected[cell], strict=True)
            if isinstance(name, str)
        )
        actual = format_count(int(counts[cell]), "value")
        if cells.dims is not None:
            actual = f"shape {format_shape(int(size) for size in np.nan_to_num(cells.dims[cell]))}"
        hint = "a named dimension must agree across the record; use -1 if the sizes may differ"
        return f"expected {feature.declaration} where {sizes}, found {actual}", hint

    return explain_row


def explain_kind(feature: Feature, kind: int, count: int) -> tuple[str, str]:
    expected = Encoding.BYTES_LIST if feature.has_bytes_values else feature.encoding
    actual = KIND_NAMES[kind]
    if kind == BYTES_LIST:
        hint = (
            "declare `dtype: string` or `dtype: bytes`; only if numbers were written with tobytes"
            " or serialize_tensor, add `encoding: raw` or `encoding: tensor`"
        )
    else:
        shape = "" if count == 1 else f", shape: [{count}]"
        hint = f"declare `{{dtype: {'float32' if kind == FLOAT_LIST else 'int64'}{shape}}}`"
        if not feature.is_text:
            hint += f", or keep the dtype with `encoding: {actual}`"
    amount = format_count(count, "value")
    return f"expected {expected} ({feature.declaration}), found {actual} with {amount}", hint


def explain_packed_count(feature: Feature, count: int) -> tuple[str, str]:
    hint = "declare `{dtype: bytes, shape: [-1]}` to keep all values"
    if feature.encoding != Encoding.TENSOR:
        hint = f"if each is a row, declare `encoding: {feature.encoding}_rows`; or {hint}"
    return f"expected 1 bytes value ({feature.declaration}), found {count}", hint


def explain_size_kind(key: str, kind: int) -> tuple[str, str]:
    message = f"expected int64_list under the key {quote_text(key)}, found {KIND_NAMES[kind]}"
    return message, "specify the key that stores the lengths or the dimensions"


def explain_zlib(feature: Feature, value: Array) -> tuple[str, str]:
    actual = f"{format_count(len(value), 'byte')} that are not one complete, valid stream"
    hint = f"if they are not compressed, declare `encoding: raw` or `raw_rows`; or {_BYTES_HINT}"
    if (payload := identify_payload(value)) and payload.name != "zlib":
        actual, hint = _describe_payload(payload)
    return f"expected zlib data ({feature.declaration}), found {actual}", hint


def explain_inflated_size(feature: Feature, size: int, is_row: bool) -> tuple[str, str]:
    # `Checker` interprets "shape: " in a row's hint as the shape of that row.
    shape = "the shape [-1]" if is_row else "no shape"
    hint = f"to keep it compressed, declare `dtype: bytes` with {shape} and no encoding"
    if not feature.fixed_count:
        return "the zlib value inflates to more than the limit of 1 GiB", hint
    hint = f"check the dtype and the shape, in which -1 allows any length up to 1 GiB; or {hint}"
    expected = f"{format_count(size, 'byte')} ({feature.declaration})"
    return f"expected {expected}, but the value inflates to more", hint


def _format_tensor_options(tensor_info: np.void, dims: Iterable[int]) -> str:
    dtype = tensor.DTYPE_NAMES[int(tensor_info["dtype"])]
    return f"{{dtype: {dtype}, encoding: tensor, shape: {_format_dims(dims)}}}"


def _format_tensor(tensor_info: np.void) -> str:
    return f"`{_format_tensor_options(tensor_info, tensor_info['dims'][: tensor_info['rank']])}`"


def _describe_payload(payload: Payload) -> tuple[str, str]:
    """Returns a description of `payload` and a hint on how to declare it."""
    if payload.tensor_info is None:
        qualifier = "" if payload.is_verified else "what starts like "
        return f"{qualifier}{payload.name} data", _BYTES_HINT
    if payload.tensor_info["status"] == tensor.OK:
        return "a serialized TensorProto", f"declare {_format_tensor(payload.tensor_info)}"
    return f"a serialized {payload.name}", f"no dtype holds its values; {_BYTES_HINT}"


def explain_utf8(value: Array) -> tuple[str, str]:
    if payload := identify_payload(value):
        actual, hint = _describe_payload(payload)
    else:
        actual = f"{len(value):,} non-UTF-8 bytes, starting {value[:16].tobytes()!r}"
        hint = "declare `dtype: bytes`; if it is text, it has another encoding or is truncated"
    return f"expected UTF-8 text, found {actual}", hint


def explain_raw(feature: Feature, value: Array) -> tuple[str, str]:
    """Explains a raw `value` that has another format or the wrong size."""
    if payload := identify_payload(value):
        actual, hint = _describe_payload(payload)
        return f"expected raw bytes ({feature.declaration}), found {actual}", hint
    size, width = len(value), feature.numpy_type.itemsize
    count, expected = feature.fixed_count, _format_expected(feature, "byte", width)
    if count and size % count == 0 and size // count in _DTYPES_BY_WIDTH:
        actual = f"{format_count(size // count, 'byte')} for each element, not {width}"
        hint = f"that is {actual}: declare the dtype as {_DTYPES_BY_WIDTH[size // count]}"
    elif size % width:
        hint = f"{feature.dtype} takes {width} bytes for each element: declare a narrower dtype"
    else:
        hint = explain_count(feature, size // width)[1]
    return f"expected {expected} ({feature.declaration}), found {size}", hint


def explain_tensor(feature: Feature, tensor_info: np.void, value: Array) -> tuple[str, str]:
    status, dtype = int(tensor_info["status"]), tensor.get_dtype_name(int(tensor_info["dtype"]))
    if status == tensor.OK:
        actual = f"a tensor of {dtype}"
        hint = f"declare {_format_tensor(tensor_info)}; an output schema can cast it"
    elif status == tensor.NOT_A_TENSOR and (payload := identify_payload(value)):
        actual, hint = _describe_payload(payload)
    elif status == tensor.NOT_A_TENSOR:
        actual = "bytes that are not a TensorProto"
        hint = f"if they come from tobytes, declare `encoding: raw`; or {_BYTES_HINT}"
    else:
        actual = {
            tensor.UNSUPPORTED: f"a tensor of {dtype}, which no dtype holds",
            tensor.WRONG_SIZE: "a tensor whose content is not the size of its own shape",
            tensor.TOO_MANY: "a tensor with more values than its own shape; TensorFlow drops those",
            tensor.TOO_LARGE: f"a tensor that exceeds the limit of 1 GiB or {MAX_RANK} dimensions",
            tensor.OUT_OF_RANGE: "a tensor with a value that its own dtype cannot hold",
        }[status]
        hint = _BYTES_HINT
    return f"expected {feature.declaration}, found {actual}", hint
