"""Seeded tests on generated input. test_bounds_checks.py runs this file again."""

import random

import numpy as np
import pyarrow as pa
import pytest

from support import wire
from support.codec import decode_with_errors, is_identical, recast_records, reencode_records
from support.differential import TARGETS, check_records
from support.reference import read_features
from support.schemas import generate_row, generate_schema
from tfrecast import decode, encode
from tfrecast.codec.flat_column import to_offsets
from tfrecast.kernels.memory import as_bytes
from tfrecast.kernels.text import find_invalid_utf8

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.mark.parametrize("corruption_rate", [0, 0.01])
@pytest.mark.parametrize(("target", "round_count"), {"example": 15, "tensor": 60}.items())
def test_parser_matches_reference(target, round_count, corruption_rate):
    rng, (generate, check) = random.Random(0), TARGETS[target]
    accepted, rejected = np.sum(
        [check(generate(rng, corruption_rate)) for _ in range(round_count)], axis=0
    )
    assert accepted > 100 and rejected > 10


def test_protobuf_parses_every_uncorrupted_record():
    writer = wire.RecordGenerator(random.Random(1))
    assert None not in [read_features(writer.generate_record()) for _ in range(300)]


def test_truncation_at_any_byte_matches_protobuf():
    record = max(
        (wire.RecordGenerator(random.Random(seed)).generate_record() for seed in range(5)), key=len
    )
    accepted, rejected = check_records([record[:size] for size in range(len(record))])
    assert accepted and rejected


@pytest.mark.parametrize("seed", range(4))
def test_encode_decode_round_trip(seed):
    rng = random.Random(seed)
    for _ in range(30):
        schema = generate_schema(rng)
        rows = [generate_row(rng, schema) for _ in range(rng.choice([1, 9]))]
        records = encode(pa.RecordBatch.from_pylist(rows, schema.arrow_schema), schema)
        assert is_identical(decode(records, schema).to_pylist(), rows), schema.to_yaml()
        assert is_identical(
            recast_records(reencode_records(records, schema, schema), schema, schema), rows
        ), schema.to_yaml()


@pytest.mark.parametrize("seed", range(2))
def test_decoded_record_is_independent_of_other_records(seed):
    rng = random.Random(seed)
    for _ in range(20):
        schema = generate_schema(rng)
        rows = [generate_row(rng, schema) for _ in range(6)]
        records = encode(pa.RecordBatch.from_pylist(rows, schema.arrow_schema), schema)
        # A later entry with no kind replaces the key's value.
        overrides = [
            wire.encode_field(1, wire.encode_entry(rng.choice([b"size", b"f0"]), b""))
            for _ in records
        ]
        records += [rng.choice(records) + override for override in overrides]
        records += [wire.mutate_bytes(rng, record) for record in records[:6]]
        rng.shuffle(records)
        expected = [row for record in records for row in decode_with_errors([record], schema)[0]]
        assert is_identical(decode_with_errors(records, schema)[0], expected), schema.to_yaml()


def test_utf8_check_matches_python():
    rng = random.Random(0)
    boundary_bytes = bytes.fromhex(
        "00 41 7f 80 8f 90 9f a0 bf c0 c1 c2 df e0 e1 ed ef f0 f1 f4 f5 ff"
    )
    values = [
        b"a" * rng.choice([0, 7, 8]) + bytes(rng.choices(boundary_bytes, k=rng.randrange(5)))
        for _ in range(50_000)
    ]
    expected = [
        index
        for index, value in enumerate(values)
        if value.decode(errors="ignore").encode() != value
    ]
    offsets = to_offsets(np.array([len(value) for value in values]))
    assert find_invalid_utf8(as_bytes(b"".join(values)), offsets).tolist() == expected
