"""Datasets that each cause high memory use in a different way."""

import itertools
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import tfrecords
from tfrecast.codec.messages import SequenceExample

MB = 10**6
_KINDS = {"i": "int64_list", "f": "float_list"}
_SPARSE_COLUMNS = 5000
# Smaller files would share a bundle, and so a worker. They are padded under an ignored key.
_FILE_BYTES = 34 * MB


class Dataset(NamedTuple):
    features: dict[str, Any]
    # Returns the records that a file repeats.
    records: Callable[[], list[bytes]]
    repeats: int
    suffix: str = ".tfrecord"
    # The decoded size of one record, if above the 16 MB that the memory bound assumes.
    decoded_bytes: int = 0

    def write_file(self, path: Path) -> None:
        records = self.records()
        if self.suffix == ".parquet":
            # With pyarrow's defaults, a page holds 1,024 values however long they are.
            pq.write_table(pa.table({"id": [0] * len(records), "x": records}), path)
            return
        with tfrecords.open_file(path, "wb") as file:
            file.writelines(itertools.repeat(tfrecords.frame_records(records), self.repeats))
            if self.repeats * sum(map(len, records)) < _FILE_BYTES:
                padded = records[0] + _make_example(filler=_make_bytes(_FILE_BYTES // 4))
                file.write(tfrecords.frame_records([padded] * 4))


def _make_example(**values: bytes | list[bytes] | np.ndarray) -> bytes:
    message = SequenceExample()
    for key, value in values.items():
        feature = message.context.feature[key]
        if isinstance(value, np.ndarray):
            getattr(feature, _KINDS[value.dtype.kind]).value.extend(value.tolist())
        else:
            feature.bytes_list.value.extend(value if isinstance(value, list) else [value])
    return message.SerializeToString()


def _make_bytes(size: int) -> bytes:
    return np.random.default_rng(size).bytes(size)


def _make_records(value: bytes | list[bytes] | np.ndarray | None, count: int = 2) -> list[bytes]:
    """Returns `count` records. Concatenated messages merge, so `value` is serialized once."""
    large = b"" if value is None else _make_example(x=value)
    return [_make_example(id=np.array([index])) + large for index in range(count)]


def _encode_varint(integer: int) -> Iterator[int]:
    while integer > 127:
        yield integer & 127 | 128
        integer >>= 7
    yield integer


def _make_zero_tensor(count: int) -> bytes:
    """Returns a float32 TensorProto without values, which decodes to `count` zeros."""
    size = bytes([8, *_encode_varint(count)])
    return bytes([8, 1, 18, len(size) + 2, 18, len(size)]) + size


def _make_sparse_records() -> list[bytes]:
    rng = np.random.default_rng(0)
    rows = rng.integers(_SPARSE_COLUMNS, size=(2000, 20))
    return [_make_example(**{f"c{n}": np.array([n]) for n in row}, id=row[:1]) for row in rows]


def _make_features(x: dict[str, Any] | str) -> dict[str, Any]:
    return {"id": "int64", "x": x}


def _make_integers(count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(100, size=count)


_TENSOR = _make_features({"dtype": "float32", "encoding": "tensor", "shape": [-1]})
_FRAME = _make_features({"dtype": "uint8", "encoding": "raw", "shape": [2160, 2160, 3]})
_BLOB = _make_features("bytes")
_INTEGERS = _make_features({"dtype": "int64", "shape": [-1]})

DATASETS = {
    "frames": Dataset(_FRAME, lambda: _make_records(_make_bytes(2160 * 2160 * 3)), 3),
    "small_frames": Dataset(
        _make_features({"dtype": "uint8", "encoding": "raw", "shape": [512, 512, 3]}),
        lambda: _make_records(_make_bytes(512 * 512 * 3)),
        50,
    ),
    "integers": Dataset(_INTEGERS, lambda: _make_records(_make_integers(15 * MB)), 2),
    "gzip_integers": Dataset(
        _INTEGERS, lambda: _make_records(_make_integers(MB)), 25, ".tfrecord.gz"
    ),
    "floats": Dataset(
        _make_features({"dtype": "float32", "shape": [-1]}),
        lambda: _make_records(np.random.default_rng(0).normal(size=3_900_000)),
        4,
    ),
    "words": Dataset(
        _make_features({"dtype": "string", "shape": [-1]}),
        lambda: _make_records([b"a", b"b"] * 2_500_000),
        2,
    ),
    "blobs": Dataset(_BLOB, lambda: _make_records(_make_bytes(15 * MB)), 5),
    "sparse": Dataset(
        {"id": "int64"}
        | {f"c{n}": {"dtype": "int64", "nullable": True} for n in range(_SPARSE_COLUMNS)},
        _make_sparse_records,
        8,
    ),
    "tensors": Dataset(_TENSOR, lambda: _make_records(_make_zero_tensor(250_000), 400), 1),
    "zlib": Dataset(
        _make_features({"dtype": "uint8", "encoding": "zlib", "shape": [-1]}),
        lambda: _make_records(zlib.compress(bytes(MB)), 150),
        1,
    ),
    "padding": Dataset(
        _make_features({"dtype": "int32", "shape": [50_000], "pad": 0, "default": 0}),
        lambda: _make_records(np.array([1]), 1000) + _make_records(None, 1000),
        1,
    ),
    "huge_tensor": Dataset(
        _TENSOR, lambda: _make_records(_make_zero_tensor(50 * MB), 1), 1, decoded_bytes=200 * MB
    ),
    "huge_blob": Dataset(
        _BLOB, lambda: _make_records(_make_bytes(300 * MB), 1), 1, decoded_bytes=300 * MB
    ),
    "parquet_images": Dataset(
        _BLOB, lambda: [_make_bytes(100_000 + n) for n in range(1250)], 1, ".parquet"
    ),
}
