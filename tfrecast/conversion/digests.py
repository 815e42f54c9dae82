"""Digests of everything that can change the result of a source bundle or of a complete run."""

import functools
import hashlib
import json
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

_LIBRARIES = ("duckdb", "isal", "numpy", "protobuf", "pyarrow")
# These affect neither the output nor its checks. All other options, future ones too, do.
_RUN_INDEPENDENT = {"json", "overwrite", "reader", "rebuild", "verbose"}
# These select, check or locate the complete dataset, and do not affect the result of one bundle.
_BUNDLE_INDEPENDENT = _RUN_INDEPENDENT | {
    *("input", "output", "meta_dir", "schema", "output_schema", "allow_missing_shards"),
    *("max_rejects", "min_rows", "max_drift", "max_shrink", "baseline", "stats"),
}


def compute_digest(*parts: object) -> str:
    """`parts` are JSON values, or have a stable `repr`."""
    return hashlib.sha256(json.dumps(parts, default=repr).encode()).hexdigest()[:40]


@functools.cache
def compute_code_digest() -> str:
    """Hashes the source files, since the version number does not change with every commit."""
    source = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        source.update(path.read_bytes())
    return compute_digest(source.hexdigest(), [metadata.version(name) for name in _LIBRARIES])


def compute_processor_digest(settings: Mapping[str, object], *parts: object) -> str:
    return compute_digest([i for i in settings.items() if i[0] not in _BUNDLE_INDEPENDENT], parts)


def compute_run_digest(settings: Mapping[str, object], *parts: object) -> str:
    return compute_digest([i for i in settings.items() if i[0] not in _RUN_INDEPENDENT], parts)
