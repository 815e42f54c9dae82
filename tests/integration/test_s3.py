"""S3-specific behavior, and behavior common to all stores that is tested only on S3."""

import random
from collections import Counter

import pytest

from support.datasets import NUMBERED_SCHEMA, write_dataset
from support.processes import TFRECAST_COMMAND, run_command
from support.proxy import Response
from support.records import make_example, write_tfrecords
from support.servers import make_error_response
from tfrecast.pipelines.launch.beam_options import format_flags


@pytest.fixture(params=["local", "dask"])
def runner_flags(request):
    return request.getfixturevalue("dask").flags if request.param == "dask" else ()


@pytest.fixture
def small_dataset(tmp_path):
    return write_dataset(tmp_path / "small", [10, 0, 20], "gzip")


@pytest.fixture
def arguments(s3):
    """Arguments that convert in/ to out/, with a schema that is on S3 too."""
    s3.client.put_object(Bucket=s3.bucket, Key="schema.yaml", Body=NUMBERED_SCHEMA)
    paths = {"input": "in", "output": "out", "schema": "schema.yaml"}
    return "convert", *(f"--{name}={s3.get_url(key)}" for name, key in paths.items()), *s3.flags


def test_denied_copy_restores_old_output(
    cli, s3, arguments, runner_flags, small_dataset, local_output
):
    s3.upload_directory(small_dataset, "in")
    assert cli(*arguments, "--num_shards=2").code == 0
    s3.inject_fault = lambda call: (
        make_error_response() if call.is_copy and "part-00002" in call.key else None
    )
    failed = cli(*arguments, "--num_shards=4", "--overwrite", *runner_flags)
    assert (failed.code, "Access Denied" in failed.err) == (2, True)
    assert s3.read_objects("out") == local_output(small_dataset, num_shards=2)
    assert s3.list_names("out.meta") == [
        "failed/report.json",
        "pieces.ledger",
        "report.json",
        "schema.yaml",
    ]


def test_next_run_completes_commit_after_shard_overwrite(
    cli, s3, arguments, small_dataset, local_output
):
    s3.upload_directory(small_dataset, "in")
    assert cli(*arguments, "--num_shards=2").code == 0
    s3.inject_fault = lambda call: (
        make_error_response() if call.is_copy and "part-00001" in call.key else None
    )
    failed = cli(*arguments, "--num_shards=2", "--shuffle_seed=1", "--overwrite")
    assert (failed.code, "a complete dataset is safe" in failed.err) == (2, True)
    s3.inject_fault = lambda call: None
    assert cli(*arguments, "--min_rows=99").code == 1
    assert s3.read_objects("out") == local_output(small_dataset, num_shards=2, shuffle_seed=1)


def test_each_of_1010_input_objects_needs_one_request(cli, s3, arguments, tmp_path, local_output):
    many_files = write_dataset(tmp_path / "many", [1] * 1010)
    s3.upload_directory(many_files, "in")
    result = cli(*arguments)
    assert result.code == 0, result.err
    reads = Counter(call.key for call in s3.calls if call.key.startswith("in/"))
    # One extra request detects the format.
    assert (len(reads), reads.total()) == (1010, 1011)
    assert len(s3.calls) < 1010 + 150
    assert s3.read_objects("out") == local_output(many_files)


def test_1001_objects_are_deleted_in_two_requests(s3):
    paths = [s3.get_url(f"top/{index}") for index in range(1001)]
    for key in ("top/0", "top/1000"):
        s3.write_object(key, b"x")
    s3.storage.delete_files(paths)
    assert (len(s3.calls), s3.list_names("top")) == (2, [])


def test_each_shard_needs_one_write_and_one_copy(cli, s3, arguments, small_dataset):
    s3.upload_directory(small_dataset, "in")
    assert cli(*arguments, "--num_shards=100").code == 0
    # The rest are listings, most of them of the run's signals.
    assert sum(call.method == "PUT" for call in s3.calls) < 2 * 100 + 20
    assert len(s3.calls) < 4 * 100 + 100


def test_large_file_is_split_and_read_in_large_requests(cli, s3, arguments, tmp_path, local_output):
    rng = random.Random(0)
    records = [make_example({"id": n, "name": rng.randbytes(10_000).hex()}) for n in range(3500)]
    large_dataset = write_tfrecords(tmp_path / "large" / "data", records).parent
    s3.upload_directory(large_dataset, "in")
    assert cli(*arguments, "--compression=none").code == 0
    assert sum(call.key == "in/data" for call in s3.calls) <= 45
    assert len(s3.list_names("out")) > 2
    assert s3.read_objects("out") == local_output(large_dataset, compression="none")


def test_shard_above_copy_limit_uses_multipart_copy(cli, s3, arguments, wide_dataset, local_output):
    s3.upload_directory(wide_dataset, "in")

    def reject_single_request_copy(call):
        if call.is_copy and call.key.startswith("out/") and "partNumber" not in call.query:
            return make_error_response("The specified copy source is too large", "InvalidRequest")

    s3.inject_fault = reject_single_request_copy
    assert cli(*arguments, "--num_shards=1").code == 0
    assert any(call.query.get("partNumber") == "2" and not call.is_copy for call in s3.calls)
    assert s3.read_objects("out") == local_output(wide_dataset, num_shards=1)


