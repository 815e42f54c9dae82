"""Splits a feature into the plain lists and bytes that its keys store; inverse of assembly.py."""

from dataclasses import replace

import numpy as np

from tfrecast.codec.flat_column import FlatColumn
from tfrecast.codec.validation_result import BlockSplitError
from tfrecast.kernels.memory import Array, as_bytes
from tfrecast.limits import MAX_RECORD_BYTES
from tfrecast.schema.feature import Encoding, Feature


def disassemble_feature(cells: FlatColumn, feature: Feature) -> list[tuple[FlatColumn, Feature]]:
    """Returns a column for each key of `feature`, with the plain feature that stores it."""
    if not feature.needs_assembly and feature.encoding != Encoding.ZLIB:
        return [(cells, feature)]
    sizes = _get_row_lengths(cells)
    sizes += sizes[: len(feature.shape_row_lengths)]
    if feature.shape_key is not None:
        sizes.append(_get_dimensions(cells, feature))
    columns = [
        FlatColumn(values.astype(np.int64), None, offsets, cells.present, cells.record_offsets)
        for values, offsets in sizes
    ]
    return [_get_values(cells, feature), *zip(columns, feature.size_features, strict=True)]


def _get_row_lengths(cells: FlatColumn) -> list[tuple[Array, Array]]:
    if cells.nesting is None:
        return []
    first_lists, *levels = cells.nesting.offsets
    lengths = []
    for offsets in levels:
        lengths.append((np.diff(offsets), first_lists))
        first_lists = offsets[first_lists]
    return lengths


def _get_dimensions(cells: FlatColumn, feature: Feature) -> tuple[Array, Array]:
    if cells.nesting is None:
        dims, first_rows = cells.get_shapes(feature), np.arange(len(cells) + 1, dtype=np.int32)
    else:
        dims, first_rows = cells.get_rows().get_shapes(feature.row), cells.nesting.get_first_rows()
    return dims.ravel(), first_rows * dims.shape[1]


def _get_values(cells: FlatColumn, feature: Feature) -> tuple[FlatColumn, Feature]:
    if cells.nesting is not None and feature.encoding == Encoding.TENSOR:
        dims = np.tile(np.array([0, *feature.row.sizes], float), (len(cells), 1))
        dims[:, 0] = np.diff(cells.nesting.get_first_rows())
        return replace(cells, dims=dims), feature
    if feature.is_by_rows or feature.encoding == Encoding.ZLIB:
        as_text = replace(feature, dtype="bytes", encoding=Encoding.BYTES_LIST)
        return to_bytes_values(cells, feature), as_text
    return cells, feature


def to_bytes_values(cells: FlatColumn, feature: Feature) -> FlatColumn:
    """Returns the raw or compressed bytes of each row, as strings."""
    # Above this limit the offsets would overflow, and no reader would inflate the values.
    if cells.values.nbytes > MAX_RECORD_BYTES:
        raise BlockSplitError
    first_rows, row_offsets = None, cells.get_offsets()
    if cells.nesting is not None and feature.is_by_rows:
        first_rows, row_offsets = cells.nesting.get_first_rows(), cells.get_rows().get_offsets()
    elif feature.is_by_rows and (count := feature.row.fixed_count):
        first_rows = row_offsets // count
        row_offsets = np.arange(0, row_offsets[-1] + 1, count, dtype=np.int32)
    data, offsets = as_bytes(cells.values), row_offsets * cells.values.itemsize
    if feature.row.encoding == Encoding.ZLIB:
        from tfrecast.codec.compressed import deflate_ranges

        data, offsets = deflate_ranges(data, offsets)
    return FlatColumn(data, offsets, first_rows, cells.present, cells.record_offsets)
