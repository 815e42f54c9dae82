"""Column definitions, shared by the generator, tfrecast's schema and the peers."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa

Kind = Literal["int64_list", "float_list", "bytes_list"]
Sampler = Callable[[np.random.Generator, int], np.ndarray]


@dataclass(frozen=True)
class Storage:
    """The Parquet settings that a peer's author would choose for a column."""

    encoding: str
    codec: str


@dataclass(frozen=True)
class Length:
    """A leading dimension that varies by record, equal in columns with the same `name`."""

    low: int
    high: int
    name: str | None = None


@dataclass(frozen=True)
class Column:
    name: str
    dtype: str
    sampler: Sampler
    storage: Storage
    length: Length | None = None
    fixed_shape: tuple[int, ...] = ()
    encoding: Literal["raw", "tensor"] | None = None
    null_ratio: float = 0  # The fraction of records without the key. For scalars only.
    is_sequence: bool = False  # A feature list, with `length` steps of `fixed_shape`.

    @property
    def fixed_size(self) -> int:
        return math.prod(self.fixed_shape)

    @property
    def kind(self) -> Kind:
        if self.encoding or self.dtype in ("string", "bytes"):
            return "bytes_list"
        return "float_list" if self.dtype.startswith("float") else "int64_list"

    @property
    def element_type(self) -> pa.DataType:
        return pa.binary() if self.dtype == "bytes" else pa.type_for_alias(self.dtype)

    @property
    def field(self) -> pa.Field:
        arrow_type = self.element_type
        for size in reversed(self.fixed_shape):
            arrow_type = pa.list_(pa.field("element", arrow_type, nullable=False), size)
        if self.length:
            arrow_type = pa.list_(pa.field("element", arrow_type, nullable=False))
        return pa.field(self.name, arrow_type, nullable=self.null_ratio > 0)

    @property
    def declaration(self) -> dict[str, Any]:
        """The column in tfrecast's schema language."""
        leading = [self.length.name or -1] if self.length and not self.is_sequence else []
        options = {
            "dtype": self.dtype,
            "shape": [*leading, *self.fixed_shape],
            "encoding": self.encoding,
            "nullable": self.null_ratio > 0,
        }
        return {name: value for name, value in options.items() if value}


def make_arrow_schema(columns: Iterable[Column]) -> pa.Schema:
    return pa.schema(column.field for column in columns)
