"""Framing and decompression, through `BlockReader` alone."""

import gzip
import io
import random
import tracemalloc
from compression import zstd
from itertools import accumulate

import numpy as np
import pytest

from support.compressors import PART_COMPRESSORS, compress_bytes
from support.conversions import flip_bits, parametrize_compressions, parametrize_readers
from support.records import COMPRESSORS, frame_records, make_header, write_tfrecords
from tfrecast.codec.validation_result import ValidationResult
from tfrecast.kernels.framing import scan_frames
from tfrecast.kernels.memory import as_bytes
from tfrecast.readers.base import FileRange, ReadLog
from tfrecast.readers.compression import Decompressor, detect_compression
from tfrecast.readers.discovery import InputFile
from tfrecast.readers.tfrecord_blocks import BlockReader
from tfrecast.readers.tfrecord_ranges import split_file
from tfrecast.transforms.tfrecordio import frame_records_with_beam

FRAMERS = {"beam": frame_records_with_beam, "scan": scan_frames}
other_codecs = pytest.mark.parametrize("codec", PART_COMPRESSORS)


def read_records(files, reader, block_bytes=4096, ranges=None):
    """Returns (file, index, offset, payload or None if corrupt) for each record, and the log."""
    log, records = ReadLog(), []
    block_reader = BlockReader(
        lambda path: open_file(files[path]), FRAMERS[reader], block_bytes, log
    )
    for block in block_reader.read_blocks(ranges or map(FileRange, files), skip_damage=True):
        rows, validation = np.arange(len(block)), ValidationResult(len(block))
        payloads = block.get_raw_records(rows).get_payloads()
        if block.get_examples(rows, validation) is None:
            for row in validation.violations[0].rows:
                payloads[row] = None
        records += zip(*block.get_locations(rows), payloads, strict=True)
    return records, log


class ShortReadFile(io.BytesIO):
    """Returns at most `max_bytes` from each read that is longer than a record header."""

    def __init__(self, content, max_bytes):
        super().__init__(content)
        self._max_bytes = max_bytes

    def read_records(self, size):
        return super().read(size if size <= 12 else self._max_bytes)


def open_file(content):
    return io.BytesIO(content) if isinstance(content, bytes) else content


