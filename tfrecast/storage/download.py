"""Reads an object in range requests, with prefetching for sequential reads."""

import errno
import io
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from tfrecast.limits import MIB
from tfrecast.storage.base import Extent

REQUEST_BYTES = 8 * MIB
# Covers a small file in one request, and wastes little if only a header is read.
FIRST_REQUEST_BYTES = MIB
PREFETCH_REQUESTS = 3
REPLACED_WHILE_READ = "it was replaced while it was being read"


class RangeResponse(NamedTuple):
    data: bytes
    # Size of the complete object.
    size: int
    # Empty if the range starts after the end of the object.
    version: str
    is_gzip_encoded: bool = False

    @staticmethod
    def from_body(
        data: bytes, content_range: str | None, version: str, start: int, size: int
    ) -> RangeResponse:
        """Slices `data` without a `content_range`: HTTP lets a server ignore the Range header."""
        if content_range:
            return RangeResponse(data, int(content_range.rpartition("/")[2]), version)
        return RangeResponse(data[start : start + size if size >= 0 else None], len(data), version)


def format_range_header(start: int, size: int) -> str:
    return f"bytes={start}-{start + size - 1 if size >= 0 else ''}"


class _Request(NamedTuple):
    byte_range: range
    response: Future[RangeResponse]


class Download(io.RawIOBase):
    """Prefetches at most as many bytes as were read sequentially, unless `extent.is_fully_read`."""

    def __init__(
        self,
        fetch_range: Callable[[int, int], RangeResponse],
        extent: Extent,
        request_bytes: int,
        first_bytes: int,
    ) -> None:
        self._threads = ThreadPoolExecutor(PREFETCH_REQUESTS)
        self._pending: deque[_Request] = deque()
        self._fetch_range, self._request_bytes = fetch_range, request_bytes
        self._path, self._is_fully_read = extent.path, extent.is_fully_read
        self._position = 0
        # `_seek_offset` is where sequential reading began; `_start` is the offset of `_data`.
        self._seek_offset = self._start = extent.start
        # Fetched eagerly, so that opening a missing object raises as a missing file does.
        size = first_bytes if extent.end is None else min(first_bytes, extent.end - extent.start)
        response = fetch_range(extent.start, max(size, 1))
        self._data, self._size, self._version, self.is_gzip_encoded = response
        self._end = self._size if extent.end is None else min(extent.end, self._size)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, target: Any) -> int:
        """Fills `target` completely unless the object ends first, as a local file does."""
        buffer = memoryview(target).cast("B")
        read_size = min(len(buffer), max(self._size - self._position, 0))
        filled_bytes = 0
        while filled_bytes < read_size:
            if not 0 <= self._position - self._start < len(self._data):
                self._load_range(read_size - filled_bytes)
            self._prefetch_ranges()
            offset = self._position - self._start
            data = memoryview(self._data)[offset : offset + read_size - filled_bytes]
            buffer[filled_bytes : filled_bytes + len(data)] = data
            filled_bytes += len(data)
            self._position += len(data)
        return filled_bytes

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._pending.clear()
        self._data = b""
        super().close()

    def _load_range(self, required_bytes: int) -> None:
        gap_bytes = self._position - self._start - len(self._data)
        self._data = b""
        while self._pending and self._position not in self._pending[0].byte_range:
            self._pending.popleft().response.cancel()
        if self._pending:
            request = self._pending.popleft()
            self._start, response = request.byte_range.start, request.response.result()
        else:
            # Fetching a short gap is faster than a separate request, so it counts as sequential.
            if not 0 <= gap_bytes <= FIRST_REQUEST_BYTES:
                self._seek_offset = self._position
            size = min(max(required_bytes, FIRST_REQUEST_BYTES), self._request_bytes)
            self._start, response = self._position, self._fetch_range(self._position, size)
        if response.version != self._version or not response.data:
            raise OSError(errno.ESTALE, REPLACED_WHILE_READ, self._path)
        self._data = response.data

    def _prefetch_ranges(self) -> None:
        size = self._request_bytes
        if not self._is_fully_read:
            size = min(size, (self._position - self._seek_offset) // PREFETCH_REQUESTS)
            if size < FIRST_REQUEST_BYTES:
                return
        data_end = self._start + len(self._data)
        start = self._pending[-1].byte_range.stop if self._pending else data_end
        while len(self._pending) < PREFETCH_REQUESTS and start < self._end:
            byte_range = range(start, min(start + size, self._end))
            response = self._threads.submit(self._fetch_range, start, len(byte_range))
            self._pending.append(_Request(byte_range, response))
            start = byte_range.stop
