"""Converts columns from one schema to another."""

from dataclasses import replace

from tfrecast.codec.casts import to_declared_unit
from tfrecast.codec.conform import Column, conform_columns
from tfrecast.codec.flat_column import FlatColumn
from tfrecast.codec.from_arrow import from_array
from tfrecast.codec.to_arrow import to_array
from tfrecast.codec.validation_result import Checker, ValidationResult
from tfrecast.schema.feature import Encoding, Feature
from tfrecast.schema.matching import has_same_dimensions
from tfrecast.schema.schema import Schema


def recast_columns(
    columns: list[FlatColumn], schema: Schema, output: Schema, result: ValidationResult
) -> list[FlatColumn]:
    """Converts `columns` from `schema` to `output`."""
    sources = {f.name: (cells, f) for f, cells in zip(schema.features, columns, strict=True)}
    recast = [_recast_column(*sources[target.name], target, result) for target in output.features]
    return conform_columns(recast, output, result)


def _recast_column(
    cells: FlatColumn, source: Feature, target: Feature, result: ValidationResult
) -> Column:
    origin = cells.origin if cells.origin == Encoding.FLOAT_LIST else None
    keeps_shape = has_same_dimensions(source, target)
    if keeps_shape and _get_ragged_rank(source) != _get_ragged_rank(target):
        # Nested lists can be split into rows at any axis.
        cells, checker = from_array(to_array(cells, source), target, result)
        return replace(cells, origin=origin), checker
    checker = Checker(target, result, cells.record_offsets)
    cells = to_declared_unit(cells, source.time_unit, checker)
    if target.is_ragged:
        assert cells.nesting is not None
        dims = cells.get_rows().get_shapes(source.row).astype(float) if source.row.shape else None
        return replace(cells, nesting=cells.nesting._replace(dims=dims), origin=origin), checker
    needs_dims = len(target.shape) > 1 and target.fixed_count is None
    dims = cells.get_shapes(source).astype(float) if keeps_shape and needs_dims else None
    return replace(cells, dims=dims, nesting=None, origin=origin), checker


def _get_ragged_rank(feature: Feature) -> int:
    return feature.outer_rank if feature.is_ragged else 0
