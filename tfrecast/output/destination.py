"""An output directory with its meta directory, and read access to their contents."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count, takewhile

from tfrecast.errors import UsageError
from tfrecast.formatting import format_list
from tfrecast.output.journal import Journal
from tfrecast.output.names import (
    JOURNAL,
    REJECTS,
    REJECTS_FILE,
    REPORT,
    SCHEMA,
    STAGING,
    format_rejects_path,
    list_ancestors,
    resolve_meta_directory,
)
from tfrecast.output.report import Report, parse_report
from tfrecast.output.staging import StagingDirectory
from tfrecast.schema.schema import Schema
from tfrecast.storage.base import FileInfo, Storage, join_path
from tfrecast.storage.registry import StorageRegistry

META_DIR_HINT = "pass a --meta_dir of its own"


def make_unmanaged_error(directory: str, names: list[str], hint: str) -> UsageError:
    listing = format_list(names, 3)
    return UsageError(f"{directory} holds files that tfrecast did not write: {listing}", hint)


@dataclass(frozen=True)
class Destination:
    stores: StorageRegistry
    output: str
    meta: str
    # The path and identity of each shard verified as unchanged, so that it is read only once.
    verified: set[tuple[str, str]] = field(default_factory=set, compare=False)

    @staticmethod
    def from_paths(stores: StorageRegistry, output: str, meta_dir: str | None) -> Destination:
        return Destination(stores, output, resolve_meta_directory(output, meta_dir))

    @property
    def storage(self) -> Storage:
        return self.stores.get_storage(self.output)

    def make_staging(self) -> StagingDirectory:
        return StagingDirectory(self.stores, join_path(self.meta, STAGING))

    def list_output(self, expected: Iterable[str]) -> dict[str, FileInfo]:
        """Returns the output's entries by relative path. Lists only ancestors of `expected`."""
        ancestors, level = list_ancestors(expected), [""]
        files: dict[str, FileInfo] = {}
        while level:
            directories = map(self.get_directory, level)
            listings = self.storage.map_requests(self.storage.list_directory, directories)
            entries = {
                f"{subdirectory}/{name}" if subdirectory else name: entry
                for subdirectory, children in zip(level, listings, strict=True)
                for name, entry in children.items()
            }
            level = [path for path, e in entries.items() if e.is_directory and path in ancestors]
            files |= {path: entries[path] for path in entries.keys() - set(level)}
        return files

    def get_directory(self, relative_path: str) -> str:
        return join_path(self.output, relative_path) if relative_path else self.output

    def read_meta_file(self, *names: str) -> bytes | None:
        """Returns the contents of a file in the meta directory, or None if it is missing."""
        path = join_path(self.meta, *names)
        if self.storage.has_conditional_writes:
            # One request; `stat_path` followed by `read_bytes` takes three.
            stored = self.storage.read_with_version(path)
            return stored.content if stored else None
        info = self.storage.stat_path(path)
        try:
            return bytes(self.storage.read_bytes(path)) if info and not info.is_directory else None
        except FileNotFoundError:
            # Another attempt at the same task has just removed it.
            return None

    def list_rejects(self, *subdirectory: str) -> dict[str, FileInfo]:
        """Returns the reject files, by path relative to the meta directory's `subdirectory`."""
        entries = self.storage.list_directory(join_path(self.meta, *subdirectory, REJECTS))
        names = filter(REJECTS_FILE.fullmatch, entries)
        return {join_path(REJECTS, name): entries[name] for name in names}

    def list_documents(self, report: Report, *subdirectory: str) -> set[str]:
        """Returns the meta files that belong to `report`, including reject files."""
        if "documents" in report:
            return set(report["documents"])
        # A report that lists none has a schema, and any rejects numbered from 0.
        files = self.list_rejects(*subdirectory) if report.get("records_rejected") else {}
        reject_paths = (f"{format_rejects_path(index)}.parquet" for index in count())
        return {*(() if subdirectory else [SCHEMA]), *takewhile(files.__contains__, reject_paths)}

    def is_output_path(self, path: str) -> bool:
        return self.storage.resolve_path(path) == self.storage.resolve_path(self.output)

    def is_relocatable(self, report: Report) -> bool:
        """Default names may be copied or moved as a pair; an explicit `meta_dir` may be shared."""
        return self.meta == self.output + ".meta" and report["options"].get("meta_dir") != self.meta

    def read_report(self, *subdirectory: str) -> Report | None:
        text = self.read_meta_file(*subdirectory, REPORT) or b""
        return parse_report(text, join_path(self.meta, *subdirectory, REPORT))

    def read_run_report(self, run_id: str, *subdirectory: str) -> Report | None:
        report = self.read_report(*subdirectory)
        return report if report and report["run_id"] == run_id else None

    def read_journal(self) -> Journal | None:
        text = self.read_meta_file(JOURNAL)
        try:
            return None if text is None else Journal.from_json(text)
        except ValueError, TypeError, RecursionError:
            raise make_unmanaged_error(self.meta, [JOURNAL], META_DIR_HINT) from None

    def read_schema(self) -> Schema | None:
        text = self.read_meta_file(SCHEMA) if self.storage.list_directory(self.output) else None
        return None if text is None else Schema.parse(text, join_path(self.meta, SCHEMA))
