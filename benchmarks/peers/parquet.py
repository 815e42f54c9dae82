"""Writes a peer's batches to Parquet, with settings chosen per column."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.data.columns import Column, make_arrow_schema
from benchmarks.peers.job import Job

_ROW_GROUP_BYTES = 32 << 20
_WRITE_BATCH_SIZE = 65536


def write_parquet(job: Job, batches: Iterable[pa.RecordBatch], stem: Path) -> None:
    columns = job.workload.columns
    settings = {} if job.stock_writer else _get_tuned_settings(columns)
    path = stem.with_suffix(".parquet")
    with pq.ParquetWriter(path, make_arrow_schema(columns), **settings) as writer:
        for row_group in _iter_row_groups(batches):
            writer.write_table(row_group)


def _iter_row_groups(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    group, size = [], 0
    for batch in batches:
        group.append(batch)
        size += batch.get_total_buffer_size()
        if size >= _ROW_GROUP_BYTES:
            yield pa.Table.from_batches(group)
            group, size = [], 0
    if group:
        yield pa.Table.from_batches(group)


def _get_tuned_settings(columns: list[Column]) -> dict[str, Any]:
    storages = {_get_leaf_path(column): column.storage for column in columns}
    return {
        "use_dictionary": [path for path, s in storages.items() if s.encoding == "RLE_DICTIONARY"],
        "compression": {path: storage.codec for path, storage in storages.items()},
        "write_statistics": False,  # Slow, and of no use to readers of random values.
        "write_batch_size": _WRITE_BATCH_SIZE,
        "max_rows_per_page": _WRITE_BATCH_SIZE,
    }


def _get_leaf_path(column: Column) -> str:
    levels = len(column.fixed_shape) + bool(column.length)
    return column.name + ".list.element" * levels
