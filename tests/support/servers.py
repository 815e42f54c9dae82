"""MinIO, a GCS emulator and Azurite on loopback. tfrecast reaches each through a `Proxy`.

Tests inspect the buckets with the vendors' clients, which bypass the proxy.
"""

import base64
import json
import os
import re
import shutil
import socket
import sys
import time
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

from support.datasets import read_files
from support.processes import has_exited, start_process, wait_until
from support.proxy import Response
from tfrecast.pipelines.launch.beam_options import format_flags
from tfrecast.storage.base import map_in_threads
from tfrecast.storage.local import LocalStorage
from tfrecast.transforms.file_systems import make_storage_registry

# `make test-integration` installs them beside its Python environment.
_SERVERS_DIRECTORY = Path(sys.prefix).with_name("servers")
CLOUD_VARIABLES = ("AWS_", "AZURE_", "CLOUDSDK_", "GOOGLE_")
KEY_ID, SECRET = "FAKEKEYID0123456", "fake-secret-0123456789"
ACCOUNT, ACCOUNT_KEY = "account", base64.b64encode(b"a fake key of 32 bytes, no more.").decode()
KMS_KEY = "test-key"


def get_isolated_environment(empty_directory):
    """Returns variables with which clients find no credentials and query no metadata server."""
    files = "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"
    return dict.fromkeys(files, os.devnull) | {
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_GCE_CHECK": "true",
        "CLOUDSDK_CONFIG": str(empty_directory),
        "AZURE_TOKEN_CREDENTIALS": "EnvironmentCredential",
    }


class Call(NamedTuple):
    method: str
    # The key of the object that is read or written. Empty for a listing.
    key: str
    query: dict
    is_copy: bool
    headers: dict


def make_error_response(message="Access Denied", code="AccessDenied", status=403):
    """Returns an error in the XML format of S3 and Azure. The GCS client uses only `status`."""
    error = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
    return Response(status, {"content-type": "application/xml"}, error.encode())


def make_throttling_response():
    return make_error_response("Please reduce your request rate", "SlowDown", 503)


class LocalBucket:
    """A local directory with the interface of a server's bucket."""

    flags, storage = (), LocalStorage()

    def __init__(self, directory):
        self._directory, self.calls = directory, []

    def get_url(self, key):
        return str(self._directory / key)

    def write_object(self, key, content):
        (self._directory / key).parent.mkdir(parents=True, exist_ok=True)
        (self._directory / key).write_bytes(content)
        # The cache does not trust the version of a recently modified file.
        time.sleep(0.15)

    def upload_directory(self, directory, prefix):
        shutil.copytree(directory, self._directory / prefix)

    def read_objects(self, prefix):
        return read_files(self._directory / prefix)

    def list_names(self, prefix):
        return sorted(self.read_objects(prefix))


class _Server(ExitStack):
    """`inject_fault(call)` returns None to forward the `Call`, a `Fault`, or a `Response`."""

    def __init__(self, directory, proxy):
        super().__init__()
        self.directory, self.proxy, self.endpoint = directory, proxy, proxy.url
        with socket.create_server(("127.0.0.1", 0)) as probe_socket:
            self.port = proxy.upstream_port = probe_socket.getsockname()[1]
        self.direct_url = f"http://127.0.0.1:{self.port}"

    def __enter__(self):
        command, variables = self._get_command()
        log = self.directory / "server.log"
        self.process = process = self.enter_context(
            start_process(*command, log=log, cwd=self.directory, env=os.environ | variables)
        )
        wait_until(lambda: has_exited(process) or self._is_listening())
        assert not has_exited(process), log.read_text()
        self.client = self._make_client()
        self.proxy.inspect_request = self._inspect_request
        return self

    def _is_listening(self):
        with suppress(ConnectionError), socket.create_connection(("127.0.0.1", self.port)):
            return True

    def _inspect_request(self, request):
        url = urlsplit(request.target)
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        # Google's client requests each bucket's metadata once, on a background thread, for tracing.
        if re.fullmatch("/storage/v1/b/[^/]+", url.path):
            return Response(403, {}, b"")
        key = self._parse_key(url.path, query, request.body)
        headers = request.headers
        is_copy = "/rewriteTo/" in url.path or any(h.endswith("-copy-source") for h in headers)
        self.calls.append(call := Call(request.method, key, query, is_copy, headers))
        return self.inject_fault(call)

    def reset_bucket(self):
        self.calls, self.inject_fault = [], lambda call: None
        self.proxy.delay_seconds = 0
        self.proxy.transfer_sizes.clear()
        self.bucket = f"bucket-{uuid.uuid4().hex}"
        self._create_bucket()
        return self

    @property
    def flags(self):
        return tuple(format_flags(self.options))

    @property
    def stores(self):
        return make_storage_registry(self.options)

    @property
    def storage(self):
        return self.stores.get_storage(self.get_url(""))

    def get_url(self, key):
        return f"{self.scheme}://{self.bucket}/{key}"

    def upload_directory(self, directory, prefix):
        files = read_files(directory)
        map_in_threads(lambda name: self.write_object(f"{prefix}/{name}", files[name]), files)
        self.calls.clear()
        return self.get_url(prefix)

    def list_names(self, prefix):
        return sorted(key[len(prefix) + 1 :] for key in self._list_keys(f"{prefix}/"))

    def read_objects(self, prefix):
        return {name: self.read_object(f"{prefix}/{name}") for name in self.list_names(prefix)}


