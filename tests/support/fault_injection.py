"""Injects a fault at each storage call of an overwriting run, and checks the resulting files.

A destination contains `out` and `out.meta`. It has a `root`, the `storage` class to intercept,
command-line `flags`, `save_files()` and `restore_files(files)`. `files` are bytes by relative path.
"""

import errno
import io
import itertools
import json
import multiprocessing
import os
import shutil
import signal
import sys

import pyarrow.parquet as pq
import pytest

from support.datasets import NUMBERED_SCHEMA, make_records, read_files
from support.interception import STORAGE_METHODS, intercept_calls, use_loop_executor
from support.records import write_tfrecords
from tfrecast.pipelines.cli import main
from tfrecast.storage.local import LocalStorage

FLAT_FLAGS, PARTITIONED_FLAGS = ["--num_shards=2"], ["--add=odd=id % 2", "--partition_by=odd"]
# The flags of the old and the new output. Shards with the same name must be overwritten.
REPLACEMENTS = {
    "same names": (FLAT_FLAGS, FLAT_FLAGS),
    "to a tree": (FLAT_FLAGS, PARTITIONED_FLAGS),
    "to flat": (PARTITIONED_FLAGS, FLAT_FLAGS),
}
_NOT_REACHED_EXIT_CODE = 99


class LocalDestination:
    storage, flags = LocalStorage, ()

    def __init__(self, directory):
        self.root = directory

    def save_files(self):
        return read_files(self.root)

    def restore_files(self, files):
        shutil.rmtree(self.root, ignore_errors=True)
        for name, content in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_bytes(content)


def _select_output_files(files):
    return {name: content for name, content in files.items() if name.startswith("out/")}


def _read_rejected_records(files):
    (table,) = (content for name, content in files.items() if name.startswith("out.meta/rejects/"))
    return pq.read_table(io.BytesIO(table))["record"].to_pylist()


class Replacement:
    def __init__(self, destination, directory, kind):
        self.destination, self._directory = destination, directory
        (directory / "schema.yaml").write_text(NUMBERED_SCHEMA)
        write_tfrecords(directory / "old", [*make_records(range(10, 20)), b"\xff"])
        write_tfrecords(directory / "new", [*make_records(range(20, 30)), b"\xfe"])
        self._flags = dict(zip(("old", "new"), REPLACEMENTS[kind], strict=True))
        self.datasets = {}
        for name in ("old", "new"):
            assert self.run_convert(name) == 0
            self.datasets[name] = destination.save_files()

    def run_convert(self, name="new", *flags, without_beam=True):
        job = f"--input={self._directory / name}", f"--schema={self._directory}/schema.yaml"
        job += (
            f"--output={self.destination.root}/out",
            "--max_rejects=1",
            "--overwrite",
            "--reader=scan",
        )
        with pytest.MonkeyPatch.context() as patch:
            if without_beam:
                use_loop_executor(patch)
            return main(["convert", *job, *self._flags[name], *self.destination.flags, *flags])

    def check_state(self):
        """Returns the name of the dataset that has the _SUCCESS marker, or "unmarked".

        Asserts that one dataset is complete, and that a marked output has no files of the other.
        """
        files = self.destination.save_files()
        stored = set(files.values())
        assert any(
            set(_select_output_files(dataset).values()) - {b""} <= stored
            for dataset in self.datasets.values()
        )
        if "out/_SUCCESS" not in files:
            return "unmarked"
        (name,) = (
            name
            for name, candidate in self.datasets.items()
            if _select_output_files(candidate) == _select_output_files(files)
        )
        dataset, report = self.datasets[name], json.loads(files["out.meta/report.json"])
        assert report["shards"] == json.loads(dataset["out.meta/report.json"])["shards"]
        assert files["out.meta/schema.yaml"] == dataset["out.meta/schema.yaml"]
        assert _read_rejected_records(files) == _read_rejected_records(dataset)
        return name

    def run_with_fault(self, fault, call_index):
        """Returns the exit code of a forked run, or None if it never reaches `call_index`."""
        self.destination.restore_files(self.datasets["old"])
        child = multiprocessing.get_context("fork").Process(
            target=self._run_child_process, args=(fault, call_index)
        )
        child.start()
        child.join(300)
        child.kill()
        return None if child.exitcode == _NOT_REACHED_EXIT_CODE else child.exitcode

    def _run_child_process(self, fault, call_index):
        calls = itertools.count()

        def inject_fault(*_):
            call = next(calls)
            if call == call_index and fault.startswith("SIG"):
                os.kill(os.getpid(), getattr(signal, fault))
            elif call == call_index or (call > call_index and fault == "lasting error"):
                raise OSError(errno.EIO, os.strerror(errno.EIO))

        signal.signal(signal.SIGTERM, signal.default_int_handler)
        intercept_calls(
            pytest.MonkeyPatch(), STORAGE_METHODS, inject_fault, self.destination.storage
        )
        # A signal races the pipeline's threads, so SIGTERM needs the real runner.
        code = self.run_convert(without_beam=fault != "SIGTERM")
        sys.stderr.flush()
        os._exit(code if next(calls) > call_index else _NOT_REACHED_EXIT_CODE)

    def check_fault_points(self, fault, stride=1):
        """Returns the states after the runs, in order and without consecutive duplicates."""
        states = []
        for call_index in itertools.count(0, stride):
            if (code := self.run_with_fault(fault, call_index)) is None:
                return [state for state, _ in itertools.groupby(states)]
            states.append(self.check_state())
            context = f"{fault} at call {call_index}: exit code {code}, {states[-1]}"
            assert code in {"SIGKILL": [-9], "SIGTERM": [0, 130]}.get(fault, [0, 3]), context
            assert code != 0 or states[-1] == "new", context
            if fault in ("error", "SIGTERM"):
                assert states[-1] != "unmarked", context
            if any(
                name.startswith(("out.meta/staging", "out.meta/publ"))
                for name in self.destination.save_files()
            ):
                assert self.run_convert("new", "--schema=absent.yaml") == 2, context
                assert self.check_state() != "unmarked", context
                assert (self.run_convert(), self.check_state()) == (0, "new"), context
                assert self.destination.save_files().keys() == self.datasets["new"].keys(), context
