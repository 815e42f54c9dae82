"""Runs one peer on one workload, and prints the seconds that it took after its imports."""

import argparse
import importlib
import os
import time
from pathlib import Path

from benchmarks import in_memory
from benchmarks.peers import MODULES
from benchmarks.peers.job import Job


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=MODULES)
    parser.add_argument("workload")
    parser.add_argument("--input", type=Path, required=True)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--stock_writer", action="store_true")
    args = parser.parse_args()
    job = Job(args.workload, args.input, args.output, args.stock_writer)
    peer = importlib.import_module(MODULES[args.peer])

    start = time.perf_counter()
    job.output.mkdir()
    if job.workload.task == "read":
        in_memory.consume_batches(peer.read(job), job.output)
    elif job.workload.task == "decode":
        in_memory.consume_batches(peer.decode(job, in_memory.load_batches(job.input)), job.output)
    else:
        peer.convert(job)
    print(time.perf_counter() - start, flush=True)
    os._exit(0)  # Skips TensorFlow's slow shutdown.


if __name__ == "__main__":
    main()
