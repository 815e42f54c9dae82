"""Worker processes in a `ProcessPoolExecutor`. They exit when the launcher exits or dies."""

import multiprocessing
import os
import pickle
import signal
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from multiprocessing import connection
from typing import Any

import cloudpickle

from tfrecast.conversion.stage import AnyStage, IndexedTask, TaskResult, execute_task
from tfrecast.errors import WorkerError
from tfrecast.pipelines.launch.process_settings import preserve_root_logger, reduce_switch_interval
from tfrecast.pipelines.launch.worker_config import WorkerConfig
from tfrecast.progress import PROGRESS_BY_RUN, Progress, get_progress

_PROGRESS_INTERVAL_SECONDS = 0.2
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class ProcessPool:
    def __init__(self, config: WorkerConfig, run_id: str, on_ready: Callable[[], None]) -> None:
        """Calls `on_ready` once for each process, after it has imported `config.imports`."""
        self._run_id, self._stage_id = run_id, ""
        # Workers send progress through this pipe, and exit when it closes. Their end stays open
        # here too, so the pipe does not break when the last worker dies.
        self._connection, self._worker_connection = multiprocessing.Pipe()
        inherited_pipe = self._connection if config.uses_fork else None
        arguments = self._worker_connection, inherited_pipe, run_id, config.imports
        count, context = config.process_count, _get_context(config)
        self._pool = ProcessPoolExecutor(count, context, _initialize_worker, arguments)
        # A worker inherits the mask, so these signals stay pending until it installs its handlers.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        try:
            for _ in range(config.process_count):
                self._pool.submit(int).add_done_callback(lambda _: on_ready())
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        # The executor has no public API for its processes' sentinels or its result queue.
        self._children = list(self._pool._processes.values())
        self._results: Any = self._pool._result_queue

    def make_task_runner(self, stage: AnyStage) -> Callable[[IndexedTask], TaskResult]:
        self._stage_id = uuid.uuid4().hex
        payload = self._stage_id, cloudpickle.dumps(stage)

        def submit_task(task: IndexedTask) -> TaskResult:
            try:
                return self._pool.submit(_run_task, *payload, task).result()
            except BrokenProcessPool:
                raise _make_crash_error() from None

        return submit_task

    def has_dead_worker(self) -> bool:
        """The executor itself hangs if a worker dies while it is sending a result."""
        return bool(connection.wait([child.sentinel for child in self._children], 0))

    def poll_workers(self) -> None:
        """Receives the workers' progress. Raises `WorkerError` if a worker has died."""
        if self.has_dead_worker():
            raise _make_crash_error()
        while self._connection.poll():
            stage_id, amount = self._connection.recv()
            if stage_id == self._stage_id:
                get_progress(self._run_id).add_completed(amount)

    def kill_workers(self) -> None:
        # The executor's `kill_workers` fails for loky's processes, whose `Popen` has no `kill`.
        for child in self._children:
            with suppress(ProcessLookupError):
                if child.pid and child.is_alive():
                    os.kill(child.pid, signal.SIGKILL)
            child.join()
        self._results._writer.close()
        self._pool.shutdown(wait=False)


def _make_crash_error() -> WorkerError:
    message = "a worker process was killed or crashed; the usual cause is too little memory"
    return WorkerError(message, "run again, with more memory or a lower --direct_num_workers")


def _get_context(config: WorkerConfig) -> Any:
    if config.uses_fork:
        return multiprocessing.get_context("fork")
    # The standard library's spawn method would run the calling script again.
    from loky.backend import get_context

    return get_context("loky")


# The remaining code runs in worker processes.


class _ProgressBuffer(Progress):
    """Accumulates the progress of one stage until it is sent to the launcher."""

    stage: AnyStage
    stage_id, _unsent = "", 0

    def add_completed(self, amount: int) -> None:
        with self._lock:
            self._unsent += amount

    def take_progress(self) -> tuple[str, int]:
        with self._lock:
            amount, self._unsent = self._unsent, 0
            return self.stage_id, amount


_progress = _ProgressBuffer()


def _initialize_worker(
    pipe: connection.Connection,
    inherited_pipe: connection.Connection | None,
    run_id: str,
    imports: tuple[str, ...],
) -> None:
    # A terminal sends SIGINT to the process group, and only the launcher should handle it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
    if inherited_pipe:
        inherited_pipe.close()
    PROGRESS_BY_RUN[run_id] = _progress
    threading.Thread(target=_send_progress, args=(pipe,), daemon=True).start()
    with preserve_root_logger():
        for module in imports:
            __import__(module)


def _send_progress(pipe: connection.Connection) -> None:
    with suppress(OSError):
        while not pipe.poll(_PROGRESS_INTERVAL_SECONDS):
            if (progress := _progress.take_progress())[1]:
                pipe.send(progress)
    os._exit(1)


def _run_task(stage_id: str, stage: bytes, task: IndexedTask) -> TaskResult:
    if stage_id != _progress.stage_id:
        _progress.take_progress()
        _progress.stage_id, _progress.stage = stage_id, pickle.loads(stage)
    # Storage requests run on threads, concurrently with the task.
    with reduce_switch_interval():
        return execute_task(_progress.stage, task)
