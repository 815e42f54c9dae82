"""File and directory names in an output directory and its meta directory."""

import re
from collections.abc import Iterable

from tfrecast.errors import UsageError
from tfrecast.storage.base import get_basename, get_scheme

SUCCESS, REPORT, SCHEMA, JOURNAL = "_SUCCESS", "report.json", "schema.yaml", "publishing.json"
STATS = "stats.json"
FAILED, REJECTS, STAGING, CACHE_INDEX = "failed", "rejects", "staging", "pieces.ledger"
META_ENTRY_NAMES = (FAILED, JOURNAL, CACHE_INDEX, REJECTS, REPORT, SCHEMA, STAGING)
# Stored outputs may have rejects with the suffix.
REJECTS_FILE = re.compile(r"rejects-[0-9]{6,}(\.parquet)?")


def format_shard_name(index: int, shard_count: int, suffix: str) -> str:
    digits = max(5, len(str(shard_count - 1)))
    return f"part-{index:0{digits}}-of-{shard_count:0{digits}}{suffix}"


def format_rejects_path(index: int) -> str:
    """Omits the suffix, so that a glob such as `lake/**/*.parquet` does not match the file."""
    return f"{REJECTS}/rejects-{index:06}"


def is_root(path: str) -> bool:
    scheme, _, rest = path.partition("://")
    # Azure names an account before the container.
    return path == "/" or (rest or path).count("/") <= (1 if scheme == "azfs" else 0)


def resolve_meta_directory(output: str, meta_dir: str | None) -> str:
    if meta_dir is None:
        if is_root(output) or "=" in get_basename(output):
            reason = "a partition, so a sibling would be read as data"
            message = f"{output} is {'a root' if is_root(output) else reason}"
            raise UsageError(message, "pass --meta_dir, outside the table")
        return output + ".meta"
    if get_scheme(meta_dir) != get_scheme(output):
        hint = "shards are staged there and then moved, so put both on one kind of storage"
        raise UsageError("--meta_dir and --output are on different file systems", hint)
    return meta_dir


def list_ancestors(paths: Iterable[str]) -> set[str]:
    """Returns every ancestor directory of the relative `paths`, with "" for the root."""
    parents = {path.rpartition("/")[0] for path in paths}
    return {"", *(p.rsplit("/", depth)[0] for p in parents for depth in range(p.count("/") + 1))}
