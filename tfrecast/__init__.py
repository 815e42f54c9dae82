"""Schemas, decoding and encoding for TFRecord datasets. Nothing here imports Beam."""

from typing import TYPE_CHECKING

from tfrecast.errors import (
    AccessError,
    DataError,
    SchemaError,
    StorageError,
    TfrecastError,
    UsageError,
    WorkerError,
)
from tfrecast.lazy import make_lazy_getattr
from tfrecast.version import VERSION as __version__

if TYPE_CHECKING:
    from tfrecast.codec.batches import decode, encode
    from tfrecast.codec.python_values import to_dict, to_example
    from tfrecast.schema.schema import Schema

__getattr__ = make_lazy_getattr(
    __name__,
    {
        "codec.batches": ["decode", "encode"],
        "codec.python_values": ["to_dict", "to_example"],
        "schema.schema": ["Schema"],
    },
)
__all__ = [
    "AccessError",
    "DataError",
    "Schema",
    "SchemaError",
    "StorageError",
    "TfrecastError",
    "UsageError",
    "WorkerError",
    "__version__",
    "decode",
    "encode",
    "to_dict",
    "to_example",
]
