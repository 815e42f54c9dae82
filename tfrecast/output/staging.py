"""A run's own directory: its staged files, and the signals that its workers share.

    run-ID/signals/running     while this exists the run may continue
    run-ID/signals/stop-N      bundle N had a fatal error, so later bundles need not be read
    run-ID/KIND-RANDOM         a staged file; every attempt at a task writes new ones
    run-ID/note-KEY            the checkpoint of a finished bundle, for resuming a stopped run
    run-ID/journal-RANDOM      a draft, which becomes the journal when the commit begins
    lock                       on an object store, the lease of the run that may write

Removing the directory therefore stops the run's workers, on any runner.
"""

import re
import time
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tfrecast.errors import StorageError
from tfrecast.progress import Progress, get_progress
from tfrecast.storage.base import Storage, join_path
from tfrecast.storage.checksum import ChecksumWriter
from tfrecast.storage.lease import Lease
from tfrecast.storage.registry import StorageRegistry

RUN_ID = re.compile("[0-9a-f]{32}")
JOURNAL_DRAFT = "journal"
_CHECKPOINT_PREFIX = "note-"
_STOP_SIGNAL = re.compile("stop-([0-9]+)")
_LOCAL_POLL_SECONDS, _REMOTE_POLL_SECONDS = 0.1, 10


def generate_run_id() -> str:
    return uuid.uuid4().hex


class StagedFile(NamedTuple):
    path: str
    rows: int
    bytes: int
    checksum: str


@dataclass(frozen=True)
class StagingDirectory:
    stores: StorageRegistry
    # The directory that holds the staging directories of all runs.
    parent: str
    run_id: str = field(default_factory=generate_run_id)

    @property
    def storage(self) -> Storage:
        return self.stores.get_storage(self.parent)

    @property
    def progress(self) -> Progress:
        return get_progress(self.run_id)

    @property
    def lease(self) -> Lease:
        return Lease(self.storage, join_path(self.parent, "lock"), self.run_id)

    def get_path(self, *names: str) -> str:
        return join_path(self.parent, f"run-{self.run_id}", *names)

    def generate_path(self, kind: str) -> str:
        """Returns a unique path without a suffix, so that no glob for data files matches it."""
        return self.get_path(f"{kind}-{uuid.uuid4().hex}")

    def stage_bytes(self, content: bytes, kind: str = "document") -> StagedFile:
        path = self.generate_path(kind)
        with self.storage.create_file(path) as file:
            writer = ChecksumWriter(file)
            writer.write(content)
        return StagedFile(path, 0, writer.size, writer.checksum)

    def start_run(self) -> None:
        self.storage.make_directory(self.get_path("signals"))
        self.storage.write_bytes(self.get_path("signals", "running"), b"")

    def is_running(self) -> bool:
        return self.storage.stat_path(self.get_path("signals", "running")) is not None

    def cancel_later_bundles(self, bundle_index: int) -> None:
        self.storage.write_bytes(self.get_path("signals", f"stop-{bundle_index}"), b"")

    def stop_run(self) -> None:
        self.storage.delete_files([self.get_path("signals", "running")])

    def fence_run(self) -> None:
        """Stops the run and deletes its journal drafts, so that a stale worker cannot commit."""
        self.stop_run()
        self.storage.delete_files(map(self.get_path, self._list_names(JOURNAL_DRAFT)))

    def _list_names(self, *prefixes: str) -> list[str]:
        names = self.storage.list_directory(self.get_path())
        return [name for name in names if name.startswith(prefixes)]

    def delete_directory(self) -> None:
        self.stop_run()
        self.storage.delete_tree(self.get_path())

    def discard_rows(self, keep: Iterable[StagedFile]) -> None:
        """Deletes the staged shards, spills and checkpoints, except the files in `keep`."""
        paths = set(map(self.get_path, self._list_names("shard-", "spill-", _CHECKPOINT_PREFIX)))
        self.storage.delete_files(paths - {file.path for file in keep})

    def get_checkpoint_path(self, key: str) -> str:
        return self.get_path(_CHECKPOINT_PREFIX + key)

    def list_checkpoints(self) -> list[str]:
        """Returns the keys of the run's checkpoints."""
        names = self._list_names(_CHECKPOINT_PREFIX)
        return [name.removeprefix(_CHECKPOINT_PREFIX) for name in names]

    def list_other_runs(self) -> list[StagingDirectory]:
        """Returns the staging directories of stopped, killed and concurrent runs."""
        names = (name.partition("-") for name in sorted(self.storage.list_directory(self.parent)))
        ids = (run_id for kind, _, run_id in names if kind == "run" and RUN_ID.fullmatch(run_id))
        return [replace(self, run_id=run_id) for run_id in ids if run_id != self.run_id]

    def list_stopped_runs(self) -> list[StagingDirectory]:
        return [run for run in self.list_other_runs() if not run.is_running()]


class SignalPoller:
    """Polls the run's signals at a limited rate, so it is cheap to call for every block."""

    def __init__(self, staging: StagingDirectory) -> None:
        self._storage, self._directory = staging.storage, staging.get_path("signals")
        self._lease = staging.lease
        self._first_stop: int | None = None
        self._next_poll = 0.0

    def check_running(self) -> None:
        self._lease.renew_stale_lock()
        if time.monotonic() < self._next_poll:
            return
        signals = set(self._storage.list_directory(self._directory))
        if "running" not in signals:
            raise StorageError(
                "the run's staging directory is missing: another run took over, or it was removed",
                "run one job at a time on each output",
            )
        stops = (int(stop[1]) for stop in map(_STOP_SIGNAL.fullmatch, signals) if stop)
        self._first_stop = min(stops, default=None)
        interval = _LOCAL_POLL_SECONDS if self._storage.is_local else _REMOTE_POLL_SECONDS
        self._next_poll = time.monotonic() + interval

    def is_needed(self, bundle_index: int) -> bool:
        """Returns False after an earlier bundle fails, so the first error in input order wins."""
        self.check_running()
        return self._first_stop is None or bundle_index <= self._first_stop
