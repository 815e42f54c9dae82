"""Builds the operations that the options enable, in execution order."""

from pkgutil import resolve_name

from tfrecast.operations.base import Operation
from tfrecast.options import OPERATIONS
from tfrecast.schema.schema import Schema


def build_operations(schema: Schema, **values: object) -> tuple[Operation, ...]:
    """Raises `UsageError` or `SchemaError` for every error detectable without data."""
    operations: list[Operation] = []
    # Several options may name one class.
    enabled = {path: None for name, path in OPERATIONS.items() if values.get(name) is not None}
    for class_path in enabled:
        input_schema = operations[-1].schema if operations else schema
        operations += resolve_name(class_path).from_options(input_schema, values)
    return tuple(operations)
