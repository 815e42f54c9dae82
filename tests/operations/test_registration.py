"""The classes that options.py names by string exist and agree with their entries."""

from pkgutil import resolve_name

import pytest

from tfrecast import Schema
from tfrecast.formatting import format_choices
from tfrecast.operations.base import Operation
from tfrecast.operations.builder import build_operations
from tfrecast.options import FORMATS, OPERATIONS, OPTION_SPECS, SHARD_FILE
from tfrecast.output.names import format_shard_name

SCHEMA = Schema.parse("features: {id: int64, n_records: int64}")


@pytest.mark.parametrize("name", FORMATS)
def test_shard_names_are_recognized_for_every_compression(name):
    spec = FORMATS[name]
    for compression in (None, *spec.compressions):
        suffix = spec.load_class().from_schema(SCHEMA, compression).suffix
        assert SHARD_FILE.fullmatch(format_shard_name(0, 1, suffix))


def test_help_separates_three_or_more_choices_with_commas():
    assert [format_choices("abc"[:count]) for count in (1, 2, 3)] == ["a", "a or b", "a, b or c"]
    assert "tfrecord: none, gzip or zlib" in OPTION_SPECS["compression"].description


@pytest.mark.parametrize("name", OPERATIONS)
def test_option_names_an_operation(name):
    assert issubclass(resolve_name(OPERATIONS[name]), Operation)


@pytest.mark.parametrize(
    ("values", "preserves_row_count", "needs_record_indexes"),
    [
        ({"where": "n_records > 0"}, False, False),
        ({"where": "_RECORD > 0"}, False, True),
        ({"add": (("x", "id"),)}, True, False),
        ({"add": (("x", "_record"),)}, True, True),
        ({"add": (("x", "list_transform([1], lambda i: i + _Record)"),)}, True, True),
        ({"map": "copy:copy"}, False, False),
        ({"columns": ("id",)}, True, False),
        ({"output_schema": SCHEMA}, True, False),
    ],
)
def test_planning_properties(values, preserves_row_count, needs_record_indexes):
    (operation,) = build_operations(SCHEMA, **values)
    assert operation.preserves_row_count == preserves_row_count
    assert operation.needs_record_indexes == needs_record_indexes
