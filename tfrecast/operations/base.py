"""The base class of row operations, and validation of the columns that they compute."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from tfrecast.codec.flat_column import FlatColumn
from tfrecast.codec.from_arrow import from_batch
from tfrecast.codec.rows import Rows
from tfrecast.codec.validation_result import Reason, ValidationResult, make_violation
from tfrecast.schema.schema import Schema

# The values of the options that enable operations, by option name.
type OptionValues = Mapping[str, Any]


@dataclass(frozen=True)
class Operation(ABC):
    """A frozen, picklable value, built from its input schema before any data is read.

    Several threads may apply it at once, and it may receive the same rows more than once.
    The defaults are always safe; overrides allow faster plans and more values in rejects.
    """

    # The output schema.
    schema: Schema
    # Whether it outputs exactly one row for each input row.
    preserves_row_count: ClassVar[bool] = False

    @classmethod
    @abstractmethod
    def from_options(cls, schema: Schema, values: OptionValues) -> Iterator[Operation]:
        """Yields the instances to apply, in order, to rows of `schema`."""

    @property
    def preserved_columns(self) -> frozenset[str]:
        """The input columns that it outputs for every row under the same name, possibly cast.

        Rejects show the values of no other column.
        """
        return frozenset()

    @property
    def needs_record_indexes(self) -> bool:
        """Whether its result depends on the record indexes in `rows.origins`."""
        return True

    @abstractmethod
    def transform_rows(self, rows: Rows, validation: ValidationResult) -> Rows | None:
        """Returns None after adding violations, which index `rows`, to `validation`.

        `rows` is never empty, but the result may be. Raises `BlockSplitError` for an error that
        cannot be attributed to a row, unless `rows.count` is 1.
        """


_NULL_SEQUENCE = "a feature list cannot be null", "use an empty list instead"


def validate_columns(
    batch: pa.RecordBatch, schema: Schema, validation: ValidationResult
) -> list[FlatColumn] | None:
    """Returns columns that conform to `schema`, or None after adding violations."""
    for feature in schema.features:
        # `from_batch` would convert such a null to an empty list.
        if feature.is_sequence and batch[feature.name].null_count:
            rows = np.flatnonzero(batch[feature.name].is_null())
            violation = make_violation(feature.name, Reason.MISSING, rows, _NULL_SEQUENCE)
            validation.violations.append(violation)
    columns = from_batch(batch, schema, validation)
    return None if validation.violations else columns
