"""zlib, values by rows, ragged lists, stored shapes, labels and media."""

import contextlib
import random
import tracemalloc
import zlib

import numpy as np
import pyarrow as pa
import pytest

from support.ragged_reference import (
    NUMERIC_DTYPES,
    build_message,
    decompress_message,
    generate_case,
    iter_features,
    to_python,
)
from tfrecast import DataError, Schema, decode, encode, to_dict, to_example
from tfrecast.codec.batches import decode_batches
from tfrecast.codec.decoder import Decoder
from tfrecast.codec.encoder import encode_records
from tfrecast.codec.key_presence import KeyPresence
from tfrecast.codec.recast import recast_columns
from tfrecast.codec.records import Records
from tfrecast.codec.redaction import Redactor
from tfrecast.codec.rows import Rows
from tfrecast.codec.take import take_rows
from tfrecast.codec.to_arrow import to_batch
from tfrecast.codec.validation_result import (
    Reason,
    ValidationResult,
    get_first_error,
    make_violation,
)
from tfrecast.operations.split_partitioner import hash_rows

RAGGED = "dtype: int64, shape: [-1, -1], row_lengths: [n]"
GRID = "dtype: uint8, encoding: raw, shape: [-1, -1], shape_key: s"


def make_feature_schema(options, extra_features=""):
    return Schema.parse(f"features: {{x: {{{options}}}, {extra_features}}}")


def decode_columns(records, schema):
    result = ValidationResult(len(records))
    columns = Decoder(schema).decode_records(Records.from_payloads(records), result)
    assert not result.violations, get_first_error(result.violations)
    return columns


def generate_cases(count):
    for seed in range(count):
        rng = random.Random(seed)
        declared, schema, rows = generate_case(rng)
        records = [build_message(row, declared).SerializeToString() for row in rows]
        yield rng, declared, schema, to_python(rows), records


def test_generated_records_round_trip():
    for _, _, schema, rows, records in generate_cases(60):
        batch = decode(records, schema)
        batch.validate(full=True)
        assert batch.to_pylist() == rows
        assert decode(encode(batch.slice(1), schema), schema).to_pylist() == rows[1:]
        assert to_dict(to_example(rows[0], schema), schema) == rows[0]


def test_taken_rows_preserve_encoding_and_hash():
    for rng, declared, schema, rows, records in generate_cases(60):
        columns = decode_columns(records, schema)
        indexes = np.array(rng.choices(range(len(rows)), k=7))
        taken = [take_rows(column, indexes) for column in columns]
        assert to_batch(taken, schema).to_pylist() == [rows[row] for row in indexes]
        written = encode_records(taken, schema, ValidationResult(len(indexes))).get_payloads()
        assert [decompress_message(record, declared) for record in written] == [
            decompress_message(records[row], declared) for row in indexes
        ]
        hashes = hash_rows(Rows(schema, columns, len(rows), None), (0, 1, 2), 0)
        assert (hash_rows(Rows(schema, taken, 7, None), (0, 1, 2), 0) == hashes[indexes]).all()


def test_output_schema_preserves_values_across_encodings():
    for rng, declared, schema, rows, records in generate_cases(40):
        output_features = {}
        for name, options in declared.items():
            rank = len(options["shape"])
            output_features[name] = {key: options[key] for key in ("dtype", "nullable", "sequence")}
            output_features[name]["shape"] = [-1] * rank
            if rank > 1:
                output_features[name]["row_lengths"] = [
                    f"{name}{level}" for level in range(rank - 1)
                ]
            is_zlib = options["dtype"] in NUMERIC_DTYPES and rng.random() < 0.5
            output_features[name]["encoding"] = "zlib" if is_zlib else "tensor"
        output, result = (
            Schema.from_dict({"features": output_features}),
            ValidationResult(len(rows)),
        )
        columns = recast_columns(decode_columns(records, schema), schema, output, result)
        written = encode_records(columns, output, result).get_payloads()
        assert decode(written, output).to_pylist() == rows
        restored = recast_columns(decode_columns(written, output), output, schema, result)
        assert not result.violations
        assert to_batch(restored, schema).to_pylist() == rows


def corrupt_message(rng, message):
    _, feature = rng.choice(list(iter_features(message)) or [(None, message.context.feature["a"])])
    values = getattr(feature, feature.WhichOneof("kind") or "int64_list").value
    action = rng.randrange(5)
    if not values or not action:
        feature.Clear()
    elif action == 1:
        values.pop()
    elif action == 2:
        values.append(values[0])
    elif feature.HasField("bytes_list"):
        values[0] = rng.choice([values[0][:-1], values[0] + b"\0", zlib.compress(b"abc")])
    else:
        values[rng.randrange(len(values))] = rng.choice([-1, 0, 1, 4, 2**30, 2**32, 2**62])


