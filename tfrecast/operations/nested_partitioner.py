"""Builds the partitioner for the directory tree `[SPLIT/]A=1/B=x`, and validates the tree."""

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce

import numpy as np

from tfrecast.codec.rows import Rows
from tfrecast.codec.validation_result import ValidationResult
from tfrecast.errors import DataError, UsageError
from tfrecast.formatting import find_closest, quote_text
from tfrecast.limits import MAX_PARTITIONS
from tfrecast.operations.partitioner import PartitionAssignment, Partitioner
from tfrecast.schema.schema import Schema

_MAX_LISTED_COLUMNS = 10


@dataclass(frozen=True)
class NestedPartitioner:
    """Nests the directories of each level within those of the previous level."""

    levels: tuple[Partitioner, ...]

    def assign_rows(self, rows: Rows, validation: ValidationResult) -> PartitionAssignment | None:
        assignments = [level.assign_rows(rows, validation) for level in self.levels]
        return None if None in assignments else reduce(_nest_assignments, filter(None, assignments))


def _nest_assignments(
    outer: PartitionAssignment, inner: PartitionAssignment
) -> PartitionAssignment:
    width = len(inner.directories)
    pairs, indexes = np.unique(outer.indexes * width + inner.indexes, return_inverse=True)
    directories = [
        f"{outer.directories[pair // width]}/{inner.directories[pair % width]}"
        for pair in pairs.tolist()
    ]
    return PartitionAssignment(directories, indexes)


def build_partitioner(
    schema: Schema,
    *,
    split: tuple[tuple[str, Fraction], ...],
    split_by: tuple[str, ...],
    split_seed: int,
    partition_by: tuple[str, ...],
) -> Partitioner | None:
    """Returns None for an unpartitioned output. Raises `UsageError` for invalid columns."""
    levels: list[Partitioner] = []
    if split:
        from tfrecast.operations.split_partitioner import SplitPartitioner

        all_columns = tuple(range(len(schema.features)))
        columns = _get_column_indexes("--split_by", split_by, schema) or all_columns
        levels.append(SplitPartitioner.from_fractions(split, columns, split_seed))
    if partition_by:
        from tfrecast.operations.column_partitioner import ColumnPartitioner
        from tfrecast.operations.hive import check_column

        for column in _get_column_indexes("--partition_by", partition_by, schema):
            check_column(schema.features[column])
            levels.append(ColumnPartitioner(column))
        if len(partition_by) == len(schema.features):
            message = "--partition_by names every column, which leaves none for the files"
            raise UsageError(message, "partition by fewer columns, or keep another one")
    return NestedPartitioner(tuple(levels)) if levels else None


def _get_column_indexes(option: str, names: tuple[str, ...], schema: Schema) -> tuple[int, ...]:
    columns = {feature.name: index for index, feature in enumerate(schema.features)}
    for name in names:
        if name not in columns:
            suggestion = _suggest_column(name, list(columns))
            hint = f"{suggestion} If --columns or --output_schema drops it, keep it"
            raise UsageError(f"{option}: the rows have no column {quote_text(name)}", hint)
        if names.count(name) > 1:
            raise UsageError(f"{option} names {quote_text(name)} twice", "name each column once")
    return tuple(columns[name] for name in names)


def _suggest_column(name: str, columns: list[str]) -> str:
    if match := find_closest(name, columns):
        return f"did you mean `{match}`?"
    suffix = " and more" if len(columns) > _MAX_LISTED_COLUMNS else ""
    return f"the columns are {', '.join(columns[:_MAX_LISTED_COLUMNS])}{suffix}."


def check_directories(directories: Iterable[str]) -> None:
    """Raises `DataError` for too many `directories`, or two that collide on some file systems."""
    distinct = sorted(set(directories))
    if len(distinct) > MAX_PARTITIONS:
        raise DataError(
            f"the rows fall into more than {MAX_PARTITIONS:,} partitions,"
            f" from {quote_text(distinct[0])} to {quote_text(distinct[-1])}",
            "partition by fewer columns, or by a coarser one made with --add, such as a month",
            "too_many_partitions",
        )
    seen_paths: dict[str, str] = {}
    for path in distinct:
        while path:
            folded = unicodedata.normalize("NFD", unicodedata.normalize("NFD", path).casefold())
            if (other := seen_paths.setdefault(folded, path)) != path:
                raise DataError(
                    f"the directories {quote_text(other)} and {quote_text(path)} differ only by"
                    " case or Unicode form, so macOS and Windows file systems would merge them",
                    "normalize the values with --add and lower() or nfc_normalize(),"
                    " or partition by a new column that contains their md5()",
                    "partition_collision",
                )
            path = path.rpartition("/")[0]
