"""Credentials, limited policies, public buckets, requester pays and encryption keys."""

import json
import sys

import pytest

from support.datasets import write_dataset
from support.proxy import Proxy, Response
from support.servers import ACCOUNT, KEY_ID, KMS_KEY, SECRET, make_error_response
from tfrecast.limits import MIB
from tfrecast.pipelines.launch.beam_options import format_flags
from tfrecast.storage import registry
from tfrecast.transforms.file_systems import make_storage_registry


@pytest.fixture(autouse=True)
def cleared_client_cache():
    """Clients read the environment once."""
    registry._get_client.cache_clear()
    yield
    registry._get_client.cache_clear()


@pytest.fixture
def data(tmp_path):
    return write_dataset(tmp_path / "data", [3, 4])


@pytest.fixture
def convert(cli, data, schema_file):
    def convert(store, *flags):
        paths = (
            "--input",
            store.upload_directory(data, "team/in"),
            "--output",
            store.get_url("team/out"),
        )
        return cli("convert", *paths, "--schema", schema_file, *flags)

    return convert


@pytest.mark.parametrize("prefixes", [["team/*"], ["team/in/*", "team/out/*", "team/out.meta/*"]])
def test_documented_prefix_permissions_are_sufficient(s3, convert, data, local_output, prefixes):
    bucket = f"arn:aws:s3:::{s3.bucket}"
    actions = ["s3:GetObject", "s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"]
    prefix_condition = {"StringLike": {"s3:prefix": prefixes}}
    options = s3.make_limited_options(
        {"Effect": "Allow", "Action": actions, "Resource": [f"{bucket}/{p}" for p in prefixes]},
        {
            "Effect": "Allow",
            "Action": "s3:ListBucket",
            "Resource": bucket,
            "Condition": prefix_condition,
        },
    )
    for extra_flags in ([], ["--num_shards=2", "--overwrite"]):
        result = convert(s3, *format_flags(options), *extra_flags)
        assert result.code == 0, result.err
    assert s3.read_objects("team/out") == local_output(data, num_shards=2)


def test_denied_key_is_absent_only_if_not_listed(s3):
    s3.write_object("team/present", b"x")
    s3.inject_fault = lambda call: make_error_response() if call.key else None
    storage = s3.storage
    assert storage.stat_path(s3.get_url("team/pre")) is None
    assert storage.read_with_version(s3.get_url("team/pre")) is None
    for request in (storage.stat_path, storage.read_bytes):
        with pytest.raises(OSError, match=r"403|Access Denied"):
            request(s3.get_url("team/present"))


def test_public_s3_bucket_is_read_anonymously(cli, s3, data):
    bucket = f"arn:aws:s3:::{s3.bucket}"
    statement = {"Effect": "Allow", "Principal": "*", "Resource": [bucket, f"{bucket}/*"]}
    policy = {
        "Version": "2012-10-17",
        "Statement": [statement | {"Action": ["s3:GetObject", "s3:ListBucket"]}],
    }
    s3.client.put_bucket_policy(Bucket=s3.bucket, Policy=json.dumps(policy))
    arguments = "head", "--input", s3.upload_directory(data, "in"), "--s3_endpoint_url", s3.endpoint
    refused = cli(*arguments)
    assert (refused.code, "--s3_anonymous" in refused.err) == (2, True)
    assert "row 6" in cli(*arguments, "--s3_anonymous").out


def test_public_azure_container_is_read_anonymously(cli, azure, data):
    endpoint = f"--blob_service_endpoint={azure.endpoint}/{ACCOUNT}"
    arguments = "head", "--input", azure.upload_directory(data, "in"), endpoint, "--azure_anonymous"
    assert cli(*arguments).code == 2
    azure.container.set_container_access_policy({}, public_access="container")
    assert "row 6" in cli(*arguments).out


