"""The documented limits, each in a subprocess whose memory is measured or limited."""

import gzip
import json
import os
import random
import resource
import subprocess
import sys
import zlib
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.conversions import (
    PARSED_PADDED_SCHEMA,
    parametrize_formats,
    parametrize_readers,
    read_rejects,
    read_report,
)
from support.datasets import make_records
from support.records import (
    frame_records,
    make_example,
    make_header,
    read_tfrecords,
    write_tfrecords,
)
from tfrecast import Schema
from tfrecast.pipelines import convert

GIB = 1 << 30
# The process's own high-water mark: `ru_maxrss` starts from that of its parent.
MEASURING_SCRIPT = """
import re, sys
from tfrecast.pipelines.cli import main
code = main(sys.argv[1:])
print(re.search(r"VmHWM:\\s*([0-9]+)", open("/proc/self/status").read())[1])
sys.exit(code)
"""


def set_resource_limits(data_bytes):
    resource.setrlimit(resource.RLIMIT_DATA, (data_bytes, data_bytes))
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))


class MeasuredRun(NamedTuple):
    code: int
    err: str
    peak_bytes: int


@pytest.fixture
def run_measured(tmp_path, schema_file):
    """Converts `in` to `out`. `memory_limit` counts address space, even untouched buffers."""
    if not os.path.exists("/proc/self/status"):
        pytest.skip("memory is measured through /proc")

    def run_convert(*flags, memory_limit=resource.RLIM_INFINITY, timeout_seconds=600):
        command = [sys.executable, "-c", MEASURING_SCRIPT, "convert", "--direct_num_workers=2"]
        result = subprocess.run(
            [*command, "--input=in", "--output=out", f"--schema={schema_file}", *flags],
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=timeout_seconds,
            preexec_fn=lambda: set_resource_limits(memory_limit),
        )
        return MeasuredRun(result.returncode, result.stderr, 1024 * int(result.stdout))

    return run_convert


@parametrize_readers
@pytest.mark.parametrize("size", [GIB + 1, 64 * GIB])
def test_oversized_record_is_rejected_from_its_header(size, reader, run_measured, tmp_path):
    with open(tmp_path / "in", "wb") as file:
        file.write(frame_records(make_records([0])) + make_header(size))
        file.truncate(file.tell() + size + 4)
    result = run_measured("--reader", reader, memory_limit=4 * GIB)
    assert (result.code, "record too large" in result.err) == (1, True)
    assert result.peak_bytes < GIB / 2


@parametrize_readers
def test_highly_compressed_gzip_streams_in_bounded_memory(reader, run_measured, tmp_path):
    member = gzip.compress(frame_records([make_example({"id": 0, "name": "a" * 2**20})] * 64))
    (tmp_path / "in").write_bytes(member * 40)
    result = run_measured("--reader", reader)
    assert (result.code, read_report(tmp_path / "out.meta")["records_written"]) == (0, 2560)
    assert result.peak_bytes < GIB


def test_millions_of_rejects_use_bounded_memory(run_measured, tmp_path):
    (tmp_path / "in").write_bytes(frame_records([make_example({"id": 0.5})]) * 3_000_000)
    result = run_measured("--reader=scan", "--max_rejects=100%", "--min_rows=0")
    assert (result.code, read_report(tmp_path / "out.meta")["records_rejected"]) == (0, 3_000_000)
    assert result.peak_bytes < GIB


