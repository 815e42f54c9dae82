"""Computes the statistics of a column without files or a pipeline."""

import json
from functools import reduce

import pyarrow as pa

from tfrecast import Schema
from tfrecast.codec.from_arrow import from_batch, get_dtype, is_list
from tfrecast.codec.rows import Rows
from tfrecast.codec.validation_result import ValidationResult
from tfrecast.validation.statistics import Profiler, Statistics
from tfrecast.validation.statistics_json import describe_statistics, dump_statistics


def _make_schema(arrow_type):
    shape = []
    while is_list(arrow_type):
        arrow_type = arrow_type.value_type
        shape.append(2 if shape else -1)
    feature = {"dtype": get_dtype(arrow_type), "shape": shape, "nullable": True}
    if pa.types.is_timestamp(arrow_type):
        feature["unit"] = arrow_type.unit
    if pa.types.is_floating(arrow_type):
        feature["allow_nan"] = True
    if feature["dtype"] in ("float64", "uint64"):
        feature["encoding"] = "raw"
    return Schema.parse(json.dumps({"features": {"x": feature}}).encode())


def profile_values(values, blocks=1):
    table = pa.table({"x": values})
    schema, parts = _make_schema(table["x"].type), []
    for batch in table.to_batches(-(-len(table) // blocks)):
        validation = ValidationResult(len(batch))
        rows = Rows(schema, from_batch(batch, schema, validation), len(batch), None)
        assert not validation.violations
        parts.append(Profiler(has_splits=False).profile_rows(rows, None))
    return reduce(Statistics.merge_with, parts), schema


def describe_values(values, blocks=1):
    description = describe_statistics(*profile_values(values, blocks), [])
    return json.loads(dump_statistics(description))["columns"]["x"]
