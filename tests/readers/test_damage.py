import gzip
import zlib

import pytest

from support.compressors import compress_bytes
from support.conversions import (
    PARSED_NUMBERED_SCHEMA,
    convert_in_bundles,
    flip_bits,
    parametrize_compressions,
    parametrize_readers,
    read_ids,
    read_rejects,
)
from support.datasets import make_records, read_files, write_dataset
from support.records import frame_records, make_example, make_header, write_tfrecords
from tfrecast.errors import DataError
from tfrecast.pipelines import convert

pytestmark = pytest.mark.usefixtures("loop_executor")

RECORDS = make_records(range(3))
STREAM, TWO_RECORDS_BYTES = frame_records(RECORDS), len(frame_records(RECORDS[:2]))
GZIP = gzip.compress(STREAM)


def make_unfinished_gzip(stream):
    deflater = zlib.compressobj(wbits=31)
    return deflater.compress(stream) + deflater.flush(zlib.Z_SYNC_FLUSH)


# The file content, the expected message, and the record count before the damage.
DAMAGE = {
    "truncated payload": (STREAM[:-5], "truncated file", 2),
    "truncated header": (STREAM[: TWO_RECORDS_BYTES + 5], "truncated file", 2),
    "gzip of a truncated file": (gzip.compress(STREAM[:-5]), "truncated file", 2),
    "gzip truncated between records": (
        make_unfinished_gzip(STREAM[:TWO_RECORDS_BYTES]),
        "truncated gzip",
        2,
    ),
    "gzip with no trailer": (GZIP[:-8], "truncated gzip", 3),
    "zlib with no trailer": (zlib.compress(STREAM)[:-4], "truncated zlib", 3),
    "gzip with trailing garbage": (GZIP + b"junk, and more of it", "corrupt gzip", 3),
    "gzip with a wrong checksum": (flip_bits(GZIP, -6), "corrupt gzip", 0),
    "zlib with a wrong checksum": (flip_bits(zlib.compress(STREAM), -1), "corrupt zlib", 0),
    "truncated bzip2": (compress_bytes("bzip2", STREAM)[:-2], "truncated bzip2", 3),
    "zstd with trailing garbage": (compress_bytes("zstd", STREAM) + b"junk", "corrupt zstd", 3),
    "truncated snappy": (
        compress_bytes("tensorflow_snappy", STREAM, TWO_RECORDS_BYTES)[:-2],
        "truncated snappy",
        2,
    ),
    "a flipped length": (flip_bits(STREAM, TWO_RECORDS_BYTES), "corrupt length", 2),
    "zeros at the end": (STREAM + bytes(64), "corrupt length", 3),
    "a huge length": (STREAM + make_header(2**31), "record too large", 3),
    "Git LFS": (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer", 0),
    "JSON": (b'{"name": "a dataset"}', "not a TFRecord file", 0),
    "gzip twice": (gzip.compress(GZIP), "not a TFRecord file: it is compressed twice", 0),
}


@parametrize_readers
@pytest.mark.parametrize("case", DAMAGE)
def test_damage_is_reported_regardless_of_max_rejects(case, reader, cli, schema_file, tmp_path):
    content, message, intact_count = DAMAGE[case]
    write_tfrecords(tmp_path / "in/b", make_records([9]))
    (tmp_path / "in/a").write_bytes(content)
    command = ["convert", "--input", tmp_path / "in", "--output", tmp_path / "out"]
    command += ["--schema", schema_file, "--reader", reader, "--max_rejects", "100%"]
    byte_offset = len(frame_records(RECORDS[:intact_count]))
    expected = f"{tmp_path}/in/a, record {intact_count} (byte {byte_offset})\n  {message}"

    rejected = cli(*command)
    assert (rejected.code, (tmp_path / "out").exists()) == (1, False)
    assert f"error: {expected}" in rejected.err

    allowed = cli(*command, "--allow_damaged")
    assert (allowed.code, read_ids(tmp_path / "out")) == (0, [*range(intact_count), 9])
    assert f"damaged: {expected}" in allowed.err


@parametrize_readers
def test_empty_shards_of_every_compression_are_accepted(reader, tmp_path):
    for compression in ("none", "gzip", "zlib"):
        write_tfrecords(tmp_path / "in" / compression, [], compression)
    write_tfrecords(tmp_path / "in/misnamed.gz", RECORDS, "zlib")
    report = convert(tmp_path / "in", tmp_path / "out", PARSED_NUMBERED_SCHEMA, reader=reader)
    inputs = [(file["compression"], file["records"]) for file in report["inputs"]]
    assert inputs == [("gzip", 0), ("zlib", 3), ("none", 0), ("zlib", 0)]


@parametrize_compressions
def test_reject_locations_are_correct_across_blocks_files_and_ranges(compression, tmp_path):
    expected = []
    for index, count in enumerate([3, 0, 2, 1500, 1, 4]):
        records = [
            make_example({"id": n} | ({"name": "x"} if n % 37 else {})) for n in range(count)
        ]
        path = write_tfrecords(tmp_path / f"in/{index}", records, compression)
        expected += [(str(path), n, len(frame_records(records[:n]))) for n in range(0, count, 37)]
    for reader in ("beam", "scan"):
        report = convert_in_bundles(
            tmp_path / "in",
            tmp_path / reader,
            PARSED_NUMBERED_SCHEMA,
            reader=reader,
            max_rejects=99,
        )
        rejects = read_rejects(tmp_path / f"{reader}.meta")
        assert [(r["file"], r["record_index"], r["byte_offset"]) for r in rejects] == expected
        assert [file["records"] for file in report["inputs"]] == [3, 0, 2, 1500, 1, 4]
    assert compression != "none" or len(report["shards"]) > 3
    assert read_files(tmp_path / "beam") == read_files(tmp_path / "scan")


@parametrize_readers
@pytest.mark.parametrize("first", ["violation", "damage"])
def test_first_error_in_input_order_is_reported(first, reader, tmp_path):
    start = frame_records(make_records(range(1000)))
    violation, damage = frame_records([make_example({"id": 1})]), b"\xff" * 20
    rest = violation + start + damage if first == "violation" else damage + start + violation
    write_dataset(tmp_path / "in", [10])
    (tmp_path / "in/large").write_bytes(start + rest)
    (tmp_path / "in/last").write_bytes(violation + damage)
    with pytest.raises(DataError) as raised:
        convert_in_bundles(
            tmp_path / "in",
            tmp_path / "out",
            PARSED_NUMBERED_SCHEMA,
            reader=reader,
            direct_num_workers=2,
        )
    assert raised.value.location == f"{tmp_path}/in/large, record 1000 (byte {len(start)})"
