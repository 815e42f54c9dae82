"""Pairs the columns of two datasets."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from itertools import product
from typing import NamedTuple

from tfrecast.errors import UsageError
from tfrecast.formatting import quote_text, suggest_choice
from tfrecast.schema.feature import TIME_DTYPES, Feature
from tfrecast.schema.schema import Schema

# A column of A and a column of B. The pair is identified by A's column name.
Pair = tuple[Feature, Feature]


class Pairing(NamedTuple):
    compared: list[Pair]
    incomparable: list[Pair]
    only_in_a: list[str]
    only_in_b: list[str]


def format_type(feature: Feature) -> str:
    return "list of " * feature.list_depth + feature.dtype


def match_features(a: Schema, b: Schema) -> list[Pair]:
    """Matches features by name, then by key for columns that a schema renamed."""
    unpaired_a, unpaired_b = list(a.features), list(b.features)
    matches: dict[str, Feature] = {}
    getters: tuple[Callable[[Feature], str], ...] = (lambda f: f.name, lambda f: f.key)
    for get_a, get_b in product(getters, repeat=2):
        candidates = {get_b(feature): feature for feature in reversed(unpaired_b)}
        matches |= {f.name: candidates.pop(get_a(f)) for f in unpaired_a if get_a(f) in candidates}
        paired_names = {feature.name for feature in matches.values()}
        unpaired_a = [feature for feature in unpaired_a if feature.name not in matches]
        unpaired_b = [feature for feature in unpaired_b if feature.name not in paired_names]
    return [(feature, matches[feature.name]) for feature in a.features if feature.name in matches]


def pair_columns(a: Schema, b: Schema, patterns: tuple[str, ...], key: tuple[str, ...]) -> Pairing:
    """If `patterns` is not empty, pairs only the columns that match it or are in `key`."""
    names = [feature.name for feature in (*a.features, *b.features)]
    selected = {*key} if patterns else {*names}
    for pattern in patterns:
        if not (matched := [n for n in names if n == pattern or fnmatchcase(n, pattern)]):
            message = f"--columns {quote_text(pattern)} matches no column of either dataset"
            raise UsageError(message, suggest_choice(pattern, dict.fromkeys(names)))
        selected.update(matched)
    pairs = [(x, y) for x, y in match_features(a, b) if x.name in selected or y.name in selected]
    only_in_a, only_in_b = (selected - {pair[side].name for pair in pairs} for side in range(2))
    return Pairing(
        [pair for pair in pairs if _is_comparable(*pair)],
        [pair for pair in pairs if not _is_comparable(*pair)],
        [feature.name for feature in a.features if feature.name in only_in_a],
        [feature.name for feature in b.features if feature.name in only_in_b],
    )


def get_key_indexes(pairing: Pairing, key: tuple[str, ...]) -> list[int]:
    """Returns the indexes of `key` in `pairing.compared`. Accepts either side's column names."""
    indexes = {
        pair[side].name: index for side in (1, 0) for index, pair in enumerate(pairing.compared)
    }
    for name in key:
        if name not in indexes:
            message = f"--key {quote_text(name)} is not a comparable column of both datasets"
            hint = suggest_choice(name, sorted(indexes)) if indexes else "none exists; omit --key"
            raise UsageError(message, hint)
    return [indexes[name] for name in key]


def _is_comparable(a: Feature, b: Feature) -> bool:
    return a.list_depth == b.list_depth and _classify_dtype(a) == _classify_dtype(b)


def _classify_dtype(feature: Feature) -> str:
    if feature.dtype in TIME_DTYPES:
        return feature.dtype
    return "text" if feature.is_text else "number"
