"""Implements `Storage` with the requests that all object stores support."""

import errno
import re
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import BinaryIO, NamedTuple, cast

from tfrecast.storage import retries
from tfrecast.storage.base import (
    Extent,
    FileInfo,
    PermanentRequestError,
    Storage,
    VersionedContent,
    Writable,
    join_path,
)
from tfrecast.storage.content_encoding import read_inflated
from tfrecast.storage.download import FIRST_REQUEST_BYTES, REQUEST_BYTES, Download, RangeResponse
from tfrecast.storage.retries import AccessDeniedError, Cause, Failure, PreconditionError
from tfrecast.storage.upload import PartUploader, Upload

# Connections per client. All of a process's workers share one, and the libraries' default is 10.
MAX_POOL_SIZE = 128
# Each prefetched file buffers its first MiB until it is read.
_PREFETCH_FILES = 8
_MAX_KEY_LENGTH = 1024
_SURROGATE = re.compile(r"[\ud800-\udfff]")
# Other runs can create and delete an object between a failed request and the read that follows.
_MAX_UNEXPLAINED_CONDITION_FAILURES = 3


class ObjectAddress(NamedTuple):
    bucket: str
    key: str


class ListingPage(NamedTuple):
    # By key. A directory's key ends in a slash.
    entries: dict[str, FileInfo]
    next_token: str | None


