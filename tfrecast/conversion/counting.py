"""Aligns source bundles with shards of exact row counts, by counting record headers."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass

from tfrecast.conversion.sharding import Sharding, group_shards
from tfrecast.conversion.splitting import Bundles
from tfrecast.conversion.stage import Stage, State
from tfrecast.output.staging import SignalPoller, StagingDirectory
from tfrecast.readers.base import FileRange, RecordMap, Source
from tfrecast.readers.bundles import SourceBundle, group_files, sum_sizes
from tfrecast.readers.discovery import InputFile
from tfrecast.sizes import Sizes

# Files, and the distance in bytes between the entries of their record maps.
_CountTask = tuple[list[InputFile], int]


@dataclass(frozen=True)
class CountRecords(Stage[Bundles, _CountTask, list[RecordMap], Bundles]):
    """Leaves the bundles unchanged if any file cannot be counted."""

    source: Source
    staging: StagingDirectory
    sizes: Sizes
    sharding: Sharding

    def plan_tasks(self, state: State[Bundles]) -> list[_CountTask]:
        total_bytes = sum_sizes(state.summary.inputs)
        self.staging.progress.start_phase("counting", total_bytes)
        # The maximum that a task skips to reach its first record.
        spacing = self.sizes.get_task_size(total_bytes) // 4
        return [(files, spacing) for files in group_files(state.summary.inputs, self.sizes)]

    def run_task(self, task: _CountTask) -> list[RecordMap]:
        (files, spacing), signals, maps = task, SignalPoller(self.staging), []
        for file in files:
            signals.check_running()
            # A copy on a store would transfer more bytes than a second download.
            copy = self.staging.generate_path("spill") if self.staging.storage.is_local else None
            if (record_map := self.source.map_records(file, spacing, copy)) is None:
                break
            maps.append(record_map)
            self.staging.progress.add_completed(file.size)
        return maps

    def merge_results(
        self, state: State[Bundles], results: list[list[RecordMap]]
    ) -> State[Bundles]:
        inputs, maps = state.summary.inputs, [each for maps in results for each in maps]
        if len(maps) < len(inputs):
            return state
        boundaries = self.sharding.get_shard_boundaries(sum(each.indexes[-1] for each in maps))
        # For a single shard, spilling lets the decoding run in parallel.
        if boundaries is None or len(boundaries) <= 2:
            return state
        extents = [(each.indexes[-1], file.size) for file, each in zip(inputs, maps, strict=True)]
        groups = group_shards(extents, boundaries, self.sizes.get_task_size(sum_sizes(inputs)))
        bundles = []
        for index, (shard_rows, sources) in enumerate(groups):
            ranges = [_find_range(inputs[i], maps[i], rows) for i, rows in sources]
            bundles.append(SourceBundle(index, ranges, shard_rows))
        return State(state.summary, bundles)


def _find_range(file: InputFile, record_map: RecordMap, rows: range) -> FileRange:
    nearest = bisect_right(record_map.indexes, rows.start) - 1
    index, offset = record_map.indexes[nearest], record_map.offsets[nearest]
    # A store prefetches up to this offset.
    end = record_map.offsets[bisect_left(record_map.indexes, rows.stop)]
    skip_count, copy = rows.start - index, record_map.local_copy
    return FileRange(file.path, offset, end, index, len(rows), skip_count, local_copy=copy)
