"""Maps a Parquet file's columns to features. Field b of struct a is a column named a/b."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from tfrecast.codec.from_arrow import get_dtype, is_list, replace_items
from tfrecast.errors import DataError
from tfrecast.formatting import quote_text
from tfrecast.limits import MAX_RANK
from tfrecast.schema.feature import VARIABLE, Feature
from tfrecast.schema.schema import INVALID_KEY_CHARACTER, Schema
from tfrecast.schema.yaml_tree import format_yaml

_TYPE_HINTS = (
    (pa.types.is_map, "store its keys and its values as two lists"),
    (pa.types.is_decimal, "cast it to text, or to an integer of its smallest unit"),
    (pa.types.is_temporal, "cast it to an integer"),
)


class ParquetColumn(NamedTuple):
    name: str
    # The index among the file's column chunks.
    chunk_index: int
    element_type: pa.DataType
    # A size for each level of lists.
    shape: tuple[int, ...]
    nullable: bool
    is_int96: bool = False
    # Set only if the null counts have been read.
    is_all_null: bool = False
    # A message and a hint, if no record can represent the column.
    problem: tuple[str, str] | None = None

    @property
    def type_name(self) -> str:
        return "list of " * len(self.shape) + str(self.element_type)


def list_columns(file: pq.ParquetFile) -> list[ParquetColumn]:
    columns, index = [], 0
    for field in file.schema_arrow:
        root = ParquetColumn(field.name, 0, field.type, (), field.nullable)
        for column in _walk_type(field.type, root):
            is_int96 = file.schema.column(index).physical_type == "INT96"
            columns.append(column._replace(chunk_index=index, is_int96=is_int96))
            index += _count_chunks(column.element_type)
    counts = Counter(column.name for column in columns)
    return [c._replace(problem=_describe_problem(c, counts[c.name])) for c in columns]


def _walk_type(arrow_type: pa.DataType, parent: ParquetColumn) -> Iterator[ParquetColumn]:
    if isinstance(arrow_type, pa.FixedShapeTensorType):
        order = arrow_type.permutation or []
        element = arrow_type.value_type if order == sorted(order) else arrow_type
        yield parent._replace(element_type=element, shape=(*parent.shape, *arrow_type.shape))
    elif isinstance(arrow_type, pa.BaseExtensionType):
        yield from _walk_type(arrow_type.storage_type, parent)
    elif pa.types.is_dictionary(arrow_type):
        yield from _walk_type(arrow_type.value_type, parent)
    elif pa.types.is_struct(arrow_type):
        for field in arrow_type:
            nullable = parent.nullable or (field.nullable and not parent.shape)
            child = parent._replace(name=f"{parent.name}/{field.name}", nullable=nullable)
            yield from _walk_type(field.type, child)
    elif is_list(arrow_type):
        size = arrow_type.list_size if pa.types.is_fixed_size_list(arrow_type) else VARIABLE
        child = parent._replace(shape=(*parent.shape, size or VARIABLE))
        yield from _walk_type(arrow_type.value_type, child)
    else:
        yield parent._replace(element_type=arrow_type)


def _count_chunks(arrow_type: pa.DataType) -> int:
    arrow_type = _get_storage_type(arrow_type)
    return sum(_count_chunks(arrow_type.field(n).type) for n in range(arrow_type.num_fields)) or 1


def _get_storage_type(arrow_type: pa.DataType) -> pa.DataType:
    return arrow_type.storage_type if isinstance(arrow_type, pa.BaseExtensionType) else arrow_type


def _describe_problem(column: ParquetColumn, name_count: int) -> tuple[str, str] | None:
    arrow_type = column.element_type
    if name_count > 1:
        cause, hint = "two columns have this name", "rename one"
    elif INVALID_KEY_CHARACTER.search(column.name):
        cause, hint = "its name has a control character", "rename it"
    elif len(column.shape) > MAX_RANK:
        cause, hint = f"its lists are nested beyond the limit of {MAX_RANK}", "flatten them"
    elif get_dtype(arrow_type) is None and not pa.types.is_null(arrow_type):
        cause = f"a record has no lossless representation of {arrow_type}"
        hints = (text for is_type, text in _TYPE_HINTS if is_type(arrow_type))
        hint = next(hints, "cast it to another type")
    else:
        return None
    ignore = f"`ignore: {format_yaml([column.name])}` in a schema"
    return cause, f"{hint}, or exclude it with --columns or with {ignore}"


def flatten_structs(array: pa.Array) -> Iterator[pa.Array]:
    """Yields an array for each `ParquetColumn`. A list of structs yields a list per field."""
    if not _has_struct(array.type):
        yield array
    elif isinstance(array, pa.ExtensionArray):
        yield from flatten_structs(array.storage)
    elif isinstance(array, pa.StructArray):
        for field in array.flatten():
            yield from flatten_structs(field)
    else:
        yield from (replace_items(array, items) for items in flatten_structs(array.flatten()))


def _has_struct(arrow_type: pa.DataType) -> bool:
    storage = _get_storage_type(arrow_type)
    return _has_struct(storage.value_type) if is_list(storage) else pa.types.is_struct(storage)


def match_columns(
    columns: list[ParquetColumn], schema: Schema, path: str
) -> dict[str, ParquetColumn]:
    """Returns each feature's column: by key, or else by name, as in tfrecast's own output."""
    by_name = {column.name: column for column in columns}
    features = {feature.name: feature for feature in schema.features}
    keys = {feature.key for feature in schema.features}
    # `--huggingface` stores a media column as a struct of `bytes` and `path`.
    for name in (name for f in schema.features if f.media for name in (f.name, f.key)):
        field = f"{name}/bytes"
        if field in by_name and name not in by_name and field not in {*features, *keys}:
            by_name[name] = by_name.pop(field)
    if by_name.keys() <= features.keys():
        renamed = [features[name] for name in by_name if features[name].key != name]
        if renamed and by_name.keys() <= keys:
            raise _make_ambiguity_error(renamed[0], path)
        return by_name
    column_names = {
        f.name: f.key if f.key in by_name or f.name in keys else f.name for f in schema.features
    }
    return {feature: by_name[name] for feature, name in column_names.items() if name in by_name}


def _make_ambiguity_error(feature: Feature, path: str) -> DataError:
    return DataError(
        f"the column {quote_text(feature.name)} has this feature's name and another feature's key",
        "give each feature its column's name, and rename with --output_schema or --add",
        "ambiguous_column",
        feature.name,
        path,
    )
