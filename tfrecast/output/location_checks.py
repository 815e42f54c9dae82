"""Rejects output paths that overlap the input or another output, or that storage cannot create."""

import contextlib
import os
from collections.abc import Iterable

from tfrecast.errors import UsageError
from tfrecast.options import SHARD_FILE
from tfrecast.output.destination import Destination
from tfrecast.output.names import FAILED, JOURNAL, META_ENTRY_NAMES, REPORT, SUCCESS, is_root
from tfrecast.readers.discovery import InputFile, InputFinder, get_parent
from tfrecast.storage.base import Storage, get_basename, join_path

# Exceeds the depth of any realistic tree of splits and partitions.
_MAX_TREE_DEPTH = 16


def check_output_location(
    destination: Destination, inputs: list[InputFile], finder: InputFinder, sample_shard: str
) -> None:
    """Raises `UsageError` for an invalid `destination`. `sample_shard` is a relative shard path."""
    storage = destination.storage
    longest_staged_path = destination.make_staging().generate_path("document")
    check_output_paths(storage, [join_path(destination.output, sample_shard), longest_staged_path])
    output, meta = storage.resolve_path(destination.output), storage.resolve_path(destination.meta)
    if _is_within(meta, output) or _is_within(output, meta):
        hint = "readers treat every file in --output as data, so use separate directories"
        raise UsageError("--meta_dir and --output are nested, one within the other", hint)
    input_paths = set(map(storage.resolve_path, {get_parent(file.path) for file in inputs}))
    input_paths |= {storage.resolve_path(file.path) for file in inputs if os.path.islink(file.path)}
    input_directories = list(map(storage.resolve_path, finder.directories))
    for name, resolved, sample_file in (
        (destination.output, output, join_path(destination.output, sample_shard)),
        (destination.meta, meta, join_path(destination.meta, REPORT)),
    ):
        info = storage.stat_path(name)
        if info and not info.is_directory:
            raise UsageError(f"{name} is a file", "name a directory")
        if (
            any(_is_within(path, resolved) for path in input_paths)
            or any(_is_within(resolved, directory) for directory in input_directories)
            # A glob that matches this run's files would succeed once and fail on every later run.
            or any(map(finder.is_glob_match, (name, sample_file)))
        ):
            raise UsageError(f"{name} overlaps the input", "write somewhere outside the input")
    reject_nested_output(storage, output)
    # Check a child path, since the meta directory must not itself be an output either.
    reject_nested_output(storage, join_path(meta, "*"))


def check_output_paths(storage: Storage, paths: Iterable[str]) -> None:
    """Raises `UsageError` if `storage` would refuse or alter one of `paths`."""
    for path in paths:
        if error := storage.find_path_error(path):
            raise UsageError(
                f"{path} cannot be created: {error}",
                "change that part of --output, --meta_dir or --split; for partition values, use"
                ' fewer --partition_by columns or a hash: --add "part=md5(k)" --partition_by part',
            )


def _is_within(path: str, directory: str) -> bool:
    return join_path(path, "").startswith(join_path(directory, ""))


def reject_nested_output(storage: Storage, path: str) -> None:
    """Rejects a `path` inside an output, where it would be read as rows and block a rebuild."""
    directory = storage.resolve_path(path)
    while not is_root(directory):
        name, directory = get_basename(directory), get_parent(directory)
        # Permissions may be limited to one prefix of a bucket or disk.
        with contextlib.suppress(OSError):
            if _is_output(storage, directory):
                message = f"{path} would be inside the output {directory}"
                raise UsageError(message, "write beside it, or use --split or --partition_by")
            if name in META_ENTRY_NAMES and _is_meta_directory(storage, directory):
                message = f"{path} would replace {name} in the meta directory {directory}"
                raise UsageError(message, "choose another name")


def _is_meta_directory(storage: Storage, directory: str) -> bool:
    reports = join_path(directory, REPORT), join_path(directory, FAILED, REPORT)
    return any(
        b'"tfrecast_version"' in bytes(storage.read_bytes(p, 0, 100))
        for p in reports
        if storage.stat_path(p)
    )


def _is_output(storage: Storage, directory: str) -> bool:
    if not storage.stat_path(join_path(directory, SUCCESS)):
        journal_path = join_path(directory + ".meta", JOURNAL)
        return not is_root(directory) and bool(storage.stat_path(journal_path))
    # Other tools write _SUCCESS too, but name their shards otherwise.
    entries = storage.list_directory(directory)
    for _ in range(_MAX_TREE_DEPTH):
        if any(map(SHARD_FILE.fullmatch, entries)):
            return True
        if not (subdirectories := [name for name, entry in entries.items() if entry.is_directory]):
            break
        entries = storage.list_directory(directory := join_path(directory, min(subdirectories)))
        # A directory with its own _SUCCESS is an output, and its parent a table of outputs.
        if SUCCESS in entries:
            break
    return False
