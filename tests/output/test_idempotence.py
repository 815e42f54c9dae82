"""Runners may retry a task serially, concurrently, or after the run has ended."""

import contextlib
import random
from functools import partial

import pytest

from support.conversions import (
    PARSED_NUMBERED_SCHEMA,
    convert_in_bundles,
    list_names,
    make_bucket_sizes,
    read_ids,
    read_rejects,
)
from support.datasets import make_records, read_files
from support.interception import (
    RepeatingExecutor,
    intercept_calls,
    run_twice_concurrently,
    run_twice_serially,
    use_executor,
)
from support.records import write_tfrecords
from tfrecast.conversion.commit import CommitOutput
from tfrecast.errors import DataError, StorageError, TfrecastError

convert = partial(convert_in_bundles, sizes=make_bucket_sizes(10_000))
MODES = {
    "default": {},
    "sized": {"shard_size": "4kB"},
    "shuffled": {"shuffle_seed": 1, "num_shards": 20},
    "a tree": {"split": "a=1/2,b=1/2", "add": "third=id % 3", "partition_by": "third"},
}


@pytest.fixture
def data(tmp_path):
    return write_tfrecords(tmp_path / "in", [b"\xfe", *make_records(range(500)), b"\xfe"])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("repeat", [None, run_twice_serially, run_twice_concurrently])
def test_repeated_stages_give_same_output(
    repeat, mode, data, output, meta, restore_earlier_output, monkeypatch
):
    options = {**MODES[mode], "max_rejects": 2, "overwrite": True}
    expected_output = data.with_name("once")
    convert(data, expected_output, PARSED_NUMBERED_SCHEMA, **options)
    if repeat:
        use_executor(monkeypatch, RepeatingExecutor(repeat))
    report = convert(data, output, PARSED_NUMBERED_SCHEMA, direct_runner_bundle_repeat=1, **options)
    assert read_files(output) == read_files(expected_output)
    assert (report["records_read"], len(read_rejects(meta))) == (502, 2)
    assert list_names(meta) == ["pieces.ledger", "rejects", "report.json", "schema.yaml"]


@pytest.mark.parametrize("repeat", [run_twice_serially, run_twice_concurrently])
def test_repeated_failure_handling_is_idempotent(repeat, data, output, meta, monkeypatch):
    errors = []

    def repeat_collecting_errors(action):
        def run_attempt():
            try:
                return action()
            except Exception as error:
                errors.append(error)

        result = repeat(run_attempt)
        if errors:
            raise errors[0]
        return result

    use_executor(monkeypatch, RepeatingExecutor(repeat_collecting_errors))
    with pytest.raises(DataError):
        convert(data, output, PARSED_NUMBERED_SCHEMA, max_rejects=1)
    assert [type(error) for error in errors] == [DataError] * 2
    assert (list_names(meta), len(read_rejects(meta / "failed"))) == (["failed"], 2)


def test_failure_handling_after_lock_release_removes_staging(data, output, meta, monkeypatch):
    calls = use_executor(monkeypatch, RepeatingExecutor()).calls
    with pytest.raises(DataError):
        convert(data, output, PARSED_NUMBERED_SCHEMA, max_rejects=1)
    # A slower attempt recreates this directory after the first attempt has removed it.
    (meta / "staging").mkdir()
    with pytest.raises(DataError):
        calls[-1]()
    assert list_names(meta) == ["failed"]


def test_commit_can_be_replanned_after_partial_moves(data, output, monkeypatch):
    use_executor(monkeypatch, RepeatingExecutor())
    plan_tasks = CommitOutput.plan_tasks

    def plan_again(stage, run):
        stage.run_task(plan_tasks(stage, run)[0])
        return plan_tasks(stage, run)

    monkeypatch.setattr(CommitOutput, "plan_tasks", plan_again)
    convert(data, output, PARSED_NUMBERED_SCHEMA, num_shards=20, max_rejects=2)
    assert read_ids(output) == list(range(500))


@pytest.mark.parametrize("later", ["nothing", "another run", "another run that died publishing"])
def test_stages_repeated_after_run_ends_change_nothing(later, data, output, monkeypatch):
    calls = use_executor(monkeypatch, RepeatingExecutor()).calls
    options = {"num_shards": 3, "max_rejects": 2, "overwrite": True}
    convert(data, output, PARSED_NUMBERED_SCHEMA, **options)
    stragglers = random.Random(0).sample(calls, len(calls))

    def fail_move(operation, source, target):
        if "died" in later and "part-00001" in target:
            raise OSError("injected failure")

    if later != "nothing":
        with monkeypatch.context() as patch, contextlib.suppress(StorageError):
            intercept_calls(patch, ["move_file"], fail_move)
            convert(data, output, PARSED_NUMBERED_SCHEMA, shuffle_seed=1, **options)
    before = read_files(output.parent)
    assert ("out/_SUCCESS" in before) == ("died" not in later)
    for straggler in stragglers:
        with contextlib.suppress(OSError, TfrecastError):
            straggler()
    assert read_files(output.parent) == before