def test_azure_uses_connection_string_variable_and_rejects_other_account(
    cli, azure, data, monkeypatch
):
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", *azure.options.values())
    path = azure.upload_directory(data, "in")
    assert "row 6" in cli("head", "--input", path).out
    refused = cli("head", "--input", path.replace(ACCOUNT, "another"))
    assert (refused.code, "azfs://ACCOUNT/CONTAINER/NAME" in refused.err) == (2, True)


def test_boto_profile_supplies_endpoint_and_credentials(s3, convert, tmp_path, monkeypatch):
    keys = {"Version": 1, "AccessKeyId": KEY_ID, "SecretAccessKey": SECRET}
    (tmp_path / "keys.py").write_text(f"print({json.dumps(keys)!r})")
    (tmp_path / "config").write_text(
        f"[profile team]\nendpoint_url = {s3.endpoint}\n"
        f"credential_process = {sys.executable} {tmp_path}/keys.py\n"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "misspelled")
    assert convert(s3).code == 2
    monkeypatch.setenv("AWS_PROFILE", "team")
    assert convert(s3).code == 0


def test_google_default_credentials_are_used_unless_no_auth(gcs, tmp_path, monkeypatch):
    (tmp_path / "subject").write_text("a subject's token")
    with Proxy() as issuer:
        token = json.dumps({"access_token": "issued", "expires_in": 3600}).encode()
        issuer.inspect_request = lambda request: Response(200, {}, token)
        account = {
            "type": "external_account",
            "audience": "tests",
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
            "token_url": issuer.url,
            "credential_source": {"file": str(tmp_path / "subject")},
        }
        (tmp_path / "account.json").write_text(json.dumps(account))
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "account.json"))
        for options, expected_header in (({}, "Bearer issued"), ({"no_auth": True}, None)):
            gcs.calls.clear()
            storage = make_storage_registry(options).get_storage(path := gcs.get_url("file"))
            storage.write_bytes(path, b"x")
            assert storage.read_bytes(path) == b"x"
            assert {call.headers.get("authorization") for call in gcs.calls} == {expected_header}


def test_missing_google_credentials_file_exits_2(gcs, convert, monkeypatch):
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", "/absent/key.json")
    result = convert(gcs)
    assert (result.code, "/absent/key.json" in result.err) == (2, True)


def write_large_object(store, options):
    storage = make_storage_registry(store.options | options).get_storage(store.get_url(""))
    with storage.create_file(store.get_url("team/large")) as file:
        file.write(bytes(9 * MIB))


def test_s3_requester_pays_and_kms_key_apply_to_every_request(s3, convert):
    refused = convert(s3, *s3.flags, "--s3_kms_key_id=misspelled")
    assert (refused.code, "KeyNotFound" in refused.err) == (2, True)
    options = {"s3_requester_pays": True, "s3_kms_key_id": KMS_KEY}
    assert convert(s3, *s3.flags, *format_flags(options)).code == 0
    write_large_object(s3, options)
    assert {call.headers.get("x-amz-request-payer") for call in s3.calls} == {"requester"}
    for name in s3.list_names("team"):
        metadata = s3.client.head_object(Bucket=s3.bucket, Key=f"team/{name}")
        assert metadata.get("SSEKMSKeyId", "").endswith(KMS_KEY) != name.startswith("in/")


def test_gcs_requester_pays_and_kms_key_apply_to_every_request(gcs, convert):
    options = {"gcs_requester_pays": True, "gcs_kms_key_name": KMS_KEY}
    assert "pass --project" in convert(gcs, *format_flags(options)).err
    options["project"] = "payer"
    assert convert(gcs, *format_flags(options)).code == 0
    write_large_object(gcs, options)
    assert {call.query.get("userProject") for call in gcs.calls} == {"payer"}
    writes = [call.query for call in gcs.calls if call.method == "POST"]
    assert {q.get("kmsKeyName") or q.get("destinationKmsKeyName") for q in writes} == {KMS_KEY}
