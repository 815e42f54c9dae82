"""The job API that Flink and Spark use, served by Beam's own job service."""

import re
import signal
import sys

import grpc
import pytest
from apache_beam.portability.api import beam_job_api_pb2, beam_job_api_pb2_grpc

from support.blocked_run import BlockedRun
from support.datasets import read_files
from support.processes import (
    TFRECAST_COMMAND,
    TIMEOUT_SECONDS,
    check_command,
    filter_messages,
    run_command,
    start_process,
    wait_until,
)


@pytest.fixture(scope="module")
def portable_flags(tmp_path_factory):
    directory = tmp_path_factory.mktemp("job-service")
    port_file = directory / "port"
    command = sys.executable, "-m", "apache_beam.runners.portability.local_job_service_main"
    options = f"--port_file={port_file}", f"--staging_dir={directory}"
    with start_process(*command, *options, log=directory / "log"):
        wait_until(port_file.exists)
        endpoint = f"--job_endpoint=localhost:{port_file.read_text()}"
        yield "--runner=PortableRunner", endpoint, "--environment_type=LOOPBACK"


def test_output_matches_local_run(
    portable_flags, wide_dataset, schema_file, local_output, tmp_path
):
    arguments = "--input", wide_dataset, "--schema", schema_file, "--output", tmp_path / "out"
    result = check_command(
        *TFRECAST_COMMAND, *arguments, "--num_shards=5", "--shuffle_seed=7", *portable_flags
    )
    assert read_files(tmp_path / "out") == local_output(wide_dataset, num_shards=5, shuffle_seed=7)
    assert "Traceback" not in result.stderr


def test_data_error_message_matches_local_run(
    portable_flags, invalid_dataset, schema_file, tmp_path
):
    arguments = (
        *TFRECAST_COMMAND,
        "--input",
        invalid_dataset,
        "--schema",
        schema_file,
        "--output",
        tmp_path / "o",
    )
    remote, local = run_command(*arguments, *portable_flags), run_command(*arguments)
    assert remote.returncode == local.returncode == 1
    assert filter_messages(remote.stderr) == filter_messages(local.stderr)


def test_infer_matches_local_run(cli, portable_flags, wide_dataset, tmp_path):
    arguments = "infer", "--input", wide_dataset
    remote = check_command(
        *TFRECAST_COMMAND, *arguments, *portable_flags, "--temp_location", tmp_path
    )
    assert remote.stdout == cli(*arguments).out


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_cancels_job(portable_flags, tmp_path, signal_number):
    blocked_run = BlockedRun(tmp_path)
    with (
        blocked_run.start_run(f"--output={tmp_path}/out", *portable_flags) as launcher,
        grpc.insecure_channel(portable_flags[1].partition("=")[2]) as channel,
    ):
        job_id = wait_until(
            lambda: re.search("Submitted job: (.+)\n", blocked_run.log.read_text())
        )[1]
        request = beam_job_api_pb2.GetJobStateRequest(job_id=job_id)
        states = beam_job_api_pb2_grpc.JobServiceStub(channel).GetStateStream(request)
        launcher.send_signal(signal_number)
        assert launcher.wait(TIMEOUT_SECONDS) == 130
        assert list(states)[-1].state == beam_job_api_pb2.JobState.CANCELLED
    assert f"cancelled job {job_id}" in blocked_run.log.read_text()
    assert not list(tmp_path.glob("out*"))
