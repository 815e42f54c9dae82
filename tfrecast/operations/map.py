"""`--map`: calls a user's function on each block, and validates its result."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from tfrecast.codec.from_arrow import infer_feature
from tfrecast.codec.rows import Rows
from tfrecast.codec.to_arrow import to_array, to_batch
from tfrecast.codec.validation_result import BlockSplitError, ValidationResult, make_violation
from tfrecast.errors import DataError, UsageError
from tfrecast.formatting import quote_text
from tfrecast.operations.base import Operation, OptionValues, validate_columns
from tfrecast.operations.function import find_function, get_user_traceback
from tfrecast.schema.feature import Feature
from tfrecast.schema.schema import Schema

_MAX_LISTED_CHANGES = 10


@dataclass(frozen=True)
class Map(Operation):
    function: Callable
    # Whether `schema` is an output schema, to whose dtypes the result is cast.
    is_declared: bool
    needs_record_indexes = False

    @classmethod
    def from_options(cls, schema: Schema, values: OptionValues) -> Iterator[Map]:
        declared = values.get("output_schema")
        yield cls(declared or schema, find_function(values["map"]), declared is not None)

    def transform_rows(self, rows: Rows, validation: ValidationResult) -> Rows | None:
        input_batch = to_batch(rows.columns, rows.schema)
        result = self._call_function(input_batch, rows)
        validation.reserve_bytes(max(result.nbytes - input_batch.nbytes, 0))
        if not len(result):
            # `RecordBatch.from_pylist([])` has no columns, and no value can be lost.
            result = pa.RecordBatch.from_pylist([], self.schema.arrow_schema)
        elif changes := self._list_schema_changes(result.schema):
            raise self._make_mismatch_error(changes, result, rows)
        # Result rows do not correspond to records, so they are validated separately.
        result_validation = ValidationResult(len(result))
        try:
            columns = validate_columns(result, self.schema, result_validation)
        except DataError as error:
            message = f"the --map function's result: {error.message}"
            raise _make_map_error(message, error.hint, rows, error.feature) from None
        if columns is None:
            if rows.count > 1:
                raise BlockSplitError
            for violation in result_validation.violations:
                message, hint = violation.explain(0)
                explanation = f"in the --map function's result: {message}", hint
                validation.violations.append(
                    make_violation(violation.feature, violation.reason, np.arange(1), explanation)
                )
            return None
        validation.counts.update(result_validation.counts)
        return Rows(self.schema, columns, len(result), None)

    def _call_function(self, batch: pa.RecordBatch, rows: Rows) -> pa.RecordBatch:
        try:
            result = self.function(batch)
        except (Exception, SystemExit) as error:
            message = "the --map function failed:\n" + "".join(get_user_traceback(error).format())
            hint = "fix the function, or filter such rows out with --where"
            raise _make_map_error(message.rstrip(), hint, rows) from None
        if isinstance(result, pa.Table):
            batches = result.to_batches() or [pa.record_batch({})]
            if len(batches) > 1:
                # Arrow cannot concatenate more than 2 GiB of text.
                ValidationResult(rows.count).reserve_bytes(result.nbytes - batch.nbytes)
            return batches[0] if len(batches) == 1 else pa.concat_batches(batches)
        if not isinstance(result, pa.RecordBatch):
            message = f"the --map function returned {type(result).__name__}, not a RecordBatch"
            hint = "return `pyarrow.record_batch(...)` of a dict of columns or a data frame"
            raise _make_map_error(message, hint, rows)
        return result

    def _list_schema_changes(self, result: pa.Schema) -> list[str]:
        if result == self.schema.arrow_schema:
            return []
        features = {feature.name: feature for feature in self.schema.features}
        changes = [f"lacks {quote_text(name)}" for name in features if name not in result.names]
        for name, arrow_type in zip(result.names, result.types, strict=True):
            if name not in features:
                changes.append(f"adds {quote_text(name)}")
            elif not self.is_declared and not _is_compatible(features[name], arrow_type):
                expected = features[name].arrow_type
                changes.append(f"has {quote_text(name)} as {arrow_type}, not {expected}")
        return changes

    def _make_mismatch_error(
        self, changes: list[str], result: pa.RecordBatch, rows: Rows
    ) -> DataError:
        message = f"the --map function's result {'; '.join(changes[:_MAX_LISTED_CHANGES])}"
        if len(changes) > _MAX_LISTED_CHANGES:
            message += f"; and {len(changes) - _MAX_LISTED_CHANGES} more"
        try:
            schema_yaml = self._infer_schema(result, rows).to_yaml().decode().rstrip()
        except UsageError as error:
            return _make_map_error(f"{message}\n{error.message}", error.hint, rows)
        hint = "save that schema in a file and pass it as --output_schema, or change the function"
        return _make_map_error(f"{message}\nit matches this schema:\n{schema_yaml}", hint, rows)

    def _infer_schema(self, result: pa.RecordBatch, rows: Rows) -> Schema:
        declared = {feature.name: feature for feature in self.schema.features}
        features = []
        for name, values in zip(result.schema.names, result.columns, strict=True):
            if name in declared and _is_compatible(declared[name], values.type):
                features.append(declared[name])
            elif feature := infer_feature(name, values.type):
                features.append(_copy_metadata(feature, values, rows, declared.get(name)))
            else:
                message = f"no dtype matches {quote_text(name)}, which is {values.type}"
                hint = "return numbers, text, bytes, times or lists of them, with an explicit type"
                raise UsageError(message, hint)
        return self.schema.with_features(features)


def _copy_metadata(
    feature: Feature, values: pa.Array, rows: Rows, declared: Feature | None
) -> Feature:
    """Adds `media` and `labels`, which an Arrow type lacks, from the column's likely source."""
    for column, source in zip(rows.columns, rows.schema.features, strict=True):
        if (source.media or source.labels) and to_array(column, source).equals(values):
            return replace(feature, media=source.media, labels=source.labels)
    for source in filter(None, (declared, *rows.schema.features)):
        if source.media and (source.name, source.dtype) == (feature.name, feature.dtype):
            return replace(feature, media=source.media)
    return feature


def _is_compatible(feature: Feature, arrow_type: pa.DataType) -> bool:
    """Returns whether `arrow_type` is the type of `feature`, in any physical layout."""
    if (inferred := infer_feature(feature.name, arrow_type)) is not None:
        return inferred.arrow_type == feature.arrow_type
    # Arrow infers no type for a block with only nulls or empty lists.
    while pa.types.is_list(arrow_type) or pa.types.is_large_list(arrow_type):
        arrow_type = arrow_type.value_type
    return pa.types.is_null(arrow_type)


def _make_map_error(
    message: str, hint: str | None, rows: Rows, feature: str | None = None
) -> DataError:
    """Returns an error located at the first record of `rows`; its message names the last."""
    assert rows.origins is not None
    files, records, offsets = rows.origins.locate_records(np.unique(rows.origins.indexes[[0, -1]]))
    if rows.count > 1:
        last_file = "" if files[-1] == files[0] else f" of {files[-1]}"
        message = f"in the block from this record to record {records[-1]}{last_file}, {message}"
    # The byte offset of a Parquet row is None.
    file, record_index, byte_offset = (array.tolist()[0] for array in (files, records, offsets))
    return DataError(message, hint, "map_failed", feature, file, record_index, byte_offset)
