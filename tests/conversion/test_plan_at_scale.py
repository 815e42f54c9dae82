import subprocess
import sys

from support.datasets import PROJECT


def test_thousand_shards_need_few_serial_requests():
    command = [sys.executable, "-m", "benchmarks.plan_at_scale", "--shards=1000"]
    table = subprocess.run(command, cwd=PROJECT, capture_output=True, text=True, check=True).stdout
    headers, _, *lines = (line.strip("| ").split(" | ") for line in table.splitlines())
    rows = [dict(zip(headers, line, strict=True)) for line in lines]
    assert [row["mode"] for row in rows] == ["default", "num_shards", "shuffle_seed"]
    assert all(int(row["serial requests"]) < 200 for row in rows)
