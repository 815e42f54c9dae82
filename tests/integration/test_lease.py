"""The lock on object stores. Runs in this process use short lease intervals."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest

from support.datasets import NUMBERED_SCHEMA, write_dataset
from support.processes import TIMEOUT_SECONDS, wait_until
from support.proxy import Fault, Response
from support.servers import make_error_response
from tfrecast.conversion.cache_index import CacheIndex
from tfrecast.errors import DataError, StorageError
from tfrecast.output.destination import Destination
from tfrecast.output.lock import OutputLock
from tfrecast.output.staging import SignalPoller, StagingDirectory
from tfrecast.pipelines import convert
from tfrecast.pipelines.commands.launcher import Launcher
from tfrecast.pipelines.launch.runners import Runner
from tfrecast.storage import lease

pytestmark = pytest.mark.usefixtures("loop_executor")

LOCK_KEY = "out.meta/staging/lock"
META_FILES = ["pieces.ledger", "report.json", "schema.yaml"]


@pytest.fixture(autouse=True)
def short_lease_intervals(zero_lease_ttl, monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.1)
    monkeypatch.setattr(lease, "TTL_SECONDS", 20.0)


@pytest.fixture
def data(tmp_path):
    (tmp_path / "schema.yaml").write_text(NUMBERED_SCHEMA)
    return write_dataset(tmp_path / "data", [4, 5])


def make_arguments(store, data):
    paths = (
        f"--input={data}",
        f"--schema={data.parent}/schema.yaml",
        f"--output={store.get_url('out')}",
    )
    return "convert", *paths, "--overwrite", *store.flags


def make_lease(store):
    return StagingDirectory(store.stores, store.get_url("out.meta/staging")).lease


def ignore_message(message):
    pass


@contextmanager
def start_blocked_run(store, data, should_block, **options):
    """Yields the future of a run. Its first request matching `should_block` blocks until exit."""
    is_blocked, is_unblocked = threading.Event(), threading.Event()

    def block_request(call):
        if should_block(call) and not is_blocked.is_set():
            is_blocked.set()
            is_unblocked.wait(TIMEOUT_SECONDS)

    store.inject_fault = block_request
    paths = data, store.get_url("out"), data.parent / "schema.yaml"
    with ThreadPoolExecutor() as pool:
        run = pool.submit(convert, *paths, overwrite=True, **options, **store.options)
        try:
            wait_until(lambda: is_blocked.is_set() or run.done())
            assert is_blocked.is_set(), run.exception()
            yield run
        finally:
            is_unblocked.set()


def is_shard_upload(call):
    return "/shard-" in call.key and not call.is_copy


def is_journal_copy(call):
    return call.is_copy and call.key.endswith("publishing.json")


def is_shard_copy(call):
    return call.is_copy and call.key.startswith("out/")


def test_exactly_one_concurrent_run_acquires_lock(store):
    barrier, leases = threading.Barrier(6), [make_lease(store) for _ in range(6)]

    def try_acquire(candidate):
        barrier.wait()
        with suppress(StorageError):
            candidate.acquire_lock(ignore_message)
            return lease.LeaseRenewer(candidate, pytest.fail)

    with ThreadPoolExecutor(len(leases)) as pool:
        (renewal,) = filter(None, list(pool.map(try_acquire, leases)))
    renewal.stop_thread()
    for candidate in leases:
        if not candidate.is_held():
            candidate.release_lock()
    assert sum(candidate.is_held() for candidate in leases) == 1


def test_second_run_exits_3_and_first_run_completes(cli, store, data, local_output):
    with start_blocked_run(store, data, is_shard_upload, num_shards=2) as first:
        second = cli(*make_arguments(store, data), "--num_shards=3")
    assert (second.code, "another tfrecast run holds the lock" in second.err) == (3, True)
    assert first.result()["records_written"] == 9
    assert store.read_objects("out") == local_output(data, num_shards=2)
    assert store.list_names("out.meta") == META_FILES


def test_lock_of_dead_run_expires_after_its_stored_ttl(cli, store, data, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(lease, "TTL_SECONDS", 1.0)
        make_lease(store).acquire_lock(ignore_message)
    start_time = time.monotonic()
    result = cli(*make_arguments(store, data))
    assert (result.code, "waiting up to 1 s" in result.err) == (0, True)
    assert 1 <= time.monotonic() - start_time < lease.TTL_SECONDS
    assert store.list_names("out.meta") == META_FILES


@pytest.mark.parametrize("should_block", [is_shard_upload, is_journal_copy, is_shard_copy])
def test_run_with_expired_lease_cannot_publish(
    cli, store, data, local_output, monkeypatch, should_block
):
    monkeypatch.setattr(lease, "TTL_SECONDS", 0.2)
    monkeypatch.setattr(lease, "_run_renewal_loop", lambda *_: None)
    with start_blocked_run(store, data, should_block, num_shards=2) as expired_run:
        assert cli(*make_arguments(store, data), "--num_shards=3").code == 0
    assert isinstance(expired_run.exception(), StorageError)
    assert store.read_objects("out") == local_output(data, num_shards=3)
    assert store.list_names("out.meta") == META_FILES


def test_late_journal_is_rejected_while_new_holder_runs(s3, data, monkeypatch):
    """The expired run's staging still exists, since the new holder keeps finished bundles."""
    monkeypatch.setattr(lease, "TTL_SECONDS", 0.2)
    monkeypatch.setattr(lease, "_run_renewal_loop", lambda *_: None)
    destination = Destination.from_paths(s3.stores, s3.get_url("out"), None)
    output_lock = OutputLock(destination, destination.make_staging())
    with start_blocked_run(s3, data, is_journal_copy) as expired_run:
        output_lock.acquire_lock(overwrite=True, new_documents={})
    assert isinstance(expired_run.exception(), StorageError)
    assert (s3.list_names("out"), destination.read_journal()) == ([], None)
    assert output_lock.staging.lease.is_held()


