"""Random option combinations give the rows that DuckDB computes from a default conversion."""

import random
from collections import Counter

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.api import read, validate
from support.conversions import SMALL_SIZES, convert_in_bundles, list_names, make_bucket_sizes
from support.datasets import read_files
from support.records import EmptyList, make_example, read_tfrecords, write_tfrecords
from tfrecast import DataError, Schema, decode

pytestmark = pytest.mark.usefixtures("loop_executor")

SCHEMA = Schema.parse("""
features:
  id: int64
  user: string
  ts: int64
  score: {dtype: float32, nullable: true}
  tokens: {dtype: int32, shape: [-1]}
""")
DAY = "epoch_ms(ts)::DATE"
CONDITIONS = [None, "len(tokens) > 0", "score > 0.5", "id < 40 OR user = 'user 3'"]
SHARDING_OPTIONS = [{}, {}, {"num_shards": 3}, {"rows_per_shard": 70}, {"shard_size": "4kB"}]
ROWS, INVALID_COUNT = 600, 3


def duplicate_rows(batch):
    return batch.take([row for row in range(len(batch)) for _ in range(2)])


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("logs"), random.Random(0)
    records = [
        make_example(
            {
                "id": index,
                "user": f"user {rng.randrange(40)}",
                "ts": 1_800_000_000_000 + rng.randrange(3 * 86_400_000),
                "score": rng.choice([None, rng.random()]),
                "tokens": rng.sample(range(1000), rng.randrange(5)) or EmptyList("int64_list"),
            }
        )
        for index in range(ROWS)
    ]
    write_tfrecords(directory / "a", [*records[:450], make_example({"id": 1})])
    write_tfrecords(directory / "b", [b"\xff", *records[450:], b"\xff"], "gzip")
    return directory


@pytest.fixture(scope="module")
def baseline(data, tmp_path_factory):
    output = tmp_path_factory.mktemp("plain") / "out"
    convert_in_bundles(data, output, SCHEMA, max_rejects=INVALID_COUNT)
    return pq.read_table(output)


def make_random_options(rng):
    options = {
        "where": rng.choice(CONDITIONS),
        "add": [f"day={DAY}", "odd=id % 2"],
        "map": rng.choice([None, None, duplicate_rows]),
        "columns": rng.choice([None, "id,user,odd,day,tok*"]),
        "partition_by": rng.choice([[], [], ["day"], ["odd", "day"]]),
        "shuffle_seed": rng.choice([None, 1]),
        "format": rng.choice(["parquet", "tfrecord"]),
        "reader": rng.choice(["beam", "scan"]),
        "sizes": rng.choice([SMALL_SIZES, make_bucket_sizes(6000)]),
        **rng.choice(SHARDING_OPTIONS),
    }
    if rng.random() < 0.6:
        options |= {"split": "train=70%,eval=30%", "split_by": rng.choice([None, "user"])}
    return options


def read_rows(shard, schema):
    if shard.suffix == ".parquet":
        return pq.read_table(shard, partitioning=None).to_pylist()
    return decode(read_tfrecords(shard), schema).to_pylist()


@pytest.mark.parametrize("seed", range(40))
def test_option_combination_matches_duckdb(seed, data, baseline, tmp_path):
    options, output = make_random_options(random.Random(seed)), tmp_path / "out"
    report = convert_in_bundles(data, output, SCHEMA, max_rejects=INVALID_COUNT, **options)

    select_list = "id, user, odd, day, tokens" if options["columns"] else "*"
    query = f"SELECT {select_list} FROM (SELECT *, {DAY} AS day, id % 2 AS odd FROM baseline)"
    query += (
        f" WHERE id IN (SELECT id FROM baseline WHERE {options['where'] or 'true'}) ORDER BY id"
    )
    matching_rows = duckdb.sql(query).to_arrow_table().to_pylist()
    expected = [row for row in matching_rows for _ in range(2 if options["map"] else 1)]
    counts = [
        report[f"records_{counter}"] for counter in ("read", "rejected", "filtered", "written")
    ]
    assert counts == [ROWS + INVALID_COUNT, INVALID_COUNT, ROWS - len(matching_rows), len(expected)]

    saved = Schema.load(tmp_path / "out.meta/schema.yaml")
    file_schema = saved.with_features(
        f for f in saved.features if f.name not in options["partition_by"]
    )
    by_id, shards_by_directory, splits = {row["id"]: row for row in matching_rows}, {}, {}
    for shard in sorted(output.rglob("part-*")):
        shards_by_directory.setdefault(shard.parent.relative_to(output).parts, []).append(
            read_rows(shard, file_schema)
        )
    for directory, shards in shards_by_directory.items():
        rows, lengths = [row for shard in shards for row in shard], list(map(len, shards))
        for row in rows:
            expected_row = dict(by_id[row["id"]])
            names = tuple(f"{name}={expected_row.pop(name)}" for name in options["partition_by"])
            assert (directory[bool(options.get("split")) :], row) == (names, expected_row)
            if options.get("split"):
                assert (
                    splits.setdefault(row[options["split_by"] or "id"], directory[0])
                    == directory[0]
                )
        ids = [row["id"] for row in rows]
        assert len(ids) < 20 or (ids == sorted(ids)) == (options["shuffle_seed"] is None)
        if "num_shards" in options:
            assert (len(lengths), max(lengths) - min(lengths) <= 1) == (3, True)
        if "rows_per_shard" in options:
            assert set(lengths[:-1]) <= {70} and 0 < lengths[-1] <= 70
    written = [
        (f, row["id"])
        for f, shards in shards_by_directory.items()
        for shard in shards
        for row in shard
    ]
    assert sorted(index for _, index in written) == [row["id"] for row in expected]
    assert report["splits"] == (Counter(f[0] for f, _ in written) if options.get("split") else {})
    assert [path.parent for path in output.rglob("_SUCCESS")] == [output]


