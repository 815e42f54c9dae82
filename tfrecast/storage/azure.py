"""Azure Blob Storage, through Microsoft's client library: azfs://ACCOUNT/CONTAINER/NAME."""

import errno
import re
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import requests
from azure.core import MatchConditions, exceptions
from azure.identity import DefaultAzureCredential
from azure.storage.blob import BlobClient, BlobPrefix, BlobServiceClient, ContainerClient

from tfrecast.errors import UsageError
from tfrecast.limits import MIB
from tfrecast.storage.base import FileInfo
from tfrecast.storage.download import REPLACED_WHILE_READ, RangeResponse
from tfrecast.storage.object_storage import MAX_POOL_SIZE, ListingPage, ObjectAddress, ObjectStorage
from tfrecast.storage.retries import TIMEOUT_SECONDS, Cause, Failure, classify_status

_COPY_POLL_SECONDS = 0.5
_MAX_PATH_SEGMENTS = 254
_CAUSE_BY_CODE = {
    "ContainerNotFound": Cause.NO_BUCKET,
    "BlobAlreadyExists": Cause.PRECONDITION_FAILED,
    "PublicAccessNotPermitted": Cause.DENIED,
    # The copy of an attempt whose response was lost is still in progress.
    "PendingCopyOperation": Cause.TRANSIENT,
}


def _normalize_etag(etag: str) -> str:
    """Strips the quotes that an ETag has in headers but not in listings."""
    return etag.strip('"')


def _make_precondition(version: str) -> dict[str, Any]:
    return {"etag": f'"{version}"', "match_condition": MatchConditions.IfNotModified}


def _make_file_info(blob: Any) -> FileInfo:
    if isinstance(blob, BlobPrefix) or (blob.metadata or {}).get("hdi_isfolder") == "true":
        return FileInfo(True)
    digest = blob.content_settings.content_md5
    return FileInfo(False, blob.size, _normalize_etag(blob.etag), digest.hex() if digest else "")


