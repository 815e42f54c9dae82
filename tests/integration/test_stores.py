"""Jobs on local disk and on each store, which must write the same bytes."""

import io
import json
import multiprocessing
import os
import signal
import time
from itertools import count

import pyarrow.parquet as pq
import pytest

from support.api import main
from support.conversions import SMALL_SIZES
from support.datasets import NUMBERED_SCHEMA, make_records, write_dataset
from support.processes import TIMEOUT_SECONDS
from support.records import frame_records
from support.servers import LocalBucket, make_error_response
from tfrecast.pipelines.launch.beam_options import format_flags

PARTITIONED_OPTIONS = {
    "add": "path=(id % 2) || '/%'",
    "partition_by": "path",
    "split": "a=1/2,b=1/2",
}


@pytest.fixture(params=["disk", "s3", "gcs", "azure"])
def location(request, tmp_path):
    is_disk = request.param == "disk"
    return LocalBucket(tmp_path / "disk") if is_disk else request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Under `SMALL_SIZES`, this dataset has several source bundles."""
    return write_dataset(tmp_path_factory.mktemp("data"), [150, 0, *[150] * 7])


def prepare_job(location, data):
    location.upload_directory(data, "in")
    location.write_object("schema.yaml", NUMBERED_SCHEMA.encode())
    paths = {"input": "in", "output": "out", "schema": "schema.yaml"}
    return (
        "convert",
        *(f"--{name}={location.get_url(key)}" for name, key in paths.items()),
        *location.flags,
    )


def run_convert(cli, *arguments):
    result = cli(*arguments, "--overwrite", "--json", sizes=SMALL_SIZES)
    assert result.code == 0, result.err
    return json.loads(result.out)


def test_each_write_strategy_overwrites_and_matches_local_run(cli, location, data, local_output):
    arguments = prepare_job(location, data)
    shuffled = {"num_shards": 2, "shuffle_seed": 1, "format": "tfrecord", "compression": "gzip"}
    for options in ({}, {"num_shards": 5}, PARTITIONED_OPTIONS, shuffled):
        run_convert(cli, *arguments, *format_flags(options))
        assert location.read_objects("out") == local_output(data, sizes=SMALL_SIZES, **options)
        assert location.list_names("out.meta") == ["pieces.ledger", "report.json", "schema.yaml"]
    assert cli(*arguments).code == 2
    assert cli("verify", location.get_url("out"), *location.flags).code == 0
    assert cli("diff", data, location.get_url("out"), *location.flags).code == 0


def test_dask_output_matches_local_run(cli, store, dask, data, local_output):
    run_convert(cli, *prepare_job(store, data), "--num_shards=2", "--shuffle_seed=1", *dask.flags)
    assert store.read_objects("out") == local_output(
        data, sizes=SMALL_SIZES, num_shards=2, shuffle_seed=1
    )


def test_invalid_record_fails_run_or_is_rejected(cli, store, invalid_dataset):
    arguments = prepare_job(store, invalid_dataset)
    failed = cli(*arguments)
    assert (failed.code, f"{store.get_url('in/b')}, record 3" in failed.err) == (1, True)
    assert store.list_names("out") == []
    assert json.loads(store.read_object("out.meta/failed/report.json"))["status"] == "failed"
    assert cli(*arguments, "--max_rejects=1").code == 0
    (rejects,) = store.read_objects("out.meta/rejects").values()
    assert pq.read_table(io.BytesIO(rejects))["record_index"].to_pylist() == [3]
    assert store.list_names("out.meta/failed") == []


def test_rebuild_reads_only_changed_files(cli, location, local_output, tmp_path):
    data = write_dataset(tmp_path / "data", [150] * 9)
    arguments = prepare_job(location, data)
    run_convert(cli, *arguments)
    assert run_convert(cli, *arguments)["unchanged"]
    last_file = max(data.iterdir())
    # The size is unchanged, so only the version reveals the change.
    last_file.write_bytes(frame_records(make_records(range(2200, 2350))))
    location.write_object(f"in/{last_file.name}", last_file.read_bytes())
    location.calls.clear()
    report = run_convert(cli, *arguments)
    assert report["records_read"] / 4 < report["records_reused"] < report["records_read"]
    downloads = [c.key for c in location.calls if "range" in c.headers or "x-ms-range" in c.headers]
    assert not [key for key in downloads if key.startswith("out/") or "/shard-" in key]
    assert location.read_objects("out") == local_output(data, sizes=SMALL_SIZES)


def run_until_killed(arguments, storage_type, method, marker):
    """Runs `arguments` in a fork, killed at the third `method` call with `marker` in its path."""
    original, calls = getattr(storage_type, method), count(1)

    def kill_or_call(self, *paths, **keywords):
        if marker in paths[-1] and next(calls) == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        return original(self, *paths, **keywords)

    def run_child_process():
        setattr(storage_type, method, kill_or_call)
        main([*arguments, "--overwrite", "--direct_num_workers=1"], sizes=SMALL_SIZES)

    child = multiprocessing.get_context("fork").Process(target=run_child_process, daemon=True)
    child.start()
    child.join(TIMEOUT_SECONDS)
    assert child.exitcode == -signal.SIGKILL


def test_killed_run_is_resumed_or_completed(cli, location, data, local_output):
    arguments, storage_type = prepare_job(location, data), type(location.storage)
    run_convert(cli, *arguments, "--num_shards=2")
    run_until_killed(arguments, storage_type, "create_file", "/shard-")
    assert location.read_objects("out") == local_output(data, sizes=SMALL_SIZES, num_shards=2)
    assert run_convert(cli, *arguments)["records_reused"] > 0
    assert location.read_objects("out") == local_output(data, sizes=SMALL_SIZES)

    run_until_killed((*arguments, "--num_shards=4"), storage_type, "move_file", "/out/part-")
    assert "_SUCCESS" not in location.list_names("out")
    assert cli(*arguments, "--min_rows=9999", "--overwrite").code == 1
    assert location.read_objects("out") == local_output(data, sizes=SMALL_SIZES, num_shards=4)
    assert location.list_names("out.meta/staging") == []


def test_meta_directory_can_be_in_another_bucket(cli, store, data, local_output):
    meta = store.get_url("meta")
    arguments = prepare_job(store.reset_bucket(), data)
    for shard_count in (1, 2):
        run_convert(cli, *arguments, "--meta_dir", meta, "--num_shards", shard_count)
    assert store.read_objects("out") == local_output(data, sizes=SMALL_SIZES, num_shards=2)


def test_versions_are_independent_of_time_zone(store, monkeypatch):
    store.write_object("file", b"x")
    versions = set()
    for zone in ("UTC0", "AAA-10BBB,J1/0,J365/23"):
        with monkeypatch.context() as patch:
            patch.setenv("TZ", zone)
            time.tzset()
            versions.add(store.storage.stat_path(store.get_url("file")).version)
        time.tzset()
    store.write_object("file", b"y")
    assert len(versions) == 1
    assert store.storage.stat_path(store.get_url("file")).version not in versions


def test_object_deleted_during_run_is_data_error(cli, store, data):
    arguments, keys_to_delete = prepare_job(store, data), [f"in/{max(data.iterdir()).name}"]
    store.inject_fault = lambda call: (
        store.delete_object(keys_to_delete.pop()) if call.key in keys_to_delete else None
    )
    result = cli(*arguments)
    assert (result.code, "deleted during" in result.err) == (1, True)


@pytest.mark.parametrize("side", ["input", "output"])
def test_missing_bucket_exits_2_with_its_name(cli, store, data, schema_file, tmp_path, side):
    paths = {"input": data, "output": tmp_path / "out"}
    paths[side] = store.get_url("x").replace(store.bucket, "no-such-bucket")
    result = cli("convert", *format_flags(paths), "--schema", schema_file, *store.flags)
    assert result.code == 2
    assert "no-such-bucket does not exist" in result.err and "check the bucket's name" in result.err


@pytest.mark.parametrize("denied", ["", "in/data-00005", "out.meta/staging", "out/part-"])
def test_denied_access_exits_2_with_hint(cli, store, data, denied):
    arguments = prepare_job(store, data)
    store.inject_fault = lambda call: make_error_response() if call.key.startswith(denied) else None
    result = cli(*arguments)
    assert result.code == 2, result.err
    assert "docs/stores.md" in result.err or "fix the cause and run again" in result.err
    assert store.list_names("out") == []
