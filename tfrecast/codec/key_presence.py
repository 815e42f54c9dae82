"""Tracks which optional features occur in the records, and which ignored keys resemble them.

A misspelled key with a `default` and `ignore: ["*"]` is valid in every single record. Only the
complete dataset reveals it: the declared key never occurs, and a similar key does.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property

from tfrecast.codec.parser import Key
from tfrecast.schema.feature import Feature
from tfrecast.schema.schema import Schema

# In shorter keys, a one-letter difference is usually a different word, not a typo.
_MIN_FUZZY_LENGTH = 4
_MAX_FUZZY_LENGTH = 200


@dataclass
class KeyPresence:
    # Names of the optional features whose key occurs in some record.
    seen: set[str] = field(default_factory=set)
    # Maps an optional feature's name to a similar key that a wildcard ignored.
    similar_keys: dict[str, Key] = field(default_factory=dict)

    def merge_from(self, later: KeyPresence) -> None:
        self.seen |= later.seen
        self.similar_keys = later.similar_keys | self.similar_keys

    def find_absent(self, schema: Schema) -> list[Feature]:
        return [f for f in schema.features if _is_optional(f) and f.name not in self.seen]


class KeyTracker:
    """Updates a `KeyPresence`. A decoder reports each key once, on its first occurrence."""

    def __init__(self, schema: Schema, key_presence: KeyPresence) -> None:
        self._schema, self._key_presence = schema, key_presence

    def record_declared(self, feature: Feature) -> None:
        if _is_optional(feature):
            self._key_presence.seen.add(feature.name)

    def record_ignored(self, key: Key) -> None:
        # A key that is listed explicitly in `ignore` is intentional.
        if key.text is None or key.text in self._schema.ignore or not self._names_by_spelling:
            return
        for spelling in _list_spellings(key.text):
            for name in self._names_by_spelling.get(spelling, ()):
                self._key_presence.similar_keys.setdefault(name, key)

    @cached_property
    def _names_by_spelling(self) -> dict[str, list[str]]:
        names = defaultdict(list)
        for feature in filter(_is_optional, self._schema.features):
            for spelling in _list_spellings(feature.key):
                names[spelling].append(feature.name)
        return names


def _is_optional(feature: Feature) -> bool:
    return feature.nullable or feature.default is not None or feature.is_sequence


def _list_spellings(key: str) -> set[str]:
    """Returns variants shared by keys that differ in case, punctuation or about one non-digit."""
    normalized = re.sub(r"[\W_]", "", key.casefold()) or key
    if not _MIN_FUZZY_LENGTH <= len(normalized) <= _MAX_FUZZY_LENGTH:
        # Transposed letters still indicate a typo.
        is_sortable = len(normalized) == 3 and normalized.isalpha()
        return {normalized, "".join(sorted(normalized)) if is_sortable else normalized}
    letter_indexes = (i for i, character in enumerate(normalized) if not character.isdigit())
    return {normalized, *(normalized[:i] + normalized[i + 1 :] for i in letter_indexes)}
