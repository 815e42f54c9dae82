"""The serialized form of the result cache: one index for an output, one for each staged result.

An index that is missing, corrupt or written by other code only causes cache misses.
"""

import base64
import dataclasses
import io
import json
import pickle
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from tfrecast.conversion.digests import compute_digest
from tfrecast.output.destination import Destination
from tfrecast.output.names import CACHE_INDEX
from tfrecast.output.staging import StagedFile

# In the index of an output, each file's path is relative and has one of these prefixes.
OUTPUT_PREFIX, META_PREFIX = "output/", "meta/"
# The globals that a pickled result may reference, besides tfrecast's own value types.
_ALLOWED_GLOBALS = {
    ("collections", "Counter"),
    ("numpy", "dtype"),
    ("numpy", "ndarray"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "scalar"),
    ("numpy._core.numeric", "_frombuffer"),
}


class CacheEntry(NamedTuple):
    """A result that references its files by index, so that a later run can substitute copies."""

    pickled: bytes
    files: list[StagedFile]

    @staticmethod
    def from_result(result: object) -> CacheEntry:
        indexes: dict[StagedFile, int] = {}

        class Pickler(pickle.Pickler):
            # Ignores what libraries register: Dask's tblib would take over every exception.
            dispatch_table = MappingProxyType({})

            def persistent_id(self, value: object) -> int | None:
                if isinstance(value, StagedFile):
                    return indexes.setdefault(value, len(indexes))
                return None

        pickled = io.BytesIO()
        Pickler(pickled, protocol=5).dump(result)
        return CacheEntry(pickled.getvalue(), list(indexes))

    def load_result(self) -> object:
        """Executes no code from `pickled`, and raises for bytes that `from_result` cannot write."""
        files = self.files

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, index: int) -> StagedFile:
                return files[index]

            def find_class(self, module: str, name: str) -> object:
                if (module, name) in _ALLOWED_GLOBALS:
                    return super().find_class(module, name)
                if module.startswith("tfrecast.") and "__" not in module and "." not in name:
                    candidate = super().find_class(module, name)
                    if isinstance(candidate, type) and _is_value_type(candidate):
                        return candidate
                raise pickle.UnpicklingError(f"{module}.{name} is not allowed in a cached result")

        return Unpickler(io.BytesIO(self.pickled)).load()


def _is_value_type(cls: type) -> bool:
    is_record = dataclasses.is_dataclass(cls) or issubclass(cls, tuple | str)
    return is_record and cls.__module__.startswith("tfrecast.") and "__call__" not in dir(cls)


class CacheIndex(NamedTuple):
    code_digest: str
    processor_digest: str
    # None if an input file could have changed without a new version.
    run_digest: str | None
    entries: Mapping[str, CacheEntry]

    def to_bytes(self) -> bytes:
        entries = {
            key: [base64.b64encode(pickled).decode(), files]
            for key, (pickled, files) in self.entries.items()
        }
        body = json.dumps([*self[:-1], entries])
        return f"{compute_digest(body)}\n{body}\n".encode()

    @staticmethod
    def from_bytes(content: bytes) -> CacheIndex | None:
        checksum, _, body = content.decode(errors="replace").rstrip("\n").partition("\n")
        if checksum != compute_digest(body):
            return None
        code_digest, processor_digest, run_digest, serialized = json.loads(body)
        entries = {
            key: CacheEntry(base64.b64decode(pickled), [StagedFile(*file) for file in files])
            for key, (pickled, files) in serialized.items()
        }
        return CacheIndex(code_digest, processor_digest, run_digest, entries)

    @staticmethod
    def from_destination(destination: Destination) -> CacheIndex | None:
        return CacheIndex.from_bytes(destination.read_meta_file(CACHE_INDEX) or b"")