def test_validate_read_and_head_apply_job_options(data, baseline, cli, tmp_path):
    job = {"where": "len(tokens) > 2", "add": {"day": DAY}, "columns": ["id", "day"]}
    expected = duckdb.sql(
        f"SELECT id, {DAY} AS day FROM baseline WHERE len(tokens) > 2"
    ).to_arrow_table()
    report = validate(data, SCHEMA, max_rejects=INVALID_COUNT, **job)
    assert (report["status"], report["records_filtered"]) == ("succeeded", ROWS - len(expected))
    valid_file = write_tfrecords(tmp_path / "good", read_tfrecords(data / "a")[:-1])
    assert (
        read(valid_file, SCHEMA, **job).read_all().to_pylist()
        == expected.filter(pa.compute.field("id") < 450).to_pylist()
    )
    (tmp_path / "schema.yaml").write_bytes(SCHEMA.to_yaml())
    (tmp_path / "job.yaml").write_text(
        f"input: {valid_file}\nschema: {tmp_path}/schema.yaml\noutput: {tmp_path}/out\n"
        f"where: len(tokens) > 2\nadd: {{day: '{DAY}'}}\n"
        "columns: [id, day]\nsplit: {a: 0.5, b: 50%}\n"
    )
    lines = cli("head", "--config", tmp_path / "job.yaml", "-n", 2).out.splitlines()
    assert lines == [f'{{"id": {r["id"]}, "day": "{r["day"]}"}}' for r in expected[:2].to_pylist()]
    assert cli("convert", "--config", tmp_path / "job.yaml").code == 0
    assert list_names(tmp_path / "out") == ["_SUCCESS", "a", "b"]


@pytest.mark.parametrize("sharding", [{}, {"num_shards": 2}, {"partition_by": "user"}], ids=str)
def test_empty_split_fails(sharding, data, tmp_path):
    options = {"max_rejects": INVALID_COUNT, "split": "train=99.9999%,eval=0.0001%", **sharding}
    with pytest.raises(DataError, match='the split "eval" got none of the 600 rows'):
        convert_in_bundles(data, tmp_path / "out", SCHEMA, **options)
    assert not (tmp_path / "out").exists()
    report = convert_in_bundles(data, tmp_path / "out", SCHEMA, min_rows=0, **options)
    assert report["splits"] == {"train": ROWS, "eval": 0}
    assert len(list_names(tmp_path / "out/eval")) == sharding.get("num_shards", 1)


def test_filter_matching_no_rows_is_reported(data, tmp_path):
    with pytest.raises(DataError, match=r"600 good records, which give 0 rows(.|\n)*check --where"):
        convert_in_bundles(
            data, tmp_path / "out", SCHEMA, max_rejects=INVALID_COUNT, where="id < 0"
        )


def test_split_assignment_is_stable_above_open_file_limit(data, tmp_path):
    fractions = {f"fold{index:02}": "1/20" for index in range(20)}
    many = convert_in_bundles(
        data, tmp_path / "many", SCHEMA, max_rejects=INVALID_COUNT, split=fractions
    )
    two = convert_in_bundles(
        data, tmp_path / "two", SCHEMA, max_rejects=INVALID_COUNT, split="fold00=5%,rest=95%"
    )
    assert (len(many["splits"]), many["splits"]["fold00"]) == (20, two["splits"]["fold00"])
    assert len(read_files(tmp_path / "many")) == 21
