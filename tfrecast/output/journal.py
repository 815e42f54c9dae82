"""The journal, which lets any later run roll an unfinished commit forward or back."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from tfrecast.errors import TfrecastError
from tfrecast.output.names import SCHEMA
from tfrecast.output.report import Report
from tfrecast.output.staging import RUN_ID

# The stored key of each `Journal` field, in field order.
_JSON_KEYS = ("run_id", "tfrecast_files", "new", "old", "was_marked", "documents", "report")


class DatasetFile(NamedTuple):
    """A file of the new or the old dataset. The journal stores its fields by position."""

    # Relative to the meta directory or to the output.
    path: str
    is_meta: bool
    bytes: int
    # Either one identifies the file at `path`. Empty if unknown.
    checksum: str
    identity: str
    # Its name in the staging directory, before it is moved.
    staged_as: str | None = None


class Journal(NamedTuple):
    run_id: str
    # Every path that the commit may have left in the output directory.
    managed_paths: list[str]
    # None if that dataset cannot be restored; a journal of format version 1 has neither.
    new_files: list[DatasetFile] | None = None
    old_files: list[DatasetFile] | None = None
    # Whether the old dataset had its _SUCCESS.
    had_success_marker: bool = False
    # Every path that the commit may have left in the meta directory, except the report.
    documents: Sequence[str] = (SCHEMA,)
    # The report of the new dataset.
    report: Report | None = None

    def to_json(self) -> bytes:
        return json.dumps(dict(zip(_JSON_KEYS, self, strict=True))).encode()

    @staticmethod
    def from_json(text: bytes) -> Journal:
        """Raises `ValueError` or `TypeError` unless `text` is a valid journal."""
        stored = dict.items(json.loads(text))
        raw = Journal(**{Journal._fields[_JSON_KEYS.index(key)]: value for key, value in stored})
        new, old = (
            None if files is None else [DatasetFile(*file) for file in files]
            for files in (raw.new_files, raw.old_files)
        )
        # Recovery moves and deletes these paths, so they must not escape their directories.
        names = [n for f in (*(new or ()), *(old or ())) for n in (f.path, f.staged_as) if n]
        if not RUN_ID.fullmatch(raw.run_id) or any(
            {"", ".."} & set(str.split(name, "/"))
            for name in (*raw.managed_paths, *raw.documents, *names)
        ):
            raise ValueError("not a journal")
        return raw._replace(new_files=new, old_files=old)


@contextmanager
def suppress_if_done(is_done: Callable[[], object]) -> Iterator[None]:
    """Suppresses an error if `is_done()`: runners may run a task twice, even concurrently."""
    try:
        yield
    except OSError, TfrecastError:
        if not is_done():
            raise
