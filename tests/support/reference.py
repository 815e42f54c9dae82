"""Slow reference implementations of the kernels."""

import io
import math
import re
import struct

import numpy as np
from google.protobuf.message import DecodeError

from support.records import compute_masked_crc
from support.wire import FIXED32, FIXED64, LEN, VARINT
from tfrecast.codec.messages import SequenceExample

# By dtype: TensorFlow's enum value, and the field and wire type of its typed list.
TENSOR_TYPES = {
    "float32": (1, 5, FIXED32),
    "float64": (2, 6, FIXED64),
    "int32": (3, 7, VARINT),
    "uint8": (4, 7, VARINT),
    "int16": (5, 7, VARINT),
    "int8": (6, 7, VARINT),
    "bytes": (7, 8, LEN),
    "int64": (9, 10, VARINT),
    "bool": (10, 11, VARINT),
    "uint16": (17, 7, VARINT),
    "float16": (19, 13, VARINT),
    "uint32": (22, 16, VARINT),
    "uint64": (23, 17, VARINT),
}
_WIDTHS = {FIXED32: 4, FIXED64: 8}
_VARINT = re.compile(rb"[\x80-\xff]{0,9}[\x00-\x7f]")

# The fields that each message may have. A pattern describes a value that is not a message.
_ANY = re.compile(b".*", re.DOTALL)
_FLOATS = re.compile(b"(....)*", re.DOTALL)
_VARINTS = re.compile(b"(" + _VARINT.pattern + b")*")
_FEATURE = {
    (1, LEN): {(1, LEN): _ANY},
    (2, LEN): {(1, LEN): _FLOATS, (1, FIXED32): _ANY},
    (3, LEN): {(1, LEN): _VARINTS, (1, VARINT): _ANY},
}
_RECORD = {
    (1, LEN): {(1, LEN): {(1, LEN): _ANY, (2, LEN): _FEATURE}},
    (2, LEN): {(1, LEN): {(1, LEN): _ANY, (2, LEN): {(1, LEN): _FEATURE}}},
}


class ParseError(Exception):
    pass


def _require_valid(condition):
    if not condition:
        raise ParseError


def _read_varint(data, position=0):
    match = _VARINT.match(data, position)
    _require_valid(match)
    value = sum((byte & 0x7F) << 7 * index for index, byte in enumerate(match[0]))
    return value % 2**64, match.end()


def _iter_fields(data):
    """Yields the number, wire type and bytes of each field."""
    position = 0
    while position < len(data):
        tag, start = _read_varint(data, position)
        number, wire_type = divmod(tag, 8)
        if wire_type == LEN:
            size, start = _read_varint(data, start)
        elif wire_type == VARINT:
            size = _read_varint(data, start)[1] - start
        else:
            _require_valid(wire_type in _WIDTHS)
            size = _WIDTHS[wire_type]
        position = start + size
        _require_valid(position <= len(data))
        yield number, wire_type, data[start:position]


def _require_known_fields(data, known_fields):
    if not isinstance(known_fields, dict):
        return _require_valid(known_fields.fullmatch(data))
    for number, wire_type, value in _iter_fields(data):
        _require_valid((number, wire_type) in known_fields)
        _require_known_fields(value, known_fields[number, wire_type])


def _iter_keys(record):
    for _, _, section in _iter_fields(record):
        for _, _, entry in _iter_fields(section):
            yield [b"", *(value for number, _, value in _iter_fields(entry) if number == 1)][-1]


def is_example(record):
    """Returns whether `record` has only SequenceExample fields at every depth, and text keys."""
    try:
        _require_known_fields(record, _RECORD)
        return not any(re.search("[\0-\x1f\x7f]", key.decode()) for key in _iter_keys(record))
    except ParseError, UnicodeDecodeError:
        return False


def _read_cell(feature):
    kind = feature.WhichOneof("kind")
    return kind, None if kind is None else list(getattr(feature, kind).value)


def read_features(record):
    """Returns each Feature's (kind, values) by (key, is_sequence); None on a parse error."""
    try:
        message = SequenceExample.FromString(record)
    except DecodeError:
        return None
    cells = {(key, False): [_read_cell(value)] for key, value in message.context.feature.items()}
    for key, steps in message.feature_lists.feature_list.items():
        cells[key, True] = [_read_cell(stride) for stride in steps.feature]
    return cells


