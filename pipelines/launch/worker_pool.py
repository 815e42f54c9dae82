"""The workers of a local run: a thread of the launcher, and a process for each further core.

Beam's record reader and our own Python hold the GIL, so threads alone would share one core.
"""

import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from queue import Empty, PriorityQueue, SimpleQueue
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from tfrecast.conversion.stage import AnyStage, IndexedTask, LoopExecutor, TaskResult, execute_task
from tfrecast.pipelines.launch.worker_config import WorkerConfig

if TYPE_CHECKING:
    from tfrecast.pipelines.launch.process_pool import ProcessPool

_POLL_SECONDS = 0.2
# Worker kinds, by priority. An idle thread is preferred, since it needs no pickled task.
_THREAD, _PROCESS = 0, 1


class PoolExecutor(LoopExecutor):
    """Dispatches each task to an idle worker."""

    def __init__(self, config: WorkerConfig, run_id: str) -> None:
        self._config, self._run_id = config, run_id
        self._threads = ThreadPoolExecutor(config.worker_count, "tfrecast-worker")
        self._idle_workers: PriorityQueue[int] = PriorityQueue()
        self._tasks: list[Future[TaskResult]] = []
        self._processes: ProcessPool | None = None
        self._is_cancelled = False
        _POOLS[run_id] = self

    def __reduce__(self) -> tuple[Callable[[str], PoolExecutor], tuple[str]]:
        # Beam pickles every DoFn, even to run it in this process.
        return _get_pool, (self._run_id,)

    @contextmanager
    def start_workers(self, shutdown_timeout_seconds: float) -> Iterator[None]:
        """On exit, waits `shutdown_timeout_seconds` for running tasks, then kills the workers."""
        try:
            self._spawn_workers()
            yield
        finally:
            self._stop_workers(shutdown_timeout_seconds)

    def _spawn_workers(self) -> None:
        worker_count, process_count = self._config.worker_count, self._config.process_count
        # A daemon, such as Celery's worker, may have no children. Some sandboxes lack semaphores.
        if process_count and not multiprocessing.current_process().daemon:
            from tfrecast.pipelines.launch.process_pool import ProcessPool

            with suppress(OSError, NotImplementedError):
                self._processes = ProcessPool(
                    self._config, self._run_id, lambda: self._idle_workers.put(_PROCESS)
                )
        for _ in range(worker_count - process_count if self._processes else worker_count):
            self._idle_workers.put(_THREAD)

    def run_tasks(self, stage: AnyStage, tasks: list[IndexedTask]) -> Iterator[TaskResult]:
        """Yields results in completion order. Raises the first failure while others still run."""
        run_in_process = self._processes.make_task_runner(stage) if self._processes else None
        finished: SimpleQueue[Future[TaskResult]] = SimpleQueue()

        def dispatch_task(task: IndexedTask) -> TaskResult:
            kind = self._idle_workers.get()
            try:
                self._check_running()
                if kind == _PROCESS and run_in_process:
                    return run_in_process(task)
                return execute_task(stage, task)
            finally:
                self._idle_workers.put(kind)

        self._tasks = [self._threads.submit(dispatch_task, task) for task in tasks]
        for task in self._tasks:
            task.add_done_callback(finished.put)
        for _ in self._tasks:
            yield self._wait_for_task(finished).result()
        self._check_running()

    def cancel_tasks(self) -> None:
        """Prevents further tasks from starting, and `run_tasks` from completing."""
        self._is_cancelled = True

    def _check_running(self) -> None:
        if self._is_cancelled:
            raise CancelledError

    def _wait_for_task(self, finished: SimpleQueue[Future[TaskResult]]) -> Future[TaskResult]:
        while True:
            self._check_running()
            if self._processes:
                self._processes.poll_workers()
            with suppress(Empty):
                return finished.get(timeout=_POLL_SECONDS)

    def _stop_workers(self, timeout_seconds: float) -> None:
        self.cancel_tasks()
        self._threads.shutdown(wait=False, cancel_futures=True)
        # Unblocks the tasks that are waiting for a process to start.
        self._idle_workers.put(_THREAD)
        if self._processes and self._processes.has_dead_worker():
            self._processes.kill_workers()
        pending = wait([task for task in self._tasks if not task.done()], timeout_seconds).not_done
        if self._processes:
            self._processes.kill_workers()
        self._threads.shutdown(wait=not pending)


_POOLS: WeakValueDictionary[str, PoolExecutor] = WeakValueDictionary()


def _get_pool(run_id: str) -> PoolExecutor:
    return _POOLS[run_id]
