"""`ConversionJob`, which `convert()`, the command line and `Convert` all run."""

import posixpath
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from tfrecast.conversion.cache import ResultCache
from tfrecast.conversion.cache_index import CacheIndex
from tfrecast.conversion.digests import (
    compute_code_digest,
    compute_processor_digest,
    compute_run_digest,
)
from tfrecast.conversion.inputs import InputDataset, SourceFactory, find_input
from tfrecast.conversion.locking import PIPELINE_LOCKS, LockOutput, release_after_failure
from tfrecast.conversion.planner import plan_conversion, requires_global_sharding
from tfrecast.conversion.processor import RecordProcessor
from tfrecast.conversion.processor_builder import (
    check_split_option,
    load_schemas,
    make_processor,
    plan_documents,
    render_saved_schema,
)
from tfrecast.conversion.stage import ExecutionPlan, Unchanged
from tfrecast.errors import DataError, UsageError
from tfrecast.formatting import quote_text
from tfrecast.inference.render import Inference
from tfrecast.options import Options
from tfrecast.output.destination import Destination
from tfrecast.output.existing_output import ExistingOutput, check_overwrite, find_existing_output
from tfrecast.output.location_checks import check_output_location
from tfrecast.output.lock import OutputLock
from tfrecast.output.names import SCHEMA, format_shard_name
from tfrecast.output.report import ReportBuilder
from tfrecast.schema.schema import Schema
from tfrecast.storage.base import join_path
from tfrecast.storage.registry import StorageRegistry, make_absolute_path


