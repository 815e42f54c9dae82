"""Request counts, transferred bytes and concurrency of reads and writes."""

import random
import threading

import pytest

from support.datasets import write_dataset
from support.proxy import Response
from tfrecast.limits import MIB
from tfrecast.storage import upload
from tfrecast.storage.base import Extent, FileInfo
from tfrecast.transforms.file_systems import make_storage_registry

RANDOM_BYTES = random.Random(0).randbytes(MIB) * 24


def get_downloaded_bytes(store):
    return sum(size for _, size in store.proxy.transfer_sizes)


def make_request_barrier(parties, should_wait):
    """Returns a barrier of `parties`, and an `inject_fault` hook that makes requests wait on it."""
    barrier = threading.Barrier(parties, timeout=20)
    return barrier, lambda call: barrier.wait() and None if should_wait(call) else None


def test_reader_prefetch_is_bounded(store):
    store.write_object("noise", RANDOM_BYTES[: 6 * MIB])
    storage, path = store.storage, store.get_url("noise")
    assert storage.read_bytes(path, MIB, 1000) == RANDOM_BYTES[:1000]
    assert get_downloaded_bytes(store) == 1000
    (file,) = storage.open_extents([Extent(path, MIB, 4 * MIB, is_fully_read=True)])
    with file:
        file.seek(MIB)
        assert file.read(3 * MIB) == RANDOM_BYTES[: 3 * MIB]
    with storage.open_file(path) as file:
        assert file.read(12) == RANDOM_BYTES[:12]
    assert (len(store.calls), get_downloaded_bytes(store)) == (3, 1000 + 3 * MIB + MIB)


def test_counted_bundles_download_only_their_records(cli, s3, wide_dataset, schema_file):
    arguments = (
        "--input",
        s3.upload_directory(wide_dataset, "in"),
        "--output",
        s3.get_url("out"),
        *s3.flags,
    )
    assert cli("convert", *arguments, "--schema", schema_file, "--num_shards=9").code == 0
    size = sum(file.stat().st_size for file in wide_dataset.iterdir())
    # Once to count, and once to convert.
    assert get_downloaded_bytes(s3) < 2.5 * size


def test_client_is_cached_and_listing_is_non_recursive(store):
    for name in ("top/file", *(f"top/inner/{index}" for index in range(20))):
        store.write_object(name, b"x")
    assert store.storage is store.storage
    assert set(store.storage.list_directory(store.get_url("top"))) == {"file", "inner"}
    assert [call.query["delimiter"] for call in store.calls] == ["/"]


def test_listing_follows_pagination(store):
    names = [f"top/{name}" for name in ("a", "b/1", "b/2", "c")]
    for name in names:
        store.write_object(name, b"x")
    listing = store.storage._list_objects(store.get_url("top/"), is_recursive=True, limit=1)
    assert [key for key, _ in listing] == names


def test_directory_marker_object_does_not_hide_children(gcs):
    for name in ("top/data", "top/data/file"):
        gcs.write_object(name, b"")
    assert gcs.storage.stat_path(gcs.get_url("top/data")).is_directory
    assert gcs.storage.list_directory(gcs.get_url("top"))["data"].is_directory


def test_azure_directory_blobs_are_directories_and_deleted_last(azure):
    for name in ("top", "top/empty", "top/full"):
        azure.container.upload_blob(name, b"", metadata={"hdi_isfolder": "true"})
    azure.write_object("top/full/file", b"x")
    assert azure.storage.stat_path(azure.get_url("top/empty")).is_directory
    assert azure.storage.list_directory(azure.get_url("top")) == dict.fromkeys(
        ["empty", "full"], FileInfo(True)
    )
    azure.storage.delete_tree(azure.get_url("top"))
    deleted = [call.key for call in azure.calls if call.method == "DELETE"]
    assert deleted == ["top/full/file", "top/full", "top/empty", "top"]


def test_read_is_correct_when_server_ignores_range(s3):
    s3.inject_fault = lambda call: Response(200, {"etag": "1"}, b"0123456789")
    assert s3.storage.read_bytes(s3.get_url("file"), 3, 2) == b"34"


def test_object_replaced_during_read_raises_error(store):
    store.write_object("noise", RANDOM_BYTES[: 2 * MIB])
    with store.storage.open_file(store.get_url("noise")) as file:
        store.write_object("noise", RANDOM_BYTES[1 : 2 * MIB + 1])
        with pytest.raises(OSError, match="replaced while it was being read"):
            file.read()


def test_ranges_are_prefetched_concurrently(s3):
    s3.write_object("noise", RANDOM_BYTES)
    barrier, s3.inject_fault = make_request_barrier(
        3, lambda call: "=0-" not in call.headers["range"]
    )
    (file,) = s3.storage.open_extents([Extent(s3.get_url("noise"), is_fully_read=True)])
    with file:
        first = file.read(1)
        barrier.wait()
        assert first + file.read() == RANDOM_BYTES
    assert (len(s3.calls), get_downloaded_bytes(s3)) == (3, len(RANDOM_BYTES))


def test_small_files_are_downloaded_concurrently(cli, s3, tmp_path, schema_file):
    data = s3.upload_directory(write_dataset(tmp_path / "data", [1] * 9), "in")
    barrier, s3.inject_fault = make_request_barrier(
        4, lambda call: "in/data-00004" < call.key < "in/data-00008"
    )
    assert cli("validate", "--input", data, "--schema", schema_file, *s3.flags).code == 0
    assert not barrier.broken


def test_part_uploads_are_concurrent_and_bounded(s3, monkeypatch):
    monkeypatch.setattr(upload, "PART_BYTES", 5 * MIB)
    barrier, s3.inject_fault = make_request_barrier(
        4, lambda call: call.query.get("partNumber", "9") < "4"
    )
    with s3.storage.create_file(s3.get_url("noise")) as file:
        file.write(RANDOM_BYTES[: 15 * MIB])
        threading.Timer(0.3, barrier.wait).start()
        file.write(RANDOM_BYTES[15 * MIB :])
        assert (barrier.n_waiting, len(s3.proxy.transfer_sizes) > 1) == (0, True)
    assert s3.read_object("noise") == RANDOM_BYTES


def test_beam_gcs_flags_apply_to_requests(gcs):
    options = {
        "gcs_read_buffer_size_bytes": 2 * MIB,
        "gcs_write_buffer_size_bytes": 4 * MIB,
        "gcs_custom_audit_entries": {"x-goog-custom-audit-user": "ann"},
        "job_name": "nightly",
    }
    storage = make_storage_registry(options).get_storage(path := gcs.get_url("noise"))
    with storage.create_file(path) as file:
        file.write(RANDOM_BYTES[: 9 * MIB])
    with storage.open_file(path) as file:
        assert file.read(9 * MIB) == RANDOM_BYTES[: 9 * MIB]
    assert tuple(map(max, zip(*gcs.proxy.transfer_sizes, strict=True))) == (4 * MIB, 2 * MIB)
    for name, value in (("user", "ann"), ("job", "nightly")):
        assert {call.headers[f"x-goog-custom-audit-{name}"] for call in gcs.calls} == {value}
