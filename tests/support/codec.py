"""Helpers that call the decoder and the encoder."""

import numpy as np
import pyarrow as pa

from support.records import unframe_records
from tfrecast import Schema
from tfrecast.codec.batches import decode_batches, raise_first_error
from tfrecast.codec.decoder import Decoder
from tfrecast.codec.records import Records
from tfrecast.codec.rows import Rows
from tfrecast.codec.validation_result import process_valid_rows
from tfrecast.operations.builder import build_operations
from tfrecast.options import FORMATS


def make_schema(options, section="features"):
    """Returns a schema with the single feature `x`."""
    return Schema.parse(f"{section}: {{x: {options}}}")


def is_identical(left, right):
    """Returns equality that distinguishes 1, 1.0 and True, and 0.0 from -0.0. NaN equals NaN."""
    return repr(left) == repr(right)


def decode_with_errors(records, schema):
    """Returns the rows of the valid records in order, and the errors by record index."""
    errors = {}

    def reject_rows(rows, violations):
        for violation in violations:
            for position, row in enumerate(rows[violation.rows].tolist()):
                errors.setdefault(row, []).append(violation.to_error(position))

    batches = list(decode_batches(records, schema, reject_rows))
    for batch in batches:
        batch.validate(full=True)
    return [row for batch in batches for row in batch.to_pylist()], errors


def _convert_records(records, schema, output_schema, to_tfrecord):
    decoder, block = Decoder(schema), Records.from_payloads(records)
    (operation,) = build_operations(schema, output_schema=output_schema)
    format_class = FORMATS["tfrecord" if to_tfrecord else "parquet"].load_class()
    shard_format = format_class.from_schema(output_schema, None)

    def process_rows(indexes, validation):
        columns = decoder.decode_records(block.select_rows(indexes), validation)
        rows = columns and operation.transform_rows(
            Rows(schema, columns, len(indexes), None), validation
        )
        return rows and shard_format.encode_rows(rows, validation)

    results = process_valid_rows(np.arange(len(records)), process_rows, raise_first_error)
    return [batch for batch, _ in results]


def recast_records(records, schema, output_schema):
    """Returns the rows that Parquet output would contain."""
    table = pa.Table.from_batches(
        _convert_records(records, schema, output_schema, False), output_schema.arrow_schema
    )
    table.validate(full=True)
    return table.to_pylist()


def reencode_records(records, schema, output_schema):
    """Returns the payloads that TFRecord output would contain."""
    batches = _convert_records(records, schema, output_schema, True)
    return unframe_records(b"".join(frame for batch in batches for frame in batch[0].to_pylist()))
