"""Runs each tool on one workload, alternating between tools, and compares their outputs."""

import argparse
import contextlib
import functools
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import agreement
from benchmarks.baseline import install_commit
from benchmarks.data import inputs
from benchmarks.measure import CommandError, Measurement, measure_command
from benchmarks.peers import MODULES
from benchmarks.results import Result, Score
from benchmarks.workloads import BASELINES, PEERS, Workload

_BEAM_INPUT_RATIO = 0.25  # Beam's local runner holds the decoded data in memory.
_DROP_RATIO = 1.5  # A peer slower than the fastest by this factor is not run again.
_FORMAT_FLAGS = {
    "parquet": [],
    "tfrecord": ["--format", "tfrecord"],
    "tfrecord_gzip": ["--format", "tfrecord", "--compression", "gzip"],
}


def run_comparison(workload: Workload, options: argparse.Namespace) -> Result:
    with tempfile.TemporaryDirectory(dir=options.data_dir) as temp_dir:
        return _Comparison(workload, options, Path(temp_dir)).run()


@functools.cache
def _warm_up_peer(name: str, python: str) -> None:
    """Compiles the peer's libraries to bytecode, and brings them into the page cache."""
    measure_command([python, "-c", f"import {MODULES[name]}"])


def _measure_sync_seconds(directory: Path) -> float:
    start_time = time.perf_counter()
    for path in [*directory.iterdir(), directory]:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)
    return time.perf_counter() - start_time


class _Comparison:
    def __init__(self, workload: Workload, options: argparse.Namespace, temp_dir: Path) -> None:
        self._workload = workload
        self._options = options
        self._temp_dir = temp_dir
        self._cache = options.data_dir / "shards"
        self._output = temp_dir / "run" / "output"
        self._input = self._prepare_input(options.gigabytes, "full")
        self._samples: dict[str, agreement.Sample] = {}

    def run(self) -> Result:
        requested = self._options.contenders or self._workload.contenders
        names = list(filter(self._workload.supports_tool, requested))
        if self._options.against:
            names += [BASELINES[name] for name in names if name in BASELINES]
        result = Result(self._workload.name, self._input.rows, {name: Score() for name in names})
        sources = dict.fromkeys(result.scores, self._input)
        if "beam" in sources:
            gigabytes = self._options.gigabytes * _BEAM_INPUT_RATIO
            sources["beam"] = self._prepare_input(gigabytes, "reduced")
        for name in sources.keys() - PEERS:
            self._warm_up_variant(name)
        for name in sources.keys() & PEERS:
            _warm_up_peer(name, self._get_peer_python(name))

        for _ in range(self._options.runs):
            for name in [name for name in sources if self._needs_run(name, result)]:
                try:
                    self._record_run(name, sources[name], result.scores[name])
                except CommandError as error:
                    result.scores[name] = Score(problem=str(error))
        self._compare_outputs(result)
        return result

    def _prepare_input(self, gigabytes: float, name: str) -> inputs.Input:
        shards = inputs.get_shard_count(gigabytes * self._workload.size_ratio)
        return inputs.prepare_input(self._workload, shards, self._cache, self._temp_dir / name)

    def _warm_up_variant(self, variant: str) -> None:
        """Fills tfrecast's cache with the kernels that this job needs, as a first run does."""
        source = inputs.prepare_warm_up(self._workload, self._cache, self._temp_dir / variant)
        with contextlib.suppress(CommandError):  # The timed run will report it.
            self._run_tool(variant, source)

    def _needs_run(self, name: str, result: Result) -> bool:
        score = result.scores[name]
        if name in PEERS and score.runs and not self._options.keep_slow_peers:
            return len(score.runs) > 1 or score.seconds <= _DROP_RATIO * result.fastest_peer.seconds
        return not score.problem

    def _run_tool(self, name: str, source: inputs.Input) -> Measurement:
        shutil.rmtree(self._output.parent, ignore_errors=True)
        self._output.parent.mkdir()
        os.sync()  # Keeps the previous run's writeback out of the timing.
        return measure_command(self._make_command(name, source))

    def _record_run(self, name: str, source: inputs.Input, score: Score) -> None:
        seconds, peak_bytes, stdout = self._run_tool(name, source)
        score.scale = self._input.rows / source.rows
        score.syncs.append(_measure_sync_seconds(self._output) * score.scale)
        if score.scale > 1:  # Scales the processing time, but not the start-up time.
            seconds += (score.scale - 1) * float(stdout)
        score.runs.append(seconds)
        score.peak_bytes = max(score.peak_bytes, peak_bytes)
        size = sum(path.stat().st_size for path in self._output.glob("part-*"))
        score.output_bytes = round(size * score.scale)
        if name not in self._samples:
            self._samples[name] = agreement.read_sample(self._workload, source, self._output)

    def _get_peer_python(self, name: str) -> str:
        return self._options.tensorflow_python if name == "tf.data" else sys.executable

    def _make_command(self, name: str, source: inputs.Input) -> list[str]:
        options, task = self._options, self._workload.task
        flags = ["--input", str(source.directory), "--output", str(self._output)]
        if name in PEERS:
            flags += ["--stock_writer"] if options.peer_writer == "stock" else []
            peer = [self._get_peer_python(name), "-m", "benchmarks.peers", name]
            return [*peer, self._workload.name, *flags]
        flags += ["--schema", str(source.schema)]
        flags += ["--reader", "scan"] if name.endswith("scan") else []
        python = [options.python]
        if name in BASELINES.values():
            path = f"{install_commit(options.against, options.data_dir, options.python)}:."
            python = ["env", f"PYTHONPATH={path}", options.python, "-P"]
        if task in _FORMAT_FLAGS:
            return [*python, "-m", "tfrecast.pipelines", *flags, *_FORMAT_FLAGS[task]]
        return [*python, "-m", "benchmarks.python_interface", task, *flags]

    def _compare_outputs(self, result: Result) -> None:
        peers_first = sorted(result.timed_scores, key=lambda name: name not in PEERS)
        for name in peers_first:
            reference = self._samples[peers_first[0]]
            result.scores[name].problem = agreement.find_mismatch(self._samples[name], reference)
