"""Measures a command's wall time and the peak memory of its process tree."""

import contextlib
import os
import subprocess
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import psutil

_POLL_SECONDS = 0.1
# Without cached bytecode, importing TensorFlow takes twice as long.
_ENVIRONMENT = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}

# Returns the total memory of the processes, in bytes.
MemoryProbe = Callable[[list[psutil.Process]], int]


class Measurement(NamedTuple):
    seconds: float
    peak_bytes: int
    stdout: str


class CommandError(Exception):
    pass


def get_resident_bytes(processes: list[psutil.Process]) -> int:
    """Returns the total RSS, counting shared pages once. Reading PSS would slow the processes."""
    usages = [process.memory_info() for process in processes]
    shared = [getattr(usage, "shared", 0) for usage in usages]
    return sum(usage.rss for usage in usages) - sum(shared) + max(shared)


def measure_command(
    command: list[str], get_memory: MemoryProbe = get_resident_bytes
) -> Measurement:
    finished = threading.Event()
    start = time.perf_counter()
    process = subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=_ENVIRONMENT
    )
    with ThreadPoolExecutor(1) as poller:
        peak = poller.submit(_poll_peak_memory, psutil.Process(process.pid), get_memory, finished)
        try:
            stdout, stderr = process.communicate()
            seconds = time.perf_counter() - start
        finally:
            finished.set()
    if process.returncode:
        raise CommandError(f"{' '.join(command)} exited {process.returncode}:\n{stderr[-3000:]}")
    return Measurement(seconds, peak.result(), stdout)


def _poll_peak_memory(
    root: psutil.Process, get_memory: MemoryProbe, finished: threading.Event
) -> int:
    peak = 0
    while not finished.wait(_POLL_SECONDS):
        with contextlib.suppress(psutil.NoSuchProcess):
            peak = max(peak, get_memory([root, *root.children(recursive=True)]))
    return peak