class ConversionJob:
    """Construction loads the schemas, finds the input and checks the destination; it only reads.

    A launcher that outlives the pipeline then calls `acquire_lock`. Otherwise the plan starts with
    a stage that does.
    """

    def __init__(self, options: Options, lock: OutputLock, create_source: SourceFactory) -> None:
        self.options, self.lock = options, lock
        self.destination, self.staging = lock.destination, lock.staging
        self._schema, self._output_schema = load_schemas(options, self.destination.stores)
        self.input = find_input(options, self.destination.stores, create_source)
        check_split_option(options, self.input)
        self._processor = self._create_processor(self._schema) if self._schema else None
        self._documents = plan_documents(self._processor, options)
        self.reporter = create_reporter("convert", options, self.staging.run_id, self.input)
        self._existing: ExistingOutput | None = None
        self._check_destination()

    def acquire_lock(self) -> None:
        self._existing = self.lock.acquire_lock(self.options.overwrite, self._documents)

    def check_replaceable(self) -> None:
        """Raises what `acquire_lock` would for the output's contents, without locking it."""
        if self.destination.read_journal() is None:
            existing = find_existing_output(self.destination, self._documents)
            check_overwrite(self.destination, existing, self.options.overwrite)

    def create_plan(self, infer_schema: Callable[[InputDataset], Inference]) -> ExecutionPlan[None]:
        """Calls `infer_schema` only if the options give no schema."""
        options, dataset = self.options, self.input.require_valid_input()
        # An input's own schema is cheap to read, and may have changed although no shard has.
        described = infer_schema(dataset) if dataset.schema_loader and not self._schema else None
        unversioned_paths = self._find_unversioned_paths()
        schema = described.schema if described else self._schema
        run_digest = None if unversioned_paths else self._compute_run_digest(schema)
        lock_stage = self._create_lock_stage(run_digest)
        if self._existing and (report := lock_stage.open_output(self.lock, self._existing)):
            return ExecutionPlan(Unchanged(report))
        processor = self._processor or self._apply_inference(described or infer_schema(dataset))
        cache = self._create_cache(processor, run_digest, unversioned_paths)
        reporter = replace(
            self.reporter,
            schema=processor.schema,
            output_schema=processor.output_schema,
            not_reused=self._explain_cache_miss(cache),
        )
        plan = plan_conversion(options, dataset.files, processor, cache, reporter)
        if self._existing:
            return plan
        PIPELINE_LOCKS[self.staging.run_id] = self.lock
        on_failure = partial(release_after_failure, self.staging.run_id)
        return replace(plan, stages=(lock_stage, *plan.stages), on_failure=on_failure)

    def _create_processor(self, schema: Schema) -> RecordProcessor:
        processor = make_processor(self.options, self.input, schema, self._output_schema)
        processor.format.check_columns(processor.output_schema)
        return processor

    def _check_destination(self) -> None:
        """Refuses an output that overlaps the input, another output or the job's schema files."""
        options, destination, processor = self.options, self.destination, self._processor
        levels = [*self.reporter.splits[:1], *(f"{name}=0" for name in options.partition_by)]
        suffix = processor.format.suffix if processor else f".{options.format}"
        example_shard = posixpath.join(*levels, format_shard_name(0, 1, suffix))
        check_output_location(destination, self.input.files, self.input.finder, example_shard)
        if options.baseline:
            from tfrecast.conversion.baseline import Baseline

            baseline = Baseline.from_path(destination, options.baseline)
            baseline.check_readable(needs_statistics=options.max_drift is not None)
        resolve, saved_path = destination.storage.resolve_path, join_path(destination.meta, SCHEMA)
        given = {"--schema": options.schema, "--output_schema": options.output_schema}
        for flag, schema in given.items() if processor else ():
            path = schema if isinstance(schema, str | None) else schema.file
            is_saved = path and resolve(make_absolute_path(path)) == resolve(saved_path)
            if is_saved and destination.read_meta_file(SCHEMA) != self._documents[SCHEMA]:
                message = f"{flag} is {saved_path}, which the output's schema would replace"
                raise UsageError(message, "copy it elsewhere, and pass the copy")

    def _apply_inference(self, inference: Inference) -> RecordProcessor:
        warnings = (*self.reporter.warnings, *inference.warnings)
        self.reporter = replace(self.reporter, warnings=warnings)
        # With a reject limit, records of the less frequent kind are rejected like any others.
        if inference.conflicts and not self.options.max_rejects.amount:
            raise inference.conflicts[0]
        processor = self._create_processor(inference.schema)
        if not self.options.output_schema and (existing := self.destination.read_schema()):
            inferred = Schema.parse(render_saved_schema(processor, self.options))
            _check_same_columns(existing, inferred)
        return processor

    def _find_unversioned_paths(self) -> frozenset[str]:
        """The input files whose results cannot be cached. Call it before reading any record."""
        stores = self.destination.stores
        # Nothing shows whether a map function, or what it loads, has changed.
        return frozenset(
            file.path
            for file in self.input.files
            if self.options.map
            or not stores.get_storage(file.path).is_reliable_version(file.version)
        )

    def _compute_processor_digest(self, *schemas: Schema | None) -> str:
        options = self.options
        texts = [schema and schema.to_yaml().decode(errors="replace") for schema in schemas]
        settings = options.to_json("convert")
        return compute_processor_digest(settings, options.sizes, options.needs_stats, texts)

    def _compute_run_digest(self, schema: Schema | None) -> str:
        processor_digest = self._compute_processor_digest(schema, self._output_schema)
        listing = self.input.files, self.input.warnings, self.reporter.skipped
        return compute_run_digest(self.options.to_json("convert"), processor_digest, listing)

    def _create_lock_stage(self, run_digest: str | None) -> LockOutput:
        options = self.options
        uses_cache = not (options.rebuild or options.map or requires_global_sharding(options))
        # A baseline elsewhere may have changed, and with it the result of the gates.
        digest = None if options.rebuild or options.baseline else run_digest
        return LockOutput(
            self.destination, self.staging, options.overwrite, self._documents, uses_cache, digest
        )

    def _create_cache(
        self, processor: RecordProcessor, run_digest: str | None, unversioned_paths: frozenset[str]
    ) -> ResultCache:
        # `replace` drops a schema's source text, whose inferred comments change with any file.
        schemas = replace(processor.schema), replace(processor.output_schema)
        digests = compute_code_digest(), self._compute_processor_digest(*schemas), run_digest
        return ResultCache(
            self.destination, self.staging, *digests, unversioned_paths, self.options.rebuild
        )

    def _explain_cache_miss(self, cache: ResultCache) -> str | None:
        """The report's `not_reused`, in case the run reuses nothing. None for a first output."""
        if self.destination.read_report() is None:
            return None
        if self.options.rebuild:
            return "--rebuild was given"
        if self.options.map:
            return "a --map function may have changed"
        if (index := CacheIndex.from_destination(self.destination)) is None:
            return "the earlier output has no cache index"
        if index.code_digest != cache.code_digest:
            return "tfrecast or one of its libraries has changed"
        if index.processor_digest != cache.processor_digest:
            return "the schema or an option has changed"
        if cache.unversioned_paths or not index.run_digest:
            return "the input was modified too recently, or its storage has no file versions"
        if requires_global_sharding(self.options):
            return "with a shard option or a shuffle, any change moves every row"
        return "the input or the shards of every source bundle have changed"


def create_output_lock(
    options: Options, stores: StorageRegistry, on_wait: Callable[[str], None] = lambda _: None
) -> OutputLock:
    destination = Destination.from_paths(stores, str(options.output), options.meta_dir)
    return OutputLock(destination, destination.make_staging(), on_wait)


def create_reporter(
    command: str, options: Options, run_id: str, dataset: InputDataset
) -> ReportBuilder:
    splits = tuple(name for name, _ in options.split) or dataset.splits
    return ReportBuilder(
        run_id,
        options.to_json(command),
        splits=splits if command == "convert" else (),
        skipped=tuple(sorted(dataset.finder.skipped)),
        warnings=dataset.warnings,
    )


def _check_same_columns(existing: Schema, inferred: Schema) -> None:
    """A schema that the user did not give must not change the columns of an output."""
    old, new = (
        {f.name: "a list of " * f.list_depth + f.dtype for f in schema.features}
        for schema in (existing, inferred)
    )
    for name in sorted(old.keys() | new.keys()):
        if old.get(name) != new.get(name):
            old_type, new_type = (columns.get(name, "absent") for columns in (old, new))
            raise DataError(
                "the inferred schema differs from that of the output it would replace:"
                f" column {quote_text(name)} was {old_type}, and is now {new_type}",
                f"pass --schema {existing.file} to keep the columns, or a schema that changes them",
                "schema_changed",
            )
