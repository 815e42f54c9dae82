"""`--split`: assigns each split a range of the row hash. Users rely on a stable hash."""

from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from itertools import accumulate

import numpy as np

from tfrecast.codec.flat_column import FlatColumn, to_offsets
from tfrecast.codec.rows import Rows
from tfrecast.codec.validation_result import ValidationResult
from tfrecast.kernels import hashing
from tfrecast.kernels.memory import Array, as_bytes
from tfrecast.operations.partitioner import PartitionAssignment
from tfrecast.schema.feature import Feature
from tfrecast.schema.times import NANOSECONDS

_HASH_RANGE = 1 << 64


@dataclass(frozen=True)
class SplitPartitioner:
    names: tuple[str, ...]
    # The minimum hash of each split except the first.
    starts: tuple[int, ...]
    # Indexes of the columns that are hashed.
    columns: tuple[int, ...]
    seed: int

    @staticmethod
    def from_fractions(
        split: tuple[tuple[str, Fraction], ...], columns: tuple[int, ...], seed: int
    ) -> SplitPartitioner:
        names, fractions = zip(*split, strict=True)
        starts = tuple(int(fraction * _HASH_RANGE) for fraction in accumulate(fractions[:-1]))
        return SplitPartitioner(names, starts, columns, seed)

    def assign_rows(self, rows: Rows, validation: ValidationResult) -> PartitionAssignment:
        hashes = hash_rows(rows, self.columns, self.seed)
        splits = np.searchsorted(np.array(self.starts, np.uint64), hashes, side="right")
        is_used = np.bincount(splits, minlength=len(self.names)) > 0
        used_names = [name for name, used in zip(self.names, is_used, strict=True) if used]
        return PartitionAssignment(used_names, (np.cumsum(is_used) - 1)[splits])


def hash_rows(rows: Rows, columns: tuple[int, ...], seed: int) -> Array:
    """Returns a uint64 for each row, computed from the columns at the indexes `columns`."""
    features = [rows.schema.features[index] for index in columns]
    # Names distinguish one-hot rows. A single column omits it, so equal keys get equal splits.
    names = tuple(feature.name for feature in features) if len(features) > 1 else ("",)
    hashes = np.zeros(rows.count, np.uint64)
    for index, feature, key in zip(columns, features, _hash_names(names), strict=True):
        _add_column(hashes, rows.columns[index], feature, key)
    hashing.finalize_hashes(hashes, np.uint64(seed % _HASH_RANGE))
    return hashes


@lru_cache(maxsize=8)
def _hash_names(names: tuple[str, ...]) -> Array:
    texts = [name.encode() for name in names]
    offsets = to_offsets(np.array([len(text) for text in texts]))
    return hashing.hash_texts(as_bytes(b"".join(texts)), offsets).view(np.uint64)


def _add_column(hashes: Array, column: FlatColumn, feature: Feature, key: np.uint64) -> None:
    if column.offsets is None and column.record_offsets is None:
        hashing.add_scalars(hashes, _get_hash_inputs(column, feature), column.present, key)
        return
    column = column.to_lists()
    offsets = column.get_offsets()
    if column.record_offsets is not None:
        offsets = offsets[column.record_offsets]
    hashing.add_lists(hashes, _get_hash_inputs(column, feature), offsets, key)


def _get_hash_inputs(column: FlatColumn, feature: Feature) -> Array:
    """Returns the values of `column` in a dtype that the kernels accept."""
    if column.string_offsets is not None:
        return hashing.hash_texts(column.values, column.string_offsets)
    if feature.dtype == "float16":
        return column.values.astype(np.float32)
    if feature.dtype == "timestamp":
        # Wraps around, as the hash's other arithmetic does.
        return column.values * NANOSECONDS[str(feature.unit)]
    return column.values
