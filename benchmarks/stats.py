"""Times `tfrecast stats` against TensorFlow Data Validation, and against DuckDB's SUMMARIZE.

    python -m benchmarks.stats [--python PATH] [--tfdv_python PATH] [--only WORKLOAD...]

Run from the repository root, in the peers' environment. TensorFlow Data Validation needs a
separate environment, and is skipped without --tfdv_python.
"""

import argparse
import json
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.arguments import make_parser
from benchmarks.data import inputs
from benchmarks.in_memory import CORES
from benchmarks.measure import measure_command
from benchmarks.workloads import WORKLOADS

_SUMMARIZE = """
import duckdb, sys
duckdb.execute("SET enable_progress_bar = false")
summary = duckdb.execute("SUMMARIZE FROM read_parquet(?)", [sys.argv[1]]).fetchall()
print(summary[0][-2])
"""

# Takes the input and an empty directory, and returns the row count of its statistics.
Tool = Callable[[inputs.Input, Path], int]


def main() -> None:
    options = _parse_options()
    options.data_dir.mkdir(parents=True, exist_ok=True)
    print("| workload | tool | seconds | times `tfrecast stats` |\n|---|---|--:|--:|")
    for workload in options.only:
        with tempfile.TemporaryDirectory(dir=options.data_dir) as temp_dir:
            _compare_tools(workload, Path(temp_dir).resolve(), options)
    print(f"\nProcess wall time on {CORES} cores: the median of {options.runs} runs; one of TFDV.")


def _compare_tools(workload: str, temp_dir: Path, options: argparse.Namespace) -> None:
    cache, definition = options.data_dir / "shards", WORKLOADS[workload]
    small = inputs.prepare_warm_up(definition, cache, temp_dir / "small")
    source = inputs.prepare_input(
        definition, inputs.get_shard_count(options.gigabytes), cache, temp_dir / "full"
    )
    if options.trial:
        source = small
    tools: dict[str, Tool] = {
        "tfrecast stats": partial(_run_stats, options.python),
        "convert, then SUMMARIZE": partial(_run_summarize, options.python),
    }
    run_order = list(tools) * options.runs
    if options.tfdv_python:
        tools["TFDV"] = partial(_run_tfdv, options.tfdv_python)
        run_order.append("TFDV")
    for tool in tools.values():
        # Fills the caches of kernels and bytecode, as a first run does.
        _measure_seconds(tool, small, temp_dir / "run")
    runs: dict[str, list[float]] = {name: [] for name in tools}
    for name in run_order:
        runs[name].append(_measure_seconds(tools[name], source, temp_dir / "run"))
    medians = {name: statistics.median(seconds) for name, seconds in runs.items()}
    for name, seconds in medians.items():
        ratio = seconds / medians["tfrecast stats"]
        print(f"| {workload} | {name} | {seconds:.1f} | {ratio:.2f} |", flush=True)


def _measure_seconds(tool: Tool, source: inputs.Input, directory: Path) -> float:
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    start = time.perf_counter()
    if (rows := tool(source, directory)) != source.rows:
        sys.exit(f"{tool} reported {rows:,} of {source.rows:,} rows")
    return time.perf_counter() - start


def _run_tfrecast(python: str, command: str, source: inputs.Input, *flags: str) -> str:
    paths = f"--input={source.directory}", f"--schema={source.schema}"
    arguments = [python, "-P", "-m", "tfrecast.pipelines", command, *paths, *flags]
    return measure_command(arguments).stdout


def _run_stats(python: str, source: inputs.Input, directory: Path) -> int:
    return json.loads(_run_tfrecast(python, "stats", source, "--json"))["rows"]


def _run_summarize(python: str, source: inputs.Input, directory: Path) -> int:
    _run_tfrecast(python, "convert", source, f"--output={directory}/out")
    return int(measure_command([python, "-c", _SUMMARIZE, f"{directory}/out/*.parquet"]).stdout)


def _run_tfdv(python: str, source: inputs.Input, directory: Path) -> int:
    """Runs one process per core, each on a subset of the files. Their results are not merged."""
    files = sorted(map(str, source.directory.iterdir()))
    commands = [
        [python, "-m", "benchmarks.peers.tfdv", f"{directory}/{core}", *files[core::CORES]]
        for core in range(min(CORES, len(files)))
    ]
    with ThreadPoolExecutor(CORES) as pool:
        return sum(int(run.stdout.split()[-1]) for run in pool.map(measure_command, commands))


def _parse_options() -> argparse.Namespace:
    parser = make_parser(__doc__, "--python", "--gigabytes", "--runs")
    add = parser.add_argument
    add("--tfdv_python", help="the interpreter that has tensorflow-data-validation")
    add("--only", nargs="+", choices=WORKLOADS, default=["tabular", "tokens"], metavar="WORKLOAD")
    add("--trial", action="store_true", help="smoke test on one megabyte")
    return parser.parse_args()


if __name__ == "__main__":
    main()
