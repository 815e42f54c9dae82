"""Beam's other file systems: HDFS, or one that a plugin registers.

An object store lists every object below a prefix. A file system with directories (HDFS) lists
one level, shows a directory as an entry of no size, and refuses to list a file.
"""

import errno
import glob
import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from apache_beam.io.filesystem import CompressionTypes

from tfrecast.storage.base import FileInfo, Storage, Writable, join_path

# tfrecast detects compression by content, never by the file extension as Beam does.
_UNCOMPRESSED = {"compression_type": CompressionTypes.UNCOMPRESSED}


@contextmanager
def _translate_errors(path: str) -> Iterator[None]:
    """Raises the storage client's exceptions, which Beam propagates, as `OSError`."""
    try:
        yield
    except Exception as error:
        raise OSError(None, f"{type(error).__name__}: {error}", path) from error


class _File(io.RawIOBase):
    """Wraps a Beam file, and raises its failures as `OSError`."""

    def __init__(self, file: Any, path: str) -> None:
        self._file, self._path = file, path

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        with _translate_errors(self._path):
            self._file.seek(offset, whence)
            return self._file.tell()

    def readinto(self, target: Any) -> int:
        with _translate_errors(self._path):
            data = self._file.read(len(target))
        target[: len(data)] = data
        return len(data)

    def write(self, data: Any) -> int:
        with _translate_errors(self._path):
            return self._file.write(bytes(data))

    def close(self) -> None:
        if not self.closed:
            super().close()
            with _translate_errors(self._path):
                self._file.close()


class BeamStorage(Storage):
    def __init__(self, file_system: Any) -> None:
        self._file_system = file_system
        self._has_directories = file_system.has_dirs()

    def _list_entries(self, directory: str, limit: int | None = None) -> list[Any]:
        pattern = join_path(glob.escape(directory), "**")
        with _translate_errors(directory):
            return self._file_system.match([pattern], [limit])[0].metadata_list

    def _has_path(self, path: str) -> bool:
        is_bucket = not self._has_directories and "/" not in path.partition("://")[2]
        with _translate_errors(path):
            return not is_bucket and self._file_system.exists(path)

    def _describe_entry(self, metadata: Any) -> FileInfo:
        if self._has_directories and not metadata.size_in_bytes:
            with suppress(OSError):
                self._list_entries(metadata.path, limit=1)
                return FileInfo(True)
        return FileInfo(False, metadata.size_in_bytes, str(metadata.last_updated_in_seconds))

    def stat_path(self, path: str) -> FileInfo | None:
        if self._has_path(path):
            with _translate_errors(path):
                metadata = self._file_system.metadata(path)
            return self._describe_entry(metadata)
        is_prefix = not self._has_directories and self._list_entries(path, limit=1)
        return FileInfo(True) if is_prefix else None

    def list_directory(self, directory: str) -> dict[str, FileInfo]:
        if self._has_directories and not self._has_path(directory):
            return {}
        entries = {}
        for metadata in self._list_entries(directory):
            name, slash, _ = metadata.path[len(join_path(directory, "")) :].partition("/")
            if name:
                entries[name] = FileInfo(True) if slash else self._describe_entry(metadata)
        return entries

    def open_file(self, path: str) -> BinaryIO:
        if not self._has_path(path):
            raise FileNotFoundError(errno.ENOENT, "no such file", path)
        with _translate_errors(path):
            return io.BufferedReader(_File(self._file_system.open(path, **_UNCOMPRESSED), path))

    @contextmanager
    def create_file(self, path: str, durable: bool = False) -> Iterator[Writable]:
        with _translate_errors(path):
            created = self._file_system.create(path, **_UNCOMPRESSED)
        # A failure publishes the partial object, but only in staging, under a name never used.
        with _File(created, path) as file:
            yield file

    def move_file(self, source: str, target: str) -> None:
        # HDFS does not rename over a file. A retried move must not delete its own target.
        if self._has_directories and self._has_path(source):
            self._delete_file(target)
        with _translate_errors(target):
            self._file_system.rename([source], [target])

    def delete_files(self, paths: Iterable[str]) -> None:
        self.map_requests(self._delete_file, paths)

    def _delete_file(self, path: str) -> None:
        try:
            with _translate_errors(path):
                self._file_system.delete([path])
        except OSError:
            if self._has_path(path):
                raise

    def delete_tree(self, directory: str) -> None:
        if self._has_directories:
            self.delete_files([directory])
        else:
            self.delete_files([entry.path for entry in self._list_entries(directory)])

    def make_directory(self, path: str) -> None:
        if self._has_directories and not self._has_path(path):
            with _translate_errors(path):
                self._file_system.mkdirs(path)
