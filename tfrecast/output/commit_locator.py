"""Read-only checks of whether a journal's files are staged, at their targets, or missing."""

from collections import defaultdict

from tfrecast.errors import StorageError, UsageError
from tfrecast.output.destination import Destination, make_unmanaged_error
from tfrecast.output.journal import DatasetFile, Journal
from tfrecast.output.names import SUCCESS, list_ancestors
from tfrecast.output.staging import StagingDirectory
from tfrecast.storage.base import FileInfo, join_path
from tfrecast.storage.checksum import compute_checksum


class CommitFileLocator:
    def __init__(self, destination: Destination, staging: StagingDirectory) -> None:
        self._destination, self._staging = destination, staging
        self._storage = destination.storage
        self._output, self._meta = destination.output, destination.meta

    def get_source(self, file: DatasetFile) -> str:
        return self._staging.get_path(str(file.staged_as))

    def get_target(self, file: DatasetFile) -> str:
        return join_path(self._meta if file.is_meta else self._output, file.path)

    def get_directories(self, files: list[DatasetFile]) -> set[str]:
        output_directories = list_ancestors(file.path for file in files if not file.is_meta)
        meta_directories = list_ancestors(file.path for file in files if file.is_meta) - {""}
        return {
            self._meta,
            *(join_path(self._meta, f) for f in meta_directories),
            *map(self._destination.get_directory, output_directories),
        }

    def list_pending_files(self, files: list[DatasetFile]) -> list[DatasetFile] | None:
        """Returns the `files` that are still staged, or None if any file is missing."""
        staged_names = self._storage.list_directory(self._staging.get_path())
        moved = [file for file in files if file.staged_as not in staged_names]
        is_complete = all(self._storage.map_requests(self.is_at_target, moved))
        return [file for file in files if file.staged_as in staged_names] if is_complete else None

    def is_at_target(self, file: DatasetFile) -> bool:
        info = self._storage.stat_path(self.get_target(file))
        if not info or info.is_directory or info.size != file.bytes:
            return False
        if not file.checksum or (file.identity and file.identity == info.identity):
            return True
        return compute_checksum(self._storage, self.get_target(file)) == file.checksum

    def check_listing(self, files: list[DatasetFile], journal: Journal) -> set[str]:
        """Returns the relative paths that exist in the output."""
        entries = self._destination.list_output(journal.managed_paths)
        if unmanaged := sorted(entries.keys() - set(journal.managed_paths)):
            hint = "move them and run again, which first finishes publishing"
            raise make_unmanaged_error(self._output, unmanaged, hint)
        sizes = {path: entry.size for path, entry in entries.items()}
        if any(sizes.get(file.path) != file.bytes for file in files if not file.is_meta):
            raise self.make_conflict_error()
        return set(entries)

    def reject_unmanaged_files(self, journal: Journal) -> None:
        """Raises `UsageError` if recovery would replace a file that belongs to neither dataset."""
        entries = self._destination.list_output(journal.managed_paths)
        entries.pop(SUCCESS, None)
        paths = {join_path(self._output, path): entry for path, entry in entries.items()}
        for name in journal.documents:
            if entry := self._storage.stat_path(join_path(self._meta, name)):
                paths[join_path(self._meta, name)] = entry
        versions = defaultdict(list)
        for file in (*(journal.new_files or ()), *(journal.old_files or ())):
            versions[self.get_target(file)].append(file)
        # Files left by an earlier, unrecoverable commit are known only by name.
        names = (*journal.managed_paths, *journal.documents) if journal.old_files is None else ()
        roots = self._output, self._meta
        known_by_name = {join_path(root, path) for path in names for root in roots}

        def is_managed(path: str) -> bool:
            if path in known_by_name or any(map(self.is_at_target, versions[path])):
                return True
            return any(self._is_partial_copy(file, paths[path]) for file in versions[path])

        results = zip(paths, self._storage.map_requests(is_managed, paths), strict=True)
        if unmanaged := sorted(path for path, is_known in results if not is_known):
            raise UsageError(
                f"the publishing of {self._output} is unfinished, and another process"
                f" has since written {', '.join(unmanaged[:3])}",
                "move those files and run again; or to keep the output unchanged, write elsewhere",
            )

    def _is_partial_copy(self, file: DatasetFile, info: FileInfo) -> bool:
        """Returns whether the target, described by `info`, is a truncated copy of `file`."""
        source = self.get_source(file)
        if info.is_directory or info.size >= file.bytes or not self._storage.stat_path(source):
            return False
        prefix_checksum = compute_checksum(self._storage, source, info.size)
        return compute_checksum(self._storage, self.get_target(file)) == prefix_checksum

    def make_conflict_error(self) -> StorageError:
        message = f"{self._output} changed while it was being published"
        return StorageError(message, "let one job at a time write there, and run again")
