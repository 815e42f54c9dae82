"""Compares outputs by row count, column types and sampled windows of rows.

Windows are row ranges of the complete output, so shard boundaries do not matter.
"""

import itertools
import multiprocessing
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import in_memory, tfrecords
from benchmarks.data.inputs import Input
from benchmarks.peers.tfx_pool import Decoder
from benchmarks.workloads import Workload

_WINDOWS_PER_SHARD = 50  # A window holds a few megabytes, whatever the size of a record.


class Sample(NamedTuple):
    row_count_error: int
    windows: pa.Table


def read_sample(workload: Workload, source: Input, output: Path) -> Sample:
    if workload.task in ("read", "decode"):
        rows = int((output / in_memory.COUNT_FILE).read_text())
        head = pa.ipc.open_file((output / in_memory.HEAD_FILE).read_bytes()).read_all()
        return Sample(rows - source.rows, _normalize_types(head))

    paths = sorted(output.glob("part-*"))
    counts = _count_rows(workload, paths)
    length = source.shard_rows // _WINDOWS_PER_SHARD
    # The input repeats, so a peer with fewer shards has the same rows at these offsets.
    starts = [0, source.shard_rows // 3, (source.rows - length) // 2, source.rows - length]
    tables = [
        _read_rows(workload, paths[index], rows)
        for start in starts
        for index, rows in _locate_rows(range(start, start + length), counts)
    ]
    return Sample(sum(counts) - source.rows, pa.concat_tables(map(_normalize_types, tables)))


def find_mismatch(sample: Sample, reference: Sample) -> str | None:
    if sample.row_count_error:
        return f"the row count is off by {sample.row_count_error:+}"
    actual, expected = sample.windows, reference.windows
    if actual.column_names != expected.column_names:
        return "the columns differ"
    for name in expected.column_names:
        if actual[name].type != expected[name].type:
            return f"{name} is {actual[name].type}, not {expected[name].type}"
        if not actual[name].equals(expected[name]):
            return f"the values of {name} differ"
    return None


def _count_rows(workload: Workload, paths: list[Path]) -> list[int]:
    if workload.task == "parquet":
        return [pq.read_metadata(path).num_rows for path in paths]
    with multiprocessing.get_context("spawn").Pool(in_memory.CORES) as pool:
        return pool.map(_count_records, paths)


def _count_records(path: Path) -> int:
    return sum(map(len, tfrecords.read_batches([tfrecords.FileRange(path)])))


def _locate_rows(rows: range, counts: list[int]) -> list[tuple[int, range]]:
    """Returns the index and local row range of each part, of `counts` rows, overlapping `rows`."""
    offsets = itertools.accumulate(counts, initial=0)
    overlaps = [
        range(max(rows.start - offset, 0), min(rows.stop - offset, count))
        for count, offset in zip(counts, offsets, strict=False)
    ]
    return [(index, overlap) for index, overlap in enumerate(overlaps) if overlap]


def _read_rows(workload: Workload, path: Path, rows: range) -> pa.Table:
    if workload.task != "parquet":
        records = itertools.islice(tfrecords.read_records(path), rows.start, rows.stop)
        return pa.table(Decoder(workload.columns)(list(records)))
    file = pq.ParquetFile(path)
    counts = [file.metadata.row_group(index).num_rows for index in range(file.num_row_groups)]
    return pa.concat_tables(
        file.read_row_group(index).take(pa.array(part))
        for index, part in _locate_rows(rows, counts)
    )


def _normalize_types(table: pa.Table) -> pa.Table:
    fields = [(field.name, _get_logical_type(field.type)) for field in table.schema]
    return table.cast(pa.schema(fields))


def _get_logical_type(arrow_type: pa.DataType) -> pa.DataType:
    """Maps the Arrow types that share a Parquet type to one of them."""
    if pa.types.is_dictionary(arrow_type):
        return _get_logical_type(arrow_type.value_type)
    if hasattr(arrow_type, "value_type"):
        return pa.list_(_get_logical_type(arrow_type.value_type))
    return {pa.large_string(): pa.string(), pa.large_binary(): pa.binary()}.get(
        arrow_type, arrow_type
    )
