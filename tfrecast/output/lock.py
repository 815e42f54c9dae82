"""A run's exclusive lock on its output, held from before the first read until the run ends."""

import contextlib
from collections.abc import Callable
from dataclasses import replace

from tfrecast.errors import TfrecastError, UsageError
from tfrecast.interrupts import run_uninterrupted
from tfrecast.output.committer import OutputCommitter
from tfrecast.output.destination import Destination
from tfrecast.output.existing_output import (
    Documents,
    ExistingOutput,
    check_overwrite,
    find_existing_output,
)
from tfrecast.output.staging import StagingDirectory
from tfrecast.storage.lease import LeaseRenewer
from tfrecast.storage.lock import DirectoryLock


class OutputLock:
    """Construction does no I/O. Call `recover_earlier_commit`, `acquire_lock`, `open_staging` and
    finally `release_lock`.
    """

    def __init__(
        self,
        destination: Destination,
        staging: StagingDirectory,
        on_wait: Callable[[str], None] = lambda _: None,
    ) -> None:
        """`on_wait` receives a message for the user while another run's lease is polled."""
        self.destination, self.staging, self._on_wait = destination, staging, on_wait
        self._renewer: LeaseRenewer | None = None
        self._may_hold_lease = False
        self._locks: dict[str, DirectoryLock | None] = {}
        self._created_directories: list[str] = []
        self._is_acquired = self._is_open = self._has_recovered = False

    def recover_earlier_commit(self) -> None:
        """Restores a complete dataset if an earlier run was killed during its commit."""
        if self.destination.read_journal() is not None:
            self._lock_directories()
            run_uninterrupted(self._recover_from_journal)

    def _recover_from_journal(self) -> None:
        journal = self.destination.read_journal()
        if journal is None or journal.report is None or journal.run_id == self.staging.run_id:
            return
        destination, other = self.destination, str(journal.report["output"])
        if not destination.is_output_path(other) and not destination.is_relocatable(journal.report):
            raise UsageError(
                f"{destination.meta} describes {other}, whose publishing is unfinished",
                "run the job of that output first, or move the output back there if it was moved;"
                " another output needs a --meta_dir of its own",
            )
        staging = replace(self.staging, run_id=journal.run_id)
        OutputCommitter(self.destination, staging).recover_commit()
        self._has_recovered = self.destination.read_run_report(journal.run_id) is not None

    def acquire_lock(self, overwrite: bool, new_documents: Documents) -> ExistingOutput:
        """Locks the output. Raises `UsageError` if its contents must not be replaced."""
        self._lock_directories()
        # A run may have been killed since the last call to `recover_earlier_commit`.
        self.recover_earlier_commit()
        existing = find_existing_output(self.destination, new_documents)
        # Running a killed job again must work, with or without --overwrite.
        check_overwrite(self.destination, existing, overwrite or self._has_recovered)
        self._is_acquired = True
        return existing

    def open_staging(self, reuses_bundles: bool) -> None:
        """Creates the staging directory and stops any concurrent run."""
        self.staging.lease.check_ownership()
        self._is_open = True
        self.staging.start_run()
        self.stop_other_runs(reuses_bundles)
        # On storage without locks, a run that was just stopped may have begun its commit.
        self.recover_earlier_commit()

    def stop_other_runs(self, keep_results: bool) -> None:
        """Also deletes their staged files, unless `keep_results` and they have checkpoints."""
        for other in self.staging.list_other_runs():
            if keep_results and other.list_checkpoints():
                other.fence_run()
            else:
                clear_staging(self.destination, other)

    def _lock_directories(self) -> None:
        storage = self.destination.storage
        for directory in (self.destination.output, self.destination.meta):
            if directory not in self._locks:
                is_new = storage.stat_path(directory) is None
                storage.make_directory(directory)
                self._locks[directory] = storage.lock_directory(directory)
                if is_new:
                    self._created_directories.append(directory)
        if storage.has_conditional_writes and not self._may_hold_lease:
            self._acquire_lease()

    def _acquire_lease(self) -> None:
        lease, self._may_hold_lease = self.staging.lease, True
        has_taken_over = lease.acquire_lock(self._on_wait)
        self._renewer = LeaseRenewer(lease, on_loss=self.staging.stop_run)
        if has_taken_over:
            # The holder of the expired lease may still be running.
            for other in self.staging.list_other_runs():
                other.fence_run()

    def recover_commit(self) -> None:
        """Rolls this run's commit forward or back, if it was interrupted."""
        if self._is_open:
            OutputCommitter(self.destination, self.staging).recover_own_commit()

    def release_lock(self, keep_checkpoints: bool = False) -> int:
        """Removes the staging directory and the empty directories that it created, then unlocks.

        With `keep_checkpoints`, keeps the checkpoints for the next run and returns their count.
        """
        storage, checkpoint_count = self.destination.storage, 0
        # Two attempts at the last stage may both get here, and only one may remove these.
        created, self._created_directories = self._created_directories, []
        with contextlib.suppress(OSError, TfrecastError):
            if self._is_acquired:
                checkpoint_count = self._clear_stopped_runs(keep_checkpoints)
        for directory in created:
            storage.remove_empty_directory(directory)
        if self._release_local_locks():
            self.staging.lease.release_lock()
        return checkpoint_count

    def _clear_stopped_runs(self, keep_checkpoints: bool) -> int:
        self.staging.stop_run()
        checkpoints: set[str] = set()
        other_runs = self.staging.list_stopped_runs() if self.staging.lease.is_held() else []
        for staging in (self.staging, *other_runs):
            if keep_checkpoints and (keys := staging.list_checkpoints()):
                checkpoints.update(keys)
            else:
                clear_staging(self.destination, staging)
        self.destination.storage.remove_empty_directory(self.staging.parent)
        return len(checkpoints)

    def detach_lock(self) -> None:
        """Detaches the run. Its workers can renew a lease, but cannot hold a local lock."""
        if self._release_local_locks():
            self.staging.lease.renew_lock(is_detached=True)

    def _release_local_locks(self) -> bool:
        """Also stops renewing the lease, and returns whether this run may hold one."""
        locks, self._locks = self._locks, {}
        for lock in filter(None, locks.values()):
            lock.close()
        if self._renewer:
            self._renewer.stop_thread()
        may_hold_lease, self._may_hold_lease = self._may_hold_lease, False
        return may_hold_lease


def clear_staging(destination: Destination, staging: StagingDirectory) -> None:
    """Deletes `staging`, unless its run has a journal: it then holds the only complete dataset."""
    # Stop the run first, so that no worker can begin a commit after the journal is checked.
    staging.stop_run()
    if OutputCommitter(destination, staging).read_own_journal() is None:
        staging.delete_directory()
        destination.storage.remove_empty_directory(staging.parent)
