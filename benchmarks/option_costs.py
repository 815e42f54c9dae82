"""Times conversions with one option each against the same conversion with none, alternating.

    python -m benchmarks.option_costs [--only WORKLOAD...] [--options NAME...] [--reader scan]
        [--workers N]

Run from the repository root, in tfrecast's environment.
"""

import argparse
import json
import os
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.arguments import make_parser
from benchmarks.data import inputs
from benchmarks.measure import Measurement, measure_command
from benchmarks.workloads import WORKLOADS

# For each workload: a condition that keeps most rows, and an integer that is never null.
_EXPRESSIONS = {
    "tabular": ("coalesce(f0, 0) > -1.3", "abs(coalesce(f1, f2, 0) * 1e6)::BIGINT"),
    "tokens": ("len(tokens) > 128", "id"),
    "embeddings": ("id % 10 > 0", "id"),
}


def get_option_flags(workload: str) -> dict[str, list[str]]:
    condition, integer = _EXPRESSIONS.get(workload, ("true", "_record"))
    return {
        "where": ["--where", condition],
        "add": ["--add", f"bucket={integer} % 100"],
        "split": ["--split", "train=98%,eval=2%"],
        "partition_by": ["--add", f"bucket={integer} % 100", "--partition_by", "bucket"],
        "num_shards": ["--num_shards", "16"],
        "shuffle_seed": ["--shuffle_seed", "1"],
        "shard_size": ["--shard_size", "32MB"],
        # --max_rejects disables the counting strategy, so this spills in input order.
        "num_shards_spilled": ["--num_shards", "16", "--max_rejects", "1"],
        "shuffle_num_shards": ["--shuffle_seed", "1", "--num_shards", "16"],
        "shuffle_shard_size": ["--shuffle_seed", "1", "--shard_size", "32MB"],
        "stats": ["--stats"],
    }


def main() -> None:
    options = _parse_options()
    options.data_dir.mkdir(parents=True, exist_ok=True)
    print("| workload | option | seconds | times plain | peak MiB | rows | shards |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for workload in options.only:
        with tempfile.TemporaryDirectory(dir=options.data_dir) as temp_dir:
            _compare_options(workload, Path(temp_dir).resolve(), options)


def _compare_options(workload: str, temp_dir: Path, options: argparse.Namespace) -> None:
    cache, definition = options.data_dir / "shards", WORKLOADS[workload]
    small = inputs.prepare_warm_up(definition, cache, temp_dir / "small")
    source = inputs.prepare_input(
        definition, inputs.get_shard_count(options.gigabytes), cache, temp_dir / "full"
    )
    convert = [options.python, "-P", "-m", "tfrecast.pipelines", "--json"]
    convert += ["--reader", options.reader]
    convert += [f"--schema={source.schema}", f"--output={temp_dir}/run/out"]
    if options.workers:
        convert += ["--direct_num_workers", options.workers]
    commands = {"plain": convert}
    commands |= {name: convert + get_option_flags(workload)[name] for name in options.options}
    if options.baseline:
        commands["baseline"] = ["env", f"PYTHONPATH={options.baseline}", *convert]
    runs: dict[str, list[Measurement]] = {name: [] for name in commands}
    for command in commands.values():
        # Warm-up: compiles the kernels that `command` needs.
        _run_conversion(command, small, temp_dir)
    for _ in range(options.runs):
        for name, command in commands.items():
            runs[name].append(_run_conversion(command, source, temp_dir))
    seconds = {
        name: statistics.median(run.seconds for run in trials) for name, trials in runs.items()
    }
    for name, trials in runs.items():
        report, peak = json.loads(trials[0].stdout), max(run.peak_bytes for run in trials) >> 20
        if report["records_read"] != source.rows:
            sys.exit(f"{name} read {report['records_read']:,} of {source.rows:,} records")
        print(
            f"| {workload} | {name} | {seconds[name]:.1f} | {seconds[name] / seconds['plain']:.2f}"
            f" | {peak} | {report['records_written']:,} | {len(report['shards'])} |",
            flush=True,
        )


def _run_conversion(command: list[str], source: inputs.Input, temp_dir: Path) -> Measurement:
    shutil.rmtree(temp_dir / "run", ignore_errors=True)
    os.sync()  # Keeps the previous run's writeback out of the timing.
    return measure_command([*command, f"--input={source.directory}"])


def _parse_options() -> argparse.Namespace:
    parser = make_parser(__doc__, "--python", "--gigabytes", "--runs")
    add, names = parser.add_argument, list(get_option_flags(""))
    add("--only", nargs="+", choices=WORKLOADS, default=list(_EXPRESSIONS), metavar="WORKLOAD")
    add("--options", nargs="*", choices=names, default=names)
    add("--baseline", type=Path, help="a directory that holds another version's tfrecast package")
    add("--reader", choices=["beam", "scan"], default="beam")
    add("--workers", help="as --direct_num_workers")
    return parser.parse_args()


if __name__ == "__main__":
    main()
