"""The violations in a block of records, and the loop that separates invalid records."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

import numpy as np

from tfrecast.codec.flat_column import FlatColumn, find_ranges
from tfrecast.errors import DataError
from tfrecast.kernels.memory import Array
from tfrecast.limits import MAX_RECORD_BYTES, MIB
from tfrecast.schema.feature import Feature

# Returns a message and a hint. Called lazily, because most violations are only counted.
Explain = Callable[[int], tuple[str, str]]
# Takes record indexes, and violations whose `rows` index that array.
Reject = Callable[[Array, list["Violation"]], None]

# Padding, defaults and tensors can expand a block far beyond its records. Above this it is split.
_EXPANSION_BYTES = 24 * MIB
# One record may cause all of the excess, so this limits fragmentation of the others.
_MAX_PARTS = 15
_TOO_LARGE = (
    "the record's expanded values exceed the limit of 1 GiB",
    "check its shapes; a tensor can be kept unexpanded with `dtype: bytes`",
)


class Reason(StrEnum):
    BAD_CHECKSUM = "bad_checksum"
    NOT_EXAMPLE = "not_example"
    UNDECLARED = "undeclared"
    MISSING = "missing"
    WRONG_KIND = "wrong_kind"
    WRONG_SHAPE = "wrong_shape"
    DIMENSION_MISMATCH = "dimension_mismatch"
    BAD_TENSOR = "bad_tensor"
    BAD_ZLIB = "bad_zlib"
    INVALID_UTF8 = "invalid_utf8"
    LOSSY = "lossy"
    OUT_OF_BOUNDS = "out_of_bounds"
    TOO_LARGE = "too_large"
    EXPRESSION_FAILED = "expression_failed"
    BAD_PARTITION = "bad_partition"
    ALSO_IN_FOLDER = "also_in_folder"


@dataclass(frozen=True)
class Violation:
    """One validation failure and the rows that have it."""

    feature: str | None
    reason: Reason
    # Sorted and unique.
    rows: Array
    # Takes an index into `rows`.
    explain: Explain
    # Rows with the same variant have the same message, which is then formatted once.
    variants: Array | None = None
    # False if `feature` names a column that an operation created, not an input feature.
    is_input_feature: bool = True

    def format_messages(self, positions: Array) -> Array:
        variants = positions if self.variants is None else self.variants[positions]
        _, first, inverse = np.unique(variants, return_index=True, return_inverse=True)
        messages = [self.explain(position)[0] for position in positions[first].tolist()]
        return np.array(messages, object)[inverse]

    def to_error(self, position: int = 0) -> DataError:
        message, hint = self.explain(position)
        row = int(self.rows[position])
        return DataError(message, hint, self.reason.value, self.feature, record_index=row)


def make_violation(
    feature: str | None, reason: Reason, rows: Array, explanation: tuple[str, str]
) -> Violation:
    """Returns a violation with the same message and hint for all `rows`."""
    return Violation(feature, reason, rows, lambda _: explanation, np.zeros(len(rows), np.bool_))


def get_first_error(violations: list[Violation]) -> DataError:
    return min(violations, key=lambda violation: violation.rows[0]).to_error()


class BlockSplitError(Exception):
    """The rows exceed a block's memory limit, or an unidentified one of them is invalid."""

    def __init__(self, part_count: int = 2) -> None:
        # The number of parts to split the rows into.
        self.part_count = part_count


@dataclass
class ValidationResult:
    row_count: int
    violations: list[Violation] = field(default_factory=list)
    # Keyed by (column, metric), where metric is "nulls", "defaults" or "absent_lists".
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    # Keys that the schema does not declare; a missing feature may be a misspelling of one.
    undeclared_keys: list[str] = field(default_factory=list)
    # The counts of records that a filter dropped, and of rows to write.
    filtered_count: int = 0
    produced_count: int = 0
    # Statistics of the rows to write, if requested. Only `validation` interprets them.
    statistics: Any = None
    _reserved: float = 0

    @property
    def remaining_bytes(self) -> int:
        """The number of bytes that can still be reserved."""
        return int(self._get_byte_limit() - self._reserved)

    def _get_byte_limit(self) -> int:
        return _EXPANSION_BYTES if self.row_count > 1 else MAX_RECORD_BYTES + MIB

    def reserve_bytes(self, size: float) -> None:
        """Call before allocating memory that the size of the records does not bound."""
        self._reserved += size
        if self._reserved > self._get_byte_limit():
            raise BlockSplitError(int(min(self._reserved / self._get_byte_limit(), _MAX_PARTS)) + 1)


