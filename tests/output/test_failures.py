"""Any failure leaves one complete dataset. tests/integration fails every storage call in turn."""

import errno
import json
import os
import random
import shutil
import subprocess

import pytest

from support.conversions import (
    PARSED_NUMBERED_SCHEMA,
    list_names,
    parametrize_formats,
    read_ids,
    read_report,
)
from support.datasets import make_records, read_files
from support.fault_injection import REPLACEMENTS, LocalDestination, Replacement
from support.interception import intercept_calls
from support.records import make_example, write_tfrecords
from tfrecast.output.existing_output import ExistingOutput
from tfrecast.output.lock import OutputLock
from tfrecast.pipelines import convert
from tfrecast.storage import local

pytestmark = pytest.mark.usefixtures("loop_executor")

OPTIONS = {"num_shards": 3, "max_rejects": 1, "overwrite": True}


@pytest.fixture
def data(tmp_path):
    return write_tfrecords(tmp_path / "in", [*make_records(range(10)), b"\xfe"])


@pytest.fixture(params=REPLACEMENTS)
def replacement(request, tmp_path):
    replacement = Replacement(LocalDestination(tmp_path / "site"), tmp_path, request.param)
    replacement.destination.restore_files(replacement.datasets["old"])
    return replacement


def make_enospc_error():
    return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def fail_moves(monkeypatch, is_failing, error=make_enospc_error):
    def raise_error(_, source, target):
        if is_failing(source, target):
            raise error()

    intercept_calls(monkeypatch, ["move_file"], raise_error)


def interrupt_commit(replacement, monkeypatch):
    """Simulates a kill: every write fails from the move of the second shard onwards."""
    moves = []

    def fail_from_second_move(operation, path, *_):
        if operation == "move_file" and "/shard-" in path:
            moves.append(path)
        if len(moves) >= 2:
            raise make_enospc_error()

    with monkeypatch.context() as patch:
        intercept_calls(
            patch,
            ["move_file", "delete_files", "create_file", "delete_tree"],
            fail_from_second_move,
        )
        assert replacement.run_convert() == 3
    assert replacement.check_state() == "unmarked"


def test_transient_move_failure_is_retried(replacement, monkeypatch):
    failures = [True]
    fail_moves(monkeypatch, lambda _, target: "/part-" in target and failures and failures.pop())
    assert (replacement.run_convert(), replacement.check_state(), failures) == (0, "new", [])


@pytest.mark.parametrize("name", ["/part-00001", "/odd=1/", "/schema.yaml"])
def test_permanent_move_failure_rolls_back(replacement, name, monkeypatch, meta):
    if not any(name in f"/{path}" for path in replacement.datasets["new"]):
        pytest.skip("the new dataset has no such file")
    fail_moves(monkeypatch, lambda source, target: name in target and "/spare-" not in source)
    assert (replacement.run_convert(), replacement.check_state()) == (3, "old")
    assert "No space left" in read_report(meta / "failed")["error"]["message"]
    assert list_names(meta) == ["failed", "pieces.ledger", "rejects", "report.json", "schema.yaml"]
    assert not [path for path in meta.parent.rglob("*") if path.is_dir() and not list_names(path)]


def test_interrupt_reports_committed_dataset(replacement, monkeypatch, capfd):
    interrupts = [True]
    fail_moves(
        monkeypatch,
        lambda _, t: "/part-" in t and interrupts and interrupts.pop(),
        KeyboardInterrupt,
    )
    assert (replacement.run_convert(), replacement.check_state()) == (130, "new")
    assert "interrupted\nthe new dataset was complete, and is published" in capfd.readouterr().err


@pytest.mark.parametrize("failure", ["--schema=absent.yaml", "--input=absent", "--min_rows=99"])
def test_next_run_recovers_commit_before_failing(replacement, failure, monkeypatch, capfd):
    interrupt_commit(replacement, monkeypatch)
    assert "delete neither" in capfd.readouterr().err
    assert replacement.run_convert("new", failure) in (1, 2)
    assert replacement.check_state() == "new"


