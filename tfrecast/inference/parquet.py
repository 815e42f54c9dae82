"""Infers a schema from the footers of Parquet files. Types are never narrowed."""

import json
from collections import defaultdict
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tfrecast.codec.from_arrow import get_dtype
from tfrecast.codec.parser import Key
from tfrecast.errors import DataError
from tfrecast.formatting import format_count, format_list, quote_text
from tfrecast.inference.inferred_feature import InferredFeature
from tfrecast.inference.render import Inference, render_schema
from tfrecast.readers.discovery import InputFile
from tfrecast.readers.parquet_batches import read_row_group
from tfrecast.readers.parquet_block import get_time_counts
from tfrecast.readers.parquet_columns import ParquetColumn
from tfrecast.readers.parquet_file import DamagedFileError, ParquetFile, translate_corruption
from tfrecast.schema.feature import TEXT_DTYPES, VARIABLE
from tfrecast.schema.times import NANOSECONDS
from tfrecast.schema.yaml_tree import format_yaml
from tfrecast.sizes import Sizes
from tfrecast.storage.registry import StorageRegistry

_FOOTER_BATCH_SIZE = 256
# Spark's timestamps have microsecond precision, so its INT96 columns need not be read.
_SPARK_METADATA_KEY = b"org.apache.spark.version"
_UNSTORED_INDEX_WARNING = (
    "has a pandas index that is in no column; to keep it, write with `to_parquet(index=True)`"
)
_MAX_LISTED_NAMES, _MAX_LISTED_COLUMNS = 5, 3


class _Footer(NamedTuple):
    row_count: int
    columns: list[ParquetColumn]
    has_unstored_index: bool


@dataclass
class _MergedColumn:
    """A column, unified across the files read so far."""

    column: ParquetColumn
    # The file that determined the column's type or error.
    path: str
    file_count: int = 1


def infer_parquet_schema(
    stores: StorageRegistry,
    files: list[InputFile],
    sizes: Sizes,
    columns: tuple[str, ...],
    safe_names: bool,
    writes_records: bool,
) -> Inference:
    """Raises for a column that cannot be declared, unless `columns` excludes it.

    Skips damaged files with a warning, unless all are damaged.
    """
    merged: dict[str, _MergedColumn] = {}
    warnings: list[str] = []
    row_count, errors = 0, []
    # By split, the first file with each set of column names.
    column_sets: dict[str | None, dict[frozenset[str], str]] = defaultdict(dict)
    for file, footer in zip(files, _read_footers(stores, files, sizes), strict=True):
        path = file.path
        if isinstance(footer, DataError):
            errors.append(replace(footer, file=path))
            continue
        row_count += footer.row_count
        if footer.has_unstored_index and not warnings:
            warnings.append(f"{path} {_UNSTORED_INDEX_WARNING}")
        if footer.row_count:
            column_sets[file.split].setdefault(frozenset(c.name for c in footer.columns), path)
        for column in footer.columns:
            merged[column.name] = _unify_columns(merged.get(column.name), column, path)
    if not (readable_count := len(files) - len(errors)):
        raise errors[0]
    warnings += [f"the schema ignores {e.file}: {e.message}" for e in errors[:_MAX_LISTED_NAMES]]
    if omitted_count := len(errors[_MAX_LISTED_NAMES:]):
        warnings.append(f"the schema ignores {format_count(omitted_count, 'more damaged file')}")
    for paths_by_columns in column_sets.values():
        _check_one_table(paths_by_columns)
    features, ignored = [], []
    for name, entry in merged.items():
        if not entry.column.problem:
            features.append(_infer_feature(entry, readable_count, merged))
        elif _is_selected(name, columns):
            raise DataError(*entry.column.problem, "wrong_kind", name, entry.path)
        else:
            ignored.append(name)
    if not features:
        raise DataError("the Parquet files have no column to read", "check --input and --columns")
    source = f"{format_count(row_count, 'row')} in {format_count(readable_count, 'Parquet file')}"
    inference = render_schema(features, row_count, source, safe_names)
    if ignored:
        inference = replace(inference, text=f"{inference.text}ignore: {format_yaml(ignored)}\n")
    doubles = [str(item.key.text) for item in features if item.options["dtype"] == "float64"]
    doubles = [name for name in doubles if _is_selected(name, columns)]
    if doubles and writes_records:
        warnings.append(_format_doubles_warning(doubles))
    return replace(inference, warnings=warnings)


