"""A `RecordProcessor` describes the processing of records, and `process_records` applies it.

block -> decode and validate -> operations -> partitioner -> format -> `OutputBatch`
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from tfrecast.codec.redaction import Redactor
from tfrecast.codec.rows import Origins, Rows
from tfrecast.codec.validation_result import BlockSplitError, ValidationResult
from tfrecast.kernels.memory import Array
from tfrecast.operations.base import Operation
from tfrecast.operations.partitioner import PartitionAssignment, Partitioner
from tfrecast.output.formats import ShardFormat
from tfrecast.output.sink import OutputBatch
from tfrecast.readers.base import Block, Source
from tfrecast.schema.schema import Schema
from tfrecast.validation.scan import Scan

if TYPE_CHECKING:
    from tfrecast.validation.statistics import Profiler


@dataclass(frozen=True)
class RecordProcessor:
    source: Source
    # What each record must hold.
    schema: Schema
    operations: tuple[Operation, ...]
    partitioner: Partitioner | None
    format: ShardFormat
    # By path, the split of each input file, if they have any. No block mixes two.
    splits: Mapping[str, str]
    profiler: Profiler | None = None

    @property
    def output_schema(self) -> Schema:
        return self.operations[-1].schema if self.operations else self.schema

    @property
    def preserves_row_count(self) -> bool:
        return all(operation.preserves_row_count for operation in self.operations)

    def make_redactor(self) -> Redactor:
        names = frozenset(feature.name for feature in self.schema.features)
        preserved = (operation.preserved_columns for operation in self.operations)
        return Redactor(self.schema, names.intersection(*preserved))


def process_records(processor: RecordProcessor, scan: Scan) -> Iterator[OutputBatch]:
    """Yields the rows of the scan's file ranges, in input order and encoded for the output."""
    batches = scan.process_blocks(
        processor.source, lambda *attempt: _make_batch(processor, *attempt), processor.schema
    )
    return filter(None, batches)


def _make_batch(
    processor: RecordProcessor, block: Block, selected: Array, result: ValidationResult
) -> OutputBatch | None:
    """Returns None if a record is invalid; the caller then retries without that record."""
    columns = block.decode_columns(selected, processor.schema, result)
    if columns is None:
        return None
    rows = Rows(processor.schema, columns, len(selected), Origins(selected, block.get_locations))
    for operation in processor.operations:
        transformed = _apply_to_rows(operation.transform_rows, rows, selected, result)
        if transformed is None:
            return None
        if transformed.origins is not None:
            result.filtered_count += rows.count - transformed.count
        rows = transformed
        if not rows.count:
            _count_output(rows, result)
            return OutputBatch(pa.RecordBatch.from_pylist([], processor.format.batch_schema))
    partitions = None
    if processor.partitioner:
        partitions = _apply_to_rows(processor.partitioner.assign_rows, rows, selected, result)
    if result.violations:
        return None
    data = _apply_to_rows(processor.format.encode_rows, rows, selected, result)
    _count_output(rows, result)
    if data is None:
        return None
    if processor.splits:
        split = processor.splits[block.get_locations(selected[:1]).files[0]]
        partitions = _prefix_split(split, partitions, rows.count)
    if processor.profiler:
        result.statistics = processor.profiler.profile_rows(rows, partitions)
    return OutputBatch(data, partitions)


def _prefix_split(
    split: str, partitions: PartitionAssignment | None, row_count: int
) -> PartitionAssignment:
    if partitions is None:
        return PartitionAssignment([split], np.zeros(row_count, np.intp))
    return PartitionAssignment([f"{split}/{d}" for d in partitions.directories], partitions.indexes)


def _apply_to_rows[Value](
    function: Callable[[Rows, ValidationResult], Value | None],
    rows: Rows,
    selected: Array,
    result: ValidationResult,
) -> Value | None:
    """Adds `function`'s violations to `result`, with row indexes mapped to `selected`."""
    row_result = ValidationResult(rows.count)
    value = function(rows, row_result)
    result.counts.update(+row_result.counts)
    for violation in row_result.violations:
        if rows.origins is not None:
            records = np.searchsorted(selected, rows.origins.indexes[violation.rows])
        elif len(selected) == 1:
            records = np.zeros(1, np.int64)
        else:
            raise BlockSplitError
        result.violations.append(replace(violation, rows=records, is_input_feature=False))
    return None if row_result.violations else value


def _count_output(rows: Rows, result: ValidationResult) -> None:
    result.produced_count = rows.count
    for feature, column in zip(rows.schema.features, rows.columns, strict=True):
        nulls = 0 if column.present is None else int(np.count_nonzero(~column.present))
        result.counts[feature.name, "nulls"] = nulls
