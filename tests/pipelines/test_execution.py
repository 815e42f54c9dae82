"""`execute_pipeline` on the local runner: shutdown, and restoration of process settings."""

import logging
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import apache_beam as beam
import pytest
from apache_beam.io.filesystems import FileSystems
from apache_beam.runners.portability.fn_api_runner import worker_handlers

from tfrecast.conversion.stage import IndexedTask
from tfrecast.errors import WorkerError
from tfrecast.pipelines.launch import execution
from tfrecast.pipelines.launch.runners import Runner
from tfrecast.pipelines.launch.worker_config import WorkerConfig
from tfrecast.pipelines.launch.worker_pool import PoolExecutor
from tfrecast.transforms.beam_internals import get_file_system_options

TIMEOUT_SECONDS = 60


def run_pipeline(run_task, *flags, next_stage=lambda _: None, stop_workers=lambda: None):
    """Calls `run_task` with 0 and 1 on two threads, then `next_stage` in a later stage."""
    # Beam pickles functions, so the copies look up the originals in `sys.modules`.
    name = f"functions_{id(run_task)}"
    sys.modules[name] = run_task, next_stage
    pool = PoolExecutor(WorkerConfig(2), name)

    def run_both_tasks(_):
        stage = SimpleNamespace(run_task=sys.modules[name][0])
        return 0, list(pool.run_tasks(stage, [IndexedTask(index, index) for index in (0, 1)]))

    transform = (
        beam.Create([None], reshuffle=False)
        | beam.Map(run_both_tasks)
        | "gather" >> beam.GroupByKey()
        | beam.Map(lambda group: sys.modules[name][1](group))
    )
    try:
        execution.execute_pipeline(
            transform, Runner.from_flags("convert", list(flags)), [], stop_workers, pool
        )
    finally:
        del sys.modules[name]


@pytest.mark.parametrize(
    "flag",
    [
        "--direct_running_mode=multi_processing",
        "--direct_running_mode=multi_threading",
        "--runner=BundleBasedDirectRunner",
        "--runner=TestDirectRunner",
        "--runner=InteractiveRunner",
        "--runner=PythonRPCDirectRunner",
        "--runner=apache_beam.runners.direct.direct_runner.SwitchingDirectRunner",
        "--runner=fnapi",
    ],
)
def test_no_local_mode_starts_a_server(monkeypatch, flag):
    assert Runner.from_flags("convert", [flag]).is_local
    monkeypatch.setattr(worker_handlers.GrpcServer, "__init__", lambda *_: pytest.fail("a server"))
    barrier, pids = threading.Barrier(2, timeout=TIMEOUT_SECONDS), []
    run_pipeline(lambda _: (barrier.wait(), pids.append(os.getpid())), flag)
    assert pids == [os.getpid()] * 2


@pytest.mark.parametrize("failing_index", [0, 1])
def test_failure_stops_and_waits_for_other_worker(failing_index):
    barrier, stopped, results = threading.Barrier(2), threading.Event(), []

    def run_task(index):
        barrier.wait(TIMEOUT_SECONDS)
        if index == failing_index:
            raise ValueError("the first failure")
        was_stopped = stopped.wait(TIMEOUT_SECONDS)
        time.sleep(0.3)
        results.append(was_stopped)
        raise ValueError("a consequence")

    with pytest.raises(WorkerError, match="the first failure"):
        run_pipeline(run_task, stop_workers=stopped.set)
    assert results == [True]


def test_repeated_interrupts_wait_for_the_workers_and_start_no_stage():
    barrier, stopped, results = threading.Barrier(2), threading.Event(), []

    def run_task(index):
        barrier.wait(TIMEOUT_SECONDS)
        for _ in range(3 * index):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            stopped.wait(TIMEOUT_SECONDS)
            time.sleep(0.1)
        results.append(index)

    with pytest.raises(KeyboardInterrupt):
        run_pipeline(run_task, next_stage=results.append, stop_workers=stopped.set)
    assert sorted(results) == [0, 1]


def test_waiting_for_blocked_worker_times_out(monkeypatch):
    monkeypatch.setattr(execution, "_LOCAL_TIMEOUT_SECONDS", 0.1)
    released, results = threading.Event(), []
    with pytest.raises(WorkerError, match="ZeroDivisionError"):
        run_pipeline(
            lambda index: 1 / 0 if index else results.append(released.wait(TIMEOUT_SECONDS))
        )
    assert results == []
    released.set()


def get_process_settings():
    hooks = threading.excepthook, signal.getsignal(signal.SIGINT), list(logging.root.handlers)
    return sys.getswitchinterval(), hooks, get_file_system_options()


def test_overlapping_runs_share_and_restore_process_settings(monkeypatch):
    monkeypatch.setattr(FileSystems, "_pipeline_options", {"chosen": "by the program"})
    before, threads, intervals = get_process_settings(), set(threading.enumerate()), []
    first_started, second_started = threading.Event(), threading.Event()

    def run_first_task(_):
        first_started.set()
        second_started.wait(TIMEOUT_SECONDS)

    def run_second_task(_):
        second_started.set()
        first.result(TIMEOUT_SECONDS)
        intervals.append(sys.getswitchinterval())

    with ThreadPoolExecutor() as pool:
        first = pool.submit(run_pipeline, run_first_task)
        first_started.wait(TIMEOUT_SECONDS)
        run_pipeline(run_second_task)
    assert max(intervals) < before[0]
    assert get_process_settings() == before
    for thread in set(threading.enumerate()) - threads:
        thread.join(1)
        assert not thread.is_alive()
