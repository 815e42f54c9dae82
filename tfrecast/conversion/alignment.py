"""Aligns source bundles with shards, so that a shard option needs only a single pass.

row counts     count records from their headers, then end each bundle where a shard does
--shard_size   convert a sample, then make each bundle the input bytes that fill one shard

Both need uncompressed files. If alignment fails the bundles stay unchanged, and are spilled.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

from tfrecast.conversion.boundaries import UnverifiedResult
from tfrecast.conversion.counting import CountRecords
from tfrecast.conversion.reading import BundleTask, ConvertBundles
from tfrecast.conversion.sampling import SampleInput, SplitAtShards
from tfrecast.conversion.sharding import Sharding
from tfrecast.conversion.size_estimator import MAX_SIZE_ERROR, find_outlier_sizes
from tfrecast.conversion.spilling import SpilledBundle, SpillSink, StagedRows
from tfrecast.conversion.splitting import Bundles, SplitFiles
from tfrecast.conversion.stage import ExecutionPlan, Outcome, Stage, State
from tfrecast.output.sink import ROOT_DIRECTORY, OutputBatch
from tfrecast.output.staging import SignalPoller, StagedFile
from tfrecast.readers.bundles import SourceBundle


def align_bundles(
    plan: ExecutionPlan[Bundles],
    sharding: Sharding,
    split_stage: SplitFiles,
    read_stage: ConvertBundles[Any],
) -> ExecutionPlan[Bundles]:
    source, staging, sizes = split_stage.source, split_stage.staging, split_stage.sizes
    if not sharding.shard_size:
        return plan.add_stage(CountRecords(source, staging, sizes, sharding))
    sample = SampleInput(read_stage.input_pass, read_stage.processor, sizes, sharding.shard_size)
    split_at_shards = SplitAtShards(source, staging, split_stage.is_speculative)
    return plan.add_stage(sample).add_stage(split_at_shards)


class _AlignedBundle(NamedTuple):
    bundle: SourceBundle
    shards: list[StagedFile]


@dataclass(frozen=True)
class AlignedSink:
    """Writes shards from aligned bundles and spills others. Either all are aligned or none is."""

    fallback: SpillSink

    def write_bundle(
        self, bundle: SourceBundle, batches: Iterator[OutputBatch]
    ) -> _AlignedBundle | SpilledBundle:
        sink, rows = self.fallback.shards, map(attrgetter("data"), batches)
        if bundle.shard_rows is not None:
            signals = SignalPoller(sink.staging)
            return _AlignedBundle(bundle, sink.write_exact_shards(rows, bundle.shard_rows, signals))
        if not bundle.is_sized:
            return self.fallback.write_bundle(bundle, batches)
        shards: list[StagedFile] = []
        with ExitStack() as stack:
            writer = None
            for batch in rows:
                writer = writer or stack.enter_context(sink.open_shard(shards))
                writer.write_batch(batch)
                del batch
        return _AlignedBundle(bundle, shards)

    def collect_results(
        self, results: list[_AlignedBundle | SpilledBundle]
    ) -> StagedRows | Bundles:
        """Returns the bundles, for `ReconvertBundles`, if their shards miss `--shard_size`."""
        if spilled := [result for result in results if isinstance(result, SpilledBundle)]:
            return self.fallback.collect_results(spilled)
        aligned = [result for result in results if isinstance(result, _AlignedBundle)]
        shards = [shard for result in aligned for shard in result.shards]
        target = self.fallback.sharding.shard_size
        if target and find_outlier_sizes([shard.bytes for shard in shards], target, MAX_SIZE_ERROR):
            self.fallback.shards.staging.storage.delete_files(shard.path for shard in shards)
            return [result.bundle for result in aligned if result.bundle.ranges]
        return StagedRows({}, {ROOT_DIRECTORY: shards} if shards else {})


@dataclass(frozen=True)
class ReconvertBundles(Stage[StagedRows | Bundles, BundleTask, UnverifiedResult[Any], StagedRows]):
    """Runs `spill_stage` only if the single pass missed `--shard_size`."""

    spill_stage: ConvertBundles[StagedRows]

    def plan_tasks(self, state: State[StagedRows | Bundles]) -> list[BundleTask]:
        if isinstance(state.value, StagedRows):
            return []
        return self.spill_stage.plan_tasks(State(state.summary, state.value))

    def run_task(self, task: BundleTask) -> UnverifiedResult[Any]:
        return self.spill_stage.run_task(task)

    def merge_results(
        self, state: State[StagedRows | Bundles], results: list[UnverifiedResult[Any]]
    ) -> Outcome[StagedRows]:
        if isinstance(state.value, StagedRows):
            return State(state.summary, state.value)
        return self.spill_stage.merge_results(State(state.summary, state.value), results)
