"""Reads serialized TensorProtos, as `tf.io.serialize_tensor` and `tf.make_tensor_proto` write them.

    1: dtype    2: shape (2: dim, repeated (1: size, 2: name); 3: unknown_rank)    3: version
    4: tensor_content, the elements as little-endian bytes; for strings, the length of each as a
       varint, then all their bytes
    5 and up: a typed list, whose field depends on the dtype

tensor_content has priority and must be exact in size. A short typed list repeats its last value;
an empty one means zeros, so a few bytes can declare a huge tensor: measure before allocating.
TensorFlow truncates a list that is too long; here the status is TOO_MANY.
"""

from typing import NamedTuple

import numpy as np

from tfrecast.kernels.jit import compile_helper, compile_kernel
from tfrecast.kernels.memory import (
    Array,
    allocate_array,
    copy_bytes,
    int64,
    load8,
    repeat_last,
    store_bytes,
)
from tfrecast.kernels.wire import (
    FIELD_2,
    FIXED32,
    FIXED64,
    INVALID,
    LEN,
    VARINT,
    count_varints,
    read_field,
    read_varint,
)
from tfrecast.limits import MAX_RANK, MAX_RECORD_BYTES

OK, NOT_A_TENSOR, UNSUPPORTED, WRONG_SIZE, TOO_LARGE, OUT_OF_RANGE, TOO_MANY = range(7)

DTYPE_TAG = SIZE_TAG = 1 << 3 | VARINT
CONTENT_TAG = 4 << 3 | LEN
_VERSION_TAG = _UNKNOWN_RANK_TAG = 3 << 3 | VARINT
_FIRST_LIST_FIELD = 5
_MAX_VARINT32_BYTES = 5
# The dtype, the shape and at least the start of a dimension or of the values.
_MIN_TENSOR_BYTES = 6

# By dtype: TensorFlow's enum value, the typed list's field and wire type, and the element width.
_TYPES = {
    "float32": (1, 5, FIXED32, 4),
    "float64": (2, 6, FIXED64, 8),
    "int32": (3, 7, VARINT, 4),
    "uint8": (4, 7, VARINT, 1),
    "int16": (5, 7, VARINT, 2),
    "int8": (6, 7, VARINT, 1),
    "bytes": (7, 8, LEN, 0),
    "int64": (9, 10, VARINT, 8),
    "bool": (10, 11, VARINT, 1),
    "uint16": (17, 7, VARINT, 2),
    "float16": (19, 13, VARINT, 2),
    "uint32": (22, 16, VARINT, 4),
    "uint64": (23, 17, VARINT, 8),
}
DTYPE_NAMES = {spec[0]: name for name, spec in _TYPES.items()}
DTYPE_CODES = {name: spec[0] for name, spec in _TYPES.items()} | {"string": _TYPES["bytes"][0]}
# Unsupported dtypes: the enum value, the typed list's field and the element width.
_OTHER_TYPES = {
    "complex64": (8, 9, 8),
    "qint8": (11, 7, 1),
    "quint8": (12, 7, 1),
    "qint32": (13, 7, 4),
    "bfloat16": (14, 13, 2),
    "qint16": (15, 7, 2),
    "quint16": (16, 7, 2),
    "complex128": (18, 12, 16),
    "resource": (20, 14, 0),
    "variant": (21, 15, 0),
    "float8_e5m2": (24, 18, 1),
    "float8_e4m3fn": (25, 18, 1),
    "float8_e4m3fnuz": (26, 18, 1),
    "float8_e4m3b11fnuz": (27, 18, 1),
    "float8_e5m2fnuz": (28, 18, 1),
    "int4": (29, 7, 1),
    "uint4": (30, 7, 1),
    "int2": (31, 7, 1),
    "uint2": (32, 7, 1),
    "float4_e2m1fn": (33, 18, 1),
}
_ALL_NAMES = {spec[0]: name for name, spec in (_TYPES | _OTHER_TYPES).items()}
_BY_CODE = np.zeros((5, max(_ALL_NAMES) + 1), np.int64)
_LIST_FIELD, _WIRE_TYPE, _WIDTH, _IS_SIGNED, _IS_SUPPORTED = _BY_CODE
for _name, (_code, *_spec) in _TYPES.items():
    _BY_CODE[:, _code] = [*_spec, _name.startswith("int"), True]
for _code, _field, _width in _OTHER_TYPES.values():
    _LIST_FIELD[_code], _WIDTH[_code] = _field, _width

TENSOR = np.dtype(
    [
        *((name, np.int64) for name in ("status", "dtype", "rank", "count", "bytes")),
        *((name, np.int64) for name in ("content_start", "content_end")),
        ("dims", np.int64, MAX_RANK),
    ]
)


def get_dtype_name(code: int) -> str:
    return _ALL_NAMES.get(code, f"TensorFlow's dtype {code}")


