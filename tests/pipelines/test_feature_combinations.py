"""Seeded combinations of input format, entry point, operations, shard option and bad records.

Each output is read with pyarrow or protobuf and compared with a model in plain Python.
"""

import json
import random
import struct
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import batched

import apache_beam as beam
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from support.api import Convert, convert, diff
from support.compressors import compress_bytes
from support.conversions import SMALL_SIZES
from support.parquet import parse_features
from support.partitioning import HASH_CODE_NAMESPACE
from support.records import COMPRESSORS, EmptyList, frame_records, make_example, read_tfrecords
from tfrecast import DataError
from tfrecast.pipelines import verify
from tfrecast.sizes import DEFAULT_SIZES

SEED_COUNT = 48
FILE_COUNT, ROWS_PER_FILE = 4, 90
# An input is reusable only if its ctime is 0.1 s before the start of the run.
MIN_INPUT_AGE_SECONDS = 0.15
SCHEMA = """\
features:
  id: int64
  region: string
  consent: bool
  stars: {dtype: int64, max: 5}
  counter: uint64
  score: {dtype: float64, encoding: raw, nullable: true}
  tokens: {dtype: int32, shape: [-1]}
  digits: string
  email: string
"""
COLUMN_TYPES = {
    "id": pa.int64(),
    "region": pa.string(),
    "consent": pa.bool_(),
    "stars": pa.int64(),
    "counter": pa.uint64(),
    "score": pa.float64(),
    "tokens": pa.list_(pa.int32()),
    "digits": pa.string(),
    "email": pa.string(),
    "number": pa.int32(),
}
SELECTED_COLUMNS = ["tokens", "id", "region", "counter", "score"]
SHARES = {"train": Fraction(3, 4), "eval": Fraction(1, 4)}
MAP_MODULE = """\
import pyarrow as pa

def repeat_rows(batch):
    ids = batch["id"].to_pylist()
    if min(ids, default=0) < 0:
        raise ValueError("negative id")
    indexes = [index for index, row_id in enumerate(ids) for _ in range(row_id % 3)]
    return batch.take(pa.array(indexes, pa.int64()))
"""
INPUT_FORMATS = ["none", "gzip", "zstd", "parquet", "tfds", "hive", "hive_parquet", "output"]
OPERATIONS = ["where", "add", "map", "columns", "split", "partition_by", "shuffle_seed"]
SHARD_OPTIONS = [{}, {}, {"num_shards": 3}, {"rows_per_shard": 50}, {"shard_size": 9000}]
# For each reason: the operation that detects it, if any, and the values that cause it.
VIOLATIONS = {
    "out_of_bounds": (None, {"stars": 6}),
    "missing": (None, {"stars": None}),
    "expression_failed": ("add", {"digits": "x"}),
    "bad_partition": ("partition_by", {"region": ""}),
    "map_failed": ("map", {"id": -1}),
}


@dataclass(frozen=True)
class Scenario:
    seed: int
    input_format: str
    output_format: str
    entry_point: str
    operations: tuple[str, ...]
    shard_option: dict[str, int]
    violation: str | None
    allows_rejects: bool
    uses_small_sizes: bool
    modifies_input: bool

    @property
    def should_fail(self):
        return self.violation == "map_failed" or bool(self.violation and not self.allows_rejects)

    def __str__(self):
        parts = [self.seed, self.input_format, self.entry_point, *self.operations]
        parts += [*self.shard_option, self.violation, self.output_format]
        return "-".join(str(part) for part in parts if part is not None)


def draw_scenario(seed):
    rng = random.Random(seed)
    input_format = rng.choice(INPUT_FORMATS)
    operations = rng.sample(OPERATIONS, rng.choice([0, 1, 2, 3, 4, 6]))
    # --split is refused for an input that has splits.
    operations = [name for name in operations if (name, input_format) != ("split", "tfds")]
    violations = [name for name, (cause, _) in VIOLATIONS.items() if cause in (None, *operations)]
    if input_format.startswith("hive") and "bad_partition" in violations:
        violations.remove("bad_partition")  # A directory name cannot hold the empty value.
    return Scenario(
        seed,
        input_format,
        output_format=rng.choice(["parquet", "tfrecord"]),
        entry_point=rng.choice(["cli", "function", "transform"]),
        operations=tuple(sorted(operations, key=OPERATIONS.index)),
        shard_option=rng.choice(SHARD_OPTIONS),
        violation=rng.choice(violations) if rng.random() < 0.6 else None,
        allows_rejects=rng.random() < 0.7,
        uses_small_sizes=rng.random() < 0.7,
        modifies_input=rng.random() < 0.4,
    )


