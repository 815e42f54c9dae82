"""`--partition_by`: assigns each row to a directory named after one column's value."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pyarrow as pa

from tfrecast.codec.flat_column import FlatColumn
from tfrecast.codec.rows import Rows
from tfrecast.codec.validation_result import Reason, ValidationResult, Violation
from tfrecast.errors import DataError
from tfrecast.kernels.memory import Array
from tfrecast.limits import MAX_PARTITIONS
from tfrecast.operations import hive
from tfrecast.operations.partitioner import PartitionAssignment

# Only valid names are cached, never errors, so no long value stays in memory.
_format_directory_name = lru_cache(2 * MAX_PARTITIONS, typed=True)(hive.format_directory_name)


@dataclass(frozen=True)
class ColumnPartitioner:
    column_index: int

    def assign_rows(self, rows: Rows, validation: ValidationResult) -> PartitionAssignment | None:
        feature = rows.schema.features[self.column_index]
        values, indexes = _factorize_column(rows.columns[self.column_index])
        directories, errors = [], {}
        for index, value in enumerate(values):
            try:
                directories.append(_format_directory_name(feature, value))
            except DataError as error:
                errors[index] = (error.message, error.hint or "")
        if errors:
            failed = np.flatnonzero(np.isin(indexes, list(errors)))
            keys = indexes[failed]
            reason = Reason.BAD_PARTITION
            violation = Violation(feature.name, reason, failed, lambda i: errors[keys[i]], keys)
            validation.violations.append(violation)
            return None
        return PartitionAssignment(directories, indexes)


def _factorize_column(column: FlatColumn) -> tuple[list[str | int | None], Array]:
    """Returns the distinct values of `column`, and each row's index into them."""
    non_null = column.to_lists()
    indexes: Array
    if non_null.string_offsets is None:
        numbers, indexes = np.unique(non_null.values, return_inverse=True)
        values = numbers.tolist()
    else:
        buffers = pa.py_buffer(non_null.string_offsets), pa.py_buffer(non_null.values)
        string_count = len(non_null.string_offsets) - 1
        encoded = pa.StringArray.from_buffers(string_count, *buffers).dictionary_encode()
        values, indexes = encoded.dictionary.to_pylist(), np.from_dlpack(encoded.indices)
    if len(indexes) == len(column):
        return values, indexes.astype(np.intp, copy=False)
    row_indexes = np.full(len(column), len(values))
    row_indexes[column.get_presence()] = indexes
    return [*values, None], row_indexes
