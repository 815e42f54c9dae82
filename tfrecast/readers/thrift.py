"""Parses and serializes Thrift's compact protocol, which Parquet's footer and page headers use.

Malformed input raises ValueError.
"""

from typing import Any, BinaryIO

_STOP, _TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST = range(10)
_STRUCT = 12
_LONG_LIST = 15
_MAX_DEPTH = 16
_MAX_VARINT_BITS = 70


class Struct(dict[int, Any]):
    """Values by field id. A list is a pair of its item type and its items."""

    def __init__(self) -> None:
        self.types: dict[int, int] = {}


def read_exact_bytes(stream: BinaryIO, size: int) -> bytes:
    if size < 0 or len(data := stream.read(size)) != size:
        raise ValueError(f"cannot read {size} bytes")
    return data


def read_varint(stream: BinaryIO) -> int:
    value = 0
    for shift in range(0, _MAX_VARINT_BITS, 7):
        (byte,) = read_exact_bytes(stream, 1)
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("a varint is longer than 10 bytes")


def encode_varint(value: int) -> bytes:
    if value < 0x80:
        return bytes([value])
    return bytes([value & 0x7F | 0x80]) + encode_varint(value >> 7)


def read_struct(stream: BinaryIO, depth: int = 0) -> Struct:
    struct, field_id = Struct(), 0
    while header := read_exact_bytes(stream, 1)[0]:
        field_id = field_id + (header >> 4) if header >> 4 else _read_value(stream, _I16, depth)
        struct.types[field_id] = kind = header & 15
        is_boolean = kind in (_TRUE, _FALSE)
        struct[field_id] = kind == _TRUE if is_boolean else _read_value(stream, kind, depth + 1)
    return struct


def _read_value(stream: BinaryIO, kind: int, depth: int) -> Any:
    if depth > _MAX_DEPTH:
        raise ValueError(f"values are nested more than {_MAX_DEPTH} levels deep")
    if kind in (_I16, _I32, _I64):
        zigzag = read_varint(stream)
        return (zigzag >> 1) ^ -(zigzag & 1)
    if kind == _BINARY:
        return read_exact_bytes(stream, read_varint(stream))
    if kind == _LIST:
        size, kind = divmod(read_exact_bytes(stream, 1)[0], 16)
        size = read_varint(stream) if size == _LONG_LIST else size
        return kind, [_read_value(stream, kind, depth + 1) for _ in range(size)]
    if kind == _STRUCT:
        return read_struct(stream, depth)
    if kind in (_TRUE, _FALSE, _BYTE, _DOUBLE):
        return read_exact_bytes(stream, 8 if kind == _DOUBLE else 1)
    raise ValueError(f"Parquet does not use the Thrift type {kind}")


def encode_struct(struct: Struct) -> bytes:
    parts = []
    for field_id, value in struct.items():
        kind = struct.types[field_id]
        parts += [bytes([kind]), _encode_value(_I16, field_id)]
        if kind not in (_TRUE, _FALSE):
            parts.append(_encode_value(kind, value))
    return b"".join(parts) + bytes([_STOP])


def _encode_value(kind: int, value: Any) -> bytes:
    if kind in (_I16, _I32, _I64):
        return encode_varint((value << 1) ^ (value >> 63))
    if kind == _BINARY:
        return encode_varint(len(value)) + value
    if kind == _LIST:
        kind, items = value
        header = bytes([_LONG_LIST << 4 | kind]) + encode_varint(len(items))
        return header + b"".join(_encode_value(kind, item) for item in items)
    return encode_struct(value) if kind == _STRUCT else value
