"""Loads the schemas that the options name, and builds the `RecordProcessor` for the options."""

import os
from dataclasses import replace

from tfrecast.conversion.inputs import InputDataset
from tfrecast.conversion.processor import RecordProcessor
from tfrecast.errors import UsageError
from tfrecast.limits import MAX_YAML_BYTES
from tfrecast.operations.builder import build_operations
from tfrecast.operations.nested_partitioner import build_partitioner
from tfrecast.options import FORMATS, Options
from tfrecast.output.existing_output import Documents
from tfrecast.output.formats import ShardFormat
from tfrecast.output.names import CACHE_INDEX, SCHEMA, STATS
from tfrecast.readers.path_checks import MERGE_SPLITS_HINT
from tfrecast.schema.schema import Schema, read_yaml_file
from tfrecast.schema.yaml_tree import format_yaml
from tfrecast.storage.base import get_scheme
from tfrecast.storage.registry import StorageRegistry, make_absolute_path
from tfrecast.validation.dataset_checks import ErrorPolicy


def resolve_paths(options: Options) -> Options:
    return replace(
        options,
        input=tuple(map(make_absolute_path, options.input)),
        output=options.output and make_absolute_path(options.output),
        meta_dir=options.meta_dir and make_absolute_path(options.meta_dir),
        baseline=options.baseline and make_absolute_path(options.baseline),
    )


def read_document(path: str, stores: StorageRegistry) -> bytes:
    """A schema or a job file, local or remote; its parser refuses one that is too large."""
    if not get_scheme(path):
        return read_yaml_file(os.path.expanduser(path))
    try:
        return bytes(stores.get_storage(path).read_bytes(path, 0, MAX_YAML_BYTES + 1))
    except FileNotFoundError:
        raise UsageError(f"cannot read {path}: no such file", "check the path") from None


def load_schema(given: Schema | str | None, stores: StorageRegistry) -> Schema | None:
    return Schema.parse(read_document(given, stores), given) if isinstance(given, str) else given


def load_schemas(options: Options, stores: StorageRegistry) -> tuple[Schema | None, Schema | None]:
    return load_schema(options.schema, stores), load_schema(options.output_schema, stores)


def make_error_policy(options: Options) -> ErrorPolicy:
    return ErrorPolicy(options.max_rejects, options.allow_damaged, options.min_rows)


def make_processor(
    options: Options, dataset: InputDataset, schema: Schema, output_schema: Schema | None
) -> RecordProcessor:
    """Raises for every error that is detectable without reading records."""
    check_split_option(options, dataset)
    values = options.operation_values | {"output_schema": output_schema}
    operations = build_operations(schema, **values)
    row_schema = operations[-1].schema if operations else schema
    partitioner = build_partitioner(
        row_schema,
        split=options.split,
        split_by=options.split_by,
        split_seed=options.split_seed or 0,
        partition_by=options.partition_by,
    )
    shard_format = _make_shard_format(_drop_partition_columns(row_schema, options), options)
    splits = {file.path: file.split for file in dataset.files if file.split}
    source, profiler = dataset.source, None
    if options.needs_stats:
        from tfrecast.validation.statistics import Profiler

        profiler = Profiler(has_splits=bool(options.split or splits))
    return RecordProcessor(source, schema, operations, partitioner, shard_format, splits, profiler)


def check_split_option(options: Options, dataset: InputDataset) -> None:
    if options.split and dataset.splits:
        raise UsageError(
            f"--split would mix the splits that the input has ({', '.join(dataset.splits)})",
            f"divide one of them with --input_split {dataset.splits[0]}; {MERGE_SPLITS_HINT}",
        )


def _make_shard_format(schema: Schema, options: Options) -> ShardFormat:
    if options.huggingface:
        from tfrecast.output.huggingface import HuggingFaceFormat

        return HuggingFaceFormat.from_schema(schema, options.compression)
    return FORMATS[options.format].load_class().from_schema(schema, options.compression)


def plan_documents(processor: RecordProcessor | None, options: Options) -> Documents:
    schema_yaml = render_saved_schema(processor, options) if processor else None
    documents = {SCHEMA: schema_yaml, CACHE_INDEX: None}
    return documents | {STATS: None} if options.needs_stats else documents


def render_saved_schema(processor: RecordProcessor, options: Options) -> bytes:
    """The schema.yaml of the output: the columns that its readers get."""
    schema = processor.output_schema
    if not options.partition_by:
        return schema.to_yaml()
    comment = f"# In folder names, not in the files: {format_yaml(options.partition_by)}\n"
    file_schema = _drop_partition_columns(schema, options)
    if processor.format.stores_records and file_schema.is_record:
        return comment.encode() + replace(file_schema, ignore=options.partition_by).to_yaml()
    keys = {f.key for f in schema.features if not f.is_sequence}
    # The key of a partition directory is the column's name.
    features = (
        replace(f, key=f.name) if f.name in options.partition_by and f.name not in keys else f
        for f in schema.features
    )
    return comment.encode() + replace(schema, features=tuple(features)).to_yaml()


def _drop_partition_columns(schema: Schema, options: Options) -> Schema:
    if not options.partition_by:
        return schema
    return schema.with_features(f for f in schema.features if f.name not in options.partition_by)
