"""Buckets: the groups of spilled rows whose concatenation is a directory in its final order.

In input order a bucket is a directory's rows in consecutive spills. A shuffle scatters every row
to a random bucket, scatters large buckets again, and permutes each one, which is uniform.
"""

import zlib
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from tfrecast.kernels.memory import Array
from tfrecast.output.spills import BucketSampler, Spill, SpillFile, estimate_memory
from tfrecast.readers.base import FileRange
from tfrecast.readers.bundles import SourceBundle, make_bundles
from tfrecast.readers.discovery import InputFile
from tfrecast.sizes import Sizes

MAX_BUCKETS = 256
# A task reads all of a bucket that it shares with the next task, so it should have several.
BUCKETS_PER_TASK = 4
# Buckets that are scattered again aim at this share of their limit, so that few exceed it.
_RESCATTER_FILL_RATIO = 0.8
_SCATTER, _PERMUTE = range(2)


class Bucket(NamedTuple):
    directory: str
    # Its index in each scatter pass; the last is its index in `files`.
    index_path: tuple[int, ...]
    rows: int
    size: int
    # One list for all buckets of a scatter pass, which keeps the pickled plan small.
    files: list[SpillFile]

    @property
    def memory_bytes(self) -> int:
        return estimate_memory(self.rows, self.size)

    def exceeds_limit(self, limit: int) -> bool:
        return self.rows > 1 and self.memory_bytes > limit

    def get_fanout(self, limit: int) -> int:
        """The number of buckets to scatter it to."""
        return min(1 + int(self.memory_bytes / _RESCATTER_FILL_RATIO / limit), MAX_BUCKETS)

    def make_permutation(self, seed: int) -> Array:
        return _make_rng(seed, self.directory, _PERMUTE, *self.index_path).permutation(self.rows)


def get_initial_fanout(input_bytes: int, sizes: Sizes) -> int:
    """The number of buckets that the first pass scatters to."""
    return min(1 + input_bytes // sizes.bucket, MAX_BUCKETS)


def get_max_bucket_bytes(total_bytes: int, sizes: Sizes) -> int:
    """A bucket up to this size is left to the task that writes its shards."""
    on_disk = min(total_bytes // (MAX_BUCKETS // 2), sizes.max_task // BUCKETS_PER_TASK)
    return max(on_disk, sizes.max_bucket)


def plan_shuffle_bundles(inputs: list[InputFile], size: int) -> list[SourceBundle]:
    """Fills bundles greedily, since the bundles of a shuffle are never cached."""
    groups: list[list[FileRange]] = []
    remaining_bytes = -1
    for file in inputs:
        if file.size > remaining_bytes:
            groups.append([])
            remaining_bytes = size
        groups[-1].append(FileRange(file.path))
        remaining_bytes -= file.size
    return make_bundles(groups)


def _make_rng(seed: int, directory: str, *purpose: int) -> np.random.Generator:
    key = (zlib.crc32(directory.encode()), len(purpose), *purpose)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))


def make_sampler(
    seed: int, directory: str, index_path: tuple[int, ...], task: int, fanout: int
) -> BucketSampler:
    return BucketSampler(fanout, _make_rng(seed, directory, _SCATTER, *index_path, task))


def plan_ordered_buckets(spills: list[Spill], sizes: Sizes) -> dict[str, list[Bucket]]:
    """By directory. Small parts of consecutive spills make one bucket, to keep the plan small."""
    directories: dict[str, list[Bucket]] = defaultdict(list)
    for spill in spills:
        file = spill.file
        totals = zip(spill.directories, spill.rows.flat, spill.sizes.flat, strict=True)
        for directory, rows, size in totals:
            if not rows:
                continue
            buckets = directories[directory]
            is_open = buckets and buckets[-1].size + size <= sizes.bundle // 4
            last = buckets.pop() if is_open else Bucket(directory, (0,), 0, 0, [])
            last.files.append(file)
            buckets.append(last._replace(rows=last.rows + int(rows), size=last.size + int(size)))
    return directories


def plan_scattered_buckets(
    spills: list[Spill], index_path: tuple[int, ...] = ()
) -> dict[str, list[Bucket]]:
    """By directory, without empty buckets. All `spills` must have the same fanout."""
    files: dict[str, list[SpillFile]] = defaultdict(list)
    totals: dict[str, Array] = {}
    for spill in spills:
        file = spill.file
        counts = np.dstack([spill.rows, spill.sizes])
        for directory, amounts in zip(spill.directories, counts, strict=True):
            if amounts.any():
                files[directory].append(file)
                totals[directory] = totals.get(directory, 0) + amounts
    return {
        directory: [
            Bucket(directory, (*index_path, index), rows, size, files[directory])
            for index, (rows, size) in enumerate(amounts.tolist())
            if rows
        ]
        for directory, amounts in totals.items()
    }


def group_files_by_task(bucket: Bucket, task_bytes: int) -> list[list[SpillFile]]:
    """Groups the bucket's files into the tasks of its next scatter pass."""
    # Assumes that each file's share of the bucket is proportional to its size.
    cumulative_bytes = np.cumsum([file.index_start for file in bucket.files], dtype=float)
    tasks = cumulative_bytes * ((bucket.size - 1) / cumulative_bytes[-1]) // task_bytes
    starts = np.unique(tasks, return_index=True)[1].tolist()
    return [bucket.files[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)]
