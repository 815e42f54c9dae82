"""Finds the input of any command: its files, their source, and the schema that they may have."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

from tfrecast.conversion.published_inputs import (
    ShardLocation,
    check_outputs,
    count_rows,
    locate_shards,
)
from tfrecast.conversion.saved_schemas import describe_saved_schema, load_saved_schema
from tfrecast.errors import DataError, SchemaError, UsageError
from tfrecast.inference.feature_summary import FeatureSummarizer
from tfrecast.inference.inferred_feature import InferredFeature, infer_features
from tfrecast.inference.render import Inference, add_partition_keys
from tfrecast.inference.schema_loaders import (
    FeatureInferrer,
    ParquetInference,
    SchemaLoader,
    detect_parquet,
    make_tfds_loader,
)
from tfrecast.options import FORMATS, Options
from tfrecast.readers import path_checks
from tfrecast.readers.base import FileRange, Source
from tfrecast.readers.bundles import make_sample_bundles
from tfrecast.readers.discovery import InputFile, InputFinder
from tfrecast.readers.tfds_shards import TfdsShardFinder
from tfrecast.schema.schema import Schema
from tfrecast.sizes import Sizes
from tfrecast.storage.registry import StorageRegistry
from tfrecast.validation.dataset_checks import ErrorPolicy, check_records
from tfrecast.validation.scan import Scan

# Creates the TFRecord source for a value of `--reader`.
type SourceFactory = Callable[[StorageRegistry, str, Sizes], Source]


@dataclass(frozen=True)
class InputDataset:
    files: list[InputFile]
    # Records the directories and globs that were listed, and the files that were skipped.
    finder: InputFinder
    source: Source
    # None unless the input has a schema of its own.
    schema_loader: SchemaLoader | None = None
    warnings: tuple[str, ...] = ()
    # Why the input is invalid. It is not raised yet, so that a report can include it.
    error: DataError | None = None
    is_parquet: bool = False
    # Set if the input is an output of tfrecast whose schema.yaml describes all of `files`.
    saved_schema: Schema | None = None
    # Why an output of TFRecords has none. It is raised only if no schema is given.
    schema_error: UsageError | SchemaError | None = None

    @cached_property
    def splits(self) -> tuple[str, ...]:
        return path_checks.get_split_names(self.files)

    def require_valid_input(self) -> InputDataset:
        if self.error:
            raise self.error
        return self

    def require_embedded_schema(self, command: str) -> InputDataset:
        if self.schema_loader is None:
            raise UsageError(
                f"{command} needs --schema, unless the input is Parquet, a TFDS directory"
                " or an output of tfrecast",
                "`tfrecast infer` writes one",
            )
        return self

    def load_embedded_schema(self, inferrer: FeatureInferrer, safe_names: bool) -> Inference:
        assert self.schema_loader
        files = self.files
        if saved := self.saved_schema:
            # It already declares the output's own partition columns.
            declared = {feature.key for feature in saved.features}
            keys = {key for file in files for key, _ in file.partition_keys}
            new_keys = {key for key in keys - declared if not saved.is_ignored(key)}
            files = [
                f._replace(partition_keys=tuple(p for p in f.partition_keys if p[0] in new_keys))
                for f in files
            ]
        return add_partition_keys(self.schema_loader(inferrer), files, safe_names)

    def infer_embedded_schema(
        self, policy: ErrorPolicy, safe_names: bool = False, sample: int | None = None
    ) -> Inference:
        """Infers, in this process, the features that the embedded schema does not fully declare."""

        def scan_features() -> list[InferredFeature]:
            ranges = [FileRange(file.path) for file in self.files]
            if sample:
                bundles = make_sample_bundles(self.files, sample)
                ranges = [each for bundle in bundles for each in bundle.ranges]
            scan, summarizer = Scan(ranges, policy), FeatureSummarizer()
            for measured in scan.process_blocks(self.source, summarizer.measure_block):
                summarizer.add_measures(measured)
            check_records([], scan.metrics, scan.policy)
            return infer_features(summarizer.summaries, scan.metrics.records_kept)

        return self.load_embedded_schema(scan_features, safe_names)


def find_input(
    options: Options, stores: StorageRegistry, create_source: SourceFactory, check_sets: bool = True
) -> InputDataset:
    source = create_source(stores, options.reader, options.sizes)
    finder = InputFinder(stores)
    tfds = TfdsShardFinder(stores, finder)
    files: list[InputFile] = []
    try:
        listed = finder.find_files(options.input, tfds.list_shards)
        locations = locate_shards(listed, stores)
        listed = path_checks.resolve_splits(listed, options.input_split)
        path_checks.check_partition_keys(listed)
        files = tfds.drop_missing_shards(listed, options.allow_missing_shards or not check_sets)
    except DataError as error:
        return InputDataset(files, finder, source, error=error)
    unlisted = [file for file in files if not file.is_listed]
    writes_records = FORMATS[options.format].load_class().stores_records
    settings = ParquetInference(options.columns, options.safe_names, writes_records)
    parquet = detect_parquet(unlisted, stores, options.sizes, options.allow_damaged, settings)
    loader = None if unlisted else make_tfds_loader(tfds.directories, stores, options.safe_names)
    source, loader = parquet or (source, loader)
    if any(file.split or file.partition_keys for file in files):
        from tfrecast.readers.partitioned_source import PartitionedSource

        source = PartitionedSource.from_files(source, files)
    warnings = (
        *tfds.warnings,
        *path_checks.get_single_split_warnings(files, finder.datasets),
        *path_checks.get_unread_key_warnings(files),
    )
    dataset = InputDataset(files, finder, source, loader, warnings, is_parquet=bool(parquet))
    if any(file.path in locations for file in files):
        dataset = _attach_outputs(dataset, locations, options)
    gap_warnings: list[str] = []
    try:
        allow_missing = options.allow_missing_shards
        if check_sets:
            gap_warnings = finder.check_completeness(options.input, unlisted, allow_missing)
        # `head` and `infer` read little of the input, so they do not read all for its checksums.
        selection = finder, options.input, options.input_split
        gap_warnings += check_outputs(
            files, locations, *selection, allow_missing, options.allow_damaged, check_sets
        )
    except DataError as error:
        return replace(dataset, error=error)
    return replace(dataset, warnings=(*dataset.warnings, *gap_warnings))


def _attach_outputs(
    dataset: InputDataset, locations: dict[str, ShardLocation], options: Options
) -> InputDataset:
    """Adds the commit that each shard belongs to, and the saved schema."""
    files = [
        file._replace(commit=locations[file.path].output.commit) if file.path in locations else file
        for file in dataset.files
    ]
    dataset = replace(dataset, files=files)
    try:
        schema = load_saved_schema(files, locations)
    except (UsageError, SchemaError) as error:
        if not dataset.is_parquet:
            return replace(dataset, schema_loader=partial(_raise_error, error), schema_error=error)
        warning = f"{error.message}, so the schema comes from the Parquet footers"
        warnings = dataset.warnings if options.schema else (*dataset.warnings, warning)
        return replace(dataset, warnings=warnings)

    def load_schema(inferrer: FeatureInferrer) -> Inference:
        row_count = count_rows(files, locations)
        return describe_saved_schema(schema, row_count, dataset.is_parquet, options.safe_names)

    return replace(dataset, schema_loader=load_schema, saved_schema=schema)


def _raise_error(error: Exception, inferrer: FeatureInferrer) -> Inference:
    raise error
