"""Helpers that call the partitioners, and the code examples from their documentation."""

import re

import pyarrow as pa

from support.datasets import PROJECT
from tfrecast import Schema
from tfrecast.codec.from_arrow import from_batch
from tfrecast.codec.rows import Rows
from tfrecast.codec.validation_result import ValidationResult
from tfrecast.operations.nested_partitioner import build_partitioner

_PAGE = (PROJECT / "docs/splits-and-partitions.md").read_text()
HASH_CODE, *READER_CODE = re.findall(r"(?s)```python\n(.*?)```", _PAGE)
HASH_CODE_NAMESPACE = {}
exec(HASH_CODE, HASH_CODE_NAMESPACE)


def make_rows(features, section="features", **columns):
    schema = features if isinstance(features, Schema) else Schema.from_dict({section: features})
    batch = pa.record_batch(columns, schema=schema.arrow_schema)
    validation = ValidationResult(len(batch))
    flat_columns = from_batch(batch, schema, validation)
    assert not validation.violations
    return Rows(schema, flat_columns, len(batch), None)


def make_partitioner(schema, split=None, split_by=(), seed=0, partition_by=()):
    split = tuple((split or {}).items())
    return build_partitioner(
        schema, split=split, split_by=split_by, split_seed=seed, partition_by=partition_by
    )


def assign_directories(rows, **options):
    """Returns the output directory of each row."""
    assignment = make_partitioner(rows.schema, **options).assign_rows(
        rows, ValidationResult(rows.count)
    )
    assert (
        len(set(assignment.directories))
        == len(assignment.directories)
        == len(set(assignment.indexes.tolist()))
    )
    return [assignment.directories[index] for index in assignment.indexes]
