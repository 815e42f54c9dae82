"""Prints the peak memory, summed over all processes, of runs on memory-intensive datasets.

Run on Linux, in tfrecast's environment. RSS sums the per-process peaks, so it counts shared
libraries repeatedly and is an upper bound. PSS counts them once, and is sampled at 10 Hz.
"""

import argparse
import json
import re
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.arguments import make_parser
from benchmarks.data.memory_intensive import DATASETS, Dataset
from benchmarks.measure import measure_command

_COMMAND = (sys.executable, "-m", "tfrecast.pipelines")
_CONVERT = ("convert", "--output={run}/output", "--schema={schema}")
JOBS = {
    "parquet": _CONVERT,
    "scan": (*_CONVERT, "--reader=scan"),
    "tfrecord": (*_CONVERT, "--format=tfrecord"),
    "where": (*_CONVERT, "--where=id % 5 != 1"),
    "split": (*_CONVERT, "--split=train=50%,test=50%", "--split_by=id"),
    "validate": ("validate", "--schema={schema}"),
    "stats": ("stats", "--schema={schema}"),
    "infer": ("infer",),
}
# The jobs that use the most memory on a dataset, in addition to "parquet".
_EXTRA_JOBS = {
    "frames": ("split",),
    "integers": ("tfrecord", "stats"),
    "words": ("infer",),
    "tensors": ("where",),
    "huge_blob": ("tfrecord",),
    "blobs": ("scan",),
    "parquet_images": ("tfrecord",),
}
_HIGH_WATER_MARK = re.compile(r"VmHWM:\s*([0-9]+) kB")


class _MemoryProbe:
    """Returns the total PSS, and records the peak RSS of each process in `peaks`."""

    def __init__(self) -> None:
        self.peaks: dict[int, int] = {}

    def __call__(self, processes: list[psutil.Process]) -> int:
        for process in processes:
            # A zombie process has no VmHWM line, and a reaped one has no status file.
            with suppress(OSError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                if match := _HIGH_WATER_MARK.search(status):
                    self.peaks[process.pid] = 1024 * int(match[1])
        return sum(process.memory_full_info().pss for process in processes)


def main() -> None:
    options = _parse_options()
    options.data_dir.mkdir(parents=True, exist_ok=True)
    print(f"## Peak memory with --direct_num_workers={options.workers}, in MiB\n")
    print("| dataset | job | PSS | RSS | record size, if above 16 MB | seconds |")
    print("|---" * 6 + "|", flush=True)
    for name in options.only:
        dataset = DATASETS[name]
        with tempfile.TemporaryDirectory(dir=options.data_dir) as temp_dir:
            directory, schema = _make_input(dataset, options.workers, Path(temp_dir))
            for job in options.jobs or ("parquet", *_EXTRA_JOBS.get(name, ())):
                with tempfile.TemporaryDirectory(dir=temp_dir) as run_directory:
                    flags = [flag.format(run=run_directory, schema=schema) for flag in JOBS[job]]
                    flags += [f"--input={directory}", f"--direct_num_workers={options.workers}"]
                    probe = _MemoryProbe()
                    result = measure_command([*_COMMAND, *flags], probe)
                rss = sum(probe.peaks.values())
                print(
                    f"| {name} | {job} | {result.peak_bytes >> 20} | {rss >> 20}"
                    f" | {dataset.decoded_bytes >> 20 or ''} | {result.seconds:.1f} |",
                    flush=True,
                )


def _parse_options() -> argparse.Namespace:
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=DATASETS, default=list(DATASETS))
    add("--jobs", nargs="+", choices=JOBS, help="run these instead of the default jobs")
    add("--workers", type=int, default=2)
    return parser.parse_args()


def _make_input(dataset: Dataset, worker_count: int, temp_dir: Path) -> tuple[Path, Path]:
    """Returns a directory with `worker_count` input files, and the schema's path."""
    directory, schema = temp_dir / "input", temp_dir / "schema.json"
    file = temp_dir / f"original{dataset.suffix}"
    schema.write_text(json.dumps({"features": dataset.features, "ignore": ["filler"]}))
    dataset.write_file(file)
    directory.mkdir()
    for index in range(worker_count):
        (directory / f"{index}{dataset.suffix}").hardlink_to(file)
    return directory, schema


if __name__ == "__main__":
    main()
