"""A peer's job, and its division into bundles for the worker processes."""

import multiprocessing
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.in_memory import CORES
from benchmarks.tfrecords import FileRange, split_file
from benchmarks.workloads import WORKLOADS, Workload

_BUNDLE_BYTES = 64 << 20


@dataclass(frozen=True)
class Job:
    workload_name: str
    input: Path
    output: Path
    stock_writer: bool

    @property
    def workload(self) -> Workload:
        return WORKLOADS[self.workload_name]

    @property
    def files(self) -> list[FileRange]:
        return [FileRange(path) for path in sorted(self.input.iterdir())]

    def iter_bundles(self, can_split_files: bool) -> Iterator[list[FileRange]]:
        """Yields each output file's input: a shard, several small files or a byte range."""
        files = self.files
        if len(files) == 1 and can_split_files:
            yield from ([file_range] for file_range in split_file(files[0].path, _BUNDLE_BYTES))
        else:
            count = max(1, _BUNDLE_BYTES // files[0].path.stat().st_size)
            yield from (files[start : start + count] for start in range(0, len(files), count))


def run_in_pool(
    convert: Callable[[Job, list[FileRange], Path], None],
    job: Job,
    bundles: Iterable[list[FileRange]],
) -> None:
    """Calls `convert(job, bundle, output_stem)` in forked workers, which inherit the imports."""
    with multiprocessing.get_context("fork").Pool(CORES) as pool:
        results = [
            pool.apply_async(convert, (job, bundle, job.output / f"part-{index:05}"))
            for index, bundle in enumerate(bundles)
        ]
        for result in results:
            result.get()
