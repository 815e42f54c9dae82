"""`record:` schemas, whose payloads are one value each, and the error that suggests them."""

import random
import re
import zlib

import numpy as np
import pytest

from support.wire import encode_field, encode_tensor
from tfrecast import DataError, Schema, decode, encode, to_dict, to_example
from tfrecast.codec.batches import decode_batches
from tfrecast.codec.redaction import Redactor
from tfrecast.codec.validation_result import Reason, make_violation

BYTES_SCHEMA = Schema.parse("record: {frame: bytes}")
TENSOR_3X2 = encode_tensor(4, [3, 2], encode_field(4, bytes(range(6))))
HEADER = b"IHDR" + bytes(13)
PNG = b"\x89PNG\r\n\x1a\n\0\0\0\x0d" + HEADER + zlib.crc32(HEADER).to_bytes(4) + b"secret"


def test_arbitrary_payloads_round_trip():
    for seed in range(50):
        rng = random.Random(seed)
        records = [rng.randbytes(rng.choice([0, 0, 1, 17, 300])) for _ in range(rng.randint(1, 6))]
        batch = decode(records, BYTES_SCHEMA)
        assert batch["frame"].to_pylist() == records
        assert encode(batch, BYTES_SCHEMA) == records
        assert encode(batch.slice(1), BYTES_SCHEMA) == records[1:]


@pytest.mark.parametrize(
    ("options", "record", "value"),
    [
        ("dtype: string", "é".encode(), "é"),
        ("dtype: uint16, encoding: raw", b"\1\1", 257),
        ("dtype: uint8, encoding: raw, shape: [-1, 2]", b"\1\2\3\4", [[1, 2], [3, 4]]),
        ("dtype: uint8, encoding: raw, shape: [-1]", b"", []),
        ("dtype: uint8, encoding: tensor, shape: [-1, -1]", TENSOR_3X2, [[0, 1], [2, 3], [4, 5]]),
        ("dtype: int8, encoding: zlib, shape: [2]", zlib.compress(b"\1\xff"), [1, -1]),
    ],
)
def test_text_and_numeric_payloads_round_trip(options, record, value):
    schema = Schema.parse(f"record: {{x: {{{options}}}}}")
    assert to_dict(record, schema) == {"x": value}
    written = [to_example({"x": value}, schema), *encode(decode([record] * 3, schema), schema)]
    get_content = zlib.decompress if "zlib" in options else bytes
    assert list(map(get_content, written)) == [get_content(record)] * 4


def test_payload_is_validated_and_not_nullable():
    with pytest.raises(DataError, match="expected UTF-8"):
        decode([b"a", b"\xff"], Schema.parse("record: {line: string}"))
    with pytest.raises(DataError, match="found none"):
        to_example({"frame": None}, BYTES_SCHEMA)


@pytest.mark.parametrize(
    ("record", "expected_text"),
    [(PNG, "it is PNG data"), (TENSOR_3X2, "TensorProto"), (b"\xffsecret", "not valid protobuf")],
)
def test_error_names_format_and_suggests_working_schema(record, expected_text):
    with pytest.raises(DataError, match=expected_text) as caught:
        to_dict(record)
    assert "secret" not in str(caught.value)
    schema = Schema.parse(re.search("`(record: .*)`", caught.value.hint)[1])
    assert encode(decode([record], schema), schema) == [record]


def test_each_rejected_record_has_message_for_its_format():
    messages = []

    def collect_messages(rows, violations):
        messages.extend(violations[0].format_messages(np.arange(3)))

    list(
        decode_batches([PNG, PNG[1:], PNG], Schema.parse("features: {x: int64}"), collect_messages)
    )
    assert ["PNG" in message for message in messages] == [True, False, True]


def test_dropped_payload_is_redacted_from_rejected_record():
    record = to_example({"frame": 1})
    violation = make_violation("size", Reason.EXPRESSION_FAILED, np.arange(1), ("", ""))
    assert Redactor(BYTES_SCHEMA, ["frame"]).redact_record(record, violation) == record
    assert Redactor(BYTES_SCHEMA, []).redact_record(record, violation) is None
