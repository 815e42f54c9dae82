import random
from dataclasses import replace
from itertools import pairwise

import pytest

from support.api import convert
from support.conversions import PARSED_PADDED_SCHEMA, SMALL_SIZES, list_names, read_ids
from support.interception import intercept_calls
from support.records import make_example, write_tfrecords
from tfrecast.conversion.sampling import SplitAtShards, plan_boundaries
from tfrecast.conversion.stage import ReadSummary, State
from tfrecast.readers.base import FileRange
from tfrecast.readers.discovery import InputFile

pytestmark = pytest.mark.usefixtures("loop_executor")

ROWS, SHARD_BYTES = 4000, 50_000
# Each function returns a row's payload, given its index and a random number generator.
PROFILES = {
    "even": lambda n, rng: rng.randbytes(200),
    "growing": lambda n, rng: rng.randbytes(n // 8),
    "spiky": lambda n, rng: rng.randbytes(4000 if rng.random() < 0.05 else 10),
    "blank, then noise": lambda n, rng: rng.randbytes(400) if n > 2500 else b"%400d" % n,
    "noise, then blank": lambda n, rng: rng.randbytes(400) if n < 1500 else b"%400d" % n,
    "stripes": lambda n, rng: rng.randbytes(400) if n // 300 % 2 else b"%400d" % n,
    "bursts": lambda n, rng: rng.randbytes(900) if n % 1000 > 850 else b"%900d" % n,
    "few values": lambda n, rng: random.Random(n // 9 + n % 5).randbytes(900),
}
OUTPUTS = {
    "parquet": {},
    "gzip": {"format": "tfrecord", "compression": "gzip"},
    "shuffled": {"shuffle_seed": 1, "compression": "zstd"},
}


def write_input(path, profile, rows=ROWS):
    rng = random.Random(0)
    return write_tfrecords(
        path, [make_example({"id": n, "data": profile(n, rng)}) for n in range(rows)]
    )


@pytest.mark.parametrize("output_case", OUTPUTS)
@pytest.mark.parametrize("profile", PROFILES)
def test_all_but_last_shard_are_within_25_percent_of_target(profile, output_case, tmp_path):
    data, output = write_input(tmp_path / "in", PROFILES[profile]), tmp_path / "out"
    assert not convert(
        data, output, PARSED_PADDED_SCHEMA, shard_size=SHARD_BYTES, **OUTPUTS[output_case]
    )["warnings"]
    *ratios, last = (path.stat().st_size / SHARD_BYTES for path in sorted(output.glob("part-*")))
    assert 0.75 <= min(ratios) <= max(*ratios, last) <= 1.25
    assert (sorted if output_case == "shuffled" else list)(read_ids(output)) == list(range(ROWS))
    assert list_names(tmp_path / "out.meta") == ["pieces.ledger", "report.json", "schema.yaml"]


@pytest.mark.parametrize(
    ("profile", "options", "expects_spill"),
    [
        ("even", {}, False),
        ("even", {"where": "id % 3 > 0", "format": "tfrecord", "compression": "zlib"}, False),
        ("growing", {"format": "tfrecord"}, False),
        ("blank, then noise", {}, True),
        ("noise, then blank", {}, True),
    ],
)
def test_only_unevenly_compressible_input_is_spilled(
    profile, options, expects_spill, tmp_path, monkeypatch
):
    created, output = [], tmp_path / "out"
    intercept_calls(monkeypatch, ["create_file"], lambda _, path: created.append(path))
    data, sizes = (
        write_input(tmp_path / "in", PROFILES[profile]),
        replace(SMALL_SIZES, block=8000, bundle=10**5),
    )
    report = convert(
        data, output, PARSED_PADDED_SCHEMA, shard_size=SHARD_BYTES, sizes=sizes, **options
    )
    *ratios, last = (shard["bytes"] / SHARD_BYTES for shard in report["shards"])
    assert 0.75 <= min(ratios) <= max(*ratios, last) <= 1.25
    assert read_ids(output) == [n for n in range(ROWS) if n % 3 or "where" not in options]
    assert report["records_read"] == report["inputs"][0]["records"] == ROWS
    assert any("/spill-" in path for path in created) == expects_spill


def test_bundles_approximate_stride_and_cover_files_once():
    rng = random.Random(0)
    for _ in range(500):
        sizes = [rng.choice([0, 3, 40, 990, 1040, 2500]) for _ in range(9)] + [2000, 0, 7]
        files = [InputFile(str(n), size, "") for n, size in enumerate(sizes[: rng.randint(10, 12)])]
        boundaries = plan_boundaries(files, 1000)
        split = [
            [FileRange(file.path, *ends) for ends in pairwise([0, *file_boundaries.offsets, None])]
            for file, file_boundaries in zip(files, boundaries, strict=True)
            if file_boundaries.offsets
        ]
        state = State(ReadSummary(files), ([], boundaries))
        bundles = SplitAtShards(None, None, False).merge_results(state, split).value
        *lengths, last = (
            sum(
                (file_range.end or sizes[int(file_range.path)]) - file_range.start
                for file_range in bundle.ranges
            )
            for bundle in bundles
        )
        assert sum(lengths) + last == sum(file.size for file in files)
        assert 950 <= min(lengths) <= max(*lengths, last) <= 1100


def test_oversized_row_gets_separate_shard(tmp_path):
    data = write_input(tmp_path / "in", lambda n, rng: rng.randbytes(9000), rows=4)
    report = convert(data, tmp_path / "out", PARSED_PADDED_SCHEMA, shard_size="2kB")
    assert [shard["rows"] for shard in report["shards"]] == [1] * 4
    assert report["warnings"][0].startswith("4 shards missed --shard_size 2 kB by more than 25%")