class S3Server(_Server):
    scheme = "s3"

    @property
    def options(self):
        return {
            "s3_endpoint_url": self.endpoint,
            "s3_region_name": "us-east-1",
            "s3_access_key_id": KEY_ID,
            "s3_secret_access_key": SECRET,
        }

    def _get_command(self):
        address = f"--address=127.0.0.1:{self.port}"
        return (
            _SERVERS_DIRECTORY / "conda/bin/minio",
            "server",
            address,
            "--certs-dir=certs",
            "data",
        ), {
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_ROOT_USER": KEY_ID,
            "MINIO_ROOT_PASSWORD": SECRET,
            "MINIO_KMS_SECRET_KEY": f"{KMS_KEY}:{ACCOUNT_KEY}",
        }

    def _make_client(self, service="s3"):
        import boto3

        return boto3.client(
            service, "us-east-1", None, False, None, self.direct_url, KEY_ID, SECRET
        )

    def _parse_key(self, path, query, body):
        return unquote(path[1:].partition("/")[2])

    def _create_bucket(self):
        self.client.create_bucket(Bucket=self.bucket)

    def _list_keys(self, prefix):
        listing = self.client.get_paginator("list_objects_v2")
        pages = listing.paginate(Bucket=self.bucket, Prefix=prefix)
        return [entry["Key"] for page in pages for entry in page.get("Contents", [])]

    def write_object(self, key, content):
        self.client.put_object(Bucket=self.bucket, Key=key, Body=content)

    def read_object(self, key):
        return self.client.get_object(Bucket=self.bucket, Key=key)["Body"].read()

    def delete_object(self, key):
        self.client.delete_object(Bucket=self.bucket, Key=key)

    def make_limited_options(self, *statements):
        """Returns options with temporary credentials restricted to the policy `statements`."""
        policy = json.dumps({"Version": "2012-10-17", "Statement": statements})
        role = {"RoleArn": "arn:aws:iam::0:role/limited", "RoleSessionName": "test"}
        credentials = self._make_client("sts").assume_role(**role, Policy=policy)["Credentials"]
        return self.options | {
            "s3_access_key_id": credentials["AccessKeyId"],
            "s3_secret_access_key": credentials["SecretAccessKey"],
            "s3_session_token": credentials["SessionToken"],
        }


class GcsServer(_Server):
    scheme = "gs"

    @property
    def options(self):
        """The address is in STORAGE_EMULATOR_HOST."""
        return {}

    def _get_command(self):
        return (sys.executable, "-P", Path(__file__).with_name("gcs_emulator.py"), self.port), {}

    def _make_client(self):
        from google.auth.credentials import AnonymousCredentials
        from google.cloud.storage import Client

        endpoint = {"api_endpoint": self.direct_url}
        return Client("project", AnonymousCredentials(), client_options=endpoint)

    def _parse_key(self, path, query, body):
        if "upload_id" in query:
            return query["upload_id"].split(":")[1]
        if "uploadType" in query:
            return json.loads(re.search(rb'"name": ("(\\.|[^"])*")', body)[1])
        return unquote(path.rpartition("/o/")[2]) if "/o/" in path else ""

    def _create_bucket(self):
        self._bucket = self.client.create_bucket(self.bucket)

    def _list_keys(self, prefix):
        return [blob.name for blob in self._bucket.list_blobs(prefix=prefix)]

    def write_object(self, key, content):
        self._bucket.blob(key).upload_from_string(content)

    def read_object(self, key):
        return self._bucket.blob(key).download_as_bytes(single_shot_download=True)

    def delete_object(self, key):
        self._bucket.delete_blob(key)


class AzureServer(_Server):
    scheme = "azfs"

    @property
    def options(self):
        return {"azure_connection_string": self._make_connection_string(self.endpoint)}

    def _make_connection_string(self, url):
        return f"AccountName={ACCOUNT};AccountKey={ACCOUNT_KEY};BlobEndpoint={url}/{ACCOUNT}"

    def _get_command(self):
        return (
            _SERVERS_DIRECTORY / "npm/node_modules/.bin/azurite-blob",
            *("--blobHost", "127.0.0.1", "--blobPort", self.port, "--silent"),
            *("--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck"),
        ), {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{ACCOUNT_KEY}"}

    def _make_client(self):
        from azure.storage.blob import BlobServiceClient

        return BlobServiceClient.from_connection_string(
            self._make_connection_string(self.direct_url)
        )

    def _parse_key(self, path, query, body):
        return unquote([*path.split("/", 3), ""][3])

    def _create_bucket(self):
        self.container = self.client.create_container(self.bucket)

    def _list_keys(self, prefix):
        return list(self.container.list_blob_names(name_starts_with=prefix))

    def get_url(self, key):
        return f"azfs://{ACCOUNT}/{self.bucket}/{key}"

    def write_object(self, key, content):
        self.container.upload_blob(key, content, overwrite=True)

    def read_object(self, key):
        return self.container.download_blob(key).readall()

    def delete_object(self, key):
        self.container.delete_blob(key)
