"""`--where`: keeps the rows for which an expression is true."""

from collections.abc import Iterator
from dataclasses import dataclass

from tfrecast.codec.rows import Rows
from tfrecast.codec.take import take_rows
from tfrecast.codec.validation_result import ValidationResult
from tfrecast.operations.base import Operation, OptionValues
from tfrecast.operations.sql.expression import Expression, find_true_rows
from tfrecast.schema.schema import Schema


@dataclass(frozen=True)
class Where(Operation):
    condition: Expression

    @classmethod
    def from_options(cls, schema: Schema, values: OptionValues) -> Iterator[Where]:
        yield cls(schema, Expression.from_condition_sql("--where", values["where"], schema))

    @property
    def needs_record_indexes(self) -> bool:
        return "_record" in self.condition.origin_names

    def transform_rows(self, rows: Rows, validation: ValidationResult) -> Rows | None:
        mask = self.condition.evaluate_rows(rows, validation, None)
        if mask is None:
            return None
        if mask.true_count == rows.count:
            return rows
        indexes, origins = find_true_rows(mask), rows.origins
        if origins is not None:
            origins = origins._replace(indexes=origins.indexes[indexes])
        columns = [take_rows(column, indexes) for column in rows.columns]
        return Rows(self.schema, columns, len(indexes), origins)
