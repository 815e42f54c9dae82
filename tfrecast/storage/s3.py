"""S3 and S3-compatible stores, through boto3."""

import re
import threading
import uuid
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from itertools import batched, groupby
from typing import Any

import boto3
from boto3.s3.transfer import TransferConfig
from botocore import UNSIGNED, exceptions
from botocore.config import Config
from botocore.parsers import ResponseParserError

from tfrecast.limits import MIB
from tfrecast.storage.base import FileInfo
from tfrecast.storage.download import RangeResponse, format_range_header
from tfrecast.storage.object_storage import MAX_POOL_SIZE, ListingPage, ObjectAddress, ObjectStorage
from tfrecast.storage.retries import TIMEOUT_SECONDS, Cause, Failure, classify_status

_DELETES_PER_REQUEST = 1000
# Error codes for a copy source above 5 GB, which is then copied in parts.
_COPY_SIZE_ERRORS = ("InvalidRequest", "EntityTooLarge")
_COPY_CONFIG = TransferConfig(multipart_chunksize=256 * MIB)
# For errors whose HTTP status is misleading or absent, as for each key of a batch deletion.
_CAUSE_BY_CODE = {
    "NoSuchBucket": Cause.NO_BUCKET,
    "PreconditionFailed": Cause.PRECONDITION_FAILED,
    "NotImplemented": Cause.UNSUPPORTED,
    "NoSuchUpload": Cause.OTHER,
    **dict.fromkeys(("AccessDenied", "ExpiredToken", "InvalidToken"), Cause.DENIED),
    **dict.fromkeys(("SlowDown", "InternalError", "ServiceUnavailable"), Cause.TRANSIENT),
    **dict.fromkeys(("RequestTimeout", "IncompleteBody", "BadDigest"), Cause.TRANSIENT),
    **dict.fromkeys(("ConditionalRequestConflict", "OperationAborted"), Cause.TRANSIENT),
    **dict.fromkeys(("ThrottlingException", "KMS.ThrottlingException"), Cause.TRANSIENT),
}
_ERRORS_BY_CAUSE = {
    Cause.INVALID: (
        exceptions.ParamValidationError,
        exceptions.ProfileNotFound,
        exceptions.ConfigParseError,
    ),
    Cause.DENIED: (
        exceptions.NoCredentialsError,
        exceptions.PartialCredentialsError,
        exceptions.SSOError,
        exceptions.TokenRetrievalError,
    ),
    Cause.TRANSIENT: (
        exceptions.ConnectionError,
        exceptions.HTTPClientError,
        exceptions.IncompleteReadError,
        exceptions.FlexibleChecksumError,
    ),
    Cause.OTHER: (exceptions.BotoCoreError, boto3.exceptions.Boto3Error, ResponseParserError),
}


def _make_file_info(size: int, metadata: dict[str, Any]) -> FileInfo:
    return FileInfo(False, size, metadata["ETag"], metadata["ETag"])