def test_killed_job_reruns_without_overwrite(replacement, monkeypatch):
    interrupt_commit(replacement, monkeypatch)
    assert (replacement.run_convert("old", "--overwrite=false"), replacement.check_state()) == (
        0,
        "old",
    )


def test_missing_staged_shards_cause_rollback(replacement, monkeypatch, meta):
    interrupt_commit(replacement, monkeypatch)
    for shard in meta.glob("staging/*/shard-*"):
        shard.unlink()
    assert (replacement.run_convert("new", "--overwrite=false"), replacement.check_state()) == (
        2,
        "old",
    )


def test_unrecoverable_commit_has_no_success_marker_until_rebuild(
    replacement, monkeypatch, output, meta
):
    interrupt_commit(replacement, monkeypatch)
    shutil.rmtree(meta / "staging")
    min(output.rglob("part-*")).unlink()
    max(output.rglob("part-*")).unlink()
    assert replacement.run_convert("new", "--min_rows=99") == 1
    assert not (output / "_SUCCESS").exists()
    assert (replacement.run_convert("new", "--overwrite=false"), replacement.check_state()) == (
        0,
        "new",
    )
    assert replacement.destination.save_files().keys() == replacement.datasets["new"].keys()


def test_journal_is_not_applied_to_another_output(replacement, monkeypatch, meta, capfd):
    interrupt_commit(replacement, monkeypatch)
    assert (
        replacement.run_convert("new", f"--output={meta.parent}/other", f"--meta_dir={meta}") == 2
    )
    assert "whose publishing is unfinished" in capfd.readouterr().err
    assert (replacement.run_convert(), replacement.check_state()) == (0, "new")


@pytest.mark.parametrize("changed", ["a shard", "the schema", "a new file"])
def test_recovery_preserves_files_written_after_failure(
    changed, replacement, monkeypatch, output, meta
):
    interrupt_commit(replacement, monkeypatch)
    paths = {"a shard": min(output.rglob("part-*")), "the schema": meta / "schema.yaml"}
    path = paths.get(changed, output / "notes")
    path.unlink(missing_ok=True)
    path.write_bytes(b"someone else's")
    before = replacement.destination.save_files()
    assert replacement.run_convert() == 2
    assert replacement.destination.save_files().items() <= before.items()
    assert path.read_bytes() == b"someone else's"
    path.unlink()
    assert (replacement.run_convert(), replacement.check_state()) == (0, "new")


def test_commit_started_concurrently_without_lock_is_recovered(
    replacement, monkeypatch, meta, tmp_path
):
    interrupt_commit(replacement, monkeypatch)
    (meta / "publishing.json").rename(tmp_path / "journal")

    def restore_journal_and_open(lock, *arguments, **options):
        (tmp_path / "journal").rename(meta / "publishing.json")
        return open_staging(lock, *arguments, **options)

    open_staging, existing = (
        OutputLock.open_staging,
        ExistingOutput([], set(), set(), False, False),
    )
    monkeypatch.setattr(OutputLock, "acquire_lock", lambda *_: existing)
    monkeypatch.setattr(OutputLock, "open_staging", restore_journal_and_open)
    assert (replacement.run_convert("old", "--min_rows=99"), replacement.check_state()) == (
        1,
        "new",
    )


def test_format_version_1_journal_identifies_managed_files(
    restore_earlier_output, rebuild, output, meta
):
    (output / "_SUCCESS").unlink()
    (output / "part-00000-of-00009.parquet").write_bytes(b"half")
    staged = meta / f"staging/run-{'a' * 32}/shard-1"
    staged.parent.mkdir(parents=True)
    staged.write_bytes(b"the only copy")
    journal = {"run_id": "a" * 32, "tfrecast_files": [*list_names(output), "_SUCCESS"]}
    (meta / "publishing.json").write_text(json.dumps(journal))
    assert (rebuild().code, staged.exists()) == (1, True)
    assert (rebuild("--max_rejects=1").code, read_ids(output)) == (0, list(range(10)))
    assert list_names(meta) == ["pieces.ledger", "rejects", "report.json", "schema.yaml"]


