"""Times rebuilds against a fresh run: after no change, after a change to one file, after a kill.

    python -m benchmarks.rebuild [--python PATH] [--files 200] [-- FLAGS FOR convert...]

Run from the repository root, in the peers' environment.
"""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import tfrecords
from benchmarks.arguments import make_parser
from benchmarks.data import inputs
from benchmarks.measure import measure_command
from benchmarks.workloads import WORKLOADS

_FILE_BYTES = 100_000_000
_KILL_TIME_RATIO = 0.8


def main() -> None:
    options = _parse_options()
    options.data_dir.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.data_dir) as temp_dir:
        _measure_rebuilds(Path(temp_dir).resolve(), options)


def _measure_rebuilds(temp_dir: Path, options: argparse.Namespace) -> None:
    cache, workload = options.data_dir / "shards", WORKLOADS["tabular"]
    small = inputs.prepare_warm_up(workload, cache, temp_dir / "small")
    records = list(tfrecords.read_records(cache / "tabular.tfrecord"))
    records = records[: len(records) * _FILE_BYTES // inputs.SHARD_BYTES]
    data = _link_files(tfrecords.frame_records(records), options.files, temp_dir)
    convert = [options.python, "-P", "-m", "tfrecast.pipelines", "--json", "--overwrite"]
    convert += [f"--schema={small.schema}", *options.flags]
    measure_command([*convert, f"--input={small.directory}", f"--output={temp_dir}/warm"])
    convert += [f"--input={data}", f"--output={temp_dir}/run/out"]
    seconds = []

    def measure_case(case: str) -> list[dict[str, object]]:
        os.sync()
        run = measure_command(convert)
        report = json.loads(run.stdout)
        seconds.append(run.seconds)
        reused = report["records_reused"] / report["records_read"]
        print(
            f"| {case} | {run.seconds:.1f} | {run.seconds / seconds[0]:.1%} | {reused:.1%}"
            f" | {run.peak_bytes >> 20} |",
            flush=True,
        )
        return report["shards"]

    def check_shards(shards: list[dict[str, object]]) -> None:
        if shards != expected_shards:
            sys.exit("the shards differ from the fresh run's for the same input")

    print("| case | seconds | of fresh | records reused | peak MiB |\n|---|--:|--:|--:|--:|")
    expected_shards = measure_case("fresh")
    check_shards(measure_case("nothing changed"))
    added_files = {"first": "a", "in the middle": f"f{options.files // 2:04}x", "last": "z"}
    for position, name in added_files.items():
        _write_records(data / name, records)
        measure_case(f"added {position}")
        _write_records(data / name, records[::-1])
        measure_case(f"changed {position}")
        (data / name).unlink()
        check_shards(measure_case(f"removed {position}"))
    shutil.rmtree(temp_dir / "run")
    os.sync()
    with contextlib.suppress(subprocess.TimeoutExpired):
        subprocess.run(convert, capture_output=True, timeout=_KILL_TIME_RATIO * seconds[0])
        sys.exit("the run ended before it could be killed")
    check_shards(measure_case(f"after a kill at {_KILL_TIME_RATIO:.0%}"))


def _link_files(content: bytes, count: int, temp_dir: Path) -> Path:
    (temp_dir / "original").write_bytes(content)
    (temp_dir / "data").mkdir()
    for index in range(count):
        (temp_dir / f"data/f{index:04}").hardlink_to(temp_dir / "original")
    return temp_dir / "data"


def _write_records(path: Path, records: list[bytes]) -> None:
    path.write_bytes(tfrecords.frame_records(records))
    time.sleep(0.2)  # A more recent mtime is not a reliable version, so the file would be reread.


def _parse_options() -> argparse.Namespace:
    parser = make_parser(__doc__, "--python")
    add = parser.add_argument
    add("--files", type=int, default=200, help="number of 100 MB input files")
    add("flags", nargs="*", help="for convert, after --")
    return parser.parse_args()


if __name__ == "__main__":
    main()
