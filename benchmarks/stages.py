"""Measures single-thread CPU time per stage on one shard of each workload.

    python -m benchmarks.stages [--data_dir DIR] WORKLOAD...

Run in tfrecast's environment, after `make bench` has generated the shards. Nothing is written.
"""

import time
from collections import Counter
from pathlib import Path

from benchmarks.arguments import make_parser
from benchmarks.workloads import WORKLOADS, Workload
from tfrecast import Schema
from tfrecast.conversion.inputs import find_input
from tfrecast.conversion.processor import process_records
from tfrecast.conversion.processor_builder import make_processor
from tfrecast.options import Options
from tfrecast.output.shards import ShardWriter
from tfrecast.readers.base import FileRange, ReadLog
from tfrecast.sizes import DEFAULT_SIZES
from tfrecast.transforms.file_systems import make_storage_registry
from tfrecast.transforms.tfrecordio import make_tfrecord_source
from tfrecast.validation.dataset_checks import ErrorPolicy
from tfrecast.validation.scan import Scan

_RUNS = 3


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()
        self._last = time.thread_time()

    def record_lap(self, stage: str) -> None:
        now = time.thread_time()
        self.seconds[stage] += now - self._last
        self._last = now


def time_stages(workload: Workload, shard: Path) -> Counter[str]:
    ranges, stopwatch = [FileRange(str(shard))], Stopwatch()
    for reader in ("beam", "scan"):
        options = Options(input=(str(shard),), reader=reader)
        dataset = find_input(options, make_storage_registry({}), make_tfrecord_source)
        stopwatch.record_lap("list")
        for _ in dataset.source.read_blocks(ranges, ReadLog(), skip_damage=False, schema=None):
            stopwatch.record_lap(f"read with {reader}")
    del stopwatch.seconds["list"]
    processor = make_processor(options, dataset, Schema.from_dict(workload.schema), None)
    with ShardWriter(processor.format, DEFAULT_SIZES) as writer:
        for batch in process_records(processor, Scan(ranges, ErrorPolicy())):
            stopwatch.record_lap("decode and check")
            writer.write_batch(batch.data)
            stopwatch.record_lap("encode Parquet")
    stopwatch.record_lap("encode Parquet")
    stopwatch.seconds["decode and check"] -= stopwatch.seconds["read with scan"]
    return stopwatch.seconds


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS, metavar="WORKLOAD")
    options = parser.parse_args()
    for name in options.workloads:
        shard = options.data_dir / "shards" / f"{WORKLOADS[name].dataset}.tfrecord"
        runs = [time_stages(WORKLOADS[name], shard) for _ in range(_RUNS)]
        minimums = (f"{stage} {min(run[stage] for run in runs):.2f} s" for stage in runs[0])
        print(f"{name}: {', '.join(minimums)}", flush=True)


if __name__ == "__main__":
    main()
