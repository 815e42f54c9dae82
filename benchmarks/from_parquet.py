"""Times Parquet to TFRecords against a tf.train.Example loop and against tfx-bsl's encoder."""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import agreement, tfrecords
from benchmarks.arguments import make_parser
from benchmarks.data import inputs
from benchmarks.data.datasets import DATASETS
from benchmarks.data.examples import generate_examples
from benchmarks.in_memory import CORES
from benchmarks.measure import measure_command
from benchmarks.peers.from_parquet import PEERS
from benchmarks.peers.tfx_pool import Decoder
from benchmarks.workloads import Workload

_DATASETS = ("tabular", "tokens", "embeddings", "images", "tiny")
_SAMPLE_ROWS = 500


def main() -> int:
    options = _parse_options()
    options.data_dir.mkdir(parents=True, exist_ok=True)
    print(f"## Parquet to TFRecords: {options.gigabytes:g} GB of records, {CORES} cores\n")
    print("| dataset | tfrecast | peak memory | loop | ratio | tfx-bsl | ratio |")
    print("|---" * 7 + "|", flush=True)
    errors = []
    for dataset in options.only:
        with tempfile.TemporaryDirectory(dir=options.data_dir) as temp_dir:
            errors += _compare_tools(dataset, options, Path(temp_dir))
    print(f"\nProcess wall time; the median of {options.runs} runs, and one run of the loop.")
    print("* Run on a subset of the files; processing time is scaled up, start-up time is not.")
    print("\n".join(errors) or "The outputs agree.")
    return int(bool(errors))


def _parse_options() -> argparse.Namespace:
    parser = make_parser(__doc__, "--python", "--gigabytes", "--runs")
    add = parser.add_argument
    add("--only", nargs="+", choices=_DATASETS, default=_DATASETS)
    add("--loop_share", type=float, default=1 / 8, help="fraction of the input for the loop")
    return parser.parse_args()


def _compare_tools(dataset: str, options: argparse.Namespace, temp_dir: Path) -> list[str]:
    """Prints the table row for `dataset`, and returns the output mismatches."""
    file_count = inputs.get_shard_count(options.gigabytes)
    record_bytes = round(options.gigabytes * 1e9 / file_count)
    file = _make_parquet_file(dataset, record_bytes, options.data_dir)
    full = _link_input(file, file_count, temp_dir / "full")
    loop_files = inputs.get_shard_count(options.gigabytes * options.loop_share)
    subset = _link_input(file, loop_files, temp_dir / "subset")
    output, workload = temp_dir / "run" / "output", Workload(dataset, dataset, task="tfrecord")
    peer = [sys.executable, "-m", "benchmarks.peers.from_parquet"]
    commands = {name: [*peer, name, dataset] for name in PEERS}
    commands["tfrecast"] = [options.python, "-m", "tfrecast.pipelines", "--format", "tfrecord"]

    def run_tool(name: str, source: inputs.Input) -> tuple[float, int]:
        shutil.rmtree(output.parent, ignore_errors=True)
        output.parent.mkdir()
        os.sync()
        flags = ["--input", str(source.directory), "--output", str(output)]
        seconds, peak_bytes, stdout = measure_command([*commands[name], *flags])
        if name in PEERS:
            seconds += (full.rows / source.rows - 1) * float(stdout)
        return seconds, peak_bytes

    # Fills the caches of kernels and bytecode, as a first run does.
    small_file = _make_parquet_file(dataset, 1_000_000, options.data_dir)
    warm_up = _link_input(small_file, 1, temp_dir / "warm_up")
    for name in commands:
        run_tool(name, warm_up)
    runs: dict[str, list[tuple[float, int]]] = {name: [] for name in commands}
    samples = {}
    for name in ["loop", *["tfx-bsl", "tfrecast"] * options.runs]:
        source = subset if name == "loop" else full
        runs[name].append(run_tool(name, source))
        if name not in samples:
            samples[name] = agreement.read_sample(workload, source, output)

    median, loop, tfx = (
        statistics.median(seconds for seconds, _ in runs[name])
        for name in ("tfrecast", "loop", "tfx-bsl")
    )
    peak, mark = max(peak for _, peak in runs["tfrecast"]), "*" if subset.rows < full.rows else ""
    print(
        f"| {dataset} | {median:.1f} s | {peak / 1e6:.0f} MB | {loop:.1f} s{mark}"
        f" | {loop / median:.1f} | {tfx:.1f} s | {tfx / median:.1f} |",
        flush=True,
    )
    mismatches = {name: agreement.find_mismatch(samples[name], samples["loop"]) for name in samples}
    return [f"{dataset}, {name}: {error}" for name, error in mismatches.items() if error]


def _make_parquet_file(dataset: str, record_bytes: int, data_dir: Path) -> Path:
    """Returns a cached file, with pyarrow's defaults, of about `record_bytes` as TFRecords."""
    path, columns = data_dir / f"{dataset}-{record_bytes}.parquet", DATASETS[dataset]
    if not path.exists():
        sample = tfrecords.frame_records(generate_examples(columns, _SAMPLE_ROWS))
        records = generate_examples(columns, max(record_bytes * _SAMPLE_ROWS // len(sample), 1))
        pq.write_table(pa.table(Decoder(columns)(records)), path.with_suffix(".partial"))
        path.with_suffix(".partial").rename(path)
    return path


def _link_input(file: Path, count: int, directory: Path) -> inputs.Input:
    directory.mkdir()
    for index in range(count):
        (directory / f"data-{index:05}.parquet").hardlink_to(file)
    rows = pq.read_metadata(file).num_rows
    # tfrecast gets no schema, so its time includes schema inference.
    return inputs.Input(directory, Path(os.devnull), count * rows, rows)


if __name__ == "__main__":
    sys.exit(main())
