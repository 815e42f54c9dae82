"""Compressors for the formats that tfrecast only reads. Each returns the parts of a file."""

import bz2
import struct
from compression import zstd

import pyarrow as pa


def _split_bytes(content, size):
    return [content[start : start + size] for start in range(0, len(content), size)]


def _make_snappy_block(content):
    compressed = pa.compress(content, "snappy", asbytes=True)
    return struct.pack(">I", len(compressed)) + compressed


def make_skippable_frame(content):
    return struct.pack("<II", 0x184D2A53, len(content)) + content


def _compress_bzip2(content, size):
    return [bz2.compress(part, 1) for part in _split_bytes(content, size) or [b""]]


def _compress_zstd(content, size):
    frames = [make_skippable_frame(b"an index")]
    for index, part in enumerate(_split_bytes(content, size) or [b""]):
        options = {
            zstd.CompressionParameter.checksum_flag: index % 2 == 0,
            zstd.CompressionParameter.content_size_flag: index % 3 == 0,
        }
        frames += [zstd.compress(part, options=options), make_skippable_frame(b"")]
    return frames


def _compress_hadoop_snappy(content, size):
    groups = [
        struct.pack(">I", len(group))
        + b"".join(map(_make_snappy_block, _split_bytes(group, size // 2)))
        for group in _split_bytes(content, size)
    ]
    return [*groups, bytes(4)]


def _compress_tensorflow_snappy(content, size):
    return [_make_snappy_block(part) for part in _split_bytes(content, size)]


# Each takes the content and the uncompressed size of a part. A file can end after any part.
PART_COMPRESSORS = {
    "bzip2": _compress_bzip2,
    "zstd": _compress_zstd,
    "hadoop_snappy": _compress_hadoop_snappy,
    "tensorflow_snappy": _compress_tensorflow_snappy,
}


def compress_bytes(codec, content, size=256 * 1024):
    return b"".join(PART_COMPRESSORS[codec](content, size))
