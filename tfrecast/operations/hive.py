"""Formats Hive directory names, `column=value`, that DuckDB, pyarrow and Spark parse equally."""

import re

from tfrecast.errors import DataError, UsageError
from tfrecast.formatting import quote_identifier, quote_text
from tfrecast.limits import MAX_DIRECTORY_NAME_BYTES
from tfrecast.readers.partition_keys import NULL_VALUE
from tfrecast.schema.feature import Feature
from tfrecast.schema.times import UNIT_NAMES, format_time

_MICROSECOND_DIGITS = 6
# The characters that Spark escapes, and NUL, which is invalid in a path.
_SPECIAL_CHAR = re.compile(r"""[\x00-\x1f\x7f"#%'*/:=?\\{\[\]^]""")
# Spark skips a directory that ends in ._COPYING_, and DuckDB 1 parses NULL as a null.
# Azure does not preserve a dot at the end of a path segment.
_ESCAPED_CHAR = re.compile(rf"{_SPECIAL_CHAR.pattern}|\.(?=(?:_COPYING_)?\Z)|\A[Nn](?=(?i:ull)\Z)")


def check_column(feature: Feature) -> None:
    """Raises `UsageError` unless `feature` can be encoded in directory names."""
    name, column = feature.name, quote_identifier(feature.name)
    hint = _format_add_hint(column)
    if feature.shape or feature.is_sequence:
        cause, hint = "is a list", _format_add_hint(f"{column}[1]")
    elif feature.dtype.startswith("float"):
        cause = "contains floats, which have no exact directory names"
        hint = _format_add_hint(f"floor({column})::BIGINT")
    elif feature.dtype == "bytes":
        cause = "contains bytes"
        hint = f"declare it as `string`, or {_format_add_hint(f'hex({column})')}"
    elif name.startswith(("_", ".")):
        cause = f"starts with {name[0]}, and readers skip such directories"
    elif special := _SPECIAL_CHAR.search(name):
        # DuckDB does not unescape the column's name.
        cause = f"has {quote_text(special[0])} in its name, which a directory name cannot preserve"
    elif len(f"{name}={NULL_VALUE}".encode()) > MAX_DIRECTORY_NAME_BYTES:
        cause = "has a name that is too long for a directory"
    else:
        return
    raise UsageError(f"--partition_by: column {quote_text(name)} {cause}", hint)


def format_directory_name(feature: Feature, value: str | int | None) -> str:
    """Raises `DataError` for a `value` that would not round-trip."""
    name = f"{feature.name}={NULL_VALUE if value is None else _format_value(feature, value)}"
    if (size := len(name.encode())) > MAX_DIRECTORY_NAME_BYTES:
        raise DataError(
            f"{quote_text(str(value), 40)} requires a directory name of {size:,} bytes;"
            f" the limit is {MAX_DIRECTORY_NAME_BYTES}",
            _format_add_hint(f"md5({quote_identifier(feature.name)})"),
        )
    return name


def _format_value(feature: Feature, value: str | int) -> str:
    if not isinstance(value, str):
        unit = feature.time_unit
        return _escape_text(_format_time(feature, value, unit)) if unit else str(value).lower()
    if value in ("", NULL_VALUE):
        nullif = f"nullif({quote_identifier(feature.name)}, '{value}')"
        raise DataError(
            f"{quote_text(value)} cannot name a partition: readers would parse it as null",
            f"replace it with null or another value:  {_format_add_option(feature.name, nullif)}",
        )
    return _escape_text(value)


def _format_time(feature: Feature, epoch_offset: int, unit: str) -> str:
    """Returns `2027-01-31`, or `2027-01-31 08:00:00.25` in UTC."""
    text, column = format_time(epoch_offset, unit), quote_identifier(feature.name)
    if isinstance(text, int):
        raise DataError(
            f"{epoch_offset} {UNIT_NAMES[unit]} from 1970 is outside the years 1 to 9999,"
            " which a partition name supports",
            f"check the column's unit, or {_format_add_hint(f'year({column})')}",
        )
    date_time, _, fraction = text.removesuffix("Z").replace("T", " ").partition(".")
    fraction = fraction.rstrip("0")
    if len(fraction) > _MICROSECOND_DIGITS:
        message = f"{text} has nanoseconds, which Spark would drop from a partition name"
        raise DataError(message, _format_add_hint(f"{column}::DATE"))
    return f"{date_time}.{fraction}" if fraction else date_time


def _escape_text(text: str) -> str:
    return _ESCAPED_CHAR.sub(lambda match: f"%{ord(match[0]):02X}", text)


def _format_add_option(name: str, expression: str) -> str:
    """Returns an `--add` option, quoted for a shell."""
    return '--add "' + re.sub(r'["$`\\]', r"\\\g<0>", f"{name}={expression}") + '"'


def _format_add_hint(expression: str) -> str:
    return f"partition by a new column, such as {_format_add_option('part', expression)}"
