"""The files that a run may replace, and those that it must preserve."""

import errno
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import duckdb
import pytest

from support.conversions import PARSED_NUMBERED_SCHEMA, list_names, read_ids
from support.datasets import read_files
from support.interception import (
    WRITE_METHODS,
    intercept_calls,
)
from support.records import frame_records
from tfrecast.errors import StorageError, UsageError
from tfrecast.output.names import resolve_meta_directory
from tfrecast.pipelines import convert

pytestmark = pytest.mark.usefixtures("loop_executor")


@pytest.fixture
def run_refused_rebuild(rebuild, tmp_path):
    """Runs a rebuild, asserts exit code 2 and no changed files, and returns its stderr."""

    def run_rebuild(*flags):
        before = read_files(tmp_path), set(tmp_path.rglob("*"))
        outcome = rebuild(*flags)
        assert (outcome.code, (read_files(tmp_path), set(tmp_path.rglob("*")))) == (2, before)
        return outcome.err

    return run_rebuild


def write_file(path, content=b"someone else's"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def test_overwrite_is_required_and_replaces_all_files(
    restore_earlier_output, run_refused_rebuild, rebuild, output, meta
):
    assert "pass --overwrite" in run_refused_rebuild()
    assert rebuild("--overwrite", "--format", "tfrecord").code == 0
    assert list_names(output) == ["_SUCCESS", "part-00000-of-00001.tfrecord"]
    assert (read_ids(output), list_names(meta)) == (
        list(range(10)),
        ["pieces.ledger", "report.json", "schema.yaml"],
    )


@pytest.mark.parametrize(
    "name",
    [
        "out/notes.txt",
        "out/.hidden",
        "out/sub/file",
        "out/_SUCCESS",
        "out/part-00000-of-00001.parquet",
        "out/part-00000-of-00003.parquet",
        "out.meta/report.json",
        "out.meta/publishing.json",
        "out.meta/staging",
        "out.meta/failed",
        "out.meta/failed/report.json",
        "out.meta/failed/rejects",
        "out.meta/failed/rejects/rejects-000000.parquet",
    ],
)
@pytest.mark.parametrize("has_existing_output", [False, True])
def test_unmanaged_files_are_refused(
    name, has_existing_output, run_refused_rebuild, output, request
):
    if has_existing_output:
        request.getfixturevalue("restore_earlier_output")
    write_file(output.parent / name)
    assert "files that tfrecast did not write" in run_refused_rebuild("--overwrite")


@pytest.mark.parametrize(
    "name", ["schema.yaml", "rejects/rejects-000000.parquet", "report.json/x", "schema.yaml/x"]
)
def test_reserved_names_without_report_are_refused(name, run_refused_rebuild, meta):
    write_file(meta / name)
    assert "files that tfrecast did not write" in run_refused_rebuild("--overwrite")


def test_unrelated_meta_files_are_preserved(restore_earlier_output, rebuild, meta):
    names = ["notes", "rejects/rejects-1.parquet", "failed/notes", "staging/run-mine/x"]
    for name in names:
        write_file(meta / name)
    assert rebuild("--overwrite", "--min_rows", 99).code == 1
    assert rebuild("--overwrite").code == 0
    assert sorted(read_files(meta)) == sorted(
        [*names, "pieces.ledger", "report.json", "schema.yaml"]
    )


def test_failed_run_preserves_existing_directories(run_refused_rebuild, output, meta):
    write_file(output / "notes")
    meta.mkdir()
    assert "notes" in run_refused_rebuild()


def test_file_created_during_run_is_preserved(restore_earlier_output, rebuild, output, monkeypatch):
    before = read_files(output)
    intercept_calls(monkeypatch, ["open_file"], lambda *_: write_file(output / "late", b"x"))
    assert rebuild("--overwrite").code == 2
    assert read_files(output) == {**before, "late": b"x"}


@pytest.mark.parametrize(
    ("pattern", "target", "meta_dir"),
    [
        ("in", "in", None),
        ("in", "in/out", None),
        ("in", "alias", None),
        ("in/data-*", "in", None),
        ("in/data-*", ".", "../elsewhere"),
        ("in", "out", "in"),
        ("in", "out", "in/meta"),
        ("in/*", "in/out", None),
        ("in/**", "in/deep/out", None),
        ("in/**/*", "out", "in/meta"),
    ],
)
def test_output_overlapping_input_is_refused(
    pattern, target, meta_dir, data, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "alias").symlink_to("in")
    before = set(tmp_path.rglob("*"))
    with pytest.raises(UsageError, match="overlaps the input"):
        convert(pattern, target, PARSED_NUMBERED_SCHEMA, meta_dir=meta_dir, overwrite=True)
    assert set(tmp_path.rglob("*")) == before


def test_output_outside_input_glob_can_be_rebuilt(data):
    for _ in range(2):
        convert(data / "data-*", data / "out", PARSED_NUMBERED_SCHEMA, overwrite=True)
    assert read_ids(data / "out") == list(range(10))


def test_input_symlink_to_output_shard_is_refused(data, output, tmp_path):
    convert(data, output, PARSED_NUMBERED_SCHEMA, format="tfrecord")
    (tmp_path / "link").symlink_to(next(output.glob("part-*")))
    with pytest.raises(UsageError, match="overlaps the input"):
        convert(tmp_path / "link", output, PARSED_NUMBERED_SCHEMA, overwrite=True)


@pytest.mark.parametrize("path", ["/", "s3://bucket", "/table/dt=2027-01-01"])
def test_root_and_partition_outputs_require_meta_dir(path):
    with pytest.raises(UsageError, match="pass --meta_dir"):
        resolve_meta_directory(path, None)


def test_meta_dir_is_validated(run_refused_rebuild, rebuild, output, tmp_path):
    output.parent.mkdir()
    assert "one within the other" in run_refused_rebuild("--meta_dir", output / "meta")
    assert "one within the other" in run_refused_rebuild("--meta_dir", output.parent)
    assert "different file systems" in run_refused_rebuild("--meta_dir", "s3://bucket/meta")
    assert "is a file" in run_refused_rebuild("--meta_dir", tmp_path / "schema.yaml")
    assert rebuild("--meta_dir", tmp_path / "meta").code == 0
    assert (list_names(output.parent), len(list_names(tmp_path / "meta"))) == (["out"], 3)


@pytest.mark.parametrize("is_named", [True, False])
def test_shared_meta_directory_is_refused(is_named, run_refused_rebuild, data, meta, tmp_path):
    convert(data, tmp_path / "other", PARSED_NUMBERED_SCHEMA, meta_dir=meta)
    assert f"describes {tmp_path}/other" in run_refused_rebuild(*["--meta_dir", meta] * is_named)


def test_deleted_output_is_rebuilt(restore_earlier_output, rebuild, output, meta):
    shutil.rmtree(output)
    assert rebuild().code == 0
    assert list_names(meta) == ["pieces.ledger", "report.json", "schema.yaml"]


@pytest.mark.parametrize("operation", ["open_file", "move_file"], ids=["reading", "publishing"])
def test_concurrent_run_fails_on_lock(operation, data, output, meta, tmp_path, monkeypatch):
    arrived, resume = threading.Event(), threading.Event()
    intercept_calls(monkeypatch, [operation], lambda *_: arrived.set() or resume.wait(60))
    with ThreadPoolExecutor() as pool:
        first = pool.submit(convert, data, output, PARSED_NUMBERED_SCHEMA)
        try:
            assert arrived.wait(60)
            for target, meta_dir in [
                (output, None),
                (output, tmp_path / "m"),
                (tmp_path / "o", meta),
            ]:
                with pytest.raises(StorageError, match="holds the lock") as raised:
                    convert(data, target, PARSED_NUMBERED_SCHEMA, meta_dir=meta_dir, overwrite=True)
        finally:
            resume.set()
    assert (raised.value.exit_code, first.result()["status"]) == (3, "succeeded")
    assert (read_ids(output), list_names(meta)) == (
        list(range(10)),
        ["pieces.ledger", "report.json", "schema.yaml"],
    )
    assert list_names(tmp_path) == ["in", "site"]


def test_file_system_without_flock_or_fsync_is_supported(rebuild, output, monkeypatch):
    def raise_unsupported(*arguments):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr("fcntl.flock", raise_unsupported)
    monkeypatch.setattr("os.fsync", raise_unsupported)
    assert (rebuild().code, read_ids(output)) == (0, list(range(10)))


def test_modified_shard_with_same_size_and_mtime_is_preserved(
    restore_earlier_output, run_refused_rebuild, output
):
    shard = min(output.glob("part-*"))
    before = shard.stat()
    shard.write_bytes(bytes(before.st_size))
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert f"did not write: {shard.name}" in run_refused_rebuild("--overwrite")


def test_shards_are_read_only_if_version_changed(
    restore_earlier_output, rebuild, output, monkeypatch
):
    opened = []
    intercept_calls(monkeypatch, ["open_file"], lambda _, path: opened.append(path))
    assert rebuild("--overwrite", "--num_shards=3").code == 0
    assert [path for path in opened if "/out/" in path] == []
    restore_earlier_output()
    assert rebuild("--overwrite").code == 0
    assert len([path for path in opened if "/out/" in path]) == 3


def test_edited_schema_is_preserved_unless_passed_as_schema(
    restore_earlier_output, run_refused_rebuild, rebuild, meta
):
    saved = meta / "schema.yaml"
    saved.write_text(edited := saved.read_text().replace("int64", "int32"))
    assert "schema.yaml has been edited" in run_refused_rebuild("--overwrite")
    assert "would replace" in run_refused_rebuild("--overwrite", "--schema", saved, "--columns=id")
    assert (rebuild("--overwrite", "--schema", saved).code, saved.read_text()) == (0, edited)


def test_format_version_1_schema_is_backed_up(rebuild, output, meta):
    shutil.copytree(Path(__file__).parent / "format_version_1", output.parent)
    (meta / "schema.yaml").write_text("features: {id: int32}")
    outcome = rebuild("--overwrite")
    (backup,) = meta.glob("schema-*.yaml")
    assert (outcome.code, f"is kept as {backup}" in outcome.err) == (0, True)
    assert backup.read_text() == "features: {id: int32}"


@pytest.mark.parametrize("directory", ["rejects", "failed/rejects"])
def test_unlisted_file_named_like_rejects_is_preserved(directory, rebuild, meta):
    assert [rebuild().code, rebuild("--overwrite", "--min_rows=99").code] == [0, 1]
    write_file(meta / directory / "rejects-20270104.parquet")
    assert rebuild("--overwrite", "--rebuild").code == 0
    assert (meta / directory / "rejects-20270104.parquet").exists()


def test_reserved_names_in_other_meta_directory_are_refused(
    rebuild, run_refused_rebuild, cli, data, meta
):
    assert rebuild().code == 0
    for name in ("failed", "rejects/x"):
        assert "in the meta directory" in run_refused_rebuild("--output", meta / name)
    assert cli("infer", "--input", data, "--output", meta / "publishing.json").code == 2


@pytest.mark.parametrize("split_flags", [[], ["--split=a=1/2,b=1/2"]], ids=["flat", "splits"])
@pytest.mark.parametrize("has_meta_dir", [False, True], ids=["default meta", "meta elsewhere"])
def test_path_inside_another_output_is_refused(
    split_flags, has_meta_dir, rebuild, run_refused_rebuild, cli, data, output, tmp_path
):
    assert (
        rebuild(*split_flags, *(["--meta_dir", tmp_path / "meta"] if has_meta_dir else [])).code
        == 0
    )
    (tmp_path / "alias").symlink_to(output)
    other_output = "--output", tmp_path / "other"
    for flags in (
        ["--output", output / "inner"],
        ["--output", tmp_path / "alias/a/deeper", "--meta_dir", tmp_path / "m"],
        [*other_output, "--meta_dir", output / "m"],
        [*other_output, "--meta_dir", output],
    ):
        assert f"inside the output {output}" in run_refused_rebuild(*flags)
    assert cli("infer", "--input", data, "--output", output / "schema.yaml").code == 2


def test_table_with_external_success_marker_accepts_partitions(rebuild, tmp_path):
    write_file(tmp_path / "table/_SUCCESS", b"")
    for day in (1, 2):
        flags = "--output", tmp_path / f"table/day={day}", "--meta_dir", tmp_path / f"meta/{day}"
        assert rebuild(*flags).code == 0


def test_meta_files_have_no_data_suffix(
    restore_earlier_output, rebuild, data, output, meta, monkeypatch
):
    suffixes = set()
    intercept_calls(
        monkeypatch, WRITE_METHODS, lambda *_: suffixes.update(p.suffix for p in meta.rglob("*"))
    )
    (data / "bad").write_bytes(frame_records([b"\xff"]))
    assert rebuild("--overwrite").code == 1
    query = f"SELECT count(*) FROM read_parquet('{output.parent}/**/*.parquet')"
    assert duckdb.sql(query).fetchall() == [(6,)]
    assert rebuild("--overwrite", "--max_rejects=1", "--shuffle_seed=1").code == 0
    assert suffixes == {"", ".json", ".ledger", ".yaml"}


def test_forked_child_does_not_hold_lock(data, output, monkeypatch):
    read_fd, write_fd = os.pipe()
    children = []

    def fork_once(*_):
        if not children:
            children.append(os.fork())
            if not children[0]:
                os.read(read_fd, 1)
                os._exit(0)

    intercept_calls(monkeypatch, ["move_file"], fork_once)
    try:
        convert(data, output, PARSED_NUMBERED_SCHEMA)
        assert (
            convert(data, output, PARSED_NUMBERED_SCHEMA, overwrite=True)["status"] == "succeeded"
        )
    finally:
        os.write(write_fd, b"x")
        os.waitpid(children[0], 0)
