"""Compares `diff` with `collections.Counter` on random schemas and random mutations."""

import random
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tfrecast
from support.api import diff
from support.conversions import SMALL_SIZES
from support.records import write_tfrecords
from support.schemas import generate_row, generate_schema
from tfrecast.diff import compare, dataset


def write_parquet(directory, rows, schema, rng):
    directory.mkdir()
    boundary = rng.randrange(len(rows))
    for name, part in (("x.parquet", rows[:boundary]), ("y.parquet", rows[boundary:])):
        table = pa.Table.from_pylist(part, schema.arrow_schema)
        pq.write_table(table, directory / name, row_group_size=7)
    return directory


def mutate_rows(rows, schema, rng):
    rows, index = list(rows), rng.randrange(len(rows))
    name = rng.choice(schema.features).name
    match rng.choice(["nothing", "drop", "repeat", "cell", "cell", "swap"]):
        case "drop":
            del rows[index]
        case "repeat":
            rows.append(rows[index])
        case "cell":
            rows[index] = rows[index] | {name: generate_row(rng, schema)[name]}
        case "swap":
            first, other = rows[0], rows[index]
            rows[0], rows[index] = first | {name: other[name]}, other | {name: first[name]}
    rng.shuffle(rows)
    return rows


def count_unmatched(a, b):
    """Compares by `repr`, which equates all NaNs and distinguishes 0.0 from -0.0."""
    a, b = Counter(map(repr, a)), Counter(map(repr, b))
    return (a - b).total(), (b - a).total()


@pytest.mark.parametrize("seed", range(14))
def test_diff_of_mutated_parquet_matches_counter(tmp_path, monkeypatch, seed):
    if seed % 2:
        monkeypatch.setattr(dataset, "_MAX_ROWS", 3)
        monkeypatch.setattr(compare, "_MAX_CELLS", 10)
    rng = random.Random(seed)
    schema = generate_schema(rng)
    a = rng.choices([generate_row(rng, schema) for _ in range(20)], k=30)
    b = mutate_rows(a, schema, rng)
    records = tfrecast.encode(pa.Table.from_pylist(a, schema.arrow_schema), schema)
    write_tfrecords(tmp_path / "a", records)
    write_parquet(tmp_path / "b", b, schema, rng)

    result = diff(tmp_path / "a", tmp_path / "b", schema, reader="scan", sizes=SMALL_SIZES)

    assert (result["a"]["unmatched_rows"], result["b"]["unmatched_rows"]) == count_unmatched(a, b)
    assert result["equal"] == (count_unmatched(a, b) == (0, 0))
    by_column = {n: max(count_unmatched([r[n] for r in a], [r[n] for r in b])) for n in a[0]}
    assert result["differing_columns"] == {name: n for name, n in by_column.items() if n}
    for example in result["examples"]:
        if row := example["a"]:
            assert repr(row["values"]) == repr(a[row["record_index"]])
