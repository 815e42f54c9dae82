"""Expands `--input` to a sorted list of files."""

import glob
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache
from itertools import filterfalse, groupby
from typing import NamedTuple

from tfrecast.errors import DataError, UsageError
from tfrecast.readers.ignored_files import has_data, is_temporary, is_writer_metadata, shares_marker
from tfrecast.readers.partition_keys import (
    PartitionKeys,
    is_partition_directory,
    parse_partition_keys,
)
from tfrecast.readers.patterns import expand_braces, expand_shard_count
from tfrecast.readers.shard_sets import check_shard_sets
from tfrecast.readers.sidecars import find_sidecars
from tfrecast.readers.split_names import infer_directory_splits, infer_file_splits, qualify_splits
from tfrecast.readers.table_formats import reject_tables
from tfrecast.storage.base import FileInfo, Storage, get_basename, get_scheme, join_path
from tfrecast.storage.registry import StorageRegistry

_HIDDEN_PREFIXES = ("_", ".")
# Above this many names in a directory, one listing is cheaper than a request for each.
_LISTING_THRESHOLD = 16
# Equivalent to `*`, but not a valid file name.
_ANY_NAME = "[!/]*"
# Starts a glob, alternatives or a shard count.
_PATTERN_CHARACTER = re.compile(r"[*?[{@]")


@dataclass(frozen=True)
class OutputCommit:
    """The metadata files that show whether an output of tfrecast is being replaced."""

    report_path: str
    journal_path: str
    # Cache keys hash the repr, and a rebuild must not invalidate the shards that it kept.
    report_version: str = field(repr=False)


class DeclaredSplit(NamedTuple):
    """What dataset_info.json states about a split whose shards have no record counts."""

    directory: str
    name: str
    shard_count: int
    record_count: int | None


class InputFile(NamedTuple):
    path: str
    size: int
    # A modification time or an object's tag, which changes if the file is rewritten.
    version: str
    # Derived from `path`.
    split: str | None = None
    partition_keys: PartitionKeys = ()
    # The record count in the dataset's metadata.
    declared_records: int | None = None
    # Set if the file is a shard of an output of tfrecast.
    commit: OutputCommit | None = None
    # Set instead of `declared_records` if the metadata has no per-file counts.
    declared_split: DeclaredSplit | None = None

    @property
    def is_listed(self) -> bool:
        """Whether the dataset's metadata lists the file."""
        return self.declared_records is not None or self.declared_split is not None


class _UnderscoreFile(NamedTuple):
    entry: FileInfo
    root: str
    # A glob that matches the same files as the input does, and no underscore file.
    excluding_glob: str | None = None


# Returns the files that a directory's metadata lists, or None if it has no such metadata.
FileLister = Callable[[str], list[InputFile] | None]


def get_parent(path: str) -> str:
    return path.rpartition("/")[0] or "/"


