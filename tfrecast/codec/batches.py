"""`decode` and `encode`: in-memory conversion between serialized records and Arrow."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from tfrecast.codec.decoder import DecoderCache
from tfrecast.codec.encoder import encode_records
from tfrecast.codec.from_arrow import from_batch
from tfrecast.codec.records import Records
from tfrecast.codec.to_arrow import to_batch
from tfrecast.codec.validation_result import (
    Reason,
    Reject,
    ValidationResult,
    Violation,
    get_first_error,
    make_violation,
    process_valid_rows,
)
from tfrecast.errors import UsageError
from tfrecast.kernels.memory import Array
from tfrecast.limits import MAX_RECORD_BYTES, MIB
from tfrecast.schema.schema import Schema

_BLOCK_BYTES = 8 * MIB
_decoders = DecoderCache()


def decode(records: Iterable[bytes], schema: Schema) -> pa.RecordBatch:
    """Decodes serialized Examples or SequenceExamples. Raises `DataError` for an invalid record."""
    if isinstance(records, bytes | str):
        hint = "pass `[record]`, or call `to_dict`"
        raise UsageError("decode takes an iterable of records", hint)
    require_schema(schema)
    is_column = isinstance(records, pa.Array | pa.ChunkedArray)
    payloads = records.to_pylist() if is_column else list(records)  # type: ignore[attr-defined]
    for record_type in set(map(type, payloads)):
        if not issubclass(record_type, bytes | bytearray | memoryview):
            hint = "call `.SerializeToString()` on a message, or `.numpy()` on a tensor"
            raise UsageError(f"a record must be bytes, not {record_type.__name__}", hint)
    batches = list(decode_batches(payloads, schema, raise_first_error))
    if len(batches) == 1:
        return batches[0]
    return pa.concat_batches(batches or [pa.RecordBatch.from_pylist([], schema.arrow_schema)])


def encode(batch: pa.RecordBatch | pa.Table, schema: Schema) -> list[bytes]:
    """Serializes each row, matching columns by name. Raises `DataError` for an invalid value."""
    require_schema(schema)
    if not isinstance(batch, pa.RecordBatch | pa.Table):
        message = f"encode takes an Arrow batch or table, not {type(batch).__name__}"
        raise UsageError(message, "wrap it in `pyarrow.table(...)`, or call `to_example`")
    payloads: list[bytes] = []
    for chunk in batch.to_batches() if isinstance(batch, pa.Table) else [batch]:
        for records in _encode_chunk(chunk, len(payloads), schema):
            payloads += records.get_payloads()
    return payloads


def require_schema(schema: object) -> None:
    if not isinstance(schema, Schema):
        message = f"the schema must be a tfrecast.Schema, not {type(schema).__name__}"
        raise UsageError(message, "use `Schema.load`, `Schema.parse` or `Schema.from_dict`")


def raise_first_error(rows: Array, violations: list[Violation]) -> None:
    error = get_first_error(violations)
    error.record_index = int(rows[error.record_index])
    raise error


def decode_batches(
    payloads: list[bytes], schema: Schema, reject: Reject
) -> Iterator[pa.RecordBatch]:
    """Yields the valid records in batches, and passes the invalid ones to `reject`."""
    sizes = np.fromiter(map(len, payloads), np.int64, len(payloads))
    rows = np.arange(len(payloads))
    oversized = np.flatnonzero(sizes > MAX_RECORD_BYTES)
    if len(oversized):
        explanation = "the record exceeds the limit of 1 GiB", "store its large values outside it"
        reject(rows, [make_violation(None, Reason.TOO_LARGE, oversized, explanation)])

    def decode_rows(indexes: Array, result: ValidationResult) -> pa.RecordBatch | None:
        records = Records.from_payloads([payloads[row] for row in indexes.tolist()])
        columns = _decoders.get_decoder(schema).decode_records(records, result)
        return None if columns is None else to_batch(columns, schema)

    rows, sizes = np.delete(rows, oversized), np.delete(sizes, oversized)
    for block in np.split(rows, np.flatnonzero(np.diff(np.cumsum(sizes) // _BLOCK_BYTES)) + 1):
        for batch, _ in process_valid_rows(block, decode_rows, reject):
            yield batch


def _encode_chunk(chunk: pa.RecordBatch, first_row: int, schema: Schema) -> Iterator[Records]:
    def encode_rows(rows: Array, result: ValidationResult) -> Records | None:
        # The first invalid row raises, so `rows` is always contiguous.
        row_slice = chunk.slice(rows[0], len(rows))
        result.reserve_bytes(row_slice.nbytes if len(rows) > 1 else 0)
        columns = from_batch(row_slice, schema, result)
        return None if result.violations else encode_records(columns, schema, result)

    def reject_rows(rows: Array, violations: list[Violation]) -> None:
        raise_first_error(rows + first_row, violations)

    results = process_valid_rows(np.arange(len(chunk)), encode_rows, reject_rows)
    return (records for records, _ in results)
