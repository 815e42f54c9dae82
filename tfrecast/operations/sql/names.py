"""Resolves the names in an expression to columns, and builds errors for unknown names."""

import re
from collections.abc import Collection

from tfrecast.errors import UsageError
from tfrecast.formatting import find_closest, quote_identifier, quote_text
from tfrecast.operations.sql.syntax import Reference, get_reserved_words, reject_keyword


def fold_case(name: str) -> bytes:
    """Returns the comparison key of `name` in DuckDB, which ignores the case of ASCII letters."""
    return name.encode().lower()


def resolve_columns(
    sql: str, references: list[Reference], columns: Collection[str]
) -> tuple[str, ...]:
    """Returns the distinct columns that `references` resolve to, preferring exact matches."""
    resolved: dict[bytes, str] = {}
    for reference in references:
        name = reference.parts[0]
        key = fold_case(name)
        matches = [name] if name in columns else [c for c in columns if fold_case(c) == key]
        if not matches and not reference.is_optional:
            raise _make_unknown_column_error(sql, reference, columns)
        for match in matches:
            if (other := resolved.setdefault(key, match)) != match:
                raise UsageError(
                    f"DuckDB ignores case, so {quote_text(other)} and {quote_text(match)}"
                    " are ambiguous",
                    "match the case exactly; to use both, copy one with --add NEW_NAME=COLUMN",
                )
    return tuple(resolved.values())


def suggest_quoting(sql: str, columns: Collection[str], part: str = "") -> str | None:
    """Returns a hint if `sql` omits required quotes around a column name that contains `part`."""
    for name in sorted(columns, key=len, reverse=True):
        is_candidate = name in sql and part in name and _needs_quotes(name)
        if is_candidate and re.search(rf"""(?<!["'\w]){re.escape(name)}(?!["'\w])""", sql):
            quoted = quote_identifier(name)
            return f"put the name in double quotes, {quoted} (in a shell, inside '...')"
    return None


def _needs_quotes(name: str) -> bool:
    return not name.isidentifier() or name.lower() in get_reserved_words()


def _make_unknown_column_error(
    sql: str, reference: Reference, columns: Collection[str]
) -> UsageError:
    name = reference.parts[0]
    hint = suggest_quoting(sql, columns, name)
    if hint is None:
        reject_keyword(name)
        hints = []
        if match := find_closest(name, columns):
            identifier = quote_identifier(match) if _needs_quotes(match) else match
            hints.append(f"did you mean `{identifier}`?")
        if quote_identifier(name) in sql:
            text = name.replace("'", "''")
            hints.append(f"double quotes name a column; for text, write '{text}'")
        hint = " ".join(hints) or "use a column of the schema; text goes in 'single quotes'"
    return UsageError(f"there is no column {quote_text(name)}", hint)
