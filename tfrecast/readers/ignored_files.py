"""Classifies the files that wildcards skip: temporary files and names that start with _."""

import re

from tfrecast.errors import DataError
from tfrecast.kernels.framing import HEADER_BYTES
from tfrecast.readers.compression import Decompressor, detect_compression, has_record_header
from tfrecast.storage.base import FileInfo, Storage, get_basename

# Each pattern requires a random part as well as a marker, so that data files never match.
_MARKERS = ("beam-temp", "temp-beam", ".tmp", ".tempstate", "_temp_", "incomplete")
_UUID = "[0-9a-f]{32}"
_FILE_NAMES = (
    # TensorFlow's atomic writes and checkpoints.
    rf".+\.tmp{_UUID}",
    r".+\.tempstate[0-9]{6,}",
    # TensorFlow Datasets, current and older releases.
    rf"incomplete\.{_UUID}\..+",
    rf".+\.incomplete(_?{_UUID}|[A-Z0-9]{{6}})",
    r".+-of-[0-9]+\.incomplete",
)
_DIRECTORY_NAMES = (
    # Beam in Python. The random part requires a digit and a letter, to exclude dates and words.
    rf"beam-temp-.*-({_UUID}|(?=[0-9]*[a-f])(?=[a-f]*[0-9])[0-9a-f]{{6,}})",
    # Beam in Java, before it began to hide the directory.
    r"temp-beam-[0-9]{4}-[0-9]{2}-[0-9]{2,3}_[-0-9]+",
    rf".+_temp_{_UUID}",
    r"incomplete\.[A-Z0-9]{6}_.+",
    r".+\.incomplete[A-Z0-9]{6}",
)
_FILE = re.compile("|".join(_FILE_NAMES), re.DOTALL)
_DIRECTORY = re.compile("|".join(_DIRECTORY_NAMES), re.DOTALL)


def is_temporary(name: str, is_directory: bool) -> bool:
    return bool((_DIRECTORY if is_directory else _FILE).fullmatch(name))


def shares_marker(pattern: str, name: str) -> bool:
    """Returns whether `pattern` contains a marker of `name`, as `beam-temp-*` does."""
    return any(marker in pattern and marker in name for marker in _MARKERS)


# Parquet summary files, commit markers, and the work files of Hadoop, Hive and Flume.
_WRITER_METADATA = re.compile(
    r"_(common_)?metadata|_SUCCESS|_(started|committed)_.*|_(tmp|temporary)(\..*)?|.*\.tmp"
)
# The tags of a message, of its first map entry and of that entry's key, with lengths between.
_EXAMPLE_START = re.compile(
    rb"(\x0a\x00)?[\x0a\x12][\x80-\xff]*[^\x80-\xff]\x0a[\x80-\xff]*[^\x80-\xff]\x0a"
)
_SNIFFED_BYTES = 64


def is_writer_metadata(name: str) -> bool:
    return bool(_WRITER_METADATA.fullmatch(name))


def has_data(path: str, entry: FileInfo, storage: Storage) -> bool:
    """Returns whether the file is Parquet, or TFRecords of Examples or with a TFRecord extension.

    Other TFRecord files are sidecars, such as the `_stats.pb` of TensorFlow Data Validation.
    """
    if entry.size < HEADER_BYTES:
        return False
    try:
        with storage.open_file(path) as file:
            compression = detect_compression(file, "")
            content = file if compression == "none" else Decompressor(file, compression)
            start = content.read(_SNIFFED_BYTES)
    except DataError, FileNotFoundError:
        return False
    has_examples = bool(_EXAMPLE_START.match(start, HEADER_BYTES)) or ".tfr" in get_basename(path)
    return start.startswith(b"PAR1") or (has_record_header(start) and has_examples)
