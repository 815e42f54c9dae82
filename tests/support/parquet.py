"""Parquet input files, and their converted records as protobuf parses them."""

import struct

import pyarrow as pa
import pyarrow.parquet as pq

from support.api import convert
from support.records import read_tfrecords
from tfrecast.codec.messages import SequenceExample


def write_parquet(path, columns, **settings):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **settings)
    return path


def parse_features(record):
    features = SequenceExample.FromString(record).context.feature
    return {
        key: list(getattr(feature, feature.WhichOneof("kind")).value)
        for key, feature in features.items()
    }


def read_records(output):
    return [record for path in sorted(output.glob("part-*")) for record in read_tfrecords(path)]


def convert_to_features(source, output, schema=None, **options):
    """Converts to TFRecords, and returns each record's lists by key."""
    convert(source, output, schema, format="tfrecord", **options)
    return list(map(parse_features, read_records(output)))


def make_portable_table():
    """Returns a table that every common Parquet writer can store."""
    return pa.table(
        {
            "id": [5, 3, 4],
            "count": pa.array([1, None, -1], pa.int32()),
            "name": ["é", None, "é"],
            "score": [0.1, None, -0.0],
            "seen": pa.array([1, None, 253402300799999999], pa.timestamp("us", "UTC")),
            "day": pa.array([-1, None, 19_000], pa.date32()),
            "blank": pa.nulls(3, pa.string()),
            "vector": pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.float32(), 2)),
            "words": [[["a"], [], ["b", "c"]], None, []],
            "user": [{"ok": True, "data": b"\xff"}, None, {"ok": None, "data": b""}],
            "boxes": [[{"x": 1, "tag": "a"}, {"x": 2, "tag": "b"}], None, []],
        }
    )


def assert_lossless_conversion(source, output):
    """Asserts that `source` converts to the values of `make_portable_table`."""
    assert convert_to_features(source, output) == [
        {"id": [5], "count": [1], "name": ["é".encode()], "score": [struct.pack("<d", 0.1)]}
        | {"seen": [1], "day": [-1], "vector": [1, 2]}
        | {"words": [b"a", b"b", b"c"], "words/row_lengths_0": [1, 0, 2]}
        | {"user/ok": [1], "user/data": [b"\xff"], "boxes/x": [1, 2], "boxes/tag": [b"a", b"b"]},
        {"id": [3], "vector": [3, 4]},
        {"id": [4], "count": [-1], "name": ["é".encode()], "score": [struct.pack("<d", -0.0)]}
        | {"seen": [253402300799999999], "day": [19_000], "vector": [5, 6]}
        | {"words": [], "words/row_lengths_0": []}
        | {"user/data": [b""], "boxes/x": [], "boxes/tag": []},
    ]
