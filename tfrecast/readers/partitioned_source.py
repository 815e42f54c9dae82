"""The source for files whose paths define a split or `key=value` partition keys."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby, repeat

import numpy as np
import pyarrow as pa

from tfrecast.codec.flat_column import FlatColumn
from tfrecast.codec.from_arrow import from_batch, get_validity
from tfrecast.codec.key_presence import KeyPresence
from tfrecast.codec.recast import recast_columns
from tfrecast.codec.records import Records
from tfrecast.codec.rows import RecordLocations
from tfrecast.codec.to_arrow import to_array
from tfrecast.codec.validation_result import Reason, ValidationResult, Violation, make_violation
from tfrecast.formatting import quote_text
from tfrecast.kernels.memory import Array
from tfrecast.readers.base import Block, FileRange, ReadLog, RecordMap, Source
from tfrecast.readers.discovery import InputFile
from tfrecast.readers.partition_keys import PartitionKeys, describe_key_conflict
from tfrecast.schema.feature import Feature
from tfrecast.schema.schema import Schema
from tfrecast.schema.times import count_since_epoch
from tfrecast.schema.yaml_tree import format_yaml


@dataclass(frozen=True)
class PartitionedSource:
    """All records in one block have the same split and the same partition keys."""

    source: Source
    # By path.
    partitions: Mapping[str, tuple[str | None, PartitionKeys]]

    @staticmethod
    def from_files(source: Source, files: list[InputFile]) -> PartitionedSource:
        partitions = {file.path: (file.split, file.partition_keys) for file in files}
        return PartitionedSource(source, partitions)

    def read_blocks(
        self, ranges: Iterable[FileRange], log: ReadLog, skip_damage: bool, schema: Schema | None
    ) -> Iterator[Block]:
        for (_, keys), group in groupby(ranges, lambda r: self.partitions[r.path]):
            names = tuple(dict(keys))
            record_schema = _split_schema(schema, names)[0] if schema and keys else schema
            blocks = self.source.read_blocks(list(group), log, skip_damage, record_schema)
            if keys:
                blocks = map(PartitionedBlock, blocks, repeat(keys), repeat(log.keys))
            yield from blocks
            if log.damage_errors and not skip_damage:
                return

    def split_file(self, file: InputFile, offsets: list[int], speculate: bool) -> list[FileRange]:
        return self.source.split_file(file, offsets, speculate)

    def map_records(
        self, file: InputFile, spacing: int, local_copy: str | None = None
    ) -> RecordMap | None:
        return self.source.map_records(file, spacing, local_copy)


_INTEGER = re.compile(r"[-+]?[0-9]+")
_FLOAT = re.compile(r"[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|inf|infinity|nan)", re.I)
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}
_TYPE_MISMATCHES = (Reason.WRONG_KIND, Reason.WRONG_SHAPE)


@dataclass(frozen=True)
class PartitionedBlock:
    block: Block
    partition_keys: PartitionKeys
    key_presence: KeyPresence

    def __len__(self) -> int:
        return len(self.block)

    def get_locations(self, rows: Array) -> RecordLocations:
        return self.block.get_locations(rows)

    def get_examples(self, rows: Array, validation: ValidationResult) -> Records | None:
        return self.block.get_examples(rows, validation)

    def get_raw_records(self, rows: Array) -> Records:
        return self.block.get_raw_records(rows)

    def decode_columns(
        self, rows: Array, schema: Schema, validation: ValidationResult
    ) -> list[FlatColumn] | None:
        values, all_rows = dict(self.partition_keys), np.arange(len(rows))
        record_schema, key_features = _split_schema(schema, tuple(values))
        columns = self.block.decode_columns(rows, record_schema, validation)
        for index, feature in key_features.items():
            # A record's value of another type cannot equal the directory's.
            validation.violations[:] = [
                _make_conflict(feature, violation.rows)
                if violation.feature == feature.name and violation.reason in _TYPE_MISMATCHES
                else violation
                for violation in validation.violations
            ]
            del validation.counts[feature.name, "nulls"]
            self.key_presence.seen.add(feature.name)
            column = _make_constant_column(feature, values.pop(feature.key), all_rows, validation)
            if columns and column is not None:
                stored = columns[index], record_schema.features[index]
                if len(conflicts := _find_conflicts(*stored, column, feature)):
                    validation.violations.append(_make_conflict(feature, conflicts))
                columns[index] = column
        validation.violations += [
            make_violation(key, Reason.UNDECLARED, all_rows, _describe_undeclared_key(key, schema))
            for key in values
            if not schema.is_ignored(key)
        ]
        has_dimension = any(f.name in schema.dimension_names for f in key_features.values())
        if columns and has_dimension and not validation.violations:
            # The records' shapes were checked without the directory's value.
            nested = ValidationResult(len(rows))
            columns = recast_columns(columns, schema, schema, nested)
            validation.violations += nested.violations
        return None if validation.violations else columns


@lru_cache(maxsize=1)
def _split_schema(schema: Schema, keys: tuple[str, ...]) -> tuple[Schema, dict[int, Feature]]:
    """Returns the schema for decoding records, and the partition key features by index.

    Each of those is optional in the records, whose values are compared with the directory's.
    """
    features = list(schema.features)
    key_features = {n: f for n, f in enumerate(features) if f.key in keys and not f.is_sequence}
    for index, feature in key_features.items():
        features[index] = replace(feature, nullable=True, default=None, default_shape=())
    return schema.with_features(features), key_features


def _find_conflicts(
    stored: FlatColumn, stored_feature: Feature, constant: FlatColumn, feature: Feature
) -> Array:
    """Returns the rows whose stored value differs from the directory's."""
    if not (has_value := stored.get_presence()).any():
        return np.flatnonzero(has_value)
    actual, expected = to_array(stored, stored_feature), to_array(constant, feature)
    if feature.dtype.startswith("float"):
        left, right = (array.to_numpy(zero_copy_only=False) for array in (actual, expected))
        is_equal = ((left == right) | (np.isnan(left) & np.isnan(right))) & get_validity(expected)
    else:
        import pyarrow.compute as pc

        is_equal = pc.equal(actual, expected).fill_null(False).to_numpy(zero_copy_only=False)
    return np.flatnonzero(has_value & ~is_equal)


