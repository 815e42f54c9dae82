"""Checks an output's files against its report. It reads every shard, and writes nothing."""

from collections.abc import Iterator
from typing import TypedDict

from tfrecast.errors import UsageError
from tfrecast.output.destination import Destination
from tfrecast.output.existing_output import is_edited
from tfrecast.output.names import JOURNAL, REJECTS, REPORT, SCHEMA, SUCCESS
from tfrecast.output.report import Report, ShardReport
from tfrecast.storage.base import FileInfo, Storage, join_path, map_in_threads
from tfrecast.storage.checksum import compute_checksum
from tfrecast.storage.registry import StorageRegistry


class Problem(TypedDict):
    # "missing", "extra", "changed" or "unfinished".
    kind: str
    path: str
    detail: str


class Verification(TypedDict):
    intact: bool
    output: str
    # The totals from the report.
    shards: int
    rows: int
    bytes: int
    problems: list[Problem]
    warnings: list[str]


def verify_output(stores: StorageRegistry, output: str, meta_dir: str | None) -> Verification:
    destination = Destination.from_paths(stores, output, meta_dir)
    report, problems, warnings = destination.read_report(), [], []
    report_path = join_path(destination.meta, REPORT)
    if destination.read_journal():
        detail = "a run is publishing here, or was stopped while it did"
        journal_path = join_path(destination.meta, JOURNAL)
        problems.append(Problem(kind="unfinished", path=journal_path, detail=detail))
    elif report is None:
        raise UsageError(
            f"there is no report of tfrecast's at {report_path}",
            "name the --output of a conversion, and its --meta_dir if it had one",
        )
    shards = report["shards"] if report else []
    if report:
        problems += _verify_shards(destination, shards)
        problems += _verify_documents(destination, report)
        if "documents" not in report:
            warnings.append(f"the report has no checksum of {SCHEMA}, so it is not checked")
        if destination.read_run_report(report["run_id"]) is None:
            detail = "another run replaced the output during the check"
            problems = [Problem(kind="changed", path=report_path, detail=detail)]
    return Verification(
        intact=not problems,
        output=destination.output,
        shards=len(shards),
        rows=sum(shard["rows"] for shard in shards),
        bytes=sum(shard["bytes"] for shard in shards),
        problems=problems,
        warnings=warnings,
    )


def _verify_shards(destination: Destination, shards: list[ShardReport]) -> list[Problem]:
    paths = [shard["path"] for shard in shards]
    entries = destination.list_output(paths)

    def verify_shard(shard: ShardReport) -> Problem | None:
        path = join_path(destination.output, shard["path"])
        entry = entries.get(shard["path"])
        return _verify_file(destination.storage, path, entry, shard["bytes"], shard["checksum"])

    marker_path = join_path(destination.output, SUCCESS)
    marker = _verify_file(destination.storage, marker_path, entries.get(SUCCESS), 0)
    extra = [
        Problem(kind="extra", path=join_path(destination.output, path), detail="not in the report")
        for path in sorted(entries.keys() - {*paths, SUCCESS})
    ]
    return [*filter(None, [*map_in_threads(verify_shard, shards), marker]), *extra]


def _verify_documents(destination: Destination, report: Report) -> Iterator[Problem]:
    meta = destination.storage.list_directory(destination.meta)
    for name in report.get("documents", [SCHEMA]):
        # Reject files are not part of the dataset, and users may delete them.
        if name.startswith(f"{REJECTS}/"):
            continue
        path = join_path(destination.meta, name)
        if name not in meta or meta[name].is_directory:
            yield _make_missing_problem(path)
        elif is_edited(destination, name, report):
            yield Problem(kind="changed", path=path, detail="it has been edited")


def _verify_file(
    storage: Storage, path: str, entry: FileInfo | None, size: int, checksum: str | None = None
) -> Problem | None:
    if entry is None or entry.is_directory:
        return _make_missing_problem(path)
    if entry.size != size:
        detail = f"its size is {entry.size:,} bytes, and was {size:,}"
        return Problem(kind="changed", path=path, detail=detail)
    try:
        actual = checksum and compute_checksum(storage, path)
    except FileNotFoundError:
        return _make_missing_problem(path)
    if actual == checksum:
        return None
    detail = f"its checksum is {actual}, and was {checksum}"
    return Problem(kind="changed", path=path, detail=detail)


def _make_missing_problem(path: str) -> Problem:
    return Problem(kind="missing", path=path, detail="no such file")
