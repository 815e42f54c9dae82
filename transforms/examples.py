"""`DecodeExamples` and `EncodeExamples`, for use between Beam's stock sources and sinks."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import apache_beam as beam
import pyarrow as pa

from tfrecast.codec.batches import decode_batches, encode
from tfrecast.codec.python_values import to_dict
from tfrecast.codec.redaction import Redactor
from tfrecast.codec.validation_result import Violation
from tfrecast.errors import DataError, UsageError
from tfrecast.formatting import format_count, quote_text
from tfrecast.kernels.memory import Array
from tfrecast.limits import MIB
from tfrecast.schema.schema import Schema

_BATCH_BYTES = 4 * MIB
# Python's memory overhead for each record, in bytes.
_RECORD_OVERHEAD = 64
_DEAD_LETTER_FIELDS = ("feature", "reason", "message", "hint")
_MAX_LISTED_VALUES, _MAX_TEXT_LENGTH = 8, 40


def _require_schema(schema: Schema) -> Schema:
    if not isinstance(schema, Schema):
        raise UsageError("expected a tfrecast.Schema", "read a file with `Schema.load(path)`")
    return schema


class DecodeExamples(beam.PTransform):
    """Decodes serialized records to `pyarrow.Table`s. A bad record fails the pipeline.

    With `dead_letter=True` the result has two collections instead: `tables`, and `rejects`, whose
    elements are dicts of `feature`, `reason`, `message`, `hint` and `record`. That is a tagged
    output, which DaskRunner handles incorrectly, so it raises `UsageError` there.
    """

    def __init__(self, schema: Schema, *, dead_letter: bool = False) -> None:
        super().__init__()
        self._schema, self._dead_letter = _require_schema(schema), dead_letter

    def expand(self, records: beam.PCollection) -> beam.PCollection:
        if self._dead_letter and type(records.pipeline.runner).__name__ == "DaskRunner":
            hint = "use `Convert` with `max_rejects`, or another runner"
            raise UsageError("DaskRunner would mix the dead letters in with the tables", hint)
        decode = beam.ParDo(_DecodeFn(self._schema, self._dead_letter))
        batches = records | beam.BatchElements(
            min_batch_size=_BATCH_BYTES,
            max_batch_size=_BATCH_BYTES,
            element_size_fn=lambda record: len(record) + _RECORD_OVERHEAD,
            record_metrics=False,
        )
        if self._dead_letter:
            decode = decode.with_outputs("rejects", main="tables")
        return batches | decode


class _DecodeFn(beam.DoFn):
    def __init__(self, schema: Schema, dead_letter: bool) -> None:
        self._schema, self._dead_letter = schema, dead_letter

    def process(self, records: list[bytes]) -> Iterator[Any]:
        redactor = Redactor(self._schema, self._schema.arrow_schema.names)
        dead_letters: dict[int, dict[str, object]] = {}

        def add_dead_letters(rows: Array, violations: list[Violation]) -> None:
            for violation in violations:
                for index, row in enumerate(rows[violation.rows].tolist()):
                    if row not in dead_letters:
                        error = vars(violation.to_error(index))
                        fields = {key: error[key] for key in _DEAD_LETTER_FIELDS}
                        record = redactor.redact_record(records[row], violation)
                        dead_letters[row] = fields | {"record": record}

        def raise_violation(rows: Array, violations: list[Violation]) -> None:
            violation = min(violations, key=lambda violation: violation.rows[0])
            record, error = records[rows[violation.rows[0]]], violation.to_error()
            description = _describe_record(record, redactor.redact_record(record, violation))
            # An index within Beam's batch would mean nothing to the user.
            raise replace(error, record_index=None, message=f"{error.message}\nin {description}")

        on_violations = add_dead_letters if self._dead_letter else raise_violation
        for batch in decode_batches(records, self._schema, on_violations):
            yield pa.Table.from_batches([batch])
        for dead_letter in dead_letters.values():
            yield beam.TaggedOutput("rejects", dead_letter)


def _describe_record(record: bytes, redacted: bytes | None) -> str:
    """Identifies `record` by its digest and values, since Beam's elements have no file or index."""
    digest = hashlib.sha256(record).hexdigest()[:16]
    description = f"the record of {format_count(len(record), 'byte')} whose SHA-256 starts {digest}"
    try:
        values = to_dict(redacted or b"")
    except DataError:
        return description
    scalars = [
        f"{key}={quote_text(value, _MAX_TEXT_LENGTH) if isinstance(value, str) else value}"
        for key, value in values.items()
        if isinstance(value, int | float | str)
    ]
    return description + (f", with {', '.join(scalars[:_MAX_LISTED_VALUES])}" if scalars else "")


class EncodeExamples(beam.PTransform):
    """Encodes `pyarrow.Table`s or `RecordBatch`es as serialized records."""

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        self._schema = _require_schema(schema)

    def expand(self, tables: beam.PCollection) -> beam.PCollection:
        schema = self._schema
        return tables | beam.FlatMap(lambda table: encode(table, schema)).with_output_types(bytes)
