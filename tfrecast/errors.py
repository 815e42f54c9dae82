"""The errors that tfrecast reports, with their fields, exit codes and formatting."""

from dataclasses import asdict, dataclass
from typing import Any, ClassVar

from tfrecast.formatting import escape_text, quote_text


@dataclass(eq=False)
class TfrecastError(Exception):
    message: str
    hint: str | None = None

    exit_code: ClassVar[int]

    def format_lines(self) -> list[str]:
        """Returns the location and the cause. `__str__` appends the hint."""
        return [self.message]

    def __str__(self) -> str:
        hint = [f"hint: {self.hint}"] if self.hint else []
        return "\n  ".join(map(escape_text, self.format_lines() + hint))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.message,), self.__dict__

    def to_json(self) -> dict[str, Any]:
        return {"type": type(self).__name__, **asdict(self)}

    @staticmethod
    def from_json(fields: dict[str, Any]) -> TfrecastError:
        classes = {cls.__name__: cls for cls in (*TfrecastError.__subclasses__(), AccessError)}
        return classes[fields["type"]](**{k: v for k, v in fields.items() if k != "type"})


@dataclass(eq=False)
class DataError(TfrecastError):
    """Invalid data. Indexes are 0-based within a file; offsets are in the uncompressed stream."""

    reason: str | None = None
    feature: str | None = None
    file: str | None = None
    record_index: int | None = None
    byte_offset: int | None = None

    exit_code = 1

    @property
    def location(self) -> str:
        parts = [self.file] if self.file else []
        if self.record_index is not None:
            offset = "" if self.byte_offset is None else f" (byte {self.byte_offset})"
            parts.append(f"record {self.record_index}{offset}")
        return ", ".join(parts)

    def format_lines(self) -> list[str]:
        feature = "" if self.feature is None else f"feature {quote_text(self.feature)}"
        heading = ": ".join(filter(None, [self.location, feature]))
        return [*filter(None, [heading]), *self.message.split("\n")]


class UsageError(TfrecastError):
    """Invalid options, or an output that must not be modified."""

    exit_code = 2


@dataclass(frozen=True)
class SchemaIssue:
    file: str
    line: int
    message: str


@dataclass(eq=False)
class SchemaError(TfrecastError):
    """All the issues in a schema or a job file."""

    mistakes: tuple[SchemaIssue, ...] = ()

    exit_code = 2

    def __post_init__(self) -> None:
        # `from_json` passes dicts.
        self.mistakes = tuple(SchemaIssue(**m) if isinstance(m, dict) else m for m in self.mistakes)

    def format_lines(self) -> list[str]:
        return [self.message, *(f"{m.file}:{m.line}: {m.message}" for m in self.mistakes)]


class StorageError(TfrecastError):
    """A disk or an object store failed, or another run has locked the output. Retryable."""

    exit_code = 3


class AccessError(StorageError):
    """An object store denied access, or the bucket does not exist. Not retryable."""

    exit_code = 2


class WorkerError(TfrecastError):
    """The runner or one of its workers failed. Retryable."""

    exit_code = 3
