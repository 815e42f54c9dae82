"""tfrecast's commands as Python functions."""

from typing import TYPE_CHECKING

from tfrecast.lazy import make_lazy_getattr

if TYPE_CHECKING:
    from tfrecast.pipelines.api import convert, diff, infer, read, stats, validate, verify

__getattr__ = make_lazy_getattr(
    __name__, {"api": ["convert", "diff", "infer", "read", "stats", "validate", "verify"]}
)
__all__ = ["convert", "diff", "infer", "read", "stats", "validate", "verify"]
