"""Distinguishes the files that tfrecast manages from those that a run must not replace."""

import zlib
from collections.abc import Mapping
from typing import NamedTuple

from tfrecast.errors import UsageError
from tfrecast.output.destination import META_DIR_HINT, Destination, make_unmanaged_error
from tfrecast.output.journal import DatasetFile, Journal
from tfrecast.output.names import (
    CACHE_INDEX,
    FAILED,
    JOURNAL,
    REJECTS,
    REPORT,
    SCHEMA,
    STAGING,
    SUCCESS,
)
from tfrecast.output.report import Report
from tfrecast.storage.base import FileInfo, join_path
from tfrecast.storage.checksum import compute_checksum

# The contents that a run will write to the meta directory, by name; None if not yet known.
Documents = Mapping[str, bytes | None]


class ExistingOutput(NamedTuple):
    """The dataset that a run would replace. It may have no files."""

    files: list[DatasetFile]
    # Every path listed by its report or a journal, even if only an empty directory remains.
    listed_paths: set[str]
    # Its files in the meta directory, besides the report.
    documents: set[str]
    has_success_marker: bool
    # Whether a commit was interrupted and could be rolled neither forward nor back.
    is_unrecoverable: bool


def find_existing_output(destination: Destination, new_documents: Documents) -> ExistingOutput:
    """Returns the dataset to replace. Raises `UsageError` if it has unmanaged files."""
    report, journal = destination.read_report(), destination.read_journal()
    meta = destination.storage.list_directory(destination.meta)
    _check_meta_directory(destination, meta, report, journal)
    meta |= destination.list_rejects()
    documents, checksums = set(journal.documents if journal else ()), {}
    if report:
        _reject_shared_meta(destination, report)
        documents |= destination.list_documents(report)
        checksums = report.get("documents", {})
    if journal and journal.new_files is None:
        documents.update(destination.list_rejects())
    if report and not journal:
        # Users do not edit reject files or the cache index, so a change there is corruption.
        for name in sorted(documents & meta.keys() - {CACHE_INDEX}):
            if not name.startswith(f"{REJECTS}/"):
                _reject_edited_document(destination, name, report, new_documents.get(name))
    if conflicts := sorted(meta.keys() & new_documents.keys() - documents):
        raise make_unmanaged_error(destination.meta, conflicts, META_DIR_HINT)
    shards = {shard["path"]: shard for shard in report["shards"]} if report else {}
    # An interrupted copy has the expected name but incomplete contents.
    unfinished = set(journal.managed_paths if journal else ())
    entries = destination.list_output({*shards, *unfinished})
    unchanged = _find_unchanged_files(destination, entries, report) if report else set()
    managed = unfinished | unchanged
    if unmanaged := sorted(p for p, e in entries.items() if e.is_directory or p not in managed):
        report_path = join_path(destination.meta, REPORT)
        hint = f"move them, or choose another --output; {report_path} lists the managed files"
        if shards.keys() & unmanaged:
            hint = "a shard's contents have changed: delete it if it is damaged, or else move it"
        raise make_unmanaged_error(destination.output, unmanaged, hint)
    has_success_marker = entries.pop(SUCCESS, None) is not None
    meta_files = {name: meta[name] for name in meta.keys() & documents}
    shard_checksums = {path: shard["checksum"] for path, shard in shards.items()}
    files = [
        DatasetFile(path, False, e.size, shard_checksums.get(path, ""), e.identity)
        for path, e in entries.items()
    ]
    files += [
        DatasetFile(path, True, e.size, checksums.get(path, ""), e.identity)
        for path, e in meta_files.items()
    ]
    # A _SUCCESS beside another run's journal means that run stopped before it moved a file.
    is_untouched = has_success_marker and report and journal and report["run_id"] != journal.run_id
    listed_paths, is_unrecoverable = {*shards, *unfinished}, bool(journal) and not is_untouched
    return ExistingOutput(files, listed_paths, documents, has_success_marker, is_unrecoverable)


def check_overwrite(destination: Destination, existing: ExistingOutput, overwrite: bool) -> None:
    has_output = existing.has_success_marker or any(not file.is_meta for file in existing.files)
    if has_output and not existing.is_unrecoverable and not overwrite:
        message = f"{destination.output} holds an earlier output"
        raise UsageError(message, "pass --overwrite to replace it")


