"""Datasets in directory trees, and their rows as DuckDB reads them."""

import json

import duckdb

from support.datasets import make_records
from support.records import write_tfrecords
from support.tfds_directories import NUMBERED_FEATURES


def write_files(root, ids_by_name):
    for name, ids in ids_by_name.items():
        write_tfrecords(root / name, make_records(ids))
    return root


def read_ids_by_directory(output):
    directories = sorted({shard.parent for shard in output.rglob("*.parquet")})
    query = "select id from read_parquet(?, hive_partitioning = false)"
    return {
        directory.relative_to(output).as_posix(): [
            row_id
            for (row_id,) in duckdb.execute(
                query, [sorted(map(str, directory.glob("*.parquet")))]
            ).fetchall()
        ]
        for directory in directories
    }


def write_tfds(root, ids_by_split):
    """Writes a TFDS directory. `ids_by_split` maps each split to the ids of each shard."""
    for split, shards in ids_by_split.items():
        for index, ids in enumerate(shards):
            write_files(root, {f"toy-{split}.tfrecord-{index:05}-of-{len(shards):05}": ids})
    splits = [
        {"name": split, "shardLengths": [str(len(ids)) for ids in shards]}
        for split, shards in ids_by_split.items()
    ]
    (root / "dataset_info.json").write_text(json.dumps({"name": "toy", "splits": splits}))
    (root / "features.json").write_text(json.dumps(NUMBERED_FEATURES))
    return root