def test_corrupt_record_is_rejected_or_preserved_without_affecting_others():
    for rng, declared, schema, rows, records in generate_cases(60):
        for row in range(0, len(records), 2):
            message = decompress_message(records[row], {})
            corrupt_message(rng, message)
            records[row] = message.SerializeToString()
        rejected = set()

        def collect_rejects(indexes, violations, rejected=rejected):
            for violation in violations:
                assert all(violation.format_messages(np.arange(len(violation.rows))))
                rejected.update(indexes[violation.rows].tolist())

        batches = list(decode_batches(records, schema, collect_rejects))
        valid_rows = [row for row in range(len(records)) if row not in rejected]
        actual = dict(zip(valid_rows, pa.Table.from_batches(batches).to_pylist(), strict=True))
        assert [actual.get(row) for row in range(1, 12, 2)] == rows[1::2]
        reencoded = encode_records(
            decode_columns([records[r] for r in valid_rows], schema),
            schema,
            ValidationResult(len(valid_rows)),
        )
        for row, record in zip(valid_rows, reencoded.get_payloads(), strict=True):
            assert get_nonempty_values(record, declared) == get_nonempty_values(
                records[row], declared
            )


def get_nonempty_values(record, declared):
    """Returns the values of each key, except empty lists, which may represent absent values."""
    return [
        (key, values)
        for key, feature in iter_features(decompress_message(record, declared))
        if (kind := feature.WhichOneof("kind"))
        and (values := list(getattr(feature, kind).value)) not in ([], [b""])
    ]


STREAM = zlib.compress(bytes(4))
ZLIB = "dtype: uint8, encoding: zlib, shape: [4]"


@pytest.mark.parametrize(
    ("options", "stored", "reason", "expected_text"),
    [
        (ZLIB, {"x": STREAM[:-1]}, "bad_zlib", "not one complete"),
        (ZLIB, {"x": STREAM + b"\0"}, "bad_zlib", "not one complete"),
        (ZLIB, {"x": STREAM + STREAM}, "bad_zlib", "not one complete"),
        (ZLIB, {"x": STREAM[:-1] + b"\2"}, "bad_zlib", "not one complete"),
        (ZLIB, {"x": b""}, "bad_zlib", "not one complete"),
        (ZLIB, {"x": zlib.compress(bytes(5))}, "wrong_shape", "inflates to more"),
        (ZLIB, {"x": zlib.compress(b"")}, "wrong_shape", "expected 4 bytes"),
        (ZLIB, {"x": [STREAM, STREAM]}, "wrong_shape", "encoding: zlib_rows"),
        ("dtype: int64, encoding: zlib, shape: [-1]", {"x": STREAM}, "wrong_shape", "found 4"),
        (
            "dtype: uint8, encoding: raw_rows, shape: [-1, -1]",
            {"x": [STREAM]},
            "wrong_shape",
            "zlib",
        ),
        (
            "dtype: uint8, encoding: raw_rows, shape: [-1, 2]",
            {"x": [b"ab", b"c", b"def"]},
            "wrong_shape",
            "row 1: expected 2 bytes",
        ),
        ("dtype: bool, encoding: raw_rows, shape: [-1]", {"x": [b"\2"]}, "lossy", "2 does not fit"),
        (RAGGED, {"x": [1, 2], "n": [3]}, "wrong_shape", "requires 3 values"),
        (RAGGED, {"x": [1, 2], "n": [3, -1]}, "wrong_shape", "invalid size -1"),
        (RAGGED, {"x": [1, 2]}, "wrong_shape", "requires 0 values"),
        (RAGGED, {"x": [1], "n": [1.0]}, "wrong_kind", "int64_list under the key"),
        (RAGGED, {}, "missing", "found none"),
        (
            "dtype: int64, shape: [-1, k], row_lengths: [n]",
            {"x": [1, 2, 3], "n": [1, 2]},
            "dimension_mismatch",
            "lists of 1",
        ),
        (
            "dtype: int64, shape: [3, -1], row_lengths: [n]",
            {"x": [1], "n": [1, 0]},
            "wrong_shape",
            "lists of 3",
        ),
        (GRID, {"x": b"abcd", "s": [2, 3]}, "wrong_shape", "requires 6 values"),
        (GRID, {"x": b"abcd", "s": [4]}, "wrong_shape", "requires 2 values"),
        (GRID, {"x": b"", "s": [2**30, 0]}, "too_large", "expanded values exceed"),
        ("dtype: int64, labels: [a, b]", {"x": 2}, "out_of_bounds", "from 0 to 1"),
        (
            "dtype: int64, shape: [-1], labels: [a, b]",
            {"x": [0, -2]},
            "out_of_bounds",
            "-2 is not a label",
        ),
    ],
)
def test_invalid_value_has_reason_and_message(options, stored, reason, expected_text):
    with pytest.raises(DataError, match=expected_text) as caught:
        to_dict(to_example(stored), make_feature_schema(options))
    assert caught.value.reason == reason


@pytest.mark.parametrize(
    ("options", "value", "expected_text"),
    [
        (RAGGED, [[1], None], "holds a null"),
        (RAGGED, [[1, None]], "holds a null"),
        (RAGGED, [1, 2], "found values of"),
        (RAGGED, [[[1]]], "found values of"),
        ("dtype: int8, encoding: raw_rows, shape: [-1, 2]", [[1], [2, 3, 4]], "differ in length"),
        ("dtype: int8, shape: [-1, -1, 2], row_lengths: [n]", [[[1]]], "row 0: expected 2"),
        ("dtype: int8, labels: [a]", 1, "not a label"),
    ],
)
def test_to_example_rejects_value_that_violates_declaration(options, value, expected_text):
    with pytest.raises(DataError, match=expected_text):
        to_example({"x": value}, make_feature_schema(options))


