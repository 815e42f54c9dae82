"""Replaces an output with a run's staged files, so that one complete dataset exists throughout.

    begin    sync the staged files, back up each old file that a new one will overwrite,
             write the journal, remove _SUCCESS
    commit   move each staged file to its target, in parallel
    finish   delete the remaining old files, move the report, write _SUCCESS, clear the staging
    recover  after a failure or a kill: roll forward, or else roll back to the old dataset

Until the journal is written the old dataset is untouched. From then on the new one is complete,
partly staged and partly committed, and the staging is never cleared while the journal exists.
Each call is idempotent, even when run concurrently.
"""

from contextlib import suppress
from typing import NamedTuple

from tfrecast.errors import AccessError, StorageError, TfrecastError
from tfrecast.output.commit_locator import CommitFileLocator
from tfrecast.output.destination import Destination
from tfrecast.output.existing_output import back_up_schema, find_existing_output
from tfrecast.output.failures import clear_failure
from tfrecast.output.journal import DatasetFile, Journal, suppress_if_done
from tfrecast.output.location_checks import check_output_paths
from tfrecast.output.names import JOURNAL, REJECTS, REPORT, SCHEMA, SUCCESS, list_ancestors
from tfrecast.output.report import Report, dump_report
from tfrecast.output.staging import JOURNAL_DRAFT, SignalPoller, StagedFile, StagingDirectory
from tfrecast.storage.base import PermanentRequestError, get_basename, join_path


class Manifest(NamedTuple):
    # By path within the output.
    shards: dict[str, StagedFile]
    # By path within the meta directory.
    rejects: dict[str, StagedFile]
    # Files of the meta directory, such as the schema, by name.
    documents: dict[str, bytes]
    report: Report


_MAX_ATTEMPTS = 2