def _make_conflict(feature: Feature, rows: Array) -> Violation:
    problem = describe_key_conflict(feature.key)
    return make_violation(feature.name, Reason.ALSO_IN_FOLDER, rows, problem)


def _describe_undeclared_key(key: str, schema: Schema) -> tuple[str, str]:
    name = format_yaml(key)
    declare = "" if schema.is_record else f"add `{name}: string` under `features:`, or "
    return (
        "the name of the file's directory defines it, and the schema does not declare it",
        f"{declare}drop it with `ignore: [{name}]`",
    )


def _make_constant_column(
    feature: Feature, value: bytes | None, rows: Array, validation: ValidationResult
) -> FlatColumn | None:
    try:
        scalar = pa.scalar(None) if value is None else _parse_value(feature, value)
    except ValueError, OverflowError:
        quoted = quote_text((value or b"").decode(errors="replace"))
        message = f"the directory has the value {quoted}, which is not an exact {feature.dtype}"
        hint = "declare it as `string`, and convert it with --add"
        violation = make_violation(feature.name, Reason.WRONG_KIND, rows, (message, hint))
        validation.violations.append(violation)
        return None
    validation.reserve_bytes(len(rows) * len(value or b""))
    nested = ValidationResult(len(rows))
    batch = pa.record_batch([pa.repeat(scalar, len(rows))], [feature.name])
    (column,) = from_batch(batch, Schema((feature,)), nested)
    validation.violations += nested.violations
    validation.counts.update(+nested.counts)
    return None if nested.violations else column


def _parse_value(feature: Feature, value: bytes) -> pa.Scalar:
    if feature.is_text:
        return pa.scalar(value.decode() if feature.dtype == "string" else value)
    text = value.decode()
    if feature.time_unit and (count := count_since_epoch(text, feature.time_unit)) == int(count):
        return pa.scalar(int(count), feature.element_type)
    if feature.dtype == "bool" and text.lower() in _BOOLEANS:
        return pa.scalar(_BOOLEANS[text.lower()])
    if "int" in feature.dtype and _INTEGER.fullmatch(text):
        return pa.scalar(int(text), feature.element_type)
    if "float" in feature.dtype and _FLOAT.fullmatch(text):
        return pa.scalar(_parse_float(text, feature.numpy_type))
    raise ValueError(text)


def _parse_float(text: str, dtype: np.dtype) -> float:
    """Rounds to `dtype` if the result prints as the same number, such as 0.1 for float32."""
    value = float(text)
    if math.isinf(value) and "inf" not in text.lower():
        raise OverflowError(text)
    with np.errstate(over="ignore"):
        narrow = dtype.type(value)
    return float(narrow) if float(str(narrow)) == value else value
