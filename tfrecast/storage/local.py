"""The local file system. Beam's `LocalFileSystem` cannot sync or lock, and deletes by glob."""

import contextlib
import errno
import io
import os
import shutil
import stat
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from typing import Any, BinaryIO

from tfrecast.errors import UsageError
from tfrecast.kernels.memory import allocate_array
from tfrecast.limits import MIB
from tfrecast.storage.base import (
    Bytes,
    FileInfo,
    Storage,
    Writable,
    map_in_threads,
    translate_os_errors,
)
from tfrecast.storage.lock import DirectoryLock, suppress_unsupported

_WRITEBACK_BYTES = 8 * MIB
# Upper bounds on timestamp granularity, which is milliseconds or, on some systems, two seconds.
_FINE_TICK_NS, _COARSE_TICK_NS = 10**8, 3 * 10**9


class _WritebackFile(io.BufferedWriter):
    """Syncs on a background thread during writing, so that the final sync is short."""

    def __init__(self, file: io.FileIO) -> None:
        super().__init__(file)
        self._synced_bytes = 0
        self._thread = ThreadPoolExecutor(1)
        self._pending_sync: Future[None] | None = None

    def write(self, data: Any) -> int:
        written_bytes = super().write(data)
        size = self.raw.tell()
        is_due = size >= self._synced_bytes + _WRITEBACK_BYTES
        if is_due and (not self._pending_sync or self._pending_sync.done()):
            self._wait_for_sync()
            self._synced_bytes = size
            self._pending_sync = self._thread.submit(_flush_pages, self.fileno())
        return written_bytes

    def _wait_for_sync(self) -> None:
        # The kernel reports a write error to only one fsync call, so each result is checked.
        pending_sync, self._pending_sync = self._pending_sync, None
        if pending_sync:
            pending_sync.result()

    def close(self) -> None:
        try:
            self._wait_for_sync()
        finally:
            self._thread.shutdown()
            super().close()


def _flush_pages(descriptor: int) -> None:
    with suppress_unsupported():
        os.fsync(descriptor)
        if hasattr(os, "posix_fadvise"):
            # Frees the pages for the next writes.
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def _open_regular_file(path: str, flags: int) -> int:
    """Rejects pipes and devices: they have no size, cannot be reread, and can block on open."""
    mode = os.stat(path).st_mode
    if not stat.S_ISREG(mode) and not stat.S_ISDIR(mode):
        raise UsageError(f"{path} is a pipe or a device", "save its data to a file first")
    return os.open(path, flags)


def _sync_path(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with translate_os_errors(path), suppress_unsupported():
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


@lru_cache(maxsize=256)
def _get_length_limits(directory: str) -> tuple[int, int]:
    """Returns the maximum name and path bytes (0 if unlimited). `directory` need not exist."""
    try:
        name_limit, path_limit = (os.pathconf(directory, f"PC_{n}_MAX") for n in ("NAME", "PATH"))
    except OSError:
        parent = os.path.dirname(directory)
        return (0, 0) if parent == directory else _get_length_limits(parent)
    # PATH_MAX counts the terminating NUL.
    return max(name_limit, 0), max(path_limit - 1, 0)


class LocalStorage(Storage):
    is_local = True

    def stat_path(self, path: str) -> FileInfo | None:
        try:
            status = os.stat(path)
        except OSError as error:
            # A broken link counts as a file, so that reading it fails rather than being skipped.
            if os.path.islink(path):
                return FileInfo(False)
            if isinstance(error, FileNotFoundError | NotADirectoryError):
                return None
            raise
        identity = f"{status.st_mtime_ns}-{status.st_ino}"
        # A writer can restore the mtime, but not the ctime.
        version = f"{identity}-{status.st_ctime_ns}"
        return FileInfo(stat.S_ISDIR(status.st_mode), status.st_size, version, identity)

    def list_directory(self, directory: str) -> dict[str, FileInfo]:
        try:
            names = os.listdir(directory)
        except FileNotFoundError, NotADirectoryError:
            return {}
        entries = {name: self.stat_path(os.path.join(directory, name)) for name in names}
        return {name: entry for name, entry in entries.items() if entry}

    def open_file(self, path: str) -> BinaryIO:
        return open(path, "rb", buffering=0, opener=_open_regular_file)

    def read_bytes(self, path: str, start: int = 0, size: int = -1) -> Bytes:
        with open(path, "rb", opener=_open_regular_file) as file:
            file.seek(start)
            if size < 0:
                return file.read()
            buffer = allocate_array(size)
            return buffer[: file.readinto(buffer.data)].data

    @contextlib.contextmanager
    def create_file(self, path: str, durable: bool = False) -> Iterator[Writable]:
        writer_type = _WritebackFile if durable else io.BufferedWriter
        with translate_os_errors(path), writer_type(io.FileIO(path, "w")) as file:
            yield file

    def move_file(self, source: str, target: str) -> None:
        try:
            os.replace(source, target)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            self.delete_files([target])
            shutil.copyfile(source, target)
            self.sync_paths([target])

    def copy_file(self, source: str, target: str) -> None:
        try:
            os.link(source, target, follow_symlinks=False)
        except OSError:
            # A different device, or a file system without hard links.
            super().copy_file(source, target)

    def delete_files(self, paths: Iterable[str]) -> None:
        for path in paths:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)

    def delete_tree(self, directory: str) -> None:
        # A worker that has not yet received the stop signal may be creating a file.
        shutil.rmtree(directory, ignore_errors=True)

    def make_directory(self, path: str) -> None:
        os.makedirs(path, exist_ok=True)

    def remove_empty_directory(self, directory: str) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(directory)

    def sync_paths(self, paths: Iterable[str]) -> None:
        # Concurrent calls let the file system batch its journal commits.
        map_in_threads(_sync_path, paths)

    def lock_directory(self, directory: str) -> DirectoryLock:
        return DirectoryLock(directory)

    def is_reliable_version(self, version: str) -> bool:
        """Returns False while the ctime in `version` may be within the current clock tick."""
        ctime_ns = int(version.rpartition("-")[2] or 0)
        tick_ns = _FINE_TICK_NS if ctime_ns % 10**9 else _COARSE_TICK_NS
        return ctime_ns > 0 and time.time_ns() - ctime_ns > tick_ns

    def find_path_error(self, path: str) -> str | None:
        encoded = os.fsencode(path)
        name_limit, path_limit = _get_length_limits(os.path.dirname(path))
        for subject, length, limit in (
            ("a name in the path", max(map(len, encoded.split(b"/"))), name_limit),
            ("the path", len(encoded), path_limit),
        ):
            if 0 < limit < length:
                return f"{subject} has {length:,} bytes; the maximum is {limit:,}"
        return None

    def resolve_path(self, path: str) -> str:
        return os.path.realpath(path)