class OutputCommitter:
    """Commits the run that owns `staging`."""

    def __init__(self, destination: Destination, staging: StagingDirectory) -> None:
        self._destination, self._staging = destination, staging
        self._storage = destination.storage
        self._output, self._meta = destination.output, destination.meta
        self._locator = CommitFileLocator(destination, staging)

    def is_committed(self) -> bool:
        """Returns whether this run's report, which is committed last, is at its target."""
        return self._destination.read_run_report(self._staging.run_id) is not None

    def read_own_journal(self) -> Journal | None:
        journal = self._destination.read_journal()
        return journal if journal and journal.run_id == self._staging.run_id else None

    def begin_commit(self, manifest: Manifest) -> list[DatasetFile]:
        """Writes the journal and returns the files to pass to `commit_file`."""
        SignalPoller(self._staging).check_running()
        if not self.read_own_journal():
            with suppress_if_done(self.read_own_journal):
                self._write_journal(manifest)
        journal = self.read_own_journal()
        # A process that stops the run reads the journal next, so one side sees the other's write.
        SignalPoller(self._staging).check_running()
        if not journal or not journal.new_files:
            raise self._locator.make_conflict_error()
        self._remove_marker(journal.new_files)
        return journal.new_files

    def _write_journal(self, manifest: Manifest) -> None:
        new_documents = dict.fromkeys(manifest.rejects) | manifest.documents
        existing = find_existing_output(self._destination, new_documents)
        warnings = back_up_schema(self._destination, manifest.documents[SCHEMA])
        documents = manifest.rejects | {
            name: self._staging.stage_bytes(text) for name, text in manifest.documents.items()
        }
        staged = self._storage.list_directory(self._staging.get_path())

        def describe_file(path: str, is_meta: bool, file: StagedFile) -> DatasetFile:
            name = get_basename(file.path)
            if not (info := staged.get(name)) or info.size != file.bytes:
                raise StorageError(f"staged file {file.path} is missing or changed", "run again")
            return DatasetFile(path, is_meta, file.bytes, file.checksum, info.identity, name)

        new = [describe_file(path, False, file) for path, file in manifest.shards.items()]
        new += [describe_file(path, True, file) for path, file in documents.items()]
        get_target = self._locator.get_target
        check_output_paths(self._storage, map(get_target, new))
        # Files that overwrite nothing go first: an object store has no backups for a rollback.
        old_targets = set(map(get_target, existing.files))
        targets = set(map(get_target, new))
        new.sort(key=lambda file: get_target(file) in old_targets)
        old = self._storage.map_requests(
            lambda file: self._back_up_file(file) if get_target(file) in targets else file,
            existing.files,
        )
        journal = Journal(
            self._staging.run_id,
            sorted({SUCCESS, *manifest.shards, *existing.listed_paths}),
            new,
            None if existing.is_unrecoverable else old,
            existing.has_success_marker,
            sorted({*documents, *existing.documents}),
            {
                **manifest.report,
                "warnings": manifest.report["warnings"] + warnings,
                "documents": {name: file.checksum for name, file in documents.items()},
            },
        )
        written = self._staging.stage_bytes(journal.to_json(), JOURNAL_DRAFT).path
        sources = map(self._locator.get_source, new)
        self._storage.sync_paths([*sources, written, self._staging.get_path()])
        if not self.read_own_journal():
            self._staging.lease.check_ownership()
            SignalPoller(self._staging).check_running()
            self._storage.move_file(written, join_path(self._meta, JOURNAL))

    def _back_up_file(self, file: DatasetFile) -> DatasetFile:
        """Hard-links a local `file`. Skips remote shards, to avoid copying the old dataset."""
        if not file.is_meta and not self._storage.is_local:
            return file
        backup = self._staging.generate_path("spare")
        self._storage.copy_file(self._locator.get_target(file), backup)
        return file._replace(staged_as=get_basename(backup))

    def _remove_marker(self, files: list[DatasetFile]) -> None:
        self._storage.sync_paths([self._meta, self._staging.parent])
        self._storage.delete_files([join_path(self._output, SUCCESS)])
        self._storage.sync_paths([self._output])
        for directory in self._locator.get_directories(files):
            self._storage.make_directory(directory)

    def commit_file(self, file: DatasetFile) -> None:
        source = self._locator.get_source(file)
        with suppress_if_done(
            lambda: not self._storage.stat_path(source) and self._locator.is_at_target(file)
        ):
            self._storage.move_file(source, self._locator.get_target(file))

    def finish_commit(self) -> None:
        """Completes the commit. Requires that `commit_file` has moved every file."""
        journal = self.read_own_journal()
        with suppress_if_done(lambda: self.is_committed() and not self.read_own_journal()):
            if not journal or not journal.new_files or not journal.report:
                raise self._locator.make_conflict_error()
            existing_paths = self._locator.check_listing(journal.new_files, journal)
            if not self.is_committed():
                with suppress_if_done(self.is_committed):
                    self._delete_old_dataset(journal.new_files, journal, existing_paths)
                    self._commit_report(journal.report)
            self._finalize_output(journal.new_files, write_marker=True)

    def _delete_old_dataset(
        self, new: list[DatasetFile], journal: Journal, existing_paths: set[str]
    ) -> None:
        self._storage.sync_paths(self._locator.get_directories(new))
        self._delete_other_files(new, journal, existing_paths)
        clear_failure(self._destination)
        if self._storage.is_local:
            # Unlinking changes a file's version, so it must precede recording the versions.
            staged = (file for file in (*new, *(journal.old_files or ())) if file.staged_as)
            self._storage.delete_files(map(self._locator.get_source, staged))
            for stopped_run in self._staging.list_stopped_runs():
                stopped_run.delete_directory()

    def _commit_report(self, report: Report) -> None:
        paths = [shard["path"] for shard in report["shards"]]
        entries = self._destination.list_output(paths)
        if entries.keys() != set(paths):
            raise self._locator.make_conflict_error()
        text = dump_report({**report, "shard_versions": [entries[path].version for path in paths]})
        staged = self._staging.stage_bytes(text).path
        self._storage.sync_paths([staged])
        self._storage.move_file(staged, join_path(self._meta, REPORT))

    def recover_own_commit(self) -> None:
        """Calls `recover_commit`, unless another run holds the lease and does the recovery."""
        if not self._staging.lease.is_held_elsewhere():
            self.recover_commit()

    def recover_commit(self) -> None:
        """Rolls this run's unfinished commit, if any, forward or back.

        If files were removed and neither dataset is complete, keeps the journal, whose file list
        lets the next run replace the remaining files.
        """
        failure: Exception | None = None
        # A rollback deletes new files, so it comes last.
        for action in (self._roll_forward,) * _MAX_ATTEMPTS + (self._roll_back,) * _MAX_ATTEMPTS:
            try:
                if (journal := self.read_own_journal()) is None:
                    return
                self._staging.stop_run()
                self._locator.reject_unmanaged_files(journal)
                if action(journal):
                    return
            except (OSError, StorageError) as error:
                failure = failure or error
        if failure:
            is_permanent = isinstance(failure, PermanentRequestError | AccessError)
            cause = failure.message if isinstance(failure, TfrecastError) else failure
            raise (AccessError if is_permanent else StorageError)(
                f"{self._output} is left without {SUCCESS}: {cause}",
                f"a complete dataset is safe in it and {self._staging.parent}, so delete neither;"
                " fix the cause and run again, which first restores that dataset",
            ) from failure

    def _roll_forward(self, journal: Journal) -> bool:
        if journal.new_files is None:
            return False
        if (pending := self._locator.list_pending_files(journal.new_files)) is None:
            return False
        if not self.is_committed():
            # Earlier releases wrote the journal without checking its paths.
            if any(map(self._storage.find_path_error, map(self._locator.get_target, pending))):
                return False
            self._storage.make_directory(self._staging.get_path())
            self._remove_marker(journal.new_files)
            self._storage.map_requests(self.commit_file, pending)
        self.finish_commit()
        return True

    def _roll_back(self, journal: Journal) -> bool:
        if journal.old_files is None or self.is_committed():
            return False
        if (pending := self._locator.list_pending_files(journal.old_files)) is None:
            return False
        self._remove_marker(journal.old_files)
        # Delete the new files first, since they may have filled the disk.
        existing_paths = set(self._destination.list_output(journal.managed_paths))
        self._delete_other_files(journal.old_files, journal, existing_paths)
        self._storage.delete_files(map(self._locator.get_target, pending))
        self._storage.map_requests(self.commit_file, pending)
        self._locator.check_listing(journal.old_files, journal)
        self._finalize_output(journal.old_files, write_marker=journal.had_success_marker)
        return True

    def _delete_other_files(
        self, files: list[DatasetFile], journal: Journal, existing_paths: set[str]
    ) -> None:
        # Storage that refused to create a path also refuses to delete it.
        managed_paths = existing_paths.intersection(journal.managed_paths)
        written = {join_path(self._output, path) for path in managed_paths}
        written |= {join_path(self._meta, name) for name in journal.documents}
        retained = {*map(self._locator.get_target, files), join_path(self._output, SUCCESS)}
        self._storage.delete_files(written - retained)
        ancestors = map(self._destination.get_directory, list_ancestors(journal.managed_paths))
        directories = {*ancestors, join_path(self._meta, REJECTS)}
        for directory in sorted(directories - self._locator.get_directories(files), reverse=True):
            self._storage.remove_empty_directory(directory)

    def _finalize_output(self, files: list[DatasetFile], write_marker: bool) -> None:
        # A slower attempt at `begin_commit` then stops before it removes the marker.
        self._staging.stop_run()
        self._storage.sync_paths(self._locator.get_directories(files))
        if write_marker:
            marker = join_path(self._output, SUCCESS)
            self._storage.write_bytes(marker, b"")
            self._storage.sync_paths([marker, self._output])
        self._storage.delete_files([join_path(self._meta, JOURNAL)])
        with suppress(OSError):
            self._staging.delete_directory()
        self._storage.remove_empty_directory(self._staging.parent)