class AzureStorage(ObjectStorage):
    access_hint = (
        "sign in with `az login` or pass --azure_connection_string, and check the roles in "
        "docs/stores.md; a public container needs --azure_anonymous"
    )
    # Azure converts a backslash to a slash, and follows RFC 3987, which excludes the others.
    forbidden_key_characters = re.compile(
        r"[\\\x00-\x1f\x7f-\x9f\ue000-\uf8ff\ufdd0-\ufdef\ufff0-\uffff]"
    )
    is_key_length_in_bytes = False

    def __init__(
        self,
        connection_string: str | None = None,
        endpoint: str | None = None,
        managed_identity: str | None = None,
        anonymous: bool = False,
    ) -> None:
        self._connection_string, self._endpoint = connection_string, endpoint
        self._credential = None
        if not connection_string and not anonymous:
            self._credential = DefaultAzureCredential(managed_identity_client_id=managed_identity)
        self._get_service = cache(self._create_client)

    def _create_client(self, account: str) -> BlobServiceClient:
        session = requests.Session()
        for scheme in ("http://", "https://"):
            session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=MAX_POOL_SIZE))
        settings: dict[str, Any] = {
            "session": session,
            "retry_total": 0,
            "read_timeout": TIMEOUT_SECONDS,
            "connection_data_block_size": MIB,
        }
        if self._connection_string:
            service = BlobServiceClient.from_connection_string(self._connection_string, **settings)
        else:
            endpoint = self._endpoint or f"https://{account}.blob.core.windows.net"
            service = BlobServiceClient(endpoint, self._credential, **settings)
        if service.account_name not in (account, None):
            message = f"azfs://{account} is not the account of the options, {service.account_name}"
            raise UsageError(message, "give paths as azfs://ACCOUNT/CONTAINER/NAME")
        return service

    def parse_address(self, path: str) -> ObjectAddress:
        account, container, name = [*path.partition("://")[2].split("/", 2), "", ""][:3]
        return ObjectAddress(f"{account}/{container}", name)

    def find_path_error(self, path: str) -> str | None:
        segments = self.parse_address(path).key.split("/")
        if any(segment.endswith(".") for segment in segments):
            return "a segment of the key ends in a dot, which Azure does not preserve"
        if len(segments) > _MAX_PATH_SEGMENTS:
            return f"the key has {len(segments)} segments; the maximum is {_MAX_PATH_SEGMENTS}"
        return super().find_path_error(path)

    def _get_container(self, address: ObjectAddress) -> ContainerClient:
        account, _, container = address.bucket.partition("/")
        return self._get_service(account).get_container_client(container)

    def get_blob(self, address: ObjectAddress) -> BlobClient:
        return self._get_container(address).get_blob_client(address.key)

    def _classify_error(self, error: Exception) -> Failure | None:
        # The library validates names and connection strings on the client.
        if isinstance(error, ValueError):
            return Failure(Cause.INVALID, str(error))
        if not isinstance(error, exceptions.AzureError):
            return None
        message = str(error.message).partition("\n")[0]
        if isinstance(error, exceptions.ClientAuthenticationError):
            return Failure(Cause.DENIED, message)
        # An error without an HTTP error status is a connection failure.
        if (status := getattr(error, "status_code", None) or 0) < 300:
            return Failure(Cause.TRANSIENT, message)
        code = getattr(error, "error_code", "")
        return Failure(_CAUSE_BY_CODE.get(code) or classify_status(status), f"{message} ({status})")

    def _head_object(self, address: ObjectAddress) -> FileInfo:
        return _make_file_info(self.get_blob(address).get_blob_properties())

    def _list_page(
        self, prefix: ObjectAddress, is_recursive: bool, limit: int | None, token: str | None
    ) -> ListingPage:
        container = self._get_container(prefix)
        list_blobs: Any = container.list_blobs if is_recursive else container.walk_blobs
        pages = list_blobs(prefix.key, ["metadata"], results_per_page=limit).by_page(token)
        entries = {blob.name: _make_file_info(blob) for blob in next(pages)}
        return ListingPage(dict(sorted(entries.items())), pages.continuation_token)

    def _get_range(self, address: ObjectAddress, start: int, size: int) -> RangeResponse:
        offset, length = (start or None, None) if size < 0 else (start, size)
        response = self.get_blob(address).download_blob(offset, length, decompress=False)
        try:
            data, properties = response.readall(), response.properties
        except exceptions.ResourceModifiedError:
            # The library fetches a large range in several requests, each conditional on the ETag.
            raise OSError(errno.ESTALE, REPLACED_WHILE_READ, address.key) from None
        version = _normalize_etag(properties.etag)
        return RangeResponse.from_body(data, properties.content_range, version, start, size)

    def _put_object(
        self, address: ObjectAddress, content: bytes, overwrite: bool = True, **condition: Any
    ) -> str:
        response = self.get_blob(address).upload_blob(content, overwrite=overwrite, **condition)
        return _normalize_etag(response["etag"])

    def _put_if_version(self, address: ObjectAddress, content: bytes, version: str | None) -> str:
        if version is None:
            return self._put_object(address, content, overwrite=False)
        return self._put_object(address, content, **_make_precondition(version))

    def _start_upload(self, path: str) -> _BlockUpload:
        return _BlockUpload(self, path)

    def _copy_object(self, source: ObjectAddress, target: ObjectAddress) -> None:
        target_blob = self.get_blob(target)
        status = target_blob.start_copy_from_url(self.get_blob(source).url)["copy_status"]
        while status == "pending":
            time.sleep(_COPY_POLL_SECONDS)
            status = target_blob.get_blob_properties().copy.status or ""
        if status != "success":
            raise exceptions.AzureError(f"the copy ended with the status {status}")

    def _delete_object(self, address: ObjectAddress) -> None:
        self.get_blob(address).delete_blob()

    def _delete_if_version(self, address: ObjectAddress, version: str) -> None:
        self.get_blob(address).delete_blob(**_make_precondition(version))

    def remove_empty_directory(self, directory: str) -> None:
        with suppress(OSError):
            info = self.send_request(directory, self._head_object)
            if info.is_directory and not self.list_directory(directory):
                self.send_request(directory, self._delete_object)


class _BlockUpload:
    is_parallel = True

    def __init__(self, storage: AzureStorage, path: str) -> None:
        self._storage, self._path, self._upload_id = storage, path, uuid.uuid4().hex

    def _get_block_id(self, part_number: int) -> str:
        """All block IDs of a blob must have the same length."""
        return f"{self._upload_id}-{part_number:05}"

    def _send_request(self, send: Callable[[BlobClient], object]) -> None:
        storage = self._storage
        storage.send_request(self._path, lambda address: send(storage.get_blob(address)))

    def send_part(self, part_number: int, data: bytes) -> None:
        self._send_request(lambda blob: blob.stage_block(self._get_block_id(part_number), data))

    def complete_upload(self, part_count: int) -> None:
        block_ids: list[Any] = [self._get_block_id(n) for n in range(1, part_count + 1)]
        self._send_request(lambda blob: blob.commit_block_list(block_ids))

    def abort_upload(self) -> None:
        """Azure has no abort request. It deletes uncommitted blocks within a week."""
