"""Decides which rows each shard gets, and which shards each task writes."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tfrecast.conversion.buckets import Bucket
from tfrecast.errors import UsageError
from tfrecast.kernels.memory import Array
from tfrecast.limits import MAX_SHARDS

# What a shard costs besides its rows, so that no task writes thousands of tiny ones.
_SHARD_OVERHEAD_BYTES = 64 * 1024


class ShardGroup(NamedTuple):
    """Consecutive shards, and the rows of each indexed bucket or file that supplies them."""

    shard_rows: list[int]
    sources: list[tuple[int, range]]


class ShardRun(NamedTuple):
    """Consecutive shards of one directory, and the rows of each bucket that supplies them."""

    directory: str
    shard_rows: list[int]
    sources: list[tuple[Bucket, range]]


@dataclass(frozen=True)
class Sharding:
    """At most one of these is set."""

    num_shards: int | None = None
    rows_per_shard: int | None = None
    shard_size: int | None = None

    def get_shard_boundaries(self, rows: int) -> Array | None:
        """None unless the rows of each shard are fixed."""
        if self.rows_per_shard:
            check_shard_count(rows / self.rows_per_shard)
            return np.append(np.arange(0, max(rows, 1), min(self.rows_per_shard, rows or 1)), rows)
        return divide_rows(rows, self.num_shards) if self.num_shards else None


def check_shard_count(shard_count: float) -> None:
    if shard_count > MAX_SHARDS:
        count = math.ceil(shard_count)
        message = f"the job requires {count:,} shards; the maximum is {MAX_SHARDS:,}"
        raise UsageError(message, "increase --rows_per_shard or --shard_size")


def divide_rows(rows: int, shard_count: int) -> Array:
    """The first row of each shard, then `rows`. The first shards get the remainder."""
    indexes = np.arange(shard_count + 1)
    return indexes * (rows // shard_count) + np.minimum(indexes, rows % shard_count)


def get_default_boundaries(buckets: list[Bucket], task_bytes: int) -> Array:
    rows, size = sum(bucket.rows for bucket in buckets), sum(bucket.size for bucket in buckets)
    return divide_rows(rows, max(1, min(rows, size // (2 * task_bytes))))


def group_shards(
    extents: list[tuple[int, int]], boundaries: Array, task_bytes: int
) -> list[ShardGroup]:
    """`extents` are the rows and bytes of each source. Small shards share a group."""
    edges, weights = np.cumsum([(0, 0), *extents], axis=0).T
    # The middle row decides, so that two shards of about `task_bytes` never share a group.
    middles = np.interp((boundaries[:-1] + boundaries[1:]) / 2, edges, weights)
    starts = np.unique(middles // task_bytes, return_index=True)[1].tolist()
    bounds, groups = edges.tolist(), []
    for first, end in pairwise([*starts, len(boundaries) - 1]):
        low, high = int(boundaries[first]), int(boundaries[end])
        sources = [
            (n, range(max(low - bounds[n], 0), min(high, bounds[n + 1]) - bounds[n]))
            for n in range(bisect_right(bounds, low) - 1, bisect_left(bounds, high))
        ]
        shard_rows = np.diff(boundaries[first : end + 1]).tolist()
        groups.append(ShardGroup(shard_rows, [source for source in sources if source[1]]))
    return groups


def plan_writes(
    directories: Iterable[tuple[str, list[Bucket], Array]], task_bytes: int
) -> list[list[ShardRun]]:
    """Groups the directories' shards into tasks. Small directories share a task."""
    tasks: list[list[ShardRun]] = []
    remaining_bytes = 0.0
    for directory, buckets, boundaries in directories:
        extents = [(bucket.rows, bucket.size) for bucket in buckets]
        for shard_rows, indexed in group_shards(extents, boundaries, task_bytes):
            sources = [(buckets[index], rows) for index, rows in indexed]
            size = _SHARD_OVERHEAD_BYTES + sum(b.size * len(rows) / b.rows for b, rows in sources)
            if size > remaining_bytes:
                tasks.append([])
                remaining_bytes = task_bytes
            tasks[-1].append(ShardRun(directory, shard_rows, sources))
            remaining_bytes -= size
    return tasks
