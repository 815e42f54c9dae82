"""Builds the stages of a conversion from its options: a write strategy, then the commit."""

from dataclasses import replace
from functools import partial

from tfrecast.conversion.buckets import get_initial_fanout
from tfrecast.conversion.cache import ResultCache
from tfrecast.conversion.commit import CommitOutput, conclude_conversion
from tfrecast.conversion.processor import RecordProcessor
from tfrecast.conversion.processor_builder import make_error_policy, render_saved_schema
from tfrecast.conversion.reading import ConvertBundles, InputPass
from tfrecast.conversion.sharding import Sharding
from tfrecast.conversion.spilling import SpillSink, StagedRows
from tfrecast.conversion.splitting import SplitFiles
from tfrecast.conversion.stage import ExecutionPlan
from tfrecast.conversion.strategies import MAX_OPEN_DIRECTORIES, WritePlanner
from tfrecast.options import SHARDING_OPTIONS, Options
from tfrecast.output.parquet import ParquetFormat
from tfrecast.output.report import ReportBuilder
from tfrecast.output.shards import ShardSink
from tfrecast.readers.bundles import sum_sizes
from tfrecast.readers.discovery import InputFile
from tfrecast.validation.rejects import REJECTS_SCHEMA


def plan_conversion(
    options: Options,
    inputs: list[InputFile],
    processor: RecordProcessor,
    cache: ResultCache,
    reporter: ReportBuilder,
) -> ExecutionPlan[None]:
    destination, staging = cache.destination, cache.staging
    sink = ShardSink(staging, processor.format, options.sizes)
    sharding = Sharding(options.num_shards, options.rows_per_shard, options.shard_size)
    baseline_check = None
    if options.needs_stats or options.max_shrink is not None:
        from tfrecast.conversion.baseline import Baseline, BaselineCheck

        baseline = Baseline.from_path(destination, options.baseline)
        schema = processor.output_schema if options.needs_stats else None
        baseline_check = BaselineCheck(schema, baseline, options.max_drift, options.max_shrink)
    schema_yaml, allows_empty = render_saved_schema(processor, options), options.min_rows == 0
    commit = CommitOutput(
        destination, sink, sharding, reporter, cache, schema_yaml, allows_empty, baseline_check
    )
    plan = _choose_strategy(options, inputs, processor, commit).add_stage(commit)
    return replace(plan, conclude=partial(conclude_conversion, destination, staging, reporter))


def requires_global_sharding(options: Options) -> bool:
    """Whether the shard of a row depends on all other rows."""
    return any(getattr(options, name) is not None for name in (*SHARDING_OPTIONS, "shuffle_seed"))


def _choose_strategy(
    options: Options, inputs: list[InputFile], processor: RecordProcessor, commit: CommitOutput
) -> ExecutionPlan[StagedRows]:
    sink, sharding, cache = commit.sink, commit.sharding, commit.cache
    sizes, seed, input_bytes = options.sizes, options.shuffle_seed, sum_sizes(inputs)
    split_count = len(options.split) or len(set(processor.splits.values()))
    has_many_directories = bool(options.partition_by) or split_count > MAX_OPEN_DIRECTORIES
    # Each of many directories starts as one bucket, and only a large one is scattered further.
    bucket_count = 1 if has_many_directories else get_initial_fanout(input_bytes, sizes)
    # Rejects, damage and `_record` need record indexes, which a speculative range lacks.
    needs_indexes = any(operation.needs_record_indexes for operation in processor.operations)
    is_speculative = not (options.max_rejects.amount or options.allow_damaged or needs_indexes)
    input_pass = InputPass("converting", cache.staging, make_error_policy(options))
    rejects_sink = replace(sink, format=ParquetFormat(REJECTS_SCHEMA, "zstd"))
    planner = WritePlanner(
        inputs,
        SplitFiles(processor.source, cache.staging, sizes, is_speculative),
        ConvertBundles(input_pass, processor, sink, StagedRows.from_bundles, rejects_sink),
        SpillSink(sink, sharding, seed, bucket_count),
        cache,
    )
    if not requires_global_sharding(options):
        if has_many_directories:
            return planner.plan_two_pass(groups_bundles=True)
        return planner.plan_single_pass()
    if sharding.shard_size:
        can_align = input_bytes > sizes.bundle
    else:
        has_row_counts = sharding.rows_per_shard is not None or (sharding.num_shards or 0) > 1
        drops_rows = options.max_rejects.amount or not processor.preserves_row_count
        is_large = input_bytes > sizes.get_task_size(input_bytes)
        can_align = has_row_counts and is_large and not drops_rows
    moves_rows = seed is not None or processor.partitioner or split_count
    if can_align and not moves_rows:
        return planner.plan_single_pass(aligns_bundles=True)
    return planner.plan_two_pass()
