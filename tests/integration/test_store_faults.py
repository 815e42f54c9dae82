"""Stores that throttle, reset connections and truncate responses."""

import random
import threading
from itertools import count

import pytest

from support.conversions import SMALL_SIZES
from support.datasets import write_dataset
from support.proxy import Fault
from support.servers import make_error_response, make_throttling_response
from tfrecast.errors import StorageError
from tfrecast.limits import MIB
from tfrecast.storage import retries, upload
from tfrecast.storage.base import translate_os_errors

FAULTS = {
    "throttling": make_throttling_response(),
    **{fault.name.lower(): fault for fault in Fault},
}
OLD_OPTIONS, NEW_OPTIONS = {"num_shards": 2}, {"num_shards": 2, "shuffle_seed": 1}

pytestmark = pytest.mark.usefixtures("short_backoff")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"), [200, 200])


@pytest.fixture
def convert(cli, store, data, schema_file):
    arguments = (
        "--input",
        store.upload_directory(data, "in"),
        "--output",
        store.get_url("out"),
        "--schema",
        schema_file,
    )

    def convert(**options):
        flags = (f"--{name}={value}" for name, value in options.items())
        return cli("convert", *arguments, *store.flags, *flags, "--overwrite", sizes=SMALL_SIZES)

    return convert


def test_run_succeeds_with_faults_in_20_percent_of_requests(store, convert, data, local_output):
    rng, faults = random.Random(0), list(FAULTS.values())
    store.inject_fault = lambda call: rng.choice(faults) if rng.random() < 0.2 else None
    for options in (OLD_OPTIONS, NEW_OPTIONS):
        result = convert(**options)
        assert result.code == 0, result.err
        assert store.read_objects("out") == local_output(data, sizes=SMALL_SIZES, **options)


@pytest.mark.parametrize("fault", FAULTS)
def test_each_request_of_large_object_is_retried(store, fault, monkeypatch):
    monkeypatch.setattr(upload, "PART_BYTES", 5 * MIB)
    content, seen, lock = random.Random(0).randbytes(9 * MIB), set(), threading.Lock()

    def fail_first_attempt(call):
        ranges = (call.headers.get(name) for name in ("range", "x-ms-range", "content-range"))
        request = call.method, call.key, str(call.query), *ranges
        with lock:
            is_first = request not in seen
            seen.add(request)
        # GCS accepts a repeated chunk, but its emulator does not.
        is_exempt = "upload_id" in call.query and fault.endswith("response")
        return FAULTS[fault] if is_first and not is_exempt else None

    store.inject_fault = fail_first_attempt
    with store.storage.create_file(store.get_url("large")) as file:
        file.write(content)
    with store.storage.open_file(store.get_url("large")) as file:
        assert file.read() == content


def test_lost_upload_session_exits_3(gcs):
    gcs.inject_fault = lambda call: (
        make_error_response(status=404) if "upload_id" in call.query else None
    )
    with (
        pytest.raises(StorageError) as raised,
        translate_os_errors(),
        gcs.storage.create_file(gcs.get_url("x")) as file,
    ):
        file.write(bytes(9 * MIB))
    assert raised.value.exit_code == 3


def test_read_succeeds_after_nine_throttled_attempts(store):
    store.write_object("file", b"x")
    attempts = count(1)
    store.inject_fault = lambda call: (
        make_throttling_response() if call.key and next(attempts) <= 9 else None
    )
    assert store.storage.read_bytes(store.get_url("file")) == b"x"


@pytest.mark.parametrize("outage_start", [0.4, 0.7, 0.9])
def test_outage_leaves_one_complete_dataset(
    store, convert, data, local_output, outage_start, monkeypatch
):
    monkeypatch.setattr(retries, "MAX_ATTEMPTS", 2)
    old, new = (
        local_output(data, sizes=SMALL_SIZES, **options) for options in (OLD_OPTIONS, NEW_OPTIONS)
    )
    assert convert(**OLD_OPTIONS).code == 0
    requests, start = count(), int(outage_start * len(store.calls))
    fault = random.Random(outage_start).choice(
        [make_throttling_response(), Fault.RESET, Fault.LOST_RESPONSE]
    )
    store.inject_fault = lambda call: fault if next(requests) >= start else None
    result = convert(**NEW_OPTIONS)
    output_files = store.read_objects("out")
    assert result.code == 3 or (result.code, output_files) == (0, new), result.err
    assert "_SUCCESS" not in output_files or output_files in (old, new)
    store.inject_fault = lambda call: None
    # Even a failing run first completes or rolls back the interrupted commit.
    assert convert(min_rows=999).code == 1
    assert store.read_objects("out") in (old, new)
