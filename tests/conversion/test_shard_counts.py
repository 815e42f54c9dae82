import random
from dataclasses import replace

import numpy as np
import pytest

from support.conversions import (
    PARSED_NUMBERED_SCHEMA,
    PARSED_PADDED_SCHEMA,
    SMALL_SIZES,
    list_names,
    parametrize_compressions,
    parametrize_formats,
    read_ids,
    read_ids_by_shard,
)
from support.conversions import convert_in_bundles as convert
from support.datasets import make_records, write_dataset
from support.records import frame_records, make_example, read_tfrecords, write_tfrecords
from tfrecast.codec.messages import SequenceExample
from tfrecast.conversion import sharding
from tfrecast.conversion.buckets import Bucket
from tfrecast.errors import UsageError

pytestmark = pytest.mark.usefixtures("loop_executor")

SKEWS = {
    "one huge shard among empty ones": ([0, 0, 1003, 0, 0], "none"),
    "one large gzip": ([1003], "gzip"),
    "uneven": ([1, 700, 0, 2, 300], "zlib"),
}
COUNTS = {
    "7 shards": ({"num_shards": 7}, [144, 144, 143, 143, 143, 143, 143]),
    "1 shard": ({"num_shards": 1}, [1003]),
    "400 rows": ({"rows_per_shard": 400}, [400, 400, 203]),
    "a divisor": ({"rows_per_shard": 59}, [59] * 17),
}


@parametrize_formats
@pytest.mark.parametrize("skew", SKEWS)
@pytest.mark.parametrize("case", COUNTS)
def test_row_counts_are_exact_and_order_is_preserved(case, skew, format, tmp_path):
    options, counts = COUNTS[case]
    data, output = write_dataset(tmp_path / "in", *SKEWS[skew]), tmp_path / "out"
    convert(data, output, PARSED_NUMBERED_SCHEMA, format=format, **options)
    assert list(map(len, read_ids_by_shard(output))) == counts
    assert read_ids(output) == list(range(1003))
    shards = [f"part-{n:05}-of-{len(counts):05}.{format}" for n in range(len(counts))]
    assert list_names(output) == ["_SUCCESS", *shards]


@parametrize_formats
def test_large_gzip_file_gives_multiple_shards_by_default(format, tmp_path):
    data, output = write_dataset(tmp_path / "in", [500], "gzip"), tmp_path / "out"
    sizes = replace(SMALL_SIZES, max_shard=1, row_group=1000, block=400)
    assert (
        len(convert(data, output, PARSED_NUMBERED_SCHEMA, format=format, sizes=sizes)["shards"]) > 2
    )
    assert read_ids(output) == list(range(500))


def test_many_small_files_are_combined(tmp_path):
    data = write_dataset(tmp_path / "in", [1, 0] * 2500)
    assert len(convert(data, tmp_path / "default", PARSED_NUMBERED_SCHEMA)["shards"]) < 100
    convert(data, tmp_path / "exact", PARSED_NUMBERED_SCHEMA, format="tfrecord", num_shards=4)
    assert list(map(len, read_ids_by_shard(tmp_path / "exact"))) == [625] * 4
    assert read_ids(tmp_path / "default") == read_ids(tmp_path / "exact") == list(range(2500))


@parametrize_formats
@pytest.mark.parametrize("seed", [None, 0])
def test_shard_count_above_row_count_gives_empty_shards(format, seed, tmp_path):
    data, output = write_dataset(tmp_path / "in", [2, 1]), tmp_path / "out"
    convert(data, output, PARSED_NUMBERED_SCHEMA, format=format, num_shards=5, shuffle_seed=seed)
    assert list(map(len, read_ids_by_shard(output))) == [1, 1, 1, 0, 0]
    assert sorted(read_ids(output)) == [0, 1, 2]


@parametrize_formats
@pytest.mark.parametrize(
    "options",
    [{}, {"num_shards": 3}, {"rows_per_shard": 2}, {"shard_size": "1MB"}, {"shuffle_seed": 1}],
    ids=str,
)
def test_empty_input_gives_readable_shards(options, format, tmp_path):
    data, output = write_dataset(tmp_path / "in", [0, 0]), tmp_path / "out"
    convert(data, output, PARSED_NUMBERED_SCHEMA, format=format, min_rows=0, **options)
    assert read_ids_by_shard(output) == [[]] * options.get("num_shards", 1)


@parametrize_compressions
def test_nested_tfrecord_payloads_survive_file_splitting(compression, tmp_path):
    records = [
        make_example({"id": n, "data": frame_records(make_records(range(n % 9)))})
        for n in range(300)
    ]
    data, output = write_tfrecords(tmp_path / "in", records), tmp_path / "out"
    convert(data, output, PARSED_PADDED_SCHEMA, format="tfrecord", compression=compression)
    shards = sorted(output.glob("part-*"))
    assert len(shards) >= 4
    written = [record for shard in shards for record in read_tfrecords(shard)]
    parse = SequenceExample.FromString
    assert list(map(parse, written)) == list(map(parse, records))


def test_rejects_are_excluded_from_rows_per_shard(tmp_path):
    records = [record for valid in make_records(range(300)) for record in (valid, b"\xff")]
    data, output = write_tfrecords(tmp_path / "in", records), tmp_path / "out"
    convert(data, output, PARSED_NUMBERED_SCHEMA, rows_per_shard=150, max_rejects="50%")
    assert read_ids_by_shard(output) == [list(range(150)), list(range(150, 300))]


def test_excessive_shard_count_is_refused(tmp_path):
    data = write_dataset(tmp_path / "in", [10])
    with pytest.raises(UsageError, match="requires 1,200,000 shards"):
        convert(
            data,
            tmp_path / "out",
            PARSED_NUMBERED_SCHEMA,
            num_shards=600_000,
            add="odd=id % 2",
            partition_by="odd",
        )
    assert not (tmp_path / "out").exists()


def test_write_tasks_cover_each_row_once():
    rng = random.Random(0)
    for _ in range(300):
        counts = [rng.choice([1, 2, 50]) for _ in range(rng.randint(1, 9))]
        buckets = [Bucket("", (n,), c, rng.choice([10, 9000]), []) for n, c in enumerate(counts)]
        boundaries = sharding.divide_rows(sum(counts), rng.randint(1, 30))
        tasks = [
            run for task in sharding.plan_writes([("", buckets, boundaries)], 4000) for run in task
        ]
        assert [rows for task in tasks for rows in task.shard_rows] == np.diff(boundaries).tolist()
        selected = [
            [(b.index_path, row) for b, rows in task.sources for row in rows] for task in tasks
        ]
        assert list(map(len, selected)) == [sum(task.shard_rows) for task in tasks]
        all_rows = [(bucket.index_path, row) for bucket in buckets for row in range(bucket.rows)]
        assert [row for rows in selected for row in rows] == all_rows
