"""`--output_schema`: selects, validates and casts the columns that the schema declares."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tfrecast.codec.recast import recast_columns
from tfrecast.codec.rows import Rows
from tfrecast.codec.validation_result import ValidationResult
from tfrecast.operations.base import Operation, OptionValues
from tfrecast.schema.matching import check_match
from tfrecast.schema.schema import Schema


@dataclass(frozen=True)
class Recast(Operation):
    preserves_row_count = True
    needs_record_indexes = False

    @classmethod
    def from_options(cls, schema: Schema, values: OptionValues) -> Iterator[Recast]:
        # `Map` casts its own result.
        if values.get("map") is None:
            check_match(schema, values["output_schema"])
            yield cls(values["output_schema"])

    @property
    def preserved_columns(self) -> frozenset[str]:
        return frozenset(feature.name for feature in self.schema.features)

    def transform_rows(self, rows: Rows, validation: ValidationResult) -> Rows | None:
        columns = recast_columns(rows.columns, rows.schema, self.schema, validation)
        return None if validation.violations else replace(rows, schema=self.schema, columns=columns)
