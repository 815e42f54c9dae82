"""The default number of workers, under the limits of containers and batch systems."""

import os

import pytest

from tfrecast.pipelines.launch import worker_config

GIB = 1 << 30
CASES = {
    "no control groups": (None, {}, 16),
    "no limits": ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 16),
    "cores": ("0::/", {"cpu.max": "250000 100000"}, 3),
    "memory": ("0::/", {"memory.max": 2 * GIB}, 4),
    "memory below one worker's budget": ("0::/", {"memory.max": GIB // 4}, 1),
    "a parent's limit": ("0::/job/step", {"job/memory.max": GIB, "job/step/memory.max": "max"}, 2),
    "version 1, memory": ("4:memory:/docker/a", {"memory/memory.limit_in_bytes": 3 * GIB}, 6),
    "version 1, cores": (
        "2:cpu,cpuacct:/",
        {"cpu/cpu.cfs_quota_us": 500000, "cpu/cpu.cfs_period_us": 100000},
        5,
    ),
    "version 1, no quota": (
        "2:cpu,cpuacct:/",
        {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000},
        16,
    ),
}


@pytest.mark.parametrize(("cgroup", "files", "expected"), CASES.values(), ids=CASES)
def test_default_worker_count_respects_cpu_and_memory_limits(
    tmp_path, monkeypatch, cgroup, files, expected
):
    for name, content in (files | ({"cgroup": cgroup} if cgroup else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(worker_config, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(worker_config, "_PROCESS_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(os, "process_cpu_count", lambda: 16)
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 64, "SC_PAGE_SIZE": GIB}.get)
    assert worker_config.get_default_workers() == expected
