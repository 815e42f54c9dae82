"""Read metrics, which Beam stages pass as elements and merge in input order."""

from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tfrecast.codec.validation_result import ValidationResult
from tfrecast.errors import DataError
from tfrecast.readers.base import ReadLog

if TYPE_CHECKING:
    from tfrecast.validation.statistics import Statistics

# Keys that are unique to each record would otherwise create a group each.
_MAX_UNDECLARED_GROUPS = 1000

# A feature and a reason.
_GroupKey = tuple[str | None, str | None]


@dataclass
class ViolationGroup:
    """The records that violate one rule of one feature."""

    count: int
    first_error: DataError


def get_error_position(error: DataError) -> tuple[str, int]:
    return error.file or "", error.record_index or 0


@dataclass
class ReadMetrics:
    # Each record that is read is kept, rejected or filtered out.
    records_read: int = 0
    records_kept: int = 0
    records_rejected: int = 0
    records_filtered: int = 0
    # Output rows. Only `--map` makes this differ from the number of kept records.
    rows_produced: int = 0
    # Records that count as read, although an earlier run read them.
    records_reused: int = 0
    # Bundles that were not read completely, because of a fatal error.
    cancelled_bundles: int = 0
    # By (column, counter name); see `ValidationResult.counts`.
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    violation_groups: dict[_GroupKey, ViolationGroup] = field(default_factory=dict)
    log: ReadLog = field(default_factory=ReadLog)
    # CPU time of the reader threads.
    work_seconds: float = 0
    # None if there are no output rows or statistics are disabled.
    statistics: Statistics | None = None
    _undeclared_group_count: int = 0

    def add_valid_rows(self, validation: ValidationResult) -> None:
        self.records_kept += validation.row_count - validation.filtered_count
        self.records_filtered += validation.filtered_count
        self.rows_produced += validation.produced_count
        self.counts.update(+validation.counts)
        self._add_statistics(validation.statistics)

    def _add_statistics(self, other: Statistics | None) -> None:
        if other is not None:
            self.statistics = self.statistics.merge_with(other) if self.statistics else other

    def add_violations(self, count: int, error: DataError) -> None:
        self._add_group((error.feature, error.reason), count, error)

    def _add_group(self, key: _GroupKey, count: int, error: DataError) -> None:
        if key not in self.violation_groups and error.reason == "undeclared":
            self._undeclared_group_count += 1
            if self._undeclared_group_count > _MAX_UNDECLARED_GROUPS:
                key = None, error.reason
        group = self.violation_groups.setdefault(key, ViolationGroup(0, error))
        group.count += count
        group.first_error = min(group.first_error, error, key=get_error_position)

    def merge_metrics(self, other: ReadMetrics) -> None:
        self.records_read += other.records_read
        self.records_kept += other.records_kept
        self.records_rejected += other.records_rejected
        self.records_filtered += other.records_filtered
        self.rows_produced += other.rows_produced
        self.records_reused += other.records_reused
        self.cancelled_bundles += other.cancelled_bundles
        self.work_seconds += other.work_seconds
        self.counts.update(other.counts)
        self.log.merge_log(other.log)
        self._add_statistics(other.statistics)
        for key, group in other.violation_groups.items():
            self._add_group(key, group.count, group.first_error)

    def get_first_violation(self) -> DataError:
        errors = (group.first_error for group in self.violation_groups.values())
        return min(errors, key=get_error_position)
