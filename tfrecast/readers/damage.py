"""The errors for unreadable files, each with its reason and hint."""

from tfrecast.errors import DataError
from tfrecast.formatting import format_count, format_size

_ALLOW_DAMAGED_HINT = "or keep the records before this one with --allow_damaged"
_RECOPY_HINT = f"copy or write the file again, {_ALLOW_DAMAGED_HINT}"


def make_missing_file_error(path: str) -> DataError:
    message = "the file was deleted during the run, or is a dangling link"
    return DataError(message, "restore it and run again", "input_changed", file=path)


def detect_lfs_pointer(start: bytes) -> DataError | None:
    if not start.startswith(b"version https://git-lfs"):
        return None
    message = "Git LFS pointer: the data itself was never fetched"
    return DataError(message, "run `git lfs pull`", "git_lfs_pointer")


def make_not_parquet_error(start: bytes) -> DataError:
    if pointer := detect_lfs_pointer(start):
        return pointer
    hint = "convert it separately, or exclude it with a glob in quotes, such as 'data/*.parquet'"
    return DataError("not a Parquet file, unlike others in the input", hint, "not_parquet")


def make_truncated_file_error(actual_bytes: int, size: int | None) -> DataError:
    part = "a record's header" if size is None else f"a record of {format_count(size, 'byte')}"
    message = f"truncated file: it ends {format_count(actual_bytes, 'byte')} into {part}"
    return DataError(message, _RECOPY_HINT, "truncated_file")


def make_truncated_stream_error(compression: str) -> DataError:
    message = f"truncated {compression}: the file ends before the compressed stream does"
    return DataError(message, _RECOPY_HINT, f"truncated_{compression}")


def make_corrupt_stream_error(compression: str, cause: object) -> DataError:
    return DataError(f"corrupt {compression}: {cause}", _RECOPY_HINT, f"corrupt_{compression}")


def make_corrupt_length_error() -> DataError:
    message = "corrupt length: the header fails its CRC, so no later record can be found"
    return DataError(message, _RECOPY_HINT, "corrupt_length")


def make_record_size_error(size: int) -> DataError:
    message = f"record too large: {format_size(size)} exceeds the limit of 1 GiB"
    return DataError(message, f"write smaller records, {_ALLOW_DAMAGED_HINT}", "record_too_large")


def make_window_size_error(max_bytes: int) -> DataError:
    message = f"zstd window too large: a frame needs more than the limit of {max_bytes >> 20} MiB"
    hint = "decompress the file with `zstd -d --long=31`, or compress it with a smaller window"
    return DataError(message, hint, "window_too_large")
