"""The interface of shard formats.

Each format encodes rows as Arrow batches and writes those batches, so spilling, shuffling and
sharding are independent of the format.
"""

from abc import ABC, abstractmethod
from typing import ClassVar, Protocol

import pyarrow as pa

from tfrecast.codec.rows import Rows
from tfrecast.codec.validation_result import ValidationResult
from tfrecast.schema.schema import Schema
from tfrecast.sizes import Sizes
from tfrecast.storage.checksum import ChecksumWriter


class BatchWriter(Protocol):
    # The size of the batches that `flush_buffer` would write and release.
    buffered_bytes: int
    # Estimates of the memory that only `close` frees. `footer_bytes` grows with the file, and
    # `working_bytes` is reused for each row.
    footer_bytes: int
    working_bytes: int

    def write_batch(self, batch: pa.RecordBatch) -> None: ...

    def flush_buffer(self) -> None:
        """Writes and releases the buffered batches."""

    def close(self) -> None: ...


class ShardFormat(ABC):
    """A frozen, picklable value, registered in `options.FORMATS`."""

    # Whether a row is stored as the payload that the schema declares, such as an Example.
    stores_records: ClassVar[bool] = False

    @classmethod
    @abstractmethod
    def from_schema(cls, schema: Schema, compression: str | None) -> ShardFormat:
        """`schema` has the columns of the files, without the partition columns."""

    @property
    @abstractmethod
    def suffix(self) -> str: ...

    @property
    @abstractmethod
    def batch_schema(self) -> pa.Schema: ...

    @abstractmethod
    def check_columns(self, output_schema: Schema) -> None:
        """Raises for columns, including partition columns, that readers would misread."""

    @abstractmethod
    def encode_rows(self, rows: Rows, validation: ValidationResult) -> pa.RecordBatch | None:
        """Encodes `rows` without their partition columns. Returns None if it added violations."""

    @abstractmethod
    def make_writer(self, file: ChecksumWriter, sizes: Sizes) -> BatchWriter: ...
