"""The write strategies, which add the stages that turn source bundles into staged shards.

single-pass   each bundle writes its own shards as it is read
two-pass      bundles are spilled, and shards are written once all rows are counted
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from tfrecast.conversion.alignment import AlignedSink, ReconvertBundles, align_bundles
from tfrecast.conversion.buckets import plan_shuffle_bundles
from tfrecast.conversion.cache import ResultCache
from tfrecast.conversion.reading import ConvertBundles
from tfrecast.conversion.shard_writing import WriteGroupShards, WriteShards
from tfrecast.conversion.shuffle import RescatterBuckets
from tfrecast.conversion.spilling import SpillSink, StagedRows
from tfrecast.conversion.splitting import Bundles, SplitFiles, start_plan
from tfrecast.conversion.stage import ExecutionPlan
from tfrecast.output.sink import Sink
from tfrecast.readers.bundles import sum_sizes
from tfrecast.readers.discovery import InputFile

# In a single pass, each directory has an open file and a share of the row group memory.
MAX_OPEN_DIRECTORIES = 16
_BUNDLES_PER_GROUP = 16
# Each pass divides a bucket by up to 256, so two are enough for petabytes.
_RESCATTER_PASSES = 2
_SIZING_ATTEMPTS = 5


@dataclass(frozen=True)
class WritePlanner:
    inputs: list[InputFile]
    split_stage: SplitFiles
    # Writes shards directly. A strategy substitutes its own sink.
    read_stage: ConvertBundles[Any]
    spill_sink: SpillSink
    cache: ResultCache

    def plan_single_pass(self, aligns_bundles: bool = False) -> ExecutionPlan[StagedRows]:
        """With `aligns_bundles`, each bundle ends where a shard of the requested layout does.

        Only workers can tell whether the input allows that, so two-pass stages are the fallback.
        """
        plan, spill_sink = self.split_stage.plan_whole_files(self.inputs), self.spill_sink
        if not aligns_bundles:
            return self._add_reading(plan, spill_sink.shards, StagedRows.from_bundles, self.cache)
        plan = align_bundles(plan, spill_sink.sharding, self.split_stage, self.read_stage)
        sink = AlignedSink(spill_sink)
        converted = self._add_reading(plan, sink, sink.collect_results)
        if spill_sink.sharding.shard_size:
            spill = replace(self.read_stage, sink=spill_sink, collect=spill_sink.collect_results)
            converted = converted.add_stage(ReconvertBundles(spill))
        return self._add_writing(converted)

    def plan_two_pass(self, groups_bundles: bool = False) -> ExecutionPlan[StagedRows]:
        """With `groups_bundles`, each group of about 1 GiB of input has cacheable shards.

        For many directories, shards per bundle would be tiny, and shards per directory would have
        to be rewritten whenever any input changed.
        """
        sink, sizes = self.spill_sink, self.split_stage.sizes
        plan, planner = self.split_stage.plan_whole_files(self.inputs), self
        if groups_bundles:
            group_sizes = replace(sizes, bundle=_BUNDLES_PER_GROUP * sizes.bundle)
            cache = replace(self.cache, group_sizes=group_sizes)
            return self._add_reading(plan, sink, list, cache).add_stage(WriteGroupShards(sink))
        bundle_bytes = sizes.get_shuffle_task_size(sum_sizes(self.inputs))
        if sink.seed is not None and bundle_bytes > sizes.bundle:
            plan = start_plan(self.inputs, plan_shuffle_bundles(self.inputs, bundle_bytes))
            split_stage = replace(self.split_stage, sizes=replace(sizes, bundle=bundle_bytes))
            planner = replace(self, split_stage=split_stage)
        return self._add_writing(planner._add_reading(plan, sink, sink.collect_results))

    def _add_reading(
        self,
        plan: ExecutionPlan[Bundles],
        sink: Sink[Any],
        collect: Callable[[list[Any]], object],
        cache: ResultCache | None = None,
    ) -> ExecutionPlan[Any]:
        stage = replace(self.read_stage, sink=sink, collect=collect, cache=cache)
        return self.split_stage.add_if_needed(plan).add_stage(stage)

    def _add_writing(self, plan: ExecutionPlan[StagedRows]) -> ExecutionPlan[StagedRows]:
        """The graph is built before any data is read, so it has the stages of the worst case."""
        sink = self.spill_sink
        if sink.seed is not None:
            for _ in range(_RESCATTER_PASSES):
                plan = plan.add_stage(RescatterBuckets(sink.shards, sink.seed))
        for _ in range(_SIZING_ATTEMPTS if sink.sharding.shard_size else 1):
            plan = plan.add_stage(WriteShards(sink.shards, sink.seed, sink.sharding.shard_size))
        return plan
