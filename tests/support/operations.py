"""Applies operations to rows in memory, and rejects invalid records as a run does."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tfrecast import encode
from tfrecast.codec.decoder import Decoder
from tfrecast.codec.records import Records
from tfrecast.codec.rows import Origins, RecordLocations, Rows
from tfrecast.codec.to_arrow import to_batch
from tfrecast.codec.validation_result import process_valid_rows
from tfrecast.operations.builder import build_operations

FILE = "in/data.tfrecord"


class OperationResult(NamedTuple):
    table: pa.Table
    # The first error of each rejected record, by record index.
    errors: dict


def _locate_records(indexes):
    return RecordLocations(np.full(len(indexes), FILE, object), indexes, indexes * 100)


def make_table(schema, **columns):
    return pa.table(columns, schema.arrow_schema)


def decode_rows(schema, records, indexes, validation):
    columns = Decoder(schema).decode_records(records.select_rows(indexes), validation)
    return Rows(schema, columns, len(indexes), Origins(indexes, _locate_records))


def run_operations(operations, schema, table):
    records, errors = Records.from_payloads(encode(table, schema)), {}

    def process_rows(indexes, validation):
        rows, input_indexes = decode_rows(schema, records, indexes, validation), indexes
        for operation in operations:
            if not rows.count:
                return []
            input_indexes = rows.origins.indexes if rows.origins else input_indexes
            if (rows := operation.transform_rows(rows, validation)) is None:
                positions = np.searchsorted(indexes, input_indexes)
                validation.violations = [
                    replace(v, rows=positions[v.rows]) for v in validation.violations
                ]
                return None
            assert rows.schema == operation.schema
        return [to_batch(rows.columns, rows.schema)]

    def reject_rows(indexes, violations):
        for violation in violations:
            for position, index in enumerate(indexes[violation.rows].tolist()):
                errors.setdefault(index, violation.to_error(position))

    results = process_valid_rows(np.arange(len(table)), process_rows, reject_rows)
    batches = [batch for result_batches, _ in results for batch in result_batches]
    result = pa.Table.from_batches(batches, operations[-1].schema.arrow_schema)
    result.validate(full=True)
    return OperationResult(result, errors)


def apply_options(schema, table, **options):
    return run_operations(build_operations(schema, **options), schema, table)
