"""Decompresses the two snappy block formats that TFRecord writers use.

    block:      compressed size | snappy data, which starts with its decoded size as a varint
    TensorFlow: block ...
    Hadoop:     (decoded size of a group | its blocks) ...

Sizes are 4 bytes, big-endian. Neither format has a magic number, a checksum or an end marker.
"""

from collections.abc import Iterator
from typing import BinaryIO

import pyarrow as pa

from tfrecast.limits import MAX_RECORD_BYTES
from tfrecast.readers import damage

_SIZE_BYTES = 4
_VARINT_BYTES = 5
EMPTY_HADOOP_FILE = bytes(_SIZE_BYTES)
# At best, snappy encodes 64 bytes in 3.
_MAX_RATIO = 22


def detect_dialect(start: bytes) -> str | None:
    """Returns the snappy format for which the sizes in `start` are consistent, if any."""
    first, rest = int.from_bytes(start[:_SIZE_BYTES], "big"), start[_SIZE_BYTES:]
    second = int.from_bytes(rest[:_SIZE_BYTES], "big")
    if 0 < _get_decompressed_size(second, rest[_SIZE_BYTES:]) <= first:
        return "hadoop_snappy"
    # An MP4 file starts with a size too.
    if _get_decompressed_size(first, rest) and not rest.startswith(b"ftyp"):
        return "tensorflow_snappy"
    return None


def decompress_tensorflow_blocks(file: BinaryIO) -> Iterator[bytes]:
    while size := _read_size(file):
        # TensorFlow makes one block of a large record.
        yield _decompress_block(file, size, MAX_RECORD_BYTES)


def decompress_hadoop_blocks(file: BinaryIO) -> Iterator[bytes]:
    while group := _read_size(file):
        remaining = int.from_bytes(group, "big")
        while remaining:
            size_field = _read_bytes(file, _SIZE_BYTES)
            chunk = _decompress_block(file, size_field, min(remaining, MAX_RECORD_BYTES))
            remaining -= len(chunk)
            yield chunk


def _read_size(file: BinaryIO) -> bytes:
    """Returns the next size field, or no bytes at the end of the file."""
    first = file.read(1)
    return first and first + _read_bytes(file, _SIZE_BYTES - 1)


def _decompress_block(file: BinaryIO, size_field: bytes, max_bytes: int) -> bytes:
    size = int.from_bytes(size_field, "big")
    start = _read_bytes(file, min(size, _VARINT_BYTES))
    decompressed_size = _get_decompressed_size(size, start)
    if not 0 < decompressed_size <= max_bytes:
        raise damage.make_corrupt_stream_error("snappy", "the sizes of a block disagree")
    compressed = start + _read_bytes(file, size - len(start))
    try:
        content: bytes = pa.decompress(compressed, decompressed_size, "snappy", asbytes=True)
    except OSError:
        raise damage.make_corrupt_stream_error("snappy", "a block is invalid") from None
    return content


def _get_decompressed_size(compressed_size: int, start: bytes) -> int:
    """Returns a block's declared size, or 0 if that is impossible for `compressed_size`."""
    size = 0
    for index, byte in enumerate(start[:_VARINT_BYTES]):
        size |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            # The upper bound is snappy's MaxCompressedLength.
            return size if size / _MAX_RATIO < compressed_size <= 32 + size + size // 6 else 0
    return 0


def _read_bytes(file: BinaryIO, size: int) -> bytes:
    if len(content := file.read(size)) < size:
        raise damage.make_truncated_stream_error("snappy")
    return content
