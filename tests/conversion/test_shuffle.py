import random
from dataclasses import replace

import numpy as np
import pytest

from support.conversions import (
    PARSED_NUMBERED_SCHEMA,
    SMALL_SIZES,
    make_bucket_sizes,
    parametrize_formats,
    read_ids,
    read_ids_by_shard,
)
from support.conversions import convert_in_bundles as convert
from support.datasets import read_files, write_dataset
from support.interception import intercept_calls, use_loop_executor
from support.records import make_example, write_tfrecords
from tfrecast import Schema
from tfrecast.conversion.buckets import Bucket

MIXED_SCHEMA = Schema.parse(
    b"""
features:
  id: int64
  score: {dtype: float32, nullable: true}
  flag: {dtype: bool, nullable: true}
  pair: {dtype: int64, shape: [2], nullable: true}
  tags: {dtype: string, shape: [-1], nullable: true}
sequence_features:
  steps: {dtype: int64, shape: [-1]}
""",
    "mixed.yaml",
)
# The 99.99th percentile of chi-squared with 81 degrees of freedom, and its 0.01st.
MAX_CHI_SQUARED, MIN_CHI_SQUARED = 137, 42


def write_mixed(directory):
    rng = random.Random(0)

    def make_record(index):
        optional = {"score": index / 4, "flag": 1, "pair": [index, 0], "tags": ["a", "bc"]}
        present = {key: value for key, value in optional.items() if rng.random() < 0.6}
        return make_example({"id": index, **present}, {"steps": [[index]] * (index % 3)})

    for name, indexes in {"a": range(5), "b": range(5, 400), "c": range(400, 450)}.items():
        write_tfrecords(directory / name, list(map(make_record, indexes)))
    return directory


def compute_chi_squared(first, second, rows):
    """Returns the independence statistic of two sequences of values below `rows`, by decile."""
    table = np.histogram2d(first, second, 10, [(0, rows)] * 2)[0]
    return ((table - table.mean()) ** 2 / table.mean()).sum()


@parametrize_formats
@pytest.mark.parametrize(
    "options",
    [{}, {"num_shards": 3}, {"shard_size": "8kB"}, {"shuffle_seed": 5, "rows_per_shard": 200}],
    ids=str,
)
def test_output_is_independent_of_worker_count_and_reader(options, format, tmp_path):
    data = write_mixed(tmp_path / "in")
    options = {
        **options,
        "format": format,
        "compression": "gzip",
        "sizes": make_bucket_sizes(20_000),
    }
    convert(data, tmp_path / "one", MIXED_SCHEMA, direct_num_workers=1, **options)
    convert(data, tmp_path / "two", MIXED_SCHEMA, direct_num_workers=2, reader="scan", **options)
    assert read_files(tmp_path / "one") == read_files(tmp_path / "two")
    assert sorted(read_ids(tmp_path / "one")) == list(range(450))


@parametrize_formats
@pytest.mark.parametrize(
    ("sizes", "depth"),
    [
        (SMALL_SIZES, 1),
        (make_bucket_sizes(8000), 2),
        (replace(make_bucket_sizes(8000), bundle=200), 2),
    ],
    ids=["one pass", "scattered again", "in larger bundles"],
)
def test_shuffle_mixes_across_and_within_shards(sizes, depth, format, tmp_path, monkeypatch):
    depths, make_permutation = set(), Bucket.make_permutation
    monkeypatch.setattr(
        Bucket,
        "make_permutation",
        lambda b, seed: depths.add(len(b.index_path)) or make_permutation(b, seed),
    )
    data, output = write_dataset(tmp_path / "in", [2000, 10, 990]), tmp_path / "out"
    convert(
        data,
        output,
        PARSED_NUMBERED_SCHEMA,
        format=format,
        shuffle_seed=0,
        num_shards=10,
        sizes=sizes,
    )
    order = read_ids(output)
    assert min(depths) == depth
    assert sorted(order) == list(range(3000))
    assert list(map(len, read_ids_by_shard(output))) == [300] * 10
    for before in (range(3000), np.roll(order, 1)):
        assert MIN_CHI_SQUARED < compute_chi_squared(before, order, 3000) < MAX_CHI_SQUARED
    assert 0.47 < np.mean(np.diff(order) > 0) < 0.53


@pytest.mark.parametrize("passes", [0, 2], ids=["on the worker's disk", "in staging"])
def test_row_positions_are_uniform_after_rescattering(passes, tmp_path, monkeypatch):
    monkeypatch.setattr("tfrecast.conversion.strategies._RESCATTER_PASSES", passes)
    use_loop_executor(monkeypatch)
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    data, orders = write_dataset(tmp_path / "in", [6, 4]), []
    for seed in range(100):
        convert(
            data,
            tmp_path / f"{seed}",
            PARSED_NUMBERED_SCHEMA,
            shuffle_seed=seed,
            format="tfrecord",
            sizes=make_bucket_sizes(400),
        )
        orders += read_ids(tmp_path / f"{seed}")
    # Each run fills each position once, which inflates the statistic by 10/9.
    statistic = compute_chi_squared([*range(10)] * 100, orders, 10) * 9 / 10
    assert MIN_CHI_SQUARED < statistic < MAX_CHI_SQUARED


def test_staged_file_count_is_not_inputs_times_shards(tmp_path, monkeypatch):
    created = []
    intercept_calls(monkeypatch, ["create_file"], lambda _, path: created.append(path))
    data = write_dataset(tmp_path / "in", [10] * 200)
    convert(data, tmp_path / "out", PARSED_NUMBERED_SCHEMA, shuffle_seed=1, num_shards=100)
    assert sum("/shard-" in path for path in created) == 100
    assert 1 < sum("/spill-" in path for path in created) <= 40
