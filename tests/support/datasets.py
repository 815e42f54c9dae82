"""Input datasets, and readers for converted output."""

import re
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from support.records import make_example, write_tfrecords

PROJECT = Path(__file__).parents[2]
CORPUS = PROJECT.parent / "shared" / "corpus"
CORPUS_DATASETS = sorted(path.parent for path in CORPUS.glob("*/schema.yaml"))
NOT_EXAMPLES = sorted(CORPUS.glob("not_examples/*"))
needs_corpus = pytest.mark.skipif(not CORPUS.exists(), reason="the corpus of real files is absent")

NUMBERED_SCHEMA = "features:\n  id: int64\n  name: string\n"


def make_records(ids):
    """Returns records that match NUMBERED_SCHEMA."""
    return [make_example({"id": row_id, "name": f"row {row_id}"}) for row_id in ids]


def write_dataset(directory, counts, compression="none"):
    """Writes one shard for each record count in `counts`, with consecutive ids from 0."""
    start = 0
    for shard, count in enumerate(counts):
        path = directory / f"data-{shard:05}-of-{len(counts):05}"
        write_tfrecords(path, make_records(range(start, start + count)), compression)
        start += count
    return directory


def read_parquet_ids(output):
    """Returns the ids in each Parquet shard, in name order."""
    return [pq.read_table(shard)["id"].to_pylist() for shard in sorted(output.glob("*.parquet"))]


def read_files(directory):
    """Returns the content of every file below `directory`, by relative path."""
    files = (path for path in directory.rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in files}


def normalize_summary(summary):
    """Removes durations, which vary by run, and sizes, which vary by library version."""
    return re.sub(r"\([\d.]+ kB\)|in [\d.]+ s", "", summary)
