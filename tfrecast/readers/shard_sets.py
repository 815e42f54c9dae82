"""Checks that numbered shard sets, such as `train-00003-of-00016`, are complete and unmixed."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, islice, takewhile
from typing import NamedTuple

from tfrecast.errors import DataError
from tfrecast.formatting import escape_text, format_count
from tfrecast.limits import MAX_SHARDS

# Without a separator, as in 3of8, a letter may not follow: random identifiers contain such text.
_SHARD_NAME = re.compile(
    r"(|.*[^0-9])([0-9]{1,9})([\W_]{0,3}of(?:[\W_]{1,3}|(?=[0-9]+(?![^\W_]))))([0-9]{1,9}+)"
    r"(?![0-9])(.*)",
    re.DOTALL | re.IGNORECASE,
)
_SEPARATORS = "-_. "
_SUFFIX_PART = re.compile(r"[-_.]?[^-_.]+|[-_.]")
_COMPRESSED = re.compile(r"\.(gz|gzip|zlib|zz|deflate|bz2|zst|snappy)$")
_SELECTION = re.compile(r"(?<![a-z])(top|best|first|last|sample)[\W_]*$", re.IGNORECASE)
_YEARS = range(1900, 2100)
_YEAR_DAYS = range(1, 367)
_MAX_LISTED_GAPS = 3
_MAX_LISTED_SETS = 10


class _ShardName(NamedTuple):
    """The parts of a file name: `train-`, `00003`, `-of-`, `00016`, `.gz`."""

    prefix: str
    index_text: str
    separator: str
    total: str
    suffix: str


@dataclass(frozen=True)
class _ShardSet:
    directory: str
    shards: list[_ShardName]
    read_count: int

    @cached_property
    def indexes(self) -> set[int]:
        return {int(shard.index_text) for shard in self.shards}

    @cached_property
    def shard_count(self) -> int:
        return int(self.shards[0].total)

    @cached_property
    def expected_indexes(self) -> range:
        """Some writers count from 1, and some write the last index instead of the total."""
        if self.shard_count in self.indexes:
            return range(0 if 0 in self.indexes else 1, self.shard_count + 1)
        return range(self.shard_count)

    @cached_property
    def suffix(self) -> str:
        """Starts with `*` if it differs from file to file."""
        suffixes = {shard.suffix for shard in self.shards}
        if len(suffixes) == 1:
            return suffixes.pop()
        reversed_parts = zip(*(_SUFFIX_PART.findall(text)[::-1] for text in suffixes), strict=False)
        shared = takewhile(lambda parts: len(set(parts)) == 1, reversed_parts)
        return "*" + "".join(reversed([parts[0] for parts in shared]))

    def format_name(self, index: int | None = None) -> str:
        """Returns the name of shard `index`, or a glob for all shards if it is None."""
        shard = min(self.shards, key=lambda shard: len(shard.index_text))
        digits = "*" if index is None else f"{index:0{len(shard.index_text)}}"
        return f"{shard.prefix}{digits}{shard.separator}{shard.total}{self.suffix}"

    def is_false_match(self) -> bool:
        """Detects names such as `week_3_of_2026`, `top_10_of_500` or `20260101_of_20260131`."""
        shard = self.shards[0]
        if 0 in self.indexes or shard.total.startswith("0"):
            return False
        is_date = self.shard_count in _YEARS and all(
            len(name.index_text) < len(name.total) and int(name.index_text) in _YEAR_DAYS
            for name in self.shards
        )
        is_selection = bool(_SELECTION.search(shard.prefix)) and 1 not in self.indexes
        return is_date or is_selection or self.shard_count > MAX_SHARDS


def check_shard_sets(
    paths: Iterable[str], list_names: Callable[[str], Collection[str]], allow_missing: bool
) -> list[str]:
    """Returns a warning for each shard set that `paths` cover only partially.

    Raises `DataError` for two sets with one name, and for a set that is incomplete in storage.
    """
    selected: dict[str, set[_ShardName]] = defaultdict(set)
    for path in paths:
        directory, _, name = path.rpartition("/")
        if shard := _parse_shard_name(name):
            selected[directory or "/"].add(shard)
    sets: list[_ShardSet] = []
    for directory, shards in selected.items():
        sets += _find_sets(directory, shards, list_names(directory))
    _reject_mixed_sets(sets)
    if not allow_missing:
        for shard_set in sets:
            _reject_gaps(shard_set)
    partial = [s for s in sets if s.read_count < len(s.expected_indexes)]
    warnings = [_describe_set(s, len(selected) > 1) for s in partial[:_MAX_LISTED_SETS]]
    if omitted_count := len(partial) - len(warnings):
        warnings.append(f"read only part of {format_count(omitted_count, 'more shard set')}")
    return warnings


def partition_at_shard_number(name: str) -> tuple[str, str] | None:
    """Returns the text before and after a shard number such as `00003-of-00016`, if any."""
    shard = _parse_shard_name(name)
    return (shard.prefix, shard.suffix) if shard else None


def _parse_shard_name(name: str) -> _ShardName | None:
    match = _SHARD_NAME.fullmatch(name)
    if match and int(match[4]) >= max(int(match[2]), 1):
        return _ShardName(*match.groups())
    return None


def _find_sets(directory: str, read: set[_ShardName], names: Iterable[str]) -> Iterator[_ShardSet]:
    """Yields the sets that contain any shard of `read`."""
    groups = defaultdict(list)
    for shard in sorted(read.union(filter(None, map(_parse_shard_name, names)))):
        groups[shard.prefix, shard.separator, shard.total].append(shard)
    for group in groups.values():
        for stored in _group_by_suffix(group):
            read_indexes = {int(shard.index_text) for shard in stored if shard in read}
            shard_set = _ShardSet(directory, stored, len(read_indexes))
            if read_indexes and not shard_set.is_false_match():
                yield shard_set


def _group_by_suffix(shards: list[_ShardName], depth: int = 1) -> list[list[_ShardName]]:
    """Groups `shards` by the shortest suffix ending that makes the indexes in each group unique.

    A suffix may identify a set (`.train`), a sidecar file (`.index`) or one file (a digest).
    """
    is_one_set = len({int(shard.index_text) for shard in shards}) == len(shards)
    if is_one_set or len({shard.suffix for shard in shards}) == 1:
        return [shards]
    groups = defaultdict(list)
    for shard in shards:
        groups[tuple(_SUFFIX_PART.findall(shard.suffix)[-depth:])].append(shard)
    return [part for group in groups.values() for part in _group_by_suffix(group, depth + 1)]


def _reject_mixed_sets(sets: list[_ShardSet]) -> None:
    by_prefix = defaultdict(list)
    for shard_set in sets:
        prefix = shard_set.shards[0].prefix.rstrip(_SEPARATORS)
        by_prefix[shard_set.directory, prefix].append(shard_set)
    for group in by_prefix.values():
        for first, second in _find_conflicting_sets(group):
            raise DataError(
                f"{first.format_name()} and {second.format_name()} are two sets of shards with one"
                " name, so one is probably left from an earlier run",
                "delete the stale set, or read one with a glob; to read both, rename one",
                "mixed_shard_sets",
                file=first.directory,
            )


def _find_conflicting_sets(group: list[_ShardSet]) -> Iterator[tuple[_ShardSet, _ShardSet]]:
    """Yields pairs of sets in `group` that differ only in total, numbering or compression."""
    by_suffix: dict[str, _ShardSet] = {}
    for second in group:
        first = by_suffix.setdefault(_COMPRESSED.sub("", second.suffix), second)
        if first is not second and not second.suffix.startswith("*"):
            yield first, second
    if len({shard_set.shard_count for shard_set in group}) > 1:
        pairs = ((a, b) for a, b in combinations(group, 2) if a.shard_count != b.shard_count)
        yield from ((a, b) for a, b in pairs if _has_same_suffix(a, b) or _has_same_suffix(b, a))


def _has_same_suffix(first: _ShardSet, other: _ShardSet) -> bool:
    suffix, pattern = (_COMPRESSED.sub("", s.suffix) for s in (first, other))
    return suffix.endswith(pattern[1:]) if pattern.startswith("*") else suffix == pattern


def _reject_gaps(shard_set: _ShardSet) -> None:
    expected, indexes = shard_set.expected_indexes, shard_set.indexes
    if missing_count := len(expected) - len(indexes):
        gaps = islice((index for index in expected if index not in indexes), _MAX_LISTED_GAPS)
        names = [shard_set.format_name(gap) for gap in gaps]
        if indexes.isdisjoint((0, shard_set.shard_count)):
            last_name = shard_set.format_name(shard_set.shard_count)
            names[0] += f" (or {last_name}, if they count from 1)"
        if missing_count > _MAX_LISTED_GAPS:
            names.append("...")
        raise DataError(
            f"{missing_count:,} of {len(expected):,} shards are missing: {', '.join(names)}",
            "wait for them or restore them, or accept the gaps with --allow_missing_shards",
            "missing_shards",
            file=shard_set.directory,
        )


def _describe_set(shard_set: _ShardSet, with_directory: bool) -> str:
    location = f" in {shard_set.directory}" if with_directory else ""
    counts = f"{shard_set.read_count:,} of {len(shard_set.expected_indexes):,}"
    return escape_text(f"read {counts} shards of {shard_set.format_name()}{location}")
