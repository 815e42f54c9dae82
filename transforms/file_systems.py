"""Connects to remote storage with Beam's options. A library is imported only for its own paths."""

import json
import os
from collections.abc import Mapping

from tfrecast.errors import UsageError
from tfrecast.storage.base import Storage
from tfrecast.storage.registry import Settings, StorageRegistry

EXTRA_BY_SCHEME = {"s3": "aws", "gs": "gcp", "azfs": "azure"}
# How Hadoop, Spark and fsspec spell the same stores.
_HINT_BY_SCHEME = {
    **dict.fromkeys(("s3a", "s3n"), "write the path as s3://BUCKET/KEY"),
    "gcs": "write the path as gs://BUCKET/NAME",
    **dict.fromkeys(
        ("abfs", "abfss", "wasb", "wasbs"),
        "write {scheme}://CONTAINER@ACCOUNT.HOST/NAME as azfs://ACCOUNT/CONTAINER/NAME",
    ),
    **dict.fromkeys(
        ("az", "azure"), "write {scheme}://CONTAINER/NAME as azfs://ACCOUNT/CONTAINER/NAME"
    ),
}


def make_storage_registry(
    beam_options: Mapping[str, object], is_on_cluster: bool = False
) -> StorageRegistry:
    """Cluster workers have their own accounts, so only the launcher impersonates one."""
    json_types = (str, int, list, dict)
    values = {name: value for name, value in beam_options.items() if isinstance(value, json_types)}
    settings = json.dumps(values, default=str)
    if is_on_cluster and values.get("environment_type") != "LOOPBACK":
        values.pop("impersonate_service_account", None)
    return StorageRegistry(_create_storage, settings, json.dumps(values, default=str))


def _create_storage(scheme: str, settings: Settings) -> Storage:
    connect = {"s3": _create_s3, "gs": _create_gcs, "azfs": _create_azure}.get(scheme)
    try:
        return connect(settings) if connect else _create_beam_storage(scheme, settings)
    except ImportError, KeyError:
        hint = _HINT_BY_SCHEME.get(scheme, "check the path's scheme").format(scheme=scheme)
        if extra := EXTRA_BY_SCHEME.get(scheme):
            hint = f"install tfrecast with its `{extra}` extra"
        raise UsageError(f"no file system for {scheme}:// is installed", hint) from None
    except ValueError as error:
        raise UsageError(f"cannot set up {scheme}://: {error}", "check its options") from None


def _create_s3(settings: Settings) -> Storage:
    from tfrecast.storage.s3 import S3Storage

    aws_options = {k: v for k, v in settings.items() if k.startswith(("s3_", "aws_"))}
    return S3Storage(
        anonymous=aws_options.pop("s3_anonymous", False),
        requester_pays=aws_options.pop("s3_requester_pays", False),
        kms_key=aws_options.pop("s3_kms_key_id", None),
        api_version=settings.get("s3_api_version"),
        **_get_boto_keywords(aws_options),
    )


def _get_boto_keywords(aws_options: Settings) -> Settings:
    if any(name.startswith("aws_") for name in aws_options):
        # Importing Beam is slow, and only these flags need it to resolve their secrets.
        from apache_beam.io.aws.clients.client_options import get_client_kwargs
        from apache_beam.options.pipeline_options import PipelineOptions, S3Options

        return get_client_kwargs(PipelineOptions([], **aws_options), S3Options)
    credentials = ("access_key_id", "secret_access_key", "session_token")
    connection = ("region_name", "endpoint_url", "verify")
    return {
        **{f"aws_{name}": aws_options.get(f"s3_{name}") for name in credentials},
        **{name: aws_options.get(f"s3_{name}") for name in connection},
        "use_ssl": not aws_options.get("s3_disable_ssl"),
    }


def _create_gcs(settings: Settings) -> Storage:
    from tfrecast.storage.gcs import GcsStorage, find_credentials

    if settings.get("gcs_requester_pays") and "project" not in settings:
        raise UsageError("--gcs_requester_pays needs a project to bill", "pass --project")
    credentials = None
    if not settings.get("no_auth"):
        scopes, account = map(settings.get, ("gcp_oauth_scopes", "impersonate_service_account"))
        credentials = find_credentials(scopes, account)
    job_header = {"x-goog-custom-audit-job": settings["job_name"]} if "job_name" in settings else {}
    return GcsStorage(
        credentials,
        headers=job_header | settings.get("gcs_custom_audit_entries", {}),
        billing_project=settings["project"] if settings.get("gcs_requester_pays") else None,
        kms_key=settings.get("gcs_kms_key_name"),
        request_bytes=settings.get("gcs_read_buffer_size_bytes"),
        chunk_bytes=settings.get("gcs_write_buffer_size_bytes"),
    )


def _create_azure(settings: Settings) -> Storage:
    from tfrecast.storage.azure import AzureStorage

    endpoint = settings.get("blob_service_endpoint")
    anonymous = settings.get("azure_anonymous", False)
    inherited = None if endpoint or anonymous else os.getenv("AZURE_STORAGE_CONNECTION_STRING")
    return AzureStorage(
        connection_string=settings.get("azure_connection_string", inherited),
        endpoint=endpoint,
        managed_identity=settings.get("azure_managed_identity_client_id"),
        anonymous=anonymous,
    )


def _create_beam_storage(scheme: str, settings: Settings) -> Storage:
    from apache_beam.io.filesystem import FileSystem
    from apache_beam.options.pipeline_options import PipelineOptions

    from tfrecast.transforms.beam_storage import BeamStorage

    subclass = {subclass.scheme(): subclass for subclass in FileSystem.get_all_subclasses()}[scheme]
    return BeamStorage(subclass(pipeline_options=PipelineOptions([], **settings)))
