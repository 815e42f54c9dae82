"""Finds the results that earlier runs left for this run's source bundles, and saves new ones."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from tfrecast.conversion.cache_index import META_PREFIX, OUTPUT_PREFIX, CacheEntry, CacheIndex
from tfrecast.conversion.digests import compute_digest
from tfrecast.output.destination import Destination
from tfrecast.output.existing_output import find_existing_output
from tfrecast.output.staging import StagedFile, StagingDirectory
from tfrecast.readers.bundles import SourceBundle, group_files
from tfrecast.readers.discovery import InputFile
from tfrecast.sizes import Sizes
from tfrecast.storage.base import get_basename, join_path
from tfrecast.storage.checksum import compute_checksum


class CacheKeys(NamedTuple):
    """Each key is None if a file that it covers could have changed without a new version."""

    # For the staged result, which depends only on the bundle.
    staged: str | None
    # For the committed shards, which depend on every bundle of the group.
    committed: str | None


class CacheHit(NamedTuple):
    # With absolute paths.
    entry: CacheEntry
    # Otherwise a stopped run staged the files, and may not have synced them.
    is_committed: bool


@dataclass(frozen=True)
class ResultCache:
    destination: Destination
    staging: StagingDirectory
    code_digest: str
    processor_digest: str
    run_digest: str | None
    # Input files that could change without a new version.
    unversioned_paths: frozenset[str]
    # With `--rebuild`, results are saved but not looked up.
    is_write_only: bool
    # Groups the bundles that share shards. Without it, each bundle has shards of its own.
    group_sizes: Sizes | None = None

    def compute_keys(
        self, bundles: list[SourceBundle], inputs: list[InputFile]
    ) -> list[list[CacheKeys]]:
        """Returns one list for each bundle group."""
        files = {file.path: file for file in inputs}

        def compute_key(bundle: SourceBundle) -> str | None:
            if any(each.path in self.unversioned_paths for each in bundle.ranges):
                return None
            ranges = [(files[each.path], each) for each in bundle.ranges]
            return compute_digest(self.code_digest, self.processor_digest, ranges)

        groups = (list(map(compute_key, group)) for group in self._group_bundles(bundles, inputs))
        return [
            [
                CacheKeys(key, compute_digest(group, index) if all(group) else None)
                for index, key in enumerate(group)
            ]
            for group in groups
        ]

    def _group_bundles(
        self, bundles: list[SourceBundle], inputs: list[InputFile]
    ) -> list[list[SourceBundle]]:
        if not self.group_sizes:
            return [[bundle] for bundle in bundles]
        # The same ranks group files into bundles, so each group boundary is a bundle boundary.
        groups = group_files(inputs, self.group_sizes)
        indexes = {file.path: index for index, files in enumerate(groups) for file in files}
        return [list(group) for _, group in groupby(bundles, lambda b: indexes[b.ranges[0].path])]

    def find_hits(self, groups: list[list[CacheKeys]]) -> list[CacheHit | None]:
        """Returns one item for each bundle, and deletes the unusable files of stopped runs."""
        keys = [keys.staged for group in groups for keys in group]
        if not self.staging.is_running():
            # A late attempt at this stage must not delete anything.
            return [None] * len(keys)
        committed = {} if self.is_write_only else self._find_committed()
        hits: list[CacheHit | None] = []
        for group in groups:
            entries = [committed.get(str(each.committed)) for each in group]
            is_complete = all(entries)
            hits += [CacheHit(entry, True) if entry and is_complete else None for entry in entries]
        missing = {key for key, hit in zip(keys, hits, strict=True) if key and not hit}
        staged = dict(self._find_staged(set() if self.is_write_only else missing))
        return [hit or staged.get(str(key)) for key, hit in zip(keys, hits, strict=True)]

    def _find_committed(self) -> dict[str, CacheEntry]:
        """The entries of the output's index whose files all exist unmodified."""
        destination, index = self.destination, CacheIndex.from_destination(self.destination)
        if index is None or index[:2] != (self.code_digest, self.processor_digest):
            return {}
        existing = find_existing_output(destination, {})
        intact = {(META_PREFIX if f.is_meta else OUTPUT_PREFIX) + f.path: f for f in existing.files}

        def locate_file(file: StagedFile) -> StagedFile | None:
            if (actual := intact.get(file.path)) is None or actual.checksum != file.checksum:
                return None
            directory = destination.meta if actual.is_meta else destination.output
            path = join_path(directory, actual.path)
            # Shards have just been verified, but rejects only listed.
            if actual.is_meta and compute_checksum(destination.storage, path) != file.checksum:
                return None
            return file._replace(path=path)

        entries = {}
        for key, (pickled, files) in () if existing.is_unrecoverable else index.entries.items():
            if len(usable := list(filter(None, map(locate_file, files)))) == len(files):
                entries[key] = CacheEntry(pickled, usable)
        return entries

    def _find_staged(self, missing_keys: set[str]) -> Iterator[tuple[str, CacheHit]]:
        storage, journal = self.destination.storage, self.destination.read_journal()
        for stopped in self.staging.list_stopped_runs():
            if journal and journal.run_id == stopped.run_id:
                continue
            listing = storage.list_directory(stopped.get_path())
            sizes = {stopped.get_path(n): e.size for n, e in listing.items() if not e.is_directory}
            keys = sorted(missing_keys.intersection(stopped.list_checkpoints()))
            indexes = storage.map_requests(self._read_index, map(stopped.get_checkpoint_path, keys))
            used_paths = set()
            for key, index in zip(keys, indexes, strict=True):
                if not index or key not in index.entries:
                    continue
                pickled, files = index.entries[key]
                files = [f._replace(path=stopped.get_path(get_basename(f.path))) for f in files]
                if all(sizes.get(file.path) == file.bytes for file in files):
                    used_paths |= {stopped.get_checkpoint_path(key), *(file.path for file in files)}
                    missing_keys.remove(key)
                    yield key, CacheHit(CacheEntry(pickled, files), False)
            if used_paths:
                storage.delete_files(sizes.keys() - used_paths)
            else:
                stopped.delete_directory()

    def _read_index(self, path: str) -> CacheIndex | None:
        try:
            return CacheIndex.from_bytes(bytes(self.destination.storage.read_bytes(path)))
        except FileNotFoundError:
            # A concurrent attempt at this stage has deleted it.
            return None

    def restore_result(self, hit: CacheHit) -> object | None:
        """Copies the result's files to `staging`. Returns None if one is corrupt."""
        storage, files = self.destination.storage, hit.entry.files
        may_be_corrupt = storage.is_local and not hit.is_committed
        if may_be_corrupt and any(compute_checksum(storage, f.path) != f.checksum for f in files):
            return None
        copies = [file._replace(path=self.staging.generate_path("shard")) for file in files]
        pairs = zip(files, copies, strict=True)
        storage.map_requests(lambda pair: storage.copy_file(pair[0].path, pair[1].path), pairs)
        return hit.entry._replace(files=copies).load_result()

    def save_result(self, key: str, result: object) -> None:
        entries = {key: CacheEntry.from_result(result)}
        index = CacheIndex(self.code_digest, self.processor_digest, None, entries)
        self.staging.storage.write_bytes(self.staging.get_checkpoint_path(key), index.to_bytes())

    def build_index(
        self,
        results: Mapping[str, object],
        shards: Mapping[str, StagedFile],
        rejects: Mapping[str, StagedFile],
    ) -> CacheIndex:
        """The keys of `shards` and `rejects` are their relative paths after the commit."""
        paths = {file.path: OUTPUT_PREFIX + path for path, file in shards.items()}
        paths |= {file.path: META_PREFIX + path for path, file in rejects.items()}
        entries = {}
        for key, result in results.items():
            pickled, files = CacheEntry.from_result(result)
            entries[key] = CacheEntry(pickled, [f._replace(path=paths[f.path]) for f in files])
        return CacheIndex(self.code_digest, self.processor_digest, self.run_digest, entries)
