"""Formats the results of `convert`, `validate` and `verify` as lines of text."""

from typing import cast

from tfrecast.errors import DataError, TfrecastError
from tfrecast.formatting import escape_text, format_count, format_size, quote_text
from tfrecast.output.names import REJECTS, resolve_meta_directory
from tfrecast.output.report import Report
from tfrecast.output.verification import Verification
from tfrecast.storage.base import get_basename

_MAX_LISTED_DAMAGE = 20
_MAX_LISTED_SKIPPED = 5
_LONG_RUN_SECONDS = 10


def format_problems(report: Report) -> list[str]:
    """Lists each violation group with its count, first error and hint, then the damaged files."""
    lines = []
    for group in report["violations"]:
        first = cast(DataError, TfrecastError.from_json(group["first"]))
        feature = "" if group["feature"] is None else f"feature {quote_text(group['feature'])}: "
        lines.append(f"{feature}{group['reason']} in {format_count(group['count'], 'record')}")
        details = (f"first: {first.location}", first.message, f"hint: {first.hint}")
        lines += [f"  {escape_text(line)}" for line in details]
    damaged = report["damaged"]
    for error in map(TfrecastError.from_json, damaged[:_MAX_LISTED_DAMAGE]):
        lines.append(f"damaged: {error}")
    if (omitted_count := len(damaged) - _MAX_LISTED_DAMAGE) > 0:
        lines.append(f"and {omitted_count:,} more damaged files; --json lists them")
    return lines


def _format_input(report: Report) -> str:
    size = format_size(sum(file["bytes"] for file in report["inputs"]))
    files = format_count(len(report["inputs"]), "file")
    return f"{format_count(report['records_read'], 'record')} from {files} ({size})"


def format_conversion(report: Report) -> list[str]:
    output, seconds = str(report["output"]), report["timings"]["total_seconds"]
    size = format_size(sum(shard["bytes"] for shard in report["shards"]))
    shards = format_count(len(report["shards"]), "shard")
    if report["options"]["partition_by"]:
        directories = {shard["path"].rpartition("/")[0] for shard in report["shards"]}
        shards += f" of {format_count(len(directories), 'partition')}"
    rows_written = format_count(report["records_written"], "row")
    if report.get("unchanged"):
        return [escape_text(f"nothing has changed: {output} keeps its {rows_written} in {shards}")]
    lines = [
        f"read {_format_input(report)}",
        f"wrote {rows_written} to {shards} ({size}) in {output}, in {seconds:.1f} s",
    ]
    lines += [
        f"  {name}: {format_count(rows, 'row')} ({rows / max(report['records_written'], 1):.1%})"
        for name, rows in report["splits"].items()
    ]
    if reused_count := report["records_reused"]:
        lines.append(f"reused the work of earlier runs for {format_count(reused_count, 'record')}")
    elif report["not_reused"]:
        lines.append(f"reused nothing: {report['not_reused']}")
    if report["records_filtered"]:
        lines.append(f"filtered out {format_count(report['records_filtered'], 'record')}")
    if rejected_count := report["records_rejected"]:
        meta = resolve_meta_directory(output, report["options"]["meta_dir"])
        lines.append(f"rejected {format_count(rejected_count, 'record')}; see {meta}/{REJECTS}")
    return list(map(escape_text, lines + _format_skipped_files(report) + _format_hints(report)))


def format_validation(report: Report) -> list[str]:
    counts = {"bad record": report["records_rejected"], "damaged file": len(report["damaged"])}
    problems = [format_count(count, noun) for noun, count in counts.items() if count]
    status = "failed" if report["error"] else "passed"
    outcome = ", ".join(problems) or "no violations"
    if report["records_filtered"]:
        outcome += f"; --where filters out {report['records_filtered']:,}"
    line = f"{status}: read {_format_input(report)}; {outcome}"
    return [line, *_format_skipped_files(report), *_format_hints(report)]


def _format_skipped_files(report: Report) -> list[str]:
    if not (paths := report["skipped"]):
        return []
    names = ", ".join(map(get_basename, paths[:_MAX_LISTED_SKIPPED]))
    more = " and more, which the report lists" if len(paths) > _MAX_LISTED_SKIPPED else ""
    file_count = format_count(len(paths), "file")
    return [escape_text(f"skipped {file_count} beside the data: {names}{more}")]


def _format_hints(report: Report) -> list[str]:
    timings = report["timings"]
    ratio = timings["framing_seconds"] / max(timings["work_seconds"], 1e-9)
    is_long = timings["total_seconds"] >= _LONG_RUN_SECONDS
    if report["options"]["reader"] == "beam" and is_long and ratio > 0.5:
        return [f"hint: Beam's record reader took {ratio:.0%} of the work; use `--reader scan`"]
    return []


def format_verification(result: Verification) -> list[str]:
    lines = [f"{p['kind']}: {p['path']}: {p['detail']}" for p in result["problems"]]
    if result["intact"]:
        rows, shards = format_count(result["rows"], "row"), format_count(result["shards"], "shard")
        size = format_size(result["bytes"])
        lines.append(f"intact: {result['output']} has its {rows} in {shards} ({size})")
    else:
        lines.append(f"not intact: {result['output']} has {format_count(len(lines), 'problem')}")
    return list(map(escape_text, lines))
