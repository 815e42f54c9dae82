"""The encodings chosen for each column: right for the data, compact, and readable everywhere."""

import io
import itertools

import duckdb
import numpy as np
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tfrecast.output.parquet import ParquetWriter
from tfrecast.output.parquet_settings import choose_settings
from tfrecast.schema.feature import make_list_type
from tfrecast.sizes import Sizes

ROWS = 100_000
RNG = np.random.default_rng(0)
WORDS = np.array([f"word {index}" for index in range(500)])
EXTREMES = np.array([-(2**63), 2**63 - 1, 0])
COLUMNS = {
    "categories": (RNG.choice(WORDS, ROWS), "RLE_DICTIONARY", "SNAPPY"),
    "unique text": ([f"id-{index}" for index in range(ROWS)], "PLAIN", "SNAPPY"),
    "counter": (np.arange(ROWS), "PLAIN", "SNAPPY"),
    "hashed ids": (
        RNG.choice(RNG.integers(2**63, size=20_000), ROWS),
        "RLE_DICTIONARY",
        None,
    ),
    "int64": (
        np.append(EXTREMES, RNG.integers(-(2**63), 2**63, ROWS)),
        "PLAIN",
        "UNCOMPRESSED",
    ),
    "uint64": (RNG.integers(2**64, size=ROWS, dtype=np.uint64), "PLAIN", "UNCOMPRESSED"),
    "uint32": (RNG.integers(2**32, size=ROWS, dtype=np.uint32), "PLAIN", "UNCOMPRESSED"),
    "one common value": (
        [RNG.bytes(100) if index % 3 == 0 else bytes(range(100)) for index in range(9000)],
        "RLE_DICTIONARY",
        None,
    ),
    "noise": (RNG.standard_normal(ROWS, np.float32), "PLAIN", "UNCOMPRESSED"),
    "prices": (RNG.integers(400, size=ROWS) / 4, "RLE_DICTIONARY", "SNAPPY"),
    "images": ([RNG.bytes(50_000) for _ in range(60)], "PLAIN", "UNCOMPRESSED"),
    "one video": ([RNG.bytes(3_000_000)], "PLAIN", "UNCOMPRESSED"),
    "one book": ([" ".join(RNG.choice(WORDS, 300_000))], "PLAIN", "SNAPPY"),
    "documents": ([" ".join(RNG.choice(WORDS, 900)) for _ in range(300)], "PLAIN", "SNAPPY"),
    "tokens": (
        pa.array(RNG.integers(50_000, size=(2000, 200)).tolist(), make_list_type(pa.int32())),
        "RLE_DICTIONARY",
        "SNAPPY",
    ),
    "flags": (RNG.random(ROWS) < 0.5, "PLAIN", None),
    "pixels": (RNG.integers(256, size=ROWS, dtype=np.uint8), "RLE_DICTIONARY", None),
    "int16": (RNG.integers(-(2**15), 2**15, 9000, np.int16), "PLAIN", None),
    "long tail": ((1e6 ** RNG.random(8 * ROWS)).astype(np.int64), None, "SNAPPY"),
    "empty text": ([""] * 100, None, None),
    "all null": (pa.nulls(10, pa.string()), None, None),
    "one value": (pa.array([None, 1]), None, None),
}


