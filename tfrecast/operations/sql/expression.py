"""Binds a SQL expression to a schema, and evaluates it on blocks of rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfrecast.codec.rows import Rows
from tfrecast.codec.to_arrow import to_batch
from tfrecast.codec.validation_result import (
    BlockSplitError,
    Reason,
    ValidationResult,
    Violation,
    make_violation,
)
from tfrecast.errors import DataError, UsageError
from tfrecast.kernels.memory import Array
from tfrecast.operations.select import get_columns
from tfrecast.operations.sql.engine import SqlEngine, format_sql_error
from tfrecast.operations.sql.guards import add_size_guards
from tfrecast.operations.sql.names import fold_case, resolve_columns, suggest_quoting
from tfrecast.operations.sql.result_types import check_result_type
from tfrecast.operations.sql.slices import slice_by_memory
from tfrecast.operations.sql.syntax import parse_syntax
from tfrecast.schema.schema import Schema

_ORIGIN_TYPES = {"_file": pa.string(), "_record": pa.int64()}
_FAILED_HINT = "guard it with CASE, or write `TRY(...)` to get null for such rows"
_TOO_LARGE_HINT = "shorten its arguments with a slice or `least`, or skip such rows with CASE"
# Each distinct error message costs a query.
_MAX_MESSAGES_PER_BLOCK = 100


@dataclass(frozen=True)
class Expression:
    # The prefix of its error messages: `--where`, `--add day`.
    label: str
    query: str
    # The referenced columns, if any, and the referenced subset of `_file` and `_record`.
    columns: Schema | None
    origin_names: tuple[str, ...]
    is_bare_name: bool
    has_size_guards: bool
    # The columns that a lambda references. It may copy each for every element of a list.
    captured_columns: frozenset[str]
    type: pa.DataType = pa.null()

    @staticmethod
    def from_value_sql(label: str, sql: str, schema: Schema) -> Expression:
        with _label_errors(label, sql):
            expression, null_row, result_type = _bind_expression(label, sql, schema)
            check_result_type(sql, result_type)
            return expression._probe_query(null_row)

    @staticmethod
    def from_condition_sql(label: str, sql: str, schema: Schema) -> Expression:
        """Returns a boolean expression whose values are never null."""
        with _label_errors(label, sql):
            expression, null_row, result_type = _bind_expression(label, sql, schema)
            if result_type.id != "boolean":
                hint = "use a comparison, as in `stars > 0` or `name IS NOT NULL`"
                raise UsageError(f"its result is {result_type}, not true or false", hint)
            # Only as a condition does `n > 0 AND total // n > 1` skip its right side.
            query = f"CASE WHEN {expression.query} THEN true ELSE false END"
            return replace(expression, query=query)._probe_query(null_row)

    def evaluate_rows(
        self, rows: Rows, validation: ValidationResult, column: str | None
    ) -> pa.Array | None:
        """Returns a value for each row, or None after adding violations for `column`."""
        batch = self._build_batch(rows)
        try:
            values = self._run_query(self.query, batch)
        except BlockSplitError:
            if rows.count > 1:
                raise
            explanation = f"{self.label}: its values exceed the limit of 1 GiB", _TOO_LARGE_HINT
            violation = make_violation(column, Reason.TOO_LARGE, np.arange(1), explanation)
        except duckdb.Error as error:
            violation = self._make_violation(batch, format_sql_error(error), column)
        else:
            candidates = map(_find_infinite_rows, (*batch.columns, values))
            if (infinite_rows := next(filter(len, candidates), None)) is None:
                return values
            message = f"{self.label}: a date or timestamp is infinite to DuckDB"
            explanation = message, "use a finite value or null for such rows"
            violation = make_violation(column, Reason.EXPRESSION_FAILED, infinite_rows, explanation)
        validation.violations.append(violation)
        return None

    def _get_engine(self) -> SqlEngine:
        engine = SqlEngine.get_instance()
        if self.has_size_guards:
            engine.register_size_checks()
        return engine

    def _run_query(self, query: str, batch: pa.RecordBatch) -> pa.Array:
        # Only the bytes by which a result exceeds its input count against the budget.
        budget, parts = ValidationResult(len(batch)), []
        captured = self.captured_columns
        for part in slice_by_memory(batch, captured) if captured else [batch]:
            parts.append(self._get_engine().evaluate_sql(query, part))
            budget.reserve_bytes(parts[-1].nbytes - part.nbytes)
        return parts[0] if len(parts) == 1 else pa.concat_arrays(parts)

    def _probe_query(self, null_row: pa.RecordBatch) -> Expression:
        """Determines the Arrow type, and detects constants that fail on every row: `id > 'abc'`."""
        try:
            values = self._get_engine().evaluate_sql(self.query, null_row.slice(0, 0))
            message = self._find_error(null_row, duckdb.ConversionException)
        except BlockSplitError:
            raise UsageError(
                "its value exceeds the limit of 1 GiB", "check its size arguments"
            ) from None
        # An error may be specific to null inputs, as in `coalesce(text, '')::INT`.
        if message and message == self._find_error(_make_probe_row(null_row.schema)):
            raise UsageError(message, "correct the constant")
        return replace(self, type=values.type)

    def _find_error(self, row: pa.RecordBatch, error_type: Any = duckdb.Error) -> str | None:
        try:
            self._get_engine().evaluate_sql(self.query, row)
        except duckdb.Error as error:
            return format_sql_error(error) if isinstance(error, error_type) else None
        return None

    def _build_batch(self, rows: Rows) -> pa.RecordBatch:
        arrays = {}
        if self.columns is not None:
            names = self.columns.arrow_schema.names
            batch = to_batch(get_columns(rows, names), self.columns)
            arrays = dict(zip(names, batch.columns, strict=True))
        if self.origin_names:
            arrays |= _build_origin_arrays(rows, self.origin_names)
        return _make_batch(arrays, rows.count)

    def _make_violation(
        self, batch: pa.RecordBatch, first_message: str, column: str | None
    ) -> Violation:
        failed_rows = np.arange(1) if len(batch) == 1 else self._find_failed_rows(batch)
        variants = _index_distinct_rows(batch.take(failed_rows)).clip(max=_MAX_MESSAGES_PER_BLOCK)

        def explain_failure(position: int) -> tuple[str, str]:
            if variants[position] < _MAX_MESSAGES_PER_BLOCK:
                message = self._find_error(batch.slice(failed_rows[position], 1)) or first_message
            else:
                message = (
                    "it fails on this row; DuckDB's message is stored for only"
                    f" {_MAX_MESSAGES_PER_BLOCK} distinct failures in each block"
                )
            return f"{self.label}: {message}", _FAILED_HINT

        return Violation(column, Reason.EXPRESSION_FAILED, failed_rows, explain_failure, variants)

    def _find_failed_rows(self, batch: pa.RecordBatch) -> Array:
        try:
            # The struct distinguishes a failure from a null.
            results = self._run_query(f"TRY({{value: {self.query}}})", batch)
        except duckdb.Error:
            raise BlockSplitError from None
        if not results.null_count:
            raise BlockSplitError
        return find_true_rows(results.is_null())


def find_true_rows(mask: pa.Array) -> Array:
    return np.flatnonzero(mask.to_numpy(zero_copy_only=False))


@contextmanager
def _label_errors(label: str, sql: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{label} `{sql}`: {error.message}", error.hint) from None
    except duckdb.Error as error:
        hint = "check it against DuckDB's manual and the dtypes in the schema"
        raise UsageError(f"{label} `{sql}`: {format_sql_error(error)}", hint) from None


def _bind_expression(
    label: str, sql: str, schema: Schema
) -> tuple[Expression, pa.RecordBatch, Any]:
    """Returns the expression, an all-null input row, and the DuckDB result type."""
    types = {feature.name: feature.arrow_type for feature in schema.features}
    folded_names = set(map(fold_case, types))
    types |= {
        name: dtype for name, dtype in _ORIGIN_TYPES.items() if fold_case(name) not in folded_names
    }
    try:
        syntax = parse_syntax(sql)
        inputs = resolve_columns(sql, syntax.references, types)
        guarded = add_size_guards(sql, [n for n in inputs if not pa.types.is_primitive(types[n])])
        features = [feature for feature in schema.features if feature.name in inputs]
        lambda_references = [reference for reference in syntax.references if reference.is_in_lambda]
        expression = Expression(
            label,
            # The line break ends a comment.
            f"({guarded or sql}\n)",
            schema.with_features(features) if features else None,
            tuple(name for name in inputs if fold_case(name) not in folded_names),
            syntax.is_bare_name,
            guarded is not None,
            frozenset(resolve_columns(sql, lambda_references, types)),
        )
        null_row = _make_batch({name: pa.nulls(1, types[name]) for name in inputs}, 1)
        result_type = expression._get_engine().get_result_type(expression.query, null_row)
        return expression, null_row, result_type
    except (UsageError, duckdb.Error) as error:
        if hint := suggest_quoting(sql, types):
            message = error.message if isinstance(error, UsageError) else format_sql_error(error)
            raise UsageError(message, hint) from None
        raise


def _build_origin_arrays(rows: Rows, names: tuple[str, ...]) -> dict[str, pa.Array]:
    assert rows.origins is not None
    locations = rows.origins.locate_records(rows.origins.indexes)
    values = {"_file": locations.files, "_record": locations.record_indexes}
    try:
        return {name: pa.array(values[name], _ORIGIN_TYPES[name]) for name in names}
    except UnicodeEncodeError as error:
        message = "the file's name is not UTF-8, so `_file` cannot represent it"
        reason = Reason.INVALID_UTF8.value
        raise DataError(message, "rename it", reason, file=error.object) from None


def _make_batch(arrays: dict[str, pa.Array], row_count: int) -> pa.RecordBatch:
    # DuckDB needs a column to determine the row count.
    return pa.record_batch(arrays or {"row": pa.nulls(row_count, pa.bool_())})


def _make_probe_row(schema: pa.Schema) -> pa.RecordBatch:
    def make_value(dtype: pa.DataType) -> Any:
        if pa.types.is_list(dtype):
            return [make_value(dtype.value_type)]
        return {pa.string(): "1", pa.binary(): b"1", pa.bool_(): True}.get(dtype, 1)

    return pa.record_batch([[make_value(dtype)] for dtype in schema.types], schema=schema)


def _index_distinct_rows(batch: pa.RecordBatch) -> Array:
    """Returns the index of each row among the distinct rows, in order of appearance."""
    # Arrow cannot compare lists.
    if any(map(pa.types.is_list, batch.schema.types)):
        return np.arange(len(batch))
    codes = [array.dictionary_encode("encode").indices.to_numpy() for array in batch.columns]
    _, first_rows, inverse = np.unique(
        np.column_stack(codes), axis=0, return_index=True, return_inverse=True
    )
    return np.searchsorted(np.sort(first_rows), first_rows)[inverse]


def _find_infinite_rows(array: pa.Array) -> Array:
    """DuckDB encodes infinite times as extreme integers, which Arrow treats as finite."""
    depth, dtype = 0, array.type
    while pa.types.is_nested(dtype):
        depth, dtype = depth + 1, dtype.value_type
    if not pa.types.is_temporal(dtype):
        return np.zeros(0, np.int64)
    rows = np.arange(len(array))
    for _ in range(depth):
        rows = np.repeat(rows, pc.list_value_length(array).fill_null(0).to_numpy())
        array = array.flatten()
    integers = array.view(pa.type_for_alias(f"int{dtype.bit_width}")).fill_null(0).to_numpy()
    max_value = np.iinfo(integers.dtype).max
    return np.unique(rows[(integers == max_value) | (integers <= -max_value)])