def _check_one_table(paths_by_columns: dict[frozenset[str], str]) -> None:
    """Raises unless each column set is within the largest one or shares most of its columns."""
    widest = max(paths_by_columns, key=len)
    for columns, path in paths_by_columns.items():
        if not columns <= widest and 2 * len(columns & widest) <= len(widest):
            raise DataError(
                f"it and {paths_by_columns[widest]} appear to be different tables: only this file"
                f" has {_format_columns(columns - widest)}, and only that one has"
                f" {_format_columns(widest - columns)}",
                "narrow --input to one table; to combine them, pass a --schema that declares the"
                " columns of both, with `nullable: true` on those that a file lacks",
                "mixed_tables",
                file=path,
            )


def _format_columns(columns: frozenset[str]) -> str:
    names = ", ".join(map(quote_text, sorted(columns)[:_MAX_LISTED_COLUMNS]))
    return names + ", ..." * (len(columns) > _MAX_LISTED_COLUMNS)


def _format_doubles_warning(doubles: list[str]) -> str:
    names = format_list(list(map(quote_text, doubles)), _MAX_LISTED_NAMES)
    return (
        f"in TFRecords, doubles ({names}) are raw bytes, since a float list would round"
        " them; parse them with tf.io.decode_raw(x, tf.float64)"
    )


def _is_selected(name: str, patterns: tuple[str, ...]) -> bool:
    return not patterns or any(name == item or fnmatchcase(name, item) for item in patterns)


def _read_footers(
    stores: StorageRegistry, files: list[InputFile], sizes: Sizes
) -> Iterator[_Footer | DataError]:
    def read_footer(path: str) -> _Footer | DataError:
        try:
            file = ParquetFile(stores.get_storage(path), path)
            with translate_corruption():
                nulls = _count_nulls(file)
        except DamagedFileError as damage:
            return damage.error
        columns = [_refine_column(c, nulls.get(c.chunk_index), file, sizes) for c in file.columns]
        return _Footer(file.row_offsets[-1], columns, _has_unstored_index(file))

    for start in range(0, len(files), _FOOTER_BATCH_SIZE):
        paths = [file.path for file in files[start : start + _FOOTER_BATCH_SIZE]]
        yield from stores.get_storage(paths[0]).map_requests(read_footer, paths)


def _has_unstored_index(file: ParquetFile) -> bool:
    """pandas stores a RangeIndex only as its bounds. The default range holds no data."""
    try:
        indexes = json.loads((file.footer.metadata or {})[b"pandas"])["index_columns"]
        ranges = [(i["name"], i["start"], i["step"]) for i in indexes if isinstance(i, dict)]
    except LookupError, TypeError, ValueError:
        return False
    return any(index_range != (None, 0, 1) for index_range in ranges)


def _count_nulls(file: ParquetFile) -> dict[int, int]:
    """Returns known null counts by `chunk_index`. Omits lists, which writers count differently."""
    scalars = [column for column in file.columns if not column.shape and not column.problem]
    counts = {column.chunk_index: 0 for column in scalars}
    null_counts = file.get_null_counts().tolist()
    for group_index in (i for i, group in enumerate(file.row_groups) if group.num_rows):
        for index, chunk in file.get_chunks(group_index, scalars).items():
            if not chunk.is_stats_set or null_counts[group_index][index] < 0:
                counts.pop(index, None)
            elif index in counts:
                counts[index] += null_counts[group_index][index]
    return counts


def _refine_column(
    column: ParquetColumn, null_count: int | None, file: ParquetFile, sizes: Sizes
) -> ParquetColumn:
    """Sets `nullable` from `null_count`, because writers mark nearly every column nullable."""
    if column.is_int96 and not column.problem:
        unit = "ns" if _has_nanoseconds(column, file, sizes) else "us"
        column = column._replace(element_type=pa.timestamp(unit))
    if null_count is None or pa.types.is_null(column.element_type):
        return column
    return column._replace(nullable=null_count > 0, is_all_null=null_count == file.row_offsets[-1])


