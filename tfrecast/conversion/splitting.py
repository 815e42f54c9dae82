"""Starts a plan with the source bundles of the input, and splits large files into ranges."""

from dataclasses import dataclass

from tfrecast.conversion.stage import ExecutionPlan, ReadSummary, Stage, State
from tfrecast.output.staging import SignalPoller, StagingDirectory
from tfrecast.readers.base import FileRange, Source
from tfrecast.readers.bundles import SourceBundle, bundle_files, make_bundles, select_large_files
from tfrecast.readers.discovery import InputFile
from tfrecast.sizes import Sizes

Bundles = list[SourceBundle]


def start_plan(inputs: list[InputFile], bundles: Bundles) -> ExecutionPlan[Bundles]:
    return ExecutionPlan(State(ReadSummary(inputs), bundles))


@dataclass(frozen=True)
class SplitFiles(Stage[Bundles, tuple[InputFile, int], list[FileRange], Bundles]):
    source: Source
    staging: StagingDirectory
    sizes: Sizes
    # Whether ranges may start at speculative boundaries, which only `ConvertBundles` verifies.
    is_speculative: bool = False

    def plan_whole_files(self, inputs: list[InputFile]) -> ExecutionPlan[Bundles]:
        return start_plan(inputs, bundle_files(inputs, self.sizes))

    def add_if_needed(self, plan: ExecutionPlan[Bundles]) -> ExecutionPlan[Bundles]:
        return plan.add_stage(self) if select_large_files(plan.inputs, self.sizes) else plan

    def plan_tasks(self, state: State[Bundles]) -> list[tuple[InputFile, int]]:
        self.staging.progress.start_phase("splitting large files")
        is_aligned = state.value[0].shard_rows is not None or state.value[0].is_sized
        return [] if is_aligned else select_large_files(state.summary.inputs, self.sizes)

    def run_task(self, task: tuple[InputFile, int]) -> list[FileRange]:
        SignalPoller(self.staging).check_running()
        file, range_count = task
        offsets = [file.size * index // range_count for index in range(1, range_count)]
        return self.source.split_file(file, offsets, self.is_speculative)

    def merge_results(
        self, state: State[Bundles], results: list[list[FileRange]]
    ) -> State[Bundles]:
        if not results:
            return state
        # A file that is large enough to split is the only file of its bundle.
        parts = {ranges[0].path: [[each] for each in ranges] for ranges in results}
        bundles = [
            ranges for old in state.value for ranges in parts.get(old.ranges[0].path, [old.ranges])
        ]
        return State(state.summary, make_bundles(bundles))
