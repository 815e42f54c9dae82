"""Detects self-describing values: images, audio, compressed streams and tensors.

Raw numbers can start with any bytes, so a format is verified by its structure or checksum.
"""

import re
import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tfrecast.kernels import tensor
from tfrecast.kernels.index import RUN
from tfrecast.kernels.memory import Array, as_bytes
from tfrecast.kernels.signatures import FORMATS, TENSOR, ZLIB, match_signatures

_JPEG_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_JPEG_SCAN = 0xDA
# Limits the output of one `decompress` call to about 16 MiB.
_INFLATE_CHUNK_BYTES = 1 << 14


class Payload(NamedTuple):
    # Such as "PNG" or "bfloat16 tensor".
    name: str
    # False if only the signature matches, as in a truncated file.
    is_verified: bool
    # A `tensor.TENSOR`, if the payload is a tensor.
    tensor_info: np.void | None = None


def identify_payload(value: bytes | Array) -> Payload | None:
    """Returns the format of `value`, or None if it has no known format."""
    data = as_bytes(value)
    ranges = np.array([(0, len(data))], RUN)
    (format_id,) = match_signatures(data, ranges).tolist()
    if format_id == TENSOR:
        (tensor_info,), (is_complete,) = tensor.detect_tensors(data, ranges)
        dtype = tensor.get_dtype_name(int(tensor_info["dtype"]))
        return Payload(f"{dtype} tensor", True, tensor_info) if is_complete else None
    if not format_id:
        return None
    name, is_verified = FORMATS[format_id], _VERIFIERS[FORMATS[format_id]](data.data)
    if name == "RIFF":
        name = {b"WAVE": "WAV", b"WEBP": "WebP"}.get(data[8:12].tobytes(), name)
    # The zlib signature alone has too many false positives.
    return Payload(name, is_verified) if is_verified or format_id != ZLIB else None


def detect_payloads(data: Array, ranges: Array) -> Array:
    """Returns, for each of `ranges`, whether it has a verified format and is not raw numbers."""
    format_ids, verified = match_signatures(data, ranges), np.zeros(len(ranges), np.bool_)
    candidates = np.flatnonzero(format_ids)
    is_tensor = format_ids[candidates] == TENSOR
    if len(tensors := candidates[is_tensor]):
        verified[tensors] = tensor.detect_tensors(data, ranges[tensors])[1]
    for cell in candidates[~is_tensor].tolist():
        start, end = ranges[cell].item()
        verified[cell] = _VERIFIERS[FORMATS[format_ids[cell]]](data[start:end].data)
    return verified


def _is_png(value: memoryview) -> bool:
    has_header = value[:16] == b"\x89PNG\r\n\x1a\n\0\0\0\x0dIHDR"
    return has_header and value[29:33] == zlib.crc32(value[12:29]).to_bytes(4)


def _is_jpeg(value: memoryview) -> bool:
    """Returns whether frame and scan segments exist, with sizes that match their components."""
    position, has_frame = 2, False
    while position + 10 <= len(value) and value[position] == 0xFF:
        marker, size = value[position + 1], int.from_bytes(value[position + 2 : position + 4])
        if marker == _JPEG_SCAN:
            return has_frame and size == 6 + 2 * value[position + 4]
        has_frame |= marker in _JPEG_FRAMES and size == 8 + 3 * value[position + 9]
        position += 1 if marker == 0xFF else 2 + size
    return False


def _is_riff(value: memoryview) -> bool:
    # A WAV file that was written to a pipe has no valid size field.
    is_sized = int.from_bytes(value[4:8], "little") == len(value) - 8
    return value[8:16] == b"WAVEfmt " or (is_sized and value[8:12] in (b"WAVE", b"WEBP", b"AVI "))


def _is_compressed(value: memoryview) -> bool:
    """Returns whether `value` is a zlib or gzip stream with a valid checksum."""
    stream = zlib.decompressobj(zlib.MAX_WBITS | 32)
    try:
        for start in range(0, len(value), _INFLATE_CHUNK_BYTES):
            stream.decompress(value[start : start + _INFLATE_CHUNK_BYTES])
            if stream.eof:
                break
    except zlib.error:
        return False
    return stream.eof


def _make_matcher(prefix: bytes, suffix: bytes = b"") -> Callable[[memoryview], bool]:
    return lambda value: bool(
        re.match(prefix, value, re.DOTALL) and re.search(suffix + rb"\Z", value[-16:])
    )


_VERIFIERS: dict[str, Callable[[memoryview], bool]] = {
    "PNG": _is_png,
    "JPEG": _is_jpeg,
    "GIF": _make_matcher(rb"GIF8[79]a", rb"\0;"),
    "RIFF": _is_riff,
    # The first block is always the 34-byte STREAMINFO.
    "FLAC": _make_matcher(rb"fLaC[\0\x80]\0\0\x22.{34}"),
    "PDF": _make_matcher(rb"%PDF-\d\.\d", rb"%%EOF\s*"),
    "NumPy file": _make_matcher(
        rb"\x93NUMPY(\x01\0..|[\x02\x03]\0....)\{\s*['\"](descr|fortran|shape)"
    ),
    "gzip": _is_compressed,
    "zlib": _is_compressed,
}
