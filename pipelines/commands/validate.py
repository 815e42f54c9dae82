"""`validate`: runs a conversion's `RecordProcessor` and discards the rows."""

from dataclasses import replace

from tfrecast.conversion.inputs import InputDataset, find_input
from tfrecast.conversion.job import create_reporter
from tfrecast.conversion.processor import RecordProcessor
from tfrecast.conversion.processor_builder import load_schemas, make_error_policy, make_processor
from tfrecast.conversion.reading import ConvertBundles, InputPass
from tfrecast.conversion.splitting import SplitFiles
from tfrecast.conversion.stage import ExecutionPlan, Failed, State
from tfrecast.errors import DataError
from tfrecast.options import Options
from tfrecast.output.report import Report
from tfrecast.output.sink import NullSink
from tfrecast.output.staging import StagingDirectory, generate_run_id
from tfrecast.pipelines.commands.infer import infer_schema
from tfrecast.pipelines.commands.launcher import Launcher
from tfrecast.transforms.tfrecordio import make_tfrecord_source
from tfrecast.validation.dataset_checks import ErrorPolicy
from tfrecast.validation.metrics import ReadMetrics


def run_validate(options: Options, launcher: Launcher) -> Report:
    """Returns the report, whether or not the data is valid."""
    stores = launcher.runner.stores
    launcher.runner.check_support([*options.input])
    schema, output_schema = load_schemas(options, stores)
    dataset = find_input(options, stores, make_tfrecord_source)
    reporter = create_reporter("validate", options, generate_run_id(), dataset)
    if schema is None and dataset.files:
        try:
            embedded = dataset.require_embedded_schema("validate")
            schema = infer_schema(embedded, options, launcher).schema
        except DataError as schema_error:
            return reporter.build_report(dataset.files, ReadMetrics(), schema_error)
    if schema is None:
        return reporter.build_report([], ReadMetrics(), dataset.error)
    processor = make_processor(options, dataset, schema, output_schema)
    processor.format.check_columns(processor.output_schema)
    reporter = replace(reporter, schema=schema, output_schema=processor.output_schema)
    if not dataset.files:
        return reporter.build_report([], ReadMetrics(), dataset.error)
    policy = replace(make_error_policy(options), is_exhaustive=True)
    state = scan_input("validate", processor, dataset, policy, options, launcher)
    error = dataset.error or (state.error if isinstance(state, Failed) else None)
    return reporter.build_report(dataset.files, state.summary.metrics, error)


def scan_input(
    command: str,
    processor: RecordProcessor,
    dataset: InputDataset,
    policy: ErrorPolicy,
    options: Options,
    launcher: Launcher,
) -> State[int] | Failed:
    """Runs `processor` over `dataset`, only to collect its `ReadMetrics`."""
    label = "profiling" if processor.profiler else "validating"

    def create_plan(staging: StagingDirectory) -> ExecutionPlan[int]:
        split_stage = SplitFiles(processor.source, staging, options.sizes)
        plan = split_stage.add_if_needed(split_stage.plan_whole_files(dataset.files))
        input_pass = InputPass(label, staging, policy)
        return plan.add_stage(ConvertBundles(input_pass, processor, NullSink(), len))

    return launcher.run_read_only(command, options, create_plan)
