"""What this machine has, container limits included."""

import ctypes
import gc
import os
import platform
import resource
import shutil
import sys
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import psutil

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# The limit's file, and the line of memory.stat that cannot be reclaimed, for cgroup v2 and v1.
_MEMORY_LIMITS = {"memory.max": "anon", "memory.limit_in_bytes": "total_rss"}


def available_memory() -> int:
    available = psutil.virtual_memory().available
    for folder, (name, key) in product(_cgroups("memory"), _MEMORY_LIMITS.items()):
        if (folder / name).exists() and (limit := (folder / name).read_text().strip()).isdigit():
            statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            available = min(available, int(limit) - int(statistics.get(key, 0)))
    return available


def free_disk(path: Path) -> int:
    """The path need not exist yet."""
    path = path.resolve()
    return shutil.disk_usage(next(place for place in (path, *path.parents) if place.exists())).free


def cpu_quota() -> int | None:
    """Cores that the container may use, if it has a limit."""
    quotas = []
    for folder, names in product(_cgroups("cpu"), (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])):
        if (folder / names[0]).exists():
            quota, period = " ".join((folder / name).read_text() for name in names).split()
            quotas += [max(1, int(quota) // int(period))] if quota.isdigit() else []
    return min(quotas, default=None)


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's and all above it. A container's limit is on the root, and a Slurm job's further down."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own, root = Path(path.lstrip("/")), _CGROUPS / (controllers and controller)
            yield from (root / level for level in (own, *own.parents))


def torchrun_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if "MASTER_ADDR" in os.environ else 1


def resident_memory() -> int:
    return psutil.Process().memory_info().rss


def peak_memory() -> int:
    if sys.platform == "linux":  # getrusage would start from the parent process's peak
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def keep_heap_small() -> None:
    """Left alone, glibc comes to keep blocks of up to 32 MiB on a heap that it seldom gives back."""
    # oneDNN would keep compiled code for 1,024 shapes, and each expert's batch has its own. It reads these once.
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "32")
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, 8 * 2**20)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 32 * 2**20)


def return_freed_memory() -> None:
    gc.collect(1)
    if _GLIBC:
        _GLIBC.malloc_trim(0)