@compile_helper
def _read_shape(data: Array, position: int, end: int, tensor: np.void) -> int:
    while position < end:
        tag, inner, position = read_field(data, position, end)
        if tag == _UNKNOWN_RANK_TAG and read_varint(data, inner, position)[0] == 0:
            continue
        if tag != FIELD_2:
            return NOT_A_TENSOR
        size = 0
        while inner < position:
            tag, start, inner = read_field(data, inner, position)
            if tag == SIZE_TAG:
                size = read_varint(data, start, inner)[0]
            elif tag != FIELD_2:
                return NOT_A_TENSOR
        if size < 0:
            return NOT_A_TENSOR
        if tensor["rank"] == MAX_RANK:
            return TOO_LARGE
        tensor["dims"][tensor["rank"]] = size
        tensor["rank"] += 1
    return OK


@compile_helper
def _read_header(data: Array, position: int, end: int, tensor: np.void) -> int:
    tensor["dtype"] = tensor["rank"] = tensor["content_start"] = tensor["content_end"] = 0
    while position < end:
        tag, start, position = read_field(data, position, end)
        if tag == DTYPE_TAG:
            tensor["dtype"] = read_varint(data, start, position)[0]
        elif tag == FIELD_2:
            status = _read_shape(data, start, position, tensor)
            if status != OK:
                return status
        elif tag == CONTENT_TAG:
            tensor["content_start"], tensor["content_end"] = start, position
        elif tag != _VERSION_TAG and tag >> 3 < _FIRST_LIST_FIELD:
            return NOT_A_TENSOR
    dtype = tensor["dtype"]
    if dtype <= 0:
        return NOT_A_TENSOR
    return OK if dtype < len(_WIDTH) and _IS_SUPPORTED[dtype] else UNSUPPORTED


@compile_helper
def _measure_list(data: Array, position: int, end: int, dtype: int) -> tuple[int, int, int]:
    """Returns the typed list's length (or INVALID), byte size, and last field's byte size."""
    count = total = size = 0
    wire_type, width = _WIRE_TYPE[dtype], _WIDTH[dtype]
    while position < end:
        tag, start, position = read_field(data, position, end)
        if tag >> 3 < _FIRST_LIST_FIELD:
            continue
        size = position - start
        if tag >> 3 != _LIST_FIELD[dtype] or (tag & 7 != LEN and tag & 7 != wire_type):
            added = INVALID
        elif wire_type == LEN:
            added = 1
        elif wire_type == VARINT:
            added = count_varints(data, start, position)
        else:
            added = INVALID if size % width else size // width
        if added == INVALID:
            return INVALID, 0, 0
        count += added
        total += size
    return count, total, size


@compile_helper
def _measure_strings(data: Array, position: int, end: int, count: int) -> int:
    """Returns the byte size of the strings in tensor_content; INVALID if the lengths mismatch."""
    total = 0
    for _ in range(count):
        size, position = read_varint(data, position, min(end, position + _MAX_VARINT32_BYTES))
        if position == INVALID:
            return INVALID
        total += size
        if total > end - position:
            return INVALID
    return total if total == end - position else INVALID


@compile_helper
def measure_tensor(data: Array, start: int, end: int, tensor: np.void) -> int:
    """Fills `tensor`, except for its status, which is returned."""
    tensor["count"] = tensor["bytes"] = 0
    status = _read_header(data, start, end, tensor)
    if status != OK:
        return status
    list_length, list_bytes, last_bytes = _measure_list(data, start, end, tensor["dtype"])
    if list_length == INVALID:
        return NOT_A_TENSOR
    count, width = 1, _WIDTH[tensor["dtype"]]
    for axis in range(tensor["rank"]):
        count *= min(tensor["dims"][axis], MAX_RECORD_BYTES + 1)
        if count > MAX_RECORD_BYTES or tensor["dims"][axis] > MAX_RECORD_BYTES:
            return TOO_LARGE
    content = tensor["content_end"] - tensor["content_start"]
    if width:
        size = count * width
    elif content:
        size = _measure_strings(data, tensor["content_start"], tensor["content_end"], count)
    else:
        size = list_bytes + (count - list_length) * last_bytes
    if size > MAX_RECORD_BYTES:
        return TOO_LARGE
    if content and (content != size if width else size == INVALID):
        return WRONG_SIZE
    if not content and list_length > count:
        return TOO_MANY
    tensor["count"], tensor["bytes"] = count, size
    return OK


@compile_kernel
def _measure_tensors(data: Array, ranges: Array, tensors: Array) -> None:
    for cell in range(len(ranges)):
        start, end = int64(ranges[cell]["start"]), int64(ranges[cell]["end"])
        tensors[cell]["status"] = measure_tensor(data, start, end, tensors[cell])


def measure_tensors(data: Array, ranges: Array) -> Array:
    """Returns a TENSOR for each byte range in `ranges`."""
    tensors = np.zeros(len(ranges), TENSOR)
    _measure_tensors(data, ranges, tensors)
    return tensors


