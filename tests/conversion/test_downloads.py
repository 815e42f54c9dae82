"""Input on an object store is downloaded about once, and gives the same output as local input."""

import io
import random
import shutil
from dataclasses import replace

import pytest

from support.api import convert
from support.conversions import PARSED_PADDED_SCHEMA, SMALL_SIZES, read_ids, read_rejects
from support.datasets import read_files
from support.records import frame_records, make_example, write_tfrecords
from tfrecast import DataError
from tfrecast.storage.local import LocalStorage
from tfrecast.storage.registry import StorageRegistry

pytestmark = pytest.mark.usefixtures("loop_executor")

SIZES = replace(
    SMALL_SIZES,
    block=4000,
    bundle=100_000,
    header_window=6000,
    row_group=20_000,
    spill_buffer=16_000,
)
ROWS = 3000


class FakeObjectStore(LocalStorage):
    """Local storage that reports itself as remote and counts downloaded input bytes."""

    is_local = False
    downloaded = 0

    def open_file(self, path):
        store = self

        class CountingFile(io.FileIO):
            read = io.RawIOBase.read

            def readinto(self, target):
                count = super().readinto(target)
                store.downloaded += count * ("/in/" in path)
                return count

        return CountingFile(path)

    def is_reliable_version(self, version):
        return True


@pytest.fixture
def store(tmp_path, monkeypatch):
    """Serves the paths below `store/`."""
    store, get_storage = FakeObjectStore(), StorageRegistry.get_storage
    monkeypatch.setattr(
        StorageRegistry,
        "get_storage",
        lambda registry, path: (
            store if f"{tmp_path}/store/" in path else get_storage(registry, path)
        ),
    )
    return store


def make_nested_records(nested=()):
    """Returns records; those with an index in `nested` contain 1,500 valid framed records."""
    rng, inner = (
        random.Random(0),
        frame_records([make_example({"id": -1, "data": b"inner"})] * 1500),
    )
    return [
        make_example(
            {"id": n, "data": inner if n in nested else frame_records([rng.randbytes(40)] * 2)}
        )
        for n in range(ROWS)
    ]


def write_local_and_remote(tmp_path, records):
    data = write_tfrecords(tmp_path / "disk/in/data", records)
    shutil.copytree(tmp_path / "disk", tmp_path / "store")
    return data.stat().st_size


def run_convert(root, **options):
    return convert(
        root / "in", root / "out", PARSED_PADDED_SCHEMA, sizes=SIZES, reader="scan", **options
    )


STRATEGIES = {
    "direct": {},
    "grouped": {"add": "odd=id % 2", "partition_by": "odd"},
    "sized": {"shard_size": 150_000, "format": "tfrecord"},
    "spilled": {"num_shards": 3, "where": "id > 9"},
    "shuffled": {"shuffle_seed": 1},
}


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_large_file_is_downloaded_once(strategy, tmp_path, store):
    size = write_local_and_remote(tmp_path, make_nested_records())
    on_disk, on_store = (
        run_convert(tmp_path / root, **STRATEGIES[strategy]) for root in ("disk", "store")
    )
    assert on_store["shards"] == on_disk["shards"]
    assert len(on_store["shards"]) > 1
    assert size <= store.downloaded < 1.2 * size


@pytest.mark.parametrize(("output", "downloads"), [("here", 1), ("store/out", 2)])
def test_counted_files_are_cached_if_staging_is_local(output, downloads, tmp_path, store):
    size = write_local_and_remote(tmp_path, make_nested_records())
    report = convert(
        tmp_path / "store/in", tmp_path / output, PARSED_PADDED_SCHEMA, sizes=SIZES, num_shards=3
    )
    assert report["shards"] == run_convert(tmp_path / "disk", num_shards=3)["shards"]
    assert downloads * size <= store.downloaded < (downloads + 0.2) * size


@pytest.mark.parametrize("strategy", ["direct", "sized", "shuffled"])
@pytest.mark.parametrize("nested", [[0, 1500], [700, 701, 2000, ROWS - 1]], ids=str)
def test_nested_records_do_not_change_output(nested, strategy, tmp_path, store):
    size = write_local_and_remote(tmp_path, make_nested_records(nested))
    for root in ("disk", "store"):
        assert run_convert(tmp_path / root, **STRATEGIES[strategy])["records_read"] == ROWS
    assert sorted(read_ids(tmp_path / "store/out")) == list(range(ROWS))
    assert read_files(tmp_path / "store/out") == read_files(tmp_path / "disk/out")
    assert store.downloaded > 1.3 * size


def test_reused_bundle_does_not_verify_wrong_speculative_boundary(tmp_path, store):
    write_local_and_remote(tmp_path, make_nested_records([700, 701]))
    first = run_convert(tmp_path / "store")
    write_tfrecords(tmp_path / "store/in/more", [make_example({"id": ROWS, "data": b""})])
    second = run_convert(tmp_path / "store", overwrite=True)
    assert second["records_reused"] > 0
    assert second["records_read"] == first["records_read"] + 1
    assert read_ids(tmp_path / "store/out") == list(range(ROWS + 1))


@pytest.mark.parametrize("fault", ["value", "header"])
def test_first_error_reports_index_and_offset(fault, tmp_path, store):
    records = make_nested_records()
    if fault == "value":
        records[2000] = records[2700] = make_example({"id": 0.5, "data": b""})
    write_local_and_remote(tmp_path, records)
    offset = len(frame_records(records[:2000]))
    if fault == "header":
        with open(tmp_path / "store/in/data", "r+b") as file:
            file.seek(offset)
            file.write(b"\xff")
    with pytest.raises(DataError) as caught:
        run_convert(tmp_path / "store")
    assert (caught.value.record_index, caught.value.byte_offset) == (2000, offset)


def test_record_indexes_are_correct_in_expressions_and_rejects(tmp_path, store):
    records = make_nested_records()
    write_local_and_remote(tmp_path, records)
    assert run_convert(tmp_path / "store", where="_RECORD = id")["records_written"] == ROWS
    records[2000] = b"\xff"
    write_tfrecords(tmp_path / "store/in/data", records)
    run_convert(tmp_path / "store", max_rejects=1, overwrite=True)
    assert [row["record_index"] for row in read_rejects(tmp_path / "store/out.meta")] == [2000]
