"""Google Cloud Storage, through Google's client library."""

import errno
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from urllib.parse import quote

import google.auth
import requests
from google.api_core.exceptions import GoogleAPICallError, RetryError, from_http_response
from google.auth import impersonated_credentials
from google.auth.credentials import AnonymousCredentials, Credentials
from google.auth.environment_vars import CREDENTIALS
from google.auth.exceptions import DefaultCredentialsError, GoogleAuthError, TransportError
from google.auth.transport.requests import AuthorizedSession
from google.cloud.storage import Blob, Bucket, Client
from google.cloud.storage.exceptions import DataCorruption, InvalidResponse
from google.cloud.storage.fileio import BlobWriter
from google.cloud.storage.retry import DEFAULT_RETRY
from urllib3.exceptions import HTTPError

from tfrecast.errors import UsageError
from tfrecast.storage import retries
from tfrecast.storage.base import FileInfo, RequestError
from tfrecast.storage.download import REQUEST_BYTES, RangeResponse, format_range_header
from tfrecast.storage.object_storage import MAX_POOL_SIZE, ListingPage, ObjectAddress, ObjectStorage
from tfrecast.storage.retries import TIMEOUT_SECONDS, Cause, Failure, classify_status
from tfrecast.storage.upload import PART_BYTES

_SCOPES = ("https://www.googleapis.com/auth/cloud-platform",)
_LOGIN_HINT = f"run `gcloud auth application-default login`, or set {CREDENTIALS} to a key file"
_NO_RETRY = {"retry": None, "timeout": TIMEOUT_SECONDS}
_LISTING_FIELDS = (
    "items(name,size,generation,crc32c,md5Hash,contentEncoding),prefixes,nextPageToken"
)
_TRANSPORT_ERRORS = (requests.RequestException, HTTPError, TransportError, DataCorruption)


def find_credentials(scopes: Sequence[str] | None, impersonated: str | None) -> Credentials | None:
    """Returns the default credentials, or None. `impersonated` may list delegates first."""
    scopes = scopes or _SCOPES
    try:
        credentials, _ = google.auth.default(scopes)
    except DefaultCredentialsError as error:
        if not impersonated and not os.getenv(CREDENTIALS):
            return None
        message = f"cannot load Google's credentials: {error.args[0]}"
        raise UsageError(message, _LOGIN_HINT) from None
    if not impersonated:
        return credentials
    *delegates, target = impersonated.split(",")
    return impersonated_credentials.Credentials(credentials, target, scopes, delegates)


def _make_file_info(blob: Blob) -> FileInfo:
    # A CRC32C is too short to identify content, and composite objects have no MD5.
    identity, is_gzip_encoded = blob.md5_hash or "", blob.content_encoding == "gzip"
    return FileInfo(False, blob.size, str(blob.generation), identity, is_gzip_encoded)


