"""An oversized Parquet row is rejected without being decoded, and adjacent rows are kept.

The limit is lowered here; tests/integration/test_limits.py uses the real one.
"""

import duckdb
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.api import convert
from support.conversions import flip_bits, read_rejects
from support.parquet import convert_to_features, write_parquet
from tfrecast import DataError
from tfrecast.readers import parquet_batches
from tfrecast.sizes import Sizes

pytestmark = pytest.mark.usefixtures("loop_executor")

MAX_ROW_BYTES = 100_000
LONG_LIST = [index % 7 for index in range(MAX_ROW_BYTES // 8 + 100)]
SIZES = Sizes(block=4000)


@pytest.fixture(autouse=True)
def decoded_sizes(monkeypatch):
    """Lowers the limit, and records the size of each batch that pyarrow decodes."""
    sizes, join_columns = [0], parquet_batches._join_columns

    def record_size(parts):
        sizes.append(sum(part.nbytes for part in parts))
        return join_columns(parts)

    monkeypatch.setattr(parquet_batches, "MAX_RECORD_BYTES", MAX_ROW_BYTES)
    monkeypatch.setattr(parquet_batches, "_join_columns", record_size)
    return sizes


@pytest.fixture
def check_rejects(tmp_path, decoded_sizes):
    def check(table, oversized, write=pq.write_table):
        write(table, tmp_path / "in")
        kept = [index for index in range(len(table)) if index not in oversized]
        write(table.take(kept), tmp_path / "kept")
        with pytest.raises(DataError) as caught:
            convert(tmp_path / "in", tmp_path / "out", sizes=SIZES)
        assert (caught.value.reason, caught.value.record_index) == ("too_large", oversized[0])
        rows = convert_to_features(tmp_path / "in", tmp_path / "out", max_rejects=9, sizes=SIZES)
        assert max(decoded_sizes) < MAX_ROW_BYTES / 2
        assert rows == convert_to_features(tmp_path / "kept", tmp_path / "expected")
        rejects = [(r["record_index"], r["reason"]) for r in read_rejects(tmp_path / "out.meta")]
        assert rejects == [(index, "too_large") for index in oversized]

    return check


def make_writer(**settings):
    return lambda table, path: pq.write_table(table, path, **settings)


WRITERS = {
    **{
        f"{codec} pages {version}": make_writer(
            compression=codec, data_page_version=version, write_page_checksum=True
        )
        for codec in ["none", "snappy", "zstd", "gzip", "brotli", "lz4"]
        for version in ["1.0", "2.0"]
    },
    "small pages": make_writer(data_page_size=64, write_batch_size=50),
    "row groups": make_writer(row_group_size=3),
    "plain": make_writer(use_dictionary=False),
    "polars": lambda table, path: polars.from_arrow(table).write_parquet(path),
    "duckdb": lambda table, path: duckdb.from_arrow(table).write_parquet(str(path)),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_rows_around_long_lists_are_kept(check_rejects, writer):
    lists = [
        LONG_LIST,
        [1],
        None,
        [],
        [2, 3],
        LONG_LIST,
        LONG_LIST,
        [4],
        *([n] * n for n in range(30)),
        LONG_LIST,
    ]
    table = pa.table({"id": range(len(lists)), "x": lists, "tags": [["a", "b"]] * len(lists)})
    check_rejects(table, [0, 5, 6, 38], WRITERS[writer])


THIRD_OF_LONG_LIST = LONG_LIST[: len(LONG_LIST) // 3]
COLUMNS = {
    "nested lists": {"x": [[[1], []], [[1, 2]] * len(LONG_LIST), [[], [3, 4]]]},
    "fixed-size inner lists": {
        "x": pa.array(
            [[[1, 2]], [[0, 0]] * len(LONG_LIST), [[3, 4]]], pa.list_(pa.list_(pa.int64(), 2))
        )
    },
    "structs": {"x": [[{"a": 1, "b": "p"}] * count for count in (1, 3 * len(LONG_LIST), 2)]},
    "sum of columns": {name: [[1], THIRD_OF_LONG_LIST, [2]] for name in "abcd"},
    "wide values": {
        "x": pa.array([[bytes(1000)] * count for count in (1, 101, 2)], pa.list_(pa.binary(1000)))
    },
    "small dictionary": {"x": [["a"], ["b" * 1000] * 101, ["c"]]},
    "large dictionary": {"x": [["a"], ["b" * 6000] * 20, ["c"]]},
}


@pytest.mark.parametrize("name", COLUMNS)
def test_each_kind_of_expansion_is_rejected(check_rejects, name):
    check_rejects(pa.table(COLUMNS[name]), [1])


def test_int96_lists_are_rejected(check_rejects):
    times = pa.array([[1], [0] * len(LONG_LIST), [2, 3]], pa.list_(pa.timestamp("ns")))
    check_rejects(pa.table({"x": times}), [1], make_writer(use_deprecated_int96_timestamps=True))


def test_rows_under_limit_are_kept_in_oversized_row_group(tmp_path):
    lists = [LONG_LIST[:-200], [1], LONG_LIST[:-200]]
    source = write_parquet(tmp_path / "in", {"x": lists, "y": [[1]] * 3})
    assert [row["x"] for row in convert_to_features(source, tmp_path / "out")] == lists


def test_damage_after_an_oversized_row_is_reported(tmp_path):
    settings = {"write_page_checksum": True, "max_rows_per_page": 2, "write_batch_size": 1}
    path = write_parquet(tmp_path / "in", {"x": [[1], LONG_LIST, [2], [3], [4], [5]]}, **settings)
    chunk = pq.read_metadata(path).row_group(0).column(0)
    end = chunk.dictionary_page_offset + chunk.total_compressed_size
    path.write_bytes(flip_bits(path.read_bytes(), end - 1))
    options = {"max_rejects": 1, "allow_damaged": True, "sizes": SIZES}
    report = convert(path, tmp_path / "out", **options)
    assert pq.read_table(tmp_path / "out")["x"].to_pylist() == [[1], [2], [3]]
    assert [(d["reason"], d["record_index"]) for d in report["damaged"]] == [("corrupt_parquet", 4)]
