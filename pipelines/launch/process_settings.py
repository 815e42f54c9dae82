"""Process-wide settings that a run changes, and restores for the calling program."""

import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

_SWITCH_INTERVAL_SECONDS = 0.0005
# Python rounds the switch interval down to whole microseconds.
_ROUNDING_SECONDS = 0.5e-6


class _SharedSetting:
    """Like `contextmanager`, for overlapping runs: the first one enters and the last one exits."""

    def __init__(self, change: Callable[[], Iterator[None]]) -> None:
        self._change = contextmanager(change)
        self._undo = ExitStack()
        self._reset_state()
        # A forked child has none of its parent's runs.
        os.register_at_fork(after_in_child=self._reset_state)

    def _reset_state(self) -> None:
        self._lock = threading.Lock()
        self._holders: set[object] = set()
        self._undo.close()

    @contextmanager
    def __call__(self) -> Iterator[None]:
        holder = object()
        try:
            with self._lock:
                if not self._holders:
                    self._undo.enter_context(self._change())
                self._holders.add(holder)
            yield
        finally:
            with self._lock:
                self._holders.discard(holder)
                if not self._holders:
                    self._undo.close()


@_SharedSetting
def reduce_switch_interval() -> Iterator[None]:
    """By default, a thread that leaves a kernel waits 5 ms for the GIL held by Beam's reader."""
    previous = sys.getswitchinterval()
    sys.setswitchinterval(min(previous, _SWITCH_INTERVAL_SECONDS))
    reduced = sys.getswitchinterval()
    yield
    # An interval that the calling program set in the meantime is kept.
    if sys.getswitchinterval() == reduced:
        sys.setswitchinterval(previous + _ROUNDING_SECONDS)


@_SharedSetting
def preserve_root_logger() -> Iterator[None]:
    """Prevents Beam's `logging.basicConfig` call from adding a handler to the root logger."""
    handler = logging.NullHandler()
    logging.root.addHandler(handler)
    yield
    logging.root.removeHandler(handler)


@_SharedSetting
def suppress_tracebacks() -> Iterator[None]:
    """A LOOPBACK worker prints each failure, besides logging it and passing it to the runner."""
    from tfrecast.transforms.beam_internals import silence_sdk_workers

    with silence_sdk_workers():
        yield


@_SharedSetting
def preserve_file_system_options() -> Iterator[None]:
    """A new pipeline replaces the options that the program's own `FileSystems` calls use."""
    from apache_beam.io.filesystems import FileSystems

    from tfrecast.transforms.beam_internals import get_file_system_options

    previous = get_file_system_options()
    yield
    FileSystems.set_options(previous)
