"""Lists the input files of TFDS directories: the shards in dataset_info.json."""

from dataclasses import dataclass, field

from tfrecast.errors import DataError
from tfrecast.formatting import format_count
from tfrecast.readers.discovery import DeclaredSplit, InputFile, InputFinder
from tfrecast.readers.partition_keys import is_partition_directory
from tfrecast.readers.sidecars import find_sidecars
from tfrecast.readers.tfds import DATASET_INFO, TfdsDirectory, find_tfds
from tfrecast.storage.base import get_basename
from tfrecast.storage.registry import StorageRegistry

_MAX_LISTED_FILES = 3


@dataclass
class TfdsShardFinder:
    stores: StorageRegistry
    finder: InputFinder
    directories: list[TfdsDirectory] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def list_shards(self, directory: str) -> list[InputFile] | None:
        """Returns None if `directory` has no TFDS dataset. A missing shard has no version."""
        entries = self.finder.list_directory(directory)
        subdirectories = (name for name, entry in entries.items() if entry.is_directory)
        if DATASET_INFO not in entries and all(map(is_partition_directory, subdirectories)):
            return None
        if (dataset := find_tfds(self.stores, directory)) is None:
            return None
        self.directories.append(dataset)
        listed = []
        for split, shards in dataset.splits.items():
            record_count = dataset.record_counts[split]
            total = DeclaredSplit(dataset.directory, split, len(shards), record_count)
            declared = total if None in shards.values() else None
            listed += [
                InputFile(path, 0, "", split, declared_records=count, declared_split=declared)
                for path, count in shards.items()
            ]
        stored = {file.path: file for file in self.finder.refresh_files(listed)}
        self._skip_unlisted_files(dataset.directory, set(stored))
        return [stored.get(file.path, file) for file in listed]

    def _skip_unlisted_files(self, directory: str, shards: set[str]) -> None:
        entries = self.finder.list_visible_entries(directory)
        others = {path for path, entry in entries.items() if not entry.is_directory} - shards
        self.finder.skipped |= others
        if unknown := others - find_sidecars(others | shards, self.stores.get_storage(directory)):
            self.warnings.append(
                f"skipped {format_count(len(unknown), 'file')} that {DATASET_INFO} does not list:"
                f" {_format_names(sorted(unknown))}"
            )

    def drop_missing_shards(self, files: list[InputFile], allow_missing: bool) -> list[InputFile]:
        missing = [f.path for f in files if f.is_listed and not f.version]
        if not missing:
            return files
        shard_count = sum(file.is_listed for file in files)
        message = (
            f"{len(missing):,} of the {format_count(shard_count, 'shard')} in {DATASET_INFO}"
            f" are missing: {_format_names(missing)}"
        )
        if not allow_missing or len(missing) == len(files):
            hint = "restore them, or read another split with --input_split"
            if len(missing) < len(files):
                hint += ", or accept the gaps with --allow_missing_shards"
            raise DataError(message, hint, "missing_shards", file=self.directories[0].directory)
        self.warnings.append(message)
        return [file for file in files if not file.is_listed or file.version]


def _format_names(paths: list[str]) -> str:
    ellipsis = ", ..." if len(paths) > _MAX_LISTED_FILES else ""
    return ", ".join(map(get_basename, paths[:_MAX_LISTED_FILES])) + ellipsis
