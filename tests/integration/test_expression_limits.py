"""An expression that grows past the record limit is refused under a memory cap and a timeout."""

import resource
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.growing_expressions import GROWING

# A row may allocate up to the limit of 1 GiB before it is refused.
SCRIPT = """
import re, sys
import pyarrow as pa
from support.growing_expressions import GROWING, LARGE, SCHEMA_TEXT, build_row
from support.operations import apply_options
from tfrecast import Schema

schema = Schema.parse(SCHEMA_TEXT)
table = pa.Table.from_pylist([build_row(1), build_row(LARGE)], schema.arrow_schema)
result, errors = apply_options(schema, table, add=(("x", f"({GROWING[sys.argv[1]]}) IS NULL"),))
print(result["x"].to_pylist(), {index: error.reason for index, error in errors.items()})
print(re.search(r"VmHWM:\\s*([0-9]+)", open("/proc/self/status").read())[1])
"""
GIB = 1 << 30


@pytest.mark.skipif(sys.platform != "linux", reason="memory is measured through /proc")
@pytest.mark.parametrize("name", GROWING)
def test_growing_expression_is_too_large(name):
    process = subprocess.run(
        [sys.executable, "-c", SCRIPT, name],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
        timeout=120,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (6 * GIB, 6 * GIB)),
    )
    assert process.returncode == 0, process.stderr
    result, peak_kib = process.stdout.splitlines()
    assert result == "[False] {1: 'too_large'}"
    # DuckDB reports a failed allocation as an error, which would also be `too_large`.
    assert 1024 * int(peak_kib) < 3 * GIB


def test_sigterm_stops_the_bisection_of_a_block(tmp_path):
    """TRY does not catch an unknown time zone, so every invalid record needs its own query."""
    zones = [f"zone {index}" for index in range(200_000)]
    pq.write_table(pa.table({"zone": zones}), tmp_path / "in.parquet")
    command = [
        *(sys.executable, "-c", "import sys, tfrecast.pipelines.cli as c; c.main(sys.argv[1:])"),
        *("convert", "--input=in.parquet", "--output=out", "--max_rejects=100%"),
        "--add=x=timezone(zone, TIMESTAMP '2020-01-01')",
    ]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        try:
            # The first progress line appears while the block is being bisected.
            assert process.stderr.readline().startswith("converting")
            process.terminate()
            process.wait(timeout=30)
        finally:
            process.kill()
    assert not (tmp_path / "out" / "_SUCCESS").exists()