def test_inflation_is_bounded_by_shape():
    record, schema = (
        to_example({"x": zlib.compress(bytes(20_000_000), 1)}),
        make_feature_schema(ZLIB),
    )
    to_dict(to_example({"x": STREAM}), schema)
    tracemalloc.start()
    with pytest.raises(DataError, match="inflates to more"):
        to_dict(record, schema)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5_000_000


@pytest.mark.parametrize(("shape", "reason"), [("[-1]", "too_large"), ("[4]", "wrong_shape")])
def test_hint_for_oversized_stream_keeps_it_compressed(shape, reason, monkeypatch):
    monkeypatch.setattr("tfrecast.codec.compressed.MAX_RECORD_BYTES", 1000)
    stream = zlib.compress(bytes(2000))
    record = to_example({"x": stream})
    with pytest.raises(DataError) as caught:
        to_dict(record, make_feature_schema(f"dtype: uint8, encoding: zlib, shape: {shape}"))
    assert caught.value.reason == reason
    assert "`dtype: bytes` with no shape and no encoding" in caught.value.hint
    assert "shape: [-1]" not in caught.value.hint
    assert to_dict(record, make_feature_schema("dtype: bytes")) == {"x": stream}


def test_variable_length_streams_inflate_in_bounded_batches():
    record = to_example({"x": zlib.compress(bytes(10_000_000), 1)})
    schema = make_feature_schema("dtype: uint8, encoding: zlib, shape: [-1]")
    assert [len(batch) for batch in decode_batches([record] * 4, schema, None)] == [2, 2]


def test_named_dimensions_constrain_ragged_values():
    schema = make_feature_schema(
        "dtype: uint8, encoding: raw_rows, shape: [steps, h, -1]",
        "h: int64, reward: {dtype: int64, shape: [steps]}",
    )
    stored = {"x": [b"\1\2", b"\3\4\5\6"], "h": 2, "reward": [0, 1]}
    assert to_dict(to_example(stored), schema)["x"] == [[[1], [2]], [[3, 4], [5, 6]]]
    with pytest.raises(DataError, match="steps is 2"):
        to_dict(to_example(stored | {"reward": [0]}), schema)
    assert schema.with_features(schema.features[:1]).features[0].dropped_dimensions


def test_defaults_labels_and_media_preserve_values():
    schema = make_feature_schema(
        f"{RAGGED}, default: []",
        "y: {dtype: int8, shape: [-1], labels: [a, b]}, z: {dtype: bytes, media: image}",
    )
    row = {"y": [-1, 0, 1], "z": b"\xff"}
    assert to_dict(to_example(row), schema) == row | {"x": []}


def test_size_keys_count_for_presence_and_redaction():
    schema, key_presence = (
        make_feature_schema(f"{RAGGED}, nullable: true", "y: int64"),
        KeyPresence(),
    )
    Decoder(schema, key_presence).decode_records(
        Records.from_payloads([to_example({"n": [0], "y": 1})]), ValidationResult(1)
    )
    assert not key_presence.find_absent(schema)
    record = to_example({"x": [1], "n": [1], "y": 1})

    def get_retained_keys(written, offending_feature):
        violation = make_violation(offending_feature, Reason.LOSSY, np.arange(1), ("", ""))
        return set(to_dict(Redactor(schema, written).redact_record(record, violation)))

    assert get_retained_keys(["x"], "x") == {"x", "n"}
    assert get_retained_keys(["y"], "y") == {"y"}
    assert get_retained_keys(["y"], "x") == {"x", "n", "y"}


def test_stream_validation_matches_zlib():
    rng, streams, expected = random.Random(0), [], []
    for _ in range(3000):
        compressor = zlib.compressobj(rng.randrange(10), wbits=rng.randint(9, 15))
        content = bytes(rng.choices(range(rng.choice([1, 4, 256])), k=rng.choice([0, 3, 400])))
        stream = bytearray(compressor.compress(content) + compressor.flush())
        offset = rng.randrange(len(stream))
        flipped = (
            stream[:offset] + bytes([stream[offset] ^ 1 << rng.randrange(8)]) + stream[offset + 1 :]
        )
        streams.append(
            rng.choice([stream, stream[:offset], stream + bytes(1 + offset % 9), flipped])
        )
        decompressor = zlib.decompressobj()
        with contextlib.suppress(zlib.error):
            content = decompressor.decompress(streams[-1])
            if decompressor.eof and not decompressor.unused_data:
                expected.append(list(content))
    schema = Schema.parse("record: {x: {dtype: uint8, encoding: zlib, shape: [-1]}}")
    batches = decode_batches(streams, schema, lambda rows, violations: None)
    assert pa.Table.from_batches(batches)["x"].to_pylist() == expected
