"""Writes batches as Parquet, in row groups that are bounded by bytes.

List columns are split into chunks of about `_CHUNK_VALUES` values, because pyarrow's writer
allocates about 20 bytes for each value of a chunk, regardless of the value width.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tfrecast.codec.rows import Rows
from tfrecast.codec.shared_buffers import compact_buffers
from tfrecast.codec.to_arrow import to_batch
from tfrecast.codec.validation_result import ValidationResult
from tfrecast.kernels.memory import Array, trim_pool
from tfrecast.output.formats import BatchWriter, ShardFormat
from tfrecast.output.parquet_settings import choose_settings
from tfrecast.schema.matching import check_parquet_names
from tfrecast.schema.schema import Schema
from tfrecast.sizes import Sizes
from tfrecast.storage.checksum import ChecksumWriter

# pyarrow's metadata overhead for each array, and for each column chunk when it writes the footer.
_ARRAY_BYTES = 1000
_COLUMN_CHUNK_BYTES = 2000
_CONCAT_THRESHOLD = 4


@dataclass(frozen=True)
class ParquetFormat(ShardFormat):
    arrow_schema: pa.Schema
    compression: str | None
    suffix = ".parquet"

    @classmethod
    def from_schema(cls, schema: Schema, compression: str | None) -> ParquetFormat:
        return cls(schema.arrow_schema, compression)

    @property
    def batch_schema(self) -> pa.Schema:
        return self.arrow_schema

    def check_columns(self, output_schema: Schema) -> None:
        check_parquet_names(output_schema)

    def encode_rows(self, rows: Rows, validation: ValidationResult) -> pa.RecordBatch:
        batch = to_batch(compact_buffers(rows.columns), rows.schema)
        has_same_columns = batch.num_columns == len(self.batch_schema)
        return batch if has_same_columns else batch.select(self.batch_schema.names)

    def make_writer(self, file: ChecksumWriter, sizes: Sizes) -> BatchWriter:
        return ParquetWriter(file, self.batch_schema, self.compression, sizes)


class ParquetWriter:
    def __init__(
        self, file: ChecksumWriter, schema: pa.Schema, compression: str | None, sizes: Sizes
    ) -> None:
        """With no `compression`, snappy is used on the columns that it shrinks."""
        # Buffers more than a page, since each write acquires the GIL.
        self._sink = pa.BufferedOutputStream(pa.PythonFile(file, "w"), sizes.block // 4)
        self._schema = schema
        self._compression = compression
        self._row_group_bytes = sizes.row_group
        self._writer: pq.ParquetWriter | None = None
        self._batches: list[pa.RecordBatch] = []
        self.buffered_bytes = self.footer_bytes = self.working_bytes = 0

    def write_batch(self, batch: pa.RecordBatch) -> None:
        if not len(batch):
            return
        size = batch.nbytes
        if self.buffered_bytes + size > self._row_group_bytes:
            self.flush_buffer()
        self._batches.append(batch)
        self.buffered_bytes += size
        # Flush now if another batch of this size would not fit, to free memory while it is decoded.
        is_full = self.buffered_bytes + size > self._row_group_bytes
        if is_full or self._has_oversized_row(batch, size):
            self.flush_buffer()
        # A filter can leave batches that are smaller than their metadata.
        elif (
            len(self._batches) > _CONCAT_THRESHOLD
            and len(self._batches) * batch.num_columns * _ARRAY_BYTES > 2 * self.buffered_bytes
        ):
            self._batches = [pa.concat_batches(self._batches)]

    def _has_oversized_row(self, batch: pa.RecordBatch, size: int) -> bool:
        """Returns whether writing one row of `batch` needs too much memory to buffer others."""
        if size < len(batch) * self._row_group_bytes // 16:
            return False
        return rechunk_lists(pa.table(batch))[1] > 2 * self._row_group_bytes

    def flush_buffer(self) -> None:
        """Writes the buffered batches, if there are any, as one row group."""
        if not self._batches:
            return
        table, size = pa.Table.from_batches(self._batches, self._schema), self.buffered_bytes
        self._batches, self.buffered_bytes = [], 0
        chunked, working_bytes = rechunk_lists(table)
        self.working_bytes = max(self.working_bytes, working_bytes)
        writer = self._get_writer(table)
        trim_pool(max(working_bytes, size))
        writer.write_table(self._prepare_table(chunked), row_group_size=len(table))
        self.footer_bytes += table.num_columns * _COLUMN_CHUNK_BYTES

    def close(self) -> None:
        self.flush_buffer()
        self._get_writer(self._schema.empty_table()).close()
        self._sink.flush()
        # Even a closed writer keeps its working memory.
        self._writer = None
        trim_pool(self.working_bytes)

    def _get_writer(self, row_group: pa.Table) -> pq.ParquetWriter:
        if self._writer is None:
            schema = self._prepare_table(self._schema.empty_table()).schema
            # A long row's level buffers grow by doubling, and Arrow's pool retains every size.
            pool = pa.system_memory_pool() if self.working_bytes > self._row_group_bytes else None
            settings = self._choose_settings(row_group)
            self._writer = pq.ParquetWriter(self._sink, schema, memory_pool=pool, **settings)
            if footer := self._build_metadata():
                self._writer.add_key_value_metadata(footer)
        return self._writer

    # Subclasses override the following methods.

    def _prepare_table(self, table: pa.Table) -> pa.Table:
        return table

    def _choose_settings(self, table: pa.Table) -> dict[str, Any]:
        return choose_settings(table, self._compression)

    def _build_metadata(self) -> dict[str, str]:
        return {}


_CHUNK_VALUES = 1 << 17
_WORKING_BYTES_PER_VALUE = 20


def rechunk_lists(table: pa.Table) -> tuple[pa.Table, int]:
    """Returns `table` rechunked, and the writer's working bytes for rows over `_CHUNK_VALUES`."""
    columns, max_length = table.columns, 0
    for index, column in enumerate(columns):
        if not pa.types.is_list(column.type):
            continue
        chunks = []
        for lists in column.chunks:
            starts = _get_leaf_offsets(lists)
            if starts[-1] <= _CHUNK_VALUES:
                chunks.append(lists)
                continue
            max_length = max(max_length, int(np.diff(starts).max()))
            boundaries = np.flatnonzero(np.diff(starts[:-1] // _CHUNK_VALUES)) + 1
            ranges = pairwise([0, *boundaries.tolist(), len(lists)])
            chunks += [lists[start:end] for start, end in ranges]
        columns[index] = pa.chunked_array(chunks, column.type)
    working_bytes = max_length * _WORKING_BYTES_PER_VALUE if max_length > _CHUNK_VALUES else 0
    return pa.Table.from_arrays(columns, schema=table.schema), working_bytes


def _get_leaf_offsets(lists: pa.ListArray) -> Array:
    """Returns each row's offset in the leaf values, relative to the first row."""
    starts = lists.offsets.to_numpy()
    while pa.types.is_list((lists := lists.values).type):
        starts = lists.offsets.to_numpy()[starts]
    return starts - starts[0]
