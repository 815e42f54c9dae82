"""The two shorthands that globs lack: `{a,b}` for alternatives, and `name@16` for a shard set."""

import re

from tfrecast.errors import UsageError
from tfrecast.formatting import quote_text
from tfrecast.limits import MAX_ALTERNATIVES

_INNERMOST_BRACES = re.compile(r"\{([^{}]*,[^{}]*)\}")
_SHARD_COUNT = re.compile(r"@([0-9]{1,9}|\*)(?=(\.[^/@]*)?\Z)")
_SHARD_DIGITS = 5


def expand_braces(pattern: str) -> list[str]:
    """Expands braces as a shell does. Braces without a comma are literal text."""
    expanded, pending = [], {pattern: None}
    while pending:
        current, pending = pending, {}
        for text in current:
            if not (braces := _INNERMOST_BRACES.search(text)):
                expanded.append(text)
                continue
            for alternative in braces[1].split(","):
                pending[text[: braces.start()] + alternative + text[braces.end() :]] = None
                if len(expanded) + len(pending) > MAX_ALTERNATIVES:
                    raise UsageError(
                        f"--input {quote_text(pattern)} has more than the limit of"
                        f" {MAX_ALTERNATIVES:,} alternatives",
                        "use a glob, such as * or [0-9], for some of the braces",
                    )
    return list(dict.fromkeys(expanded))


def expand_shard_count(pattern: str) -> str:
    """Converts `calls@16.gz` to a glob for `calls-00000-of-00016.gz` and the rest of its set."""

    def format_glob(count: re.Match[str]) -> str:
        total = "[0-9]*" if count[1] == "*" else f"{int(count[1]):0{_SHARD_DIGITS}}"
        return f"-{'[0-9]' * max(_SHARD_DIGITS, len(count[1].lstrip('0')))}-of-{total}"

    return _SHARD_COUNT.sub(format_glob, pattern)
