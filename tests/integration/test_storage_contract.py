"""The `Storage` contract, on local disk and on each store."""

import gc
import io
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.proxy import Fault
from tfrecast.limits import MIB
from tfrecast.storage import upload
from tfrecast.storage.base import Extent
from tfrecast.storage.local import LocalStorage

RANDOM_BYTES = random.Random(0).randbytes(11 * MIB)


@pytest.fixture(params=["local", "s3", "gcs", "azure"])
def storage_and_root(request, tmp_path):
    """A storage, and an empty directory on it whose name must not be treated as a glob."""
    if request.param == "local":
        storage, root = LocalStorage(), f"{tmp_path}/set[1]"
    else:
        server = request.getfixturevalue(request.param)
        storage, root = server.storage, server.get_url("set[1]")
    storage.make_directory(f"{root}/inner/deep")
    return storage, root


def test_missing_path_is_distinguished_from_failure(storage_and_root):
    storage, root = storage_and_root
    storage.write_bytes(f"{root}/absent-not", b"x")
    assert storage.stat_path(f"{root}/absent") is None
    assert storage.list_directory(f"{root}/absent") == {}
    storage.delete_files([f"{root}/absent"])
    storage.delete_tree(f"{root}/absent")
    for read in (
        storage.open_file,
        storage.read_bytes,
        lambda path: storage.move_file(path, f"{root}/to"),
    ):
        with pytest.raises(FileNotFoundError):
            read(f"{root}/absent")
    assert storage.read_bytes(f"{root}/absent-not") == b"x"


def test_listing_is_non_recursive_and_matches_stat(storage_and_root):
    storage, root = storage_and_root
    files = {"empty": b"", "a b+c%2F=#?&é*": b"12", "inner.meta": b"123"}
    for name, content in (files | {"inner/deep/file": b"x"}).items():
        with storage.create_file(f"{root}/{name}") as file:
            file.write(content)
    gc.collect()
    listing = storage.list_directory(root)
    assert listing.pop("inner").is_directory
    assert storage.stat_path(f"{root}/inner").is_directory
    assert listing == {name: storage.stat_path(f"{root}/{name}") for name in files}
    for name, content in files.items():
        assert listing[name][:2] == (False, len(content))
        assert storage.read_bytes(f"{root}/{name}") == content
        with storage.open_file(f"{root}/{name}") as file:
            assert file.read() == content


def test_range_reads_and_seeks_match_bytes_io(storage_and_root, monkeypatch):
    storage, root = storage_and_root
    monkeypatch.setattr(upload, "PART_BYTES", 5 * MIB)
    with storage.create_file(path := f"{root}/noise") as file:
        for start in range(0, len(RANDOM_BYTES), 3 * MIB):
            file.write(memoryview(RANDOM_BYTES)[start : start + 3 * MIB])
    end, rng, reference_file = len(RANDOM_BYTES), random.Random(1), io.BytesIO(RANDOM_BYTES)
    for start, size in ((0, 0), (5, 7), (end - 3, 9), (end, 1), (end + 9, 1)):
        assert bytes(storage.read_bytes(path, start, size)) == RANDOM_BYTES[start : start + size]
    assert storage.read_bytes(path, end - 3) == RANDOM_BYTES[-3:]
    with storage.open_file(path) as file:
        assert file.read(end + 1) == reference_file.read()
        for _ in range(20):
            offset = rng.randrange(rng.choice([100, MIB, end]))
            seek_arguments = rng.choice([(offset,), (offset, io.SEEK_CUR), (-offset, io.SEEK_END)])
            size = rng.randrange(rng.choice([100, 4 * MIB]))
            assert (file.seek(*seek_arguments), file.read(size)) == (
                reference_file.seek(*seek_arguments),
                reference_file.read(size),
            )
    extents = [Extent(path, start, start + 2 * MIB, True) for start in range(0, end, 5 * MIB)]
    for (_, start, stop, _), file in zip(extents, storage.open_extents(extents), strict=True):
        with file:
            file.seek(start)
            assert file.read(stop - start + 1) == RANDOM_BYTES[start : stop + 1]


def test_move_replaces_target_and_preserves_earlier_copy(storage_and_root):
    storage, root = storage_and_root
    old, new, backup = (f"{root}/{name}" for name in ("a=%2F b", "new", "spare"))
    storage.write_bytes(old, b"old")
    storage.write_bytes(new, b"new")
    before, moved = storage.stat_path(old), storage.stat_path(new)
    storage.copy_file(old, backup)
    storage.move_file(new, old)
    assert (storage.read_bytes(old), storage.read_bytes(backup)) == (b"new", b"old")
    assert storage.stat_path(old).version != before.version
    assert storage.stat_path(old).identity == moved.identity != before.identity


def test_delete_removes_only_named_paths(storage_and_root):
    storage, root = storage_and_root
    for name in ("a[1]", "a1", "inner/deep/file", "inner/file", "inner.meta"):
        storage.write_bytes(f"{root}/{name}", b"x")
    storage.delete_files([f"{root}/a[1]"])
    storage.delete_tree(f"{root}/inner")
    assert set(storage.list_directory(root)) == {"a1", "inner.meta"}


@pytest.mark.parametrize("size", [10, 9 * MIB])
def test_failed_write_creates_no_object(store, size):
    with pytest.raises(ZeroDivisionError), store.storage.create_file(store.get_url("a/b")) as file:
        file.write(RANDOM_BYTES[:size])
        raise ZeroDivisionError
    del file
    gc.collect()
    assert store.list_names("a") == []


def test_conditional_write_requires_current_version(store):
    storage, path = store.storage, store.get_url("lease")
    assert storage.has_conditional_writes
    assert storage.read_with_version(path) is None
    first = storage.write_if_version(path, b"first", None)
    assert storage.read_with_version(path) == (b"first", first)
    assert storage.stat_path(path).version == first
    assert storage.write_if_version(path, b"first", None) is None
    second = storage.write_if_version(path, b"", first)
    assert storage.write_if_version(path, b"late", first) is None
    assert storage.read_with_version(path) == (b"", second)
    storage.delete_files([path])
    assert storage.write_if_version(path, b"late", second) is None
    assert storage.stat_path(path) is None


def test_exactly_one_concurrent_conditional_write_succeeds(store):
    storage, path, version = store.storage, store.get_url("lease"), None
    for round_index in range(2):
        contents = [b"%d %d" % (round_index, writer) for writer in range(8)]
        with ThreadPoolExecutor(8) as pool:
            versions = list(pool.map(storage.write_if_version, [path] * 8, contents, [version] * 8))
        (version,) = filter(None, versions)
        assert store.read_object("lease") == contents[versions.index(version)]


def test_conditional_write_succeeds_despite_lost_response(store, short_backoff):
    faults = [Fault.LOST_RESPONSE]
    store.inject_fault = lambda call: faults.pop() if faults and call.key == "lease" else None
    version = store.storage.write_if_version(store.get_url("lease"), b"mine", None)
    assert (faults, store.storage.read_with_version(store.get_url("lease"))) == (
        [],
        (b"mine", version),
    )
