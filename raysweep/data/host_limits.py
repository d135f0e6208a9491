"""The CPUs and memory that this process may use.

Ray ignores the affinity mask and reads only the root cgroup, so under Slurm or systemd it counts the whole machine.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")


def count_usable_cpus() -> int:
    """Return the size of the affinity mask, or the lowest cgroup CPU quota if that is smaller. At least 1."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for directory, version in _iter_cgroups("cpu"):
        names = ["cpu.max"] if version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with suppress(OSError, ValueError):  # Without a quota, a file is missing or contains "max" or -1.
            quota, period = (int(token) for name in names for token in (directory / name).read_text().split())
            if quota > 0:
                limits.append(quota // period)
    return max(min(limits), 1)


def get_available_memory_bytes() -> int:
    """Return the memory that new processes can allocate without swapping or exceeding a cgroup's limit."""
    limits = [psutil.virtual_memory().available]
    for directory, version in _iter_cgroups("memory"):
        names = ("memory.max", "memory.current") if version == 2 else ("memory.limit_in_bytes", "memory.usage_in_bytes")
        prefix = "" if version == 2 else "total_"
        with suppress(OSError, ValueError):
            limit_bytes, used_bytes = (int((directory / name).read_text()) for name in names)
            statistics = dict(line.split() for line in (directory / "memory.stat").read_text().splitlines())
            # The usage includes the page cache, which the kernel reclaims on demand.
            cached_bytes = sum(int(statistics.get(f"{prefix}{state}_file", 0)) for state in ("active", "inactive"))
            limits.append(limit_bytes - used_bytes + cached_bytes)
    return max(min(limits), 0)


def _iter_cgroups(controller: str) -> Iterator[tuple[Path, int]]:
    """Yield the directory and the cgroup version of this process's cgroup and its ancestors, whose limits all apply."""
    try:
        lines = CGROUP_MEMBERSHIP_FILE.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root, version = (CGROUP_ROOT / controller, 1) if controllers else (CGROUP_ROOT, 2)
            relative_path = Path(path.lstrip("/"))
            yield from ((root / ancestor, version) for ancestor in (relative_path, *relative_path.parents))
