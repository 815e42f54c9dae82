"""Formatting and spelling suggestions for user-facing messages."""

import bisect
import difflib
import json
from collections.abc import Iterable, Sequence

# Fuzzy matching is slow, so above this many candidates only the sort-order neighbors are compared.
_MAX_CANDIDATES = 200
_NEIGHBOR_COUNT = 5


def escape_text(text: str) -> str:
    """Escapes control characters, so that user text cannot inject terminal codes or newlines."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def quote_text(text: str, max_length: int = 200) -> str:
    shortened = text if len(text) <= max_length else text[:max_length] + "..."
    return escape_text(json.dumps(shortened, ensure_ascii=False))


def quote_identifier(name: str) -> str:
    """Quotes `name` for SQL, where even a plain name such as `group` may be a keyword."""
    return '"' + name.replace('"', '""') + '"'


def format_choices(choices: Iterable[str]) -> str:
    """Returns `a, b or c`."""
    *others, last = choices
    return f"{', '.join(others)} or {last}" if others else last


def format_list(items: Sequence[str], max_count: int) -> str:
    """Returns `a, b and 3 more`."""
    suffix = f" and {len(items) - max_count:,} more" if len(items) > max_count else ""
    return ", ".join(items[:max_count]) + suffix


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def find_closest(word: str, candidates: Iterable[str]) -> str | None:
    """Returns the candidate most similar to `word`, or None if none is similar."""
    by_lowercase = {candidate.lower(): candidate for candidate in candidates}
    word, words = word.lower()[:200], list(by_lowercase)
    if len(words) > _MAX_CANDIDATES:
        # A typo leaves either the prefix or the suffix of a word unchanged.
        by_suffix = _get_neighbors(word[::-1], [candidate[::-1] for candidate in words])
        words = _get_neighbors(word, words) + [candidate[::-1] for candidate in by_suffix]
    matches = difflib.get_close_matches(word, words, n=1)
    return by_lowercase[matches[0]] if matches else None


def _get_neighbors(word: str, words: list[str]) -> list[str]:
    ordered = sorted(words)
    index = bisect.bisect(ordered, word)
    return ordered[max(index - _NEIGHBOR_COUNT, 0) : index + _NEIGHBOR_COUNT]


def suggest_choice(word: str, candidates: Iterable[str]) -> str:
    choices = list(candidates)
    match = find_closest(word, choices)
    return f"did you mean `{match}`?" if match else f"use one of {', '.join(choices)}"
