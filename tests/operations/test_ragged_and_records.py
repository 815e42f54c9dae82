"""Ragged features and `record:` schemas in end-to-end conversions."""

import random

import pyarrow.parquet as pq
import pytest

from support.api import convert
from support.conversions import SMALL_SIZES
from support.ragged_reference import build_message, decompress_message, generate_case, to_python
from support.records import make_example, read_tfrecords, write_tfrecords
from tfrecast import Schema, to_dict
from tfrecast.errors import UsageError

pytestmark = pytest.mark.usefixtures("loop_executor")

FRAME_SCHEMA = Schema.parse("record: {frame: bytes}")
PAYLOADS = [bytes([255 - size]) * size for size in range(200)]


def read_output_records(output):
    return [
        record for shard in sorted(output.glob("*.tfrecord")) for record in read_tfrecords(shard)
    ]


@pytest.fixture
def frames_path(tmp_path):
    write_tfrecords(tmp_path / "frames.tfrecord", PAYLOADS)
    return tmp_path / "frames.tfrecord"


def test_filtered_ragged_rows_are_written_in_both_formats(tmp_path):
    declared, _, rows = generate_case(random.Random(3), rows=60)
    schema = Schema.from_dict({"features": declared | {"id": "int64"}})
    messages = [build_message(row, declared) for row in rows]
    for index, message in enumerate(messages):
        message.context.feature["id"].int64_list.value.append(index)
    records = [message.SerializeToString() for message in messages]
    write_tfrecords(tmp_path / "in.tfrecord", records)
    options = {"where": "id % 2 = 0", "sizes": SMALL_SIZES}
    convert(tmp_path / "in.tfrecord", tmp_path / "table", schema, **options)
    assert pq.read_table(tmp_path / "table", columns=list(declared)).to_pylist() == to_python(
        rows[::2]
    )
    convert(tmp_path / "in.tfrecord", tmp_path / "again", schema, format="tfrecord", **options)
    assert [
        decompress_message(record, declared) for record in read_output_records(tmp_path / "again")
    ] == [decompress_message(record, declared) for record in records[::2]]


def test_payloads_are_shuffled_and_resharded_byte_for_byte(frames_path, tmp_path):
    output = tmp_path / "out"
    convert(
        frames_path,
        output,
        FRAME_SCHEMA,
        format="tfrecord",
        num_shards=3,
        shuffle_seed=1,
        sizes=SMALL_SIZES,
    )
    assert sorted(read_output_records(output), key=len) == PAYLOADS != read_output_records(output)
    assert Schema.load(tmp_path / "out.meta" / "schema.yaml") == FRAME_SCHEMA


def test_added_column_requires_parquet_or_output_schema(frames_path, tmp_path):
    options = {"add": ["size=octet_length(frame)"], "format": "tfrecord"}
    with pytest.raises(UsageError, match="cannot store other columns"):
        convert(frames_path, tmp_path / "refused", FRAME_SCHEMA, **options)
    example_schema = Schema.parse("features: {frame: bytes, size: int64}")
    convert(
        frames_path, tmp_path / "wrapped", FRAME_SCHEMA, output_schema=example_schema, **options
    )
    wrapped = [
        to_dict(record, example_schema) for record in read_output_records(tmp_path / "wrapped")
    ]
    assert wrapped == [{"frame": payload, "size": len(payload)} for payload in PAYLOADS]
    convert(
        tmp_path / "wrapped",
        tmp_path / "bare",
        example_schema,
        output_schema=FRAME_SCHEMA,
        format="tfrecord",
    )
    assert read_output_records(tmp_path / "bare") == PAYLOADS


def test_ragged_copy_has_separate_keys_that_map_preserves(tmp_path):
    schema = Schema.parse("features: {x: {dtype: int64, shape: [-1, -1], row_lengths: [n]}}")
    data = write_tfrecords(tmp_path / "in.tfrecord", [make_example({"x": [7, 8], "n": [0, 2]})])
    options = {"add": ["y=x"], "map": lambda batch: batch, "format": "tfrecord"}
    convert(data, tmp_path / "out", schema, **options)
    assert list(map(to_dict, read_output_records(tmp_path / "out"))) == [
        {"x": [7, 8], "n": [0, 2], "y": [7, 8], "y/row_lengths_0": [0, 2]}
    ]


def test_partitioned_payloads_are_read_back_with_their_saved_schema(frames_path, tmp_path):
    options = {"add": ["odd=octet_length(frame) % 2"], "partition_by": ["odd"]}
    convert(frames_path, tmp_path / "parts", FRAME_SCHEMA, format="tfrecord", **options)
    saved_schema = tmp_path / "parts.meta" / "schema.yaml"
    convert(tmp_path / "parts", tmp_path / "out", saved_schema, format="tfrecord")
    assert sorted(read_output_records(tmp_path / "out"), key=len) == PAYLOADS
