"""The CPU and memory limits of this process, read from a mock cgroup tree."""

import os
from types import SimpleNamespace

import psutil
import pytest
import ray

from raysweep.data import host_limits
from raysweep.tuning.runtime import ray_session

GB = 2**30


@pytest.fixture
def write_cgroups(tmp_path, monkeypatch):
    """The machine has 100 GB of available memory, and the affinity mask has 8 CPUs."""
    monkeypatch.setattr(host_limits, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(host_limits, "CGROUP_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100 * GB))

    def write_files(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return write_files


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8),
        ({"membership": "0::/job/step", "job/step/cpu.max": "max 100000", "job/cpu.max": "350000 100000"}, 3),
        ({"membership": "0::/", "cpu.max": "50000 100000"}, 1),
        ({"membership": "0::/", "cpu.max": "1600000 100000"}, 8),
        ({"membership": "3:cpu,cpuacct:/docker/a", "cpu/cpu.cfs_quota_us": 200, "cpu/cpu.cfs_period_us": 100}, 2),
        ({"membership": "3:cpu:/", "cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100}, 8),
    ],
)
def test_cpu_count_is_minimum_of_affinity_and_quotas(write_cgroups, files, expected):
    write_cgroups(files)
    assert host_limits.count_usable_cpus() == expected


@pytest.mark.parametrize(
    ("files", "expected_gigabytes"),
    [
        ({"membership": "0::/", "memory.max": "max", "memory.current": GB, "memory.stat": "anon 0"}, 100),
        (
            {
                "membership": "0::/job/step",
                "job/memory.max": 16 * GB,
                "job/memory.current": 10 * GB,
                "job/memory.stat": f"active_file {GB}\ninactive_file {2 * GB}",
            },
            9,
        ),
        (
            {
                "membership": "4:memory:/job\n0::/",
                "memory/job/memory.limit_in_bytes": 8 * GB,
                "memory/job/memory.usage_in_bytes": 3 * GB,
                "memory/job/memory.stat": f"inactive_file 0\ntotal_inactive_file {GB}",
            },
            6,
        ),
    ],
)
def test_available_memory_respects_cgroup_limit_and_excludes_page_cache(write_cgroups, files, expected_gigabytes):
    write_cgroups(files)
    assert host_limits.get_available_memory_bytes() == expected_gigabytes * GB


def test_private_ray_has_only_cpus_of_affinity_mask(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0}, raising=False)
    with ray_session():
        assert ray.cluster_resources()["CPU"] == 1
