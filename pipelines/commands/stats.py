"""`stats`: runs a conversion's `RecordProcessor` with statistics enabled and discards the rows."""

from dataclasses import replace

from tfrecast.conversion.inputs import find_input
from tfrecast.conversion.processor_builder import load_schemas, make_error_policy, make_processor
from tfrecast.conversion.stage import Failed
from tfrecast.formatting import format_count
from tfrecast.options import Options
from tfrecast.pipelines.commands.infer import infer_schema
from tfrecast.pipelines.commands.launcher import Launcher
from tfrecast.pipelines.commands.validate import scan_input
from tfrecast.transforms.tfrecordio import make_tfrecord_source
from tfrecast.validation.metrics import ReadMetrics
from tfrecast.validation.statistics_json import Json, describe_statistics


def run_stats(options: Options, launcher: Launcher) -> tuple[Json, list[str]]:
    """Returns the statistics and the warnings."""
    options, stores = replace(options, stats=True, min_rows=0), launcher.runner.stores
    launcher.runner.check_support([*options.input])
    schema, output_schema = load_schemas(options, stores)
    dataset = find_input(options, stores, make_tfrecord_source).require_valid_input()
    warnings = list(dataset.warnings)
    if schema is None:
        inference = infer_schema(dataset, options, launcher)
        if inference.conflicts and not options.max_rejects.amount:
            raise inference.conflicts[0]
        schema = inference.schema
        warnings += inference.warnings
    processor = make_processor(options, dataset, schema, output_schema)
    state = scan_input("stats", processor, dataset, make_error_policy(options), options, launcher)
    if isinstance(state, Failed):
        raise state.error
    metrics = state.summary.metrics
    statistics = describe_statistics(metrics.statistics, processor.output_schema, dataset.splits)
    return statistics, warnings + _get_exclusion_warnings(metrics)


def _get_exclusion_warnings(metrics: ReadMetrics) -> list[str]:
    rejected_count = metrics.records_rejected
    parts = [format_count(rejected_count, "bad record")] if rejected_count else []
    if metrics.log.damage_errors:
        parts.append(f"the end of {format_count(len(metrics.log.damage_errors), 'damaged file')}")
    excluded = " and ".join(parts)
    return [f"the statistics exclude {excluded}; `tfrecast validate` has details"] if parts else []
