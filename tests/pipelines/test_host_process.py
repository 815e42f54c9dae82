"""tfrecast in a process that forks, loses its working directory or is interrupted."""

import subprocess
import sys

import pytest

from support.datasets import read_parquet_ids, write_dataset
from tfrecast.pipelines.cli import handlers

FORKING_PROGRAM = """
import faulthandler, os, sys, threading
from tfrecast.pipelines import convert

data, schema, root = sys.argv[1:]

def convert_to(name):
    convert(data, f"{root}/{name}", schema, direct_num_workers=2)

def convert_in_child(name):
    if os.fork() == 0:
        faulthandler.dump_traceback_later(60, exit=True)
        assert sys.getswitchinterval() == interval
        convert_to(name)
        os._exit(0)
    assert os.wait()[1] == 0

interval = sys.getswitchinterval()
convert_to("parent")
convert_in_child("after")

from apache_beam.internal import cloudpickle_pickler
from apache_beam.runners.portability.fn_api_runner import fn_runner
from tfrecast.pipelines.launch.process_settings import reduce_switch_interval
from tfrecast.transforms import tfrecordio

def hold_run_locks():
    with reduce_switch_interval(), tfrecordio._reader_lock:
        with cloudpickle_pickler._pickle_lock, fn_runner.BundleManager._lock:
            locks_held.set()
            threading.Event().wait()

locks_held = threading.Event()
threading.Thread(target=hold_run_locks, daemon=True).start()
locks_held.wait()
convert_in_child("during")
"""


def test_child_forked_after_or_during_run_converts(schema_file, tmp_path):
    data = write_dataset(tmp_path / "data", [3, 3])
    subprocess.run([sys.executable, "-c", FORKING_PROGRAM, data, schema_file, tmp_path], check=True)
    for name in ("after", "during"):
        assert read_parquet_ids(tmp_path / name) == read_parquet_ids(tmp_path / "parent")


def test_commands_work_in_deleted_working_directory(cli, schema_file, tmp_path, monkeypatch):
    data = write_dataset(tmp_path / "data", [3])
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    (tmp_path / "gone").rmdir()
    job = "--schema", schema_file, "--input"
    missing = cli("validate", *job, tmp_path / "absent")
    assert missing.code != 0
    assert f"{tmp_path}/absent" in missing.err
    assert "error: " in cli("validate", *job, "relative").err
    assert cli("validate", *job, data).code == 0
    assert cli("convert", *job, data, "--output", tmp_path / "out").code == 0
    assert read_parquet_ids(tmp_path / "out") == [[0, 1, 2]]


def test_interrupt_notes_are_printed(cli, monkeypatch):
    def raise_interrupt(_):
        interrupt = KeyboardInterrupt()
        interrupt.add_note("the old dataset is kept")
        raise interrupt

    monkeypatch.setattr(handlers, "dispatch_command", raise_interrupt)
    assert cli("head", "--input=data") == (130, "", "interrupted\nthe old dataset is kept\n")


def test_help_skips_slow_imports():
    command = [sys.executable, "-X", "importtime", "-m", "tfrecast.pipelines", "--help"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "tfrecast.pipelines.cli" in imports
    assert not [name for name in ("apache_beam", "numba", "pyarrow") if name in imports]


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ("head --input data --schema schema.yaml", 0),
        ("convert --inptu data --output out", 2),
        ("convert --input data --output out --num_shards none --direct_num_workers 2", 2),
        ("convert --input data --output out --schema absent.yaml", 2),
    ],
)
def test_head_and_usage_errors_do_not_import_beam(schema_file, tmp_path, arguments, code):
    write_dataset(tmp_path / "data", [3])
    command = [sys.executable, "-X", "importtime", "-m", "tfrecast.pipelines", *arguments.split()]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == code
    assert "tfrecast.options" in result.stderr
    assert "apache_beam" not in result.stderr
