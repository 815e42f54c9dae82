"""Detects a TensorFlow Datasets directory, and lists its shards from dataset_info.json."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from tfrecast.errors import DataError, UsageError
from tfrecast.formatting import format_size, quote_text
from tfrecast.limits import MAX_SHARDS, MAX_SPLITS, MAX_TFDS_METADATA_BYTES
from tfrecast.readers.ignored_files import is_temporary
from tfrecast.storage.base import FileInfo, Storage, get_basename, join_path
from tfrecast.storage.registry import StorageRegistry

DATASET_INFO = "dataset_info.json"
FEATURES = "features.json"

_DEFAULT_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_VARIABLE = re.compile(r"\{(\w*)\}")
_MAX_TEMPLATE_LENGTH = 1024
_OTHER_FORMAT = re.compile(r"\.(array_record|parquet|riegeli)-\d+")
_INVALID_NAME = re.compile(r"\.{0,2}|.*[/\\\x00-\x1f\x7f\ud800-\udfff].*", re.DOTALL)
_VERSION = re.compile(r"\d+\.\d+\.\d+")
# DATA_DIR/NAME/CONFIG/VERSION
_LEVELS_ABOVE_VERSION = 3
_MAX_LISTINGS = 32
_MAX_LISTED_VERSIONS = 20


@dataclass(frozen=True)
class TfdsDirectory:
    # The directory of one version, which contains dataset_info.json.
    directory: str
    # For each split, the paths of its shards in order, with their record counts if it states them.
    splits: dict[str, dict[str, int | None]]
    # By split. TFDS 1.x states only these totals.
    record_counts: dict[str, int | None]


def find_tfds(stores: StorageRegistry, directory: str) -> TfdsDirectory | None:
    """Returns the dataset in `directory`, or the only one below it. Shards may be missing."""
    storage = stores.get_storage(directory)
    entries = storage.list_directory(directory)
    if DATASET_INFO in entries:
        return _read_directory(storage, directory, FEATURES in entries)
    versions, is_complete = _find_versions(storage, directory, entries)
    if not versions:
        return None
    if len(versions) == 1 and is_complete:
        return find_tfds(stores, versions[0])
    prefix = join_path(directory, "")
    names = [path.removeprefix(prefix) for path in versions[:_MAX_LISTED_VERSIONS]]
    ellipsis = "" if is_complete and len(names) == len(versions) else ", ..."
    raise UsageError(
        f"{directory} holds several TFDS datasets or versions: {', '.join(names)}{ellipsis}",
        f"name one, such as '{versions[0]}'",
    )


def make_metadata_error(path: str, problem: str) -> DataError:
    hint = "copy or build the dataset again; to read one split without this file, glob its shards"
    return DataError(problem, hint, "bad_metadata", file=path)


def read_metadata(storage: Storage, path: str) -> bytes | None:
    """Returns the content of the metadata file at `path`, or None if it does not exist."""
    entry = storage.stat_path(path)
    if entry is None or entry.is_directory:
        return None
    if entry.size > MAX_TFDS_METADATA_BYTES:
        size, limit = format_size(entry.size), format_size(MAX_TFDS_METADATA_BYTES)
        raise make_metadata_error(path, f"the file has {size}; the limit is {limit}")
    return bytes(storage.read_bytes(path))


def parse_json(content: bytes | str, path: str) -> Any:
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise make_metadata_error(path, f"the file is not valid JSON: {error}") from None


def parse_integer(value: object, minimum: int = 0) -> int:
    """Protobuf's JSON has 64-bit integers as strings. Raises `ValueError`."""
    if not re.fullmatch(r"-?[0-9]{1,18}", str(value)) or int(str(value)) < minimum:
        raise ValueError(f"{quote_text(str(value))} is not a count")
    return int(str(value))


def _find_versions(
    storage: Storage, root: str, entries: dict[str, FileInfo]
) -> tuple[list[str], bool]:
    """Returns the version directories, and whether the search was exhaustive.

    TFDS stores only directories above a version, so any file ends the search with no result.
    """
    versions: list[str] = []
    pending = [(root, 1)]
    for _ in range(_MAX_LISTINGS):
        if not pending:
            break
        directory, level = pending.pop()
        listing = entries if directory == root else storage.list_directory(directory)
        names = sorted(name for name in listing if not _is_ignored_entry(name))
        if not all(listing[name].is_directory for name in names):
            return [], True
        for path in (join_path(directory, name) for name in reversed(names)):
            is_version = _VERSION.fullmatch(get_basename(path))
            if is_version and storage.stat_path(join_path(path, DATASET_INFO)):
                versions.append(path)
            elif level <= _LEVELS_ABOVE_VERSION:
                pending.append((path, level + 1))
            else:
                return [], True
    return sorted(versions), not pending


def _is_ignored_entry(name: str) -> bool:
    return name.startswith(".") or name == "downloads" or is_temporary(name, True)


