"""Parsers for option values from flags or Python. Each raises `ValueError` for invalid input."""

import csv
import os
import re
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from tfrecast.formatting import quote_text, suggest_choice
from tfrecast.limits import MAX_SPLITS

BOOLEAN_WORDS = ("true", "false", "yes", "no", "1", "0")
_SPLIT_NAME = re.compile("[A-Za-z0-9][A-Za-z0-9_-]{0,99}")
_FRACTION = re.compile(r"([0-9]{0,9}\.?[0-9]{1,20}|[0-9]{1,9}/[1-9][0-9]{0,8}) *(%?)")
# An unquoted name cannot end in an operator, or `x>=1` would define a column named `x>`.
_ASSIGNMENT = re.compile(
    r'\s*(?:"((?:[^"]|"")+)"|([^\s="()\']*[^\s="()\'<>!:]))\s*=(?!=)(.+)', re.DOTALL
)


class RejectLimit(NamedTuple):
    """The maximum of rejected records in a run: a count, or a percentage of the records read."""

    amount: Decimal = Decimal(0)
    is_percentage: bool = False

    def is_satisfied(self, rejected: int, read: int) -> bool:
        if self.is_percentage:
            return rejected * 100 <= self.amount * read
        return rejected <= self.amount

    def is_exceeded(self, rejected: int) -> bool:
        """Whether the run must fail regardless of how many valid records follow."""
        return rejected > self.amount and not (self.is_percentage and self.amount)

    def __str__(self) -> str:
        return f"{self.amount}%" if self.is_percentage else str(self.amount)


def parse_path(value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value) or "\0" in str(value):
        raise ValueError("must be a path")
    return os.fspath(value)


def parse_paths(value: object) -> tuple[str, ...]:
    return tuple(map(parse_path, _to_list(value)))


def parse_schema(value: object) -> object:
    """Accepts a path or a `Schema` object."""
    return value if hasattr(value, "features") else parse_path(value)


def parse_bool(value: object) -> bool:
    word = str(value).lower()
    if word not in BOOLEAN_WORDS:
        raise ValueError("must be true or false")
    return word in ("true", "yes", "1")


def make_int_parser(minimum: int, maximum: int = 2**63 - 1) -> Callable[[object], int]:
    def parse_int(value: object) -> int:
        text = str(value).strip().replace("_", "")
        if not re.fullmatch(r"[0-9]{1,30}(\.0)?|[0-9.]{1,9}e[0-9]{1,2}", text) or not (
            minimum <= (number := Decimal(text)) <= maximum and number == int(number)
        ):
            raise ValueError(f"must be an integer from {minimum} to {maximum}, with no commas")
        return int(number)

    return parse_int


def make_choice_parser(*choices: str) -> Callable[[object], str]:
    def parse_choice(value: object) -> str:
        word = str(value).lower()
        if word not in choices:
            raise ValueError(f"is unknown; {suggest_choice(word, choices)}")
        return word

    return parse_choice


def parse_size(value: object) -> int:
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?) *(?:([kmgt])(i?))?b?", str(value).lower())
    if match:
        power = " kmgt".index(match[2] or " ")
        size = int(Decimal(match[1]) * (1024 if match[3] else 1000) ** power)
    if not match or size < 1000:
        raise ValueError("must be a size of 1kB or more, with its unit, such as 256MB or 1GiB")
    return size


def parse_reject_limit(value: object) -> RejectLimit:
    match = re.fullmatch(r"([0-9]+)|([0-9]*\.?[0-9]+) *%", str(value).strip())
    if not match or Decimal(match[2] or 0) > 100:
        raise ValueError("must be a count, such as 100, or a percentage up to 100%, such as 0.1%")
    return RejectLimit(Decimal(match[1] or match[2]), is_percentage=not match[1])


def parse_proportion(value: object) -> float:
    text = str(value).strip()
    match = re.fullmatch(r"([0-9]*\.?[0-9]+(?:e-[0-9]{1,2})?) *(%?)", text)
    if not match or (fraction := Decimal(match[1]) / (100 if match[2] else 1)) > 1:
        raise ValueError("must be from 0 to 1, such as 0.2 or 20%")
    return float(fraction)


def _to_list(value: object) -> list[object]:
    """Converts an iterable to a list, and wraps any other value in a list."""
    is_collection = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
    return list(value) if is_collection else [value]  # type: ignore[call-overload]


def _parse_text(value: object, example: str) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"must be text, such as {example}")
    return value.strip()


def parse_split_name(value: object) -> str:
    # YAML parses a name such as 2026 as an integer.
    return _parse_text(str(value) if isinstance(value, int) else value, "train")


def parse_condition(value: object) -> str | None:
    """Combines multiple conditions with AND."""
    parts = [_parse_text(item, '"stars >= 4"') for item in _to_list(value)]
    # The newline terminates a trailing SQL comment.
    if len(parts) > 1:
        return " AND ".join(f"({part}\n)" for part in parts)
    return next(iter(parts), None)


def parse_assignments(value: object) -> tuple[tuple[str, str], ...]:
    pairs = []
    for item in _to_list(value):
        if isinstance(item, Mapping):
            for name, sql in item.items():
                pairs.append((_parse_text(name, "day"), _parse_text(sql, "ts::DATE")))
        elif match := _ASSIGNMENT.fullmatch(_parse_text(item, '"NAME=SQL"')):
            pairs.append((match[2] or match[1].replace('""', '"'), match[3].strip()))
        else:
            raise ValueError('must be NAME=SQL, such as "words=len(tokens)"')
    return tuple(pairs)


def parse_function(value: object) -> object:
    return value if callable(value) else _parse_text(value, "MODULE:FUNCTION or file.py:FUNCTION")


def parse_names(value: object) -> tuple[str, ...]:
    """Parses comma-separated names. A name that contains a comma must be double-quoted."""
    lines = (line for item in _to_list(value) for line in _parse_text(item, "A,B").splitlines())
    cells = (cell.strip() for row in csv.reader(lines, skipinitialspace=True) for cell in row)
    if not (names := tuple(filter(None, cells))) and _to_list(value):
        raise ValueError("must name a column")
    return names


def parse_splits(value: object) -> tuple[tuple[str, Fraction], ...]:
    pairs: list[tuple[str, str]] = []
    for item in _to_list(value):
        if isinstance(item, Mapping):
            pairs += [(str(name), str(fraction)) for name, fraction in item.items()]
        else:
            pairs += [part.partition("=")[::2] for part in parse_names(item)]
    splits = tuple((name.strip(), _parse_fraction(fraction.strip())) for name, fraction in pairs)
    for name, _ in splits:
        if not _SPLIT_NAME.fullmatch(name):
            hint = "use letters, digits, and non-leading _ or -"
            raise ValueError(f"has the name {quote_text(name)}; {hint}")
    if len({name.lower() for name, _ in splits}) < len(splits):
        raise ValueError("names a split twice; names are case-insensitive")
    if len(splits) > MAX_SPLITS:
        raise ValueError(f"has more than the limit of {MAX_SPLITS:,} splits")
    if splits and (total := sum(fraction for _, fraction in splits)) != 1:
        raise ValueError(f"has fractions that add up to {float(total * 100):.10g}%; make that 100%")
    return splits


def _parse_fraction(text: str) -> Fraction:
    match = _FRACTION.fullmatch(text)
    if not match or not Fraction(match[1]):
        example = "train=0.9,eval=0.1 or 90%"
        raise ValueError(f"needs a fraction above 0 for each name, such as {example}")
    return Fraction(match[1]) / (100 if match[2] else 1)
