"""Filters and counts the invalid records of a block, and builds the rejects table."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import starmap
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tfrecast.codec.redaction import Redactor
from tfrecast.codec.validation_result import ValidationResult, Violation, process_valid_rows
from tfrecast.formatting import escape_text
from tfrecast.kernels.memory import Array
from tfrecast.readers.base import Block
from tfrecast.validation.dataset_checks import ErrorPolicy
from tfrecast.validation.metrics import ReadMetrics

# Processes the given rows of a block. Returns None after adding violations.
type BlockProcessor[Result] = Callable[[Block, Array, ValidationResult], Result | None]


class BadRecords(NamedTuple):
    block: Block
    # Indexes into the block, which the violations index in turn.
    rows: Array
    violations: list[Violation]
    # For each of `rows`, the index of its first violation, or -1 if it is valid.
    violation_indexes: Array


@dataclass
class RecordFilter:
    metrics: ReadMetrics
    policy: ErrorPolicy
    # If None, bad records are only counted.
    write_rejects: Callable[[BadRecords], None] | None = None
    is_cancelled: Callable[[], bool] = lambda: False

    def exceeds_reject_limit(self) -> bool:
        rejected = self.metrics.records_rejected
        return self.policy.exceeds_reject_limit(rejected) or self.is_cancelled()

    def filter_block[Result](
        self, block: Block, processor: BlockProcessor[Result]
    ) -> Iterator[Result]:
        """Yields the results of `processor` for the valid records of `block`, in order."""
        self.metrics.records_read += len(block)
        outputs = process_valid_rows(
            np.arange(len(block)),
            lambda rows, validation: processor(block, rows, validation),
            lambda rows, violations: self._reject_rows(block, rows, violations),
            self.exceeds_reject_limit,
        )
        results = starmap(self._accept_result, outputs)
        # A large record is alone in its block, which can be freed before the result is written.
        return iter(list(results)) if len(block) == 1 else results

    def _accept_result[Result](self, result: Result, validation: ValidationResult) -> Result:
        self.metrics.add_valid_rows(validation)
        return result

    def _reject_rows(self, block: Block, rows: Array, violations: list[Violation]) -> None:
        # A record with several violations counts in each group, and is stored under the first.
        violation_indexes = np.full(len(rows), -1)
        for index, violation in reversed(list(enumerate(violations))):
            violation_indexes[violation.rows] = index
        for violation in violations:
            locations = block.get_locations(rows[violation.rows[:1]])
            file, index, offset = (column.tolist()[0] for column in locations)
            error = replace(violation.to_error(), file=file, record_index=index, byte_offset=offset)
            self.metrics.add_violations(len(violation.rows), error)
        self.metrics.records_rejected += int(np.count_nonzero(violation_indexes >= 0))
        if self.write_rejects is not None:
            self.write_rejects(BadRecords(block, rows, violations, violation_indexes))


REJECTS_SCHEMA = pa.schema(
    [
        ("file", pa.string()),
        ("record_index", pa.int64()),
        ("byte_offset", pa.int64()),
        ("feature", pa.string()),
        ("reason", pa.string()),
        ("message", pa.string()),
        ("record", pa.binary()),
    ]
)


def build_rejects_batch(records: BadRecords, redactor: Redactor) -> pa.RecordBatch:
    block, rows, violations, violation_indexes = records
    invalid = np.flatnonzero(violation_indexes >= 0)
    indexes = violation_indexes[invalid]
    messages = np.empty(len(rows), object)
    for index in np.unique(indexes).tolist():
        violation = violations[index]
        positions = np.flatnonzero(violation_indexes[violation.rows] == index)
        messages[violation.rows[positions]] = violation.format_messages(positions)
    locations = block.get_locations(rows[invalid])
    payloads = block.get_raw_records(rows[invalid]).get_payloads()
    causes = [violations[index] for index in indexes.tolist()]
    # A file's name need not be valid UTF-8.
    escaped_paths = {file: escape_text(file) for file in set(locations.files)}
    columns = [
        [escaped_paths[file] for file in locations.files],
        locations.record_indexes,
        locations.byte_offsets,
        pa.array([violation.feature for violation in violations], pa.string()).take(indexes),
        pa.array([violation.reason.value for violation in violations]).take(indexes),
        messages[invalid],
        list(map(redactor.redact_record, payloads, causes, strict=True)),
    ]
    return pa.record_batch(columns, REJECTS_SCHEMA)
