"""A job on a cluster, which outlives its launcher unless it is cancelled."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING

from tfrecast.pipelines.launch.runners import Runner

if TYPE_CHECKING:
    from apache_beam.runners.dask.dask_runner import DaskRunnerResult
    from apache_beam.runners.runner import PipelineResult

# Less than the 30 seconds that Kubernetes leaves between SIGTERM and SIGKILL.
_CANCEL_TIMEOUT_SECONDS = 20
_DASK_POLL_SECONDS = 2


class ClusterJob:
    """One thread calls `run_job`, and another may call `cancel_job`."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._submission: Future[PipelineResult | None] = Future()
        self._name = "the job"

    def run_job(self, submit: Callable[[], PipelineResult]) -> None:
        from tfrecast.transforms.beam_internals import get_job_id

        if not self._submission.set_running_or_notify_cancel():
            return
        result = None
        try:
            result = submit()
            if not self._runner.is_submit_only and (job_id := get_job_id(result)):
                self._name = f"job {job_id}"
                # Airflow's operator parses this message, and then polls the job itself.
                self._runner.notify_user(f"Submitted job: {job_id}")
        finally:
            self._submission.set_result(None if self._runner.is_submit_only else result)
        if self._runner.name == "dask":
            _wait_for_dask(result)
        elif not self._runner.is_submit_only:
            result.wait_until_finish()

    def cancel_job(self) -> str | None:
        """Requests cancellation. Returns a note for the user, or None if no job was submitted."""
        if self._submission.cancel():
            return None
        outcome: Future[bool] = Future()
        # Beam's request has no timeout.
        threading.Thread(target=self._request_cancellation, args=(outcome,), daemon=True).start()
        try:
            return f"cancelled {self._name}" if outcome.result(_CANCEL_TIMEOUT_SECONDS) else None
        except Exception as error:
            cause = self._runner.stores.redact_text(str(error)).partition("\n")[0] or "timed out"
            return f"could not cancel {self._name} ({cause}); cancel it on the cluster"

    def _request_cancellation(self, outcome: Future[bool]) -> None:
        try:
            if result := self._submission.result():
                result.cancel()
            outcome.set_result(result is not None)
        except Exception as error:
            outcome.set_exception(error)


def _wait_for_dask(result: DaskRunnerResult) -> None:
    """Submits no-op tasks: after a worker dies, an idle Dask cluster leaves its tasks queued."""
    from distributed import wait

    try:
        while not all(future.done() for future in result.futures):
            try:
                wait(result.futures, _DASK_POLL_SECONDS)
            except TimeoutError:
                result.client.submit(int, pure=False)
        result.wait_until_finish()
    finally:
        result.client.close()
