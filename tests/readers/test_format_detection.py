"""The error for a file that is not TFRecords names its format, without quoting its content."""

import bz2
import codecs
import gzip
import io
import lzma
import random
import tarfile
import zipfile
from compression import zstd

import duckdb
import fastavro
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import orc

from support.records import frame_records, make_example
from tfrecast.kernels.framing import scan_frames
from tfrecast.readers.base import FileRange, ReadLog
from tfrecast.readers.tfrecord_blocks import BlockReader

ROWS = [{"id": 1, "name": "secret"}, {"id": 2, "name": "a, b"}]
TABLE = pa.Table.from_pylist(ROWS)
CSV = b'id,name\n1,secret\n2,"a, b"\n'
JSON_LINES = b'{"id": 1, "name": "secret"}\n{"id": 2, "name": "a, b"}\n'


def write_to_bytes(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


def make_ipc_writer(create_writer):
    def write(file):
        with create_writer(file, TABLE.schema) as writer:
            writer.write(TABLE)

    return write


def write_tar(file):
    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("secret.jpg"))


def write_zip(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("secret", "")


FILES = {
    "Parquet": (
        write_to_bytes(lambda file: pq.write_table(TABLE, file)),
        "one run reads one format",
    ),
    "Riegeli": (bytes.fromhex("83af70d10d884a3f") + bytes(56), "ArrayRecord or Riegeli"),
    "Example": (make_example({"secret": 1}), "one serialized Example"),
    "large Example": (make_example({"secret": bytes(200_000)}), "one serialized Example"),
    "SequenceExample": (make_example(None, {"secret": [1, 2]}), "one serialized Example"),
    "Avro": (write_to_bytes(lambda file: fastavro.writer(file, "string", ["secret"])), "Avro"),
    "Arrow file": (write_to_bytes(make_ipc_writer(pa.ipc.new_file)), "Arrow IPC (Feather) file"),
    "Arrow stream": (write_to_bytes(make_ipc_writer(pa.ipc.new_stream)), "Arrow IPC stream"),
    "ORC": (write_to_bytes(lambda file: orc.write_table(TABLE, file)), "is ORC"),
    "HDF5": (b"\x89HDF\r\n\x1a\n" + bytes(99), "HDF5"),
    "tar": (write_to_bytes(write_tar), "WebDataset"),
    "tar.gz": (gzip.compress(write_to_bytes(write_tar)), "tar archive"),
    "zip": (write_to_bytes(write_zip), "zip archive"),
    "xz": (lzma.compress(frame_records([b"secret"])), "xz -d"),
    "lz4": (pa.compress(frame_records([b"secret"]), "lz4", asbytes=True), "lz4 -d"),
    "HTML": (b"\n<!DOCTYPE html><title>secret</title>", "error page"),
    "XML": (b"<?xml version='1.0'?><Error><Code>secret</Code></Error>", "error page"),
    "prose": (b"A secret, in prose.\nIt has two lines.\n", "it is text"),
    "a log": (b"[2020-01-01 10:00] secret\n", "it is text"),
    "short text": (b"secret\n", "it is text"),
    "text that starts like zlib": (b"80,secret\n81,other\n", "it is CSV"),
    "text that starts like ORC": (b"ORCID,name\n1,secret\n", "it is CSV"),
    "long CSV": (CSV * 9000, "it is CSV"),
    "CSV in bzip2": (bz2.compress(CSV), "decompress it, then make Parquet"),
    "CSV in UTF-16": (CSV.decode().encode("utf-16"), "save it as UTF-8, then make Parquet"),
    "MP4": (b"\0\0\0\x20ftypisom" + bytes(99), "valid record header"),
    "noise": (random.Random(0).randbytes(999), "valid record header"),
}
TABLES = {
    "CSV": CSV,
    "tabs": CSV.replace(b",", b"\t").replace(b"\t ", b", ").replace(b"\n", b"\r\n"),
    "CSV with a BOM": codecs.BOM_UTF8 + CSV,
    "CSV in gzip": gzip.compress(CSV),
    "JSON": b"[\n" + JSON_LINES.replace(b"}\n{", b"},\n{") + b"]",
    "JSON lines": JSON_LINES,
    "JSON lines with a BOM": codecs.BOM_UTF8 + JSON_LINES,
    "JSON lines in gzip": gzip.compress(JSON_LINES),
    "JSON lines in zstd": zstd.compress(JSON_LINES),
}


def get_error_text(content, path="f"):
    log = ReadLog()
    reader = BlockReader(lambda _: io.BytesIO(content), scan_frames, 16, log)
    assert not list(reader.read_blocks([FileRange(path)], skip_damage=True))
    (error,) = log.damage_errors
    assert error.reason == "not_tfrecord"
    assert "secret" not in str(error)
    return str(error)


@pytest.mark.parametrize("case", FILES)
def test_error_names_detected_format(case):
    content, message = FILES[case]
    assert message in get_error_text(content)


@pytest.mark.parametrize(
    ("case", "name"),
    [(case, "data") for case in TABLES]
    + [("CSV", name) for name in ("a.gz", "it's'); --", "[ab]*?", 'a\n\x1b"$é', "a\\b", "{a,b}")],
)
def test_duckdb_statement_in_hint_converts_file_to_parquet(case, name, tmp_path, monkeypatch):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / name).write_bytes(TABLES[case])
    (tmp_path / "in/ab").write_bytes(b"id,name\n3,matched by a glob\n")
    error = get_error_text(TABLES[case], str(tmp_path / "in" / name))
    monkeypatch.chdir(tmp_path)
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        connection.execute(error[error.index("COPY") :])
    (output,) = tmp_path.glob("*.parquet")
    assert pq.read_table(output).to_pylist() == ROWS
