"""Writes a failed run's report and reject files to failed/, without changing the output."""

from collections.abc import Collection
from functools import partial

from tfrecast.errors import StorageError
from tfrecast.output.destination import Destination
from tfrecast.output.journal import suppress_if_done
from tfrecast.output.names import FAILED, REJECTS, REPORT, format_rejects_path
from tfrecast.output.report import Report, dump_report
from tfrecast.output.staging import StagedFile, StagingDirectory
from tfrecast.storage.base import join_path


def record_failure(
    destination: Destination, staging: StagingDirectory, report: Report, rejects: list[StagedFile]
) -> None:
    """Idempotent, even when run concurrently. The first `report` of a run is kept."""
    if not staging.lease.is_held():
        return
    storage, failed_path = destination.storage, join_path(destination.meta, FAILED)
    rejects_by_path = {format_rejects_path(index): file for index, file in enumerate(rejects)}

    def is_recorded() -> Report | None:
        return destination.read_run_report(staging.run_id, FAILED)

    def write_report() -> None:
        storage.make_directory(staging.get_path())
        documents = {path: file.checksum for path, file in rejects_by_path.items()}
        staged = staging.stage_bytes(dump_report({**report, "documents": documents}))
        _clear_rejects(destination, keep=rejects_by_path)
        storage.make_directory(join_path(failed_path, REJECTS) if rejects else failed_path)
        storage.move_file(staged.path, join_path(failed_path, REPORT))

    # Write the report first: it lists the files of rejects that a later run may delete.
    if not is_recorded():
        with suppress_if_done(is_recorded):
            try:
                write_report()
            except OSError, StorageError:
                # Staged shards may have filled the disk; keep them only if a journal needs them.
                if destination.read_journal() is None:
                    staging.discard_rows(keep=rejects)
                write_report()
    for path, file in rejects_by_path.items():
        with suppress_if_done(partial(storage.stat_path, join_path(failed_path, path))):
            storage.move_file(file.path, join_path(failed_path, path))


def clear_failure(destination: Destination) -> None:
    storage, failed_path = destination.storage, join_path(destination.meta, FAILED)
    if storage.stat_path(failed_path):
        _clear_rejects(destination, keep=())
        storage.delete_files([join_path(failed_path, REPORT)])
        storage.remove_empty_directory(failed_path)


def _clear_rejects(destination: Destination, keep: Collection[str]) -> None:
    """Deletes the reject files of the last failure, except the paths in `keep`."""
    report, failed_path = destination.read_report(FAILED), join_path(destination.meta, FAILED)
    documents = destination.list_documents(report, FAILED) if report else set()
    stale = documents.intersection(destination.list_rejects(FAILED)).difference(keep)
    destination.storage.delete_files(join_path(failed_path, path) for path in stale)
    if not keep:
        destination.storage.remove_empty_directory(join_path(failed_path, REJECTS))
