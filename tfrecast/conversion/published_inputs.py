"""Finds the outputs of tfrecast among the input, and checks them against their reports."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate
from typing import NamedTuple

from tfrecast.errors import DataError
from tfrecast.formatting import format_count
from tfrecast.options import SHARD_FILE
from tfrecast.output.destination import Destination
from tfrecast.output.names import JOURNAL, REPORT, is_root
from tfrecast.output.report import Report
from tfrecast.readers.discovery import InputFile, InputFinder, OutputCommit, get_parent
from tfrecast.readers.partition_keys import is_partition_directory
from tfrecast.storage.base import PermanentRequestError, get_basename, join_path
from tfrecast.storage.checksum import compute_checksum
from tfrecast.storage.registry import StorageRegistry
from tfrecast.validation.dataset_checks import make_unfinished_output_error


@dataclass(frozen=True, eq=False)
class PublishedOutput:
    destination: Destination
    report: Report
    commit: OutputCommit


class ShardLocation(NamedTuple):
    output: PublishedOutput
    # Relative to the output directory, as in the report.
    path: str


def locate_shards(files: list[InputFile], stores: StorageRegistry) -> dict[str, ShardLocation]:
    """By path, the input files that are inside an output. Raises for an unfinished commit."""
    if not (shards := [file for file in files if SHARD_FILE.fullmatch(get_basename(file.path))]):
        return {}
    # Canonical paths resolve a link such as `latest -> out`.
    resolve = cache(lambda directory: stores.get_storage(directory).resolve_path(directory))
    load_output = cache(partial(_load_output, stores))

    def find_output(directory: str) -> PublishedOutput | None:
        # Shards and partitions are in the output directory, or in a split directly below it.
        paths = map(_strip_partitions, (directory, resolve(directory)))
        roots = (root for path in paths if not is_root(path) for root in (path, get_parent(path)))
        return next(filter(None, map(load_output, roots)), None)

    candidates = sorted({_strip_partitions(get_parent(file.path)) for file in shards})
    loaded = stores.get_storage(candidates[0]).map_requests(find_output, candidates)
    outputs = {resolve(output.destination.output): output for output in loaded if output}

    @cache
    def locate_directory(directory: str) -> tuple[PublishedOutput, str] | None:
        root = resolved = resolve(directory)
        while root not in outputs:
            if is_root(root):
                return None
            root = get_parent(root)
        return outputs[root], f"{resolved}/"[len(root) + 1 :]

    return {
        file.path: ShardLocation(location[0], location[1] + get_basename(file.path))
        for file in (files if outputs else ())
        if (location := locate_directory(get_parent(file.path)))
    }


def _strip_partitions(directory: str) -> str:
    while is_partition_directory(get_basename(directory)) and not is_root(directory):
        directory = get_parent(directory)
    return directory


def _load_output(stores: StorageRegistry, directory: str) -> PublishedOutput | None:
    if is_root(directory):
        return None
    destination = Destination(stores, directory, f"{directory}.meta")
    storage, meta = destination.storage, destination.meta
    try:
        # Listed before the report is read, so that a commit in between changes `report_version`.
        entries = storage.list_directory(meta)
        if JOURNAL in entries:
            raise make_unfinished_output_error(join_path(meta, JOURNAL))
        report = destination.read_report() if REPORT in entries else None
    except PermanentRequestError, PermissionError:
        # Read access may end at the dataset's own prefix.
        return None
    if report is None:
        return None
    # `--meta_dir` may have given this name to the metadata of another output.
    if not destination.is_relocatable(report) and (
        storage.resolve_path(report["output"] or "") != storage.resolve_path(directory)
    ):
        return None
    version = entries[REPORT].version
    commit = OutputCommit(join_path(meta, REPORT), join_path(meta, JOURNAL), version)
    return PublishedOutput(destination, report, commit)


def count_rows(files: list[InputFile], locations: dict[str, ShardLocation]) -> int:
    """The rows that the reports list for `files`."""
    selected = {locations[file.path] for file in files}
    return sum(
        shard["rows"]
        for output in {location.output for location in selected}
        for shard in output.report["shards"]
        if (output, shard["path"]) in selected
    )


def check_outputs(
    files: list[InputFile],
    locations: dict[str, ShardLocation],
    finder: InputFinder,
    input_paths: tuple[str, ...],
    input_split: str | None,
    allow_missing_shards: bool,
    allow_damaged: bool,
    compare_checksums: bool,
) -> list[str]:
    """Raises `DataError` unless `files` match their reports. Warns of accepted faults."""
    by_output: dict[PublishedOutput, dict[str, InputFile]] = defaultdict(dict)
    for file in files:
        if location := locations.get(file.path):
            by_output[location.output][location.path] = file
    warnings = []
    for output, shards in by_output.items():
        report_path, meta = output.commit.report_path, output.destination.meta
        to_read_unchecked = f"to read the directory as plain files, rename {meta}"
        if extra := shards.keys() - {shard["path"] for shard in output.report["shards"]}:
            raise DataError(
                f"the file is inside an output of tfrecast, but {report_path} does not list it",
                f"move it out of the output; {to_read_unchecked}",
                "output_changed",
                file=shards[min(extra)].path,
            )
        if missing := _find_missing_shards(output, shards, finder, input_paths, input_split):
            count = format_count(len(missing), "shard")
            message = f"lacks {count} that {report_path} lists, such as {missing[0]}"
            if not allow_missing_shards:
                hint = "restore or rebuild the output, or accept that with --allow_missing_shards"
                directory = output.destination.output
                raise DataError(f"the output {message}", hint, "missing_shards", file=directory)
            warnings.append(f"{output.destination.output} {message}")
        for file in _find_changed_shards(output, shards, compare_checksums):
            message = f"differs from the size or checksum in {report_path}"
            if not allow_damaged:
                hint = f"restore or rebuild the output; {to_read_unchecked}"
                raise DataError(f"the shard {message}", hint, "output_changed", file=file.path)
            warnings.append(f"{file.path} {message}")
    return warnings


def _find_missing_shards(
    output: PublishedOutput,
    shards: dict[str, InputFile],
    finder: InputFinder,
    input_paths: tuple[str, ...],
    input_split: str | None,
) -> list[str]:
    """The shards that are gone, of those that `--input` could have selected."""
    relative, file = next(iter(shards.items()))
    # The output directory as `--input` spells it, unless a link leads to a part of it.
    is_spelled_out = file.path.endswith(f"/{relative}")
    root = file.path[: -len(relative) - 1] if is_spelled_out else output.destination.output
    # A shell expands a glob to the paths that still exist, so several paths stand for all.
    is_expanded = sum(path.startswith(f"{root}/") for path in input_paths) > 1
    directories = set(finder.directories)
    is_selected = cache(lambda path: path in directories or finder.is_glob_match(path))

    def is_missing(path: str) -> bool:
        names = path.split("/")
        if input_split and len(names) > 1 and names[0] != input_split:
            return False
        prefixes = accumulate(names, join_path, initial=root)
        if not is_expanded and not any(map(is_selected, prefixes)):
            return False
        return names[-1] not in finder.list_directory(join_path(root, *names[:-1]))

    paths = (shard["path"] for shard in output.report["shards"])
    return [path for path in paths if path not in shards and is_missing(path)]


def _find_changed_shards(
    output: PublishedOutput, shards: dict[str, InputFile], compare_checksums: bool
) -> Iterator[InputFile]:
    """A shard is read only if its version is not the published one, as in a copy of the output."""
    listed = output.report["shards"]
    versions = output.report.get("shard_versions") or [""] * len(listed)
    checksums = {}
    for shard, version in zip(listed, versions, strict=True):
        if (file := shards.get(shard["path"])) is None:
            continue
        if file.size != shard["bytes"]:
            yield file
        elif compare_checksums and not (version and version == file.version):
            checksums[file] = shard["checksum"]
    storage = output.destination.storage
    actual = storage.map_requests(lambda file: compute_checksum(storage, file.path), checksums)
    yield from (file for file, crc in zip(checksums, actual, strict=True) if crc != checksums[file])
