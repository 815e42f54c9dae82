"""Times conversions from store to store, against plain copying and against local conversions.

    make bench-stores ARGS="--gigabytes 2"

The store is MinIO, behind a proxy that delays each request. Both share the machine's cores with
the timed command, so their CPU time is shown too.
"""

import argparse
import io
import json
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import boto3
import psutil
from botocore.config import Config

from benchmarks.data import inputs
from benchmarks.measure import measure_command
from benchmarks.workloads import WORKLOADS
from support.proxy import Proxy
from support.servers import KEY_ID, SECRET, S3Server, get_isolated_environment

_COPY_THREADS = 4
_HEADERS = (
    *("job", "local s", "store s", "over the slower of copy and local", "servers' CPU s"),
    *("requests", "MB down", "MB up", "MB of output", "peak MiB"),
)


def _get_strategy_flags(column: str) -> dict[str, list[str]]:
    return {
        "direct": [],
        "counted": ["--num_shards=16"],
        "spilled": ["--num_shards=16", "--where=length(_file) > 0"],
        "shuffled": ["--num_shards=16", "--shuffle_seed=1"],
        "partitioned": [f'--add=bucket=(hash("{column}") % 32)::int', "--partition_by=bucket"],
    }


def main() -> None:
    options = _parse_options()
    options.data_dir.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.data_dir) as name, Proxy() as proxy:
        temp_dir = Path(name).resolve()
        os.environ.update(get_isolated_environment(temp_dir))
        with S3Server(temp_dir, proxy) as server:
            _compare_strategies(temp_dir, server.reset_bucket(), options)


def _compare_strategies(temp_dir: Path, server: S3Server, options: argparse.Namespace) -> None:
    workload, shards = WORKLOADS[options.workload], inputs.get_shard_count(options.gigabytes)
    data = inputs.prepare_input(workload, shards, options.data_dir / "shards", temp_dir / "local")
    files = sorted(data.directory.iterdir())
    for file in files:
        server.write_object(f"in/{file.name}", file.read_bytes())
    server.proxy.delay_seconds = options.delay_ms / 1000
    size = sum(file.stat().st_size for file in files)
    print(
        f"{size / 1e9:.2f} GB of {workload.name}, {options.delay_ms:g} ms added to each request\n"
    )
    _print_row(*_HEADERS)
    _print_row("---", *["--:"] * (len(_HEADERS) - 1))

    metrics = _ServerMetrics(server)
    # In another process, so that it does not share the GIL with the proxy.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        names = [file.name for file in files]
        copy_seconds = process.submit(_copy_objects, server.endpoint, server.bucket, names).result()
    copy_cells = "plain copy", "", f"{copy_seconds:.1f}", ""
    _print_row(*copy_cells, *metrics.format_cells(), f"{size / 1e6:.0f}", "")
    server.storage.delete_tree(server.get_url("copy"))

    convert = [sys.executable, "-P", "-m", "tfrecast.pipelines", "--json", *options.flags]
    convert += [f"--schema={data.schema}"]
    local_flags = [f"--input={data.directory}", f"--output={temp_dir}/run/out"]
    store_flags = [f"--input={server.get_url('in')}", f"--output={server.get_url('run/out')}"]
    store_flags += server.flags
    for strategy, flags in _get_strategy_flags(workload.columns[-1].name).items():
        if strategy not in options.strategies:
            continue
        # The first run compiles whichever kernels are not in the cache.
        for _ in range(2):
            os.sync()
            local = measure_command([*convert, *flags, *local_flags])
            shutil.rmtree(temp_dir / "run")
        metrics = _ServerMetrics(server)
        remote = measure_command([*convert, *flags, *store_flags])
        written = json.loads(remote.stdout)["shards"]
        if written != json.loads(local.stdout)["shards"]:
            sys.exit(f"{strategy}: the store's shards differ from the local ones")
        _print_row(
            *(strategy, f"{local.seconds:.1f}", f"{remote.seconds:.1f}"),
            f"{remote.seconds / max(copy_seconds, local.seconds):.2f}",
            *metrics.format_cells(),
            f"{sum(shard['bytes'] for shard in written) / 1e6:.0f}",
            str(remote.peak_bytes >> 20),
        )
        server.storage.delete_tree(server.get_url("run"))


class _ServerMetrics:
    """The requests, bytes and CPU time of the proxy and the server since construction."""

    def __init__(self, server: S3Server) -> None:
        self._server = server
        server.proxy.transfer_sizes.clear()
        self._cpu_before = self._get_cpu_seconds()

    def _get_cpu_seconds(self) -> float:
        processes = psutil.Process(), self._server.process
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    def format_cells(self) -> list[str]:
        transfers = self._server.proxy.transfer_sizes
        up, down = (f"{sum(sizes) / 1e6:.0f}" for sizes in zip(*transfers, strict=True))
        return [f"{self._get_cpu_seconds() - self._cpu_before:.1f}", str(len(transfers)), down, up]


def _copy_objects(endpoint: str, bucket: str, names: list[str]) -> float:
    """Returns the seconds to download and upload `names` with boto's parallel transfers."""
    keys = {"aws_access_key_id": KEY_ID, "aws_secret_access_key": SECRET}
    config = Config(region_name="us-east-1", max_pool_connections=64)
    client: Any = boto3.client("s3", endpoint_url=endpoint, config=config, **keys)

    def copy_object(name: str) -> None:
        client.download_fileobj(bucket, f"in/{name}", buffer := io.BytesIO())
        buffer.seek(0)
        client.upload_fileobj(buffer, bucket, f"copy/{name}")

    start_time = time.perf_counter()
    with ThreadPoolExecutor(_COPY_THREADS) as threads:
        list(threads.map(copy_object, names))
    return time.perf_counter() - start_time


def _print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    strategies = list(_get_strategy_flags(""))
    parser.add_argument("--gigabytes", type=float, default=2)
    parser.add_argument("--delay-ms", type=float, default=30)
    parser.add_argument("--workload", choices=WORKLOADS, default="tabular")
    parser.add_argument("--strategies", nargs="+", choices=strategies, default=strategies)
    parser.add_argument("--data-dir", type=Path, default=Path("build/bench"))
    parser.add_argument("flags", nargs="*", help="for convert, after --")
    return parser.parse_args()


if __name__ == "__main__":
    main()
