"""A rebuild reuses unchanged results, and its output is identical to a fresh run's."""

import contextlib
import copyreg
import itertools
import os
import pickle
import random
import shutil
import time
from dataclasses import replace

import pytest

from support.conversions import (
    PARSED_NUMBERED_SCHEMA,
    SMALL_SIZES,
    convert_in_bundles,
    list_names,
    read_ids,
    read_report,
)
from support.datasets import make_records, read_files
from support.interception import WRITE_METHODS, intercept_calls
from support.records import frame_records, write_tfrecords
from tfrecast import DataError, Schema, StorageError, UsageError
from tfrecast.conversion.cache_index import CacheEntry
from tfrecast.storage import local

pytestmark = pytest.mark.usefixtures("loop_executor")

NARROW = Schema.parse("features: {id: int32, name: string}")
STRATEGIES = {
    "flat": {},
    "splits": {"split": "a=2/3,b=1/3"},
    "partitions": {"add": "third=id % 3", "partition_by": "third"},
    "shuffled": {"shuffle_seed": 1, "num_shards": 2},
}
CHANGES = [{"format": "tfrecord"}, {"where": "id % 5 > 0"}, {"schema": NARROW}]
CHANGES += [
    {"max_rejects": 2},
    {"allow_damaged": True},
    {"add": "third=_record % 3"},
    {"columns": "*"},
    {"stats": True},
]
COMPARED_REPORT_KEYS = ("records_read", "records_written", "records_rejected", "records_filtered")
COMPARED_REPORT_KEYS += (
    "splits",
    "inputs",
    "shards",
    "columns",
    "violations",
    "damaged",
    "warnings",
)


@pytest.fixture(autouse=True)
def disable_delays(monkeypatch):
    """Trusts timestamps immediately, since a full run separates the changes in these tests."""
    monkeypatch.setattr(local, "_FINE_TICK_NS", 0)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def write_file(path, first, count=100):
    # Equal lengths, so that a rewrite can keep the size.
    return write_tfrecords(path, [*make_records(range(first, first + count)), b"\xff"], "none")


@pytest.fixture
def data(tmp_path):
    for index in range(12):
        write_file(tmp_path / f"in/{10 * index:03}", 1000 + 100 * index)
    return tmp_path / "in"


@pytest.fixture
def run_convert(data, output):
    def run_convert(target=output, schema=PARSED_NUMBERED_SCHEMA, **options):
        return convert_in_bundles(
            data, target, schema, **{"max_rejects": 99, "overwrite": True} | options
        )

    return run_convert


def record_paths(monkeypatch, operations):
    paths = []
    intercept_calls(monkeypatch, operations, lambda _, path, *__: paths.append(str(path)))
    return paths


def fail_from_call(monkeypatch, call_index, operations=WRITE_METHODS):
    """Fails `operations` from `call_index` onwards, which to storage is equivalent to a kill."""
    calls = itertools.count()

    def raise_error(*_):
        if next(calls) >= call_index:
            raise OSError("injected failure")

    intercept_calls(monkeypatch, operations, raise_error)


def run_and_snapshot(run_convert, target, options):
    try:
        report = run_convert(target, **options)
    except DataError as error:
        return error.reason
    rejects = read_files(target.with_suffix(".meta") / "rejects")
    documents = {
        name: (target.with_suffix(".meta") / name).read_bytes()
        for name in report["documents"].keys() & {"schema.yaml", "stats.json"}
    }
    return read_files(target), rejects, documents, [report[field] for field in COMPARED_REPORT_KEYS]