def generate_rows(scenario, file_index, first_id):
    rng = random.Random(f"{scenario.seed}/{first_id}")
    rows = [
        {
            "id": row_id,
            "region": f"r{file_index if 'hive' in scenario.input_format else row_id % 2}",
            "consent": rng.random() < 0.7,
            "stars": rng.randrange(6),
            "counter": rng.choice([0, 2**63, 2**64 - 1]),
            "score": rng.choice([None, 0.1, rng.random()]),
            "tokens": rng.choice([[], [7], [-1, 2**31 - 1]]),
            "digits": str(rng.randrange(1000)),
            "email": f"user{row_id}@example.invalid",
        }
        for row_id in range(first_id, first_id + ROWS_PER_FILE)
    ]
    if scenario.violation:
        # One bad record passes --where, and one does not.
        for row, consent in zip(rng.sample(rows, 2), [True, False], strict=True):
            row.update(VIOLATIONS[scenario.violation][1], consent=consent)
    return rows


def encode_row(row):
    stored = row | {
        "consent": int(row["consent"]),
        "counter": (row["counter"] + 2**63) % 2**64 - 2**63,
        "score": None if row["score"] is None else struct.pack("<d", row["score"]),
        "tokens": row["tokens"] or EmptyList("int64_list"),
    }
    return make_example({name: value for name, value in stored.items() if value is not None})


def decode_value(name, values):
    match name:
        case "tokens":
            return values
        case "counter":
            return values[0] % 2**64
        case "score":
            return struct.unpack("<d", values[0])[0]
    return values[0].decode() if isinstance(values[0], bytes) else values[0]