class InputFinder:
    """Caches directory listings, so only a new instance observes later changes in storage."""

    def __init__(self, stores: StorageRegistry) -> None:
        self._get_storage = get_storage = stores.get_storage
        self.list_directory = cache(lambda path: get_storage(path).list_directory(path))
        self._resolve_path = cache(lambda path: get_storage(path).resolve_path(path))
        # The directories whose files are all read.
        self.directories: list[str] = []
        # The subset of `directories` that `--input` names literally.
        self.datasets: list[str] = []
        # The paths that directories and globs exclude, such as sidecar files.
        self.skipped: set[str] = set()
        self._globs: list[list[str]] = []
        # The directories that a glob or a directory in `--input` has listed.
        self._traversed: set[str] = set()
        # By path, the splits that come from file names.
        self._file_name_splits: dict[str, str] = {}
        # By path, the files that only a leading underscore excluded.
        self._underscore_files: dict[str, _UnderscoreFile] = {}

    def find_files(
        self, patterns: tuple[str, ...], list_files: FileLister = lambda directory: None
    ) -> list[InputFile]:
        """`patterns` are absolute. A pattern that is an existing path is not expanded as a glob."""
        unique: dict[object, InputFile] = {}
        entries = dict(zip(patterns, self._stat_paths(patterns), strict=True))
        _reject_temporary_files({path: entry for path, entry in entries.items() if entry})
        for pattern, entry in entries.items():
            root = pattern if entry else self._get_literal_prefix(pattern)
            for file in self._expand_pattern(pattern, entry, root, list_files):
                # Two links to one file are two shards: caches store equal shards that way.
                location = self._resolve_path(get_parent(file.path)), get_basename(file.path)
                unique.setdefault((location, file.split, file.partition_keys), file)
        files = {file.path: file for file in reversed(unique.values())}
        self.skipped.difference_update(files)
        self._reject_tables(files)
        self._reject_underscore_data(files)
        splits = {file.split for path, file in files.items() if path not in self._file_name_splits}
        qualified = qualify_splits(self._file_name_splits, set(filter(None, splits)))
        for path in qualified.keys() & files.keys():
            files[path] = files[path]._replace(split=qualified[path])
        return sorted(files.values())

    def check_completeness(
        self, patterns: tuple[str, ...], inputs: list[InputFile], allow_missing: bool = False
    ) -> list[str]:
        """Raises `DataError` for missing shards. Returns a warning for each partially read set."""
        paths = [file.path for file in inputs]
        if len(paths) == 1 and set(patterns) == set(paths):
            # A single file is the user's choice, or the only match of a shell's glob.
            return check_shard_sets(paths, lambda directory: (), allow_missing=True)
        return check_shard_sets(paths, self.list_directory, allow_missing)

    def is_glob_match(self, path: str) -> bool:
        """Returns whether a previously expanded glob would match `path` if it existed."""
        return any(_is_path_match(path.split("/"), parts) for parts in self._globs)

    def refresh_files(self, inputs: list[InputFile]) -> list[InputFile]:
        """Returns `inputs` with current sizes and versions, without the deleted files."""
        paths = tuple(file.path for file in inputs)
        entries = zip(inputs, self._stat_paths(paths), strict=True)
        return [file._replace(size=e.size, version=e.version) for file, e in entries if e]

    def _reject_tables(self, paths: Iterable[str]) -> None:
        for _, group in groupby(sorted(paths), get_scheme):
            storage_paths = list(group)
            storage = self._get_storage(storage_paths[0])
            reject_tables(storage_paths, storage, self.list_directory, self._traversed.__contains__)

    def _reject_underscore_data(self, files: dict[str, InputFile]) -> None:
        for path, (entry, root, excluding_glob) in sorted(self._underscore_files.items()):
            if path in files or not has_data(path, entry, self._get_storage(path)):
                continue
            to_read, to_exclude = "remove the _ from its name", "replace the _ with a dot"
            # A glob would merge the splits.
            if not any(file.split for file in files.values()):
                including = path
                if parse_partition_keys(root, get_parent(path)):
                    including = join_path(root, "**", glob.escape(get_basename(path)))
                to_read += f" or add '{including}' to --input"
                to_exclude += f" or use '{excluding_glob}'" if excluding_glob else ""
            raise UsageError(
                f"{path} contains data, but directories and globs skip names that start with _",
                f"to read it, {to_read}; to exclude it, {to_exclude}",
            )

    def _record_listing(self, directory: str, part: str, root: str, excluding: str | None) -> None:
        """Records the underscore files in `directory` that `part` would otherwise match."""
        self._traversed.add(directory)
        self.skipped |= self._list_underscore_directories([directory], part)
        for name, entry in self.list_directory(directory).items():
            if not entry.is_directory and _is_underscore_match(name, part):
                path = join_path(directory, name)
                self._underscore_files[path] = _UnderscoreFile(entry, root, excluding)

    def _list_underscore_directories(self, directories: list[str], part: str) -> set[str]:
        return {
            join_path(directory, name)
            for directory in directories
            for name, entry in self.list_directory(directory).items()
            if entry.is_directory and _is_underscore_match(name, part)
        }

    def _stat_paths(self, paths: tuple[str, ...]) -> list[FileInfo | None]:
        storage, parents = self._get_storage(paths[0]), set(map(get_parent, paths))
        if len(paths) > _LISTING_THRESHOLD * len(parents):
            storage.map_requests(self.list_directory, parents)
            return [self.list_directory(get_parent(path)).get(get_basename(path)) for path in paths]
        return storage.map_requests(lambda path: self._get_storage(path).stat_path(path), paths)

    def _expand_pattern(
        self, pattern: str, entry: FileInfo | None, root: str, list_files: FileLister
    ) -> list[InputFile]:
        """Partition keys are parsed from the directories below `root`."""
        if entry and not entry.is_directory:
            return _make_input_files({pattern: entry}, root)
        if entry:
            self.directories.append(pattern)
            self.datasets.append(pattern)
            files = list_files(pattern)
            return self._list_dataset(pattern, root) if files is None else files
        start = self._get_literal_prefix(pattern)
        suffix = pattern[len(start) :]
        if matches := self._expand_glob(start, suffix, root):
            return self._exclude_sidecars(self._collect_files(matches, root), pattern)
        alternatives = tuple(start + alternative for alternative in expand_braces(suffix))
        if alternatives == (pattern,):
            matches = self._expand_glob(start, expand_shard_count(suffix), root)
            return self._exclude_sidecars(self._collect_files(matches, root), pattern)
        entries = zip(alternatives, self._stat_paths(alternatives), strict=True)
        return [file for pair in entries for file in self._expand_pattern(*pair, root, list_files)]

    def _list_dataset(self, directory: str, root: str) -> list[InputFile]:
        """Returns the files of a directory that `--input` names literally, with their splits."""
        entries = self.list_visible_entries(directory)
        excluding = join_path(directory, "**", "[!_]*")
        self._record_listing(directory, _ANY_NAME, root, excluding)
        subdirectories = _get_subdirectory_names(entries)
        directory_splits = infer_directory_splits(directory, subdirectories, self.list_directory)
        if not directory_splits:
            files = self._collect_files({directory: FileInfo(True)}, root, excluding)
            files = self._exclude_sidecars(files, directory)
            splits = infer_file_splits([file.path for file in files])
            if len(set(qualify_splits(splits).values())) < 2:
                return files
            self._file_name_splits |= splits
            return [file._replace(split=splits.get(file.path)) for file in files]
        files = _make_input_files(entries, root)
        for name, split in directory_splits.items():
            split_directory = join_path(directory, name)
            if not (split_files := self._collect_files({split_directory: FileInfo(True)}, root)):
                raise _make_no_input_error(split_directory)
            files += [file._replace(split=split) for file in split_files]
        return self._exclude_sidecars(files, directory)

    def _exclude_sidecars(self, files: list[InputFile], pattern: str) -> list[InputFile]:
        if not files:
            raise _make_no_input_error(pattern)
        sidecars = find_sidecars([file.path for file in files], self._get_storage(pattern))
        # If only sidecar files match, they are the intended input, and the reader diagnoses them.
        if len(sidecars) == len(files):
            return files
        self.skipped |= sidecars
        return [file for file in files if file.path not in sidecars]

    def _get_literal_prefix(self, pattern: str) -> str:
        """Returns the leading components of `pattern` that have no wildcard or that exist."""
        storage, parts = self._get_storage(pattern), pattern.split("/")
        part_count = 3 if get_scheme(pattern) else 1
        while part_count < len(parts) and (
            not _PATTERN_CHARACTER.search(parts[part_count])
            or storage.stat_path("/".join(parts[: part_count + 1]))
        ):
            part_count += 1
        return "/".join(parts[:part_count])

    def _expand_glob(self, start: str, suffix: str, root: str) -> dict[str, FileInfo]:
        if not suffix:
            return {}
        storage, parts = self._get_storage(start + suffix), suffix.split("/")[1:]
        matches = {start or "/": FileInfo(True)}
        parts += [_ANY_NAME] * (parts[-1] == "**")
        self._globs.append([*map(glob.escape, start.split("/")), *parts])
        file_part = parts[-1].replace(_ANY_NAME, "*")
        excluding = None
        if file_part.startswith("*"):
            excluding = "/".join([start, *parts[:-1], f"[!_]{file_part}"])
        for index, part in enumerate(parts):
            directories = [path for path, entry in matches.items() if entry.is_directory]
            if part == "**":
                descendants = self._list_descendants(directories, storage)
                matches = dict.fromkeys(descendants, FileInfo(True))
                continue
            listings = storage.map_requests(self.list_directory, directories)
            matches = {
                join_path(directory, name): entries[name]
                for directory, entries in zip(directories, listings, strict=True)
                for name in _match_entries(entries, part)
            }
            self._traversed.update(directories)
            self.skipped |= self._list_underscore_directories(directories, part)
            for directory in directories if index == len(parts) - 1 else ():
                self._record_listing(directory, part, root, excluding)
        if "**" in parts:
            return {path: entry for path, entry in matches.items() if not entry.is_directory}
        return matches

    def _list_descendants(self, directories: list[str], storage: Storage) -> list[str]:
        visited: dict[str, str] = {}
        while directories:
            # Skips visited directories, since a link to an ancestor is a cycle.
            level = [d for d in directories if visited.setdefault(self._resolve_path(d), d) is d]
            listings = storage.map_requests(self.list_visible_entries, level)
            directories = [p for entries in listings for p in entries if entries[p].is_directory]
            self._traversed.update(level)
            self.skipped |= self._list_underscore_directories(level, _ANY_NAME)
        return list(visited.values())

    def _collect_files(
        self, matches: dict[str, FileInfo], root: str, excluding: str | None = None
    ) -> list[InputFile]:
        """Returns the files in `matches`, in its directories, and in key=value subdirectories."""
        files: list[InputFile] = []
        storage = self._get_storage(root or "/")
        while matches:
            files += _make_input_files(matches, root)
            directories = [path for path, entry in matches.items() if entry.is_directory]
            self.directories += directories
            matches = {}
            for directory in directories:
                # Raises for a duplicate key, which also ends a cycle of links.
                parse_partition_keys(root, directory)
            listings = storage.map_requests(self.list_visible_entries, directories)
            for directory, entries in zip(directories, listings, strict=True):
                self._record_listing(directory, _ANY_NAME, root, excluding)
                self._reject_subdirectories(directory, entries)
                matches |= entries
        return files

    def _reject_subdirectories(self, directory: str, entries: dict[str, FileInfo]) -> None:
        others = list(filterfalse(is_partition_directory, _get_subdirectory_names(entries)))
        if not others:
            return
        # Neither hint works inside a table or in its parent directory.
        self._reject_tables(join_path(directory, name, "*.parquet") for name in others[:5])
        hint = f"name one, such as '{join_path(directory, others[0])}'"
        # A glob would merge splits.
        if not infer_file_splits(others):
            hint += f", or, if they are parts of one dataset, use '{join_path(directory, '**')}'"
        message = f"has subdirectories ({', '.join(others[:5])}), which may be different datasets"
        raise UsageError(f"{directory} {message}", hint)

    def list_visible_entries(self, directory: str) -> dict[str, FileInfo]:
        """Returns the entries of `directory` that are neither hidden nor temporary, by path."""
        entries = self.list_directory(directory)
        names = _match_entries(entries, _ANY_NAME)
        return {join_path(directory, name): entries[name] for name in names}


