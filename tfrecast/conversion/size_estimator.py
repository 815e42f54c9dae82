"""Estimates the encoded size of shards, for `--shard_size`.

Encoding samples of the rows gives a curve of output bytes against rows. If the shards planned from
that curve miss the size, their actual sizes correct it and they are planned again.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tfrecast.conversion.sharding import check_shard_count
from tfrecast.formatting import format_count, format_size
from tfrecast.kernels.memory import Array
from tfrecast.limits import MIB
from tfrecast.output.formats import ShardFormat
from tfrecast.output.shards import ShardWriter
from tfrecast.sizes import Sizes

# In smaller samples, headers and footers would outweigh the data.
_MIN_SAMPLE_BYTES, _MAX_SAMPLE_BYTES = 32 * 1024, MIB
_SEGMENTS_PER_SHARD = 16
# Shards are rewritten above the first relative error, and get a warning above the second.
_TARGET_ERROR, MAX_SIZE_ERROR = 0.2, 0.25


def _estimate_rows(batch: pa.RecordBatch, size: int) -> int:
    return max(1, len(batch) * size // max(batch.nbytes, 1))


def measure_encoded_size(
    shard_format: ShardFormat, sizes: Sizes, batches: list[pa.RecordBatch]
) -> int:
    with ShardWriter(shard_format, sizes) as writer:
        for batch in batches:
            writer.write_batch(batch)
    return writer.output.size


class SizeEstimator:
    """Estimates the output bytes of each segment of rows."""

    def __init__(
        self, shard_format: ShardFormat, sizes: Sizes, shard_size: int, calibrates: bool
    ) -> None:
        self._format, self._sizes, self._shard_size = shard_format, sizes, shard_size
        self._segment_bytes = shard_size / _SEGMENTS_PER_SHARD
        # One sample does not represent rows that may fill several shards.
        self._bytes_per_sample = max(shard_size, _MIN_SAMPLE_BYTES)
        self._ratio = self._until_sample = 0.0
        self._first_rows: list[pa.RecordBatch] | None = None
        if calibrates and shard_size > _MAX_SAMPLE_BYTES:
            self._first_rows = []
        # Rows and bytes.
        self.segments: list[list[float]] = []
        # Actual over estimated bytes. Dictionaries compress better in a complete row group.
        self.correction = 1.0

    def add_batch(self, batch: pa.RecordBatch) -> None:
        step = _estimate_rows(batch, self._bytes_per_sample)
        for start in range(0, len(batch), step):
            self._measure_batch(batch[start : start + step])

    def calibrate_estimate(self) -> None:
        """Sets `correction` from the actual size of the first rows, at most once."""
        if self._first_rows:
            actual_size = measure_encoded_size(self._format, self._sizes, self._first_rows)
            self.correction = actual_size / self._estimate
        self._first_rows = None

    @property
    def _estimate(self) -> float:
        return sum(size for _, size in self.segments)

    def _measure_batch(self, batch: pa.RecordBatch) -> None:
        if self._until_sample <= 0:
            sample = batch[: _estimate_rows(batch, _MAX_SAMPLE_BYTES)]
            encoded_size = measure_encoded_size(self._format, self._sizes, [sample])
            self._ratio = encoded_size / max(sample.nbytes, 1)
            self._until_sample = self._bytes_per_sample / 2
        self._until_sample -= batch.nbytes
        self._add_segment(batch, self._ratio)
        if self._first_rows is not None:
            self._first_rows.append(batch)
            # Calibrates now if another batch of this size would start a second row group.
            buffered_bytes = sum(rows.nbytes for rows in [*self._first_rows, batch])
            if buffered_bytes > self._sizes.row_group or self._estimate > self._shard_size:
                self.calibrate_estimate()

    def _add_segment(self, batch: pa.RecordBatch, ratio: float) -> None:
        size = max(batch.nbytes, 1) * ratio
        if size > self._segment_bytes and len(batch) > 1:
            self._add_segment(batch[: len(batch) // 2], ratio)
            self._add_segment(batch[len(batch) // 2 :], ratio)
        elif self.segments and self.segments[-1][1] + size <= self._segment_bytes:
            self.segments[-1][0] += len(batch)
            self.segments[-1][1] += size
        else:
            self.segments.append([len(batch), size])


class SizeCurve(NamedTuple):
    """A piecewise linear function from a row index to the output bytes before that row."""

    rows: Array
    sizes: Array

    @staticmethod
    def from_segments(segments: list[list[float]]) -> SizeCurve:
        points = np.array([[0.0, 0.0], *segments]).cumsum(axis=0)
        return SizeCurve(*np.ascontiguousarray(points.T))

    def get_shard_boundaries(self, shard_size: int) -> Array:
        check_shard_count(min(self.sizes[-1] / shard_size, self.rows[-1]))
        # Each shard is measured from the row where the previous one ended.
        boundaries = [0]
        while boundaries[-1] < self.rows[-1] or len(boundaries) == 1:
            end = np.interp(boundaries[-1], self.rows, self.sizes) + shard_size
            row = round(np.interp(end, self.sizes, self.rows))
            boundaries.append(min(max(row, boundaries[-1] + 1), int(self.rows[-1])))
        return np.array(boundaries)

    def apply_actual_sizes(self, boundaries: Array, actual_sizes: list[int]) -> SizeCurve:
        expected = np.interp(boundaries, self.rows, self.sizes)
        rows = np.union1d(self.rows, boundaries)
        estimated = np.interp(rows, self.rows, self.sizes)
        sizes = np.interp(estimated, expected, np.cumsum([0, *actual_sizes]))
        return SizeCurve(rows, sizes)


def find_outlier_sizes(
    actual_sizes: list[int], shard_size: int, max_error: float = _TARGET_ERROR
) -> list[int]:
    """The sizes beyond `max_error` of `shard_size`. The last shard has no minimum."""
    return [
        size
        for position, size in enumerate(actual_sizes, 1)
        if size > shard_size * (1 + max_error)
        or (size < shard_size * (1 - max_error) and position < len(actual_sizes))
    ]


def get_size_warnings(size_lists: Iterable[list[int]], shard_size: int) -> list[str]:
    outliers = (find_outlier_sizes(sizes, shard_size, MAX_SIZE_ERROR) for sizes in size_lists)
    if not (missed := [size for sizes in outliers for size in sizes]):
        return []
    worst = max(missed, key=lambda size: abs(size - shard_size))
    return [
        f"{format_count(len(missed), 'shard')} missed --shard_size {format_size(shard_size)} by"
        f" more than {MAX_SIZE_ERROR:.0%}, the furthest at {format_size(worst)}: rows or file"
        " footers are too large or uneven for it, so increase it"
    ]
