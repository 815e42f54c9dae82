"""Source bundles cover the input in order, and depend only on neighbouring files."""

import random

import pytest

from tfrecast.limits import MIB
from tfrecast.readers.bundles import group_files, select_large_files
from tfrecast.readers.discovery import InputFile
from tfrecast.sizes import DEFAULT_SIZES


def make_files(seed, count=2000, root="/data"):
    rng = random.Random(seed)
    scale = rng.choice([1000, MIB, 20 * MIB, 200 * MIB])
    return [
        InputFile(
            f"{root}/{index // 50:03}/part-{index % 50:02}",
            int(rng.expovariate(1 / scale)),
            "",
        )
        for index in range(count)
    ]


def plan_bundles(files):
    parts = dict(select_large_files(files, DEFAULT_SIZES))
    return {(*group, parts.get(group[0])) for group in group_files(files, DEFAULT_SIZES)}


@pytest.mark.parametrize("seed", range(12))
def test_groups_are_ordered_and_bounded_in_size_and_count(seed):
    files = make_files(seed)
    groups = list(group_files(files, DEFAULT_SIZES))
    assert [file for group in groups for file in group] == files
    sizes = [sum(file.size for file in group) for group in groups]
    assert all(len(g) == 1 or s <= DEFAULT_SIZES.bundle for g, s in zip(groups, sizes, strict=True))
    assert max(map(len, groups)) <= 1000
    assert len(groups) <= 10 + 3 * sum(sizes) / DEFAULT_SIZES.bundle
    relocated = group_files(make_files(seed, root="s3://bucket/copy"), DEFAULT_SIZES)
    assert list(map(len, relocated)) == list(map(len, groups))


@pytest.mark.parametrize("seed", range(12))
def test_adding_or_removing_files_changes_few_bundles(seed):
    files, rng = make_files(seed), random.Random(seed)
    for index in (0, rng.randrange(len(files)), len(files) - 1):
        assert len(plan_bundles(files) - plan_bundles(files[:index] + files[index + 1 :])) <= 10
    assert (
        len(plan_bundles(files) - plan_bundles(files + make_files(seed + 1, 20_000, "/later")))
        <= 10
    )


def test_new_file_keeps_part_counts_of_neighbours():
    files = [InputFile(f"/{n}", 100 * MIB, "") for n in range(5)]
    assert select_large_files(files, DEFAULT_SIZES)[:3] == select_large_files(
        files[:3], DEFAULT_SIZES
    )


@pytest.mark.parametrize(
    ("mebibytes", "parts"),
    [([2000], [8]), ([125] * 16, []), ([60], []), ([1, 300, 1], [6]), ([2000] * 9, [8] * 9)],
)
def test_straggler_file_is_split(mebibytes, parts):
    files = [InputFile(f"/{n}", size * MIB, "") for n, size in enumerate(mebibytes)]
    assert [count for _, count in select_large_files(files, DEFAULT_SIZES)] == parts
