"""What this machine has, container limits included."""

import resource
import sys
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")
# (limit, statistics, the line of the statistics that cannot be reclaimed), for cgroup v2 and v1.
_CGROUP_FILES = [
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
]


def available_memory() -> int:
    available = psutil.virtual_memory().available
    for limit_file, statistics_file, key in _CGROUP_FILES:
        if (_CGROUP / limit_file).exists() and (limit := (_CGROUP / limit_file).read_text().strip()).isdigit():
            statistics = dict(line.split() for line in (_CGROUP / statistics_file).read_text().splitlines())
            available = min(available, int(limit) - int(statistics.get(key, 0)))
    return available


def cpu_quota() -> int | None:
    """Cores that the container may use, if it has a limit."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        if (_CGROUP / names[0]).exists():
            quota, period = " ".join((_CGROUP / name).read_text() for name in names).split()
            return max(1, int(quota) // int(period)) if quota.isdigit() else None
    return None


def resident_memory() -> int:
    return psutil.Process().memory_info().rss


def peak_memory() -> int:
    if sys.platform == "linux":  # getrusage would start from the parent process's peak
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def format_size(size: float) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