@dataclass(slots=True)
class Checker:
    """Converts one feature's invalid cells and values into violations of records."""

    feature: Feature
    result: ValidationResult
    record_offsets: Array | None = None
    # Cells that could not be read, and so are not also reported as missing or of the wrong shape.
    unreadable: Array | None = None
    # Whether the cells are the rows of a larger value.
    has_row_cells: bool = False

    def make_row_checker(self, first_rows: Array) -> Checker:
        """Returns a checker for the cells' rows. `first_rows` has each cell's first row index."""
        offsets = first_rows if self.record_offsets is None else first_rows[self.record_offsets]
        return Checker(self.feature.row, self.result, offsets, has_row_cells=True)

    def find_rows(self, cells: Array) -> Array:
        return cells if self.record_offsets is None else find_ranges(self.record_offsets, cells)

    def fail_cells(
        self, reason: Reason, invalid: Array, explain: Explain, variants: Array | None = None
    ) -> None:
        """`invalid` and `variants` have one item per cell; `explain` takes a cell index."""
        cells = np.flatnonzero(invalid if self.unreadable is None else invalid & ~self.unreadable)
        self.fail_parts(reason, cells, cells, explain, variants)

    def fail_unreadable(
        self, reason: Reason, invalid: Array, explain: Explain, variants: Array | None = None
    ) -> None:
        if invalid.any():
            self.fail_cells(reason, invalid, explain, variants)
            self.unreadable = invalid if self.unreadable is None else invalid | self.unreadable

    def fail_values(
        self, reason: Reason, column: FlatColumn, indexes: Array, explain: Explain
    ) -> None:
        """Reports the values of `column` at `indexes`; `explain` takes a value index."""
        if len(indexes):
            cells = indexes if column.offsets is None else find_ranges(column.offsets, indexes)
            present = column.get_presence()[cells]
            variants = column.values if column.string_offsets is None else None
            self.fail_parts(reason, cells[present], indexes[present], explain, variants)

    def fail_parts(
        self, reason: Reason, cells: Array, parts: Array, explain: Explain, variants: Array | None
    ) -> None:
        """`cells` has the cell index of each of the invalid `parts`; `explain` takes a part."""
        if not len(cells):
            return
        rows, first = np.unique(self.find_rows(cells), return_index=True)
        cells, parts, offsets = cells[first], parts[first], self.record_offsets

        def explain_row(position: int) -> tuple[str, str]:
            message, hint = explain(int(parts[position]))
            if offsets is None:
                return message, hint
            index = cells[position] - offsets[rows[position]]
            if not self.has_row_cells:
                return f"step {index}: {message}", hint
            if "shape: " in hint:
                hint += "; that is one row's shape, so put the outer dimensions before it"
            return f"row {index}: {message}", hint

        variants = variants[parts] if variants is not None and offsets is None else None
        violation = Violation(self.feature.name, reason, rows, explain_row, variants)
        self.result.violations.append(violation)


def process_valid_rows[Output](
    rows: Array,
    process: Callable[[Array, ValidationResult], Output | None],
    reject: Reject,
    should_abort: Callable[[], bool] = lambda: False,
) -> Iterator[tuple[Output, ValidationResult]]:
    """Yields the output of `process` for the valid rows, in order; passes the others to `reject`.

    After violations, `process` runs again without those rows, so later steps never see invalid
    values. Violations index the rows passed to `reject` and can be explained only during that call.
    Bisecting for an invalid row is slow, so it stops when `should_abort` returns True.
    """
    pending = [rows]
    while pending:
        rows = pending.pop()
        if not len(rows):
            continue
        result, output = ValidationResult(len(rows)), None
        try:
            output = process(rows, result)
        except BlockSplitError as error:
            if should_abort():
                return
            if len(rows) > 1:
                pending += reversed(np.array_split(rows, min(error.part_count, len(rows))))
                continue
            result.violations += [make_violation(None, Reason.TOO_LARGE, np.arange(1), _TOO_LARGE)]
        if result.violations:
            reject(rows, result.violations)
            invalid = np.concatenate([violation.rows for violation in result.violations])
            pending.append(np.delete(rows, invalid))
        else:
            assert output is not None
            yield output, result
