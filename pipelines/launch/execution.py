"""Runs one pipeline to completion, and translates runner exceptions to `TfrecastError`."""

import contextlib
import threading
from collections.abc import Callable
from queue import SimpleQueue
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from tfrecast.errors import TfrecastError, WorkerError
from tfrecast.interrupts import run_uninterrupted
from tfrecast.pipelines.launch.cluster_job import ClusterJob
from tfrecast.pipelines.launch.process_settings import (
    preserve_root_logger,
    reduce_switch_interval,
    suppress_tracebacks,
)
from tfrecast.pipelines.launch.runners import Runner
from tfrecast.pipelines.launch.worker_pool import PoolExecutor
from tfrecast.transforms.graph import extract_error

if TYPE_CHECKING:
    from apache_beam import PTransform

# How long a stopped run may take to exit. Local tasks stop within one block, so only a blocked read
# times out. A cluster may take minutes to report its workers' results.
_LOCAL_TIMEOUT_SECONDS = 120
_CLUSTER_TIMEOUT_SECONDS = 3


def execute_pipeline(
    transform: PTransform,
    runner: Runner,
    paths: list[str],
    stop_workers: Callable[[], None],
    pool: PoolExecutor | None = None,
) -> None:
    """Runs `transform` on workers that access `paths`. Calls `stop_workers` on failure or Ctrl-C.

    Local workers have stopped when this returns or raises, even after repeated interrupts.
    """
    execution = _Execution(transform, runner, paths)
    failure = run_uninterrupted(
        lambda: execution.supervise_pipeline(stop_workers, pool), execution.outcomes.put
    )
    if failure is None:
        return
    if isinstance(failure, TfrecastError) or not isinstance(failure, Exception):
        raise failure
    error = extract_error(failure) or _make_worker_error(failure, runner)
    raise error from runner.stores.get_safe_cause(failure)


class _Execution:
    """Runs the pipeline on a separate thread, so that the supervising thread can stop it."""

    def __init__(self, transform: PTransform, runner: Runner, paths: list[str]) -> None:
        self._transform, self._runner, self._paths = transform, runner, paths
        self._job = ClusterJob(runner)
        # Only the first outcome is used: a failure, an interrupt, or None for success.
        self.outcomes: SimpleQueue[BaseException | None] = SimpleQueue()

    def supervise_pipeline(
        self, stop_workers: Callable[[], None], pool: PoolExecutor | None
    ) -> BaseException | None:
        is_local = self._runner.is_local
        with (
            TemporaryDirectory(prefix="tfrecast-", ignore_cleanup_errors=True) as directory,
            preserve_root_logger(),
            contextlib.nullcontext() if is_local else suppress_tracebacks(),
            reduce_switch_interval(),
            pool.start_workers(_LOCAL_TIMEOUT_SECONDS) if pool else contextlib.nullcontext(),
        ):
            thread = threading.Thread(
                target=self._run_pipeline, args=(directory,), name="tfrecast-pipeline", daemon=True
            )
            thread.start()
            failure = self.outcomes.get()
            try:
                if failure is not None:
                    if pool:
                        pool.cancel_tasks()
                    with contextlib.suppress(OSError):
                        stop_workers()
                    if not isinstance(failure, Exception) and (note := self._job.cancel_job()):
                        failure.add_note(note)
            finally:
                thread.join(_LOCAL_TIMEOUT_SECONDS if is_local else _CLUSTER_TIMEOUT_SECONDS)
        return failure

    def _run_pipeline(self, directory: str) -> None:
        try:
            pipeline = self._runner.build_pipeline(directory, self._paths)
            pipeline | "tfrecast" >> self._transform
            if self._runner.is_local:
                pipeline.run().wait_until_finish()
            else:
                self._job.run_job(pipeline.run)
        except BaseException as failure:
            self.outcomes.put(failure)
        else:
            self.outcomes.put(None)


def _make_worker_error(failure: BaseException, runner: Runner) -> WorkerError:
    lines = runner.stores.redact_text(str(failure)).strip().splitlines()
    cause = f"{type(failure).__name__}: {lines[-1].strip()[:500] if lines else ''}"
    hint = "check the workers' memory and logs, then run again; --verbose shows more"
    return WorkerError(f"the pipeline failed: {cause}", hint)