def test_unchanged_run_that_lost_its_lock_does_not_stop_the_new_holder(s3, data, monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", TIMEOUT_SECONDS)
    paths = s3.upload_directory(data, "in"), s3.get_url("out"), data.parent / "schema.yaml"
    convert(*paths, **s3.options)
    assert convert(*paths, overwrite=True, **s3.options)["unchanged"]
    new_holder = StagingDirectory(s3.stores, s3.get_url("out.meta/staging"))
    read_index = CacheIndex.from_destination

    def take_over_and_read_index(destination):
        s3.delete_object(LOCK_KEY)
        new_holder.lease.acquire_lock(ignore_message)
        new_holder.start_run()
        return read_index(destination)

    monkeypatch.setattr(CacheIndex, "from_destination", take_over_and_read_index)
    with suppress(StorageError):
        convert(*paths, overwrite=True, **s3.options)
    assert new_holder.is_running()


@pytest.mark.parametrize("is_detected_early", [False, True])
def test_run_with_deleted_lock_cannot_publish(s3, data, monkeypatch, is_detected_early):
    if not is_detected_early:
        monkeypatch.setattr(lease, "RENEWAL_SECONDS", TIMEOUT_SECONDS)
    with start_blocked_run(s3, data, is_shard_upload) as run:
        s3.delete_object(LOCK_KEY)
        while is_detected_early and any(
            name.endswith("running") for name in s3.list_names("out.meta")
        ):
            # MinIO accepts an in-flight renewal even after the object is deleted.
            s3.delete_object(LOCK_KEY)
    assert isinstance(run.exception(), StorageError)
    assert s3.list_names("out") == []


@pytest.mark.parametrize("min_rows", [1, 99])
def test_template_job_holds_and_releases_lock(cli, store, data, monkeypatch, min_rows):
    jobs, run_job = [], Launcher.run_plan
    monkeypatch.setattr(Runner, "is_submit_only", True)
    monkeypatch.setattr(Launcher, "run_plan", lambda *arguments: jobs.append(arguments))
    assert cli(*make_arguments(store, data), f"--min_rows={min_rows}").code == 0
    assert json.loads(store.read_object(LOCK_KEY))["seconds"] == lease.DETACHED_TTL_SECONDS
    with suppress(DataError):
        run_job(*jobs[0])
    assert store.list_names("out.meta") == (META_FILES if min_rows == 1 else ["failed/report.json"])


def test_workers_renew_lock_after_launcher_exits(store):
    staging = StagingDirectory(store.stores, store.get_url("out.meta/staging"))
    staging.lease.acquire_lock(ignore_message)
    staging.start_run()
    poller = SignalPoller(staging)
    with ThreadPoolExecutor() as pool:
        competing_acquisition = pool.submit(make_lease(store).acquire_lock, ignore_message)
        wait_until(lambda: poller.check_running() or competing_acquisition.done())
    assert "holds the lock" in str(competing_acquisition.exception())


def test_read_only_commands_ignore_lock(cli, s3, data):
    assert cli(*make_arguments(s3, data)).code == 0
    make_lease(s3).acquire_lock(ignore_message)
    s3.calls.clear()
    out = s3.get_url("out")
    for command in (["verify", out], ["diff", out, out], ["stats", "--input", out]):
        assert cli(*command, *s3.flags).code == 0
    assert {call.method for call in s3.calls} <= {"GET", "HEAD"}
    assert LOCK_KEY not in {call.key for call in s3.calls}


def test_unrelated_file_at_lock_path_is_preserved(cli, s3, data):
    s3.write_object(LOCK_KEY, b"mine")
    result = cli(*make_arguments(s3, data))
    assert (result.code, "is not a tfrecast lock file" in result.err, s3.read_object(LOCK_KEY)) == (
        2,
        True,
        b"mine",
    )


@pytest.mark.parametrize("refused_key", [LOCK_KEY, "/shard-"])
def test_412_from_a_policy_exits_2_with_the_policy_message(cli, gcs, data, refused_key):
    message = "Request violates constraint 'constraints/gcp.restrictNonCmekServices'"
    body = json.dumps({"error": {"code": 412, "message": message}}).encode()

    def enforce_policy(call):
        # The limit ends a retry loop, which would otherwise hang the test.
        if call.method == "POST" and refused_key in call.key and len(gcs.calls) < 200:
            return Response(412, {"content-type": "application/json"}, body)

    gcs.inject_fault = enforce_policy
    result = cli(*make_arguments(gcs, data))
    assert (result.code, message in result.err, "retry" in result.err) == (2, True, False)


def test_store_without_conditional_writes_exits_2(cli, s3, data):
    unsupported = make_error_response(
        "A header you provided is not implemented", "NotImplemented", 501
    )
    s3.inject_fault = lambda call: unsupported if "if-none-match" in call.headers else None
    result = cli(*make_arguments(s3, data))
    assert (result.code, "retry" in result.err) == (2, False)
    assert "conditional writes" in result.err


@pytest.mark.parametrize("methods", [{"DELETE"}, {"DELETE", "PUT"}])
def test_release_works_on_a_store_without_if_match(s3, methods):
    unsupported = make_error_response(
        "A header you provided is not implemented", "NotImplemented", 501
    )
    s3.inject_fault = lambda c: (
        unsupported if c.method in methods and "if-match" in c.headers else None
    )
    holder = make_lease(s3)
    holder.acquire_lock(ignore_message)
    holder.release_lock()
    assert s3.list_names("out.meta") == []


@pytest.mark.parametrize("renewer", ["launcher", "worker"])
def test_renewal_continues_while_one_request_hangs(store, monkeypatch, renewer):
    monkeypatch.setattr(lease, "RENEWAL_TIMEOUT_SECONDS", 0.1)
    holder, is_hanging, is_finished = make_lease(store), threading.Event(), threading.Event()
    holder.acquire_lock(ignore_message)
    initial_content, timeouts = store.read_object(LOCK_KEY), []

    def hang_first_request(call):
        if not is_hanging.is_set():
            is_hanging.set()
            timeouts.append(not is_finished.wait(lease.TTL_SECONDS))

    def is_renewed():
        if renewer == "worker":
            holder.renew_stale_lock()
        return store.read_object(LOCK_KEY) != initial_content

    store.inject_fault = hang_first_request
    renewal = lease.LeaseRenewer(holder, pytest.fail) if renewer == "launcher" else None
    wait_until(is_renewed)
    if renewal:
        renewal.stop_thread()
    is_finished.set()
    assert is_hanging.is_set()
    assert not any(timeouts)


def test_release_keeps_a_lock_that_was_taken_over_after_the_read(store, monkeypatch):
    holder, successor, is_replaced = make_lease(store), make_lease(store), threading.Event()
    with monkeypatch.context() as patch:
        patch.setattr(lease, "TTL_SECONDS", 0)
        holder.acquire_lock(ignore_message)

    def take_over_before_first_write(call):
        if call.method not in ("GET", "HEAD") and not is_replaced.is_set():
            is_replaced.set()
            successor.acquire_lock(ignore_message)

    store.inject_fault = take_over_before_first_write
    holder.release_lock()
    assert json.loads(store.read_object(LOCK_KEY))["holder"] == successor.holder


def test_retried_release_keeps_the_next_lock(store, short_backoff):
    holder, successor, is_deleted = make_lease(store), make_lease(store), threading.Event()
    holder.acquire_lock(ignore_message)

    def lose_delete_reply(call):
        if (call.method == "DELETE" or "delete" in call.query) and not is_deleted.is_set():
            is_deleted.set()
            store.delete_object(LOCK_KEY)
            successor.acquire_lock(ignore_message)
            return Fault.RESET

    store.inject_fault = lose_delete_reply
    holder.release_lock()
    assert json.loads(store.read_object(LOCK_KEY))["holder"] == successor.holder


def test_waiting_run_gets_a_lock_that_is_being_released(s3):
    holder, successor, is_waiting = make_lease(s3), make_lease(s3), threading.Event()
    holder.acquire_lock(ignore_message)

    def delay_delete_until_polled(call):
        if call.method == "DELETE":
            call_count = len(s3.calls)
            wait_until(lambda: len(s3.calls) > call_count + 1 or acquisition.done())

    s3.inject_fault = delay_delete_until_polled
    with ThreadPoolExecutor() as pool:
        acquisition = pool.submit(successor.acquire_lock, lambda message: is_waiting.set())
        wait_until(is_waiting.is_set)
        holder.release_lock()
    assert (acquisition.result(), successor.is_held()) == (False, True)
