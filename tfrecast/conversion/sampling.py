"""Aligns source bundles with shards of `--shard_size`, by converting a sample of the input."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import pyarrow as pa

from tfrecast.conversion.processor import RecordProcessor, process_records
from tfrecast.conversion.reading import InputPass
from tfrecast.conversion.size_estimator import measure_encoded_size
from tfrecast.conversion.splitting import Bundles
from tfrecast.conversion.stage import Stage, State
from tfrecast.errors import DataError
from tfrecast.limits import MAX_SHARDS
from tfrecast.output.staging import SignalPoller, StagingDirectory
from tfrecast.readers.base import FileRange, Source
from tfrecast.readers.bundles import SourceBundle, sum_sizes
from tfrecast.readers.discovery import InputFile
from tfrecast.sizes import Sizes
from tfrecast.validation.scan import Scan

# With fewer rows, the position of one record boundary determines too much of a shard's size.
_MIN_ROWS_PER_SHARD = 32
_MAX_SAMPLED_FILES = 1000
# A boundary moves to the end of a file that is within this fraction of a bundle.
_BOUNDARY_MARGIN = 0.05


class FileBoundaries(NamedTuple):
    starts_bundle: bool
    # The offsets within the file at which other bundles start.
    offsets: list[int]


# The unaligned bundles, and the boundaries of each file unless spilling is the better strategy.
_SampleResult = tuple[Bundles, list[FileBoundaries]]


@dataclass(frozen=True)
class SampleInput(Stage[Bundles, list[FileRange], float | None, _SampleResult]):
    """Converts the first row group, to estimate the input bytes per shard."""

    input_pass: InputPass
    processor: RecordProcessor
    sizes: Sizes
    shard_size: int

    def plan_tasks(self, state: State[Bundles]) -> list[list[FileRange]]:
        self.input_pass.staging.progress.start_phase("sampling")
        return [[FileRange(file.path) for file in state.summary.inputs[:_MAX_SAMPLED_FILES]]]

    def run_task(self, task: list[FileRange]) -> float | None:
        SignalPoller(self.input_pass.staging).check_running()
        try:
            batches, input_bytes = self._convert_sample(task)
        except DataError:
            # `ConvertBundles` reports it.
            return None
        if not batches:
            return None
        sample = table = pa.Table.from_batches(batches)
        size = measure_encoded_size(self.processor.format, self.sizes, batches)
        if size > 2 * self.shard_size:
            # Fewer rows may compress less well.
            sample = table[: 1 + len(table) * self.shard_size // size]
            size = measure_encoded_size(self.processor.format, self.sizes, sample.to_batches())
        samples_per_shard = self.shard_size / size
        stride = samples_per_shard * input_bytes * sample.nbytes / table.nbytes
        has_enough_rows = samples_per_shard * len(sample) >= _MIN_ROWS_PER_SHARD
        return stride if has_enough_rows and stride >= 2 * self.sizes.block else None

    def _convert_sample(self, ranges: list[FileRange]) -> tuple[list[pa.RecordBatch], float]:
        """Returns the batches and the number of input bytes that they came from."""
        batches, size = list[pa.RecordBatch](), 0

        def is_needed() -> bool:
            next_size = size + (batches[-1].nbytes if batches else 0)
            bytes_read = scan.metrics.log.bytes_read
            return next_size <= self.sizes.row_group and bytes_read < self.sizes.bundle

        scan = Scan(ranges, self.input_pass.error_policy, is_needed=is_needed)
        for batch in process_records(replace(self.processor, profiler=None), scan):
            batches.append(batch.data)
            size += batch.data.nbytes
        return [] if scan.has_fatal_error else batches, scan.metrics.log.bytes_read

    def merge_results(
        self, state: State[Bundles], results: list[float | None]
    ) -> State[_SampleResult]:
        (stride,) = results
        boundaries = plan_boundaries(state.summary.inputs, stride) if stride else []
        return State(state.summary, (state.value, boundaries))


def plan_boundaries(inputs: list[InputFile], stride: float) -> list[FileBoundaries]:
    """One item for each file, or none for a single shard, which spilling decodes in parallel."""
    margin, remaining_bytes = _BOUNDARY_MARGIN * stride, sum_sizes(inputs)
    if not stride + 2 * margin < remaining_bytes < stride * MAX_SHARDS / 2:
        return []
    boundaries, bundle_bytes = [], math.inf
    for file in inputs:
        starts_bundle = bundle_bytes > stride - margin and remaining_bytes > margin
        offsets, start = [], 0 if starts_bundle else -round(bundle_bytes)
        while remaining_bytes > margin and start + stride < file.size - margin:
            offsets.append(start := start + round(stride))
        boundaries.append(FileBoundaries(starts_bundle, offsets))
        bundle_bytes, remaining_bytes = file.size - start, remaining_bytes - file.size
    return boundaries


@dataclass(frozen=True)
class SplitAtShards(Stage[_SampleResult, tuple[InputFile, list[int]], list[FileRange], Bundles]):
    """Leaves the bundles unchanged if a file cannot be split at all of its boundaries."""

    source: Source
    staging: StagingDirectory
    is_speculative: bool

    def plan_tasks(self, state: State[_SampleResult]) -> list[tuple[InputFile, list[int]]]:
        files = zip(state.summary.inputs, state.value[1], strict=False)
        return [(file, boundaries.offsets) for file, boundaries in files if boundaries.offsets]

    def run_task(self, task: tuple[InputFile, list[int]]) -> list[FileRange]:
        SignalPoller(self.staging).check_running()
        return self.source.split_file(*task, self.is_speculative)

    def merge_results(
        self, state: State[_SampleResult], results: list[list[FileRange]]
    ) -> State[Bundles]:
        (unaligned, boundaries), split_files = state.value, iter(results)
        groups: list[list[FileRange]] = []
        for file, (starts_bundle, offsets) in zip(state.summary.inputs, boundaries, strict=False):
            first, *others = next(split_files) if offsets else [FileRange(file.path)]
            if len(others) < len(offsets):
                return State(state.summary, unaligned)
            if starts_bundle:
                groups.append([])
            groups[-1].append(first)
            groups += [[each] for each in others]
        aligned = [SourceBundle(*pair, is_sized=True) for pair in enumerate(groups)]
        return State(state.summary, aligned or unaligned)