@compile_helper
def is_canonical(data: Array, start: int, end: int, status: int, tensor: np.void) -> bool:
    """Whether a measured value has the layout that TensorFlow writes for a tensor of any dtype.

    Many other values parse as a TensorProto. This constrains at least six bytes, including lengths.
    """
    dtype = tensor["dtype"]
    if (status != OK and status != UNSUPPORTED) or dtype >= len(_WIDTH):
        return False
    if end - start < _MIN_TENSOR_BYTES or load8(data, start) != DTYPE_TAG:
        return False
    tag, _, position = read_field(data, start + 2, end)
    if tag != FIELD_2:
        return False
    size = float(_WIDTH[dtype])
    for axis in range(tensor["rank"]):
        size *= tensor["dims"][axis]
    while position < end:
        tag, inner, position = read_field(data, position, end)
        is_content = tag == CONTENT_TAG and (status == OK or position - inner == size)
        is_version = tag == _VERSION_TAG and position < end
        if not (is_content or is_version or tag == _LIST_FIELD[dtype] << 3 | LEN):
            return False
    return True


@compile_kernel
def _find_canonical(data: Array, ranges: Array, tensors: Array, canonical: Array) -> None:
    for cell in range(len(ranges)):
        start, end = int64(ranges[cell]["start"]), int64(ranges[cell]["end"])
        canonical[cell] = is_canonical(data, start, end, tensors[cell]["status"], tensors[cell])


def detect_tensors(data: Array, ranges: Array) -> tuple[Array, Array]:
    """Returns a TENSOR for each byte range in `ranges`, and whether its layout is canonical."""
    tensors, canonical = measure_tensors(data, ranges), np.empty(len(ranges), np.bool_)
    _find_canonical(data, ranges, tensors, canonical)
    return tensors, canonical


class Elements(NamedTuple):
    values: Array
    # The start offset of each string, for string tensors.
    offsets: Array


@compile_helper
def _unpack_narrow(data: Array, start: int, end: int, dtype: int, out: Array, cursor: int) -> int:
    """Writes packed varints at the dtype's width. Returns INVALID if one is out of range."""
    width = _WIDTH[dtype]
    while start < end:
        value, start = read_varint(data, start, end)
        if _WIDTH[dtype] == 4 and _IS_SIGNED[dtype]:
            value = int64(np.int32(value))
        unsigned = value + (_IS_SIGNED[dtype] << 8 * width - 1)
        if width < 8 and unsigned >> 8 * width:
            return INVALID
        store_bytes(out, cursor, value, width)
        cursor += width
    return cursor


@compile_helper
def _expand_list(
    data: Array, run: np.void, tensor: np.void, out: Elements, cursor: int, string: int
) -> int:
    dtype, first, target_end = tensor["dtype"], cursor, cursor + tensor["bytes"]
    last_size, strings_end = _WIDTH[dtype], string + tensor["count"]
    position, end = int64(run["start"]), int64(run["end"])
    while position < end:
        tag, start, position = read_field(data, position, end)
        if tag >> 3 != _LIST_FIELD[dtype]:
            continue
        if _WIRE_TYPE[dtype] == VARINT:
            cursor = _unpack_narrow(data, start, position, dtype, out.values, cursor)
            if cursor == INVALID:
                out.values[first:target_end] = 0
                return OUT_OF_RANGE
        else:
            cursor = copy_bytes(out.values, cursor, data, start, position - start)
        if _WIRE_TYPE[dtype] == LEN:
            last_size = position - start
            string += 1
            out.offsets[string] = cursor
    if cursor == first:
        out.values[first:target_end] = 0
    else:
        repeat_last(out.values, cursor, target_end, last_size)
    if _WIRE_TYPE[dtype] == LEN:
        for repeated in range(string, strings_end):
            out.offsets[repeated + 1] = out.offsets[repeated] + last_size
    return OK


@compile_kernel
def _expand_tensors(data: Array, ranges: Array, tensors: Array, out: Elements) -> None:
    cursor = string = out.offsets[0] = 0
    for cell in range(len(ranges)):
        tensor = tensors[cell]
        if tensor["count"] == 0:
            continue
        if tensor["content_end"] > tensor["content_start"]:
            start = tensor["content_end"] - tensor["bytes"]
            copy_bytes(out.values, cursor, data, start, tensor["bytes"])
            if not _WIDTH[tensor["dtype"]]:
                position = tensor["content_start"]
                for item in range(string, string + tensor["count"]):
                    size, position = read_varint(data, position, tensor["content_end"])
                    out.offsets[item + 1] = out.offsets[item] + size
        else:
            tensor["status"] = _expand_list(data, ranges[cell], tensor, out, cursor, string)
        cursor += tensor["bytes"]
        string += tensor["count"]


def expand_tensors(data: Array, ranges: Array, tensors: Array, are_strings: bool) -> Elements:
    """Returns the elements of measured `tensors` of one dtype. May set a status to OUT_OF_RANGE."""
    offset_count = tensors["count"].sum() + 1 if are_strings else 1
    values = allocate_array(tensors["bytes"].sum())
    elements = Elements(values, allocate_array(offset_count, np.int32))
    _expand_tensors(data, ranges, tensors, elements)
    return elements
