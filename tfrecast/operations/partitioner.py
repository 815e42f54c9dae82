"""The protocol for assigning rows to output directories."""

from typing import NamedTuple, Protocol

from tfrecast.codec.rows import Rows
from tfrecast.codec.validation_result import ValidationResult
from tfrecast.kernels.memory import Array


class PartitionAssignment(NamedTuple):
    # Distinct paths within the output, such as "train" or "day=2027-01-01/region=eu".
    directories: list[str]
    # For each row, an index into `directories`.
    indexes: Array


class Partitioner(Protocol):
    """A frozen, picklable value. A row's directory depends on that row's values alone."""

    def assign_rows(self, rows: Rows, validation: ValidationResult) -> PartitionAssignment | None:
        """Returns None after adding violations, which index `rows`, to `validation`."""
