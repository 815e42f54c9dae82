"""Selects a path's storage. Holds the settings, since some runners pass workers no options."""

import json
import os
import re
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from tfrecast.errors import TfrecastError, UsageError, WorkerError
from tfrecast.storage.base import Storage, get_scheme, translate_os_errors
from tfrecast.storage.local import LocalStorage

# Beam's pipeline options, by name.
Settings = dict[str, Any]
# Creates the storage for a scheme from the settings.
StorageFactory = Callable[[str, Settings], Storage]

_SECRET_NAME = re.compile(r"(s3|aws|azure)_.*(access_key|token|connection_string).*", re.I)
# A password, or the signature of one of Azure's shared access tokens.
_SECRET_IN_URL = re.compile(r"(?<=://)[^/@\s]*:[^/@\s]*(?=@)|(?<=[?&]sig=)[^&\s]+")
# Redacting shorter strings would corrupt the message.
_MIN_SECRET_LENGTH = 4
_client_lock = threading.Lock()


def is_secret(name: str, value: object) -> bool:
    """Returns whether the option or environment variable `name` holds a credential."""
    has_password = name.endswith(("_endpoint_url", "_endpoint")) and "@" in str(value)
    return has_password or bool(_SECRET_NAME.fullmatch(name))


def make_absolute_path(path: str) -> str:
    """Makes `path` absolute, because workers and the launcher differ in working directory."""
    if get_scheme(path) == "file":
        path = path.removeprefix("file://")
    if get_scheme(path):
        return path.rstrip("/")
    # `link/..` is not the directory that holds the link.
    head, separator, tail = os.path.expanduser(path).rpartition("/../")
    try:
        parent = os.path.realpath(head + separator) if separator else ""
        return os.path.abspath(os.path.join(parent, tail))
    except FileNotFoundError:
        message = f"{path} is relative to the working directory, which has been deleted"
        raise UsageError(message, "change to another directory, or give an absolute path") from None


@dataclass(frozen=True)
class StorageRegistry:
    factory: StorageFactory
    # Beam's pipeline options, as JSON. Credentials may be among them.
    _settings: str = field(default="{}", repr=False)
    # Replaces `_settings` in a pickled copy, if some settings are local to this process.
    _worker_settings: str | None = field(default=None, repr=False)

    def __reduce__(self) -> tuple[type[StorageRegistry], tuple[StorageFactory, str]]:
        return StorageRegistry, (self.factory, self._worker_settings or self._settings)

    def get_storage(self, path: str) -> Storage:
        scheme = get_scheme(path)
        if scheme is None:
            return LocalStorage()
        with _client_lock:
            return _get_client(self.factory, scheme, self._settings)

    def redact_text(self, text: str) -> str:
        for name, value in (*json.loads(self._settings).items(), *os.environ.items()):
            # Redacts each word, because messages escape a newline that was pasted with a key.
            for word in str(value).split() if _SECRET_NAME.fullmatch(name) else ():
                if len(word) >= _MIN_SECRET_LENGTH:
                    text = text.replace(word, "***")
        return _SECRET_IN_URL.sub("***", text)

    def redact_error[Error: TfrecastError](self, error: Error) -> Error:
        return replace(error, message=self.redact_text(error.message))

    def get_safe_cause(self, failure: BaseException) -> BaseException | None:
        """Returns `failure`, or None if its traceback contains a secret."""
        text = "".join(traceback.format_exception(failure))
        return failure if self.redact_text(text) == text else None

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Converts `OSError` to `StorageError`, and redacts secrets from every exception."""
        try:
            with translate_os_errors():
                yield
        except Exception as error:
            if self.get_safe_cause(error):
                raise
            if not isinstance(error, TfrecastError):
                raise WorkerError(self.redact_text(f"{type(error).__name__}: {error}")) from None
            raise self.redact_error(error) from None


@lru_cache(maxsize=16)
def _get_client(factory: StorageFactory, scheme: str, settings: str) -> Storage:
    return factory(scheme, json.loads(settings))


def _reset_clients() -> None:
    """A forked child must not share its parent's connections or inherit a held lock."""
    global _client_lock
    _client_lock = threading.Lock()
    _get_client.cache_clear()


os.register_at_fork(after_in_child=_reset_clients)