def _find_unchanged_files(
    destination: Destination, entries: dict[str, FileInfo], report: Report
) -> set[str]:
    """Returns the paths that match `report`. Reads a shard only if its version has changed."""
    versions = report.get("shard_versions") or [""] * len(report["shards"])
    unchanged, unverified = set(), []
    for shard, version in zip(report["shards"], versions, strict=False):
        path, entry = shard["path"], entries.get(shard["path"])
        if entry and not entry.is_directory and entry.size == shard["bytes"]:
            is_as_published = version and entry.version == version
            if is_as_published or _get_fingerprint(path, entry) in destination.verified:
                unchanged.add(path)
            else:
                unverified.append(shard)
    storage = destination.storage
    paths = (join_path(destination.output, shard["path"]) for shard in unverified)
    checksums = storage.map_requests(lambda path: compute_checksum(storage, path), paths)
    for shard, checksum in zip(unverified, checksums, strict=True):
        if checksum == shard["checksum"]:
            unchanged.add(shard["path"])
    destination.verified.update(_get_fingerprint(path, entries[path]) for path in unchanged)
    if SUCCESS in entries and not entries[SUCCESS].size:
        unchanged.add(SUCCESS)
    return unchanged


def _get_fingerprint(path: str, entry: FileInfo) -> tuple[str, str]:
    """Prefers `entry.identity`, since the run's own hard links change `entry.version`."""
    return path, entry.identity or entry.version


def _check_meta_directory(
    destination: Destination,
    meta: dict[str, FileInfo],
    report: Report | None,
    journal: Journal | None,
) -> None:
    """Raises `UsageError` if an unmanaged file in `meta` has a name that a run writes."""
    failed = destination.storage.list_directory(join_path(destination.meta, FAILED))
    entries = meta | {join_path(FAILED, name): entry for name, entry in failed.items()}
    files = (REPORT, SCHEMA, JOURNAL, join_path(FAILED, REPORT))
    directories = (FAILED, REJECTS, STAGING, join_path(FAILED, REJECTS))
    unmanaged = {
        name
        for name in (*files, *directories)
        if name in entries and entries[name].is_directory != (name in directories)
    }
    if not report:
        unmanaged |= entries.keys() & ({REPORT} if journal else {REPORT, SCHEMA})
        unmanaged.update(() if journal else destination.list_rejects())
    if not destination.read_report(FAILED):
        unmanaged |= entries.keys() & {join_path(FAILED, REPORT)}
        unmanaged.update(join_path(FAILED, path) for path in destination.list_rejects(FAILED))
    if unmanaged:
        raise make_unmanaged_error(destination.meta, sorted(unmanaged), META_DIR_HINT)


def is_edited(destination: Destination, name: str, report: Report) -> bool:
    """Returns whether the document `name` differs from its checksum in `report`, if any."""
    expected = report.get("documents", {}).get(name)
    path = join_path(destination.meta, name)
    return bool(expected) and compute_checksum(destination.storage, path) != expected


def _reject_edited_document(
    destination: Destination, name: str, report: Report, new_content: bytes | None
) -> None:
    if is_edited(destination, name, report) and destination.read_meta_file(name) != new_content:
        schema_hint = ", and pass it with --schema if you want it used" if name == SCHEMA else ""
        path = join_path(destination.meta, name)
        message = f"{path} has been edited, and this run would replace it"
        raise UsageError(message, f"move it elsewhere{schema_hint}")


def back_up_schema(destination: Destination, new_content: bytes) -> list[str]:
    """Backs up a schema whose report has no checksum to rule out edits. Returns the warnings."""
    report, old_content = destination.read_report(), destination.read_meta_file(SCHEMA)
    if report is None or "documents" in report or old_content is None or old_content == new_content:
        return []
    path = join_path(destination.meta, f"schema-{zlib.crc32(old_content):08x}.yaml")
    destination.storage.write_bytes(path, old_content)
    destination.storage.sync_paths([path])
    return [f"the earlier schema is kept as {path}, in case it was edited; else delete it"]


def _reject_shared_meta(destination: Destination, report: Report) -> None:
    """Raises `UsageError` if `report` shows that the meta directory belongs to another output."""
    storage, other_output = destination.storage, report["output"]
    is_own_meta = destination.is_relocatable(report) or storage.list_directory(destination.output)
    if not other_output or is_own_meta or destination.is_output_path(other_output):
        return
    if destination.stores.get_storage(other_output).list_directory(other_output):
        raise UsageError(f"{destination.meta} describes {other_output}", META_DIR_HINT)
