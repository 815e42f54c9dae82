"""The report of a run, as report.json holds it. docs/outputs.md describes each field."""

import io
import json
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NotRequired, TypedDict, cast

from tfrecast.errors import TfrecastError, UsageError
from tfrecast.formatting import quote_text
from tfrecast.output.staging import StagedFile
from tfrecast.readers.base import FileSummary
from tfrecast.readers.discovery import InputFile
from tfrecast.schema.schema import Schema
from tfrecast.validation.metrics import ReadMetrics
from tfrecast.version import VERSION

FORMAT_VERSION = 1
_REQUIRED_KEYS = {"run_id", "output", "shards", "options"}
_MAX_LISTED_COLUMNS = 20

Json = dict[str, Any]


class ShardReport(TypedDict):
    path: str
    rows: int
    bytes: int
    checksum: str


class Report(TypedDict):
    format_version: int
    tfrecast_version: str
    run_id: str
    status: str
    error: Json | None
    warnings: list[str]
    output: str | None
    records_read: int
    records_written: int
    records_rejected: int
    records_filtered: int
    records_reused: int
    not_reused: str | None
    # Present only in the report returned when the output is already up to date.
    unchanged: NotRequired[bool]
    splits: dict[str, int]
    inputs: list[Json]
    skipped: list[str]
    shards: list[ShardReport]
    columns: dict[str, dict[str, int]]
    never_present: list[str]
    violations: list[Json]
    damaged: list[Json]
    options: Json
    timings: dict[str, float]
    # Added by `OutputCommitter`, so that a later run can verify that the files are unchanged.
    documents: NotRequired[dict[str, str]]
    shard_versions: NotRequired[list[str]]


@dataclass(frozen=True)
class ReportBuilder:
    """The report fields that are known before the input is read."""

    run_id: str
    options: Json
    # Both are None until a schema has been inferred.
    schema: Schema | None = None
    output_schema: Schema | None = None
    splits: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    # The reason to report if no results are reused.
    not_reused: str | None = None
    start_time: float = field(default_factory=time.time)

    def build_report(
        self,
        inputs: list[InputFile],
        metrics: ReadMetrics,
        error: TfrecastError | None = None,
        shards: Mapping[str, StagedFile] | None = None,
    ) -> Report:
        shards = shards or {}
        groups = sorted(metrics.violation_groups.items(), key=lambda item: -item[1].count)
        never_present = self._list_absent_columns(metrics)
        return Report(
            format_version=FORMAT_VERSION,
            tfrecast_version=VERSION,
            run_id=self.run_id,
            status="failed" if error else "succeeded",
            error=error.to_json() if error else None,
            warnings=[*self.warnings, *_get_absence_warnings(never_present)],
            output=self.options.get("output"),
            records_read=metrics.records_read,
            records_written=sum(shard.rows for shard in shards.values()),
            records_rejected=metrics.records_rejected,
            records_filtered=metrics.records_filtered,
            records_reused=metrics.records_reused,
            not_reused=None if metrics.records_reused else self.not_reused,
            splits=self._count_split_rows(shards),
            inputs=[_describe_input(file, metrics) for file in inputs],
            skipped=list(self.skipped),
            shards=[
                ShardReport(path=path, rows=file.rows, bytes=file.bytes, checksum=file.checksum)
                for path, file in shards.items()
            ],
            columns=self._describe_columns(metrics),
            never_present=never_present,
            violations=[
                {
                    "feature": feature,
                    "reason": reason,
                    "count": g.count,
                    "first": g.first_error.to_json(),
                }
                for (feature, reason), g in groups
            ],
            damaged=[damage.to_json() for damage in metrics.log.damage_errors],
            options=self.options,
            timings={
                "total_seconds": round(time.time() - self.start_time, 3),
                "work_seconds": round(metrics.work_seconds, 3),
                "framing_seconds": round(metrics.log.framing_seconds, 3),
            },
        )

    def _list_absent_columns(self, metrics: ReadMetrics) -> list[str]:
        has_valid_records = metrics.records_read != metrics.records_rejected
        if self.schema is None or metrics.cancelled_bundles or not has_valid_records:
            return []
        return [feature.name for feature in metrics.log.keys.find_absent(self.schema)]

    def _count_split_rows(self, shards: Mapping[str, StagedFile]) -> dict[str, int]:
        rows = dict.fromkeys(self.splits, 0)
        for path, file in shards.items() if rows else ():
            rows[path.partition("/")[0]] += file.rows
        return rows

    def _describe_columns(self, metrics: ReadMetrics) -> dict[str, dict[str, int]]:
        columns = {}
        for feature in self.output_schema.features if self.output_schema else ():
            counters = ["nulls", "defaults", *(["absent_lists"] if feature.is_sequence else [])]
            columns[feature.name] = {key: metrics.counts[feature.name, key] for key in counters}
        return columns


def _describe_input(file: InputFile, metrics: ReadMetrics) -> Json:
    default = FileSummary("unknown" if file.size else "none")
    summary = metrics.log.files.get(file.path, default)
    return {"path": file.path, "bytes": file.size, **vars(summary)}


def _get_absence_warnings(names: list[str]) -> list[str]:
    listing = ", ".join(map(quote_text, names[:_MAX_LISTED_COLUMNS]))
    if len(names) > _MAX_LISTED_COLUMNS:
        listing += f" and {len(names) - _MAX_LISTED_COLUMNS:,} more, which the report lists"
    return [f"no record has {listing}, so every row has the default or null"] if names else []


def dump_report(report: Report) -> bytes:
    text = io.BytesIO()
    # `json.dumps` would hold every fragment in memory, at many times the size of the result.
    text.writelines(map(str.encode, json.JSONEncoder(indent=2).iterencode(report)))
    return text.getvalue() + b"\n"


def parse_report(text: bytes, path: str) -> Report | None:
    """Returns the report in `text`, or None unless tfrecast wrote it."""
    try:
        report = json.loads(text)
    except ValueError, RecursionError:
        return None
    if not isinstance(report, dict) or "tfrecast_version" not in report:
        return None
    if report.get("format_version") != FORMAT_VERSION:
        raise UsageError(
            f"{path} is in the format of tfrecast {report['tfrecast_version']}, not {VERSION}",
            "upgrade tfrecast, or write somewhere else",
        )
    return cast(Report, report) if report.keys() >= _REQUIRED_KEYS else None
