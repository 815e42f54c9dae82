"""Writes an object in parts, which background threads upload."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Protocol

from tfrecast.limits import MIB
from tfrecast.storage.base import Bytes

PART_BYTES = 8 * MIB
# Shared by all files that one thread writes.
PARTS_IN_FLIGHT = 3
# S3 allows 10,000 parts, so the part size grows with the part count.
_PARTS_PER_GROWTH = 500


class PartUploader(Protocol):
    """A store's multipart upload. The object is not visible until `complete_upload`."""

    # Whether parts may be sent concurrently.
    is_parallel: bool

    def send_part(self, part_number: int, data: bytes) -> None: ...

    def complete_upload(self, part_count: int) -> None: ...

    def abort_upload(self) -> None: ...


class _UploadSlots(threading.local):
    def __init__(self) -> None:
        self.slots = threading.Semaphore(PARTS_IN_FLIGHT)


_upload_slots = _UploadSlots()


class Upload:
    """Uploads a small object with `put_object`, and a large one in parts with `uploader`."""

    def __init__(self, put_object: Callable[[bytes], object], uploader: PartUploader) -> None:
        self._put_object, self._uploader = put_object, uploader
        self._threads = ThreadPoolExecutor(PARTS_IN_FLIGHT if uploader.is_parallel else 1)
        self._in_flight: deque[Future[None]] = deque()
        self._buffer, self._part_count = bytearray(), 0

    def write(self, data: Bytes) -> None:
        remaining = memoryview(data).cast("B") if len(data) else memoryview(b"")
        while remaining:
            part_bytes = PART_BYTES * (1 + self._part_count // _PARTS_PER_GROWTH)
            free_bytes = part_bytes - len(self._buffer)
            self._buffer += remaining[:free_bytes]
            if len(remaining) >= free_bytes:
                self._send_part()
            remaining = remaining[free_bytes:]

    def complete_upload(self) -> None:
        if not self._part_count:
            self._put_object(bytes(self._buffer))
            return
        if self._buffer:
            self._send_part()
        for future in self._in_flight:
            future.result()
        self._threads.shutdown()
        self._uploader.complete_upload(self._part_count)

    def abort_upload(self) -> None:
        # A part that arrived after the abort would be retained and billed.
        self._threads.shutdown(cancel_futures=True)
        with suppress(OSError):
            self._uploader.abort_upload()

    def _send_part(self) -> None:
        slots = _upload_slots.slots
        slots.acquire()
        self._part_count += 1
        data, self._buffer = bytes(self._buffer), bytearray()
        future = self._threads.submit(self._uploader.send_part, self._part_count, data)
        future.add_done_callback(lambda _: slots.release())
        self._in_flight.append(future)
        while self._in_flight and self._in_flight[0].done():
            self._in_flight.popleft().result()
