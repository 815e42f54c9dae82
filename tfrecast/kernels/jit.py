"""Decorators that compile kernels, and the on-disk cache of the compiled code."""

import contextlib
import functools
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numba
from numba.core.caching import FunctionCache

# Set NUMBA_BOUNDSCHECK=1 to check every access, unaligned loads and copies included.
BOUNDS_CHECKED = bool(numba.config.BOUNDSCHECK)

# Kernels do not allocate, so reference counting, which costs more than the parsing, is disabled.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def compile_helper[Function: Callable[..., Any]](function: Function) -> Function:
    """Compiles a function that only kernels call, and inlines it into its callers."""
    options = _OPTIONS | {"forceinline": True, "no_cpython_wrapper": True}
    return cast(Function, numba.extending.register_jitable(**options)(function))


class _Cache(FunctionCache):
    def load_overload(self, signature: Any, context: Any) -> Any:
        """Skips numba's compiler initialization, which takes longer than many small jobs."""
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, context)


def compile_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compiles a function that Python calls: cached on disk, and run without the GIL."""
    compiled = numba.njit(nogil=True, **_OPTIONS)(function)
    if directory := _find_cache_directory():
        original, numba.config.CACHE_DIR = numba.config.CACHE_DIR, directory
        try:
            compiled._cache = _Cache(function)
        finally:
            numba.config.CACHE_DIR = original
    return cast(Function, compiled)


@functools.cache
def _find_cache_directory() -> str | None:
    """Returns a writable directory whose name contains a hash of all kernel sources, or None.

    numba's default cache keeps stale code when a helper in another file changes.
    """
    package = Path(__file__).parent
    sources = b"".join(path.read_bytes() for path in sorted(package.glob("*.py")))
    name = f"tfrecast-{os.getuid()}-{hashlib.sha256(sources).hexdigest()[:12]}-{BOUNDS_CHECKED:d}"
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    for root in (numba.config.CACHE_DIR, package / "__pycache__", user_cache, None):
        if root == "":
            continue
        with contextlib.suppress(OSError):
            directory = Path(root or tempfile.gettempdir(), name)
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            # The cache contains executable code, so reject a directory that another user owns.
            if directory.lstat().st_uid == os.getuid() and os.access(directory, os.W_OK):
                return str(directory)
    return None
