"""Exact shards of plain input are written in one pass, after its records have been counted."""

import random

import pytest

from support.conversions import (
    PARSED_NUMBERED_SCHEMA,
    PARSED_PADDED_SCHEMA,
    parametrize_readers,
    read_ids,
    read_ids_by_shard,
)
from support.conversions import convert_in_bundles as convert
from support.datasets import make_records, write_dataset
from support.interception import intercept_calls
from support.records import frame_records, make_example, write_tfrecords
from tfrecast import DataError
from tfrecast.conversion.counting import CountRecords

pytestmark = pytest.mark.usefixtures("loop_executor")


@pytest.fixture(autouse=True)
def spills(monkeypatch):
    paths = []
    intercept_calls(
        monkeypatch,
        ["create_file"],
        lambda _, path, *__: paths.extend([path] * ("/spill-" in path)),
    )
    return paths


@parametrize_readers
@pytest.mark.parametrize("seed", range(8))
def test_exact_shards_need_no_spill(tmp_path, spills, seed, reader):
    rng, total = random.Random(seed), 0
    counts = [rng.choice([0, 1, 5, 120]) for _ in range(6)] + [100]
    for index, count in enumerate(counts):
        # Payloads that are TFRecords themselves would mislead a search for a header.
        nested = (frame_records([b"x"] * rng.choice([0, 3, 60])) for _ in range(count))
        records = [make_example({"id": total + n, "data": data}) for n, data in enumerate(nested)]
        total += len(records)
        write_tfrecords(tmp_path / "in" / str(index), records)
    shards = rng.choice([2, 7, 31, total + 3])
    report = convert(
        tmp_path / "in", tmp_path / "out", PARSED_PADDED_SCHEMA, num_shards=shards, reader=reader
    )
    lengths = [total // shards + (n < total % shards) for n in range(shards)]
    assert list(map(len, read_ids_by_shard(tmp_path / "out"))) == lengths
    assert read_ids(tmp_path / "out") == list(range(total))
    assert [(file["compression"], file["records"]) for file in report["inputs"]] == [
        ("none", count) for count in counts
    ]
    assert spills == []


@pytest.mark.parametrize("invalid_index", [0, 333, 334, 999])
def test_invalid_record_reports_index_and_offset(tmp_path, invalid_index):
    records = make_records(range(1000))
    records[invalid_index] = make_example({"id": 0.5, "name": ""})
    data = write_tfrecords(tmp_path / "data", records)
    with pytest.raises(DataError) as caught:
        convert(data, tmp_path / "out", PARSED_NUMBERED_SCHEMA, num_shards=3)
    assert (caught.value.record_index, caught.value.byte_offset) == (
        invalid_index,
        len(frame_records(records[:invalid_index])),
    )
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "trailing_bytes", [b"\0", frame_records([b"payload"])[:-1], b"no header at all"]
)
def test_trailing_corruption_is_detected(tmp_path, spills, trailing_bytes):
    data = write_dataset(tmp_path / "in", [500, 500])
    first = min(data.iterdir())
    first.write_bytes(first.read_bytes() + trailing_bytes)
    with pytest.raises(DataError, match="record 500"):
        convert(data, tmp_path / "out", PARSED_NUMBERED_SCHEMA, rows_per_shard=400)
    convert(data, tmp_path / "out", PARSED_NUMBERED_SCHEMA, rows_per_shard=400, allow_damaged=True)
    assert list(map(len, read_ids_by_shard(tmp_path / "out"))) == [400, 400, 200]
    assert spills


@pytest.mark.parametrize("rows_after", [10, 2000])
def test_file_rewritten_after_count_fails(tmp_path, monkeypatch, rows_after):
    data, merge = (
        write_tfrecords(tmp_path / "data", make_records(range(1000))),
        CountRecords.merge_results,
    )

    def merge_then_rewrite(stage, state, results):
        write_tfrecords(data, make_records(range(rows_after)))
        return merge(stage, state, results)

    monkeypatch.setattr(CountRecords, "merge_results", merge_then_rewrite)
    with pytest.raises(DataError, match="changed"):
        convert(data, tmp_path / "out", PARSED_NUMBERED_SCHEMA, num_shards=3)
