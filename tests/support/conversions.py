"""Small conversions that use the code paths of large ones, and readers for their output."""

import json
from dataclasses import replace

import pyarrow.parquet as pq
import pytest

from support.api import convert
from support.datasets import NUMBERED_SCHEMA, read_parquet_ids
from support.records import read_tfrecords
from tfrecast import Schema
from tfrecast.codec.messages import SequenceExample
from tfrecast.sizes import Sizes

PARSED_NUMBERED_SCHEMA = Schema.parse(NUMBERED_SCHEMA.encode(), "numbered.yaml")
PARSED_PADDED_SCHEMA = Schema.parse(b"features:\n  id: int64\n  data: bytes\n", "padded.yaml")

parametrize_readers = pytest.mark.parametrize("reader", ["beam", "scan"])
parametrize_formats = pytest.mark.parametrize("format", ["parquet", "tfrecord"])
parametrize_compressions = pytest.mark.parametrize("compression", ["none", "gzip", "zlib"])

# Splits tens of kilobytes into many blocks, bundles, ranges and buckets.
SMALL_SIZES = Sizes(
    block=1000,
    bundle=8000,
    header_window=500,
    spill_buffer=8000,
    bucket=16_000,
    max_bucket=96_000,
)


def convert_in_bundles(*arguments, **options):
    return convert(*arguments, **{"sizes": SMALL_SIZES} | options)


def make_bucket_sizes(max_bucket_bytes):
    """Returns sizes with which a shuffle starts with one bucket and must rescatter it."""
    return replace(SMALL_SIZES, max_bucket=max_bucket_bytes, bucket=10**9)


def read_ids_by_shard(output):
    """Returns the ids in each shard of either format, in name order."""
    return read_parquet_ids(output) or [
        [
            SequenceExample.FromString(record).context.feature["id"].int64_list.value[0]
            for record in read_tfrecords(shard)
        ]
        for shard in sorted(output.glob("*.tfrecord*"))
    ]


def read_ids(output):
    return [row_id for shard in read_ids_by_shard(output) for row_id in shard]


def read_report(directory):
    return json.loads((directory / "report.json").read_text())


def read_rejects(directory):
    rows = pq.read_table(directory / "rejects").to_pylist()
    return sorted(rows, key=lambda row: (row["file"], row["record_index"]))


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def flip_bits(content, position, bits=0xFF):
    corrupted = bytearray(content)
    corrupted[position] ^= bits
    return bytes(corrupted)