def _make_input_files(entries: dict[str, FileInfo], root: str) -> list[InputFile]:
    return [
        InputFile(path, e.size, e.version, None, parse_partition_keys(root, get_parent(path)))
        for path, e in entries.items()
        if not e.is_directory
    ]


def _get_subdirectory_names(entries: dict[str, FileInfo]) -> list[str]:
    return sorted(get_basename(path) for path, entry in entries.items() if entry.is_directory)


def _make_no_input_error(pattern: str) -> DataError:
    skipped = "writers' temporary files, and names that start with _ or ."
    hint = f"check the path; directories and globs skip {skipped}"
    return DataError("no input file matches", hint, "no_input", file=pattern)


def _reject_temporary_files(entries: dict[str, FileInfo]) -> None:
    """Raises `UsageError` for temporary files among others: a shell's glob does not skip them."""
    in_temporary = cache(lambda path: any(is_temporary(name, True) for name in path.split("/")))
    temporary = [
        path
        for path, entry in entries.items()
        if is_temporary(get_basename(path), entry.is_directory) or in_temporary(get_parent(path))
    ]
    if 0 < len(temporary) < len(entries):
        raise UsageError(
            f"{temporary[0]} was left unfinished by its writer, and may repeat other files' rows",
            "put the glob in quotes, so that such files are skipped; to read this one, rename it",
        )