@pytest.mark.parametrize("encoding", ["zlib", "int64_list"])
def test_expanding_records_use_bounded_memory(encoding, run_measured, schema_file, tmp_path):
    pixels = random.Random(0).randbytes(1000) * 500
    value = zlib.compress(pixels) if encoding == "zlib" else [pixel // 2 for pixel in pixels]
    write_tfrecords(tmp_path / "in", [make_example({"id": 0, "x": value})] * 120)
    x = {"dtype": "uint8", "encoding": encoding, "shape": [-1]}
    schema_file.write_text(json.dumps({"features": {"id": "int64", "x": x}}))
    result = run_measured("--direct_num_workers=1")
    assert (result.code, result.peak_bytes < GIB / 2) == (0, True), result


@pytest.mark.parametrize(
    "options", [{"reader": "beam"}, {"reader": "scan", "shuffle_seed": 1}], ids=str
)
def test_300_mb_record_round_trips(options, tmp_path):
    values = [b"before", random.Random(0).randbytes(1_000_000) * 300, b"after"]
    data = write_tfrecords(
        tmp_path / "in", [make_example({"id": n, "data": value}) for n, value in enumerate(values)]
    )
    convert(data, tmp_path / "records", PARSED_PADDED_SCHEMA, format="tfrecord", **options)
    convert(tmp_path / "records", tmp_path / "out", PARSED_PADDED_SCHEMA, **options)
    is_equal = pq.read_table(tmp_path / "out").sort_by("id")["data"].to_pylist() == values
    assert is_equal


# A value that is repeated in one row, its dtype, and the number of repeats.
EXPANDING_LISTS = {
    "run of integers": (0, "int64", 140_000_000),
    "small dictionary": ("x" * 1_000_000, "string", 5000),
    "large dictionary": ("x" * 6_000_000, "string", 5000),
}


@pytest.mark.parametrize("name", EXPANDING_LISTS)
def test_parquet_row_past_the_limit_is_rejected_unexpanded(
    name, run_measured, schema_file, tmp_path
):
    value, dtype, count = EXPANDING_LISTS[name]
    if dtype == "int64":
        items = pa.array(np.zeros(count + 1, np.int64))
    else:
        items = pa.DictionaryArray.from_arrays(np.zeros(count + 1, np.int32), [value])
    table = pa.table({"x": pa.ListArray.from_arrays([0, count, count + 1], items)})
    pq.write_table(table, tmp_path / "in", compression="zstd", store_schema=False)
    schema_file.write_text(json.dumps({"features": {"x": {"dtype": dtype, "shape": [-1]}}}))
    refused = run_measured(memory_limit=2 * GIB, timeout_seconds=120)
    assert (refused.code, "the limit of 1 GiB" in refused.err) == (1, True), refused.err
    converted = run_measured("--max_rejects=1", memory_limit=2 * GIB, timeout_seconds=120)
    assert converted.code == 0, converted.err
    assert max(refused.peak_bytes, converted.peak_bytes) < GIB / 2
    rejects = [(r["record_index"], r["reason"]) for r in read_rejects(tmp_path / "out.meta")]
    assert rejects == [(0, "too_large")]
    assert pq.read_table(tmp_path / "out")["x"].to_pylist() == [[value]]


@parametrize_formats
def test_schema_with_10000_features_converts(format, tmp_path):
    rows = [{f"f{n:04}": n + row for n in range(10_000)} for row in range(20)]
    text = json.dumps({"features": dict.fromkeys(rows[0], "int64")})
    data, output = write_tfrecords(tmp_path / "in", map(make_example, rows)), tmp_path / "out"
    convert(data, output, Schema.parse(text.encode(), "wide.yaml"), format=format, num_shards=1)
    (shard,) = output.glob("part-*")
    if format == "parquet":
        assert pq.read_table(shard).to_pylist() == rows
    else:
        assert read_tfrecords(shard) == read_tfrecords(data)


def test_10000_partitions_get_one_file_each(run_measured, tmp_path):
    records = [make_example({"id": n, "name": f"{n:0200}"}) for n in range(10_000)]
    for name in "abc":
        write_tfrecords(tmp_path / "in" / name, records * 16)
    result = run_measured("--reader=scan", "--partition_by=id")
    assert (result.code, result.peak_bytes < GIB) == (0, True), result.err
    assert [shard["rows"] for shard in read_report(tmp_path / "out.meta")["shards"]] == [
        48
    ] * 10_000