def split_content(content, parts, window):
    offsets = [len(content) * part // parts for part in range(1, parts)]
    return split_file(io.BytesIO(content), InputFile("f", len(content), ""), offsets, window)


def locate_payloads(name, payloads):
    offsets = np.cumsum([0, *(len(payload) + 16 for payload in payloads)])
    return [(name, index, offsets[index], payload) for index, payload in enumerate(payloads)]


def make_payloads(seed, count, sizes=(0, 1, 7, 20, 48, 300)):
    rng = random.Random(seed)
    return [rng.randbytes(rng.choice(sizes)) for _ in range(count)]


@parametrize_readers
@pytest.mark.parametrize("block_bytes", [16, 17, 36, 64, 257, 100_000])
def test_record_locations_are_independent_of_block_size(reader, block_bytes):
    files, expected = {}, []
    for index in range(30):
        payloads = make_payloads(index, index % 7 * 3)
        files[f"f{index}"] = list(COMPRESSORS.values())[index % 3](frame_records(payloads))
        expected += locate_payloads(f"f{index}", payloads)
    actual, log = read_records(files, reader, block_bytes)
    assert (actual, log.damage_errors) == (expected, [])
    assert [summary.compression for summary in log.files.values()] == [*COMPRESSORS] * 10
    assert log.bytes_read == sum(map(len, files.values()))


@parametrize_readers
@pytest.mark.parametrize(("size", "magic"), [(35_615, b"\x1f\x8b"), (40_056, b"\x78\x9c")])
def test_uncompressed_file_may_start_with_compression_magic(reader, size, magic):
    content = frame_records([bytes(size)])
    assert content.startswith(magic)
    assert read_records({"f.gz": content}, reader)[0] == locate_payloads("f.gz", [bytes(size)])


@parametrize_readers
@pytest.mark.parametrize("input_bytes", [1, 2, 3, 5, 11, 64, 65_536])
def test_gzip_members_may_end_anywhere(reader, input_bytes):
    payloads = make_payloads(0, 20)
    stream, content = frame_records(payloads), io.BytesIO()
    for start in range(0, len(stream), 97):
        with gzip.GzipFile("a name", "wb", fileobj=content) as member:
            member.write(stream[start : start + 97])
        content.write(gzip.compress(b""))
    actual, log = read_records(
        {"f": ShortReadFile(content.getvalue() + bytes(100), input_bytes)}, reader, 64
    )
    assert (actual, log.damage_errors) == (locate_payloads("f", payloads), [])


@parametrize_readers
@parametrize_compressions
@pytest.mark.parametrize("block_bytes", [50, 4096])
def test_truncation_at_any_byte_is_detected(reader, compression, block_bytes):
    payloads = make_payloads(1, 8, (0, 5, 40))
    name = {"none": "f", "gzip": "f.gz-00000-of-00001", "zlib": "f.zz"}[compression]
    content, expected = (
        COMPRESSORS[compression](frame_records(payloads)),
        locate_payloads(name, payloads),
    )
    boundaries = [offset for _, _, offset, _ in expected] if compression == "none" else []
    for size in range(len(content)):
        actual, log = read_records({name: content[:size]}, reader, block_bytes)
        assert actual == expected[: len(actual)]
        if size in boundaries:
            assert (len(actual), log.damage_errors) == (boundaries.index(size), [])
        else:
            (error,) = log.damage_errors
            kind = "file" if compression == "none" or size == 1 else compression
            assert (error.reason, error.file) == (f"truncated_{kind}", name), size
            assert (error.record_index, error.byte_offset) == (
                len(actual),
                len(frame_records(payloads[: len(actual)])),
            )


@parametrize_compressions
@pytest.mark.parametrize("block_bytes", [50, 4096])
def test_corruption_at_any_byte_is_detected(compression, block_bytes):
    payloads, rng = make_payloads(2, 8, (0, 5, 40)), random.Random(3)
    content, expected = (
        COMPRESSORS[compression](frame_records(payloads)),
        locate_payloads("f", payloads),
    )
    for position in range(len(content)):
        for bits in (0xFF, 1 << rng.randrange(8)):
            files = {"f": flip_bits(content, position, bits)}
            (actual, log), (other, other_log) = (
                read_records(files, r, block_bytes) for r in FRAMERS
            )
            assert actual == other
            assert list(map(str, log.damage_errors)) == list(map(str, other_log.damage_errors))
            intact = [record for record in actual if record[3] is not None]
            assert all(record in expected for record in intact)
            assert [error.file for error in log.damage_errors] == ["f"] or len(actual) == len(
                expected
            )
            assert compression != "none" or intact != expected


@parametrize_readers
@pytest.mark.parametrize("size", [2**30 + 1, 2**63 - 1, 2**63, 2**64 - 1])
def test_oversized_record_length_is_rejected(reader, size):
    actual, log = read_records(
        {"f": frame_records([b"a"]) + make_header(size) + bytes(9000)}, reader
    )
    assert (len(actual), [error.reason for error in log.damage_errors]) == (
        1,
        ["record_too_large"],
    )


@parametrize_readers
@pytest.mark.parametrize("seed", range(8))
def test_ranges_are_contiguous_when_payloads_contain_records(reader, seed):
    payloads = [frame_records(make_payloads(100 * seed + n, n % 4)) for n in range(100)]
    content = frame_records(payloads)
    ranges = split_content(content, 2 + seed, 100 + seed)
    assert len(ranges) == 2 + seed
    actual, log = read_records({"f": content}, reader, 256, ranges)
    assert (actual, log.damage_errors) == (locate_payloads("f", payloads), [])


@pytest.mark.parametrize(
    "damage", [b"\xff" * 12, make_header(2**30 + 1)], ids=["corrupt length", "too large"]
)
def test_no_range_starts_beyond_damage(damage):
    intact = frame_records(make_payloads(0, 50))
    content = intact + damage + intact
    ranges = split_content(content, 10, 100)
    assert 0 < ranges[-1].start <= len(intact)


@other_codecs
@pytest.mark.parametrize("part_bytes", [40, 1000, 2**20])
def test_other_codecs_are_detected_by_content(codec, part_bytes):
    payloads = [*make_payloads(4, 30), bytes(part_bytes * 2), b"last"]
    actual, log = read_records(
        {"f.gz": compress_bytes(codec, frame_records(payloads), part_bytes)}, "scan"
    )
    assert (actual, log.damage_errors) == (locate_payloads("f.gz", payloads), [])
    assert log.files["f.gz"].compression == codec


@other_codecs
def test_other_codecs_accept_empty_files(codec):
    actual, log = read_records({"f.snappy": compress_bytes(codec, b"")}, "scan")
    assert (actual, log.damage_errors) == ([], [])


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [("f.bz2", b"", "bzip2"), ("f.zst-00000-of-00001", b"", "zstd"), ("f", bytes(4), "file")],
)
def test_file_name_determines_compression_of_truncated_file(name, content, reason):
    (error,) = read_records({name: content}, "scan")[1].damage_errors
    assert error.reason == f"truncated_{reason}"


