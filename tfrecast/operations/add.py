"""`--add`: appends or replaces a column with the result of a SQL expression."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import pyarrow as pa

from tfrecast.codec.flat_column import FlatColumn
from tfrecast.codec.from_arrow import infer_feature
from tfrecast.codec.rows import Rows
from tfrecast.codec.validation_result import ValidationResult
from tfrecast.errors import UsageError
from tfrecast.formatting import quote_text
from tfrecast.limits import MAX_RANK
from tfrecast.operations.base import Operation, OptionValues, validate_columns
from tfrecast.operations.select import get_columns
from tfrecast.operations.sql.expression import Expression
from tfrecast.operations.sql.names import fold_case
from tfrecast.schema.feature import Feature
from tfrecast.schema.schema import INVALID_KEY_CHARACTER, Schema


@dataclass(frozen=True)
class Add(Operation):
    column_index: int
    # The computed column, or the name of the column to copy.
    source: _ComputedColumn | str
    preserves_row_count = True

    @classmethod
    def from_options(cls, schema: Schema, values: OptionValues) -> Iterator[Add]:
        for name, sql in values["add"]:
            yield (operation := cls.from_sql(schema, name, sql))
            schema = operation.schema

    @staticmethod
    def from_sql(schema: Schema, name: str, sql: str) -> Add:
        _check_name(name, schema)
        expression = Expression.from_value_sql(f"--add {name}", sql, schema)
        features, names = list(schema.features), schema.arrow_schema.names
        source: _ComputedColumn | str
        if expression.is_bare_name and expression.columns is not None:
            # A copy keeps its dtype, shape and encoding, which DuckDB does not preserve.
            source = expression.columns.features[0].name
            feature = replace(features[names.index(source)], name=name)
        else:
            feature = _infer_feature(name, expression)
            source = _ComputedColumn(expression, Schema((feature,)))
        index = names.index(name) if name in names else len(names)
        keeps_key = name in names and features[index].is_sequence == feature.is_sequence
        feature = feature.with_key(features[index].key if keeps_key else name)
        features[index : index + 1] = [feature]
        try:
            return Add(schema.with_features(features), index, source)
        except UsageError as error:
            raise UsageError(f"--add {name}: {error.message}", error.hint) from None

    @property
    def preserved_columns(self) -> frozenset[str]:
        names = self.schema.arrow_schema.names
        return frozenset(names) - {names[self.column_index]}

    @property
    def needs_record_indexes(self) -> bool:
        return not isinstance(self.source, str) and "_record" in self.source.expression.origin_names

    def transform_rows(self, rows: Rows, validation: ValidationResult) -> Rows | None:
        new_columns: list[FlatColumn] | None
        if isinstance(self.source, str):
            new_columns = get_columns(rows, [self.source])
        elif (new_columns := self.source.compute_column(rows, validation)) is None:
            return None
        columns = list(rows.columns)
        columns[self.column_index : self.column_index + 1] = new_columns
        return replace(rows, schema=self.schema, columns=columns)


@dataclass(frozen=True)
class _ComputedColumn:
    expression: Expression
    # Has only the computed column.
    schema: Schema

    def compute_column(self, rows: Rows, validation: ValidationResult) -> list[FlatColumn] | None:
        name = self.schema.features[0].name
        values = self.expression.evaluate_rows(rows, validation, name)
        if values is None:
            return None
        return validate_columns(pa.record_batch({name: values}), self.schema, validation)


def _check_name(name: str, schema: Schema) -> None:
    if not name or INVALID_KEY_CHARACTER.search(name):
        raise UsageError(f"--add: {quote_text(name)} cannot name a column", "write --add NAME=SQL")
    names = schema.arrow_schema.names
    for other in [] if name in names else names:
        if fold_case(other) == fold_case(name):
            raise UsageError(
                f"--add {name}: column {quote_text(other)} exists, and most readers ignore case",
                "use the same case to replace that column, or choose another name",
            )


def _infer_feature(name: str, expression: Expression) -> Feature:
    feature = infer_feature(name, expression.type)
    if feature is None:
        message = f"--add {name}: its list nesting exceeds the limit of {MAX_RANK}"
        raise UsageError(message, "flatten them")
    # A per-step result of a feature list is a feature list, so its steps may differ or be null.
    for source in expression.columns.features if expression.columns else ():
        if source.is_sequence and len(source.shape) + 1 == len(feature.shape):
            step = infer_feature(name, expression.type.value_type)
            assert step is not None
            return replace(step, is_sequence=True)
    return feature