def test_all_files_are_synced_before_success_marker(data, output, meta, monkeypatch):
    synced, synced_before_marker, fsync = set(), set(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda fd: synced.add(os.fstat(fd).st_ino) or fsync(fd))

    def track_syncs(operation, path, target=None):
        if operation == "move_file":
            synced.discard(os.stat(os.path.dirname(target)).st_ino)
        elif path.endswith("_SUCCESS"):
            synced_before_marker.update(synced)

    intercept_calls(monkeypatch, ["move_file", "create_file"], track_syncs)
    convert(data, output, PARSED_NUMBERED_SCHEMA, add="odd=id % 2", partition_by="odd", **OPTIONS)
    paths = [output, meta, *output.rglob("[!_]*"), *meta.rglob("*")]
    assert [path for path in paths if path.stat().st_ino not in synced_before_marker] == []
    assert (output / "_SUCCESS").stat().st_ino in synced


@pytest.fixture
def output_on_another_device(output, monkeypatch):
    def restrict_to_one_device(call):
        def check_device(source, target, **options):
            if source.startswith(f"{output}/") != target.startswith(f"{output}/"):
                raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))
            call(source, target, **options)

        return check_device

    monkeypatch.setattr(os, "replace", restrict_to_one_device(os.replace))
    monkeypatch.setattr(os, "link", restrict_to_one_device(os.link))


@pytest.mark.parametrize("fault", ["error", "SIGKILL"])
def test_commit_across_devices_survives_faults(
    fault, output_on_another_device, tmp_path, monkeypatch
):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    replacement = Replacement(LocalDestination(tmp_path / "site"), tmp_path, "same names")
    assert {"old", "new"} <= set(replacement.check_fault_points(fault, stride=5))


@parametrize_formats
def test_shard_write_failure_preserves_old_output(
    format, rebuild, restore_earlier_output, output, meta, monkeypatch
):
    def write(file, content):
        raise make_enospc_error()

    old = read_files(output)
    monkeypatch.setattr(local._WritebackFile, "write", write)
    outcome = rebuild("--overwrite", "--max_rejects", 1, "--format", format)
    assert (outcome.code, read_files(output)) == (3, old)
    assert "No space left on device" in outcome.err
    assert "Traceback" not in outcome.err
    assert read_report(meta / "failed")["error"]["type"] == "StorageError"


@pytest.fixture
def small_disk(output):
    output.parent.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=256k", "tmpfs", output.parent]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting is not permitted")
    yield
    subprocess.run(["umount", output.parent], check=True)


def write_random_records(data, rows):
    rng = random.Random(0)
    names = (rng.randbytes(5000).hex() for _ in range(rows))
    write_tfrecords(data, [make_example({"id": 0, "name": name}) for name in names])


@pytest.mark.parametrize("flags", [[], ["--format=tfrecord"], ["--shuffle_seed=1"]], ids=str)
def test_full_disk_preserves_old_output(
    flags, small_disk, restore_earlier_output, rebuild, data, output, meta
):
    old = read_files(output)
    write_random_records(data, 100)
    outcome = rebuild("--overwrite", *flags)
    assert (outcome.code, read_files(output)) == (3, old)
    assert "No space left on device" in read_report(meta / "failed")["error"]["message"]
    assert "staging" not in list_names(meta)
    write_tfrecords(data, make_records([1]))
    assert (rebuild("--overwrite", *flags).code, read_ids(output)) == (0, [1])


@pytest.mark.parametrize("shard_count", [3, 4], ids=["same names", "other names"])
def test_full_output_disk_with_separate_meta_disk_preserves_old_output(
    shard_count, small_disk, rebuild, data, output, tmp_path
):
    flags = "--overwrite", "--meta_dir", tmp_path / "meta"
    write_random_records(data, 9)
    assert rebuild(*flags, "--num_shards=3").code == 0
    old = read_files(output)
    write_random_records(data, 45)
    outcome = rebuild(*flags, "--num_shards", shard_count)
    assert (outcome.code, read_files(output)) == (3, old)
    assert "No space left on device" in outcome.err
    write_tfrecords(data, make_records([1]))
    assert (rebuild(*flags).code, read_ids(output)) == (0, [1])
