"""The stage that scatters each shuffle bucket that is too large for one task into smaller ones."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from tfrecast.conversion.buckets import (
    Bucket,
    get_max_bucket_bytes,
    group_files_by_task,
    make_sampler,
    plan_scattered_buckets,
)
from tfrecast.conversion.spilling import StagedRows
from tfrecast.conversion.stage import Stage, State
from tfrecast.output.shards import ShardSink
from tfrecast.output.spill_reader import SpillReader, group_by_memory
from tfrecast.output.spills import Spill, SpillFile, open_spill
from tfrecast.output.staging import SignalPoller


class RescatterTask(NamedTuple):
    directory: str
    index_path: tuple[int, ...]
    part_index: int
    files: list[SpillFile]
    bucket_count: int


# The directory and index_path of a bucket, and a part of its rows.
RescatterResult = tuple[tuple[str, tuple[int, ...]], Spill]


@dataclass(frozen=True)
class RescatterBuckets(Stage[StagedRows, RescatterTask, RescatterResult, StagedRows]):
    shards: ShardSink
    seed: int

    def plan_tasks(self, state: State[StagedRows]) -> list[RescatterTask]:
        sizes, buckets = self.shards.sizes, state.value.buckets
        total_bytes = sum(bucket.memory_bytes for bucket in buckets)
        max_bytes = get_max_bucket_bytes(total_bytes, sizes)
        large = [bucket for bucket in buckets if bucket.exceeds_limit(max_bytes)]
        self.shards.staging.progress.start_phase("shuffling", sum(b.rows for b in large), "rows")
        task_bytes = sizes.get_shuffle_task_size(total_bytes)
        return [
            RescatterTask(b.directory, b.index_path, index, files, b.get_fanout(max_bytes))
            for b in large
            for index, files in enumerate(group_files_by_task(b, task_bytes))
        ]

    def run_task(self, task: RescatterTask) -> RescatterResult:
        staging, sizes = self.shards.staging, self.shards.sizes
        directory, index_path, part_index, files, bucket_count = task
        reader = SpillReader.from_staging(staging, [(directory, index_path[-1])])
        signals = SignalPoller(staging)
        scatter = make_sampler(self.seed, directory, index_path, part_index, bucket_count)
        with open_spill(staging, sizes, scatter) as writer:
            chunks = reader.list_chunks(files, directory, index_path[-1])
            for group, rows in group_by_memory(chunks, None, sizes.max_bucket):
                signals.check_running()
                writer.write_packed_rows(reader.load_rows(group), directory)
                staging.progress.add_completed(len(rows))
            return (directory, index_path), writer.finish_spill()

    def merge_results(
        self, state: State[StagedRows], results: list[RescatterResult]
    ) -> State[StagedRows]:
        spills = defaultdict(list)
        for origin, spill in results:
            spills[origin].append(spill)

        def replace_bucket(bucket: Bucket) -> list[Bucket]:
            if (scattered := spills.get((bucket.directory, bucket.index_path))) is None:
                return [bucket]
            return plan_scattered_buckets(scattered, bucket.index_path)[bucket.directory]

        pending = {
            name: rows._replace(buckets=[b for old in rows.buckets for b in replace_bucket(old)])
            for name, rows in state.value.pending.items()
        }
        return State(state.summary, state.value._replace(pending=pending))
