"""The second pass of the two-pass strategy: the stages that write shards from spills."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import pyarrow as pa

from tfrecast.conversion.buckets import BUCKETS_PER_TASK
from tfrecast.conversion.sharding import ShardRun, check_shard_count, plan_writes
from tfrecast.conversion.size_estimator import find_outlier_sizes
from tfrecast.conversion.spill_decoding import SpillDecoder
from tfrecast.conversion.spilling import PendingRows, SpilledBundle, SpillSink, StagedRows
from tfrecast.conversion.stage import Stage, State
from tfrecast.operations.nested_partitioner import check_directories
from tfrecast.output.shards import Shards, ShardSink, merge_shards
from tfrecast.output.spill_reader import SpillReader
from tfrecast.output.staging import SignalPoller


def _plan_pending_writes(pending: dict[str, PendingRows], task_bytes: int) -> list[list[ShardRun]]:
    directories = ((name, rows.buckets, rows.shard_boundaries) for name, rows in pending.items())
    return plan_writes(directories, task_bytes)


@dataclass(frozen=True)
class WriteShards(Stage[StagedRows, list[ShardRun], Shards, StagedRows]):
    """A directory whose shards miss `shard_size` stays pending, with corrected boundaries."""

    shards: ShardSink
    seed: int | None = None
    shard_size: int | None = None

    def plan_tasks(self, state: State[StagedRows]) -> list[list[ShardRun]]:
        if buckets := state.value.buckets:
            row_count = sum(bucket.rows for bucket in buckets)
            self.shards.staging.progress.start_phase("writing shards", row_count, "rows")
        task_bytes = self.shards.sizes.get_task_size(sum(bucket.size for bucket in buckets))
        if self.seed is not None and buckets:
            task_bytes = max(task_bytes, BUCKETS_PER_TASK * max(b.size for b in buckets))
        return _plan_pending_writes(state.value.pending, task_bytes)

    def run_task(self, task: list[ShardRun]) -> Shards:
        staging, sizes = self.shards.staging, self.shards.sizes
        buckets = ((run.directory, b.index_path[-1]) for run in task for b, _ in run.sources)
        reader, signals = SpillReader.from_staging(staging, buckets), SignalPoller(staging)
        decoder = SpillDecoder(staging, sizes, self.shards.format.batch_schema, signals)

        def report_progress(batch: pa.RecordBatch) -> pa.RecordBatch:
            staging.progress.add_completed(len(batch))
            return batch

        def write_run(run: ShardRun) -> Shards:
            # A loop variable would retain each batch while the next is decoded.
            batches = map(report_progress, decoder.read_batches(reader, run, self.seed))
            return {run.directory: self.shards.write_exact_shards(batches, run.shard_rows, signals)}

        return merge_shards(map(write_run, task))

    def merge_results(self, state: State[StagedRows], results: list[Shards]) -> State[StagedRows]:
        written, earlier, pending = merge_shards(results), state.value.shards, {}
        superseded = (file.path for directory in written for file in earlier.get(directory, ()))
        self.shards.staging.storage.delete_files(superseded)
        for directory, (buckets, boundaries, curve) in state.value.pending.items():
            sizes = [file.bytes for file in written.get(directory, ())]
            if curve and self.shard_size and find_outlier_sizes(sizes, self.shard_size):
                curve = curve.apply_actual_sizes(boundaries, sizes)
                corrected = curve.get_shard_boundaries(self.shard_size)
                if not np.array_equal(corrected, boundaries):
                    pending[directory] = PendingRows(buckets, corrected, curve)
        return State(state.summary, StagedRows(pending, earlier | written))


# For each bundle: its spill or, if its group was cached, its part of the shards.
_BundleValues = list[SpilledBundle | Shards]
# The index of a group's first bundle, which owns all shards of the group.
_GroupTask = tuple[int, list[ShardRun]]
_GroupResult = tuple[int, Shards]


@dataclass(frozen=True)
class WriteGroupShards(Stage[_BundleValues, _GroupTask, _GroupResult, StagedRows]):
    """Writes separate shards for each bundle group."""

    sink: SpillSink

    def plan_tasks(self, state: State[_BundleValues]) -> list[_GroupTask]:
        tasks: list[_GroupTask] = []
        directories, row_count, shard_count = set(), 0, 0
        bundles = zip(state.summary.bundles, state.value, strict=True)
        for group_index, group in groupby(bundles, lambda pair: pair[0].group_index):
            values = [value for _, value in group]
            spilled = [value for value in values if isinstance(value, SpilledBundle)]
            pending = self.sink.collect_results(spilled).pending
            directories |= {*pending, *(d for v in values if isinstance(v, dict) for d in v)}
            row_count += sum(int(rows.shard_boundaries[-1]) for rows in pending.values())
            shard_count += sum(len(rows.shard_boundaries) - 1 for rows in pending.values())
            spilled_bytes = sum(int(bundle.spill.sizes.sum()) for bundle in spilled)
            task_bytes = self.sink.shards.sizes.get_task_size(spilled_bytes)
            tasks += [(group_index, runs) for runs in _plan_pending_writes(pending, task_bytes)]
        check_directories(directories)
        check_shard_count(shard_count)
        self.sink.shards.staging.progress.start_phase("writing shards", row_count, "rows")
        return tasks

    def run_task(self, task: _GroupTask) -> _GroupResult:
        group_index, runs = task
        return group_index, WriteShards(self.sink.shards).run_task(runs)

    def merge_results(
        self, state: State[_BundleValues], results: list[_GroupResult]
    ) -> State[StagedRows]:
        written = defaultdict(list)
        for group_index, shards in results:
            written[group_index].append(shards)
        shards_by_bundle = [
            value if isinstance(value, dict) else merge_shards(written[index])
            for index, value in enumerate(state.value)
        ]
        return State(state.summary, StagedRows.from_bundles(shards_by_bundle))
