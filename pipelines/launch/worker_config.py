"""Sizes a local run's workers by the usable cores and memory. Beam ignores cgroup limits."""

import math
import os
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tfrecast.limits import MIB

# The memory budget of each worker, as docs/limits.md states it.
WORKER_BYTES = 512 * MIB
_CGROUP_ROOT, _PROCESS_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# Minimum input bytes for each worker process. A spawned interpreter needs 1-2 s for its imports.
_BYTES_PER_FORK, _BYTES_PER_INTERPRETER = 16 * MIB, 256 * MIB
# Set by the command line, where no calling program can have started threads.
owns_process = False


class WorkerConfig(NamedTuple):
    worker_count: int
    # How many of the workers are processes. The rest are threads of the launcher.
    process_count: int = 0
    uses_fork: bool = False
    # Modules that a worker process imports before its first task.
    imports: tuple[str, ...] = ()


def configure_workers(
    worker_count: int, has_map: bool, reader: str, uses_stores: bool, input_bytes: int
) -> WorkerConfig:
    # A fork copies locks but not the threads that hold them: a map's, or those of a store's client.
    uses_fork = owns_process and sys.platform == "linux" and not has_map and not uses_stores
    imports: tuple[str, ...] = ("tfrecast.conversion.reading",)
    imports += ("tfrecast.transforms.beam_internals",) if reader == "beam" else ()
    min_bytes = _BYTES_PER_FORK if uses_fork else _BYTES_PER_INTERPRETER
    max_processes = _count_map_processes(input_bytes) if has_map else input_bytes // min_bytes
    process_count = min(worker_count - 1, max_processes)
    return WorkerConfig(worker_count, process_count, uses_fork, imports)


def _count_map_processes(input_bytes: int) -> int:
    if not owns_process:
        # A map function may depend on the calling program's state, which a new process lacks.
        return 0
    # Each process loads what the launcher did, such as a model. A map may be slow on any input.
    max_processes = get_usable_memory() // (WORKER_BYTES + get_peak_memory()) - 1
    return max(0, min(max_processes, input_bytes // _BYTES_PER_FORK))


def get_usable_cores() -> int:
    quotas = [
        *_read_cgroup_limits("", "cpu.max"),
        *_read_cgroup_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    ]
    limits = (math.ceil(quota / period) for quota, period in quotas)
    return min([os.process_cpu_count() or 1, *limits])


def get_usable_memory() -> int:
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = [
        *_read_cgroup_limits("", "memory.max"),
        *_read_cgroup_limits("memory", "memory.limit_in_bytes"),
    ]
    return min([installed, *(limit for (limit,) in limits)])


def get_peak_memory() -> int:
    """Returns the peak resident set size of this process, in bytes."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def get_default_workers() -> int:
    return max(1, min(get_usable_cores(), get_usable_memory() // WORKER_BYTES))


def _read_cgroup_limits(controller: str, *names: str) -> Iterator[list[int]]:
    """Yields the limits in the files `names` of this process's cgroup and of its ancestors.

    `controller` is empty for cgroup v2.
    """
    lines = _PROCESS_CGROUPS.read_text().splitlines() if _PROCESS_CGROUPS.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controller in controllers.split(","):
            cgroup = Path(path.lstrip("/"))
            for ancestor in (cgroup, *cgroup.parents):
                group = _CGROUP_ROOT / controller / ancestor
                with suppress(OSError):
                    fields = [word for name in names for word in (group / name).read_text().split()]
                    if fields[0] not in ("max", "-1"):
                        yield list(map(int, fields))
