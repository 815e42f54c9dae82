"""The `Source` and `Block` protocols: a source splits files into ranges and reads blocks."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from tfrecast.codec.flat_column import FlatColumn
from tfrecast.codec.key_presence import KeyPresence
from tfrecast.codec.records import Records
from tfrecast.codec.rows import RecordLocations
from tfrecast.codec.validation_result import ValidationResult
from tfrecast.errors import DataError
from tfrecast.kernels.memory import Array
from tfrecast.readers.discovery import InputFile
from tfrecast.schema.schema import Schema


class FileRange(NamedTuple):
    """A file, or a range of an uncompressed file that starts and ends at record boundaries."""

    path: str
    start: int = 0
    end: int | None = None
    first_record: int = 0
    max_records: int | None = None
    # Records to skip after `start`; `first_record` is the index of the first skipped one.
    skip_count: int = 0
    # `start` and `end` are unverified record boundaries, and `first_record` is unknown.
    is_speculative: bool = False
    # The path of a local copy to read instead of `path`.
    local_copy: str | None = None


class RecordMap(NamedTuple):
    """A sample of a file's record indexes and their offsets, from 0 to the record count."""

    indexes: list[int]
    offsets: list[int]
    local_copy: str | None = None


@dataclass
class FileSummary:
    compression: str
    records: int = 0


@dataclass
class ReadLog:
    """The metrics and errors that a source collects while it reads."""

    files: dict[str, FileSummary] = field(default_factory=dict)
    damage_errors: list[DataError] = field(default_factory=list)
    keys: KeyPresence = field(default_factory=KeyPresence)
    # Before decompression.
    bytes_read: int = 0
    framing_seconds: float = 0

    def merge_log(self, other: ReadLog) -> None:
        for path, summary in other.files.items():
            self.files.setdefault(path, FileSummary(summary.compression)).records += summary.records
        self.damage_errors += other.damage_errors
        self.keys.merge_from(other.keys)
        self.bytes_read += other.bytes_read
        self.framing_seconds += other.framing_seconds


class Block(Protocol):
    """A few megabytes of unvalidated records. `rows` are ascending indexes into the block.

    A method returns None if it adds violations to `validation`. Their indexes refer to `rows`.
    """

    def __len__(self) -> int: ...

    def get_locations(self, rows: Array) -> RecordLocations: ...

    def decode_columns(
        self, rows: Array, schema: Schema, validation: ValidationResult
    ) -> list[FlatColumn] | None:
        """Returns one column for each feature of `schema`."""

    def get_examples(self, rows: Array, validation: ValidationResult) -> Records | None:
        """Returns the serialized records, for commands that have no schema."""

    def get_raw_records(self, rows: Array) -> Records:
        """Returns the records' bytes without validation, for the rejects file."""


class Source(Protocol):
    """A frozen, picklable value."""

    def read_blocks(
        self, ranges: Iterable[FileRange], log: ReadLog, skip_damage: bool, schema: Schema | None
    ) -> Iterator[Block]:
        """Stops at the first damaged file, or with `skip_damage` continues with the next range.

        Blocks will be decoded with `schema`, so columns that it omits need not be read.
        """

    def split_file(self, file: InputFile, offsets: list[int], speculate: bool) -> list[FileRange]:
        """Returns contiguous ranges of `file`, split near each of the ascending `offsets`.

        With `speculate`, boundaries are speculative if exact ones require a download.
        """

    def map_records(
        self, file: InputFile, spacing: int, local_copy: str | None = None
    ) -> RecordMap | None:
        """Returns an entry about every `spacing` bytes, or None if that requires a full read.

        A remote file that this downloads may be cached at the path `local_copy`.
        """