@pytest.mark.parametrize("seed", range(12))
def test_random_history_matches_fresh_run(
    seed, run_convert, data, output, meta, tmp_path, monkeypatch
):
    rng = random.Random(seed)
    strategy = list(STRATEGIES.values())[seed % len(STRATEGIES)]
    # Smaller bundles, so that there are several bundle groups too.
    strategy = strategy | {
        "sizes": replace(SMALL_SIZES, bundle=1500 if "partition_by" in strategy else 12_000)
    }
    options, reused = strategy, 0
    run_convert(**options)

    def choose_file(directory, pattern="*"):
        return rng.choice(sorted(p for p in directory.rglob(pattern) if p.is_file()) or [None])

    for iteration in range(10):
        file, first = choose_file(data), rng.randrange(1000, 9000)
        action = rng.choice(
            [
                "add",
                "remove",
                "rewrite",
                "rename",
                "truncate",
                "options",
                "shard",
                "meta",
                "kill",
                "kill",
                "nothing",
            ]
        )
        if action in ("add", "kill"):
            write_file(data / f"{rng.randrange(130):03}x", first, rng.choice([0, 100, 500]))
        if action == "remove":
            file.unlink()
        elif action == "rewrite":
            before = file.stat()
            file.write_bytes(frame_records([*make_records(range(first, first + 100)), b"\xff"]))
            os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        elif action == "rename":
            file.rename(data / f"{rng.randrange(130):03}y")
        elif action == "truncate":
            file.write_bytes(file.read_bytes()[:-3])
            options = options | {"allow_damaged": True}
        elif action == "options":
            options = strategy | rng.choice(CHANGES)
        elif action == "shard" and (shard := choose_file(output, "part-*")):
            shard.write_bytes(bytes(shard.stat().st_size))
            with pytest.raises(UsageError, match="delete it if it is damaged"):
                run_convert(**options)
            shard.unlink()
        elif action == "meta" and (
            document := choose_file(meta, rng.choice(["rejects-*", "*.ledger"]))
        ):
            document.write_bytes(document.read_bytes()[::-1])
            if iteration % 2:
                document.unlink()
        elif action == "kill":
            with monkeypatch.context() as patch, contextlib.suppress(StorageError, DataError):
                fail_from_call(patch, rng.randrange(120))
                run_convert(**options)
        shutil.rmtree(tmp_path / "fresh", ignore_errors=True)
        expected = run_and_snapshot(run_convert, tmp_path / "fresh/out", options)
        assert run_and_snapshot(run_convert, output, options) == expected, (iteration, action)
        assert not (meta / "staging").exists()
        if isinstance(expected, str):
            options = options | {"max_rejects": 99, "allow_damaged": True}
        else:
            reused += read_report(meta)["records_reused"]
    assert reused or "shuffle_seed" in strategy


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("schema", [PARSED_NUMBERED_SCHEMA, None], ids=["given", "inferred"])
def test_unchanged_job_reads_and_writes_nothing(strategy, schema, run_convert, output, monkeypatch):
    first = run_convert(schema=schema, **STRATEGIES[strategy])
    before, opened = read_files(output.parent), record_paths(monkeypatch, ["open_file"])
    written = record_paths(monkeypatch, ["create_file", "move_file", "copy_file"])
    second = run_convert(schema=schema, **STRATEGIES[strategy])
    assert second == first | {"records_reused": first["records_read"], "unchanged": True}
    assert (written, read_files(output.parent)) == ([], before)
    # Format detection opens the first file once.
    assert len([path for path in opened if "/in/" in path or "/out/" in path]) <= 1


@pytest.mark.parametrize("strategy", ["flat", "splits", "partitions"])
def test_new_file_invalidates_only_adjacent_bundles(
    strategy, run_convert, data, output, monkeypatch
):
    for index in range(120):
        write_file(data / f"{index:03}z", 1000)
    run_convert(**STRATEGIES[strategy], max_rejects="1%")
    for position in ("000", "064", "200"):
        write_file(data / f"{position}new", 5000)
        opened = record_paths(monkeypatch, ["open_file"])
        report = run_convert(**STRATEGIES[strategy], max_rejects="1%")
        reread_file_count = (report["records_read"] - report["records_reused"]) // 101
        assert 0 < reread_file_count <= (60 if strategy == "partitions" else 5)
        assert not [path for path in opened if "/out/" in path]


def test_statistics_and_checks_include_reused_results(run_convert, data, meta, tmp_path):
    run_convert()
    assert run_convert(max_drift=0.5)["records_reused"] == 0
    write_file(data / "new", 1500)
    assert run_convert(stats=True)["records_reused"] > 0
    run_convert(tmp_path / "fresh", stats=True)
    assert (meta / "stats.json").read_bytes() == (tmp_path / "fresh.meta/stats.json").read_bytes()
    (data / "000").unlink()
    with pytest.raises(DataError, match="max_shrink"):
        run_convert(stats=True, max_shrink="1%")


