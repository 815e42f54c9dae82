"""Writes rows as TFRecords. A batch is one binary column of framed records."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from isal import isal_zlib

from tfrecast.codec.encoder import encode_records
from tfrecast.codec.rows import Rows
from tfrecast.codec.validation_result import ValidationResult
from tfrecast.kernels.framing import HEADER_BYTES
from tfrecast.output.formats import ShardFormat
from tfrecast.readers.compression import SUFFIXES, WINDOW_BITS
from tfrecast.schema.matching import check_tfrecord_shapes
from tfrecast.schema.schema import Schema
from tfrecast.sizes import Sizes
from tfrecast.storage.checksum import ChecksumWriter

_FRAMED_SCHEMA = pa.schema([("record", pa.binary())])


class _TFRecordWriter:
    buffered_bytes = footer_bytes = working_bytes = 0

    def __init__(self, file: ChecksumWriter, compression: str | None) -> None:
        self._file = file
        window_bits = WINDOW_BITS.get(compression or "none")
        # isal's gzip header carries no time and no name.
        self._deflater = isal_zlib.compressobj(wbits=window_bits) if window_bits else None

    def write_batch(self, batch: pa.RecordBatch) -> None:
        records = batch.column(0)
        _, offsets, data = records.buffers()
        start, end = np.frombuffer(offsets, np.int32)[[records.offset, records.offset + len(batch)]]
        stream = memoryview(data)[start:end]
        self._file.write(self._deflater.compress(stream) if self._deflater else stream)

    def flush_buffer(self) -> None:
        """Does nothing: this writer buffers no batches."""

    def close(self) -> None:
        if self._deflater:
            self._file.write(self._deflater.flush())


@dataclass(frozen=True)
class TFRecordFormat(ShardFormat):
    schema: Schema
    compression: str | None
    stores_records = True

    @classmethod
    def from_schema(cls, schema: Schema, compression: str | None) -> TFRecordFormat:
        return cls(schema, compression)

    @property
    def suffix(self) -> str:
        return ".tfrecord" + SUFFIXES[self.compression or "none"]

    @property
    def batch_schema(self) -> pa.Schema:
        return _FRAMED_SCHEMA

    def check_columns(self, output_schema: Schema) -> None:
        check_tfrecord_shapes(self.schema)

    def encode_rows(self, rows: Rows, validation: ValidationResult) -> pa.RecordBatch | None:
        by_name = dict(zip((f.name for f in rows.schema.features), rows.columns, strict=True))
        columns = [by_name[feature.name] for feature in self.schema.features]
        records = encode_records(columns, self.schema, validation)
        if records is None:
            return None
        offsets = np.append(records.starts - HEADER_BYTES, len(records.data)).astype(np.int32)
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(records.data)]
        framed = pa.Array.from_buffers(pa.binary(), len(records), buffers)
        return pa.record_batch([framed], _FRAMED_SCHEMA)

    def make_writer(self, file: ChecksumWriter, sizes: Sizes) -> _TFRecordWriter:
        return _TFRecordWriter(file, self.compression)
