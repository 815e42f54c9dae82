"""Retries and error classification for the requests of all object stores."""

import errno
import random
import time
from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

from tfrecast.storage.base import PermanentRequestError, RequestError, UnsupportedRequestError

# The backoff doubles after each attempt, and totals about 25 seconds.
MAX_ATTEMPTS, INITIAL_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 10, 0.1, 10
# The read timeout of a connection, and the timeout for all attempts of one request.
TIMEOUT_SECONDS, RETRY_TIMEOUT_SECONDS = 60, 120


class Cause(Enum):
    TRANSIENT = auto()
    NOT_FOUND = auto()
    NO_BUCKET = auto()
    DENIED = auto()
    INVALID = auto()
    PRECONDITION_FAILED = auto()
    INVALID_RANGE = auto()
    UNSUPPORTED = auto()
    OTHER = auto()


_CAUSE_BY_STATUS = {
    400: Cause.INVALID,
    401: Cause.DENIED,
    403: Cause.DENIED,
    404: Cause.NOT_FOUND,
    412: Cause.PRECONDITION_FAILED,
    416: Cause.INVALID_RANGE,
    501: Cause.UNSUPPORTED,
    **dict.fromkeys((408, 429, 500, 502, 503, 504), Cause.TRANSIENT),
}
_HINTS = {
    Cause.NO_BUCKET: "check the bucket's name and the endpoint; tfrecast creates no buckets",
    Cause.INVALID: "check the path, and the storage options in docs/stores.md",
    Cause.PRECONDITION_FAILED: (
        "a policy of the bucket or its organisation forbids the request: satisfy it (on GCS, one"
        " that requires an encryption key needs --gcs_kms_key_name), or use another bucket"
    ),
    Cause.UNSUPPORTED: (
        "the store lacks a feature that tfrecast needs, such as conditional writes for the lock:"
        " upgrade the store, or use a local directory and copy the files"
    ),
}


class Failure(NamedTuple):
    cause: Cause
    message: str


class AccessDeniedError(PermanentRequestError):
    pass


class PreconditionError(PermanentRequestError):
    """Status 412: a precondition of the request failed, or a policy forbids the request."""


class InvalidRangeError(OSError):
    pass


def classify_status(status: int | None) -> Cause:
    return _CAUSE_BY_STATUS.get(status or 0, Cause.OTHER)


def make_os_error(failure: Failure, path: str, access_hint: str) -> OSError:
    error_type = {
        Cause.NOT_FOUND: FileNotFoundError,
        Cause.NO_BUCKET: PermanentRequestError,
        Cause.INVALID: PermanentRequestError,
        Cause.DENIED: AccessDeniedError,
        Cause.PRECONDITION_FAILED: PreconditionError,
        Cause.INVALID_RANGE: InvalidRangeError,
        Cause.UNSUPPORTED: UnsupportedRequestError,
    }.get(failure.cause, RequestError)
    code = errno.ENOENT if error_type is FileNotFoundError else errno.EIO
    error = error_type(code, failure.message, path)
    if isinstance(error, PermanentRequestError):
        error.hint = _HINTS.get(failure.cause, access_hint)
    return error


def retry_request[Result](
    request: Callable[[], Result], is_transient: Callable[[Exception], bool]
) -> Result:
    deadline = time.monotonic() + RETRY_TIMEOUT_SECONDS
    for attempt in range(MAX_ATTEMPTS - 1):
        try:
            return request()
        except Exception as error:
            if time.monotonic() > deadline or not is_transient(error):
                raise
        backoff_seconds = min(INITIAL_BACKOFF_SECONDS * 2**attempt, MAX_BACKOFF_SECONDS)
        # Jitter keeps throttled workers from retrying simultaneously.
        time.sleep(backoff_seconds * random.SystemRandom().uniform(0.5, 1))
    return request()
