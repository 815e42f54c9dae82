"""Infers splits from directory names and file names."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from functools import reduce
from operator import and_
from os.path import commonprefix
from typing import NamedTuple

from tfrecast.options import SHARD_FILE
from tfrecast.readers.partition_keys import is_partition_directory
from tfrecast.readers.shard_sets import partition_at_shard_number
from tfrecast.storage.base import FileInfo, get_basename, join_path

_WORDS = "train|test|eval|validation|validate|valid|val|dev|holdout"
# These are prefixes of many other names, such as training_logs, so no word may follow them.
_LONG_WORDS = "training|testing|evaluation"
_SPLIT_IN_FILE_NAME = re.compile(
    rf"(?<![^\W_])(?:(?:{_WORDS})(?![^\W\d_])|(?:{_LONG_WORDS})(?![-_ ]*[^\W\d_]))", re.IGNORECASE
)
_SPLIT_DIRECTORY = re.compile(
    rf"Split-([^\W_][\w.-]*)|((?i:{_WORDS}|{_LONG_WORDS}|(?:{_WORDS})[-_](?:{_WORDS})))"
)
_MARKER = "_SUCCESS"
_SEPARATORS = re.compile(r"[-_. ]+")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_EXTENSIONS = re.compile(
    r"\.(tfr(ec(ords?)?)?|records?|parquet|parq|pq|gz|gzip|zlib|zz|deflate|bz2|zstd?|snappy|lz4)"
    r"(?![^\W_])",
    re.IGNORECASE,
)
# A token that distinguishes the files of one split: a counter, a digest or a random identifier.
_FILE_ID = re.compile(
    r"(part|shard|chunk|file|batch|block|worker|task|rank)[0-9]*|c[0-9]{3}"
    r"|(?=.*[0-9])[0-9a-f]{8,}|(?=.{6})[a-z]*([0-9]+[a-z]+){2,}[0-9]*",
    re.IGNORECASE,
)
# Dates, times and worker indexes, as in train-2027-01-31.
_HYPHENATED_NUMBER = re.compile(r"(?<![^-])[0-9]+(?![^-])")
_NUMBER = re.compile(rf"(?<![^\W_])({_WORDS}|{_LONG_WORDS}|)[0-9]+(?![^\W_])", re.IGNORECASE)

DirectoryLister = Callable[[str], Mapping[str, FileInfo]]


def infer_directory_splits(
    directory: str, names: list[str], list_directory: DirectoryLister
) -> dict[str, str]:
    """Returns the split of each subdirectory in `names`, or nothing unless all are splits."""
    if any(map(is_partition_directory, names)):
        return {}
    if _MARKER in list_directory(directory) and all(
        _is_managed_split(join_path(directory, name), list_directory) for name in names
    ):
        return {name: name for name in names}
    matches = [_SPLIT_DIRECTORY.fullmatch(name) for name in names]
    splits = {match[0]: match[1] or match[2] for match in matches if match}
    return splits if len({split.lower() for split in splits.values()}) == len(names) else {}


def _is_managed_split(directory: str, list_directory: DirectoryLister) -> bool:
    """Returns whether `--split` wrote `directory`. One with its own marker is a separate output."""
    entries = list_directory(directory)
    if _MARKER in entries:
        return False
    partitions = [n for n in entries if entries[n].is_directory and is_partition_directory(n)]
    if partitions:
        return _is_managed_split(join_path(directory, min(partitions)), list_directory)
    return any(map(SHARD_FILE.fullmatch, entries))


def infer_file_splits(paths: Collection[str]) -> dict[str, str]:
    """Returns the split words of each file whose name has any, by path. See `qualify_splits`."""
    words = {
        path: Counter(word.lower() for word in matches)
        for path in paths
        if (matches := _SPLIT_IN_FILE_NAME.findall(get_basename(path)))
    }
    # A word in every name, as in test_data-train and test_data-eval, names the dataset.
    shared = reduce(and_, words.values()) if words else Counter()
    if shared in words.values():
        shared = Counter()
    return {path: "_".join(counts - shared) for path, counts in words.items()}


class _QualifiedName(NamedTuple):
    # The tokens before the split word, which may name the dataset.
    prefix: tuple[str, ...]
    # The split word and the tokens after it.
    tokens: tuple[str, ...]


def qualify_splits(splits: Mapping[str, str], reserved: Collection[str] = ()) -> dict[str, str]:
    """Extends the results of `infer_file_splits` where one would cover differently named files.

    `test_iid` and `test_ood` keep those names, while `test_iid` alone is `test`, unless that is
    `reserved` by a directory.
    """
    extensions = {get_basename(path).rpartition(".")[2] for path in splits}
    extension = f".{extensions.pop()}" if len(extensions) == 1 else ""
    if _SPLIT_IN_FILE_NAME.search(extension):
        extension = ""
    groups: dict[tuple[str, ...], dict[str, _QualifiedName]] = defaultdict(dict)
    for path, split in splits.items():
        *directories, file_name = path.split("/")
        dataset = (directory for directory in directories if not is_partition_directory(directory))
        groups[split, *dataset][path] = _parse_name(file_name, extension, split)
    full_names: dict[str, str] = {}
    for group in groups.values():
        dataset_name = commonprefix([name.prefix for name in group.values()])  # noqa: RUF071
        for path, name in group.items():
            full_names[path] = "_".join(name.prefix[len(dataset_name) :] + name.tokens)
    variants = {(splits[path], name) for path, name in full_names.items()}
    counts = Counter(split for split, _ in variants | {(name, name) for name in reserved})
    return {path: full_names[path] if counts[s] > 1 else s for path, s in splits.items()}


def _parse_name(file_name: str, extension: str, split: str) -> _QualifiedName:
    """Drops the parts of `file_name` that vary within a split."""
    stem, suffix = partition_at_shard_number(file_name) or ("", "")
    if _SPLIT_IN_FILE_NAME.search(stem) and not _SPLIT_IN_FILE_NAME.search(suffix):
        # The shard number is known, so other numbers belong to the name, as in test_2019.
        text = _HYPHENATED_NUMBER.sub("", _EXTENSIONS.sub("", _UUID.sub("", stem)))
    else:
        text = _UUID.sub("", (stem + suffix or file_name).removesuffix(extension))
        text = _NUMBER.sub(r"\1", _EXTENSIONS.sub("", text))
    text = _SPLIT_IN_FILE_NAME.sub(lambda word: word[0].lower(), text)
    tokens = [token for token in _SEPARATORS.split(text) if any(map(str.isalnum, token))]
    start = next((i for i, token in enumerate(tokens) if split.partition("_")[0] in token), 0)
    return _QualifiedName(_drop_identifiers(tokens[:start]), _drop_identifiers(tokens[start:]))


def _drop_identifiers(tokens: list[str]) -> tuple[str, ...]:
    return tuple(t for t in tokens if _SPLIT_IN_FILE_NAME.search(t) or not _FILE_ID.fullmatch(t))
