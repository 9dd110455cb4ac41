"""What this machine has, container limits included."""

import ctypes
import gc
import platform
import re
import resource
import sys
from collections.abc import Sequence
from pathlib import Path

import psutil

from snugfit.errors import InputError

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)(?:([kmgt])(i?b|i?)|(b))?", re.IGNORECASE)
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


def keep_heap_small() -> None:
    """Left alone, glibc comes to keep blocks of up to 32 MiB on a heap that it seldom gives back."""
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, 8 * 2**20)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 32 * 2**20)


def return_freed_memory() -> None:
    gc.collect(1)
    if _GLIBC:
        _GLIBC.malloc_trim(0)


def parse_sizes(value: str | float | Sequence[str | float], flag: str, most: int | None = None) -> list[int]:
    """Commas or spaces separate them. A bare number is GiB; GB is decimal, and GiB and G are binary."""
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    sizes: list[int] = []
    for word in re.split(r"[,\s]+", re.sub(r"\s+(?=[a-z])", "", text.strip(), flags=re.IGNORECASE)):
        if not (match := _SIZE.fullmatch(word)) or (most and len(sizes) == most):
            raise InputError(f"{flag} {text}: give a size such as 7GiB, 900MiB or 1.5, which is in GiB.")
        power = 0 if match[4] else "kmgt".index((match[2] or "g").lower()) + 1
        sizes.append(int(float(match[1]) * (1000 if (match[3] or "").lower() == "b" else 1024) ** power))
    return sizes


def format_size(size: float) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
