import json

import pytest
from distributed import Client

from support.blocked_run import BlockedRun
from support.datasets import read_files, write_dataset
from support.processes import (
    TFRECAST_COMMAND,
    TIMEOUT_SECONDS,
    filter_messages,
    get_listening_hosts,
    has_exited,
    run_command,
)
from tfrecast.pipelines.launch.beam_options import format_flags
from tfrecast.sizes import Sizes

ONE_BUNDLE_PER_FILE = Sizes(bundle=10_000_000)
SHUFFLED = {"num_shards": 5, "shuffle_seed": 7}


@pytest.mark.parametrize(
    "options",
    [{}, {"num_shards": 4}, SHUFFLED, {"format": "tfrecord", "shard_size": "8MB"}],
    ids=["default", "sharded", "shuffled", "sized tfrecords"],
)
def test_output_matches_local_run(
    cli, dask, wide_dataset, schema_file, local_output, tmp_path, options
):
    arguments = "--input", wide_dataset, "--schema", schema_file, "--output", tmp_path / "out"
    result = cli(
        "convert", *arguments, *format_flags(options), *dask.flags, sizes=ONE_BUNDLE_PER_FILE
    )
    assert result.code == 0, result.err
    assert read_files(tmp_path / "out") == local_output(
        wide_dataset, sizes=ONE_BUNDLE_PER_FILE, **options
    )
    assert dask.get_worker_pids("ConvertBundles") == {worker.pid for worker in dask.workers}


def test_cluster_listens_only_on_loopback(dask):
    for process in (dask.scheduler, *dask.workers):
        assert set(get_listening_hosts(process)) == {"127.0.0.1"}


@pytest.mark.parametrize("stage_name", ["ConvertBundles", "WriteShards", "CommitOutput"])
def test_killed_worker_loses_and_duplicates_no_records(
    cli, dask, wide_dataset, schema_file, local_output, tmp_path, stage_name
):
    dask.kill_worker_after(stage_name)
    arguments = "--input", wide_dataset, "--schema", schema_file, "--output", tmp_path / "out"
    result = cli(
        "convert", *arguments, *format_flags(SHUFFLED), *dask.flags, sizes=ONE_BUNDLE_PER_FILE
    )
    assert result.code == 0, result.err
    assert sum(map(has_exited, dask.workers)) == 1
    assert read_files(tmp_path / "out") == local_output(
        wide_dataset, sizes=ONE_BUNDLE_PER_FILE, **SHUFFLED
    )
    assert set(read_files(tmp_path / "out.meta")) == {"pieces.ledger", "report.json", "schema.yaml"}


def test_validate_matches_local_run(cli, dask, invalid_dataset, schema_file, tmp_path):
    arguments = "validate", "--input", invalid_dataset, "--schema", schema_file, "--json"
    local, remote = (
        cli(*arguments),
        cli(*arguments, *dask.flags, "--temp_location", tmp_path / "temp"),
    )
    assert remote.code == local.code == 1
    for field in ("records_read", "violations", "error"):
        assert json.loads(remote.out)[field] == json.loads(local.out)[field]
    assert read_files(tmp_path / "temp") == {}


def test_statistics_and_drift_check_match_local_run(cli, dask, schema_file, tmp_path):
    arguments = "--input", write_dataset(tmp_path / "in", [50, 50]), "--schema", schema_file
    local = cli("stats", *arguments, "--json").out
    assert (
        cli("stats", *arguments, "--json", *dask.flags, "--temp_location", tmp_path / "t").out
        == local
    )
    arguments += "--output", tmp_path / "out", "--overwrite", "--max_drift", 0.1
    assert cli("convert", *arguments).code == 0
    failed = cli("convert", *arguments, "--add", "id=id * 0", *dask.flags)
    assert failed.code == 1 and '"id": distance 1' in failed.err
    assert (tmp_path / "out.meta" / "stats.json").read_text() == local


def test_infer_matches_local_run(cli, dask, wide_dataset, tmp_path):
    arguments = "infer", "--input", wide_dataset
    remote = cli(*arguments, *dask.flags, "--temp_location", tmp_path)
    assert remote.code == 0, remote.err
    assert remote.out == cli(*arguments).out


def test_data_error_message_matches_local_run(dask, invalid_dataset, schema_file, tmp_path):
    # The paths are relative, and the workers are in another directory.
    arguments = *TFRECAST_COMMAND, "--input=invalid", "--schema=schema.yaml", "--output=out"
    remote, local = (
        run_command(*arguments, *dask.flags, cwd=tmp_path),
        run_command(*arguments, cwd=tmp_path),
    )
    assert remote.returncode == local.returncode == 1
    assert filter_messages(remote.stderr) == filter_messages(local.stderr)
    assert "b, record 3" in remote.stderr


@pytest.mark.parametrize("flag", ["--dask_npartitions=2", "--dask_partition_size=3"])
def test_dask_partition_flags_are_accepted(cli, dask, wide_dataset, schema_file, tmp_path, flag):
    arguments = "--input", wide_dataset, "--schema", schema_file, "--temp_location", tmp_path
    result = cli("validate", *arguments, *dask.flags, flag)
    assert result.code == 0, result.err


def test_error_names_missing_flag(cli, dask, invalid_dataset, schema_file):
    arguments = "validate", "--input", invalid_dataset, "--schema", schema_file
    for flags, missing in (
        (dask.flags, "--temp_location"),
        (["--runner=DaskRunner"], "--dask_client_address"),
    ):
        result = cli(*arguments, *flags)
        assert result.code == 2
        assert missing in result.err


def test_sigterm_cancels_job(dask, tmp_path):
    blocked_run = BlockedRun(tmp_path)
    with blocked_run.start_run(f"--output={tmp_path}/out", *dask.flags) as launcher:
        launcher.terminate()
        assert launcher.wait(TIMEOUT_SECONDS) == 130
        with Client(dask.address, set_as_default=False) as client:
            assert not any(client.processing().values())
    assert "cancelled the job" in blocked_run.log.read_text()
    assert not list(tmp_path.glob("out*"))


def test_running_job_holds_lock_on_store(cli, dask, s3, tmp_path):
    blocked_run, output = BlockedRun(tmp_path), (f"--output={s3.get_url('out')}", *s3.flags)
    with blocked_run.start_run(*output, *dask.flags) as launcher:
        assert cli("convert", *blocked_run.flags, *output).code == 3
        blocked_run.unblock_run()
        assert launcher.wait(TIMEOUT_SECONDS) == 0
    assert s3.list_names("out.meta/staging") == []
