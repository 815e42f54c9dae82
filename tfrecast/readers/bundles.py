"""Groups the input files into source bundles.

A bundle depends only on its files and their neighbours. The output is therefore independent of
the worker count, and adding a file changes few bundles.
"""

import hashlib
import os
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

from tfrecast.readers.base import FileRange
from tfrecast.readers.discovery import InputFile
from tfrecast.sizes import Sizes

_MAX_BUNDLE_FILES = 1000
# The number of files on each side that determine whether a file is split.
_WINDOW_RADIUS = 8
_SAMPLE_BUNDLES = 32
# The compressed size of an empty shard.
_EMPTY_SHARD_BYTES = 24


class SourceBundle(NamedTuple):
    bundle_index: int
    ranges: list[FileRange]
    # If the input was counted: the row count of each shard that this bundle produces.
    shard_rows: list[int] | None = None
    # Whether it is sized to produce one shard of `--shard_size`.
    is_sized: bool = False

    @property
    def is_speculative(self) -> bool:
        return any(file_range.is_speculative for file_range in self.ranges)


def sum_sizes(inputs: list[InputFile]) -> int:
    return sum(file.size for file in inputs)


def bundle_files(inputs: list[InputFile], sizes: Sizes) -> list[SourceBundle]:
    groups = group_files(inputs, sizes)
    return make_bundles([[FileRange(file.path) for file in group] for group in groups])


def make_bundles(groups: list[list[FileRange]]) -> list[SourceBundle]:
    return [SourceBundle(index, ranges) for index, ranges in enumerate(groups)]


def group_files(inputs: list[InputFile], sizes: Sizes) -> Iterator[list[InputFile]]:
    """Returns groups of consecutive files of at most `sizes.bundle` bytes, or of one larger file.

    Greedy packing would move every later boundary when one file is added. Instead, each gap
    between files is ranked by a hash, and an oversized group is split recursively at its
    highest-ranked gap. A boundary then depends only on the files within `sizes.bundle` of it.
    """
    min_size = sizes.bundle / _MAX_BUNDLE_FILES
    ends = [0, *accumulate(max(file.size, min_size) for file in inputs)]
    ranks = [b"", *(_rank_gap(before, after) for before, after in pairwise(inputs))]
    # For each gap, the nearest higher-ranked gap on each side, or the end of the input.
    lefts, rights, stack = [0] * len(ranks), [len(inputs)] * len(ranks), [0]
    for gap in range(1, len(inputs)):
        while len(stack) > 1 and ranks[stack[-1]] < ranks[gap]:
            rights[stack.pop()] = gap
        lefts[gap] = stack[-1]
        stack.append(gap)
    starts = (g for g in range(1, len(inputs)) if ends[rights[g]] - ends[lefts[g]] > sizes.bundle)
    return (inputs[start:end] for start, end in pairwise([0, *starts, len(inputs)]) if start < end)


def _rank_gap(before: InputFile, after: InputFile) -> bytes:
    """Omits the common directory, so that a copy at another path gets the same bundles."""
    prefix_size = before.path.rfind("/") + 1
    while prefix_size and before.path[:prefix_size] != after.path[:prefix_size]:
        prefix_size = before.path.rfind("/", 0, prefix_size - 1) + 1
    # Includes the sizes, since many directories may contain the same file names.
    gap = f"{before.path[prefix_size:]}/{before.size}/{after.path[prefix_size:]}/{after.size}"
    return hashlib.sha256(os.fsencode(gap)).digest()


def select_large_files(inputs: list[InputFile], sizes: Sizes) -> list[tuple[InputFile, int]]:
    """Returns the files that would become stragglers, each with its part count."""
    selected = []
    for index, file in enumerate(inputs):
        if file.size <= sizes.bundle:
            continue
        window = inputs[max(index - _WINDOW_RADIUS, 0) : index + _WINDOW_RADIUS + 1]
        window_bytes = sum_sizes(window)
        # Splitting scans the file, which is wasted if many neighbours have a similar size.
        if file.size > min(window_bytes // (_WINDOW_RADIUS - 1), 16 * sizes.bundle):
            # Rounded to a power of 2, or each new neighbour would move the boundaries and
            # invalidate the cache.
            part_bytes = sizes.get_task_size(1 << (window_bytes - 1).bit_length(), _WINDOW_RADIUS)
            # An even count balances the load of two workers.
            selected.append((file, 2 * -(-file.size // (2 * part_bytes))))
    return selected


def make_sample_bundles(inputs: list[InputFile], max_records: int) -> list[SourceBundle]:
    """Selects at most `max_records` from the starts of all files, or of evenly spaced files."""
    files = [file for file in inputs if file.size > _EMPTY_SHARD_BYTES] or inputs
    ends = [max_records * (index + 1) // len(files) for index in range(len(files))]
    quotas = zip(files, [0, *ends], ends, strict=False)
    ranges = [FileRange(file.path, max_records=b - a) for file, a, b in quotas if b > a]
    stride = -(-len(ranges) // _SAMPLE_BUNDLES)
    return make_bundles([ranges[start : start + stride] for start in range(0, len(ranges), stride)])
