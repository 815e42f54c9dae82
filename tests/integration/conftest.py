import functools
import os
import random
from contextlib import ExitStack

import pytest

from support.api import convert
from support.datasets import NUMBERED_SCHEMA, make_records, read_files
from support.proxy import Proxy
from support.records import make_example, write_tfrecords
from support.servers import (
    CLOUD_VARIABLES,
    AzureServer,
    GcsServer,
    S3Server,
    get_isolated_environment,
)
from tfrecast.storage import lease, retries

_SHARD_COUNT, _ROWS_PER_SHARD = 6, 1100


@pytest.fixture(scope="session", autouse=True)
def isolated_cloud_environment(tmp_path_factory):
    """Yields the proxy for GCS, whose address reaches workers only through their environment."""
    with pytest.MonkeyPatch.context() as patch, Proxy() as proxy:
        for name in [name for name in os.environ if name.startswith(CLOUD_VARIABLES)]:
            patch.delenv(name)
        for name, value in get_isolated_environment(tmp_path_factory.mktemp("gcloud")).items():
            patch.setenv(name, value)
        patch.setenv("STORAGE_EMULATOR_HOST", proxy.url)
        yield proxy


@pytest.fixture(autouse=True)
def zero_lease_ttl(monkeypatch):
    """Makes a lease that this process or its fork leaves on a store expire immediately."""
    monkeypatch.setattr(lease, "TTL_SECONDS", 0)


@pytest.fixture(scope="session")
def wide_dataset(tmp_path_factory):
    """Shards of 9 MB, which match NUMBERED_SCHEMA."""
    directory, rng = tmp_path_factory.mktemp("wide"), random.Random(0)
    for shard in range(_SHARD_COUNT):
        ids = range(shard * _ROWS_PER_SHARD, (shard + 1) * _ROWS_PER_SHARD)
        records = [make_example({"id": n, "name": rng.randbytes(4096).hex()}) for n in ids]
        write_tfrecords(directory / f"data-{shard}", records)
    return directory


@pytest.fixture
def invalid_dataset(tmp_path):
    """19 valid records, and an invalid one at index 3 of the second file."""
    records = make_records(range(20))
    records[13] = make_example({"id": "thirteen", "name": "row 13"})
    write_tfrecords(tmp_path / "invalid" / "a", records[:10])
    write_tfrecords(tmp_path / "invalid" / "b", records[10:], "gzip")
    return tmp_path / "invalid"


@pytest.fixture(scope="session")
def local_output(tmp_path_factory):
    """Returns a function that converts a dataset locally and returns the output files."""

    @functools.cache
    def convert_locally(dataset, **options):
        directory = tmp_path_factory.mktemp("local")
        (directory / "schema.yaml").write_text(NUMBERED_SCHEMA)
        convert(dataset, directory / "out", directory / "schema.yaml", **options)
        return read_files(directory / "out")

    return convert_locally


@pytest.fixture(scope="session")
def _dask_cluster(tmp_path_factory):
    from support.dask_cluster import DaskCluster

    with DaskCluster(tmp_path_factory.mktemp("dask")) as cluster:
        yield cluster


@pytest.fixture
def dask(_dask_cluster):
    _dask_cluster.reset_cluster()
    return _dask_cluster


@pytest.fixture(scope="session")
def _servers(tmp_path_factory, isolated_cloud_environment):
    """Starts each server on first use."""
    with ExitStack() as stack:

        @functools.cache
        def get_server(server_class):
            proxy = (
                isolated_cloud_environment
                if server_class is GcsServer
                else stack.enter_context(Proxy())
            )
            return stack.enter_context(
                server_class(tmp_path_factory.mktemp(server_class.scheme), proxy)
            )

        yield lambda server_class: get_server(server_class).reset_bucket()


@pytest.fixture
def s3(_servers):
    return _servers(S3Server)


@pytest.fixture
def gcs(_servers):
    return _servers(GcsServer)


@pytest.fixture
def azure(_servers):
    return _servers(AzureServer)


@pytest.fixture(params=["s3", "gcs", "azure"])
def store(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def short_backoff(monkeypatch):
    monkeypatch.setattr(retries, "INITIAL_BACKOFF_SECONDS", 0.001)
    monkeypatch.setattr(retries, "MAX_BACKOFF_SECONDS", 0.01)
