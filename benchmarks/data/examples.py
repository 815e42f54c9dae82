"""Serializes random Examples by hand, since protobuf would write the keys in one fixed order."""

import functools
import itertools
import random
import zlib
from collections.abc import Iterator

import numpy as np

from benchmarks.data.columns import Column

_TENSOR_DTYPES = {"float32": 1, "float64": 2}  # TensorFlow's DataType numbers.


def generate_examples(columns: list[Column], rows: int) -> list[bytes]:
    """Returns `rows` serialized Examples or SequenceExamples, deterministically."""
    context: list[list[bytes]] = [[] for _ in range(rows)]
    feature_lists: list[list[bytes]] = [[] for _ in range(rows)]
    for column in columns:
        entries = feature_lists if column.is_sequence else context
        encode = _encode_feature_list if column.is_sequence else _encode_feature
        key = _encode_field(1, column.name.encode())
        for row, values in _sample_column(column, rows):
            entries[row].append(_encode_field(1, key + _encode_field(2, encode(column, values))))

    shuffle = random.Random(0).shuffle
    for row_entries in context + feature_lists:
        shuffle(row_entries)
    return [
        _encode_field(1, b"".join(features)) + (_encode_field(2, b"".join(lists)) if lists else b"")
        for features, lists in zip(context, feature_lists, strict=True)
    ]


def _sample_column(column: Column, rows: int) -> Iterator[tuple[int, np.ndarray]]:
    """Yields the index and values of each row in which `column` is present."""
    rng = _make_rng(column.name)
    present = np.flatnonzero(rng.random(rows) >= column.null_ratio)
    counts = np.full(len(present), column.fixed_size)
    if length := column.length:
        counts *= _make_rng(length.name or "").integers(length.low, length.high + 1, len(present))
    values = column.sampler(rng, counts.sum())
    bounds = itertools.pairwise([0, *counts.cumsum().tolist()])
    return zip(present.tolist(), (values[start:stop] for start, stop in bounds), strict=True)


def _make_rng(name: str) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(name.encode()))


def _encode_feature_list(column: Column, values: np.ndarray) -> bytes:
    steps = values.reshape(-1, column.fixed_size)
    return b"".join(_encode_field(1, _encode_feature(column, step)) for step in steps)


def _encode_feature(column: Column, values: np.ndarray) -> bytes:
    if column.encoding:
        content = values.tobytes()
        value = content if column.encoding == "raw" else _encode_tensor(column, content)
        return _encode_field(1, _encode_field(1, value))
    if values.dtype == object:
        return _encode_field(1, b"".join([_encode_field(1, value) for value in values.tolist()]))
    if values.dtype == np.float32:
        return _encode_field(2, _encode_field(1, values.tobytes()))
    return _encode_field(3, _encode_field(1, b"".join(map(_encode_varint, values.tolist()))))


def _encode_tensor(column: Column, content: bytes) -> bytes:
    shape = b"".join(_encode_field(2, _encode_int_field(1, size)) for size in column.fixed_shape)
    dtype = _encode_int_field(1, _TENSOR_DTYPES[column.dtype])
    return dtype + _encode_field(2, shape) + _encode_field(4, content)


def _encode_field(field_number: int, payload: bytes) -> bytes:
    return _encode_varint(field_number << 3 | 2) + _encode_varint(len(payload)) + payload


def _encode_int_field(field_number: int, value: int) -> bytes:
    return _encode_varint(field_number << 3) + _encode_varint(value)


@functools.lru_cache(maxsize=1 << 16)
def _encode_varint(value: int) -> bytes:
    if value < 0x80:
        return bytes([value])
    return bytes([value & 0x7F | 0x80]) + _encode_varint(value >> 7)