def test_failed_upload_leaves_no_parts(cli, s3, arguments, wide_dataset):
    s3.upload_directory(wide_dataset, "in")
    s3.inject_fault = lambda call: (
        make_error_response() if call.query.get("partNumber") == "2" else None
    )
    assert cli(*arguments, "--num_shards=1").code == 2
    (key,) = {call.key for call in s3.calls if "partNumber" in call.query}
    assert "Uploads" not in s3.client.list_multipart_uploads(Bucket=s3.bucket, Prefix=key)


def test_region_redirect_is_followed(s3):
    s3.write_object("file", b"x")
    redirect = make_error_response("Use the right endpoint", "PermanentRedirect", 301)
    redirect.headers["x-amz-bucket-region"] = "eu-west-1"
    s3.inject_fault = lambda call: (
        None if "eu-west-1" in call.headers["authorization"] else redirect
    )
    assert s3.storage.read_bytes(s3.get_url("file")) == b"x"


def test_empty_page_does_not_end_listing(s3):
    s3.write_object("top/file", b"x")
    truncation_fields = (
        b"<IsTruncated>true</IsTruncated><NextContinuationToken>dG9wL2E=</NextContinuationToken>"
    )
    page = Response(
        200,
        {},
        b"<ListBucketResult><KeyCount>0</KeyCount>%s</ListBucketResult>" % truncation_fields,
    )
    s3.inject_fault = lambda call: None if call.key or "continuation-token" in call.query else page
    assert s3.storage.stat_path(s3.get_url("top")).is_directory
    assert list(s3.storage.list_directory(s3.get_url("top"))) == ["file"]


def test_key_that_fails_batch_delete_is_retried_or_reported(s3):
    s3.write_object("top/file", b"x")
    error = b"<Error><Key>top/file</Key><Code>InternalError</Code></Error>"
    partial_failure = Response(200, {}, b"<DeleteResult>%s</DeleteResult>" % error)
    s3.inject_fault = lambda call: (
        partial_failure if "delete" in call.query else make_error_response()
    )
    with pytest.raises(OSError, match="top/file"):
        s3.storage.delete_files([s3.get_url("top/file")])
    s3.inject_fault = lambda call: partial_failure if "delete" in call.query else None
    s3.storage.delete_files([s3.get_url("top/file")])
    assert s3.list_names("top") == []


def test_versioned_bucket_retains_staged_versions(cli, s3, arguments, small_dataset):
    s3.client.put_bucket_versioning(Bucket=s3.bucket, VersioningConfiguration={"Status": "Enabled"})
    s3.upload_directory(small_dataset, "in")
    assert cli(*arguments).code == 0
    versions = s3.client.list_object_versions(Bucket=s3.bucket, Prefix="out.meta/staging/")[
        "Versions"
    ]
    assert [v["IsLatest"] for v in versions if "/shard-" in v["Key"]] == [False]
    assert cli(*arguments, "--overwrite", "--num_shards=2").code == 0
    assert s3.list_names("out.meta/staging") == []


def test_infer_and_validate_pass_results_through_s3(cli, s3, dask, small_dataset):
    common_flags = (
        "--input",
        s3.upload_directory(small_dataset, "in"),
        "--temp_location",
        s3.get_url("temp"),
        *s3.flags,
    )
    assert (
        cli("infer", *common_flags, "--output", s3.get_url("inferred.yaml"), *dask.flags).code == 0
    )
    assert (
        cli("validate", *common_flags, "--schema", s3.get_url("inferred.yaml"), *dask.flags).code
        == 0
    )
    assert s3.list_names("temp") == []


@pytest.mark.parametrize("runner", ["threads", "dask"])
def test_secrets_are_redacted(request, s3, arguments, small_dataset, runner):
    s3.upload_directory(small_dataset, "in")
    dask = request.getfixturevalue("dask") if runner == "dask" else None
    flags = dask.flags if dask else ()
    options = s3.make_limited_options(
        {"Effect": "Allow", "Action": "s3:*", "Resource": "arn:aws:s3:::*"}
    )
    secrets = [
        options[f"s3_{name}"] for name in ("access_key_id", "secret_access_key", "session_token")
    ]
    endpoint = "--s3_endpoint_url=" + s3.endpoint.replace("://", "://someone:fake-password@")
    command = (
        *TFRECAST_COMMAND,
        *arguments,
        *format_flags(options),
        endpoint,
        *flags,
        "--verbose",
        "--json",
        "--overwrite",
    )
    succeeded = run_command(*command)
    error_with_secrets = make_error_response(" ".join(["not with", *secrets]))
    s3.inject_fault = lambda call: error_with_secrets if call.key.startswith("in/") else None
    failed = run_command(*command)
    assert (succeeded.returncode, failed.returncode) == (0, 2), succeeded.stderr
    assert "not with *** *** ***" in failed.stderr
    outputs = [succeeded.stdout, succeeded.stderr, failed.stdout, failed.stderr]
    outputs += [
        *map(bytes.decode, s3.read_objects("out.meta").values()),
        dask.log.read_text() if dask else "",
    ]
    for secret in (*secrets, "fake-password"):
        assert not [line for text in outputs for line in text.splitlines() if secret in line]


def test_token_with_newline_is_redacted(arguments):
    result = run_command(
        *TFRECAST_COMMAND, *arguments, "--s3_session_token=fake-token\n", "--verbose"
    )
    assert result.returncode == 2
    assert "fake-token" not in result.stderr