def write_parquet(path, table, compression=None):
    file = io.BytesIO()
    writer = ParquetWriter(file, table.schema, compression, Sizes())
    for batch in table.to_batches(len(table) // 3 + 1):
        writer.write_batch(batch)
    writer.close()
    path.write_bytes(file.getvalue())
    return pq.read_metadata(path).row_group(0).column(0)


@pytest.mark.parametrize(("values", "encoding", "codec"), COLUMNS.values(), ids=COLUMNS)
def test_column_is_compact_and_round_trips_in_all_readers(tmp_path, values, encoding, codec):
    table, actual_path, baseline_path = (
        pa.table({"x": values}),
        tmp_path / "a.parquet",
        tmp_path / "b.parquet",
    )
    chunk = write_parquet(actual_path, table)
    pq.write_table(table, baseline_path)
    # RLE is how the levels, which mark nulls and lists, are always written.
    assert set(chunk.encodings) <= {"PLAIN", "RLE_DICTIONARY", "RLE"}
    if encoding:
        assert encoding in chunk.encodings
        assert chunk.has_dictionary_page == (encoding == "RLE_DICTIONARY")
    assert chunk.compression == (codec or chunk.compression)
    assert actual_path.stat().st_size <= 1.1 * baseline_path.stat().st_size
    expected = table["x"].to_pylist()
    assert pq.read_table(actual_path)["x"].to_pylist() == expected
    assert polars.read_parquet(actual_path)["x"].to_list() == expected
    assert [value for (value,) in duckdb.read_parquet(str(actual_path)).fetchall()] == expected


def test_explicit_codec_applies_to_incompressible_data(tmp_path):
    table = pa.table({"x": COLUMNS["images"][0]})
    assert write_parquet(tmp_path / "a.parquet", table, "zstd").compression == "ZSTD"


@pytest.mark.parametrize("seed", range(8))
def test_file_size_is_within_ten_percent_of_pyarrow_default(tmp_path, seed):
    rng = np.random.default_rng(seed)
    limits = 2.0 ** rng.integers(1, 63, 5)
    columns = [
        rng.random(ROWS) * n if rng.random() < 0.6 else n ** rng.random(ROWS) for n in limits
    ]
    table = pa.table([column.astype(np.int64) for column in columns], list("abcde"))
    write_parquet(tmp_path / "actual", table)
    pq.write_table(table, tmp_path / "default")
    assert (tmp_path / "actual").stat().st_size <= 1.1 * (tmp_path / "default").stat().st_size


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_columns_with_same_dotted_path_round_trip(tmp_path, compression):
    arrays = [pa.array([1, 2] * 50), pa.array([0.5, 1.5] * 50), pa.array(["a", "b"] * 50)]
    for inner, scalar in itertools.product(arrays, arrays):
        lists = pa.ListArray.from_arrays(range(101), inner, make_list_type(inner.type))
        table = pa.table({"a": lists, "a.list.element": scalar, "a.": scalar, ".": lists})
        chunk = write_parquet(tmp_path / "a.parquet", table, compression)
        assert pq.read_table(tmp_path / "a.parquet").equals(table)
        assert not chunk.is_stats_set


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "uint64"])
def test_unsigned_statistics_are_ordered_when_read_as_signed(tmp_path, dtype):
    """Trino reads them as signed. Only the second row group exceeds the signed range."""
    path, values = tmp_path / "a.parquet", np.array([1, 2, 1, np.iinfo(dtype).max], dtype)
    table = pa.table({"x": values})
    with open(path, "wb") as file:
        writer = ParquetWriter(file, table.schema, None, Sizes())
        for batch in table.to_batches(2):
            writer.write_batch(batch)
            writer.flush_buffer()
        writer.close()
    statistics = pq.read_metadata(path).row_group(1).column(0).statistics
    bounds = statistics and (statistics.min_raw, statistics.max_raw)
    assert bounds == {"uint8": (1, 255), "uint16": (1, 65535)}.get(dtype)
    assert pq.read_table(path).equals(table)


def test_flush_writes_buffer_as_one_row_group():
    file, batch = io.BytesIO(), pa.record_batch({"x": range(100)})
    writer = ParquetWriter(file, batch.schema, None, Sizes(row_group=2000, block=256))
    writer.flush_buffer()
    writer.write_batch(batch)
    assert (writer.buffered_bytes, file.tell()) == (800, 0)
    writer.flush_buffer()
    assert writer.buffered_bytes == 0 < file.tell()
    for _ in range(3):
        writer.write_batch(batch)
    writer.close()
    metadata = pq.read_metadata(file)
    assert [group["num_rows"] for group in metadata.to_dict()["row_groups"]] == [100, 200, 100]


def test_long_row_with_leading_zeros_uses_no_dictionary():
    audio = np.append(np.zeros(100_000), RNG.standard_normal(400_000)).astype(np.float32)
    table = pa.table({"audio": pa.array([audio], make_list_type(pa.float32()))})
    assert choose_settings(table, None)["use_dictionary"] == []
