"""Job submission and cancellation, with a mock of Dataflow's pipeline result."""

import os
import signal
import threading
from unittest import mock

import pytest

from tfrecast.pipelines.launch import cluster_job, execution
from tfrecast.pipelines.launch.runners import Runner

JOB_ID = "2027-01-04_10_00_00-123"
TIMEOUT_SECONDS = 60


def send_sigint():
    os.kill(os.getpid(), signal.SIGINT)


@pytest.fixture
def result():
    """A job that receives SIGINT while it runs, and ends when it is cancelled."""
    result, cancelled = mock.Mock(["job_id", "cancel", "wait_until_finish"]), threading.Event()
    result.job_id.return_value = JOB_ID
    result.cancel.side_effect = cancelled.set
    result.wait_until_finish.side_effect = lambda: (send_sigint(), cancelled.wait(TIMEOUT_SECONDS))
    yield result
    cancelled.set()


def run_launcher(submit, *flags, stop_workers=lambda: None):
    """Returns the launcher's messages, followed by the notes of a `KeyboardInterrupt`."""
    messages = []
    runner = Runner(["--runner=DataflowRunner", *flags], messages.append)
    with mock.patch.object(Runner, "build_pipeline", return_value=mock.MagicMock(run=submit)):
        try:
            execution.execute_pipeline(mock.MagicMock(), runner, [], stop_workers)
        except KeyboardInterrupt as interrupt:
            messages += ["interrupted", *getattr(interrupt, "__notes__", ())]
    return messages


def test_interrupt_cancels_job(result):
    messages = run_launcher(lambda: result)
    assert messages == [f"Submitted job: {JOB_ID}", "interrupted", f"cancelled job {JOB_ID}"]
    result.cancel.assert_called_once_with()


def test_interrupt_during_submission_cancels_job(result):
    stopped = threading.Event()

    def submit():
        send_sigint()
        stopped.wait(TIMEOUT_SECONDS)
        return result

    result.wait_until_finish.side_effect = None
    assert run_launcher(submit, stop_workers=stopped.set)[-1] == f"cancelled job {JOB_ID}"


@pytest.mark.parametrize("cause", ["permission denied", "timed out"])
def test_failed_cancellation_is_reported(result, monkeypatch, cause):
    monkeypatch.setattr(cluster_job, "_CANCEL_TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr(execution, "_CLUSTER_TIMEOUT_SECONDS", 0)
    hang = lambda: threading.Event().wait(1)  # noqa: E731
    result.cancel.side_effect = hang if cause == "timed out" else OSError(cause)
    note = f"could not cancel job {JOB_ID} ({cause}); cancel it on the cluster"
    assert run_launcher(lambda: result)[-1] == note


def test_finished_job_is_not_cancelled(result):
    result.wait_until_finish.side_effect = None
    assert run_launcher(lambda: result) == [f"Submitted job: {JOB_ID}"]
    result.cancel.assert_not_called()


def test_template_launch_neither_reports_nor_waits_for_job(result):
    assert run_launcher(lambda: result, "--template_location=gs://bkt/job") == []
    assert result.mock_calls == []
