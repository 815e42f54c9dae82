"""`--columns`: selects columns in the specified order."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from tfrecast.codec.flat_column import FlatColumn
from tfrecast.codec.rows import Rows
from tfrecast.codec.validation_result import ValidationResult
from tfrecast.errors import UsageError
from tfrecast.formatting import find_closest, quote_text
from tfrecast.operations.base import Operation, OptionValues
from tfrecast.schema.schema import Schema

_MAX_LISTED_NAMES = 20


@dataclass(frozen=True)
class Select(Operation):
    preserves_row_count = True
    needs_record_indexes = False

    @classmethod
    def from_options(cls, schema: Schema, values: OptionValues) -> Iterator[Select]:
        """A column that several patterns match takes the position of its first match."""
        features = {feature.name: feature for feature in schema.features}
        selected: list[str] = []
        for pattern in values["columns"]:
            if pattern in features:
                selected.append(pattern)
            elif matches := [name for name in features if fnmatchcase(name, pattern)]:
                selected += matches
            else:
                message = f"--columns: no column matches {quote_text(pattern)}"
                raise UsageError(message, _suggest_column(pattern, list(features)))
        if (output_schema := values.get("output_schema")) and values.get("map") is None:
            dropped = features.keys() - selected
            for name in filter(dropped.__contains__, output_schema.arrow_schema.names):
                message = f"--columns drops {quote_text(name)}, which {output_schema.file} declares"
                hint = "omit --columns: an output schema selects the columns itself"
                raise UsageError(message, hint)
        yield cls(schema.with_features(features[name] for name in dict.fromkeys(selected)))

    @property
    def preserved_columns(self) -> frozenset[str]:
        return frozenset(self.schema.arrow_schema.names)

    def transform_rows(self, rows: Rows, validation: ValidationResult) -> Rows:
        columns = get_columns(rows, self.schema.arrow_schema.names)
        return replace(rows, schema=self.schema, columns=columns)


def get_columns(rows: Rows, names: Iterable[str]) -> list[FlatColumn]:
    return [rows.columns[rows.schema.arrow_schema.get_field_index(name)] for name in names]


def _suggest_column(pattern: str, names: list[str]) -> str:
    prefix_patterns = [name.rpartition("/")[0] + "/*" for name in names if "/" in name]
    if match := find_closest(pattern, names + prefix_patterns):
        return f"did you mean `{match}`?"
    suffix = ", ..." if len(names) > _MAX_LISTED_NAMES else ""
    return f"the columns are {', '.join(names[:_MAX_LISTED_NAMES])}{suffix}"
