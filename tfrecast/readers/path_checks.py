"""Selects a split, and checks that the splits and partition keys of all input files agree."""

from os.path import commonprefix

from tfrecast.errors import DataError, UsageError
from tfrecast.formatting import quote_text, suggest_choice
from tfrecast.limits import MAX_SPLITS
from tfrecast.options import SHARD_FILE
from tfrecast.readers.discovery import InputFile, get_parent
from tfrecast.readers.partition_keys import SKIP_KEYS_HINT, is_partition_directory
from tfrecast.readers.split_names import infer_file_splits, qualify_splits
from tfrecast.storage.base import get_basename

MERGE_SPLITS_HINT = "to merge them, pass a glob in quotes, such as 'DIR/**'"


def get_split_names(files: list[InputFile]) -> tuple[str, ...]:
    """Returns the names in alphabetical order, with train first."""
    names = {file.split for file in files if file.split}
    return tuple(sorted(names, key=lambda name: (name.lower() != "train", name)))


def resolve_splits(files: list[InputFile], input_split: str | None) -> list[InputFile]:
    """Returns files that all have a split, or none. Selecting `input_split` clears the split."""
    if not input_split and not get_split_names(files):
        return files
    by_name = infer_file_splits([file.path for file in files if not file.split])
    by_name = qualify_splits(by_name, reserved=get_split_names(files))
    files = [file._replace(split=file.split or by_name.get(file.path)) for file in files]
    names = get_split_names(files)
    if input_split:
        if input_split not in names:
            hint = "it has none; omit --input_split"
            hint = suggest_choice(input_split, names) if names else hint
            raise UsageError(f"the input has no split {quote_text(input_split)}", hint)
        return [file._replace(split=None) for file in files if file.split == input_split]
    if len(names) > MAX_SPLITS:
        raise UsageError(
            f"the input's names give {len(names):,} splits ({', '.join(names[:3])}, ...);"
            f" the maximum is {MAX_SPLITS:,}",
            "convert each split with a glob of its own, such as 'DIR/train*'",
        )
    if unassigned := next((file for file in files if not file.split), None):
        raise UsageError(
            f"{unassigned.path} belongs to none of the input's splits ({', '.join(names)})",
            f"move or rename it, or read one split with --input_split; {MERGE_SPLITS_HINT}",
        )
    if len({name.casefold() for name in names}) < len(names):
        message = f"some of the input's splits ({', '.join(names)}) differ only by letter case"
        raise UsageError(message, "give them one spelling")
    return files


def get_single_split_warnings(files: list[InputFile], directories: list[str]) -> list[str]:
    """One split word does not define splits: dev and prod may be any two sources."""
    directory_set = set(directories)
    paths = [f.path for f in files if not f.split and get_parent(f.path) in directory_set]
    by_name = infer_file_splits(paths)
    if len(set(by_name.values())) != 1 or len(by_name) == len(paths):
        return []
    path, name = next(iter(by_name.items()))
    return [
        f"{get_basename(path)} is named like a split, but is merged with files that are not;"
        f" --input_split {name} reads it separately"
    ]


def check_partition_keys(files: list[InputFile]) -> None:
    def get_keys(file: InputFile) -> list[str]:
        return sorted(key for key, _ in file.partition_keys)

    # An empty split has no partitions, so tfrecast writes its empty shards in the split directory.
    with_keys = {file.split for file in files if file.partition_keys}
    keyless = {file.split for file in files if file.split} - with_keys
    candidates = (file.path for file in files if file.split in keyless)
    empty = {path for path in candidates if SHARD_FILE.fullmatch(get_basename(path))}
    compared = [file for file in files if file.path not in empty] or files
    first = compared[0]
    if other := next((file for file in compared if get_keys(file) != get_keys(first)), None):
        actual, expected = (", ".join(get_keys(file)) or "none" for file in (other, first))
        raise DataError(
            f"its key=value directories ({actual}) differ from those of {first.path} ({expected})",
            f"put every file under the same keys, or convert them separately; {SKIP_KEYS_HINT}",
            "inconsistent_folders",
            file=other.path,
        )


def get_unread_key_warnings(files: list[InputFile]) -> list[str]:
    """Warns of partition directories that `--input` names individually, as a shell glob does."""
    # `commonpath` would drop a slash of s3://.
    ancestor = get_parent(commonprefix([file.path for file in files]))  # noqa: RUF071
    for file in files:
        relative_path = get_parent(file.path)[len(ancestor) :]
        names = list(filter(is_partition_directory, relative_path.split("/")))
        if len(names) > len(file.partition_keys):
            return [
                f"directories such as {names[0]} are named in --input, so they give no column;"
                f" to read their values, pass {ancestor} or a glob in quotes"
            ]
    return []
