"""Detects sidecar files, which contain no records, by name and then by content."""

import codecs
import re
from collections.abc import Collection
from io import BytesIO

from tfrecast.kernels.framing import HEADER_BYTES
from tfrecast.readers.compression import detect_compression, has_record_header
from tfrecast.storage.base import Storage, get_basename

# These describe one shard, and may be binary.
_SHARD_SIDECAR_SUFFIXES = ("idx", "index", "tfindex", "spec", "crc")
_TEXT_SUFFIXES = ("json", "txt", "md", "rst", "yaml", "yml", "pbtxt", "names", "labels")
_CHECKSUM_SUFFIXES = ("md5", "sha1", "sha256", "sha512")
_SIDECAR_NAME = re.compile(
    rf".+\.({'|'.join(_SHARD_SIDECAR_SUFFIXES + _TEXT_SUFFIXES + _CHECKSUM_SUFFIXES)})"
    r"|(readme|licen[cs]e|notice|citation|checksums?|(md5|sha[0-9]+)sums?|labels?|classes)"
    r"(\.(csv|tsv|cff|bib|html))?",
    re.IGNORECASE | re.DOTALL,
)
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
_SNIFFED_BYTES = 4096
# An Example or a SequenceExample starts with the tag of its field 1 or 2.
_EXAMPLE_TAGS = (b"\x0a", b"\x12")


def find_sidecars(paths: Collection[str], storage: Storage) -> set[str]:
    candidates = {path for path in paths if _SIDECAR_NAME.fullmatch(get_basename(path))}
    if not candidates:
        return candidates
    shards = {stem for path in paths if path not in candidates for stem in (path, _get_stem(path))}

    def is_sidecar(path: str) -> bool:
        if (start := read_prefix(path, _SNIFFED_BYTES, storage)) is None:
            return False
        suffix = path.rpartition(".")[2].lower()
        # Unrecognized binary content may be a damaged shard, so it also needs a matching shard.
        return _is_text(start) or (
            suffix in _SHARD_SIDECAR_SUFFIXES
            and _get_stem(path) in shards
            and not _is_data(start, suffix)
        )

    ordered = sorted(candidates)
    results = zip(ordered, storage.map_requests(is_sidecar, ordered), strict=True)
    return {path for path, is_match in results if is_match}


def read_prefix(path: str, size: int, storage: Storage) -> bytes | None:
    """Returns None for a deleted file, which the reader reports later."""
    try:
        return bytes(storage.read_bytes(path, 0, size))
    except FileNotFoundError:
        return None


def _get_stem(path: str) -> str:
    return path.rpartition(".")[0] if "." in get_basename(path) else path


def _is_text(start: bytes) -> bool:
    """No shard is text: a record's length has a zero byte, and compressed data is not UTF-8."""
    try:
        codecs.getincrementaldecoder("utf-8")().decode(start)
    except UnicodeDecodeError:
        return False
    return not _CONTROL_BYTE.search(start)


def _is_data(start: bytes, suffix: str) -> bool:
    if start[HEADER_BYTES : HEADER_BYTES + 1] in _EXAMPLE_TAGS or start.startswith(b"PAR1"):
        return True
    if has_record_header(start):
        # TF-Agents keeps the spec of a shard in a TFRecord file.
        return suffix != "spec"
    return detect_compression(BytesIO(start), "") != "none"
