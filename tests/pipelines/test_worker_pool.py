"""`PoolExecutor` with forked and spawned worker processes."""

import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from multiprocessing import connection
from pathlib import Path

import psutil
import pytest

from support.datasets import read_parquet_ids, write_dataset
from tfrecast.conversion.stage import IndexedTask
from tfrecast.errors import StorageError, WorkerError
from tfrecast.pipelines.launch import worker_config
from tfrecast.pipelines.launch.worker_config import WorkerConfig, configure_workers
from tfrecast.pipelines.launch.worker_pool import PoolExecutor
from tfrecast.progress import PROGRESS_BY_RUN, Progress, get_progress

TIMEOUT_SECONDS = 60
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
each_start_method = pytest.mark.parametrize("uses_fork", [True, False], ids=["forked", "spawned"])


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def run_in_pool(function, tasks, uses_fork=True):
    """Returns the results of `function` for `tasks`, in completion order."""

    @dataclass
    class StubStage:
        def run_task(self, task):
            return function(task)

    pool = PoolExecutor(WorkerConfig(2, 1, uses_fork), "run")
    with pool.start_workers(TIMEOUT_SECONDS):
        results = pool.run_tasks(StubStage(), [IndexedTask(*pair) for pair in enumerate(tasks)])
        return [result.value for result in results]


def make_process_task(action, marker):
    """Returns a task that calls `action` in a process, or waits for `marker` in a thread."""
    launcher = os.getpid()

    def run_task(_):
        while os.getpid() == launcher and not marker.exists():
            time.sleep(0.02)
        if os.getpid() != launcher:
            marker.touch()
            action()
        return os.getpid()

    return run_task


@each_start_method
def test_worker_process_exits_after_shutdown(tmp_path, uses_fork):
    pids = set(run_in_pool(make_process_task(int, tmp_path / "marker"), range(2), uses_fork))
    (worker,) = pids - {os.getpid()}
    assert not psutil.pid_exists(worker)


def test_slow_task_does_not_block_other_tasks(tmp_path):
    def run_task(index):
        (tmp_path / str(index)).touch()
        if not index:
            wait_until(lambda: len(os.listdir(tmp_path)) == 9)
        return index

    assert sorted(run_in_pool(run_task, range(9))) == list(range(9))


def test_worker_process_reports_progress(tmp_path):
    PROGRESS_BY_RUN["run"] = progress = Progress()
    progress.start_phase("converting", 10)

    def report_progress():
        get_progress("run").add_completed(7)
        time.sleep(1)

    run_in_pool(make_process_task(report_progress, tmp_path / "marker"), range(2))
    assert progress.phase.done == 7


def raise_storage_error():
    raise StorageError("the disk is full", "free some")


def kill_process():
    os.kill(os.getpid(), signal.SIGKILL)


def kill_during_send():
    def send_half(self, data):
        os.write(self.fileno(), (1000).to_bytes(4, "big") + b"half")
        kill_process()

    connection.Connection._send_bytes = send_half


@pytest.mark.parametrize(
    ("action", "error", "text"),
    [
        (raise_storage_error, StorageError, "disk is full"),
        (kill_process, WorkerError, "killed or crashed"),
        (kill_during_send, WorkerError, "killed or crashed"),
    ],
)
def test_worker_process_failure_is_raised(tmp_path, action, error, text):
    start_time = time.monotonic()
    with pytest.raises(error, match=text):
        run_in_pool(make_process_task(lambda: action(), tmp_path / "marker"), range(2))
    assert time.monotonic() - start_time < TIMEOUT_SECONDS


@pytest.mark.parametrize(
    ("owns_process", "map", "uses_stores", "megabytes", "expected"),
    [
        (True, None, False, 1, (0, True)),
        (True, None, False, 40, (2, True)),
        (True, None, False, 4000, (7, True)),
        (True, "m:f", False, 40, (2, False)),
        (True, "m:f", False, 4000, (3, False)),
        (False, "m:f", False, 4000, (0, False)),
        (True, None, True, 4000, (7, False)),
        (False, None, False, 40, (0, False)),
        (False, None, False, 4000, (7, False)),
    ],
)
def test_process_count_and_start_method_depend_on_job(
    monkeypatch, owns_process, map, uses_stores, megabytes, expected
):
    monkeypatch.setattr(worker_config, "owns_process", owns_process)
    monkeypatch.setattr(worker_config, "get_usable_memory", lambda: 10 << 30)
    monkeypatch.setattr(worker_config, "get_peak_memory", lambda: 2 << 30)
    config = configure_workers(8, bool(map), "beam", uses_stores, megabytes << 20)
    assert (config.process_count, config.uses_fork) == expected


# No `if __name__ == "__main__"`, as in many scripts. The launcher's thread waits for the process.
SCRIPT = """
import os, pathlib, sys, time
from tfrecast.pipelines import convert
from tfrecast.pipelines.launch import worker_config
from tfrecast.sizes import ACTIVE_SIZES, Sizes

root, launcher, hangs = pathlib.Path(sys.argv[1]), os.getpid(), len(sys.argv) > 2
print("started")

def await_worker(batch):
    if len(batch) and os.getpid() != launcher:
        (root / f"worker-{os.getpid()}").touch()
    while len(batch) and (hangs or not list(root.glob("worker-*"))):
        time.sleep(0.02)
    return batch

worker_config._BYTES_PER_FORK, worker_config.owns_process = 1, True
ACTIVE_SIZES.set(Sizes(bundle=1000))
convert(root / "data", root / "out", root / "schema.yaml", map=await_worker, direct_num_workers=2)
"""


@pytest.fixture
def script(tmp_path, schema_file):
    write_dataset(tmp_path / "data", [40, 40, 40])
    (tmp_path / "job.py").write_text(SCRIPT)
    return [sys.executable, tmp_path / "job.py", tmp_path]


def test_workers_do_not_rerun_calling_script(script, tmp_path):
    result = subprocess.run(script, capture_output=True, text=True, timeout=2 * TIMEOUT_SECONDS)
    assert (result.returncode, result.stdout, result.stderr) == (0, "started\n", "")
    assert [index for shard in read_parquet_ids(tmp_path / "out") for index in shard] == list(
        range(120)
    )


def test_workers_exit_when_launcher_is_killed(script, tmp_path):
    with subprocess.Popen([*script, "hang"], stderr=subprocess.DEVNULL) as launcher:
        try:
            wait_until(lambda: list(Path(tmp_path).glob("worker-*")))
            children = psutil.Process(launcher.pid).children(recursive=True)
        finally:
            launcher.kill()
    assert children
    wait_until(lambda: not any(map(is_running, children)))


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
