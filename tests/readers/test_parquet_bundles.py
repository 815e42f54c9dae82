"""Parquet is read in source bundles and bounded blocks, and its damage is reported."""

import random
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.conversions import (
    PARSED_NUMBERED_SCHEMA,
    SMALL_SIZES,
    convert_in_bundles,
    flip_bits,
    read_ids,
    read_ids_by_shard,
)
from support.datasets import make_records, read_files
from support.parquet import write_parquet
from support.records import frame_records, make_header, write_tfrecords
from tfrecast import DataError, StorageError
from tfrecast.codec.validation_result import ValidationResult
from tfrecast.limits import MIB
from tfrecast.pipelines import convert, infer
from tfrecast.readers.base import FileRange, ReadLog
from tfrecast.readers.discovery import InputFile
from tfrecast.readers.parquet import ParquetSource, is_parquet
from tfrecast.sizes import Sizes
from tfrecast.storage.local import LocalStorage
from tfrecast.storage.registry import StorageRegistry
from tfrecast.validation.dataset_checks import ErrorPolicy
from tfrecast.validation.scan import Scan

pytestmark = pytest.mark.usefixtures("loop_executor")

LOCAL = StorageRegistry(None)


def write_ids(path, ids, **settings):
    columns = {"id": pa.array(ids, pa.int64()), "name": pa.array(map("row {}".format, ids), "utf8")}
    return write_parquet(path, columns, **settings)


def make_input_file(path):
    return InputFile(str(path), path.stat().st_size, "")


@pytest.fixture
def dataset(tmp_path):
    write_ids(tmp_path / "in/a", range(3000), row_group_size=170)
    write_ids(tmp_path / "in/b", [])
    write_ids(tmp_path / "in/c", range(3000, 3100))
    return tmp_path / "in"


