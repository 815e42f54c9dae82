"""Parses the names of `key=value` directories, as Hive and Spark write them."""

import os
from urllib.parse import unquote, unquote_to_bytes

from tfrecast.codec.validation_result import Reason
from tfrecast.errors import DataError
from tfrecast.formatting import quote_text

NULL_VALUE = "__HIVE_DEFAULT_PARTITION__"
SKIP_KEYS_HINT = "to read the files without their partition keys, name each directory in --input"

# Outermost directory first. A value need not be UTF-8.
PartitionKeys = tuple[tuple[str, bytes | None], ...]


def is_partition_directory(name: str) -> bool:
    return name.find("=") > 0


def parse_partition_keys(root: str, directory: str) -> PartitionKeys:
    keys: dict[str, bytes | None] = {}
    for name in filter(is_partition_directory, directory[len(root) :].split("/")):
        escaped, _, value = name.partition("=")
        if (key := unquote(escaped)) in keys:
            message = f"two of the directories on this path have the key {quote_text(key)}"
            hint = f"rename one of them; {SKIP_KEYS_HINT}"
            raise DataError(message, hint, "inconsistent_folders", file=directory)
        keys[key] = None if value == NULL_VALUE else unquote_to_bytes(os.fsencode(value))
    return tuple(keys.items())


def describe_key_conflict(key: str) -> tuple[str, str]:
    """Returns a message and a hint."""
    return (
        f"the record and the name of its directory have different values for {quote_text(key)}",
        f"move the record, or rename the directories' key; {SKIP_KEYS_HINT}",
    )


def check_record_value(key: str, record_value: object, text: str | None, path: str) -> None:
    """Raises `DataError` unless `text`, parsed as the type of `record_value`, equals it."""
    try:
        if isinstance(record_value, int | float) and text is not None:
            is_equal = type(record_value)(text) == record_value
        else:
            is_equal = record_value in (text, None)
    except ValueError:
        is_equal = False
    if not is_equal:
        raise DataError(*describe_key_conflict(key), Reason.ALSO_IN_FOLDER.value, key, path)
