"""The result of a comparison. docs/comparing.md describes each field."""

from typing import Any, TypedDict


class Side(TypedDict):
    path: str
    rows: int
    schema: str
    # Rows and columns that the other side lacks.
    unmatched_rows: int
    unmatched_columns: list[str]


class ExampleRow(TypedDict):
    file: str
    record_index: int
    split: str | None
    values: dict[str, Any]


class Example(TypedDict):
    # A changed row has both `a` and `b`.
    a: ExampleRow | None
    b: ExampleRow | None
    changed_columns: list[str]


class ByKey(TypedDict):
    key: list[str]
    added: int
    removed: int
    changed: int
    ambiguous_keys: int


class Comparison(TypedDict):
    equal: bool
    a: Side
    b: Side
    matched_rows: int
    # Maps each column name to its type on each side.
    incomparable_columns: dict[str, dict[str, str]]
    differing_columns: dict[str, int]
    differing_splits: int
    by_key: ByKey | None
    examples: list[Example]
    warnings: list[str]
