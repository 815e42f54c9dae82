"""Detects a value's format from its first bytes. A match is a heuristic and needs verification."""

import numpy as np

from tfrecast.kernels.jit import compile_helper, compile_kernel
from tfrecast.kernels.memory import Array, int64, load8, load32
from tfrecast.kernels.tensor import DTYPE_TAG
from tfrecast.kernels.wire import FIELD_2

_MAGIC = {
    "PNG": b"\x89PNG",
    "JPEG": b"\xff\xd8\xff",
    "GIF": b"GIF8",
    "RIFF": b"RIFF",
    "FLAC": b"fLaC",
    "PDF": b"%PDF",
    "NumPy file": b"\x93NUM",
    "gzip": b"\x1f\x8b\x08",
}
# Indexed by signature.
FORMATS = ("", *_MAGIC, "zlib", "TensorProto")
NONE, ZLIB, TENSOR = map(FORMATS.index, ("", "zlib", "TensorProto"))

# No two magic numbers start with the same byte.
_SIGNATURE, _WORD, _MASK = _BY_FIRST_BYTE = np.zeros((3, 256), np.int64)
for _format, _magic in _MAGIC.items():
    _word, _mask = int.from_bytes(_magic, "little"), 256 ** len(_magic) - 1
    _BY_FIRST_BYTE[:, _magic[0]] = FORMATS.index(_format), _word, _mask


@compile_helper
def match_signature(data: Array, start: int, end: int) -> int:
    if end - start < 4:
        return NONE
    word, first, second = load32(data, start), load8(data, start), load8(data, start + 1)
    if (word & _MASK[first] == _WORD[first]) & (_MASK[first] != 0):
        return _SIGNATURE[first]
    if (first == DTYPE_TAG) & (load8(data, start + 2) == FIELD_2):
        return TENSOR
    # RFC 1950: the deflate method, no preset dictionary, and check bits that make a multiple of 31.
    is_zlib = (first & 0x8F == 8) & (second & 0x20 == 0) & ((first << 8 | second) % 31 == 0)
    return ZLIB if is_zlib else NONE


@compile_kernel
def _match_signatures(data: Array, ranges: Array, signatures: Array) -> None:
    for cell in range(len(ranges)):
        start, end = int64(ranges[cell]["start"]), int64(ranges[cell]["end"])
        signatures[cell] = match_signature(data, start, end)


def match_signatures(data: Array, ranges: Array) -> Array:
    """Returns an index into `FORMATS` for each byte range in `ranges`."""
    signatures = np.empty(len(ranges), np.uint8)
    _match_signatures(data, ranges, signatures)
    return signatures
