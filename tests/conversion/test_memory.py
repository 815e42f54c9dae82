"""Memory use of a conversion, measured by Arrow's pool, which allocates blocks and columns."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.api import convert
from support.conversions import PARSED_PADDED_SCHEMA, parametrize_formats
from support.records import make_example, write_tfrecords
from tfrecast import Schema
from tfrecast.codec.decoder import Decoder
from tfrecast.limits import MIB
from tfrecast.output.shards import ShardWriter
from tfrecast.sizes import Sizes

SIZES = Sizes(block=MIB // 4, bundle=MIB, row_group=MIB)


@pytest.fixture
def run_convert(tmp_path):
    def convert_records(records, schema, sizes=SIZES, **options):
        source, output = write_tfrecords(tmp_path / "in", records), tmp_path / "out"
        convert(source, output, schema, sizes=sizes, direct_num_workers=1, **options)
        return sorted(output.rglob("part-*"))

    return convert_records


def track_allocated_bytes(monkeypatch, owner, method):
    """Returns a list that receives the allocated bytes before each call of `method`."""
    allocated, original, before = [], getattr(owner, method), pa.total_allocated_bytes()

    def record_call(*arguments, **options):
        allocated.append(pa.total_allocated_bytes() - before)
        return original(*arguments, **options)

    monkeypatch.setattr(owner, method, record_call)
    return allocated


def make_list_schema(dtype, **fields):
    return Schema.from_dict(
        {"features": {"id": "int64", "x": {"dtype": dtype, "shape": [-1]} | fields}}
    )


@pytest.mark.parametrize("options", [{}, {"rows_per_shard": 2}], ids=str)
def test_large_record_is_held_once_between_stages(run_convert, monkeypatch, options):
    decoding = track_allocated_bytes(monkeypatch, Decoder, "decode_records")
    writing = track_allocated_bytes(monkeypatch, ShardWriter, "write_batch")
    records = [make_example({"id": n, "data": bytes(4 * MIB)}) for n in range(3)]
    run_convert(records, PARSED_PADDED_SCHEMA, format="tfrecord", **options)
    assert len(decoding) == len(writing) == 3
    assert max(decoding + writing) < 5 * MIB


@pytest.mark.parametrize(
    ("dtype", "options"), [("uint8", {}), ("int64", {"add": ["n=len(x)"], "columns": ["id", "n"]})]
)
def test_buffered_rows_release_cast_and_dropped_values(run_convert, monkeypatch, dtype, options):
    allocated = track_allocated_bytes(monkeypatch, Decoder, "decode_records")
    run_convert(
        [make_example({"id": 1, "x": [7] * 10_000})] * 200,
        make_list_schema(dtype),
        Sizes(block=MIB // 4),
        **options,
    )
    assert max(allocated) < 3 * MIB


def test_parquet_writer_receives_bounded_chunks(run_convert, monkeypatch):
    chunks, write_table = [], pq.ParquetWriter.write_table

    def record_call(self, table, **options):
        chunks.extend(len(chunk.flatten().flatten()) for chunk in table["x"].chunks)
        write_table(self, table, **options)

    monkeypatch.setattr(pq.ParquetWriter, "write_table", record_call)
    rng = np.random.default_rng(0)
    values = [rng.bytes(100 * n) if n % 7 else None for n in rng.integers(300, size=60)]
    schema = make_list_schema("uint8", encoding="raw", shape=[-1, 100], nullable=True)
    (shard,) = run_convert(
        [make_example({"id": 0, "x": value}) for value in values], schema, Sizes()
    )
    assert max(chunks) < 170_000 < sum(chunks) / 3
    rows = pq.read_table(shard)["x"].to_pylist()
    assert [row if row is None else b"".join(map(bytes, row)) for row in rows] == values


def test_shard_is_closed_before_footer_exceeds_limit(run_convert):
    schema = Schema.from_dict({"features": {f"c{n}": "int64" for n in range(10)}})
    records = [make_example({f"c{n}": row for n in range(10)}) for row in range(200)]
    shards = run_convert(records, schema, Sizes(block=1000, row_group=1, open_shards=100_000))
    assert max(pq.read_metadata(shard).num_row_groups for shard in shards) <= 6
    assert pq.read_table(shards)["c9"].to_pylist() == list(range(200))


@parametrize_formats
def test_split_writers_release_working_memory_of_long_rows(run_convert, format):
    records = [make_example({"id": n, "x": bytes(200_000)}) for n in range(12)]
    sizes, schema = (
        Sizes(block=MIB // 4, row_group=1, open_shards=MIB),
        make_list_schema("uint8", encoding="raw"),
    )
    shards = run_convert(
        records, schema, sizes, format=format, split="a=50%,b=50%", split_by=["id"]
    )
    assert len(shards) > 6 if format == "parquet" else len(shards) == 2


def test_small_filtered_batches_are_concatenated(run_convert, monkeypatch):
    chunks, write_table = [], pq.ParquetWriter.write_table

    def record_call(self, table, **options):
        chunks.append(table["id"].num_chunks)
        write_table(self, table, **options)

    monkeypatch.setattr(pq.ParquetWriter, "write_table", record_call)
    records = [make_example({"id": n, "data": b""}) for n in range(1000)]
    (shard,) = run_convert(records, PARSED_PADDED_SCHEMA, Sizes(block=1000), where="id % 20 = 0")
    assert pq.read_table(shard)["id"].to_pylist() == list(range(0, 1000, 20))
    assert max(chunks) <= 5
