"""The `Storage` interface, with its types and path functions."""

import io
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from typing import BinaryIO, NamedTuple, Protocol

from tfrecast.errors import AccessError, StorageError
from tfrecast.storage.lock import DirectoryLock

Bytes = bytes | memoryview

_SCHEME = re.compile(r"([a-zA-Z][-a-zA-Z0-9+.]*)://")
_PARALLEL_REQUESTS = 16


class FileInfo(NamedTuple):
    is_directory: bool
    size: int = 0
    # Changes on any modification of the file.
    version: str = ""
    # Changes with the content, but not on a move. Empty if the storage provides no such value.
    identity: str = ""
    # `Storage.read_bytes` inflates such an object; `size` and `open_file` use its stored bytes.
    is_gzip_encoded: bool = False


class Extent(NamedTuple):
    """The byte range of a file that a reader expects to read."""

    path: str
    start: int = 0
    end: int | None = None
    # If False, the reader may stop before `end`.
    is_fully_read: bool = False


class VersionedContent(NamedTuple):
    content: bytes
    version: str


class RequestError(OSError):
    hint = "check the endpoint, the network and the store's health; then retry"


class PermanentRequestError(RequestError):
    """A request failure that no retry can resolve."""


class UnsupportedRequestError(PermanentRequestError):
    """A store does not implement the request, or one of its headers."""


class Writable(Protocol):
    def write(self, data: Bytes, /) -> object: ...


def get_scheme(path: str) -> str | None:
    match = _SCHEME.match(path)
    return match[1] if match else None


def join_path(directory: str, *names: str) -> str:
    return "/".join([directory.removesuffix("/"), *names])


def get_basename(path: str) -> str:
    return path.rpartition("/")[2]


@contextmanager
def translate_os_errors(path: str | None = None) -> Iterator[None]:
    """Converts `OSError` to `StorageError`. `path` is reported if the error has no filename."""
    try:
        yield
    except OSError as error:
        location = error.filename or path
        message = f"{location}: " * bool(location) + (error.strerror or str(error))
        if isinstance(error, RequestError):
            error_type = AccessError if isinstance(error, PermanentRequestError) else StorageError
            raise error_type(message, error.hint) from error
        hint = "check free space, permissions and access; then retry"
        raise StorageError(message, hint) from error


class Storage(ABC):
    """Failures are raised as `OSError`."""

    is_local = False
    # Whether `read_with_version`, `write_if_version` and `delete_if_version` can be used.
    has_conditional_writes = False
    # Whether `delete_if_version` checks the version and deletes in one atomic step.
    has_atomic_conditional_deletes = False

    @abstractmethod
    def stat_path(self, path: str) -> FileInfo | None: ...

    @abstractmethod
    def list_directory(self, directory: str) -> dict[str, FileInfo]:
        """Returns the entries by name, or an empty dict if `directory` does not exist."""

    @abstractmethod
    def open_file(self, path: str) -> BinaryIO: ...

    @abstractmethod
    def create_file(self, path: str, durable: bool = False) -> AbstractContextManager[Writable]:
        """Opens `path` for writing in an existing directory. `durable` means it will be synced."""

    @abstractmethod
    def move_file(self, source: str, target: str) -> None:
        """Replaces `target` with the content of `source`, which may be deleted."""

    @abstractmethod
    def delete_files(self, paths: Iterable[str]) -> None:
        """Ignores `paths` that do not exist."""

    @abstractmethod
    def delete_tree(self, directory: str) -> None: ...

    # Object stores have no directories, no locks, and nothing to flush.

    def make_directory(self, path: str) -> None:  # noqa: B027
        pass

    def remove_empty_directory(self, directory: str) -> None:  # noqa: B027
        pass

    def sync_paths(self, paths: Iterable[str]) -> None:  # noqa: B027
        """Blocks until the files or directories at `paths` are written to disk."""

    def lock_directory(self, directory: str) -> DirectoryLock | None:
        return None

    def is_reliable_version(self, version: str) -> bool:
        """Returns whether rewriting a file that now has `version` must change its version."""
        return False

    def resolve_path(self, path: str) -> str:
        """Returns the canonical form of `path`, which is equal for all aliases of a file."""
        return path

    def find_path_error(self, path: str) -> str | None:
        """Returns why the storage would reject or alter `path` for a new file, or None."""
        return None

    def open_extents(self, extents: Iterable[Extent]) -> Iterator[BinaryIO]:
        """Opens the file of each extent in order. Object stores prefetch the `extents`."""
        return (self.open_file(extent.path) for extent in extents)

    def read_bytes(self, path: str, start: int = 0, size: int = -1) -> Bytes:
        with self.open_file(path) as file:
            file.seek(start)
            return file.read(size)

    def write_bytes(self, path: str, content: bytes) -> None:
        with self.create_file(path) as file:
            file.write(content)

    def read_with_version(self, path: str) -> VersionedContent | None:
        """Reads a small file and its version atomically. Returns None if `path` does not exist."""
        raise io.UnsupportedOperation(f"{path}: its storage has no conditional writes")

    def write_if_version(self, path: str, content: bytes, version: str | None) -> str | None:
        """Writes `content` if the file has `version`, or is absent and `version` is None.

        Returns the new version, or None if the precondition failed. `content` must be unique to
        each write, because equal contents have equal versions on S3.
        """
        raise io.UnsupportedOperation(f"{path}: its storage has no conditional writes")

    def delete_if_version(self, path: str, version: str) -> bool:
        """Deletes the file if it has `version`. Returns False if it is absent or has another."""
        raise io.UnsupportedOperation(f"{path}: its storage has no conditional writes")

    def copy_file(self, source: str, target: str) -> None:
        """Creates `target` as a copy of `source` that persists if `source` is replaced."""
        with self.open_file(source) as source_file, self.create_file(target) as target_file:
            shutil.copyfileobj(source_file, target_file)
        self.sync_paths([target])

    def map_requests[Item, Result](
        self, request: Callable[[Item], Result], items: Iterable[Item]
    ) -> list[Result]:
        """Applies `request` to each of `items`, concurrently if the storage is remote."""
        return list(map(request, items)) if self.is_local else map_in_threads(request, items)


def map_in_threads[Item, Result](
    request: Callable[[Item], Result], items: Iterable[Item]
) -> list[Result]:
    with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
        return list(pool.map(request, items))
