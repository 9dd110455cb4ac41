"""What this machine has, container limits included."""

import ctypes
import gc
import os
import platform
import resource
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
# The parameters of mallopt, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3

_CGROUPS = Path("/sys/fs/cgroup")
_PROCESS_CGROUPS = Path("/proc/self/cgroup")
# The limit's file, and the line of memory.stat that cannot be reclaimed, for cgroup v2 and v1.
_MEMORY_LIMITS = {"memory.max": "anon", "memory.limit_in_bytes": "total_rss"}


def available_memory() -> int:
    """The bytes that this process can still get, from the machine and within every cgroup limit."""
    available = psutil.virtual_memory().available
    for folder in _cgroups("memory"):
        for limit_file, used_key in _MEMORY_LIMITS.items():
            if not (folder / limit_file).exists():
                continue
            limit = (folder / limit_file).read_text().strip()
            if limit.isdigit():  # it is "max" where there is none
                statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                used = int(statistics.get(used_key, 0))
                available = min(available, int(limit) - used)
    return available


def free_disk(path: Path) -> int:
    """The free bytes of the disk that `path` is on. The path need not exist yet."""
    path = path.resolve()
    existing = next(folder for folder in (path, *path.parents) if folder.exists())
    return shutil.disk_usage(existing).free


def cpu_quota() -> int | None:
    """The cores that the container may use, if it has a limit."""
    quotas = []
    for folder in _cgroups("cpu"):
        if (folder / "cpu.max").exists():  # cgroup v2
            quota, period = (folder / "cpu.max").read_text().split()
        elif (folder / "cpu.cfs_quota_us").exists():  # cgroup v1
            quota = (folder / "cpu.cfs_quota_us").read_text().strip()
            period = (folder / "cpu.cfs_period_us").read_text().strip()
        else:
            continue
        if quota.isdigit():  # it is "max" or -1 where there is none
            quotas.append(max(1, int(quota) // int(period)))
    return min(quotas, default=None)


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of all above it.

    A container's limit is on the root, and a Slurm job's further down.
    """
    if not _PROCESS_CGROUPS.exists():
        return
    for line in _PROCESS_CGROUPS.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:  # cgroup v2 has one tree for all controllers
            root = _CGROUPS
        elif controller in controllers.split(","):
            root = _CGROUPS / controller
        else:
            continue
        cgroup = Path(path.lstrip("/"))
        for level in (cgroup, *cgroup.parents):
            yield root / level


def torchrun_size() -> int:
    """The world size under torchrun, and otherwise 1."""
    return int(os.environ.get("WORLD_SIZE", 1)) if "MASTER_ADDR" in os.environ else 1


def resident_memory() -> int:
    return psutil.Process().memory_info().rss


def peak_memory() -> int:
    if sys.platform == "linux":  # getrusage would start from the parent process's peak
        status = Path("/proc/self/status").read_text()
        peak_kib = status.split("VmHWM:")[1].split()[0]
        return int(peak_kib) * 1024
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
