"""Measures how planning, staging and publishing grow, over a simulated object store.

    python -m benchmarks.plan_at_scale [--shards N ...] [--modes MODE ...]

Input shards are of 1 GB, with records of 1 kB that keep their size through every stage. Listing,
planning, merging and publishing are tfrecast's own code. Record processing is replaced by its
expected result. Spill requests are upper bounds, calculated from each task.
"""

import argparse
import math
import os
import pickle
import resource
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from io import BytesIO
from typing import Any

import numpy as np

from tfrecast.conversion.boundaries import BundleResult
from tfrecast.conversion.counting import CountRecords
from tfrecast.conversion.reading import ConvertBundles
from tfrecast.conversion.shard_writing import WriteShards
from tfrecast.conversion.sharding import ShardRun
from tfrecast.conversion.shuffle import RescatterBuckets
from tfrecast.conversion.spilling import SpilledBundle
from tfrecast.conversion.stage import AnyStage, ExecutionPlan, State
from tfrecast.options import Options
from tfrecast.output.shards import Shards, ShardSink
from tfrecast.output.spills import Spill, SpillFile, estimate_memory
from tfrecast.output.staging import StagedFile, StagingDirectory
from tfrecast.pipelines.commands.convert import run_convert
from tfrecast.pipelines.commands.launcher import Launcher
from tfrecast.pipelines.launch.beam_options import import_beam
from tfrecast.pipelines.launch.runners import Runner
from tfrecast.readers.base import FileSummary, ReadLog
from tfrecast.schema.schema import Schema
from tfrecast.sizes import DEFAULT_SIZES
from tfrecast.storage.base import FileInfo, Storage, join_path
from tfrecast.storage.registry import StorageRegistry
from tfrecast.storage.upload import PART_BYTES
from tfrecast.validation.metrics import ReadMetrics

SHARD_BYTES, ROW_BYTES = 10**9, 1000
MODES: dict[str, Callable[[int], dict[str, int]]] = {
    "default": lambda shards: {},
    "num_shards": lambda shards: {"num_shards": shards},
    "shuffle_seed": lambda shards: {"num_shards": shards, "shuffle_seed": 1},
}
_KEYS_PER_REQUEST = 1000
# Without sharding options, a bundle's output rolls over to a new file at 512 MiB.
_BUNDLE_FILES = 2


