"""Lazy package exports, so that `--help` does not import numba or Beam."""

from collections.abc import Callable
from importlib import import_module
from typing import Any


def make_lazy_getattr(package: str, modules: dict[str, list[str]]) -> Callable[[str], Any]:
    """Returns a module-level `__getattr__` that imports each name's submodule on first access."""
    module_by_name = {name: module for module, names in modules.items() for name in names}

    def get_export(name: str) -> Any:
        if name not in module_by_name:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{module_by_name[name]}"), name)

    return get_export