def _read_directory(storage: Storage, directory: str, has_features: bool) -> TfdsDirectory | None:
    path = join_path(directory, DATASET_INFO)
    # Other tools, such as Hugging Face, write a different format under this name.
    is_tfds = has_features or bool(_VERSION.fullmatch(get_basename(directory)))
    try:
        info = parse_json(read_metadata(storage, path) or b"", path)
    except DataError:
        if is_tfds:
            raise
        return None
    splits = info.get("splits") if isinstance(info, dict) else None
    if not isinstance(splits, list) or not any(map(_has_shards, splits)):
        if has_features:
            raise make_metadata_error(path, "the file lists no shards")
        return None
    try:
        dataset = _parse_splits(info, directory)
    except ValueError as error:
        raise make_metadata_error(path, str(error)) from None
    _check_format(storage, dataset, info)
    return dataset


def _has_shards(split: object) -> bool:
    return isinstance(split, dict) and bool(split.get("shardLengths") or split.get("numShards"))


def _parse_splits(info: dict[str, Any], directory: str) -> TfdsDirectory:
    if len(info["splits"]) > MAX_SPLITS:
        raise ValueError(f"the file lists more than {MAX_SPLITS:,} splits")
    splits: dict[str, dict[str, int | None]] = {}
    record_counts: dict[str, int | None] = {}
    seen: set[str] = set()
    for split in info["splits"]:
        name = split.get("name") if isinstance(split, dict) else None
        if not isinstance(name, str) or _INVALID_NAME.fullmatch(name) or name in splits:
            raise ValueError(f"{quote_text(str(name))} cannot name a split, or names two")
        if not _has_shards(split):
            continue
        counts, record_counts[name] = _parse_record_counts(split)
        if len(seen) + len(counts) > MAX_SHARDS:
            raise ValueError(f"the file lists more than {MAX_SHARDS:,} shards")
        template = str(split.get("filepathTemplate") or _DEFAULT_TEMPLATE)
        splits[name] = {}
        for index, count in enumerate(counts):
            relative = _format_shard_path(template, str(info.get("name")), name, index, len(counts))
            if relative in seen:
                raise ValueError(f"two shards have the path {quote_text(relative)}")
            seen.add(relative)
            splits[name][join_path(directory, relative)] = count
    return TfdsDirectory(directory, splits, record_counts)


def _parse_record_counts(split: dict[str, Any]) -> tuple[Sequence[int | None], int | None]:
    """Returns the record count of each shard and of the split; None where it is not stated."""
    if lengths := split.get("shardLengths"):
        if not isinstance(lengths, list):
            raise ValueError(f"split {quote_text(split['name'])} has no list of record counts")
        counts = list(map(parse_integer, lengths))
        return counts, sum(counts)
    statistics = split.get("statistics")
    total = statistics.get("numExamples") if isinstance(statistics, dict) else None
    # One more than the maximum is enough for the caller to reject it.
    shard_count = min(parse_integer(split["numShards"], 1), MAX_SHARDS + 1)
    return [None] * shard_count, None if total is None else parse_integer(total)


def _format_shard_path(template: str, dataset: str, split: str, index: int, total: int) -> str:
    if max(map(len, (template, dataset, split))) > _MAX_TEMPLATE_LENGTH:
        raise ValueError(f"the paths of split {quote_text(split)} are too long")
    digits = max(len(str(total)), 5)
    values = {
        "DATASET": dataset,
        "SPLIT": split,
        "FILEFORMAT": "tfrecord",
        "SHARD_INDEX": f"{index:0{digits}}",
        "NUM_SHARDS": f"{total:0{digits}}",
        "SHARD_X_OF_Y": f"{index:0{digits}}-of-{total:0{digits}}",
    }
    if not values.keys() >= set(_VARIABLE.findall(template)):
        raise ValueError(f"the template {quote_text(template)} has an unknown variable")
    path = _VARIABLE.sub(lambda variable: values[variable[1]], template)
    if len(path) > _MAX_TEMPLATE_LENGTH or any(map(_INVALID_NAME.fullmatch, path.split("/"))):
        raise ValueError(f"the shard {quote_text(path)} would not be a file inside the directory")
    return path


def _check_format(storage: Storage, dataset: TfdsDirectory, info: dict[str, Any]) -> None:
    """Raises `DataError` if the dataset is stored only in a format other than TFRecord."""
    list_directory = cache(storage.list_directory)
    paths = [path.rpartition("/") for shards in dataset.splits.values() for path in shards]
    declared_format = str(info.get("fileFormat") or "tfrecord")
    present = [name for parent, _, name in paths if name in list_directory(parent)]
    if present and (declared_format == "tfrecord" or "tfrecord" in present[0]):
        return
    matches = map(_OTHER_FORMAT.search, list_directory(paths[0][0]))
    actual_format = next((match[1] for match in matches if match), declared_format)
    if actual_format != "tfrecord":
        raise DataError(
            f"this TFDS dataset has no TFRecord shards; its format is {quote_text(actual_format)}",
            "make them with `tfds convert_format --out_file_format tfrecord`,"
            " or build it with `--file_format tfrecord`",
            "no_input",
            file=dataset.directory,
        )
