"""Checks that the input and output schemas are compatible, before any data is read."""

import math

from tfrecast.errors import UsageError
from tfrecast.formatting import find_closest, quote_text
from tfrecast.schema.feature import VARIABLE, Feature, format_shape
from tfrecast.schema.schema import Schema
from tfrecast.schema.yaml_tree import MAX_SHOWN_ISSUES, Document, format_yaml


def check_match(schema: Schema, output: Schema) -> None:
    """Raises `SchemaError` with every column of `output` that `schema` cannot supply."""
    document = Document(output.file)
    sources = {feature.name: feature for feature in schema.features}
    for target in output.features:
        if target.name in sources:
            problem = _find_mismatch(sources[target.name], target)
        else:
            is_shown = len(document.issues) < MAX_SHOWN_ISSUES
            match = find_closest(target.name, sources) if is_shown else None
            hint = f"did you mean `{match}`?" if match else "to rename a key, use `key:`"
            problem = f"{schema.file} has no such column; {hint}"
        if problem:
            document.add_issue(target.line, f"feature {quote_text(target.name)}: {problem}")
    document.raise_issues()


def check_parquet_names(schema: Schema) -> None:
    """Raises `SchemaError` for columns whose names differ only by letter case."""
    document = Document(schema.file)
    first_by_name: dict[str, Feature] = {}
    for feature in schema.features:
        first = first_by_name.setdefault(feature.name.lower(), feature)
        if first is not feature:
            location = f" on line {first.line}" if first.line else ""
            document.add_issue(
                feature.line or first.line or 1,
                f"column {quote_text(feature.name)} differs from {quote_text(first.name)}{location}"
                " only by letter case, which DuckDB, Spark and BigQuery ignore in Parquet;"
                f" rename it, and keep its key with `key: {format_yaml(feature.key)}`",
            )
    document.raise_issues()


def check_tfrecord_shapes(schema: Schema) -> None:
    """Raises `UsageError` if `Schema.with_features` had to change how a feature is stored."""
    if schema.payload is not None and not schema.is_record:
        name = quote_text(schema.payload.name)
        remaining = ", ".join(quote_text(feature.name) for feature in schema.features)
        raise UsageError(
            f"with a `record:` schema each TFRecord is the value of {name}, as declared,"
            f" and cannot store other columns; the operations produce {remaining}",
            f"keep only {name} with --columns, write Parquet, or give an --output_schema"
            " with `features:` to write Examples",
        )
    for feature in schema.features:
        if feature.dropped_dimensions:
            sizes = " and ".join(map(quote_text, feature.dropped_dimensions))
            option = "a `shape_key`" if feature.is_ragged else "`encoding: tensor`"
            raise UsageError(
                f"records would not determine the shape of column {quote_text(feature.name)}:"
                f" the column with the size of {sizes} is dropped or replaced",
                f"keep those columns as they are, or give {quote_text(feature.name)}"
                f" {option} in an --output_schema",
            )


def has_same_dimensions(source: Feature, target: Feature) -> bool:
    """Whether values keep their dimensions, rather than being reshaped by element count."""
    if len(source.shape) != len(target.shape):
        return False
    if source.is_ragged or target.is_ragged:
        return True
    return source.sizes == target.sizes or target.sizes.count(VARIABLE) > 1


def _find_mismatch(source: Feature, target: Feature) -> str | None:
    if source.is_sequence != target.is_sequence:
        section = "sequence_features" if source.is_sequence else "features"
        return f"move it under `{section}:`, as in the input schema"
    if source.is_text != target.is_text:
        hint = "declare `encoding: raw` or `encoding: tensor` in the input schema"
        return f"{source.dtype} cannot become {target.dtype}; to read bytes as numbers, {hint}"
    if not _can_reshape(source, target):
        old, new = format_shape(source.shape), format_shape(target.shape)
        return f"shape {old} cannot become {new}; declare a shape with the same element count"
    return None


def _can_reshape(source: Feature, target: Feature) -> bool:
    if has_same_dimensions(source, target):
        pairs = zip(source.sizes, target.sizes, strict=True)
        return all(old == new or VARIABLE in (old, new) for old, new in pairs)
    if target.is_ragged or target.shape.count(VARIABLE) > 1:
        return False
    source_count, target_count = (abs(math.prod(feature.sizes)) for feature in (source, target))
    if target.pad is not None:
        return source_count <= target_count
    if source.fixed_count and target.fixed_count:
        return source_count == target_count
    if source.fixed_count:
        return source_count % target_count == 0
    return not target.fixed_count or target_count % source_count == 0