def _match_entries(entries: dict[str, FileInfo], part: str) -> list[str]:
    if part in entries:
        return [part]
    return [
        name
        for name, entry in entries.items()
        if _is_name_match(name, part)
        and (not is_temporary(name, entry.is_directory) or shares_marker(part, name))
    ]


def _is_name_match(name: str, part: str) -> bool:
    # As in Spark, a partition key may start with an underscore.
    is_hidden = name.startswith(".") or (name.startswith("_") and not is_partition_directory(name))
    is_visible = part.startswith(_HIDDEN_PREFIXES) or not is_hidden
    return name == part or (is_visible and fnmatchcase(name, part))


def _is_underscore_match(name: str, part: str) -> bool:
    """Returns whether only its leading underscore keeps `name` from matching `part`."""
    if not name.startswith("_") or not fnmatchcase(name, part):
        return False
    return not (_is_name_match(name, part) or is_writer_metadata(name) or is_temporary(name, False))


def _is_path_match(names: list[str], parts: list[str]) -> bool:
    if not names or not parts:
        return not names and not parts
    if parts[0] == "**":
        return _is_path_match(names, parts[1:]) or (
            _is_name_match(names[0], "*") and _is_path_match(names[1:], parts)
        )
    return _is_name_match(names[0], parts[0]) and _is_path_match(names[1:], parts[1:])
