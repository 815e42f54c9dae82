"""Statistics of random schemas (sequences, tensors, ragged rows) against a Python reference."""

import math
import random

import numpy as np
import pyarrow as pa
import pytest

from support.ragged_reference import build_message, generate_case
from support.schemas import generate_row, generate_schema
from tfrecast import decode, encode
from tfrecast.codec.decoder import Decoder
from tfrecast.codec.records import Records
from tfrecast.codec.rows import Rows
from tfrecast.codec.validation_result import ValidationResult
from tfrecast.operations.partitioner import PartitionAssignment
from tfrecast.pipelines.cli.stats_table import format_statistics
from tfrecast.validation.drift_checks import check_drift
from tfrecast.validation.statistics import Profiler
from tfrecast.validation.statistics_format import summarize_column
from tfrecast.validation.statistics_json import describe_statistics, dump_statistics


def generate_plain_records(rng):
    schema = generate_schema(rng)
    rows = [generate_row(rng, schema) for _ in range(12)]
    return schema, encode(pa.RecordBatch.from_pylist(rows, schema.arrow_schema), schema)


def generate_ragged_records(rng):
    declared, schema, rows = generate_case(rng)
    return schema, [build_message(row, declared).SerializeToString() for row in rows]


def flatten_values(value):
    if isinstance(value, list):
        return [element for item in value for element in flatten_values(item)]
    return [] if value is None else [value]


def check_column(column, cells):
    values, present = flatten_values(cells), [cell for cell in cells if cell is not None]
    comparable = [value for value in values if value == value]
    assert (column["count"], column["nulls"]) == (len(present), cells.count(None))
    assert (column["values"], column["nans"]) == (len(values), len(values) - len(comparable))
    assert column["distinct"] == len(set(comparable)) or column["top_error"]
    if comparable and column["dtype"] != "bytes":
        infinities = {"Infinity": math.inf, "-Infinity": -math.inf}
        bounds = [infinities.get(column[key], column[key]) for key in ("min", "max")]
        assert bounds == [min(comparable), max(comparable)]
    if present and isinstance(present[0], list):
        assert column["lengths"]["mean"] == np.mean([len(cell) for cell in present])
        assert column.get("null_steps", 0) == sum(cell.count(None) for cell in present)
    assert "null" in summarize_column(column)


@pytest.mark.parametrize("generate_records", [generate_plain_records, generate_ragged_records])
def test_split_statistics_match_python_reference(generate_records):
    for seed in range(25):
        schema, records = generate_records(random.Random(seed))
        columns = Decoder(schema).decode_records(
            Records.from_payloads(records), ValidationResult(12)
        )
        rows, expected = Rows(schema, columns, 12, None), decode(records, schema).to_pydict()
        assignment = PartitionAssignment(["a/x=1", "b/x=1", "a/x=2"], np.array([0, 1, 2, 1] * 3))
        unsplit = describe_statistics(
            Profiler(has_splits=False).profile_rows(rows, None), schema, []
        )
        split = describe_statistics(
            Profiler(has_splits=True).profile_rows(rows, assignment), schema, "abc"
        )
        for name, cells in expected.items():
            check_column(unsplit["columns"][name], cells)
            check_column(split["columns"][name], cells)
            check_column(split["splits"]["a"]["columns"][name], cells[::2])
            check_column(split["splits"]["c"]["columns"][name], [])
        assert dump_statistics(split) and "c: 0 rows" in format_statistics(split)
        assert check_drift(unsplit, split, 0, "baseline") == []