def test_cached_result_ignores_copyreg_registrations(monkeypatch):
    monkeypatch.setitem(copyreg.dispatch_table, DataError, lambda _: (print, ()))
    error = DataError("bad", "fix it", "missing")
    assert CacheEntry.from_result(error).load_result().to_json() == error.to_json()


@pytest.mark.parametrize("format", ["parquet", "tfrecord"])
def test_input_with_splits_and_partitions_is_reused(format, run_convert, output, tmp_path):
    run_convert(format=format, **STRATEGIES["splits"], **STRATEGIES["partitions"])
    first = convert_in_bundles(output, tmp_path / "again")
    assert convert_in_bundles(output, tmp_path / "again", overwrite=True)["unchanged"]
    second = convert_in_bundles(output, tmp_path / "again", overwrite=True, min_rows=2)
    assert (second["records_reused"], second["shards"]) == (1200, first["shards"])


def test_checks_include_reused_results(run_convert, data, output):
    run_convert()
    write_file(data / "new", 5000)
    with pytest.raises(DataError, match="13 of the 1,313 records read are bad"):
        run_convert(max_rejects=12)
    with pytest.raises(DataError, match="found 1,300 good records"):
        run_convert(min_rows=1301)
    assert run_convert(min_rows=1300)["records_reused"] > 1000


@pytest.mark.parametrize("strategy", ["flat", "partitions"])
@pytest.mark.parametrize("error_type", [KeyboardInterrupt, OSError])
def test_interrupted_run_keeps_checkpoints(error_type, strategy, rebuild, data, meta, monkeypatch):
    flags = ["--max_rejects=99", *(f"--{k}={v}" for k, v in STRATEGIES[strategy].items())]

    def fail_on_last_file(_, path):
        if path.endswith("in/110"):
            raise error_type()

    for _ in range(3):
        with monkeypatch.context() as patch:
            intercept_calls(patch, ["open_file"], fail_on_last_file)
            stopped = rebuild(*flags, sizes=SMALL_SIZES)
        assert (
            f"source bundles in {meta}/staging, which the next run" in stopped.err.splitlines()[-1]
        )
        assert len(list(meta.glob("staging/*/note-*"))) <= 2 * 11
    for staged in sorted(meta.glob("staging/*/shard-*"))[:2]:
        staged.write_bytes(bytes(staged.stat().st_size))
    resumed = rebuild(*flags, sizes=SMALL_SIZES)
    assert "reused the work of earlier runs" in resumed.err
    assert 500 < read_report(meta)["records_reused"] < 1212
    assert list_names(meta) == ["pieces.ledger", "rejects", "report.json", "schema.yaml"]
    before = read_files(meta.with_suffix(""))
    assert (
        rebuild(*flags, "--overwrite", "--rebuild", sizes=SMALL_SIZES).code,
        read_files(meta.with_suffix("")),
    ) == (0, before)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"rebuild": True}, "--rebuild was given"),
        ({"map": lambda batch: batch}, "a --map function may have changed"),
        ({"schema": NARROW}, "the schema or an option has changed"),
        ({"num_shards": 2}, "any change moves every row"),
    ],
)
def test_report_explains_cache_miss(options, reason, run_convert, data):
    assert (
        run_convert(**{k: v for k, v in options.items() if k in ("map", "num_shards")})[
            "not_reused"
        ]
        is None
    )
    if "num_shards" in options:
        write_file(data / "new", 5000)
    report = run_convert(**options)
    assert (report["records_reused"], reason in report["not_reused"]) == (0, True)


def test_recently_modified_file_is_reread(run_convert, output, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(time, "time_ns", lambda: 0)
        run_convert()
    assert "too recently" in run_convert()["not_reused"]
    assert (run_convert()["records_reused"], len(read_ids(output))) == (1212, 1200)


def test_format_version_1_output_is_rebuilt(run_convert, output):
    shutil.copytree(os.path.dirname(__file__) + "/format_version_1", output.parent)
    assert run_convert()["not_reused"] == "the earlier output has no cache index"


@pytest.mark.parametrize(
    "name",
    [
        b"os\nsystem",
        b"tfrecast.storage.local\nLocalStorage",
        b"tfrecast.validation.scan\nThreadPoolExecutor",
    ],
)
def test_cached_result_rejects_disallowed_classes(name):
    with pytest.raises(pickle.UnpicklingError, match="not allowed in a cached result"):
        CacheEntry(b"c" + name + b"\n.", []).load_result()
