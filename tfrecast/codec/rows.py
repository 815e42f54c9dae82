"""`Rows`, the data that flows from a source through operations and a partitioner to a sink."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from tfrecast.codec.flat_column import FlatColumn
from tfrecast.kernels.memory import Array
from tfrecast.schema.schema import Schema


class RecordLocations(NamedTuple):
    """The input locations of records. Each array has one item per record."""

    files: Array
    record_indexes: Array
    byte_offsets: Array


class Origins(NamedTuple):
    """The index in its block of the record that produced each row."""

    # Sorted and unique.
    indexes: Array
    # Takes a subset of `indexes`.
    locate_records: Callable[[Array], RecordLocations]


@dataclass(frozen=True)
class Rows:
    """One validated column for each feature of `schema`."""

    schema: Schema
    columns: list[FlatColumn]
    count: int
    # None after a `--map`, whose rows need not match records one to one.
    origins: Origins | None
