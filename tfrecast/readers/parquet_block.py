"""A block of Parquet rows, validated in the same way as a block of records."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tfrecast.codec import from_arrow, hints
from tfrecast.codec.conform import Column as DecodedColumn
from tfrecast.codec.conform import conform_columns
from tfrecast.codec.encoder import encode_records
from tfrecast.codec.flat_column import FlatColumn, to_offsets
from tfrecast.codec.from_arrow import from_array, is_list, normalize_array, replace_items
from tfrecast.codec.records import Records
from tfrecast.codec.rows import RecordLocations
from tfrecast.codec.validation_result import (
    BlockSplitError,
    Reason,
    ValidationResult,
    make_violation,
)
from tfrecast.errors import DataError
from tfrecast.kernels.memory import Array
from tfrecast.readers.parquet_columns import ParquetColumn, match_columns
from tfrecast.readers.parquet_file import ParquetFile
from tfrecast.schema.feature import VARIABLE, Feature
from tfrecast.schema.schema import Schema

_UNDECLARED_MESSAGE = "the file has this column, but the schema does not declare it"
_TOO_LARGE = (
    "the row's values expand beyond the limit of 1 GiB",
    "write shorter rows, or list the large column under `ignore:` in a schema",
)
_NANOSECOND_OVERFLOW = (
    "the time has nanoseconds, but is too far from 1970 to count in them",
    "round it to microseconds",
)


class ColumnSelection(NamedTuple):
    """The result of matching one file's columns against a schema."""

    # By feature name.
    matched: dict[str, ParquetColumn]
    # In the file's order.
    projected: list[ParquetColumn]
    ignored: list[str]
    undeclared: list[ParquetColumn]

    @staticmethod
    def from_file(file: ParquetFile, schema: Schema | None) -> ColumnSelection:
        """Selects every supported column if `schema` is None."""
        columns, path = file.columns, file.path
        matched = match_columns(columns, schema, path) if schema else {c.name: c for c in columns}
        used = {column.name for column in matched.values()}
        others = [column for column in columns if column.name not in used]
        return ColumnSelection(
            matched,
            [column for column in columns if column.name in used and not column.problem],
            [column.name for column in others if schema and schema.is_ignored(column.name)],
            [column for column in others if schema and not schema.is_ignored(column.name)],
        )


