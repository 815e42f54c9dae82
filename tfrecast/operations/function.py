"""Resolves the function that `--map` names, in a form that can be sent to workers."""

import hashlib
import inspect
import linecache
import os
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from importlib.util import decode_source
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from tfrecast.errors import UsageError
from tfrecast.formatting import find_closest

_SYNTAX_HINT = "write MODULE:FUNCTION or path/to/file.py:FUNCTION"
_load_lock = threading.RLock()
# A child process would otherwise inherit a held lock and a partially executed module.
os.register_at_fork(
    before=_load_lock.acquire, after_in_parent=_load_lock.release, after_in_child=_load_lock.release
)


@dataclass(frozen=True)
class SourceFile:
    """A module that is pickled as source code, since workers may not have the file."""

    path: str
    source: bytes
    # The directory appended to `sys.path`, and the base package of relative imports.
    root: str
    package: str = ""

    def load_module(self) -> ModuleType:
        """Returns the module, which is executed once per process."""
        digest = hashlib.sha256(repr(self.path).encode() + self.source).hexdigest()
        name = f"tfrecast_map_{digest[:16]}"
        with _load_lock:
            if name not in sys.modules:
                self._execute_module(name)
            return sys.modules[name]

    def _execute_module(self, name: str) -> None:
        code = compile(self.source, self.path, "exec", dont_inherit=True)
        # Lets tracebacks quote lines on workers that lack the file.
        lines = decode_source(self.source).splitlines(keepends=True)
        linecache.cache[self.path] = (len(self.source), None, lines, self.path)
        if self.root not in sys.path:
            sys.path.append(self.root)
        module = sys.modules[name] = ModuleType(name)
        module.__file__, module.__package__ = self.path, self.package
        try:
            exec(code, vars(module))
        except BaseException:
            del sys.modules[name]
            raise


@dataclass(frozen=True)
class NamedFunction:
    # A string is the name of an installed module.
    module: SourceFile | str
    name: str

    def load_module(self) -> ModuleType:
        module = self.module
        return import_module(module) if isinstance(module, str) else module.load_module()

    def __call__(self, batch: Any) -> Any:
        return attrgetter(self.name)(self.load_module())(batch)


def find_function(target: str | Callable) -> Callable:
    """Loads `target` in this process, so that errors are raised before any data is read."""
    if not isinstance(target, str):
        _check_callable(target, repr(target))
        return target
    module_name, _, name = target.rpartition(":")
    if not module_name or not _is_dotted_name(name):
        raise UsageError(f"--map {target} does not name a function", _SYNTAX_HINT)
    function = NamedFunction(_find_module(module_name), name)
    try:
        module = function.load_module()
    except (Exception, SystemExit) as error:
        frames = get_user_traceback(error).stack
        location = f"{frames[-1].filename}:{frames[-1].lineno}: " if frames else ""
        message = f"--map cannot load {module_name}: {location}{type(error).__name__}: {error}"
        raise UsageError(message, "check that Python can import it and its dependencies") from None
    try:
        _check_callable(attrgetter(name)(module), target)
    except AttributeError:
        match = find_closest(name, [key for key, value in vars(module).items() if callable(value)])
        hint = f"did you mean `{match}`?" if match else "define it at the top level of the module"
        raise UsageError(f"--map: {module_name} has no function `{name}`", hint) from None
    return function


def get_user_traceback(error: BaseException) -> traceback.TracebackException:
    """Returns the traceback of `error` without the leading frames of tfrecast and importlib."""
    entry, prefixes = error.__traceback__, ("tfrecast.", "importlib")
    while entry and entry.tb_frame.f_globals.get("__name__", "").startswith(prefixes):
        entry = entry.tb_next
    return traceback.TracebackException(type(error), error, entry)


def _is_dotted_name(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


def _find_module(module_name: str) -> SourceFile | str:
    if module_name.endswith(".py"):
        path = Path(module_name).absolute()
        return _read_source(path, path.parent)
    if not _is_dotted_name(module_name):
        raise UsageError(f"--map: {module_name} is neither a module nor a .py file", _SYNTAX_HINT)
    # As with `python -m`, the working directory comes first.
    root, parts = Path.cwd(), module_name.split(".")
    base = root.joinpath(*parts)
    for path, package in ((base / "__init__.py", parts), (base.with_suffix(".py"), parts[:-1])):
        if path.is_file():
            return _read_source(path, root, ".".join(package))
    return module_name


def _read_source(path: Path, root: Path, package: str = "") -> SourceFile:
    try:
        return SourceFile(str(path), path.read_bytes(), str(root), package)
    except OSError as error:
        hint = "check the path; it must be a local file"
        raise UsageError(f"--map cannot read {path}: {error.strerror}", hint) from None


def _check_callable(function: Any, label: str) -> None:
    try:
        inspect.signature(function).bind("batch")
    except TypeError as error:
        hint = "pass a function that takes a pyarrow.RecordBatch and returns one"
        raise UsageError(f"--map cannot call {label} with a batch: {error}", hint) from None
    except ValueError:
        # Compiled functions may have no signature.
        pass