class SimulatedStore(Storage):
    """Counts the requests that S3 would receive."""

    def __init__(self) -> None:
        self.requests = 0
        self._directories: dict[str, dict[str, FileInfo]] = defaultdict(dict)
        # The size and offset of each object in `_disk`, which keeps contents out of the peak RSS.
        self._contents: dict[str, tuple[int, int]] = {}
        self._disk = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115

    def add_file(self, path: str, size: int) -> None:
        directory, _, name = path.rpartition("/")
        self._directories[directory][name] = FileInfo(False, size, "0" * 34)

    def _get_entry(self, path: str) -> FileInfo | None:
        directory, _, name = path.rpartition("/")
        return self._directories[directory].get(name)

    def _list_subtree(self, directory: str) -> list[str]:
        nonempty = (path for path, entries in self._directories.items() if entries)
        return [path for path in nonempty if f"{path}/".startswith(f"{directory}/")]

    def _count_listing(self, keys: int) -> None:
        self.requests += max(1, math.ceil(keys / _KEYS_PER_REQUEST))

    def stat_path(self, path: str) -> FileInfo | None:
        entry = self._get_entry(path)
        self.requests += 1 if entry else 2
        return entry or (FileInfo(True) if self._list_subtree(path) else None)

    def list_directory(self, directory: str) -> dict[str, FileInfo]:
        start = len(directory) + 1
        children = (path[start:].partition("/")[0] for path in self._list_subtree(directory))
        subdirectories = dict.fromkeys(filter(None, children), FileInfo(True))
        entries = self._directories[directory] | subdirectories
        self._count_listing(len(entries))
        return entries

    def open_file(self, path: str) -> BytesIO:
        self.requests += 1
        return BytesIO(os.pread(self._disk.fileno(), *self._contents.get(path, (0, 0))))

    @contextmanager
    def create_file(self, path: str, durable: bool = False) -> Iterator[BytesIO]:
        self.requests += 1
        yield (file := BytesIO())
        self._contents[path] = file.tell(), self._disk.tell()
        self._disk.write(file.getbuffer())
        self.add_file(path, file.tell())

    def move_file(self, source: str, target: str) -> None:
        self.requests += 1
        self.add_file(target, self._get_entry(source).size)
        if source in self._contents:
            self._contents[target] = self._contents[source]

    def delete_files(self, paths: Iterable[str]) -> None:
        split_paths = [path.rpartition("/") for path in paths]
        self.requests += math.ceil(len(split_paths) / _KEYS_PER_REQUEST)
        for directory, _, name in split_paths:
            self._directories[directory].pop(name, None)

    def delete_tree(self, directory: str) -> None:
        parents = self._list_subtree(directory)
        paths = [join_path(path, name) for path in parents for name in self._directories[path]]
        self._count_listing(len(paths))
        self.delete_files(paths)

    def is_reliable_version(self, version: str) -> bool:
        return True

    def map_requests(self, request: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
        return list(map(request, items))


STORE = SimulatedStore()


def _get_storage(scheme: str, settings: dict) -> Storage:
    return STORE


class SimulatedRunner(Runner):
    stores = StorageRegistry(_get_storage)


class SimulatedWorkers:
    """Returns each task's expected result, and stages its files without contents."""

    def __init__(self, staging: StagingDirectory) -> None:
        self._staging = staging
        self.staged_files = self.staged_bytes = self.spill_writes = self.spill_reads = 0

    def _stage_file(self, kind: str, rows: int) -> str:
        path = self._staging.generate_path(kind)
        STORE.add_file(path, rows * ROW_BYTES)
        self.staged_files += 1
        self.staged_bytes += rows * ROW_BYTES
        return path

    def _stage_shard(self, rows: int) -> StagedFile:
        path = self._stage_file("shard", rows)
        return StagedFile(path, rows, rows * ROW_BYTES, "crc32c:00000000")

    def _stage_spill(self, rows: int, bucket_count: int) -> Spill:
        counts = rows // bucket_count + (np.arange(bucket_count) < rows % bucket_count)
        staged = StagedFile(self._stage_file("spill", rows), rows, rows * ROW_BYTES, "")
        # One request per part, plus two to create and complete the multipart upload.
        self.spill_writes += math.ceil(staged.bytes / PART_BYTES) + 2
        return Spill(staged, staged.bytes, [""], counts[None], counts[None] * ROW_BYTES)

    def _count_spill_reads(self, files: list[SpillFile], rows: int, is_packed: bool = True) -> None:
        """A bucket is one byte range per file, and is split at the memory limit."""
        runs = sum(math.ceil(file.index_start / DEFAULT_SIZES.max_task) for file in files)
        limit = DEFAULT_SIZES.max_bucket if is_packed else DEFAULT_SIZES.batch_read_size
        loads = math.ceil(estimate_memory(rows, rows * ROW_BYTES) / limit)
        self.spill_reads += runs + loads

    def _write_shards(self, task: list[ShardRun], is_shuffled: bool) -> Shards:
        sources = [source for run in task for source in run.sources]
        # One read for each spill file's index.
        self.spill_reads += len({file for bucket, _ in sources for file in bucket.files})
        for bucket, rows in sources:
            row_count = bucket.rows if is_shuffled else len(rows)
            self._count_spill_reads(bucket.files, row_count, is_shuffled)
        return {"": [self._stage_shard(rows) for run in task for rows in run.shard_rows]}

    def simulate_tasks(self, stage: AnyStage, state: State, tasks: list[Any]) -> Iterator[Any]:
        if isinstance(stage, ConvertBundles):
            yield from (self._convert_bundle(stage, task.bundle) for task in tasks)
        elif isinstance(stage, CountRecords):
            # The input is compressed, which cannot be counted.
            yield from ([] for _ in tasks)
        elif isinstance(stage, WriteShards):
            yield from (self._write_shards(task, stage.seed is not None) for task in tasks)
        elif isinstance(stage, RescatterBuckets):
            buckets = {bucket.index_path: bucket for bucket in state.value.buckets}
            task_counts = Counter(task.index_path for task in tasks)
            for task in tasks:
                rows, extra = divmod(buckets[task.index_path].rows, task_counts[task.index_path])
                self.spill_reads += len(task.files)
                self._count_spill_reads(task.files, rows)
                spill = self._stage_spill(rows + (task.part_index < extra), task.bucket_count)
                yield ("", task.index_path), spill
        else:
            yield from map(stage.run_task, tasks)

    def _convert_bundle(self, stage: ConvertBundles, bundle: Any) -> BundleResult:
        rows_per_file = SHARD_BYTES // ROW_BYTES
        log = ReadLog({file.path: FileSummary("gzip", rows_per_file) for file in bundle.ranges})
        rows = rows_per_file * len(bundle.ranges)
        metrics = ReadMetrics(records_read=rows, records_kept=rows, rows_produced=rows, log=log)
        if isinstance(stage.sink, ShardSink):
            shards = [self._stage_shard(rows // _BUNDLE_FILES) for _ in range(_BUNDLE_FILES)]
            return BundleResult(metrics, [], {"": shards})
        bucket_count = stage.sink.bucket_count if getattr(stage.sink, "seed", None) else 1
        return BundleResult(metrics, [], SpilledBundle(self._stage_spill(rows, bucket_count), []))


class SimulatedLauncher(Launcher):
    """Runs the stages sequentially, and records the workers' CPU time and requests separately."""

    tasks = state_bytes = parallel_seconds = parallel_requests = 0

    def run_plan(self, plan: ExecutionPlan, staging: StagingDirectory, options: Options) -> None:
        state, self.workers = plan.initial_state, SimulatedWorkers(staging)
        for stage in plan.stages:
            # The graph pickles every task, result and state that it passes on.
            tasks = stage.plan_tasks(state)
            for task in tasks:
                pickle.dumps(task)
            payload = pickle.dumps(state)
            self.tasks += len(tasks)
            self.state_bytes = max(self.state_bytes, len(payload))
            seconds, requests = time.process_time(), STORE.requests
            results = list(map(pickle.dumps, self.workers.simulate_tasks(stage, state, tasks)))
            self.parallel_seconds += time.process_time() - seconds
            self.parallel_requests += STORE.requests - requests
            del tasks, state
            state = stage.merge_results(pickle.loads(payload), list(map(pickle.loads, results)))
            del payload, results
        plan.conclude(state)


def measure_case(mode: str, shards: int) -> dict[str, Any]:
    # Includes Beam in the peak memory, as on a real worker.
    import_beam()
    for index in range(shards):
        STORE.add_file(f"s3://bucket/in/data-{index:06}-of-{shards:06}.gz", SHARD_BYTES)
    schema = Schema.parse(b"features: {id: int64}", "schema.yaml")
    arguments = {"input": "s3://bucket/in", "output": "s3://bucket/out", "schema": schema}
    launcher, start_time = SimulatedLauncher(SimulatedRunner([])), time.process_time()
    run_convert(Options.from_mapping("convert", arguments | MODES[mode](shards)), launcher)
    assert STORE.stat_path("s3://bucket/out/_SUCCESS")
    terabytes = shards * SHARD_BYTES / 1e12
    return {
        "mode": mode,
        "shards": f"{shards:,}",
        "tasks": f"{launcher.tasks:,}",
        "serial CPU (s)": f"{time.process_time() - start_time - launcher.parallel_seconds:.1f}",
        "peak memory (MB)": f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 976.6:,.0f}",
        "largest state (MB)": f"{launcher.state_bytes / 1e6:,.1f}",
        "staged files": f"{launcher.workers.staged_files:,}",
        "staged / input": f"{launcher.workers.staged_bytes / (shards * SHARD_BYTES):.0f}",
        "serial requests": f"{STORE.requests - launcher.parallel_requests:,}",
        "publishing requests": f"{launcher.parallel_requests:,}",
        "spill writes / TB": f"{launcher.workers.spill_writes / terabytes:,.0f}",
        "spill reads / TB": f"{launcher.workers.spill_reads / terabytes:,.0f}",
    }


def _print_row(cells: Iterable[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, nargs="+", default=[1000, 100_000])
    parser.add_argument("--modes", choices=MODES, nargs="+", default=list(MODES))
    options = parser.parse_args()
    cases = [(mode, shards) for mode in options.modes for shards in options.shards]
    # Spawns one process per case, to measure its peak memory separately.
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for index, row in enumerate(pool.map(measure_case, *zip(*cases, strict=True))):
            if index == 0:
                _print_row(row)
                _print_row(["---"] * len(row))
            _print_row(row.values())


if __name__ == "__main__":
    main()
