"""Measures the serial fraction of a conversion, which more cores cannot shorten.

    python -m benchmarks.serial_share [--gigabytes N] [--reader NAME] WORKLOAD...

Run in tfrecast's environment, after `make bench` has generated the shards. The job has one worker,
and all time outside its tasks is serial: start-up, planning, merging and the end of publishing.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import yaml

from benchmarks.arguments import make_parser
from benchmarks.measure import measure_command
from benchmarks.workloads import WORKLOADS

# Runs the CLI and prints the duration of each task.
_TIMING_SCRIPT = """
import time
from tfrecast.pipelines.cli import run
from tfrecast.pipelines.launch import worker_pool

def time_task(*task, execute_task=worker_pool.execute_task):
    started = time.perf_counter()
    result = execute_task(*task)
    print(time.perf_counter() - started)
    return result

worker_pool.execute_task = time_task
run("convert")
"""


def measure_conversion(name: str, options: argparse.Namespace) -> tuple[float, float]:
    """Returns the total and the serial seconds of workload `name`."""
    workload = WORKLOADS[name]
    shard = options.data_dir / "shards" / f"{workload.dataset}.tfrecord"
    with tempfile.TemporaryDirectory(dir=options.data_dir) as temp_dir:
        data, schema, output = (Path(temp_dir, name) for name in ("data", "schema.yaml", "out"))
        data.mkdir()
        for index in range(round(options.gigabytes * 1e9 / shard.stat().st_size)):
            (data / f"{index}.tfrecord").hardlink_to(shard)
        schema.write_text(yaml.safe_dump(workload.schema))
        flags = f"--input={data}", f"--schema={schema}", f"--output={output}"
        command = [sys.executable, "-c", _TIMING_SCRIPT, *flags, f"--reader={options.reader}"]
        run = measure_command([*command, "--direct_num_workers=1"])
    return run.seconds, run.seconds - sum(map(float, run.stdout.split()))


def main() -> None:
    parser = make_parser(__doc__, "--gigabytes")
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS, metavar="WORKLOAD")
    parser.add_argument("--reader", default="beam")
    options = parser.parse_args()
    for name in options.workloads:
        total, serial = measure_conversion(name, options)
        print(f"{name}: {serial:.2f} s of {total:.1f} s are serial, {serial / total:.1%}")


if __name__ == "__main__":
    main()
