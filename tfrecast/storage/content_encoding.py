"""Inflates objects that are stored with `Content-Encoding: gzip`.

Listings and ranged requests count stored bytes, and a gzip stream has no random access.
"""

import gzip
import os
import shutil
import tempfile
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import BinaryIO

from tfrecast.errors import DataError
from tfrecast.limits import MIB
from tfrecast.storage.base import Storage

# Limits a read to the end of an object, because the stored size does not bound the inflated size.
MAX_INFLATED_BYTES_IN_MEMORY = 256 * MIB
_UPLOAD_HINT = "upload the original file again without Content-Encoding"


@contextmanager
def _open_inflated(stored: BinaryIO, path: str) -> Iterator[BinaryIO | gzip.GzipFile]:
    with stored:
        has_gzip_header = stored.read(2) == b"\x1f\x8b"
        stored.seek(0)
        try:
            # Uploaders can set the header on bytes that they did not compress.
            yield gzip.GzipFile(fileobj=stored, mode="rb") if has_gzip_header else stored
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            message = f"the object has Content-Encoding: gzip, but cannot be inflated: {error}"
            raise DataError(message, _UPLOAD_HINT, "corrupt_gzip", file=path) from None


def read_inflated(stored: BinaryIO, path: str, start: int, size: int) -> bytes:
    """`start` and `size` count inflated bytes. A negative `size` reads to the end."""
    with _open_inflated(stored, path) as inflated:
        inflated.seek(start)
        data = inflated.read(size if size >= 0 else MAX_INFLATED_BYTES_IN_MEMORY + 1)
    if size < 0 and len(data) > MAX_INFLATED_BYTES_IN_MEMORY:
        message = f"the object inflates to more than {MAX_INFLATED_BYTES_IN_MEMORY:,} bytes"
        raise DataError(message, _UPLOAD_HINT, "too_large", file=path)
    return data


class InflatedCopy:
    """Random access to an object's inflated content, through an unnamed temporary file."""

    def __init__(self, stored: BinaryIO, path: str) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        with _open_inflated(stored, path) as inflated:
            shutil.copyfileobj(inflated, self._file, MIB)
        self._file.flush()
        self.size = self._file.tell()

    def read_bytes(self, start: int, size: int) -> bytes:
        """Returns `size` inflated bytes at offset `start`. Thread-safe."""
        data = os.pread(self._file.fileno(), size, start)
        # One system call returns at most 2 GiB.
        if 0 < len(data) < size:
            return data + self.read_bytes(start + len(data), size - len(data))
        return data


@lru_cache(maxsize=2)
def get_inflated_copy(storage: Storage, path: str, version: str) -> InflatedCopy:
    """Cached by `version`, because each task that reads a part of a file opens it again."""
    return InflatedCopy(storage.open_file(path), path)