@pytest.mark.parametrize("parts", [2, 5, 100])
def test_ranges_are_contiguous_and_aligned_to_row_groups(dataset, parts):
    file = make_input_file(dataset / "a")
    offsets = [file.size * part // parts for part in range(1, parts)]
    ranges = ParquetSource(LOCAL, SMALL_SIZES).split_file(file, offsets, speculate=False)
    assert len(ranges) == min(parts, 18)
    assert [file_range.start for file_range in ranges] == [
        0,
        *(file_range.end for file_range in ranges[:-1]),
    ]
    assert ranges[-1].end == 3000
    assert all(file_range.start % 170 == 0 for file_range in ranges)


@pytest.mark.parametrize(
    "options",
    [{"rows_per_shard": 450}, {"num_shards": 7}, {"split": "a=0.7,b=0.3", "num_shards": 2}],
    ids=str,
)
def test_parquet_and_tfrecord_input_produce_identical_shards(dataset, tmp_path, options):
    records = write_tfrecords(tmp_path / "records", make_records(range(3100)))
    for source, name in ((dataset, "actual"), (records, "expected")):
        convert_in_bundles(
            source, tmp_path / name, PARSED_NUMBERED_SCHEMA, format="tfrecord", **options
        )
    assert read_files(tmp_path / "actual") == read_files(tmp_path / "expected")


def test_rows_keep_order_and_record_index_unless_shuffled(dataset, tmp_path):
    convert_in_bundles(dataset, tmp_path / "out", add={"index": "_record"})
    assert len(read_ids_by_shard(tmp_path / "out")) > 3
    assert read_ids(tmp_path / "out") == list(range(3100))
    assert pq.read_table(tmp_path / "out")["index"].to_pylist() == [*range(3000), *range(100)]
    convert_in_bundles(dataset, tmp_path / "mixed", format="tfrecord", shuffle_seed=1)
    assert read_ids(tmp_path / "mixed") != sorted(read_ids(tmp_path / "mixed")) == list(range(3100))


def make_repeated_text(rows, size):
    return pa.DictionaryArray.from_arrays(np.zeros(rows, np.int32), ["x" * size])


def make_lists(items, length):
    return pa.ListArray.from_arrays(np.arange(0, len(items) + 1, length, np.int32), items)


def make_distinct_text(rows, size):
    return [f"{index:0{size}}" for index in range(rows)]


# Each column decodes to at least 32 MB, in one row group.
LARGE = {
    "runs": lambda: (np.zeros(4_000_000, np.int64), {}),
    "noise": lambda: (np.random.default_rng(0).random(4_000_000), {}),
    "runs in lists": lambda: (make_lists(pa.array(np.zeros(4_000_000, np.int64)), 1000), {}),
    "dictionary": lambda: (make_repeated_text(4000, 10_000), {}),
    "dictionary in lists": lambda: (make_lists(make_repeated_text(4000, 10_000), 4), {}),
    "dictionary that fills up": lambda: (
        ["x" * 10_000] * 4000 + make_distinct_text(50_000, 30),
        {"dictionary_pagesize_limit": 20_000},
    ),
    "fixed width": lambda: (pa.array([bytes(10_000)] * 4000, pa.binary(10_000)), {}),
    "shared prefixes": lambda: (
        make_distinct_text(4000, 10_000),
        {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"},
    ),
    "long after short": lambda: (
        [""] * 100_000 + make_distinct_text(4000, 10_000),
        {"use_dictionary": False, "write_batch_size": 16},
    ),
}


@pytest.mark.parametrize("name", LARGE)
def test_memory_is_bounded_by_the_block_size(tmp_path, name):
    column, settings = LARGE[name]()
    settings |= {"row_group_size": len(column), "store_schema": False}
    path, rows = write_parquet(tmp_path / "in", {"x": column}, **settings), len(column)
    source, schema = ParquetSource(LOCAL, Sizes(MIB // 4, 2 * MIB)), infer(path).schema
    before, peak = pa.total_allocated_bytes(), 0
    for block in source.read_blocks([FileRange(str(path))], ReadLog(), False, schema):
        peak = max(peak, pa.total_allocated_bytes() - before)
        (column_values,) = block.decode_columns(
            np.arange(len(block)), schema, ValidationResult(len(block))
        )
        assert column_values.values.nbytes <= MIB // 2
        rows -= len(block)
    assert rows == 0
    assert peak < 16 * MIB


def test_only_the_declared_columns_are_read(tmp_path, monkeypatch):
    random_bytes = [random.Random(index).randbytes(1000) for index in range(2000)]
    columns = {"id": range(2000), "noise": random_bytes, "name": ["a"] * 2000}
    source, sizes, read = write_parquet(tmp_path / "in", columns), [], LocalStorage.read_bytes

    def record_read(self, path, start=0, size=-1):
        sizes.append(size if path == str(source) else 0)
        return read(self, path, start, size)

    monkeypatch.setattr(LocalStorage, "read_bytes", record_read)
    convert(source, tmp_path / "out", replace(PARSED_NUMBERED_SCHEMA, ignore=("noise",)))
    assert 0 < sum(sizes) < source.stat().st_size / 10


def corrupt_third_row_group(content):
    chunk = pq.read_metadata(pa.BufferReader(content)).row_group(2).column(0)
    return flip_bits(content, chunk.dictionary_page_offset + 40)


# A function that damages a file of 300 rows, the expected reason, and the readable row count.
DAMAGE = {
    "truncated": (lambda content: content[:-9], "truncated_parquet", 0),
    "empty": (lambda content: b"", "truncated_parquet", 0),
    "footer": (lambda content: content[:-200] + bytes(192) + content[-8:], "corrupt_parquet", 0),
    "page": (corrupt_third_row_group, "corrupt_parquet", 200),
    "records": (lambda content: frame_records(make_records(range(3))), "not_parquet", 0),
    "pointer": (lambda content: b"version https://git-lfs.github.com/spec", "git_lfs_pointer", 0),
}


@pytest.mark.parametrize("schema", [PARSED_NUMBERED_SCHEMA, None], ids=["declared", "inferred"])
@pytest.mark.parametrize("name", DAMAGE)
def test_damage_fails_the_run_unless_it_is_allowed(tmp_path, name, schema):
    corrupt, reason, rows = DAMAGE[name]
    write_ids(tmp_path / "in/a", [-1])
    path = write_ids(tmp_path / "in/b", range(300), row_group_size=100, write_page_checksum=True)
    path.write_bytes(corrupt(path.read_bytes()))
    write_ids(tmp_path / "in/c", [-2])
    with pytest.raises(DataError) as caught:
        convert(tmp_path / "in", tmp_path / "out", schema)
    assert (caught.value.reason, caught.value.location) == (reason, f"{path}, record {rows}")
    convert(tmp_path / "in", tmp_path / "out", schema, allow_damaged=True)
    assert read_ids(tmp_path / "out") == [-1, *range(rows), -2]


@pytest.mark.parametrize(
    ("options", "shard_count"),
    [
        ({}, None),
        ({"num_shards": 1}, 1),
        ({"num_shards": 8}, 8),
        ({"rows_per_shard": 500}, 5),
        ({"shard_size": "8KiB"}, None),
        ({"num_shards": 8, "shuffle_seed": 1}, 8),
    ],
    ids=str,
)
def test_every_shard_option_keeps_only_the_rows_before_the_damage(tmp_path, options, shard_count):
    path = write_ids(tmp_path / "in/a", range(6000), row_group_size=100, write_page_checksum=True)
    for index in (20, 45):
        chunk = pq.read_metadata(path).row_group(index).column(1)
        path.write_bytes(flip_bits(path.read_bytes(), chunk.dictionary_page_offset + 40))
    write_ids(tmp_path / "in/b", range(6000, 6400), row_group_size=100)
    output = tmp_path / "out"
    report = convert_in_bundles(tmp_path / "in", output, allow_damaged=True, **options)
    assert sorted(read_ids(output)) == [*range(2000), *range(6000, 6400)]
    assert [damage["record_index"] for damage in report["damaged"]] == [2000]
    assert shard_count in (None, len(read_ids_by_shard(output)))


@pytest.mark.parametrize("options", [{}, {"num_shards": 7}, {"shuffle_seed": 1}], ids=str)
def test_allow_damaged_does_not_change_the_shards_of_intact_files(dataset, tmp_path, options):
    convert_in_bundles(dataset, tmp_path / "strict", **options)
    convert_in_bundles(dataset, tmp_path / "lenient", allow_damaged=True, **options)
    assert read_ids_by_shard(tmp_path / "lenient") == read_ids_by_shard(tmp_path / "strict")


def write_with_footer_row_count(path, row_count):
    """Writes 37 rows. The footer's total is a zigzag i64 that precedes the list of row groups."""
    content = write_ids(path, range(37), row_group_size=10).read_bytes()
    path.write_bytes(content.replace(b"\x16\x4a\x19", bytes([0x16, 2 * row_count, 0x19])))
    assert pq.read_metadata(path).num_rows == row_count
    return path


@pytest.mark.parametrize("options", [{}, {"num_shards": 3}], ids=str)
def test_row_groups_are_counted_if_the_footer_states_zero_rows(tmp_path, options):
    convert_in_bundles(write_with_footer_row_count(tmp_path / "in", 0), tmp_path / "out", **options)
    assert read_ids(tmp_path / "out") == list(range(37))


def test_footer_row_count_that_contradicts_the_row_groups_is_corrupt(tmp_path):
    with pytest.raises(DataError, match="states 47 rows, but its row groups have 37"):
        convert(write_with_footer_row_count(tmp_path / "in", 47), tmp_path / "out")


def test_any_corrupt_byte_yields_rows_or_data_error(tmp_path):
    columns = {"s": [{"a": [1, 2], "b": "x"}, None] * 5, "t": ["p", "q"] * 5}
    path = write_parquet(tmp_path / "in", columns, compression="none", store_schema=False)
    content, schema, reasons = path.read_bytes(), infer(path).schema, set()
    for position in range(0, len(content), 2):
        path.write_bytes(flip_bits(content, position, random.Random(position).randrange(1, 256)))
        scan = Scan([FileRange(str(path))], ErrorPolicy())
        decode = lambda block, rows, validation: block.decode_columns(rows, schema, validation)  # noqa: E731
        list(scan.process_blocks(ParquetSource(LOCAL, SMALL_SIZES), decode, schema))
        assert (
            scan.metrics.log.damage_errors
            or scan.metrics.records_read == 10
            or scan.metrics.records_rejected
        )
        reasons |= {error.reason for error in scan.metrics.log.damage_errors}
    assert reasons == {"corrupt_parquet", "truncated_parquet"}


@pytest.mark.parametrize("value", [b"abcd", 0x64636261], ids=["fixed_size_binary", "int32"])
def test_truncated_max_statistic_does_not_fail_inference(tmp_path, value):
    arrow_type = pa.binary(4) if isinstance(value, bytes) else pa.int32()
    columns = {"x": pa.array([value], arrow_type), "y": pa.array([None], pa.int64())}
    path = write_parquet(tmp_path / "in", columns, store_schema=False)
    expected, content = infer(path).schema, path.read_bytes()
    size = int.from_bytes(content[-8:-4], "little")
    footer = content[-8 - size : -8].replace(b"\x04abcd", b"\x01a")
    assert len(footer) < size
    path.write_bytes(content[: -8 - size] + footer + len(footer).to_bytes(4, "little") + b"PAR1")
    assert infer(path).schema == expected


@pytest.mark.parametrize("damaged_count", [1, 7])
def test_infer_warns_of_truncated_files(tmp_path, damaged_count):
    intact = write_ids(tmp_path / "in/b", range(10))
    paths = [tmp_path / f"in/a{index}" for index in range(damaged_count)]
    for path in paths:
        path.write_bytes(intact.read_bytes()[:-9])
    inference = infer(tmp_path / "in")
    assert inference.schema == infer(intact).schema
    cause = "truncated Parquet: it ends before its footer, so no row can be found"
    expected = [f"the schema ignores {path}: {cause}" for path in paths[:5]]
    if damaged_count == 7:
        expected.append("the schema ignores 2 more damaged files")
    assert inference.warnings == expected


def test_null_counts_match_pyarrow(tmp_path):
    rng = random.Random(0)
    columns = {
        f"c{n}": [None if rng.random() < n / 19 else value for _ in range(5000)]
        for n, value in enumerate([1, 0.5, "text" * 40, True, [1]] * 4)
    }
    settings = {"write_statistics": list(columns)[1:], "write_page_index": True}
    sorting = [pq.SortingColumn(0)]
    path = write_parquet(
        tmp_path / "in", columns, row_group_size=300, sorting_columns=sorting, **settings
    )
    file = ParquetSource(LOCAL, SMALL_SIZES).open_file(str(path))
    statistics = [[group.column(n).statistics for n in range(20)] for group in file.row_groups]
    expected = [[-1 if s is None else s.null_count for s in group] for group in statistics]
    assert file.get_null_counts().tolist() == expected


def test_storage_failure_is_not_reported_as_damage(dataset, tmp_path, monkeypatch):
    def fail_read(self, path, start=0, size=-1):
        if path == str(dataset / "c") and start == 4:
            raise OSError(5, "Input/output error")
        return read(self, path, start, size)

    read = LocalStorage.read_bytes
    monkeypatch.setattr(LocalStorage, "read_bytes", fail_read)
    with pytest.raises(StorageError, match="Input/output error"):
        convert(dataset, tmp_path / "out", PARSED_NUMBERED_SCHEMA, allow_damaged=True)


def test_record_length_equal_to_magic_number_is_not_parquet(tmp_path):
    (tmp_path / "huge").write_bytes(make_header(int.from_bytes(b"PAR1", "little")))
    assert not is_parquet(LOCAL, make_input_file(tmp_path / "huge"))
    assert is_parquet(LOCAL, make_input_file(write_ids(tmp_path / "empty.tfrecord", [])))
