"""Dataset-level checks that must pass before a run succeeds."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from tfrecast.errors import DataError, WorkerError
from tfrecast.formatting import format_count, quote_text
from tfrecast.option_values import RejectLimit
from tfrecast.readers.base import ReadLog
from tfrecast.readers.discovery import InputFile, InputFinder
from tfrecast.schema.schema import Schema
from tfrecast.schema.yaml_tree import format_yaml
from tfrecast.storage.registry import StorageRegistry
from tfrecast.validation.metrics import ReadMetrics, get_error_position


@dataclass(frozen=True)
class ErrorPolicy:
    """The limits on invalid input for a run."""

    max_rejects: RejectLimit = RejectLimit()
    allow_damaged: bool = False
    min_rows: int = 0
    # Whether to read to the end even when a fatal error has occurred, as `validate` does.
    is_exhaustive: bool = False

    def exceeds_reject_limit(self, rejected: int) -> bool:
        return self.max_rejects.is_exceeded(rejected) and not self.is_exhaustive

    @property
    def skips_damage(self) -> bool:
        return self.allow_damaged or self.is_exhaustive


def check_read_result(
    inputs: list[InputFile],
    registry: StorageRegistry,
    metrics: ReadMetrics,
    policy: ErrorPolicy,
    schema: Schema | None,
) -> None:
    """Runs every check on the `metrics` of a complete pass over `inputs`."""
    # First, since a file that is still being written also looks truncated.
    check_input_versions(inputs, registry)
    check_records(inputs, metrics, policy)
    # A task attempt that reads bad data cancels later bundles, but its retry may succeed.
    if metrics.cancelled_bundles:
        raise WorkerError(
            "part of the input failed validation and passed on retry, so the rest was not read",
            "check the storage and the workers; nothing was published, so run again",
        )
    _check_row_count(metrics, policy.min_rows)
    if schema is not None:
        _check_similar_keys(metrics, schema)


def check_input_versions(inputs: list[InputFile], registry: StorageRegistry) -> None:
    """Raises if an input file, or the output that it belongs to, changed since it was listed."""
    for commit in dict.fromkeys(file.commit for file in inputs if file.commit):
        storage = registry.get_storage(commit.report_path)
        if storage.stat_path(commit.journal_path):
            raise make_unfinished_output_error(commit.journal_path)
        report = storage.stat_path(commit.report_path)
        if report is None or report.version != commit.report_version:
            raise _make_changed_error(commit.report_path)
    current_files = set(InputFinder(registry).refresh_files(inputs))
    for file in inputs:
        if file not in current_files:
            raise _make_changed_error(file.path)


def _make_changed_error(path: str) -> DataError:
    message = "the file changed or was deleted during the run"
    return DataError(message, "run again after its writer has finished", "input_changed", file=path)


def make_unfinished_output_error(journal_path: str) -> DataError:
    return DataError(
        "the input is an output with an unfinished commit, so it may mix old and new shards",
        "wait for the job that writes it; if that was stopped, run it again to finish the commit",
        "unfinished_output",
        file=journal_path,
    )


def check_records(inputs: list[InputFile], metrics: ReadMetrics, policy: ErrorPolicy) -> None:
    """Raises the first damage or bad record, in input order, that `policy` does not allow."""
    if not metrics.cancelled_bundles and (policy.skips_damage or not metrics.log.damage_errors):
        _check_declared_counts(inputs, metrics.log)
    errors = [] if policy.allow_damaged else metrics.log.damage_errors[:1]
    limit = policy.max_rejects
    if not limit.is_satisfied(metrics.records_rejected, metrics.records_read):
        error = metrics.get_first_violation()
        if limit.amount:
            records = format_count(metrics.records_read, "record")
            summary = f"{metrics.records_rejected:,} of the {records} read are bad"
            detail = f"this is the first; {summary}, which exceeds --max_rejects {limit}"
            error = replace(error, message=f"{error.message}\n{detail}")
        errors.append(error)
    if errors:
        raise min(errors, key=get_error_position)


def _check_declared_counts(inputs: list[InputFile], log: ReadLog) -> None:
    """Detects truncation at a record boundary, and adds it to `log` as damage."""
    damaged = {damage.file for damage in log.damage_errors}
    for subject, paths, expected in _iter_declared_counts(inputs):
        counts = [log.files[path].records if path in log.files else 0 for path in paths]
        if sum(counts) == expected or not damaged.isdisjoint(paths):
            continue
        actual = format_count(sum(counts), "record")
        message = f"{subject} has {actual}, and dataset_info.json says {expected:,}"
        hint = "copy or prepare the dataset again"
        error = DataError(message, hint, "wrong_record_count", file=paths[-1])
        # A file with more records than declared cannot be a truncated copy.
        if sum(counts) > expected:
            raise error
        hint += ", or keep the existing records with --allow_damaged"
        log.damage_errors.append(replace(error, hint=hint, record_index=counts[-1]))


def _iter_declared_counts(inputs: list[InputFile]) -> Iterator[tuple[str, list[str], int]]:
    """Yields (message subject, file paths, record count) for each declared record count."""
    paths_by_split = defaultdict(list)
    for file in inputs:
        if file.declared_records is not None:
            yield "it", [file.path], file.declared_records
        elif file.declared_split:
            paths_by_split[file.declared_split].append(file.path)
    for split, paths in paths_by_split.items():
        if split.record_count is not None and len(paths) == split.shard_count:
            subject = f"its split {quote_text(split.name)} ({format_count(len(paths), 'shard')})"
            yield subject, paths, split.record_count


def _check_row_count(metrics: ReadMetrics, min_rows: int) -> None:
    if metrics.rows_produced >= min_rows:
        return
    valid_count = metrics.records_kept + metrics.records_filtered
    actual, cause = format_count(valid_count, "good record"), "that the input is complete"
    if metrics.rows_produced != valid_count:
        actual += f", which give {format_count(metrics.rows_produced, 'row')}"
        cause = "--where" if metrics.records_filtered else "--map"
    message = f"found {actual}, below --min_rows {min_rows}"
    raise DataError(message, f"check {cause}, or lower --min_rows", "too_few_rows")


def _check_similar_keys(metrics: ReadMetrics, schema: Schema) -> None:
    for feature in metrics.log.keys.find_absent(schema):
        if (key := metrics.log.keys.similar_keys.get(feature.name)) is None:
            continue
        hint = f"declare `key: {format_yaml(key.text)}`"
        if key.is_list != feature.is_sequence:
            hint += f" under `{'sequence_features' if key.is_list else 'features'}:`"
        raise DataError(
            f"no record has the key {quote_text(feature.key)},"
            f" and a pattern under `ignore:` drops the similar {quote_text(str(key.text))}",
            f"if that key was intended, {hint}; if not, list it by name under `ignore:`",
            "misspelt_key",
            feature.name,
        )


def check_splits(rows_by_split: Mapping[str, int]) -> None:
    total_rows = sum(rows_by_split.values())
    for name, row_count in rows_by_split.items():
        if not row_count:
            raise DataError(
                f"the split {quote_text(name)} got none of the {total_rows:,} rows",
                "check its input files; with --split, increase its fraction or split by a column"
                " with more values; or accept it with --min_rows 0",
                "empty_split",
            )


def check_row_totals(metrics: ReadMetrics, written: int, rejected: int) -> None:
    """`written` and `rejected` are the row counts of the files that are about to be published."""
    read, filtered = metrics.records_read, metrics.records_filtered
    if read != metrics.records_kept + filtered + rejected or written != metrics.rows_produced:
        detail = f", filtered out {filtered:,}" if filtered else ""
        raise WorkerError(
            f"read {read:,} records, but wrote {written:,}{detail} and rejected {rejected:,}",
            "the runner lost or repeated work; nothing was published, so run again",
        )
