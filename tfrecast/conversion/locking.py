"""The first stage of a conversion: locks the output, and ends the job if nothing has changed."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from tfrecast.conversion.cache_index import CacheIndex
from tfrecast.conversion.digests import compute_code_digest
from tfrecast.conversion.stage import Outcome, Stage, State, Unchanged
from tfrecast.errors import TfrecastError, UsageError
from tfrecast.interrupts import run_uninterrupted
from tfrecast.output.destination import Destination
from tfrecast.output.existing_output import Documents, ExistingOutput, is_edited
from tfrecast.output.failures import clear_failure
from tfrecast.output.lock import OutputLock
from tfrecast.output.report import Report
from tfrecast.output.staging import StagingDirectory

# The locks that a pipeline acquires and releases itself, by run id. Only workers in the process
# that built the graph find them.
PIPELINE_LOCKS: WeakValueDictionary[str, OutputLock] = WeakValueDictionary()


@dataclass(frozen=True)
class LockOutput(Stage[Any, None, Report | None, Any]):
    destination: Destination
    staging: StagingDirectory
    overwrite: bool
    documents: Documents
    # Whether the staged results of stopped runs are kept for the result cache.
    uses_cache: bool
    # The job ends if the existing output has this digest. With None it always runs.
    run_digest: str | None

    def plan_tasks(self, state: State[Any]) -> list[None]:
        return [None]

    def run_task(self, task: None) -> Report | None:
        if self.destination.read_run_report(self.staging.run_id):
            return None
        local_lock = PIPELINE_LOCKS.get(self.staging.run_id)
        lock = local_lock or OutputLock(self.destination, self.staging)
        try:
            if report := self.open_output(lock, lock.acquire_lock(self.overwrite, self.documents)):
                lock.release_lock()
            return report
        except UsageError as refusal:
            lock.release_lock()
            # A UsageError would end as a failure report in a directory that the job does not own.
            raise RuntimeError(str(refusal)) from refusal
        finally:
            # Later stages may run on other workers.
            if not local_lock:
                lock.detach_lock()

    def merge_results(self, state: State[Any], results: list[Report | None]) -> Outcome[Any]:
        return Unchanged(results[0]) if results[0] else state

    def open_output(self, lock: OutputLock, existing: ExistingOutput) -> Report | None:
        """Opens the staging directory, or returns the report of an output that is up to date."""
        if report := self._find_unchanged_report(existing):
            self.staging.lease.check_ownership()
            lock.stop_other_runs(keep_results=False)
            clear_failure(self.destination)
        else:
            lock.open_staging(self.uses_cache)
        return report

    def _find_unchanged_report(self, existing: ExistingOutput) -> Report | None:
        if not self.run_digest or existing.is_unrecoverable or not existing.has_success_marker:
            return None
        index = CacheIndex.from_destination(self.destination)
        report = self.destination.read_report()
        if not (index and report) or "documents" not in report:
            return None
        if (index.code_digest, index.run_digest) != (compute_code_digest(), self.run_digest):
            return None
        expected = {(shard["path"], False) for shard in report["shards"]}
        expected |= {(name, True) for name in report["documents"]}
        if expected != {(file.path, file.is_meta) for file in existing.files}:
            return None
        if any(is_edited(self.destination, name, report) for name in report["documents"]):
            return None
        return {
            **report,
            "unchanged": True,
            "records_reused": report["records_read"],
            "not_reused": None,
            "warnings": [f"from the run that built it: {text}" for text in report["warnings"]],
        }


def release_after_failure(run_id: str) -> None:
    """The local runner does not retry a stage that has raised, so the run has ended."""
    if lock := PIPELINE_LOCKS.pop(run_id, None):
        try:
            with suppress(OSError, TfrecastError):
                run_uninterrupted(lock.recover_commit)
        finally:
            lock.release_lock(keep_checkpoints=True)