def write_table(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    schema = pa.schema((name, COLUMN_TYPES[name]) for name in rows[0])
    pq.write_table(pa.Table.from_pylist(rows, schema), path, row_group_size=25)


def get_input_split(scenario, file_index):
    return ["test", "train"][file_index // 2] if scenario.input_format == "tfds" else None


def write_input_file(scenario, directory, file_index, rows):
    input_format, path = scenario.input_format, directory / f"data-{file_index}"
    if input_format.startswith("hive"):
        path = directory / f"region={rows[0]['region']}" / "data"
        rows = [{name: row[name] for name in row if name != "region"} for row in rows]
    elif split := get_input_split(scenario, file_index):
        path = directory / f"users-{split}.tfrecord-{file_index % 2:05}-of-00002"
    if input_format.endswith("parquet"):
        write_table(path.with_suffix(".parquet"), rows)
        return
    content = frame_records(map(encode_row, rows))
    if input_format == "zstd":
        content = compress_bytes("zstd", content)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(COMPRESSORS.get(input_format, bytes)(content))


def write_input(scenario, root, rows_by_file):
    """Writes the given files of the input in root/in, and waits until they are reusable."""
    directory = root / ("source" if scenario.input_format == "output" else "in")
    for file_index, rows in rows_by_file.items():
        write_input_file(scenario, directory, file_index, rows)
    if scenario.input_format == "tfds" and not (directory / "dataset_info.json").exists():
        lengths = [str(ROWS_PER_FILE)] * 2
        splits = [{"name": name, "shardLengths": lengths} for name in ("test", "train")]
        info = {"name": "users", "splits": splits}
        (directory / "dataset_info.json").write_text(json.dumps(info))
    if scenario.input_format == "output":
        lenient_schema = root / "lenient.yaml"
        lenient_schema.write_text(SCHEMA.replace("max: 5", "nullable: true"))
        convert(directory, root / "in", lenient_schema, format="tfrecord", overwrite=True)
    time.sleep(MIN_INPUT_AGE_SECONDS)


def build_options(scenario, root):
    (root / "schema.yaml").write_text(SCHEMA)
    (root / "operations.py").write_text(MAP_MODULE)
    options_by_operation = {
        "where": {"where": "consent"},
        "add": {"add": "number=digits::INT"},
        "map": {"map": f"{root}/operations.py:repeat_rows"},
        "columns": {"columns": ",".join(SELECTED_COLUMNS)},
        "split": {"split": "train=75%,eval=25%", "split_by": "id"},
        "partition_by": {"partition_by": "region"},
        "shuffle_seed": {"shuffle_seed": scenario.seed},
    }
    options = {"input": root / "in", "output": root / "out", "schema": root / "schema.yaml"}
    options |= {"format": scenario.output_format, "overwrite": True, **scenario.shard_option}
    for operation in scenario.operations:
        options |= options_by_operation[operation]
    if scenario.violation and scenario.allows_rejects:
        options["max_rejects"] = 100
    return options


def get_sizes(scenario):
    if not scenario.uses_small_sizes:
        return DEFAULT_SIZES
    # A shuffle regroups an input of more than 128 times `bundle` bytes, by default 8 GiB.
    return (
        replace(SMALL_SIZES, bundle=300) if "shuffle_seed" in scenario.operations else SMALL_SIZES
    )


def run_conversion(scenario, options, cli):
    """Returns the error message of a run that failed on its data, or None after a success."""
    sizes = get_sizes(scenario)
    if scenario.entry_point == "cli":
        result = cli("convert", *(f"--{name}={options[name]}" for name in options), sizes=sizes)
        assert result.code in (0, 1), result.err
        return result.err if result.code else None
    # In a caller's pipeline, the runner chooses the exception's type and keeps its text.
    error_type = DataError if scenario.entry_point == "function" else Exception
    try:
        if scenario.entry_point == "function":
            convert(**options, sizes=sizes)
        else:
            with beam.Pipeline(FnApiRunner()) as pipeline:
                pipeline | Convert(**options, sizes=sizes)
    except error_type as error:
        return str(error)
    return None


def compute_expected(scenario, rows_by_file):
    """Returns the model's rows by (split, partition), in input order, and its record counts."""
    operations = scenario.operations
    rows_by_directory, counts = defaultdict(list), Counter(records_rejected=0, records_filtered=0)
    for file_index, rows in rows_by_file.items():
        for row in rows:
            counts["records_read"] += 1
            copy_count = row["id"] % 3 if "map" in operations else 1
            if row["stars"] in (None, 6):
                counts["records_rejected"] += 1
            elif "where" in operations and not row["consent"]:
                counts["records_filtered"] += 1
            elif row["digits"] == "x" or (row["region"] == "" and copy_count):
                counts["records_rejected"] += 1
            elif copy_count:
                split = get_input_split(scenario, file_index)
                if "split" in operations:
                    split = HASH_CODE_NAMESPACE["split_of"]({"id": row["id"]}, SHARES)
                partition = row["region"] if "partition_by" in operations else None
                result = row | ({"number": int(row["digits"])} if "add" in operations else {})
                if "columns" in operations:
                    result = {name: result[name] for name in SELECTED_COLUMNS}
                rows_by_directory[split, partition] += [result] * copy_count
                counts["records_written"] += copy_count
    return dict(rows_by_directory), dict(counts)


def read_shard(path):
    if path.suffix == ".parquet":
        return pq.ParquetFile(path).read().to_pylist()
    return [
        {"score": None} | {name: decode_value(name, values) for name, values in features.items()}
        for features in map(parse_features, read_tfrecords(path))
    ]


def read_output(output):
    """Returns the rows of each shard, in name order, by (split, partition)."""
    shards_by_directory = defaultdict(list)
    for path in sorted(output.rglob("part-*")):
        names = path.parent.relative_to(output).parts
        split = next((name for name in names if "=" not in name), None)
        partition_values = dict(name.split("=") for name in names if "=" in name)
        rows = [row | partition_values for row in read_shard(path)]
        shards_by_directory[split, partition_values.get("region")].append(rows)
    return shards_by_directory


def sort_rows(rows):
    return sorted(rows, key=lambda row: row["id"])


def assert_output_matches(scenario, root, rows_by_file):
    expected_rows, expected_counts = compute_expected(scenario, rows_by_file)
    shards_by_directory = read_output(root / "out")
    assert shards_by_directory.keys() == expected_rows.keys()
    for directory, shards in shards_by_directory.items():
        rows, expected = [row for shard in shards for row in shard], expected_rows[directory]
        if "shuffle_seed" in scenario.operations:
            assert rows != expected
            rows, expected = sort_rows(rows), sort_rows(expected)
        assert rows == expected
        row_counts = list(map(len, shards))
        if shard_count := scenario.shard_option.get("num_shards"):
            assert len(shards) == shard_count
            assert max(row_counts) - min(row_counts) <= 1
        if rows_per_shard := scenario.shard_option.get("rows_per_shard"):
            assert row_counts == list(map(len, batched(rows, rows_per_shard, strict=False)))
    report = json.loads((root / "out.meta/report.json").read_text())
    assert {name: report[name] for name in expected_counts} == expected_counts
    rejects = read_rejects(root / "out.meta")
    assert [row["reason"] for row in rejects] == [scenario.violation] * report["records_rejected"]
    assert_no_email_leaks(scenario, rejects)
    assert verify(root / "out")["problems"] == []
    return expected_rows


def read_rejects(meta_directory):
    paths = meta_directory.glob("rejects/*")
    return [row for path in paths for row in pq.read_table(path).to_pylist()]


def assert_no_email_leaks(scenario, rejects):
    if {"where", "map", "columns"} & set(scenario.operations):
        assert [row for row in rejects if b"@example.invalid" in (row["record"] or b"")] == []


def assert_output_is_valid_input(scenario, root, expected_rows):
    """`diff` and `convert` read the output by its saved schema."""
    rows_by_split = defaultdict(list)
    for (split, _), rows in expected_rows.items():
        rows_by_split[split] += rows
    for split, rows in rows_by_split.items():
        write_table(root / "expected" / (split or "") / "rows.parquet", rows)
    comparison = diff(root / "out", root / "expected")
    assert comparison["equal"], comparison

    other_format = "tfrecord" if scenario.output_format == "parquet" else "parquet"
    convert(root / "out", root / "copy", format=other_format)
    copied_rows = {
        split: sort_rows(row for shard in shards for row in shard)
        for (split, _), shards in read_output(root / "copy").items()
    }
    assert copied_rows == {split: sort_rows(rows) for split, rows in rows_by_split.items()}


@pytest.mark.parametrize("scenario", list(map(draw_scenario, range(SEED_COUNT))), ids=str)
def test_conversion_matches_the_model(scenario, cli, tmp_path):
    rows_by_file = {
        index: generate_rows(scenario, index, index * ROWS_PER_FILE) for index in range(FILE_COUNT)
    }
    write_input(scenario, tmp_path, rows_by_file)
    options = build_options(scenario, tmp_path)
    error_message = run_conversion(scenario, options, cli)
    if scenario.should_fail:
        assert error_message
        assert ("negative id" in error_message) == (scenario.violation == "map_failed")
        failure = json.loads((tmp_path / "out.meta/failed/report.json").read_text())
        assert failure["error"]["reason"] == scenario.violation
        assert list(tmp_path.glob("out/**/*")) == []
        assert_no_email_leaks(scenario, read_rejects(tmp_path / "out.meta/failed"))
        return
    assert error_message is None
    expected_rows = assert_output_matches(scenario, tmp_path, rows_by_file)
    assert_output_is_valid_input(scenario, tmp_path, expected_rows)

    if scenario.modifies_input:
        rows_by_file[1] = generate_rows(scenario, 1, FILE_COUNT * ROWS_PER_FILE)
        write_input(scenario, tmp_path, {1: rows_by_file[1]})
        assert run_conversion(scenario, options, cli) is None
    else:
        report = convert(**options, sizes=get_sizes(scenario))
        assert report.get("unchanged", False) == ("map" not in scenario.operations)
    assert_output_matches(scenario, tmp_path, rows_by_file)
