"""Output names that a store refuses or alters. The proxy enforces the limits."""

import os

import pyarrow.dataset as ds
import pytest

from support.records import make_example, write_tfrecords
from support.servers import LocalBucket, make_error_response
from tfrecast.output import committer

pytestmark = pytest.mark.usefixtures("loop_executor")


@pytest.fixture(params=["disk", "s3", "gcs", "azure"])
def destination(request, tmp_path):
    if request.param == "disk":
        return LocalBucket(tmp_path)
    store = request.getfixturevalue(request.param)
    too_long = make_error_response("Your key is too long", "KeyTooLongError", 400)
    store.inject_fault = lambda call: too_long if len(call.key.encode()) > 1024 else None
    return store


@pytest.fixture
def convert(cli, tmp_path):
    def run_convert(store, *flags, values=("x" * 250,), column_count=20, output="out"):
        columns = [f"k{index}" for index in range(column_count)]
        records = [make_example({"id": 1, **dict.fromkeys(columns, value)}) for value in values]
        write_tfrecords(tmp_path / "data", records)
        features = "".join(f"  {column}: string\n" for column in columns)
        (tmp_path / "schema.yaml").write_text(f"features:\n  id: int64\n{features}")
        paths = "--input", tmp_path / "data", "--schema", tmp_path / "schema.yaml"
        output_flags = "--output", store.get_url(output), "--overwrite"
        return cli("convert", *paths, *output_flags, *store.flags, *flags)

    return run_convert


def get_long_partition_flags(destination):
    column_count = (
        os.pathconf("/", "PC_PATH_MAX") // 250 if isinstance(destination, LocalBucket) else 4
    )
    return [f"--partition_by=k{index}" for index in range(column_count + 1)]


def test_long_path_is_refused_and_the_old_output_stays(destination, convert):
    assert convert(destination).code == 0
    expected = destination.read_objects("out")
    result = convert(destination, *get_long_partition_flags(destination))
    assert (result.code, "the maximum is" in result.err) == (2, True), result.err
    assert destination.read_objects("out") == expected
    assert "publishing.json" not in destination.list_names("out.meta")
    assert convert(destination, "--add=part=md5(k0)", "--partition_by=part").code == 0


def test_existing_journal_with_a_long_path_is_rolled_back(destination, convert, monkeypatch):
    assert convert(destination).code == 0
    with monkeypatch.context() as patch:
        patch.setattr(committer, "check_output_paths", lambda *_: None)
        patch.setattr(committer.OutputCommitter, "recover_commit", lambda _: None)
        assert convert(destination, *get_long_partition_flags(destination)).code != 0
    assert "publishing.json" in destination.list_names("out.meta")
    result = convert(destination, "--num_shards=1")
    assert result.code == 0, result.err
    assert destination.list_names("out") == ["_SUCCESS", "part-00000-of-00001.parquet"]


def test_trailing_dot_is_escaped_on_azure(azure, convert, tmp_path):
    azure.inject_fault = lambda call: make_error_response(status=400) if "./" in call.key else None
    values = ["Acme Inc", "Acme Inc.", ".."]
    result = convert(azure, "--partition_by=k0", values=values, column_count=1)
    assert result.code == 0, result.err
    for name, content in azure.read_objects("out").items():
        (tmp_path / "copy" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "copy" / name).write_bytes(content)
    actual = ds.dataset(tmp_path / "copy", partitioning="hive").to_table()["k0"].to_pylist()
    assert sorted(actual) == sorted(values)


@pytest.mark.parametrize(("kind", "value"), [("azure", "a\x81"), ("s3", "a\uffff")])
def test_forbidden_character_is_refused_before_the_journal(request, convert, kind, value):
    store = request.getfixturevalue(kind)
    result = convert(store, "--partition_by=k0", values=[value])
    assert (result.code, f"U+{ord(value[1]):04X}" in result.err) == (2, True), result.err
    assert store.list_names("out") == []


@pytest.mark.parametrize(("kind", "output"), [("azure", "v1./out"), ("gcs", "a\nb")])
def test_invalid_output_is_refused_before_any_write(request, convert, kind, output):
    store = request.getfixturevalue(kind)
    result = convert(store, output=output)
    assert (result.code, "cannot be created" in result.err) == (2, True), result.err
    assert {call.method for call in store.calls} <= {"GET", "HEAD"}


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("x" * 1024, None),
        ("x" * 1025, "the maximum is 1,024"),
        ("a/../b", "segment"),
        ("a\udcff", "not valid UTF-8"),
    ],
    ids=["longest", "too_long", "parent_segment", "surrogate"],
)
def test_key_rules_of_every_store(store, key, expected):
    error = store.storage.find_path_error(store.get_url(key))
    assert error is None if expected is None else expected in error


def test_only_azure_counts_characters_instead_of_bytes(store):
    error = store.storage.find_path_error(store.get_url("é" * 1024))
    assert (error is None) == (store.scheme == "azfs")