class GcsStorage(ObjectStorage):
    forbidden_key_characters = re.compile(r"[\r\n]")

    def __init__(
        self,
        credentials: Credentials | None,
        headers: Mapping[str, str],
        billing_project: str | None = None,
        kms_key: str | None = None,
        request_bytes: int | None = None,
        chunk_bytes: int | None = None,
    ) -> None:
        self.access_hint = (
            "check the permissions in docs/stores.md; some buckets need --gcs_requester_pays"
            if credentials
            else f"no credentials were used: {_LOGIN_HINT}; see docs/stores.md"
        )
        self.request_bytes = request_bytes or REQUEST_BYTES
        self.chunk_bytes = chunk_bytes or PART_BYTES
        self._billing_project, self._kms_key = billing_project, kms_key
        credentials = credentials or AnonymousCredentials()
        self._session = AuthorizedSession(credentials)
        self._session.headers.update(headers)
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=MAX_POOL_SIZE))
        client_options = {"universe_domain": credentials.universe_domain}
        self._client = Client(None, credentials, self._session, client_options=client_options)

    def _get_bucket(self, address: ObjectAddress) -> Bucket:
        return self._client.bucket(address.bucket, self._billing_project)

    def make_blob(self, address: ObjectAddress) -> Blob:
        return self._get_bucket(address).blob(address.key, kms_key_name=self._kms_key)

    def _classify_error(self, error: Exception) -> Failure | None:
        if isinstance(error, RetryError):
            return self._classify_error(error.cause)
        if isinstance(error, GoogleAPICallError | InvalidResponse) and error.response is not None:
            response = error.response
            status, message = response.status_code, response.reason
            with suppress(ValueError, KeyError, TypeError):
                message = response.json()["error"]["message"]
            return Failure(classify_status(status), f"{message} ({status})")
        if isinstance(error, _TRANSPORT_ERRORS):
            return Failure(Cause.TRANSIENT, str(error))
        if isinstance(error, GoogleAuthError):
            return Failure(Cause.TRANSIENT if error.retryable else Cause.DENIED, str(error))
        # The library validates bucket names on the client.
        return Failure(Cause.INVALID, str(error)) if "Bucket names" in str(error) else None

    def _head_object(self, address: ObjectAddress) -> FileInfo:
        blob = self._get_bucket(address).blob(address.key)
        blob.reload(**_NO_RETRY)
        return _make_file_info(blob)

    def _list_page(
        self, prefix: ObjectAddress, is_recursive: bool, limit: int | None, token: str | None
    ) -> ListingPage:
        listing = self._get_bucket(prefix).list_blobs(
            prefix=prefix.key,
            delimiter=None if is_recursive else "/",
            page_size=limit,
            page_token=token,
            fields=_LISTING_FIELDS,
            **_NO_RETRY,
        )
        page = next(listing.pages)
        entries = {blob.name: _make_file_info(blob) for blob in page}
        entries |= dict.fromkeys(page.prefixes, FileInfo(True))
        return ListingPage(entries, listing.next_page_token)

    def _get_range(self, address: ObjectAddress, start: int, size: int) -> RangeResponse:
        """Uses HTTP directly, because the library's download omits the total object size."""
        bucket, key = (quote(part, safe="") for part in address)
        url = f"{self._client.api_endpoint}/download/storage/v1/b/{bucket}/o/{key}"
        # Without this header, GCS inflates a gzip-encoded object and ignores the range.
        headers = {"Accept-Encoding": "gzip"}
        if start or size >= 0:
            headers["Range"] = format_range_header(start, size)
        query = {"alt": "media", "userProject": self._billing_project}
        with self._session.get(
            url, params=query, headers=headers, stream=True, timeout=TIMEOUT_SECONDS
        ) as response:
            if not response.ok:
                raise from_http_response(response)
            data = response.raw.read(decode_content=False)
        generation = response.headers.get("X-Goog-Generation", "")
        content_range = response.headers.get("Content-Range")
        stored = RangeResponse.from_body(data, content_range, generation, start, size)
        return stored._replace(is_gzip_encoded=response.headers.get("Content-Encoding") == "gzip")

    def _put_object(
        self, address: ObjectAddress, content: bytes, generation: int | None = None
    ) -> str:
        blob = self.make_blob(address)
        blob.upload_from_string(
            content, "application/octet-stream", if_generation_match=generation, **_NO_RETRY
        )
        return str(blob.generation)

    def _put_if_version(self, address: ObjectAddress, content: bytes, version: str | None) -> str:
        return self._put_object(address, content, int(version or 0))

    def _start_upload(self, path: str) -> _ResumableUpload:
        return _ResumableUpload(self, path)

    def _copy_object(self, source: ObjectAddress, target: ObjectAddress) -> None:
        source_blob, target_blob = self._get_bucket(source).blob(source.key), self.make_blob(target)
        token, *_ = target_blob.rewrite(source_blob, **_NO_RETRY)
        while token:
            token, *_ = target_blob.rewrite(source_blob, token, **_NO_RETRY)

    def _delete_object(self, address: ObjectAddress) -> None:
        self._get_bucket(address).delete_blob(address.key, **_NO_RETRY)

    def _delete_if_version(self, address: ObjectAddress, version: str) -> None:
        bucket = self._get_bucket(address)
        bucket.delete_blob(address.key, if_generation_match=int(version), **_NO_RETRY)


class _Writer(BlobWriter):
    def __del__(self) -> None:
        """Disables closing on garbage collection, which would store an empty or partial object."""


class _ResumableUpload:
    is_parallel = False

    def __init__(self, storage: GcsStorage, path: str) -> None:
        self._storage, self._path = storage, path
        # A part cannot be passed to the writer twice, so the writer performs the retries.
        retry = DEFAULT_RETRY.with_timeout(retries.RETRY_TIMEOUT_SECONDS).with_delay(
            retries.INITIAL_BACKOFF_SECONDS, retries.MAX_BACKOFF_SECONDS
        )
        with storage.translate_errors(path):
            blob = storage.make_blob(storage.parse_address(path))
        self._writer = _Writer(blob, storage.chunk_bytes, ignore_flush=True, retry=retry)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            with self._storage.translate_errors(self._path):
                yield
        except retries.AccessDeniedError, retries.PreconditionError:
            raise
        except OSError as error:
            # Any other status means that the upload session is lost; a new session may succeed.
            message = f"the upload failed: {error.strerror}"
            raise RequestError(errno.EIO, message, self._path) from None

    def send_part(self, part_number: int, data: bytes) -> None:
        with self._translate_errors():
            self._writer.write(data)

    def complete_upload(self, part_count: int) -> None:
        with self._translate_errors():
            self._writer.close()

    def abort_upload(self) -> None:
        with self._translate_errors():
            self._writer.terminate()
