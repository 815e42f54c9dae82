import json
import time

import pytest

from support.conversions import SMALL_SIZES
from support.datasets import make_records, read_files
from support.records import write_tfrecords
from support.servers import make_error_response
from tfrecast.pipelines.launch.beam_options import format_flags

PARTITION_OPTIONS = {
    "flat": {},
    "splits": {"split": "a=1/2,b=1/2"},
    "partitions": {"add": "third=id % 3", "partition_by": "third"},
}


@pytest.fixture
def data(tmp_path):
    """Each file is one source bundle. With partitions, they form several bundle groups."""
    for index in range(30):
        write_tfrecords(tmp_path / f"in/{index:02}", make_records(range(index, 4000, 30)))
    # The cache does not trust the version of a recently modified file.
    time.sleep(0.2)
    return tmp_path / "in"


@pytest.fixture
def run_convert(cli, schema_file):
    def run_convert(*flags):
        result = cli(
            "convert", "--schema", schema_file, "--overwrite", "--json", *flags, sizes=SMALL_SIZES
        )
        assert result.code == 0, result.err
        return json.loads(result.out)

    return run_convert


@pytest.mark.parametrize("partitioning", PARTITION_OPTIONS)
def test_dask_reuses_cache_of_local_run(
    partitioning, run_convert, dask, data, local_output, tmp_path
):
    arguments = (
        "--input",
        data,
        "--output",
        tmp_path / "out",
        *format_flags(PARTITION_OPTIONS[partitioning]),
    )
    run_convert(*arguments)
    (data / "29").unlink()
    report = run_convert(*arguments, *dask.flags)
    assert report["records_reused"] > report["records_read"] / 4
    assert read_files(tmp_path / "out") == local_output(
        data, sizes=SMALL_SIZES, **PARTITION_OPTIONS[partitioning]
    )


@pytest.mark.parametrize("partitioning", PARTITION_OPTIONS)
def test_reused_shards_are_not_downloaded_from_s3(
    partitioning, run_convert, s3, data, local_output
):
    arguments = "--input", s3.upload_directory(data, "in"), "--output", s3.get_url("out"), *s3.flags
    arguments += tuple(format_flags(PARTITION_OPTIONS[partitioning]))
    run_convert(*arguments)
    assert run_convert(*arguments)["unchanged"]
    write_tfrecords(data / "29", make_records(range(5000, 5100)))
    s3.client.put_object(Bucket=s3.bucket, Key="in/29", Body=(data / "29").read_bytes())
    s3.calls.clear()
    report = run_convert(*arguments)
    downloads = [call.key for call in s3.calls if call.method == "GET"]
    assert report["records_reused"] > report["records_read"] / 4
    assert not [key for key in downloads if key.startswith("out/") or "/shard-" in key]
    assert s3.read_objects("out") == local_output(
        data, sizes=SMALL_SIZES, **PARTITION_OPTIONS[partitioning]
    )


def test_failed_run_is_resumed_on_s3(run_convert, cli, s3, data, schema_file, local_output):
    arguments = "--input", s3.upload_directory(data, "in"), "--output", s3.get_url("out"), *s3.flags
    s3.inject_fault = lambda call: make_error_response() if call.key == "in/28" else None
    assert cli("convert", "--schema", schema_file, *arguments, sizes=SMALL_SIZES).code == 2
    s3.inject_fault = lambda call: None
    assert run_convert(*arguments)["records_reused"] > 0
    assert s3.read_objects("out") == local_output(data, sizes=SMALL_SIZES)
    assert s3.list_names("out.meta/staging") == []
