"""Detects compression by content, and decompresses strictly and in bounded memory."""

import io
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, BinaryIO

from isal import isal_zlib

from tfrecast.errors import DataError
from tfrecast.kernels.framing import HEADER_BYTES, scan_frames
from tfrecast.kernels.memory import as_bytes
from tfrecast.readers import damage, snappy

WINDOW_BITS = {"gzip": 31, "zlib": 15}
SUFFIXES = {"none": "", "gzip": ".gz", "zlib": ".zz", "bzip2": ".bz2", "zstd": ".zst"}
_LAST_SUFFIX = re.compile(r"(\.[a-z0-9]+)(-[0-9]+-of-[0-9]+)?$")
_MAGIC = {
    "gzip": re.compile(rb"\x1f\x8b"),
    "bzip2": re.compile(rb"BZh[1-9]"),
    # A frame, or a skippable frame.
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
}
_PRINTABLE = re.compile(rb"[\t\n\r -~]{%d}" % HEADER_BYTES)

# Small, because the input after the end of a gzip member is copied once for each member.
_INPUT_BYTES = 64 * 1024
_OUTPUT_BYTES = 512 * 1024
# 128 MiB, the default limit of the zstd program.
_ZSTD_MAX_WINDOW_LOG = 27


def has_record_header(start: bytes) -> bool:
    """Returns whether `start` begins with a record length that passes its CRC."""
    header = start[:HEADER_BYTES]
    return len(header) == HEADER_BYTES and not scan_frames(as_bytes(header)).has_bad_length


def detect_compression(file: BinaryIO, name: str) -> str:
    """Returns the compression of `file`, and rewinds it."""
    start = file.read(HEADER_BYTES)
    file.seek(0)
    if start in (b"", snappy.EMPTY_HADOOP_FILE):
        # This may be a complete shard or a truncated one, so only `name` can decide.
        match = _LAST_SUFFIX.search(name)
        suffixes = {"hadoop_snappy": ".snappy"} if start else SUFFIXES
        return next((codec for codec in suffixes if match and match[1] == suffixes[codec]), "none")
    # A record's length can equal any magic number, so its CRC is checked first.
    if has_record_header(start):
        return "none"
    for codec, magic in _MAGIC.items():
        if magic.match(start):
            return codec
    is_deflate = start[0] & 0x8F == 8 and int.from_bytes(start[:2], "big") % 31 == 0
    # zlib's two header bytes are ambiguous: text that starts with "80" or "HK" matches them.
    if is_deflate and not _PRINTABLE.match(start):
        return "zlib"
    return snappy.detect_dialect(start) or "none"


class Decompressor(io.RawIOBase):
    """Raises `DataError` unless the file ends exactly where a compressed stream does."""

    def __init__(self, file: BinaryIO, compression: str, is_one_layer: bool = False) -> None:
        read_chunks = _DECOMPRESSORS[compression]
        if compression == "gzip" and not is_one_layer and getattr(file, "is_gzip_encoded", False):
            read_chunks = _read_gzip_encoded_chunks
        self._chunks = filter(len, read_chunks(file))
        self._chunk = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        chunk = self._chunk or memoryview(next(self._chunks, b""))
        count = min(len(target), len(chunk))
        target[:count], self._chunk = chunk[:count], chunk[count:]
        return count


def _read_gzip_encoded_chunks(file: BinaryIO) -> Iterator[bytes]:
    """An object stored with `Content-Encoding: gzip` may hold a file that is itself compressed."""

    def open_content() -> BinaryIO:
        file.seek(0)
        return io.BufferedReader(Decompressor(file, "gzip", is_one_layer=True), HEADER_BYTES)

    compression = detect_compression(io.BytesIO(open_content().read(HEADER_BYTES)), "")
    content = open_content()
    if compression == "none":
        yield from _decompress_deflate("gzip", file)
    else:
        yield from _DECOMPRESSORS[compression](content)


def _decompress_deflate(compression: str, file: BinaryIO) -> Iterator[bytes]:
    create_stream = partial(isal_zlib.decompressobj, WINDOW_BITS[compression])
    return _decompress_members(file, compression, create_stream, isal_zlib.error)


def _decompress_bzip2(file: BinaryIO) -> Iterator[bytes]:
    import bz2

    return _decompress_members(file, "bzip2", bz2.BZ2Decompressor, OSError)


def _decompress_zstd(file: BinaryIO) -> Iterator[bytes]:
    from compression import zstd

    options: dict[int, int] = {zstd.DecompressionParameter.window_log_max: _ZSTD_MAX_WINDOW_LOG}
    create_stream = partial(zstd.ZstdDecompressor, options=options)
    try:
        yield from _decompress_members(file, "zstd", create_stream, zstd.ZstdError)
    except DataError as error:
        # `ZstdError` has no error code, so libzstd's message identifies the cause.
        if "Frame requires too much memory" in error.message:
            raise damage.make_window_size_error(1 << _ZSTD_MAX_WINDOW_LOG) from None
        raise


def _decompress_members(
    file: BinaryIO, compression: str, create_stream: Callable[[], Any], error_type: Any
) -> Iterator[bytes]:
    """Decompresses concatenated streams. The codec raises `error_type` for a corrupt one."""
    stream, compressed = create_stream(), file.read(_INPUT_BYTES)
    while True:
        try:
            output = stream.decompress(compressed, _OUTPUT_BYTES)
        except error_type as error:
            raise damage.make_corrupt_stream_error(compression, error) from None
        yield output
        if stream.eof:
            compressed = stream.unused_data or file.read(_INPUT_BYTES)
            # zstd has skippable frames instead of zero padding.
            if compression != "zstd":
                compressed = _skip_padding(compressed, file)
            if not compressed:
                return
            stream = create_stream()
            continue
        if compression in WINDOW_BITS:
            compressed = stream.unconsumed_tail or file.read(_INPUT_BYTES)
        else:
            # The standard library's decompressors buffer unused input.
            compressed = file.read(_INPUT_BYTES) if stream.needs_input else b""
        if not output and not compressed:
            raise damage.make_truncated_stream_error(compression)


def _skip_padding(unused: bytes, file: BinaryIO) -> bytes:
    """Returns the input after a stream, without the zero padding of tapes and archives."""
    remainder = unused.lstrip(b"\0")
    while not remainder and (chunk := file.read(_INPUT_BYTES)):
        remainder = chunk.lstrip(b"\0")
    return remainder


_DECOMPRESSORS: dict[str, Callable[[BinaryIO], Iterator[bytes]]] = {
    "gzip": partial(_decompress_deflate, "gzip"),
    "zlib": partial(_decompress_deflate, "zlib"),
    "bzip2": _decompress_bzip2,
    "zstd": _decompress_zstd,
    "hadoop_snappy": snappy.decompress_hadoop_blocks,
    "tensorflow_snappy": snappy.decompress_tensorflow_blocks,
}