class ObjectStorage(Storage):
    """Base class. Subclasses send each request once, and raise their library's exceptions."""

    has_conditional_writes = has_atomic_conditional_deletes = True
    access_hint: str
    forbidden_key_characters: re.Pattern[str]
    is_key_length_in_bytes = True
    request_bytes = REQUEST_BYTES

    @abstractmethod
    def _classify_error(self, error: Exception) -> Failure | None:
        """Returns None if `error` does not come from a request."""

    @abstractmethod
    def _head_object(self, address: ObjectAddress) -> FileInfo: ...

    @abstractmethod
    def _list_page(
        self, prefix: ObjectAddress, is_recursive: bool, limit: int | None, token: str | None
    ) -> ListingPage:
        """Lists all objects below `prefix` if `is_recursive`, otherwise one level."""

    @abstractmethod
    def _get_range(self, address: ObjectAddress, start: int, size: int) -> RangeResponse:
        """A negative `size` reads to the end of the object."""

    @abstractmethod
    def _put_object(self, address: ObjectAddress, content: bytes) -> object: ...

    @abstractmethod
    def _put_if_version(
        self, address: ObjectAddress, content: bytes, version: str | None
    ) -> str: ...

    @abstractmethod
    def _start_upload(self, path: str) -> PartUploader: ...

    @abstractmethod
    def _copy_object(self, source: ObjectAddress, target: ObjectAddress) -> None: ...

    @abstractmethod
    def _delete_object(self, address: ObjectAddress) -> None: ...

    @abstractmethod
    def _delete_if_version(self, address: ObjectAddress, version: str) -> None: ...

    def find_path_error(self, path: str) -> str | None:
        key = self.parse_address(path).key
        if _SURROGATE.search(key):
            return "the key is not valid UTF-8"
        if forbidden := self.forbidden_key_characters.search(key):
            return f"the store does not accept the character U+{ord(forbidden[0]):04X} in a key"
        if {".", ".."} & set(key.split("/")):
            return "the key has a segment `.` or `..`, which URLs do not preserve"
        length, unit = len(key), "characters"
        if self.is_key_length_in_bytes:
            length, unit = len(key.encode()), "bytes"
        if length > _MAX_KEY_LENGTH:
            return f"the key has {length:,} {unit}; the maximum is {_MAX_KEY_LENGTH:,}"
        return None

    def parse_address(self, path: str) -> ObjectAddress:
        bucket, _, key = path.partition("://")[2].partition("/")
        return ObjectAddress(bucket, key)

    def is_transient(self, error: Exception) -> bool:
        failure = self._classify_error(error)
        return failure is not None and failure.cause is Cause.TRANSIENT

    @contextmanager
    def translate_errors(self, path: str, is_bucket_level: bool = False) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if (failure := self._classify_error(error)) is None:
                raise
            cause = failure.cause
            if cause is Cause.NO_BUCKET or (cause is Cause.NOT_FOUND and is_bucket_level):
                message = f"the bucket {self.parse_address(path).bucket} does not exist"
                failure = Failure(Cause.NO_BUCKET, message)
            raise retries.make_os_error(failure, path, self.access_hint) from None

    def send_request[Result](
        self, path: str, send: Callable[[ObjectAddress], Result], is_bucket_level: bool = False
    ) -> Result:
        with self.translate_errors(path, is_bucket_level):
            return retries.retry_request(partial(send, self.parse_address(path)), self.is_transient)

    def _list_objects(
        self, prefix: str, is_recursive: bool = False, limit: int | None = None
    ) -> Iterator[tuple[str, FileInfo]]:
        """Yields the entries of all pages. An empty page is not necessarily the last."""
        token = None
        while True:
            send = partial(self._list_page, is_recursive=is_recursive, limit=limit, token=token)
            entries, token = self.send_request(prefix, send, is_bucket_level=True)
            yield from entries.items()
            if not token:
                return

    def _is_directory(self, path: str) -> bool:
        return any(self._list_objects(join_path(path, ""), limit=1))

    def _is_absent(self, path: str) -> bool | None:
        """Checks by listing, because S3 denies a missing key under a prefix-scoped policy.

        Returns None if the listing is also denied.
        """
        try:
            key, _ = next(self._list_objects(path, limit=1), (None, None))
        except AccessDeniedError:
            return None
        return key != self.parse_address(path).key

    def stat_path(self, path: str) -> FileInfo | None:
        try:
            has_key = self.parse_address(path).key
            info = self.send_request(path, self._head_object) if has_key else None
        except FileNotFoundError:
            info = None
        except PermanentRequestError:
            # A listing's error response also includes the reason, which a HEAD response lacks.
            if self._is_directory(path):
                return FileInfo(True)
            # A policy for `path/*` does not cover `path` itself.
            if self._is_absent(path) is not False:
                return None
            raise
        if info is None:
            return FileInfo(True) if self._is_directory(path) else None
        # Some tools mark a directory with an empty object of the same name.
        with suppress(AccessDeniedError):
            if not info.size and self._is_directory(path):
                return FileInfo(True)
        return info

    def list_directory(self, directory: str) -> dict[str, FileInfo]:
        prefix = join_path(directory, "")
        prefix_length = len(self.parse_address(prefix).key)
        files: dict[str, FileInfo] = {}
        directories: dict[str, FileInfo] = {}
        for key, entry in self._list_objects(prefix):
            # Web consoles mark a directory with an empty object whose key is the prefix.
            if name := key[prefix_length:].removesuffix("/"):
                (directories if entry.is_directory else files)[name] = entry
        files = {name: info for name, info in files.items() if info.size or name not in directories}
        return directories | files

    def _fetch_range(self, path: str, start: int, size: int) -> RangeResponse:
        try:
            return self.send_request(path, partial(self._get_range, start=start, size=size))
        except retries.InvalidRangeError:
            return RangeResponse(b"", start, "")
        except AccessDeniedError:
            if self._is_absent(path):
                raise FileNotFoundError(errno.ENOENT, "no such object", path) from None
            raise

    def read_bytes(self, path: str, start: int = 0, size: int = -1) -> bytes:
        return self._fetch_decoded(path, start, size).data if size else b""

    def _fetch_decoded(self, path: str, start: int, size: int) -> RangeResponse:
        response = self._fetch_range(path, start, size)
        is_gzip_encoded = response.is_gzip_encoded
        # A range past the stored bytes may still be within the inflated ones.
        if start and not response.version and (entry := self.stat_path(path)):
            is_gzip_encoded = entry.is_gzip_encoded
        if is_gzip_encoded:
            return response._replace(data=read_inflated(self.open_file(path), path, start, size))
        return response

    def read_with_version(self, path: str) -> VersionedContent | None:
        try:
            response = self._fetch_decoded(path, 0, -1)
        except FileNotFoundError:
            return None
        return VersionedContent(response.data, response.version)

    def _start_download(self, extent: Extent, is_next: bool = True) -> BinaryIO:
        fetch_range = partial(self._fetch_range, extent.path)
        is_streaming = is_next and extent.is_fully_read
        first_bytes = self.request_bytes if is_streaming else FIRST_REQUEST_BYTES
        return cast(BinaryIO, Download(fetch_range, extent, self.request_bytes, first_bytes))

    def open_file(self, path: str) -> BinaryIO:
        return self._start_download(Extent(path))

    def open_extents(self, extents: Iterable[Extent]) -> Iterator[BinaryIO]:
        pending: deque[Future[BinaryIO]] = deque()
        with ThreadPoolExecutor(_PREFETCH_FILES) as threads:
            for extent in extents:
                pending.append(threads.submit(self._start_download, extent, is_next=not pending))
                if len(pending) == _PREFETCH_FILES:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()

    def write_bytes(self, path: str, content: bytes) -> None:
        self.send_request(path, partial(self._put_object, content=content), is_bucket_level=True)

    def write_if_version(self, path: str, content: bytes, version: str | None) -> str | None:
        attempt_count = 0

        def put_object(address: ObjectAddress) -> str:
            nonlocal attempt_count
            attempt_count += 1
            return self._put_if_version(address, content, version)

        def get_own_version(actual: VersionedContent | None) -> str | None:
            # An attempt whose response was lost may have changed the version.
            is_retry = attempt_count > 1
            return actual.version if is_retry and actual and actual.content == content else None

        return self._send_conditional_request(path, version, put_object, get_own_version)

    def delete_if_version(self, path: str, version: str) -> bool:
        def delete_object(address: ObjectAddress) -> bool:
            self._delete_if_version(address, version)
            return True

        return self._send_conditional_request(path, version, delete_object, lambda _: False)

    def _send_conditional_request[Result](
        self,
        path: str,
        expected_version: str | None,
        send: Callable[[ObjectAddress], Result],
        on_mismatch: Callable[[VersionedContent | None], Result],
    ) -> Result:
        """Raises if a satisfied precondition fails repeatedly: a policy can also return 412."""
        failure_count = 0
        while True:
            try:
                return self.send_request(path, send, is_bucket_level=expected_version is None)
            except PreconditionError, FileNotFoundError:
                actual = self.read_with_version(path)
                if (actual.version if actual else None) != expected_version:
                    return on_mismatch(actual)
                failure_count += 1
                if failure_count == _MAX_UNEXPLAINED_CONDITION_FAILURES:
                    raise

    @contextmanager
    def create_file(self, path: str, durable: bool = False) -> Iterator[Writable]:
        upload = Upload(partial(self.write_bytes, path), self._start_upload(path))
        try:
            yield upload
            upload.complete_upload()
        except BaseException:
            upload.abort_upload()
            raise

    def move_file(self, source: str, target: str) -> None:
        self.send_request(target, partial(self._copy_object, self.parse_address(source)))

    def copy_file(self, source: str, target: str) -> None:
        self.move_file(source, target)

    def is_reliable_version(self, version: str) -> bool:
        return True

    def delete_files(self, paths: Iterable[str]) -> None:
        def delete_file(path: str) -> None:
            with suppress(FileNotFoundError):
                self.send_request(path, self._delete_object)

        self.map_requests(delete_file, paths)

    def delete_tree(self, directory: str) -> None:
        prefix = join_path(directory, "")
        root = prefix.removesuffix(self.parse_address(prefix).key)
        entries = dict(self._list_objects(prefix, is_recursive=True))
        self.delete_files([root + key for key, entry in entries.items() if not entry.is_directory])
        # Azure's hierarchical namespaces have directories, which can be deleted only when empty.
        directories = [root + key for key, entry in entries.items() if entry.is_directory]
        for path in (*sorted(directories, reverse=True), directory):
            self.remove_empty_directory(path)