def _has_nanoseconds(column: ParquetColumn, file: ParquetFile, sizes: Sizes) -> bool:
    if _SPARK_METADATA_KEY in (file.footer.metadata or {}):
        return False
    with suppress(DamagedFileError):
        for group_index in range(len(file.row_groups)):
            for batch in read_row_group(file, group_index, [column], sizes):
                if not batch.num_columns:
                    continue
                micros, nanos = batch.columns
                if not np.array_equal(get_time_counts(micros) * 1000, get_time_counts(nanos)):
                    return True
    return False


def _unify_columns(known: _MergedColumn | None, column: ParquetColumn, path: str) -> _MergedColumn:
    if known is None:
        return _MergedColumn(column, path)
    old, file_count = known.column, known.file_count + 1
    if old.problem or column.problem:
        return known if old.problem else _MergedColumn(column, path)
    nullable = old.nullable or column.nullable
    for untyped, typed in ((column, known), (old, _MergedColumn(column, path))):
        if _is_untyped(untyped, typed.column):
            shape = _unify_shapes(untyped.shape, typed.column.shape)
            merged = typed.column._replace(shape=shape, nullable=nullable)
            return _MergedColumn(merged, typed.path, file_count)
    element_type = _unify_types(old.element_type, column.element_type)
    if element_type is None or len(old.shape) != len(column.shape):
        problem = (
            f"its type differs: {old.type_name} in {known.path}, {column.type_name} in {path}",
            "pass a --schema, which casts and checks each value; or convert those files"
            " separately, or exclude the column with --columns",
        )
        return _MergedColumn(old._replace(problem=problem), path)
    shape = _unify_shapes(old.shape, column.shape)
    merged = old._replace(element_type=element_type, shape=shape, nullable=nullable)
    type_path = known.path if element_type == old.element_type else path
    return _MergedColumn(merged, type_path, file_count)


def _unify_shapes(outer: tuple[int, ...], shape: tuple[int, ...]) -> tuple[int, ...]:
    shared = (a if a == b else VARIABLE for a, b in zip(outer, shape, strict=False))
    return (*shared, *shape[len(outer) :])


def _is_untyped(column: ParquetColumn, other: ParquetColumn) -> bool:
    """Returns whether `column` has only nulls or empty lists, so the type of `other` applies."""
    if pa.types.is_null(column.element_type):
        return len(column.shape) <= len(other.shape)
    return column.is_all_null and (bool(other.shape) or not pa.types.is_null(other.element_type))


def _unify_types(a: pa.DataType, b: pa.DataType) -> pa.DataType | None:
    """Returns a type that represents every value of `a` and `b`, or None."""
    dtypes = {str(get_dtype(a)), str(get_dtype(b))}
    if dtypes == {"timestamp"}:
        return min(a, b, key=lambda data_type: NANOSECONDS[data_type.unit])
    if len(dtypes) == 1:
        return a
    if dtypes == set(TEXT_DTYPES):
        return pa.binary()
    if not all(pa.types.is_integer(t) or pa.types.is_floating(t) for t in (a, b)):
        return None
    common = np.result_type(*dtypes)
    # NumPy promotes 64-bit integers to float64, which loses precision.
    is_lossy = common.kind == "f" and not dtypes.isdisjoint({"int64", "uint64"})
    return None if is_lossy else pa.from_numpy_dtype(common)


def _make_lengths_key(column: ParquetColumn, level: int, used_names: Container[str]) -> str:
    key = f"{column.name}/row_lengths_{level}"
    while key in used_names:
        key += "_"
    return key


def _infer_feature(entry: _MergedColumn, file_count: int, names: Container[str]) -> InferredFeature:
    column = entry.column
    dtype = get_dtype(column.element_type)
    feature = InferredFeature(Key(column.name, False), {"dtype": dtype or "bytes"})
    options = feature.options
    if dtype is None:
        feature.comments.append("never has a value, so the dtype is a placeholder")
    elif dtype == "timestamp":
        options["unit"] = column.element_type.unit
    elif dtype == "float64":
        options["encoding"] = "raw"
    if column.shape:
        options["shape"] = list(column.shape)
    if ragged := [axis for axis, size in enumerate(column.shape) if axis and size == VARIABLE]:
        levels = range(ragged[-1])
        options["row_lengths"] = [_make_lengths_key(column, level, names) for level in levels]
    if entry.file_count < file_count:
        feature.comments.append(f"in {entry.file_count:,} of {format_count(file_count, 'file')}")
    if column.nullable or entry.file_count < file_count:
        options["nullable"] = True
    return feature