@dataclass
class ParquetBlock:
    path: str
    first_row: int
    # In the layout that `read_row_group` yields.
    batch: pa.RecordBatch
    selection: ColumnSelection
    schema: Schema | None

    def __post_init__(self) -> None:
        columns, arrays = self.selection.projected, self.batch.columns
        self._arrays = {column.name: array for column, array in zip(columns, arrays, strict=False)}
        times = (column.name for column in columns if column.is_int96)
        self._nanoseconds = dict(zip(times, arrays[len(columns) :], strict=False))

    def __len__(self) -> int:
        return len(self.batch)

    def get_locations(self, rows: Array) -> RecordLocations:
        # Columnar storage has no byte offset for a row.
        files = np.full(len(rows), self.path, object)
        return RecordLocations(files, self.first_row + rows, np.full(len(rows), None))

    def decode_columns(
        self, rows: Array, schema: Schema, validation: ValidationResult
    ) -> list[FlatColumn] | None:
        if self._reject_oversized(validation):
            return None
        validation.undeclared_keys = [column.name for column in self.selection.undeclared]
        columns = [self._decode_column(feature, rows, validation) for feature in schema.features]
        conformed = conform_columns(columns, schema, validation)
        for column in self.selection.undeclared:
            hint = hints.explain_undeclared(column.name, False, schema.features)[1]
            problem = column.problem or (_UNDECLARED_MESSAGE, hint)
            error = make_violation(column.name, Reason.UNDECLARED, np.arange(len(rows)), problem)
            validation.violations.append(error)
        return None if validation.violations else conformed

    def _reject_oversized(self, validation: ValidationResult) -> bool:
        """Returns whether the block is an oversized row, which is read without columns."""
        if is_oversized := bool(self.selection.projected) and not self._arrays:
            violation = make_violation(None, Reason.TOO_LARGE, np.arange(1), _TOO_LARGE)
            validation.violations.append(violation)
        return is_oversized

    def _decode_column(
        self, feature: Feature, rows: Array, validation: ValidationResult
    ) -> DecodedColumn:
        column, array = self.selection.matched.get(feature.name), pa.nulls(len(rows))
        bad_rows, problem = np.arange(len(rows)), column.problem if column else None
        if column and not problem:
            array = self.get_values(column, rows, validation)
        if feature.is_sequence:
            validation.counts[feature.name, "absent_lists"] = array.null_count
        if column and not problem:
            try:
                return from_array(array, feature, validation)
            except DataError as error:
                # Text may have been read as a dictionary, which is not what the file declares.
                problem = error.message.replace(str(array.type), column.type_name), str(error.hint)
                # A null is valid for any feature, regardless of the column's type.
                bad_rows = np.flatnonzero(from_arrow.get_validity(array))
        values, check = from_array(pa.nulls(len(rows)), feature, validation)
        if problem and len(bad_rows):
            violation = make_violation(feature.name, Reason.WRONG_KIND, bad_rows, problem)
            validation.violations.append(violation)
            if not feature.is_sequence:
                check.unreadable = np.isin(np.arange(len(rows)), bad_rows)
        return values, check

    def get_values(
        self, column: ParquetColumn, rows: Array, validation: ValidationResult
    ) -> pa.Array:
        """Returns INT96 times in microseconds, or in nanoseconds if `rows` require them."""
        array = _take_rows(self._arrays[column.name], rows)
        if not column.is_int96:
            return array
        nanos_array = _take_rows(self._nanoseconds[column.name], rows)
        micros, nanos = get_time_counts(array), get_time_counts(nanos_array)
        # Both sides overflow identically for a time outside the nanosecond range.
        if np.array_equal(micros * 1000, nanos):
            return array
        if np.array_equal(micros, nanos // 1000):
            return nanos_array
        if len(rows) > 1:
            raise BlockSplitError
        violation = make_violation(column.name, Reason.LOSSY, np.arange(1), _NANOSECOND_OVERFLOW)
        validation.violations.append(violation)
        return array

    def get_examples(self, rows: Array, validation: ValidationResult) -> Records | None:
        return None if self._reject_oversized(validation) else self.get_raw_records(rows)

    def get_raw_records(self, rows: Array) -> Records:
        """Returns Examples of the projected columns, as flat lists of the non-null values."""
        declared = {f.name: f for f in self.schema.features} if self.schema else {}
        features: list[Feature] = []
        validation, columns = ValidationResult(len(rows)), []
        for name, column in self.selection.matched.items():
            if column.name not in self._arrays:
                continue
            if feature := from_arrow.infer_feature(name, column.element_type):
                array = _take_rows(self._arrays[column.name], rows)
                source = declared.get(name, feature)
                key, is_sequence = source.key, source.is_sequence and bool(column.shape)
                feature = replace(feature, key=key, shape=(VARIABLE,), is_sequence=is_sequence)
                feature = replace(feature, unit="us") if column.is_int96 else feature
                if (feature.key, is_sequence) not in {(f.key, f.is_sequence) for f in features}:
                    features.append(feature)
                    array = _flatten_lists(array, is_sequence)
                    columns.append(from_array(array, feature, validation)[0])
        try:
            records = features and encode_records(columns, Schema(tuple(features)), validation)
        except BlockSplitError:
            if len(rows) > 1:
                halves = map(self.get_raw_records, np.array_split(rows, 2))
                return Records.from_payloads([p for half in halves for p in half.get_payloads()])
            records = None
        return records or Records.from_payloads([b""] * len(rows))


def _take_rows(array: pa.Array, rows: Array) -> pa.Array:
    if rows[-1] - rows[0] + 1 == len(rows):
        return array.slice(rows[0], len(rows))
    # Arrow cannot take from views, nor from lists of them.
    return _materialize_views(array).take(rows)


def _materialize_views(array: pa.Array) -> pa.Array:
    if is_list(array.type):
        return replace_items(array, _materialize_views(array.flatten()))
    return array if isinstance(array, pa.DictionaryArray) else normalize_array(array)


def get_time_counts(times: pa.Array) -> Array:
    while is_list(times.type):
        times = times.flatten()
    return times.drop_null().view(pa.int64()).to_numpy()


def _flatten_lists(array: pa.Array, is_sequence: bool) -> pa.Array:
    """Returns one list per row, or per sequence step if `is_sequence`."""
    array = normalize_array(array)
    if is_sequence:
        return replace_items(array, _flatten_lists(array.flatten(), False))
    is_null, offsets = array.is_null(), np.arange(len(array) + 1, dtype=np.int32)
    while is_list(array.type):
        offsets = to_offsets(from_arrow.get_list_lengths(array))[offsets]
        array = normalize_array(array.flatten())
    offsets = to_offsets(from_arrow.get_validity(array))[offsets]
    return pa.ListArray.from_arrays(pa.array(offsets), array.drop_null(), mask=is_null)
