"""One declared feature, and the dtypes and encodings that it can have."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from enum import StrEnum
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from tfrecast.schema.times import DAYS

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

TEXT_DTYPES = ("string", "bytes")
# Maps each time dtype to its storage dtype.
TIME_DTYPES = {"timestamp": "int64", "date": "int32"}
DTYPES = (
    "bool",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *(f"float{bits}" for bits in (16, 32, 64)),
    *TEXT_DTYPES,
    *TIME_DTYPES,
)
VARIABLE = -1
MEDIA = ("image", "audio", "video")
NO_LABEL = -1

Dimension = int | str
# One value: text as bytes, and a time as an integer count of its unit.
Element = bytes | int | float


class Encoding(StrEnum):
    INT64_LIST = "int64_list"
    FLOAT_LIST = "float_list"
    BYTES_LIST = "bytes_list"
    RAW = "raw"
    TENSOR = "tensor"
    ZLIB = "zlib"
    RAW_ROWS = "raw_rows"
    ZLIB_ROWS = "zlib_rows"


# Maps each encoding with one bytes value per row to the encoding of that row.
ROW_ENCODINGS = {Encoding.RAW_ROWS: Encoding.RAW, Encoding.ZLIB_ROWS: Encoding.ZLIB}
PACKED_ENCODINGS = (Encoding.RAW, Encoding.TENSOR, Encoding.ZLIB)


def get_default_encoding(dtype: str) -> Encoding:
    if dtype in TEXT_DTYPES:
        return Encoding.BYTES_LIST
    return Encoding.FLOAT_LIST if dtype.startswith("float") else Encoding.INT64_LIST


def make_list_type(element: pa.DataType) -> pa.DataType:
    # Not a fixed-size list: older readers fail on null ones. BigQuery requires the name "element".
    return pa.list_(pa.field("element", element))


def format_shape(shape: Iterable[Dimension]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def get_field_values(value: DataclassInstance) -> dict[str, object]:
    """Returns the fields of a dataclass for pickling, without its cached properties."""
    return {item.name: getattr(value, item.name) for item in fields(value)}


@dataclass(frozen=True, eq=False)
class Feature:
    name: str
    key: str
    dtype: str
    encoding: Encoding
    shape: tuple[Dimension, ...] = ()
    # If true, the other options apply to each step of a feature list.
    is_sequence: bool = False
    nullable: bool = False
    # Flat, in row-major order. A single value is broadcast to a fixed shape.
    default: tuple[Element, ...] | None = None
    default_shape: tuple[int, ...] = ()
    pad: Element | None = None
    min: float | None = None
    max: float | None = None
    round: bool = False
    allow_nan: bool = False
    # Set only for timestamps.
    unit: str | None = None
    # The key of an int64 list with the dimensions of the value, or of each of its rows.
    shape_key: str | None = None
    # The keys of int64 lists with the lengths along the second axis, the third, and so on.
    row_lengths: tuple[str, ...] = ()
    # Keys that repeat `row_lengths` for `shape_key`, as TensorFlow Datasets does.
    shape_row_lengths: tuple[str, ...] = ()
    labels: tuple[str, ...] = field(default=(), repr=False)
    media: str | None = None
    line: int = field(default=0, compare=False)
    # The dimensions whose size columns were dropped, if that forced an explicit shape.
    dropped_dimensions: tuple[str, ...] = field(default=(), compare=False, repr=False)

    def __getstate__(self) -> dict[str, object]:
        return get_field_values(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Feature) and self._comparison_key == other._comparison_key

    def __hash__(self) -> int:
        return hash(self._comparison_key)

    @cached_property
    def _comparison_key(self) -> tuple[object, ...]:
        # A `default` or `pad` of NaN must equal itself.
        def normalize_nan(value: object) -> object:
            if isinstance(value, tuple):
                return tuple(map(normalize_nan, value))
            return value if value == value else "NaN"

        return tuple(normalize_nan(getattr(self, f.name)) for f in fields(self) if f.compare)

    def with_key(self, key: str) -> Feature:
        """Returns a copy with `key`. Auxiliary keys are renamed too, to avoid collisions."""
        if key == self.key:
            return self

        def make_keys(option: str, keys: tuple[str, ...]) -> tuple[str, ...]:
            return tuple(f"{key}/{option}_{level}" for level in range(len(keys)))

        return replace(
            self,
            key=key,
            shape_key=None if self.shape_key is None else f"{key}/shape",
            row_lengths=make_keys("row_lengths", self.row_lengths),
            shape_row_lengths=make_keys("shape_row_lengths", self.shape_row_lengths),
        )

    @cached_property
    def time_unit(self) -> str | None:
        """The unit of the values since the Unix epoch, or None if they are not times."""
        return DAYS if self.dtype == "date" else self.unit

    @cached_property
    def stored_dtype(self) -> str:
        """The dtype of the elements in raw bytes and tensors."""
        return TIME_DTYPES.get(self.dtype, self.dtype)

    @cached_property
    def is_text(self) -> bool:
        return self.dtype in TEXT_DTYPES

    @cached_property
    def is_packed(self) -> bool:
        """Whether the record holds all the elements inside one bytes value."""
        return self.encoding in PACKED_ENCODINGS

    @cached_property
    def is_by_rows(self) -> bool:
        """Whether the record holds one bytes value for each row."""
        return self.encoding in ROW_ENCODINGS

    @cached_property
    def has_bytes_values(self) -> bool:
        """Whether the elements are stored inside one or more bytes values."""
        return self.is_packed or self.is_by_rows

    @cached_property
    def keys(self) -> tuple[str, ...]:
        """All keys of the feature in a record. Those after the first contain int64 lists."""
        shape_keys = () if self.shape_key is None else (self.shape_key,)
        return (self.key, *self.row_lengths, *self.shape_row_lengths, *shape_keys)

    @cached_property
    def size_features(self) -> tuple[Feature, ...]:
        """A feature for each of `keys[1:]`."""
        return tuple(
            Feature(self.name, key, "int64", Encoding.INT64_LIST, (VARIABLE,), self.is_sequence)
            for key in self.keys[1:]
        )

    @cached_property
    def needs_assembly(self) -> bool:
        """Whether a value is stored in parts: by rows, or under several keys."""
        return self.is_by_rows or len(self.keys) > 1

    @cached_property
    def outer_rank(self) -> int:
        """The number of axes that index a row. The remaining axes are the row's shape."""
        return len(self.row_lengths) + 1 if self.row_lengths or self.is_by_rows else 0

    @cached_property
    def row(self) -> Feature:
        """The feature that describes one row; `self` if `outer_rank` is 0."""
        if not self.outer_rank:
            return self
        encoding = ROW_ENCODINGS.get(self.encoding, self.encoding)
        row = Feature(self.name, self.key, self.dtype, encoding, self.shape[self.outer_rank :])
        return replace(row, unit=self.unit, shape_key=self.shape_key)

    @cached_property
    def is_ragged(self) -> bool:
        """Whether a value is stored as lists of rows that may differ in size."""
        has_variable_rows = self.shape_key is not None or self.row.fixed_count is None
        return bool(self.row_lengths) or (self.is_by_rows and has_variable_rows)

    @cached_property
    def has_explicit_shape(self) -> bool:
        """Whether the record stores each row's dimensions, so that none needs to be inferred."""
        return self.encoding == Encoding.TENSOR or self.shape_key is not None

    @cached_property
    def numpy_type(self) -> np.dtype:
        return np.dtype("uint8" if self.is_text else self.stored_dtype)

    @cached_property
    def dimension_names(self) -> tuple[str, ...]:
        return tuple(size for size in self.shape if isinstance(size, str))

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """The shape, with each named dimension replaced by VARIABLE."""
        return tuple(VARIABLE if isinstance(size, str) else size for size in self.shape)

    @cached_property
    def fixed_count(self) -> int | None:
        return None if VARIABLE in self.sizes else math.prod(self.sizes)

    @cached_property
    def element_type(self) -> pa.DataType:
        if self.dtype == "timestamp":
            return pa.timestamp(self.unit, "UTC")
        # Spark and BigQuery have no float16.
        aliases = {"bytes": "binary", "float16": "float32", "date": "date32"}
        return pa.type_for_alias(aliases.get(self.dtype, self.dtype))

    @property
    def list_depth(self) -> int:
        """The number of list levels that enclose each value."""
        return len(self.shape) + self.is_sequence

    @cached_property
    def arrow_type(self) -> pa.DataType:
        arrow_type = self.element_type
        for _ in range(self.list_depth):
            arrow_type = make_list_type(arrow_type)
        return arrow_type

    @property
    def declaration(self) -> str:
        """The declaration as formatted in messages: `int64, shape [2]`."""
        is_default = self.encoding == get_default_encoding(self.dtype)
        encoding = "" if is_default else f" as {self.encoding}"
        return f"{self.dtype}{encoding}, shape {format_shape(self.shape)}"
