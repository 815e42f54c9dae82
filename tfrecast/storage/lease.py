"""A lock on an object store: a small object that its holder rewrites periodically.

No clocks are compared. A run that finds the lock polls it. If it changes, the holder is alive; if
it is unchanged for its TTL, the lease has expired and the run replaces the holder.
"""

import json
import threading
import time
import uuid
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

from tfrecast.errors import StorageError, UsageError
from tfrecast.storage.base import Storage, UnsupportedRequestError

TTL_SECONDS = 30.0
# With no launcher, nothing renews the lock while the job is queued or its workers start.
DETACHED_TTL_SECONDS = 600.0
RENEWAL_SECONDS = 5.0
# A request can block for longer than the TTL, so this limits how long it delays the next renewal.
RENEWAL_TIMEOUT_SECONDS = 3.0
_POLLS_PER_RENEWAL = 5


class _LeaseRecord(NamedTuple):
    holder: str
    ttl_seconds: float
    is_detached: bool
    version: str
    is_releasing: bool


@dataclass(frozen=True)
class Lease:
    """One run's handle to the lock. Without conditional writes, every run holds the lock."""

    storage: Storage
    path: str
    holder: str

    def _read_record(self) -> _LeaseRecord | None:
        if not self.storage.has_conditional_writes:
            return None
        if (stored := self.storage.read_with_version(self.path)) is None:
            return None
        try:
            fields = json.loads(stored.content)
            ttl, is_detached = float(fields["seconds"]), fields["is_unattended"]
            holder, is_releasing = fields["holder"], fields.get("is_releasing", False)
            return _LeaseRecord(holder, ttl, is_detached, stored.version, is_releasing)
        except ValueError, TypeError, KeyError:
            message = f"{self.path} is not a tfrecast lock file"
            raise UsageError(message, "move it to another directory") from None

    def _read_own_record(self) -> _LeaseRecord | None:
        record = self._read_record()
        return record if record and record.holder == self.holder else None

    def _write_record(
        self, record: _LeaseRecord | None, is_detached: bool = False, is_releasing: bool = False
    ) -> str | None:
        """Returns the new version, or None if the stored lock no longer equals `record`."""
        fields = {
            "holder": self.holder,
            "seconds": DETACHED_TTL_SECONDS if is_detached else TTL_SECONDS,
            "is_unattended": is_detached,
            "is_releasing": is_releasing,
            # On S3, the same contents would have the same version.
            "renewal": uuid.uuid4().hex,
        }
        version = record.version if record else None
        return self.storage.write_if_version(self.path, json.dumps(fields).encode(), version)

    def acquire_lock(self, on_wait: Callable[[str], None]) -> bool:
        """Returns whether it replaced an expired lease. Raises if the holder is alive."""
        previous, deadline = None, 0.0
        while True:
            record = self._read_record()
            if record is None or record.holder == self.holder:
                if self._write_record(record):
                    return False
            elif previous is None:
                previous, deadline = record, time.monotonic() + record.ttl_seconds
                status = f"waiting up to {record.ttl_seconds:g} s for its lease to expire"
                on_wait(f"another run acquired the lock {self.path}; {status}")
            elif record != previous and record.is_releasing:
                previous, deadline = record, time.monotonic() + record.ttl_seconds
            elif record != previous:
                message = f"another tfrecast run holds the lock {self.path}"
                raise StorageError(message, "wait for that run to finish, then retry")
            elif time.monotonic() >= deadline and self._write_record(record):
                return True
            remaining_seconds = max(deadline - time.monotonic(), 0)
            time.sleep(min(RENEWAL_SECONDS / _POLLS_PER_RENEWAL, remaining_seconds))

    def renew_lock(self, is_detached: bool = False) -> bool:
        """Returns False if this run no longer holds the lock."""
        while record := self._read_own_record():
            if self._write_record(record, is_detached or record.is_detached):
                return True
        return False

    def renew_stale_lock(self) -> None:
        """Renews from a worker if the launcher no longer does. Cheap enough to call per block."""
        state, now = _get_poll_state(self.holder), time.monotonic()
        if now - state.time < 2 * RENEWAL_SECONDS:
            return
        state.time = now

        def renew_if_unchanged() -> None:
            record = self._read_own_record()
            if record and record == state.record:
                self._write_record(record, record.is_detached)
            state.record = record

        if self.storage.has_conditional_writes:
            _run_renewal(renew_if_unchanged)

    def is_held(self) -> bool:
        return not self.storage.has_conditional_writes or self._read_own_record() is not None

    def is_held_elsewhere(self) -> bool:
        record = self._read_record()
        return record is not None and record.holder != self.holder

    def check_ownership(self) -> None:
        if not self.is_held():
            raise StorageError(
                f"this run has lost the lock {self.path}: it was deleted or another run holds it",
                "run one job at a time on each output",
            )

    def release_lock(self, only_if_detached: bool = False) -> None:
        """Deletes the lock object. Ignores `OSError`, because the lease then expires."""
        with suppress(OSError):
            while record := self._read_own_record():
                if only_if_detached and not record.is_detached:
                    return
                version: str | None = record.version
                if not self.storage.has_atomic_conditional_deletes:
                    # Restarts the TTL, so that no run acquires the lock before the deletion.
                    with suppress(UnsupportedRequestError):
                        version = self._write_record(record, record.is_detached, is_releasing=True)
                if version and self.storage.delete_if_version(self.path, version):
                    return


@dataclass
class _PollState:
    time: float
    record: _LeaseRecord | None = None


@lru_cache(maxsize=64)
def _get_poll_state(holder: str) -> _PollState:
    """Returns the last lease record of `holder` that this process read, and the poll time."""
    return _PollState(time.monotonic())


class LeaseRenewer:
    """Renews `lease` on a thread until `stop_thread` is called or it is garbage-collected."""

    def __init__(self, lease: Lease, on_loss: Callable[[], None]) -> None:
        stopped = threading.Event()
        self._signal_stop = weakref.finalize(self, stopped.set)
        run_loop = partial(_run_renewal_loop, lease, on_loss, stopped)
        self._thread = threading.Thread(target=run_loop, name="tfrecast-lease", daemon=True)
        self._thread.start()

    def stop_thread(self) -> None:
        self._signal_stop()
        self._thread.join()


def _run_renewal_loop(lease: Lease, on_loss: Callable[[], None], stopped: threading.Event) -> None:
    def renew_once() -> None:
        if not lease.renew_lock() and not stopped.is_set():
            on_loss()
            stopped.set()

    while not stopped.wait(RENEWAL_SECONDS):
        _run_renewal(renew_once)


def _run_renewal(renew: Callable[[], None]) -> None:
    """Waits up to `RENEWAL_TIMEOUT_SECONDS`. Renewals may overlap, since each is conditional."""

    def run_request() -> None:
        # The next renewal may succeed, and the lock stays held until another run acquires it.
        with suppress(OSError, UsageError):
            renew()

    thread = threading.Thread(target=run_request, name="tfrecast-lease-renewal", daemon=True)
    thread.start()
    thread.join(RENEWAL_TIMEOUT_SECONDS)