@pytest.mark.parametrize("magic", [b"BZh9", b"P*M\x18", b"\x28\xb5\x2f\xfd", b"\0\0\0\x10\x20"])
def test_valid_header_takes_precedence_over_magic_number(magic):
    start = make_header(int.from_bytes(magic, "little"))
    assert detect_compression(io.BytesIO(start), "f") == "none"
    assert magic[0] == 0 or detect_compression(io.BytesIO(flip_bits(start, 11)), "f") != "none"


@other_codecs
@pytest.mark.parametrize("part_bytes", [72, 100])
def test_other_codecs_detect_truncation_at_any_byte(codec, part_bytes):
    payloads = make_payloads(5, 8, [20])
    parts, expected = (
        PART_COMPRESSORS[codec](frame_records(payloads), part_bytes),
        locate_payloads("f", payloads),
    )
    content, ends = b"".join(parts), set(accumulate(map(len, parts)))
    for size in range(1, len(content)):
        actual, log = read_records({"f": content[:size]}, "scan", 50)
        assert actual == expected[: len(actual)]
        reasons = [error.reason for error in log.damage_errors]
        if size in ends:
            # Truncation is undetectable at an offset that is both a part and a record boundary.
            decompressor = Decompressor(io.BytesIO(content[:size]), codec)
            total = sum(iter(lambda i=decompressor: i.readinto(memoryview(bytearray(999))), 0))
            assert (len(actual), reasons) == (total // 36, ["truncated_file"] if total % 36 else [])
        elif size < 12:
            assert len(reasons) == 1
        else:
            assert reasons == [f"truncated_{codec.split('_')[-1]}"], size


@other_codecs
def test_other_codecs_detect_corruption_at_any_byte(codec):
    payloads, rng = make_payloads(2, 8, (0, 5, 40)), random.Random(3)
    content, expected = (
        compress_bytes(codec, frame_records(payloads), 150),
        locate_payloads("f", payloads),
    )
    for position in range(len(content)):
        for bits in (0xFF, 1 << rng.randrange(8)):
            actual, log = read_records({"f": flip_bits(content, position, bits)}, "scan")
            assert all(record in expected for record in actual if record[3] is not None)
            assert len(log.damage_errors) == 1 or len(actual) == len(expected), position


@pytest.mark.parametrize("codec", ["gzip", *PART_COMPRESSORS])
def test_memory_is_independent_of_decompressed_size(codec):
    size = 24 * 2**20
    if codec == "gzip":
        content = gzip.compress(bytes(size), 1)
    else:
        content = compress_bytes(codec, bytes(size), 2**18 if "snappy" in codec else size)
    decompressor, target = Decompressor(io.BytesIO(content), codec), memoryview(bytearray(2**16))
    tracemalloc.start()
    total = sum(iter(lambda: decompressor.readinto(target), 0))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (total, peak < 4 * 2**20) == (size, True)


@pytest.mark.parametrize(("window_log", "reasons"), [(27, []), (28, ["window_too_large"])])
def test_zstd_window_size_is_limited(window_log, reasons):
    stream = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: window_log})
    content = stream.compress(frame_records([b"a"])) + stream.flush()
    assert [
        error.reason for error in read_records({"f": content}, "scan")[1].damage_errors
    ] == reasons


def test_zeros_after_a_zstd_frame_are_corruption():
    records, log = read_records({"f": zstd.compress(frame_records([b"a"])) + bytes(64)}, "scan")
    assert (len(records), [error.reason for error in log.damage_errors]) == (1, ["corrupt_zstd"])


@pytest.mark.parametrize("size", [100, 9 << 20])
def test_beam_and_scan_framers_agree_for_any_record_size(tmp_path, size):
    content = bytearray(
        write_tfrecords(tmp_path / "a", [b"a", bytes(size), b"b", b"c"]).read_bytes()
    )
    content[50] ^= 1
    data = as_bytes(content[:-1])
    scan_result, beam_result = scan_frames(data), frame_records_with_beam(data)
    assert beam_result.offsets.tolist() == scan_result.offsets.tolist()
    assert beam_result.crc_matches.tolist() == [True, False, True]
