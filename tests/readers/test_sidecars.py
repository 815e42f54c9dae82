import gzip
import struct

import pytest

from support.conversions import PARSED_NUMBERED_SCHEMA, flip_bits
from support.datasets import make_records
from support.directories import write_files
from support.records import frame_records
from tfrecast.pipelines import validate

pytestmark = pytest.mark.usefixtures("loop_executor")

SHARD = frame_records(make_records([1]))
SIDECARS = {
    "a.idx": b"0 31\n",
    "a.x.index": struct.pack("<4q", 0, 31, 31, 31),
    "a.x.spec": frame_records([b"\xaa\x03\x00"]),
    "a.x.md5": b"d41d8  a.x\n",
    "labels.txt": "chat\n猫\n".encode() * 1000,
    "mixer.json": b"{}",
    "README": b"",
    "SHA256SUMS": b"80ab  a.x\n",
}


@pytest.fixture
def data(tmp_path):
    return write_files(tmp_path / "in", {"a.x": [0]})


@pytest.mark.parametrize("pattern", ["", "*", "**"])
def test_sidecars_are_skipped_and_listed(data, pattern):
    for name, content in SIDECARS.items():
        (data / name).write_bytes(content)
    report = validate(data / pattern, PARSED_NUMBERED_SCHEMA)
    assert (report["status"], report["records_read"]) == ("succeeded", 1)
    assert report["skipped"] == sorted(f"{data}/{name}" for name in SIDECARS)


def test_summary_lists_skipped_files(cli, tmp_path):
    data = write_files(tmp_path / "in", {"train/a": [0], "test/a": [1]})
    (data / "README.md").write_text("# Toy")
    (data / "train/a.idx").write_text("0 31")
    err = cli("convert", "--input", data, "--output", tmp_path / "out").err
    assert "skipped 2 files beside the data: README.md, a.idx" in err


@pytest.mark.parametrize("name", ["b.json", "b.txt", "a.x.index", "a.x.spec", "labels"])
@pytest.mark.parametrize(
    ("content", "records"),
    [
        (SHARD, 2),
        (gzip.compress(SHARD), 2),
        (flip_bits(SHARD, 0), 1),
        (gzip.compress(SHARD)[:9], 1),
    ],
    ids=["plain", "gzip", "bad header", "truncated gzip"],
)
def test_shard_with_sidecar_name_is_read(data, name, content, records):
    (data / name).write_bytes(content)
    report = validate(data, PARSED_NUMBERED_SCHEMA)
    assert (report["skipped"], report["records_read"]) == ([], records)
    assert len(report["damaged"]) == 2 - records


@pytest.mark.parametrize(
    ("name", "content"), [("b.x", b"text"), ("rows.csv", b"id\n1\n"), ("b.index", bytes(64))]
)
def test_other_files_are_not_skipped(data, name, content):
    (data / name).write_bytes(content)
    assert validate(data, PARSED_NUMBERED_SCHEMA)["error"]["file"] == f"{data}/{name}"


@pytest.mark.parametrize("patterns", [["", "b.json"], ["*.json"]])
def test_explicitly_named_sidecar_is_read(data, patterns):
    (data / "b.json").write_text('{"id": 1, "name": "one"}')
    report = validate([data / pattern for pattern in patterns], PARSED_NUMBERED_SCHEMA)
    assert (report["skipped"], report["error"]["file"]) == ([], f"{data}/b.json")
