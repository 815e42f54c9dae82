"""Payload detection: files and tensors are rejected as raw numbers, without false positives."""

import gzip
import io
import random
import struct
import wave
import zlib

import numpy as np
import pytest

from support.codec import decode_with_errors, make_schema
from support.records import make_example
from support.wire import encode_entry, encode_field, encode_tensor
from tfrecast import decode
from tfrecast.codec.payloads import identify_payload


def make_png():
    def encode_chunk(content):
        return (len(content) - 4).to_bytes(4) + content + zlib.crc32(content).to_bytes(4)

    header = b"IHDR" + struct.pack(">IIB4x", 1, 1, 8)
    chunks = (header, b"IDAT" + zlib.compress(b"\0\7"), b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(encode_chunk, chunks))


def make_wav():
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 8000, 0, "NONE", ""))
        writer.writeframes(bytes(20))
    return file.getvalue()


def make_npy(version):
    np.lib.format.write_array(file := io.BytesIO(), np.arange(6, dtype="f4"), version)
    return file.getvalue()


PAYLOADS = [
    ("PNG", make_png()),
    ("JPEG", bytes.fromhex("ffd8 ffc0000b 080001000101011100 ffda0008 010100003f00 7f ffd9")),
    ("GIF", b"GIF89a\1\0\1\0\x80\0\0\0\0\0\xff\xff\xff,\0\0\0\0\1\0\1\0\0\2\2D\1\0;"),
    ("WAV", make_wav()),
    ("FLAC", b"fLaC\x80\0\0\x22" + bytes(34)),
    ("PDF", b"%PDF-1.4\n%\xe2\xe3\n%%EOF\n"),
    ("NumPy file", make_npy((1, 0))),
    ("NumPy file", make_npy((2, 0))),
    ("gzip", gzip.compress(b"abc", mtime=0)),
    ("zlib", zlib.compress(b"abc", 0)),
    ("zlib", zlib.compress(b"abc", 9, wbits=9)),
    ("zlib", zlib.compress(random.Random(0).randbytes(50_000))),
    ("bfloat16 tensor", encode_tensor(14, [2], encode_field(4, b"\xc0\x3f\x62\x7f"))),
    ("complex64 tensor", encode_tensor(8, [1], encode_field(4, struct.pack("<ff", 1, 2)))),
]
parametrize_payloads = pytest.mark.parametrize(
    ("name", "value"), PAYLOADS, ids=[n for n, _ in PAYLOADS]
)


def make_raw_schema(dtype, shape):
    return make_schema(f"{{dtype: {dtype}, encoding: raw, shape: {shape}}}")


@parametrize_payloads
def test_payload_error_names_format_and_suggests_bytes(name, value):
    assert identify_payload(value)[:2] == (name, True)
    shapes = ["[]", "[-1]", [len(value)], [len(value) // 2], "[100000], pad: 0"]
    schemas = [make_raw_schema(dtype, shape) for dtype in ("uint8", "float16") for shape in shapes]
    for schema in [
        *schemas,
        make_schema("string"),
        make_schema("{dtype: float16, encoding: tensor}"),
    ]:
        rows, errors = decode_with_errors([make_example({"x": value})], schema)
        ((error,),) = errors.values()
        assert not rows and name.removesuffix(" tensor") in error.message
        assert error.hint.endswith("declare `dtype: bytes` to keep it unchanged")


@parametrize_payloads
def test_raw_bytes_with_payload_prefix_are_accepted(name, value):
    rng = random.Random(0)
    suffixes = [bytes(40), b"\xff" * 40, *(rng.randbytes(40) for _ in range(20))]
    values = [value[:size] + suffix for size in (2, 4, 6) for suffix in suffixes]
    batch = decode(
        [make_example({"x": value}) for value in values], make_raw_schema("uint8", "[-1]")
    )
    assert list(map(bytes, batch["x"].to_pylist())) == values


@pytest.mark.parametrize(
    "value",
    [
        pytest.param(b"\x08\x04\x22\x01\x07", id="parses as a tensor with no shape"),
        pytest.param(b"\x22\x01\x07\x08\x04", id="parses as a tensor in another order"),
        pytest.param(b"\x08\x01\x12\x00", id="parses as a tensor with no values"),
        pytest.param(
            encode_tensor(14, [3], encode_field(4, b"ab")), id="content of the wrong size"
        ),
        pytest.param(zlib.compress(b"abc")[:-1] + b"\0", id="wrong Adler-32"),
        pytest.param(make_png()[:29] + bytes(30), id="wrong CRC"),
    ],
)
def test_unverified_payload_decodes_as_raw(value):
    assert decode([make_example({"x": value})], make_raw_schema("uint8", "[-1]"))[
        "x"
    ].to_pylist() == [list(value)]


@pytest.mark.parametrize("shape", ["[]", "[-1]"])
def test_single_number_accepts_any_bit_pattern(shape):
    value = encode_tensor(5, [], encode_field(4, b"ab"))
    (number,) = np.ravel(
        decode([make_example({"x": value})], make_raw_schema("int64", shape))["x"].to_pylist()
    )
    assert number.tobytes() == value


def test_truncated_payload_has_no_pad_hint():
    _, errors = decode_with_errors(
        [make_example({"x": make_png()[:20]})], make_raw_schema("uint8", "[784]")
    )
    assert "starts like PNG" in errors[0][0].message and "pad" not in errors[0][0].hint


def test_non_text_key_is_omitted_from_error():
    _, errors = decode_with_errors(
        [encode_field(1, encode_entry(b"\xffann@example.com", b""))], make_schema("int64")
    )
    assert errors[0][0].reason == "not_example" and "ann" not in str(errors[0][0])
