"""Times tfrecast against its peers. Run from the repository root, in the peers' environment."""

import argparse
import dataclasses
import json
import sys
from pathlib import Path

from benchmarks import table
from benchmarks.arguments import make_parser
from benchmarks.chart import draw_chart
from benchmarks.comparison import run_comparison
from benchmarks.in_memory import CORES
from benchmarks.results import Result
from benchmarks.workloads import PEERS, SUITES, VARIANTS, WORKLOADS, Workload


def main() -> int:
    options = _parse_options()
    options.data_dir.mkdir(parents=True, exist_ok=True)
    results: list[Result] = []
    for suite, workloads in _select_suites(options).items():
        print(f"## {suite}: {options.gigabytes:g} GB, {CORES} cores\n", flush=True)
        for workload in workloads:
            results.append(run_comparison(workload, options))
            print(f"{workload.name} is done", file=sys.stderr)
            _report_errors(results[-1])
            _save_results(results, options)
        latest = results[-len(workloads) :]
        print(
            table.format_times(latest),
            *(table.format_speedups(latest, name) for name in VARIANTS),
            sep="\n",
        )
    print(table.LEGEND)
    if options.chart:
        draw_chart(results, options.chart)
    return int(any(score.problem for result in results for score in result.scores.values()))


def _parse_options() -> argparse.Namespace:
    parser = make_parser(__doc__, "--python", "--gigabytes", "--runs")
    add = parser.add_argument
    add("--suite", choices=[*SUITES, "all"], default="main")
    add(
        "--only", nargs="+", choices=WORKLOADS, metavar="WORKLOAD", help="of any suite: %(choices)s"
    )
    add("--contenders", nargs="+", choices=VARIANTS + PEERS, help="overrides each workload's tools")
    add("--keep_slow_peers", action="store_true", help="repeat the runs of slow peers too")
    add("--peer_writer", choices=["tuned", "stock"], default="tuned", help="pyarrow's settings")
    add("--tensorflow_python", default=sys.executable, help="the interpreter for tf.data")
    add("--against", metavar="COMMIT", help="also time this earlier commit of tfrecast")
    add("--json", type=Path, help="default: results.json in the data directory")
    add("--chart", type=Path, metavar="FILE.svg")
    return parser.parse_args()


def _select_suites(options: argparse.Namespace) -> dict[str, list[Workload]]:
    if not options.only:
        return SUITES if options.suite == "all" else {options.suite: SUITES[options.suite]}
    return {
        suite: selected
        for suite, workloads in SUITES.items()
        if (selected := [workload for workload in workloads if workload.name in options.only])
    }


def _report_errors(result: Result) -> None:
    for name, score in result.scores.items():
        if score.problem:
            print(f"{result.workload}, {name}: {score.problem}", file=sys.stderr)


def _save_results(results: list[Result], options: argparse.Namespace) -> None:
    report = {
        "cores": CORES,
        "options": vars(options),
        "results": [dataclasses.asdict(result) for result in results],
    }
    path = options.json or options.data_dir / "results.json"
    path.write_text(json.dumps(report, indent=2, default=str) + "\n")


if __name__ == "__main__":
    sys.exit(main())