def read_frames(stream):
    """Returns the offsets and CRC results of complete records, and whether a bad header follows."""
    offsets, crc_matches = [0], []
    while len(header := stream[offsets[-1] : offsets[-1] + 12]) == 12:
        if compute_masked_crc(header[:8]) != header[8:]:
            return offsets, crc_matches, True
        start = offsets[-1] + 12
        end = start + struct.unpack("<Q", header[:8])[0]
        if end + 4 > len(stream):
            break
        crc_matches.append(compute_masked_crc(stream[start:end]) == stream[end : end + 4])
        offsets.append(end + 4)
    return offsets, crc_matches, False


def _read_dims(shape):
    for number, wire_type, value in _iter_fields(shape):
        if (number, wire_type) == (3, VARINT) and _read_varint(value)[0] == 0:
            continue
        _require_valid((number, wire_type) == (2, LEN))
        dim = {(number, wire_type): item for number, wire_type, item in _iter_fields(value)}
        _require_valid(dim.keys() <= {(1, VARINT), (2, LEN)})
        yield _read_varint(dim.get((1, VARINT), b"\0"))[0]


def _split_elements(value, dtype):
    """Returns the encoded elements in one field of a typed list."""
    wire_type = TENSOR_TYPES[dtype][2]
    if wire_type == LEN:
        return [value]
    pattern = _VARINT.pattern if wire_type == VARINT else b"." * _WIDTHS[wire_type]
    items = re.findall(pattern, value, re.DOTALL)
    _require_valid(b"".join(items) == value)
    return items


def _narrow_varint(item, dtype):
    number, width = _read_varint(item)[0], np.dtype(dtype).itemsize
    is_signed = dtype.startswith("int")
    if is_signed:
        bits = 32 if dtype == "int32" else 64
        number = (number + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)
    try:
        return number.to_bytes(width, "little", signed=is_signed)
    except OverflowError:
        raise ParseError from None


def _read_strings(content, count):
    sizes, position = [], 0
    for _ in range(count):
        size, end = _read_varint(content, position)
        _require_valid(end - position <= 5)
        sizes, position = [*sizes, size], end
    _require_valid(position + sum(sizes) == len(content))
    stream = io.BytesIO(content[position:])
    return [stream.read(size) for size in sizes]


def read_tensor(data, dtype, max_elements):
    """Returns a TensorProto's dimensions and flat values.

    Raises `ParseError` for invalid `data`, and MemoryError above `max_elements`.
    """
    expected_number, list_field, list_type = TENSOR_TYPES[dtype]
    dtype_number, dims, content, list_values = 0, [], b"", []
    for number, wire_type, value in _iter_fields(data):
        if (number, wire_type) == (1, VARINT):
            dtype_number = _read_varint(value)[0]
        elif (number, wire_type) == (2, LEN):
            dims += _read_dims(value)
        elif (number, wire_type) == (4, LEN):
            content = value
        elif (number, wire_type) != (3, VARINT):
            _require_valid(number == list_field and wire_type in (LEN, list_type))
            list_values += _split_elements(value, dtype)
    _require_valid(dtype_number == expected_number)
    _require_valid(all(size <= 2**30 for size in dims) and math.prod(dims) <= 2**30)
    if math.prod(size or 1 for size in dims) > max_elements:
        raise MemoryError
    count, width = math.prod(dims), 0 if dtype == "bytes" else np.dtype(dtype).itemsize
    if content and dtype == "bytes":
        return dims, _read_strings(content, count)
    if content:
        _require_valid(len(content) == count * width)
    else:
        _require_valid(len(list_values) <= count)
        if list_type == VARINT:
            list_values = [_narrow_varint(item, dtype) for item in list_values]
        list_values += (list_values[-1:] or [bytes(width)]) * (count - len(list_values))
        if dtype == "bytes":
            return dims, list_values
        content = b"".join(list_values)
    _require_valid(dtype != "bool" or set(content) <= {0, 1})
    return dims, np.frombuffer(content, dtype).tolist()


def nest_values(values, dims):
    """Returns the row-major `values` as nested lists of shape `dims`."""
    if not dims:
        return values[0]
    stride = math.prod(dims[1:])
    return [
        nest_values(values[index * stride : (index + 1) * stride], dims[1:])
        for index in range(dims[0])
    ]
