"""What each process may use: the flags, where they are given, and else what the machine has."""

import logging
import os
import shutil
import subprocess
from dataclasses import dataclass
from typing import NamedTuple

from snugfit.config.constants import MIB
from snugfit.config.engine_config import (
    DeviceConfig,
)
from snugfit.config.settings import MAX_RANKS
from snugfit.utils.errors import InputError
from snugfit.utils.machine import available_memory, free_disk
from snugfit.utils.units import format_size

log = logging.getLogger(__name__)

CPU, DISK = "cpu", "disk"


class Gpu(NamedTuple):
    total: int
    free: int


@dataclass(frozen=True)
class Budget:
    gpus: dict[str, int]
    cpu: int  # 0 keeps everything on the GPUs, and leaves the host uncounted
    disk: int
    resident: int = 0  # what the process holds already, where that is known

    @property
    def devices(self) -> dict[str, int]:
        """Fastest first."""
        return {name: size for name, size in (self.gpus | {CPU: self.cpu, DISK: self.disk}).items() if size}


def stated_budgets(config: DeviceConfig, ranks: int) -> list[Budget]:
    """For each rank. A stated size is believed, since a plan may be for another machine."""
    stated = config.gpu_memory
    gpus = _gpus_here() if stated is None else [Gpu(size, size) for size in stated]
    if stated and config.name.startswith("cuda:"):
        gpus *= min(int(config.name[5:]), MAX_RANKS) + 1
    cpu = available_memory() if config.cpu_memory is None else config.cpu_memory
    return [
        budget_of(config, {index: gpus[index] for index in own}, cpu, ranks)
        for own in gpus_of_ranks(config, len(gpus), ranks)
    ]


def gpus_of_ranks(config: DeviceConfig, present: int, ranks: int) -> list[list[int]]:
    """For the ranks of one machine. A lone process may use every GPU."""
    stated, device = config.gpu_memory, config.name
    usable = list(range(present)) if stated is None else [index for index, size in enumerate(stated) if size]
    if device.startswith("cuda:"):
        if stated is not None and len(stated) > 1:
            raise InputError(f"--device {device} takes one size in --gpu-memory.")
        usable = [int(device[5:])] if stated is None or any(stated) else []
    if (device.startswith("cuda") and not usable) or (usable and usable[-1] >= present):
        flag = f"--device {device}" if device.startswith("cuda") else "--gpu-memory"
        offered = ", ".join([CPU, *(f"cuda:{index}" for index in range(present))])
        raise InputError(f"{flag} asks for a GPU that is not here: this machine and its torch offer {offered}.")
    if device == CPU or not usable:
        return [[] for _ in range(ranks)]
    if len(usable) < ranks:
        raise InputError(
            f"{ranks} ranks need a GPU each, and there are {len(usable)}. --device cpu runs them on the CPU."
        )
    if 1 < ranks < len(usable):
        log.warning("Each rank takes one GPU, so %d of the %d stay unused.", len(usable) - ranks, len(usable))
    return [usable] if ranks == 1 else [[index] for index in usable[:ranks]]


def budget_of(config: DeviceConfig, gpus: dict[int, Gpu], free_cpu: int, ranks: int, resident: int = 0) -> Budget:
    """Of one of the ranks of a machine, which share its memory and disk equally."""
    sizes, stated = {}, config.gpu_memory
    for index, gpu in gpus.items():
        wanted = stated and stated[min(index, len(stated) - 1)]
        free = _within(f"--gpu-memory of cuda:{index}", wanted or None, gpu.free)
        sizes[f"cuda:{index}"] = min(free, int((config.gpu_memory_utilization or 1) * gpu.total))
    cpu = _within("--cpu-memory", config.cpu_memory, free_cpu)
    if not cpu and (config.disk or not sizes):
        raise InputError(f"--cpu-memory 0 leaves nothing to {'read the disk into' if sizes else 'run on'}.")
    return Budget(sizes, cpu // ranks, free_disk(config.disk_folder) // ranks if config.disk else 0, resident)


def _within(flag: str, stated: int | None, free: int) -> int:
    if stated is not None and stated > free:
        log.warning("%s is more than the %s that is free, so that is the budget.", flag, format_size(free))
    return free if stated is None else min(stated, free)


def _gpus_here() -> list[Gpu]:
    """As the driver lists them. Asking torch would take seconds."""
    if not (program := shutil.which("nvidia-smi")):
        return []
    command = [program, "--query-gpu=index,uuid,memory.total,memory.free", "--format=csv,noheader,nounits"]
    try:
        rows = [line.split(", ") for line in subprocess.check_output(command, text=True, timeout=30).splitlines()]
        gpus = {(index, uuid): Gpu(int(total) * MIB, int(free) * MIB) for index, uuid, total, free in rows}
    except (subprocess.SubprocessError, ValueError) as error:
        log.warning("nvidia-smi gave no sizes (%s), so the plan has no GPU. Pass --gpu-memory.", error)
        return []
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return list(gpus.values())
    names = filter(None, map(str.strip, visible.split(",")))
    return [gpu for name in names for (index, uuid), gpu in gpus.items() if name == index or uuid.startswith(name)]
