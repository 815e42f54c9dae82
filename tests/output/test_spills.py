"""Rows round-trip through spill files unchanged."""

import io
import tempfile
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from support.conversions import SMALL_SIZES
from tfrecast.codec.take_batch import take_rows
from tfrecast.errors import StorageError
from tfrecast.output.row_packing import RowPacker, unpack_rows
from tfrecast.output.sink import OutputBatch
from tfrecast.output.spill_reader import SpillChunk, SpillReader, group_by_memory
from tfrecast.output.spills import BucketSampler, SpillWriter, estimate_memory
from tfrecast.schema.feature import make_list_type
from tfrecast.storage.local import LocalStorage

SCHEMA = pa.schema(
    [
        ("id", pa.int64()),
        ("tokens", make_list_type(pa.int64())),
        ("steps", make_list_type(make_list_type(pa.int64()))),
        ("words", make_list_type(pa.string())),
    ]
)


def make_rows(first=0):
    rng = np.random.default_rng(first)

    def make_values(max_count):
        return None if rng.random() < 0.2 else list(range(2 * rng.integers(max_count)))

    return [
        {
            "id": index,
            "tokens": make_values(200),
            "steps": [make_values(50) for _ in range(rng.integers(4))],
            "words": make_values(2) and [f"word {index}"] * 90,
        }
        for index in range(first, first + 60)
    ]


def test_take_rows_matches_arrow():
    batch = pa.RecordBatch.from_pylist(make_rows(), SCHEMA)[7:]
    rows = np.random.default_rng(0).permutation(len(batch))[:40]
    assert take_rows(batch, rows).equals(batch.take(rows))


EDGES = [0, 255, 256, 65535, 65536, 2**32 - 1, 2**32, -1, -(2**63)]
LEAVES = {
    pa.int64(): lambda r: int(r.choice(EDGES)),
    pa.uint64(): lambda r: int(r.integers(2**64, dtype=np.uint64)),
    pa.int8(): lambda r: int(r.integers(-128, 128)),
    pa.float32(): lambda r: float(r.integers(99)) / 4,
    pa.bool_(): lambda r: bool(r.integers(2)),
    pa.timestamp("us", "UTC"): lambda r: int(r.integers(2**50)),
    pa.date32(): lambda r: int(r.integers(9999)),
    pa.string(): lambda r: "é" * r.choice([0, 1, 8, 9]),
    pa.binary(): lambda r: r.bytes(r.choice([0, 16, 17, 254, 255, 256])),
}


@pytest.mark.parametrize("seed", range(12))
def test_packed_row_selection_matches_arrow_take(seed):
    rng, null_fraction = np.random.default_rng(seed), [0, 0.3, 1][seed % 3]

    def make_value(data_type):
        if rng.random() < null_fraction:
            return None
        if pa.types.is_list(data_type):
            count = 300 if rng.random() < 0.01 else rng.integers(4)
            return [make_value(data_type.value_type) for _ in range(count)]
        return LEAVES[data_type](rng)

    data_types = [
        k
        for leaf in LEAVES
        for k in (leaf, make_list_type(leaf), make_list_type(make_list_type(leaf)))
    ]
    columns = {str(k): pa.array([make_value(k) for _ in range(40)], k) for k in data_types}
    batch = pa.record_batch(columns)[seed : 40 - seed]
    packer, chosen = RowPacker(batch), rng.integers(len(batch), size=seed * 3 + 1)
    packed = packer.pack_rows(np.zeros(seed + packer.size, np.uint8), seed)
    unpacked = unpack_rows(packed.take_rows(chosen), batch.schema)
    unpacked.validate(full=True)
    assert unpacked.equals(batch.take(chosen))


def test_small_integers_in_lists_are_packed_narrowly():
    batch = pa.record_batch({"tokens": [list(range(50_000))]})
    assert RowPacker(batch).size < 2 * 50_000 + 50


def write_spill(parts, buckets, scratch=None, sizes=SMALL_SIZES):
    file, rng = io.BytesIO(), np.random.default_rng(0)
    sampler = BucketSampler(buckets, rng)
    writer = SpillWriter("staging/spill", file, sizes, sampler, scratch)
    for rows in parts:
        writer.write_batch(OutputBatch(pa.RecordBatch.from_pylist(rows, SCHEMA)))
    return writer.finish_spill(), file.getvalue()


def read_spill(spill, content):
    """Returns the rows of each bucket and the number of read requests."""
    bucket_keys, reads = [("", bucket) for bucket in range(spill.rows.shape[1])], []
    reader = SpillReader(
        lambda _, offset, size: reads.append(offset) or content[offset : offset + size],
        LocalStorage(),
        bucket_keys,
    )
    loaded = (reader.load_rows(reader.list_chunks([spill.file], *key)) for key in bucket_keys)
    return [unpack_rows(rows, SCHEMA).to_pylist() for rows in loaded], len(reads)


@pytest.mark.parametrize("buckets", [1, 2, 100])
def test_rows_round_trip_regardless_of_batch_boundaries(buckets):
    rows = make_rows()
    by_bucket, _ = read_spill(*write_spill([rows[:7], rows[7:]], buckets))
    assert (
        sorted((row for subset in by_bucket for row in subset), key=lambda row: row["id"]) == rows
    )
    assert read_spill(*write_spill([rows], buckets))[0] == by_bucket


def test_scratch_file_gives_one_read_per_bucket():
    parts = [make_rows(first) for first in range(0, 240, 60)]
    expected, reads = read_spill(*write_spill(parts, 5))
    assert reads == 1 + 4 * 5
    for max_task, runs in (10**9, 1), (1, 4):
        with tempfile.TemporaryFile() as scratch:
            spill = write_spill(parts, 5, scratch, replace(SMALL_SIZES, max_task=max_task))
        assert read_spill(*spill) == (expected, 1 + runs * 5)


@pytest.mark.parametrize("damage", [lambda c: c[:-1], lambda c: b"\xff" * 5 + c[5:]])
def test_corrupt_spill_raises(damage):
    spill, content = write_spill([make_rows()], 2)
    with pytest.raises(StorageError, match="did not read back"):
        read_spill(spill, damage(content))


def test_groups_cover_requested_rows_within_memory_limit():
    rng = np.random.default_rng(0)
    for _ in range(300):
        chunks = [SpillChunk("", n, rng.integers(500), rng.integers(1, 5)) for n in range(8)]
        all_rows = [(chunk, row) for chunk in chunks for row in range(chunk.rows)]
        low, high = sorted(rng.choice(len(all_rows) + 1, 2, replace=False))
        selected = []
        for group, subset in group_by_memory(chunks, range(low, high), 600):
            assert len(group) == 1 or sum(estimate_memory(c.rows, c.size) for c in group) <= 600
            selected += [(c, row) for c in group for row in range(c.rows)][
                subset.start : subset.stop
            ]
        assert selected == all_rows[low:high]
