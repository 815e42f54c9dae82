"""`infer`: summarizes the features of the input's records and renders a schema for them."""

from dataclasses import replace

from tfrecast.conversion.inputs import InputDataset, find_input
from tfrecast.conversion.processor_builder import make_error_policy, read_document
from tfrecast.conversion.reading import InputPass
from tfrecast.conversion.splitting import SplitFiles, start_plan
from tfrecast.conversion.stage import ExecutionPlan, Failed
from tfrecast.conversion.summarizing import SummarizeFeatures
from tfrecast.errors import UsageError
from tfrecast.formatting import format_count
from tfrecast.inference.feature_summary import FeatureSummaries
from tfrecast.inference.inferred_feature import InferredFeature, infer_features
from tfrecast.inference.render import HEADING, Inference, add_partition_keys, render_schema
from tfrecast.inference.tfmd import parse_tfmd, reconcile_features
from tfrecast.options import Options
from tfrecast.output.location_checks import reject_nested_output
from tfrecast.output.staging import StagingDirectory
from tfrecast.pipelines.commands.launcher import Launcher
from tfrecast.readers.bundles import make_sample_bundles
from tfrecast.readers.discovery import get_parent
from tfrecast.storage.base import Storage
from tfrecast.transforms.tfrecordio import make_tfrecord_source
from tfrecast.validation.metrics import ReadMetrics

# A sample reads a few records from each file, so most of a default block would be unused.
_SAMPLE_BLOCK_BYTES = 256 * 1024


def run_infer(options: Options, launcher: Launcher) -> Inference:
    """Returns the inferred schema, and writes it to `options.output` if that is set."""
    stores, path = launcher.runner.stores, options.output
    launcher.runner.check_support([*options.input])
    if path:
        _check_overwrite(stores.get_storage(path), path, options.overwrite)
    if options.sample:
        options = replace(options, sizes=replace(options.sizes, block=_SAMPLE_BLOCK_BYTES))
    dataset = find_input(options, stores, make_tfrecord_source, check_sets=False)
    inference = infer_schema(dataset.require_valid_input(), options, launcher)
    if path:
        stores.get_storage(path).make_directory(get_parent(path))
        stores.get_storage(path).write_bytes(path, inference.text.encode())
    return inference


def infer_schema(dataset: InputDataset, options: Options, launcher: Launcher) -> Inference:
    """Returns the schema embedded in `dataset`, if any; otherwise infers one from its records."""
    if dataset.schema_loader and not options.tfmd:
        return dataset.load_embedded_schema(
            lambda: _infer_features(dataset, options, launcher)[0], options.safe_names
        )
    features, metrics = _infer_features(dataset, options, launcher)
    description = _describe_source(metrics, bool(options.sample))
    inference = render_schema(features, metrics.records_kept, description, options.safe_names)
    return add_partition_keys(inference, dataset.files, options.safe_names)


def _infer_features(
    dataset: InputDataset, options: Options, launcher: Launcher
) -> tuple[list[InferredFeature], ReadMetrics]:
    tfmd, files, source = options.tfmd, dataset.files, dataset.source
    declared = parse_tfmd(read_document(tfmd, launcher.runner.stores), tfmd) if tfmd else None

    def create_plan(staging: StagingDirectory) -> ExecutionPlan[FeatureSummaries]:
        if options.sample:
            # A sample cannot verify a file's declared record count.
            inputs = [file._replace(declared_records=None, declared_split=None) for file in files]
            plan = start_plan(inputs, make_sample_bundles(files, options.sample))
        else:
            split_stage = SplitFiles(source, staging, options.sizes)
            plan = split_stage.add_if_needed(split_stage.plan_whole_files(files))
        policy = replace(make_error_policy(options), min_rows=0)
        return plan.add_stage(SummarizeFeatures(InputPass("inferring", staging, policy), source))

    state = launcher.run_read_only("infer", options, create_plan)
    if isinstance(state, Failed):
        raise state.error
    summaries, metrics = state.value, state.summary.metrics
    features = infer_features(summaries, metrics.records_kept)
    if declared is not None:
        features = reconcile_features(declared, features, summaries)
    return features, metrics


def _describe_source(metrics: ReadMetrics, is_sample: bool) -> str:
    records = format_count(metrics.records_kept, "record")
    description = f"{records} in {format_count(len(metrics.log.files), 'file')}"
    if metrics.records_rejected or metrics.log.damage_errors:
        damaged = format_count(len(metrics.log.damage_errors), "damaged file")
        rejected = format_count(metrics.records_rejected, "bad record")
        description += f", less {rejected} and the ends of {damaged}"
    return f"a sample of {description}; other records may not fit" if is_sample else description


def _check_overwrite(storage: Storage, path: str, overwrite: bool) -> None:
    reject_nested_output(storage, path)
    if (info := storage.stat_path(path)) is None:
        return
    if info.is_directory or bytes(storage.read_bytes(path, 0, len(HEADING))) != HEADING.encode():
        message = f"{path} exists, and is not a schema that infer wrote"
        raise UsageError(message, "choose another name")
    if not overwrite:
        raise UsageError(f"{path} exists", "pass --overwrite to replace it, including any edits")
