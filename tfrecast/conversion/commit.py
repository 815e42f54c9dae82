"""The last stage of a conversion, and the function that concludes its pipeline."""

import json
import posixpath
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from tfrecast.conversion.boundaries import BundleResult
from tfrecast.conversion.cache import ResultCache
from tfrecast.conversion.locking import PIPELINE_LOCKS
from tfrecast.conversion.sharding import Sharding
from tfrecast.conversion.size_estimator import get_size_warnings
from tfrecast.conversion.spilling import StagedRows
from tfrecast.conversion.stage import Failed, Outcome, Stage, State, Unchanged
from tfrecast.errors import StorageError, TfrecastError, UsageError
from tfrecast.output.committer import Manifest, OutputCommitter
from tfrecast.output.destination import Destination
from tfrecast.output.failures import record_failure
from tfrecast.output.journal import DatasetFile, suppress_if_done
from tfrecast.output.lock import clear_staging
from tfrecast.output.names import CACHE_INDEX, SCHEMA, format_rejects_path, format_shard_name
from tfrecast.output.report import Report, ReportBuilder
from tfrecast.output.shards import Shards, ShardSink
from tfrecast.output.sink import ROOT_DIRECTORY
from tfrecast.output.staging import SignalPoller, StagingDirectory
from tfrecast.storage.base import translate_os_errors
from tfrecast.validation import dataset_checks

if TYPE_CHECKING:
    from tfrecast.conversion.baseline import BaselineCheck

_MAX_TASKS = 1000
# Each task first checks that the run is active, which is a request on an object store.
_MIN_FILES_PER_TASK = 16


@dataclass(frozen=True)
class CommitOutput(Stage[StagedRows, list[DatasetFile], StorageError | None, None]):
    """`plan_tasks` writes the journal, the tasks move files, and `merge_results` completes it.

    Once the output is modified, the stage recovers from its own failures: a launcher may not wait.
    """

    destination: Destination
    sink: ShardSink
    sharding: Sharding
    reporter: ReportBuilder
    cache: ResultCache
    schema_yaml: bytes
    allows_empty_splits: bool
    baseline_check: BaselineCheck | None

    @property
    def _committer(self) -> OutputCommitter:
        return OutputCommitter(self.destination, self.sink.staging)

    def plan_tasks(self, state: State[StagedRows]) -> list[list[DatasetFile]]:
        committer, files = self._committer, []
        self.sink.staging.progress.start_phase("publishing")
        if not committer.is_committed():
            # After a failure that follows the journal there are no tasks, and the merge recovers.
            with suppress_if_done(lambda: committer.read_own_journal() or committer.is_committed()):
                files = committer.begin_commit(self._build_manifest(state))
        task_size = max(_MIN_FILES_PER_TASK, len(files) // _MAX_TASKS)
        return [files[start : start + task_size] for start in range(0, len(files), task_size)]

    def _build_manifest(self, state: State[StagedRows]) -> Manifest:
        summary, by_directory = state.summary, self._add_empty_shards(state.value.shards)
        suffix = self.sink.format.suffix
        shards = {
            posixpath.join(directory, format_shard_name(index, len(files), suffix)): file
            for directory, files in sorted(by_directory.items())
            for index, file in enumerate(files)
        }
        report = self.reporter.build_report(summary.inputs, summary.metrics, shards=shards)
        reject_count = sum(file.rows for file in summary.rejects)
        dataset_checks.check_row_totals(summary.metrics, report["records_written"], reject_count)
        if not self.allows_empty_splits:
            dataset_checks.check_splits(report["splits"])
        if self.sharding.shard_size:
            sizes = ([file.bytes for file in files] for files in by_directory.values())
            report["warnings"] += get_size_warnings(sizes, self.sharding.shard_size)
        rejects = {format_rejects_path(index): file for index, file in enumerate(summary.rejects)}
        pairs = zip(summary.bundles, state.value.shards_by_bundle, strict=True)
        results = {b.key: BundleResult(b.metrics, b.rejects, files) for b, files in pairs if b.key}
        documents = {
            SCHEMA: self.schema_yaml,
            CACHE_INDEX: self.cache.build_index(results, shards, rejects).to_bytes(),
        }
        if self.baseline_check:
            documents |= self.baseline_check.check_dataset(summary.metrics, report)
        return Manifest(shards, rejects, documents, report)

    def _add_empty_shards(self, shards: Shards) -> Shards:
        """An empty dataset or split still has shards, from which readers get its columns."""
        splits = self.reporter.splits
        non_empty = {name.partition("/")[0] if splits else ROOT_DIRECTORY for name in shards}
        lengths, signals = [0] * (self.sharding.num_shards or 1), SignalPoller(self.sink.staging)
        empty = (name for name in splits or [ROOT_DIRECTORY] if name not in non_empty)
        return shards | {d: self.sink.write_exact_shards(iter(()), lengths, signals) for d in empty}

    def run_task(self, task: list[DatasetFile]) -> StorageError | None:
        committer, signals = self._committer, SignalPoller(self.sink.staging)

        def move_file(file: DatasetFile) -> None:
            signals.check_running()
            committer.commit_file(file)

        try:
            with translate_os_errors():
                # Before the threads start, or each would send the same request.
                signals.check_running()
                self.destination.storage.map_requests(move_file, task)
        except StorageError as error:
            return self.destination.stores.redact_error(error)
        return None

    def merge_results(
        self, state: State[StagedRows], results: list[StorageError | None]
    ) -> Outcome[None]:
        try:
            self._finish_commit(results)
        except UsageError as error:
            # The rejects now belong to the new dataset, so the failure report must not move them.
            return Failed(replace(state.summary, rejects=[]), error)
        return State(state.summary, None)

    def _finish_commit(self, results: list[StorageError | None]) -> None:
        committer, failure = self._committer, next(filter(None, results), None)
        try:
            if results and not failure:
                with translate_os_errors():
                    return committer.finish_commit()
        except StorageError as error:
            failure = error
        committer.recover_own_commit()
        if not committer.is_committed():
            hint = "nothing was published; check the storage, and run again"
            raise failure or StorageError("the output could not be replaced", hint)


def conclude_conversion(
    destination: Destination,
    staging: StagingDirectory,
    reporter: ReportBuilder,
    outcome: Outcome[None],
) -> Report | None:
    """Returns the report of the output. For a failed run it records the error and raises it."""
    try:
        if isinstance(outcome, Failed):
            summary = outcome.summary
            failure_report = reporter.build_report(summary.inputs, summary.metrics, outcome.error)
            record_failure(destination, staging, failure_report, summary.rejects)
            with suppress(OSError, TfrecastError):
                clear_staging(destination, staging)
            raise outcome.error
        stored = outcome.report if isinstance(outcome, Unchanged) else None
        report = stored or destination.read_run_report(staging.run_id)
        # Beam cannot encode a path that is not valid UTF-8.
        return json.loads(json.dumps(report, ensure_ascii=False).encode(errors="replace"))
    finally:
        staging.lease.release_lock(only_if_detached=True)
        if lock := PIPELINE_LOCKS.get(staging.run_id):
            lock.release_lock()
