"""The stages that read the records of every source bundle."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

from tfrecast.conversion.boundaries import BundleResult, UnverifiedResult, verify_boundaries
from tfrecast.conversion.cache import CacheHit, ResultCache
from tfrecast.conversion.processor import RecordProcessor, process_records
from tfrecast.conversion.splitting import Bundles
from tfrecast.conversion.stage import (
    PERMANENT_ERRORS,
    CacheableBundle,
    Failed,
    Outcome,
    ReadSummary,
    Stage,
    State,
)
from tfrecast.errors import DataError, TfrecastError
from tfrecast.output.shards import RollingWriter, ShardSink
from tfrecast.output.sink import Sink
from tfrecast.output.staging import SignalPoller, StagedFile, StagingDirectory
from tfrecast.readers.bundles import SourceBundle, sum_sizes
from tfrecast.schema.schema import Schema
from tfrecast.validation import dataset_checks
from tfrecast.validation.dataset_checks import ErrorPolicy
from tfrecast.validation.metrics import ReadMetrics
from tfrecast.validation.rejects import build_rejects_batch
from tfrecast.validation.scan import Scan


@dataclass(frozen=True)
class InputPass:
    """What every pass over the input shares: progress, early termination and the final checks."""

    progress_label: str
    staging: StagingDirectory
    error_policy: ErrorPolicy

    def begin_progress(self, state: State[Bundles]) -> None:
        first = state.value[0]
        is_sample = first.shard_rows is None and first.ranges[0].max_records is not None
        total_bytes = 0 if is_sample else sum_sizes(state.summary.inputs)
        self.staging.progress.start_phase(self.progress_label, total_bytes)

    def read_bundle[Value](
        self, bundle: SourceBundle, consume: Callable[[Scan], tuple[list[StagedFile], Value]]
    ) -> BundleResult[Value]:
        """`consume` returns the staged files of rejects and the value of the bundle."""
        signals, progress = SignalPoller(self.staging), self.staging.progress
        start_time, reported_bytes = time.thread_time(), 0

        def is_cancelled() -> bool:
            nonlocal reported_bytes
            progress.add_completed(scan.metrics.log.bytes_read - reported_bytes)
            reported_bytes = scan.metrics.log.bytes_read
            return not signals.is_needed(bundle.bundle_index)

        def stop_later_bundles() -> None:
            # After a wrong speculative boundary, valid records can appear invalid.
            if not bundle.is_speculative:
                self.staging.cancel_later_bundles(bundle.bundle_index)

        scan = Scan(bundle.ranges, self.error_policy, is_cancelled=is_cancelled)
        try:
            rejects, value = consume(scan)
        except DataError:
            stop_later_bundles()
            raise
        if scan.has_fatal_error:
            stop_later_bundles()
        scan.metrics.work_seconds = time.thread_time() - start_time
        return BundleResult(scan.metrics, rejects, value)

    def summarize_results[Value, Output](
        self,
        state: State[Bundles],
        results: list[BundleResult[Value]],
        schema: Schema | None,
        collect: Callable[[list[Value]], Output],
    ) -> State[Output] | Failed:
        rejects = [file for result in results for file in result.rejects]
        summary = ReadSummary(state.summary.inputs, ReadMetrics(), rejects)
        for result in results:
            summary.metrics.merge_metrics(result.metrics)
        try:
            inputs, stores, policy = summary.inputs, self.staging.stores, self.error_policy
            dataset_checks.check_read_result(inputs, stores, summary.metrics, policy, schema)
            return State(summary, collect([result.value for result in results]))
        except PERMANENT_ERRORS as error:
            return Failed(summary, error)


def get_read_counters(metrics: ReadMetrics) -> dict[str, int]:
    return {"records_read": metrics.records_read, "records_rejected": metrics.records_rejected}


class BundleTask(NamedTuple):
    bundle: SourceBundle
    cache_key: str | None = None
    cache_hit: CacheHit | None = None


@dataclass(frozen=True)
class ConvertBundles[Output](Stage[Bundles, BundleTask, UnverifiedResult[Any], Output]):
    """Runs `processor` on each bundle that `cache` lacks, and verifies speculative boundaries."""

    input_pass: InputPass
    processor: RecordProcessor
    sink: Sink[Any]
    # Receives what `sink` returned for each bundle, or its cached shards if they were committed.
    collect: Callable[[list[Any]], Output]
    # Without one, bad records are only counted.
    rejects_sink: ShardSink | None = None
    cache: ResultCache | None = None

    def plan_tasks(self, state: State[Bundles]) -> list[BundleTask]:
        self.input_pass.begin_progress(state)
        if not self.cache:
            return list(map(BundleTask, state.value))
        groups = self.cache.compute_keys(state.value, state.summary.inputs)
        keys = (keys.staged for group in groups for keys in group)
        return list(map(BundleTask, state.value, keys, self.cache.find_hits(groups), strict=True))

    def run_task(self, task: BundleTask) -> UnverifiedResult[Any]:
        try:
            result = self._restore_bundle(task.cache_hit) or self._convert_bundle(task.bundle)
        except PERMANENT_ERRORS as error:
            return error
        is_committed = task.cache_hit and task.cache_hit.is_committed
        metrics, allow_damaged = result.metrics, self.input_pass.error_policy.allow_damaged
        is_damaged = metrics.log.damage_errors and not allow_damaged
        is_complete = not (metrics.cancelled_bundles or is_damaged)
        if self.cache and task.cache_key and is_complete and not is_committed:
            self.cache.save_result(task.cache_key, result)
        return result

    def _restore_bundle(self, hit: CacheHit | None) -> BundleResult[Any] | None:
        if not (self.cache and hit):
            return None
        SignalPoller(self.input_pass.staging).check_running()
        if result := cast(BundleResult[Any] | None, self.cache.restore_result(hit)):
            metrics = result.metrics
            metrics.records_reused = metrics.records_read
            metrics.work_seconds = metrics.log.framing_seconds = 0
            self.input_pass.staging.progress.add_completed(metrics.log.bytes_read)
        return result

    def _convert_bundle(self, bundle: SourceBundle) -> BundleResult[Any]:
        def write_rows(scan: Scan) -> tuple[list[StagedFile], Any]:
            rejects: list[StagedFile] = []
            with ExitStack() as stack:
                if self.rejects_sink:
                    writer = stack.enter_context(RollingWriter(self.rejects_sink))
                    redactor, rejects = self.processor.make_redactor(), writer.staged
                    scan.write_rejects = lambda bad: writer.write_batch(
                        build_rejects_batch(bad, redactor)
                    )
                batches = process_records(self.processor, scan)
                return rejects, self.sink.write_bundle(bundle, batches)

        return self.input_pass.read_bundle(bundle, write_rows)

    def get_counters(self, result: UnverifiedResult[Any]) -> dict[str, int]:
        return {} if isinstance(result, TfrecastError) else get_read_counters(result.metrics)

    def merge_results(
        self, state: State[Bundles], results: list[UnverifiedResult[Any]]
    ) -> Outcome[Output]:
        source, inputs = self.processor.source, state.summary.inputs
        checked = verify_boundaries(source, inputs, state.value, results, self._convert_bundle)
        verified, schema = list(checked), self.processor.schema
        merged = self.input_pass.summarize_results(state, verified, schema, self.collect)
        if isinstance(merged, Failed) or not self.cache:
            return merged
        bundles: list[CacheableBundle] = []
        for group in self.cache.compute_keys(state.value, inputs):
            first = len(bundles)
            for keys, each in zip(group, verified[first : first + len(group)], strict=True):
                bundles.append(CacheableBundle(keys.committed, first, each.metrics, each.rejects))
        return State(replace(merged.summary, bundles=bundles), merged.value)