class S3Storage(ObjectStorage):
    access_hint = (
        "check the AWS credentials, and the permissions in docs/stores.md; "
        "some buckets need --s3_anonymous or --s3_requester_pays"
    )
    # Batch deletion sends keys in XML, which cannot represent these.
    forbidden_key_characters = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]")
    # MinIO ignores If-Match on a deletion, and other S3-compatible stores refuse it.
    has_atomic_conditional_deletes = False

    def __init__(
        self,
        anonymous: bool = False,
        requester_pays: bool = False,
        kms_key: str | None = None,
        **client_settings: str | bool | None,
    ) -> None:
        self._payer = {"RequestPayer": "requester"} if requester_pays else {}
        encryption = {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": kms_key}
        self.encryption = encryption if kms_key else {}
        config = Config(
            max_pool_connections=MAX_POOL_SIZE,
            read_timeout=TIMEOUT_SECONDS,
            retries={"total_max_attempts": 1},
            signature_version=UNSIGNED if anonymous else None,
        )
        with self.translate_errors("s3://"):
            self._client = boto3.Session().client("s3", config=config, **client_settings)

    def call_api(self, operation: str, address: ObjectAddress, /, **arguments: object) -> Any:
        key = {"Key": address.key} if address.key else {}
        send = getattr(self._client, operation)
        return send(Bucket=address.bucket, **key, **self._payer, **arguments)

    def _classify_error(self, error: Exception) -> Failure | None:
        if isinstance(error, exceptions.ClientError):
            details = error.response["Error"]
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
            cause = _CAUSE_BY_CODE.get(details.get("Code")) or classify_status(status)
            # Another 404 can refer to a KMS key instead of the object.
            if cause is Cause.NOT_FOUND and details.get("Code") not in ("404", "NoSuchKey"):
                cause = Cause.INVALID
            return Failure(cause, f"{details.get('Message')} ({details.get('Code')})")
        # A line break in an access key or token produces an invalid header.
        is_invalid_header = isinstance(getattr(error, "kwargs", {}).get("error"), ValueError)
        if is_invalid_header or "CERTIFICATE_VERIFY_FAILED" in str(error):
            return Failure(Cause.INVALID, str(error))
        causes = (cause for cause, types in _ERRORS_BY_CAUSE.items() if isinstance(error, types))
        return next((Failure(cause, " ".join(str(error).split())) for cause in causes), None)

    def _head_object(self, address: ObjectAddress) -> FileInfo:
        response = self.call_api("head_object", address)
        return _make_file_info(response["ContentLength"], response)

    def _list_page(
        self, prefix: ObjectAddress, is_recursive: bool, limit: int | None, token: str | None
    ) -> ListingPage:
        bucket, delimiter = prefix._replace(key=""), None if is_recursive else "/"
        options = {"Delimiter": delimiter, "MaxKeys": limit, "ContinuationToken": token}
        arguments = {name: value for name, value in options.items() if value}
        page = self.call_api("list_objects_v2", bucket, Prefix=prefix.key, **arguments)
        objects = page.get("Contents", [])
        entries = {item["Key"]: _make_file_info(item["Size"], item) for item in objects}
        entries |= {item["Prefix"]: FileInfo(True) for item in page.get("CommonPrefixes", [])}
        return ListingPage(entries, page.get("NextContinuationToken"))

    def _get_range(self, address: ObjectAddress, start: int, size: int) -> RangeResponse:
        arguments = {"Range": format_range_header(start, size)} if start or size >= 0 else {}
        response = self.call_api("get_object", address, **arguments)
        data, content_range = response["Body"].read(), response.get("ContentRange")
        return RangeResponse.from_body(data, content_range, response["ETag"], start, size)

    def _put_object(self, address: ObjectAddress, content: bytes, **condition: str) -> str:
        arguments = self.encryption | condition
        return self.call_api("put_object", address, Body=content, **arguments)["ETag"]

    def _put_if_version(self, address: ObjectAddress, content: bytes, version: str | None) -> str:
        if version is None:
            return self._put_object(address, content, IfNoneMatch="*")
        # MinIO ignores If-Match if the object does not exist.
        self._head_object(address)
        return self._put_object(address, content, IfMatch=version)

    def _start_upload(self, path: str) -> _MultipartUpload:
        return _MultipartUpload(self, path)

    def _copy_object(self, source: ObjectAddress, target: ObjectAddress) -> None:
        copy_source = {"Bucket": source.bucket, "Key": source.key}
        try:
            self.call_api("copy_object", target, CopySource=copy_source, **self.encryption)
        except exceptions.ClientError as error:
            if error.response["Error"].get("Code") not in _COPY_SIZE_ERRORS:
                raise
            arguments = self._payer | self.encryption
            self._client.copy(copy_source, *target, arguments, Config=_COPY_CONFIG)

    def _delete_object(self, address: ObjectAddress) -> None:
        self.call_api("delete_object", address)

    def _delete_if_version(self, address: ObjectAddress, version: str) -> None:
        if self._head_object(address).version != version:
            error = {"Code": "PreconditionFailed", "Message": f"the ETag is not {version}"}
            raise exceptions.ClientError({"Error": error}, "DeleteObject")
        try:
            self.call_api("delete_object", address, IfMatch=version)
        except exceptions.ClientError as failure:
            if failure.response["Error"].get("Code") != "NotImplemented":
                raise
            self._delete_object(address)

    def delete_files(self, paths: Iterable[str]) -> None:
        batches: list[tuple[str, ...]] = []
        for _, group in groupby(paths, lambda path: self.parse_address(path).bucket):
            batches += batched(group, _DELETES_PER_REQUEST, strict=False)
        # A successful response lists the failed keys. Each is retried or reported individually.
        super().delete_files(
            path for failed in self.map_requests(self._delete_batch, batches) for path in failed
        )

    def _delete_batch(self, paths: tuple[str, ...]) -> list[str]:
        path_by_key = {self.parse_address(path).key: path for path in paths}
        request = {"Objects": [{"Key": key} for key in path_by_key], "Quiet": True}
        send = partial(self.call_api, "delete_objects", Delete=request)
        response = self.send_request(paths[0], lambda address: send(address._replace(key="")))
        return [path_by_key[failure["Key"]] for failure in response.get("Errors", [])]


class _MultipartUpload:
    is_parallel = True

    def __init__(self, storage: S3Storage, path: str) -> None:
        self._storage, self._path = storage, path
        self._start_lock = threading.Lock()
        self._upload_id: str | None = None
        self._metadata = {"upload": uuid.uuid4().hex}
        self._etags: dict[int, str] = {}

    def _call_api(self, operation: str, **arguments: object) -> Any:
        send = partial(self._storage.call_api, operation, **arguments)
        return self._storage.send_request(self._path, send)

    def send_part(self, part_number: int, data: bytes) -> None:
        with self._start_lock:
            if self._upload_id is None:
                arguments = {"Metadata": self._metadata, **self._storage.encryption}
                self._upload_id = self._call_api("create_multipart_upload", **arguments)["UploadId"]
        part = {"UploadId": self._upload_id, "PartNumber": part_number, "Body": data}
        self._etags[part_number] = self._call_api("upload_part", **part)["ETag"]

    def complete_upload(self, part_count: int) -> None:
        parts = [{"PartNumber": n, "ETag": self._etags[n]} for n in range(1, part_count + 1)]
        arguments = {"UploadId": self._upload_id, "MultipartUpload": {"Parts": parts}}
        try:
            self._call_api("complete_multipart_upload", **arguments)
        except OSError:
            # If an attempt succeeded but its response was lost, MinIO rejects the upload ID.
            with suppress(OSError):
                if self._call_api("head_object")["Metadata"] == self._metadata:
                    return
            raise

    def abort_upload(self) -> None:
        if self._upload_id is not None:
            self._call_api("abort_multipart_upload", UploadId=self._upload_id)
