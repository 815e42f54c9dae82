"""`BeamStorage`: storage that is accessed through a Beam file system."""

import io
import sys

import pytest

from support.datasets import read_files, write_dataset
from support.memory_files import DIRECTORIES, FILES, ClientError, DirectoryStore, ObjectStore
from support.processes import check_command
from tfrecast.transforms.file_systems import make_storage_registry


@pytest.fixture(params=["objects", "directories"])
def root(request, tmp_path):
    """A URL with a dataset in in/. Its brackets must not be interpreted as a glob pattern."""
    FILES.clear()
    DIRECTORIES.clear()
    root = f"{request.param}://bucket/set[1]"
    if request.param == "directories":
        DirectoryStore(None).mkdirs(f"{root}/in")
    for name, content in read_files(write_dataset(tmp_path / "in", [4, 0, 6])).items():
        FILES[f"{root}/in/{name}"] = content
    return root


@pytest.fixture
def job(root, schema_file):
    return "convert", f"--input={root}/in", f"--output={root}/out", f"--schema={schema_file}"


def read_stored_files(directory):
    prefix = f"{directory}/"
    return {path.removeprefix(prefix): FILES[path] for path in FILES if path.startswith(prefix)}


def test_overwritten_output_matches_local_output(cli, job, root, tmp_path):
    options = "--format=tfrecord", "--compression=gzip", "--num_shards=2", "--shuffle_seed=1"
    assert cli(*job, "--num_shards=5").code == 0
    assert cli(*job, *options).code == 2
    for _ in range(2):
        result = cli(*job, *options, "--overwrite")
        assert result.code == 0, result.err
    local = f"--input={tmp_path}/in", f"--output={tmp_path}/out"
    assert cli("convert", *local, job[-1], *options).code == 0
    assert read_stored_files(f"{root}/out") == read_files(tmp_path / "out")
    assert set(read_stored_files(f"{root}/out.meta")) == {
        "pieces.ledger",
        "report.json",
        "schema.yaml",
    }


def test_directories_are_distinguished_from_empty_files(root):
    storage = make_storage_registry({}).get_storage(root)
    assert storage.list_directory(root)["in"].is_directory
    assert storage.stat_path(f"{root}/in").is_directory
    empty = storage.stat_path(f"{root}/in/data-00001-of-00003")
    assert (empty.is_directory, empty.size) == (False, 0)
    assert storage.stat_path(f"{root}/i") is None
    assert storage.list_directory(f"{root}/absent") == {}


def test_missing_schema_is_usage_error(cli, job, root):
    result = cli(*job[:-1], f"--schema={root}/absent.yaml")
    assert result.code == 2
    assert "no such file" in result.err


class _Unreadable(io.BytesIO):
    def read(self, size):
        raise ClientError("503 try later")


@pytest.mark.parametrize("method", ["exists", "_list", "create", "open", "read"])
def test_client_exception_is_storage_error(cli, job, root, monkeypatch, method):
    if method == "read":
        monkeypatch.setattr(ObjectStore, "open", lambda *_, **__: _Unreadable())
    else:
        for store_class in (ObjectStore, *ObjectStore.__subclasses__()):
            monkeypatch.setattr(store_class, method, lambda *_, **__: _Unreadable().read(1))
    result = cli(*job)
    assert result.code == 3
    assert result.err.startswith(f"error: {root}")
    assert "503 try later" in result.err


def test_local_job_imports_no_remote_storage_modules(tmp_path, schema_file):
    program = "import sys, tfrecast.pipelines as p; p.convert(*sys.argv[1:]); print(*sys.modules)"
    paths = write_dataset(tmp_path / "in", [1]), tmp_path / "out", schema_file
    imported = check_command(sys.executable, "-c", program, *paths).stdout.split()
    assert "tfrecast.storage.local" in imported
    assert "tfrecast.storage.object_storage" not in imported
    assert "tfrecast.transforms.beam_storage" not in imported


def test_unknown_scheme_is_usage_error(cli, schema_file):
    result = cli("validate", "--input=nowhere://bucket/data", "--schema", schema_file)
    assert result.code == 2
    assert "no file system for nowhere://" in result.err


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("s3a://bucket/data", "s3://BUCKET/KEY"),
        ("gcs://bucket/data", "gs://BUCKET/NAME"),
        ("abfss://container@account.dfs.core.windows.net/data", "azfs://ACCOUNT/CONTAINER/NAME"),
        ("az://container/data", "azfs://ACCOUNT/CONTAINER/NAME"),
    ],
)
@pytest.mark.parametrize("option", ["--input", "--output"])
def test_scheme_alias_gets_the_supported_spelling(
    cli, schema_file, tmp_path, option, path, expected
):
    paths = {"--input": write_dataset(tmp_path / "data", [1]), "--output": tmp_path / "out"}
    flags = (f"{name}={value}" for name, value in (paths | {option: path}).items())
    result = cli("convert", *flags, "--schema", schema_file)
    assert (result.code, expected in result.err) == (2, True), result.err
