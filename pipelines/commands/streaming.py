"""`read` and `head`: process records in the calling process, in input order, without Beam."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa

from tfrecast.codec.parser import Parser
from tfrecast.codec.python_values import to_dict, to_python_rows
from tfrecast.codec.validation_result import ValidationResult
from tfrecast.conversion.inputs import find_input
from tfrecast.conversion.processor import process_records
from tfrecast.conversion.processor_builder import load_schemas, make_error_policy, make_processor
from tfrecast.errors import UsageError
from tfrecast.kernels.memory import Array
from tfrecast.options import Options
from tfrecast.readers.base import Block, FileRange, Source
from tfrecast.readers.discovery import InputFile
from tfrecast.readers.partition_keys import check_record_value
from tfrecast.readers.path_checks import MERGE_SPLITS_HINT
from tfrecast.schema.schema import Schema
from tfrecast.storage.registry import StorageRegistry
from tfrecast.transforms.tfrecordio import make_tfrecord_source
from tfrecast.validation import dataset_checks
from tfrecast.validation.dataset_checks import ErrorPolicy
from tfrecast.validation.scan import Scan

_HEAD_BLOCK_BYTES = 64 * 1024
_HEAD_SAMPLE_RECORDS = 1000

Row = dict[str, Any]


def read_batches(
    options: Options, stores: StorageRegistry, thread_count: int, warn: Callable[[str], None]
) -> pa.RecordBatchReader:
    schema, output_schema = load_schemas(options, stores)
    dataset = find_input(options, stores, make_tfrecord_source).require_valid_input()
    if len(dataset.splits) > 1:
        raise UsageError(
            f"the input has splits ({', '.join(dataset.splits)}), and read returns one stream",
            f"choose one, as with input_split={dataset.splits[0]!r}; {MERGE_SPLITS_HINT}",
        )
    policy = make_error_policy(options)
    schema = schema or dataset.require_embedded_schema("read").infer_embedded_schema(policy).schema
    processor = make_processor(options, dataset, schema, output_schema)
    for warning in dataset.warnings:
        warn(warning)

    def iter_batches() -> Iterator[pa.RecordBatch]:
        files, ranges = dataset.files, [FileRange(file.path) for file in dataset.files]
        scan = Scan(ranges, ErrorPolicy(), thread_count=thread_count)
        with stores.translate_errors():
            yield from (batch.data for batch in process_records(processor, scan))
            dataset_checks.check_read_result(files, stores, scan.metrics, scan.policy, schema)

    return pa.RecordBatchReader.from_batches(processor.format.batch_schema, iter_batches())


def read_head(
    options: Options, stores: StorageRegistry, warn: Callable[[str], None]
) -> tuple[Iterator[Row], Schema | None]:
    """Returns the first `options.n` rows as Python values, and their schema, if any."""
    options = replace(options, sizes=replace(options.sizes, block=_HEAD_BLOCK_BYTES))
    schema, output_schema = load_schemas(options, stores)
    dataset = find_input(options, stores, make_tfrecord_source, check_sets=False)
    dataset.require_valid_input()
    if schema is None and dataset.schema_loader:
        policy = make_error_policy(options)
        schema = dataset.infer_embedded_schema(policy, sample=_HEAD_SAMPLE_RECORDS).schema
    if schema is None and (operations := list(options.operation_values)):
        message = f"head needs --schema for --{operations[0]}"
        raise UsageError(message, "`tfrecast infer` writes one")
    processor = make_processor(options, dataset, schema, output_schema) if schema else None
    files = [file for file in dataset.files if file.split in (None, *dataset.splits[:1])]
    if any(file.commit for file in files):
        for warning in dataset.warnings:
            warn(warning)
    if other_splits := " or ".join(dataset.splits[1:]):
        warn(f"showing the split {dataset.splits[0]}; --input_split chooses {other_splits}")

    def read_rows(scan: Scan, file: InputFile) -> Iterator[list[Row]]:
        if processor is None:
            return _read_untyped_rows(scan, dataset.source, file)
        batches = process_records(processor, scan)
        return (to_python_rows(batch.data, processor.output_schema) for batch in batches)

    is_one_to_one = processor is None or processor.preserves_row_count
    rows = _read_first_rows(files, read_rows, options, stores, is_one_to_one)
    return rows, processor.output_schema if processor else None


def _read_first_rows(
    files: list[InputFile],
    read_rows: Callable[[Scan, InputFile], Iterator[list[Row]]],
    options: Options,
    stores: StorageRegistry,
    is_one_to_one: bool,
) -> Iterator[Row]:
    """Opens only the files that hold the first `options.n` rows."""
    remaining = options.n
    with stores.translate_errors():
        for file in files if remaining else ():
            file_range = FileRange(file.path, max_records=remaining if is_one_to_one else None)
            scan = Scan([file_range], ErrorPolicy(allow_damaged=options.allow_damaged))
            for rows in read_rows(scan, file):
                yield from rows[:remaining]
                remaining -= len(rows)
                if remaining <= 0:
                    break
            if file.commit:
                dataset_checks.check_input_versions([file], stores)
            if remaining <= 0:
                return
            dataset_checks.check_records([file], scan.metrics, scan.policy)


def _read_untyped_rows(scan: Scan, source: Source, file: InputFile) -> Iterator[list[Row]]:
    parser = Parser()
    keys = {key: None if raw is None else os.fsdecode(raw) for key, raw in file.partition_keys}

    def to_row(record: bytes) -> Row:
        row = to_dict(record)
        for key in keys.keys() & row.keys():
            check_record_value(key, row[key], keys[key], file.path)
        return row | {key: text for key, text in keys.items() if row.get(key) is None}

    def parse_block(block: Block, rows: Array, validation: ValidationResult) -> list[Row] | None:
        if (records := block.get_examples(rows, validation)) is None:
            return None
        parser.parse_records(records, validation)
        return None if validation.violations else list(map(to_row, records.get_payloads()))

    return scan.process_blocks(source, parse_block)
