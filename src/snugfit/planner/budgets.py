"""The memory that each rank may use: what the flags state, and otherwise what the machine has."""

import logging
import os
import shutil
import subprocess
from dataclasses import dataclass
from typing import NamedTuple

from snugfit.config.constants import MIB
from snugfit.config.engine_config import DeviceConfig
from snugfit.config.settings import MAX_RANKS
from snugfit.utils.errors import InputError
from snugfit.utils.machine import available_memory, free_disk
from snugfit.utils.units import format_size

log = logging.getLogger(__name__)

CPU = "cpu"
DISK = "disk"


class Gpu(NamedTuple):
    total: int
    free: int


@dataclass(frozen=True)
class Budget:
    """The bytes that one rank may use on each device."""

    gpus: dict[str, int]
    cpu: int  # 0 keeps everything on the GPUs, and leaves the host uncounted
    disk: int
    resident: int = 0  # what the process holds already, where that is known

    @property
    def devices(self) -> dict[str, int]:
        """The devices that have a budget, fastest first."""
        sizes = self.gpus | {CPU: self.cpu, DISK: self.disk}
        return {name: size for name, size in sizes.items() if size}

    @property
    def largest_gpu(self) -> str:
        return max(self.gpus, key=lambda name: self.gpus[name])


def stated_budgets(config: DeviceConfig, ranks: int) -> list[Budget]:
    """A budget for each rank. A stated size is believed, since a plan may be for another machine."""
    if config.gpu_memory is None:
        gpus = _installed_gpus()
    else:
        gpus = [Gpu(total=size, free=size) for size in config.gpu_memory]
    if config.gpu_memory and config.name.startswith("cuda:"):
        # The stated size is that of cuda:N, so the machine is taken to have N + 1 such GPUs.
        gpus *= min(_gpu_index(config.name), MAX_RANKS) + 1
    cpu = available_memory() if config.cpu_memory is None else config.cpu_memory

    budgets = []
    for indices in gpus_of_ranks(config, len(gpus), ranks):
        rank_gpus = {index: gpus[index] for index in indices}
        budgets.append(budget_of(config, rank_gpus, cpu, ranks))
    return budgets


def gpus_of_ranks(config: DeviceConfig, present: int, ranks: int) -> list[list[int]]:
    """The GPU indices of each rank of a machine with `present` GPUs. A single rank may use them all."""
    usable = _usable_gpus(config, present)
    if config.name == CPU or not usable:
        return [[] for _ in range(ranks)]
    if len(usable) < ranks:
        raise InputError(
            f"{ranks} ranks need a GPU each, and there are {len(usable)}. --device cpu runs them on the CPU."
        )
    if ranks == 1:
        return [usable]
    if ranks < len(usable):
        log.warning("Each rank takes one GPU, so %d of the %d stay unused.", len(usable) - ranks, len(usable))
    return [[index] for index in usable[:ranks]]


def budget_of(config: DeviceConfig, gpus: dict[int, Gpu], free_cpu: int, ranks: int, resident: int = 0) -> Budget:
    """The budget of one of a machine's ranks, which get equal parts of its CPU memory and disk."""
    gpu_budgets = {f"cuda:{index}": _gpu_budget(config, index, gpu) for index, gpu in gpus.items()}
    cpu = _limited_to_free("--cpu-memory", config.cpu_memory, free_cpu)
    if not cpu and not gpu_budgets:
        raise InputError("--cpu-memory 0 leaves nothing to run on.")
    if not cpu and config.disk:
        raise InputError("--cpu-memory 0 leaves nothing to read the disk into.")
    disk = free_disk(config.disk_folder) if config.disk else 0
    return Budget(gpus=gpu_budgets, cpu=cpu // ranks, disk=disk // ranks, resident=resident)


def _usable_gpus(config: DeviceConfig, present: int) -> list[int]:
    """The indices of the GPUs that --device and --gpu-memory allow. They must be among those present."""
    stated = config.gpu_memory
    device = config.name
    if device.startswith("cuda:"):
        if stated is not None and len(stated) > 1:
            raise InputError(f"--device {device} takes one size in --gpu-memory.")
        usable = [_gpu_index(device)] if stated is None or any(stated) else []
    elif stated is None:
        usable = list(range(present))
    else:
        usable = [index for index, size in enumerate(stated) if size]

    needs_gpu = device.startswith("cuda")
    if (needs_gpu and not usable) or any(index >= present for index in usable):
        flag = f"--device {device}" if needs_gpu else "--gpu-memory"
        offered = ", ".join([CPU] + [f"cuda:{index}" for index in range(present)])
        raise InputError(f"{flag} asks for a GPU that is not here: this machine and its torch offer {offered}.")
    return usable


def _gpu_index(device: str) -> int:
    return int(device.removeprefix("cuda:"))


def _gpu_budget(config: DeviceConfig, index: int, gpu: Gpu) -> int:
    stated = None
    if config.gpu_memory:
        # With --device cuda:N there is only one size, whatever N is.
        stated = config.gpu_memory[min(index, len(config.gpu_memory) - 1)] or None
    free = _limited_to_free(f"--gpu-memory of cuda:{index}", stated, gpu.free)
    utilization = config.gpu_memory_utilization or 1
    return min(free, int(utilization * gpu.total))


def _limited_to_free(flag: str, stated: int | None, free: int) -> int:
    if stated is None:
        return free
    if stated > free:
        log.warning("%s is more than the %s that is free, so that is the budget.", flag, format_size(free))
    return min(stated, free)


def _installed_gpus() -> list[Gpu]:
    """The GPUs that nvidia-smi lists and CUDA_VISIBLE_DEVICES allows. Asking torch would take seconds."""
    program = shutil.which("nvidia-smi")
    if not program:
        return []
    try:
        gpus = _query_gpus(program)
    except (subprocess.SubprocessError, ValueError) as error:
        log.warning("nvidia-smi gave no sizes (%s), so the plan has no GPU. Pass --gpu-memory.", error)
        return []
    visible_names = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible_names is None:
        return list(gpus.values())

    visible = []
    for name in map(str.strip, visible_names.split(",")):
        if name:
            visible += [gpu for (index, uuid), gpu in gpus.items() if name == index or uuid.startswith(name)]
    return visible


def _query_gpus(program: str) -> dict[tuple[str, str], Gpu]:
    """Each GPU under its index and its UUID."""
    command = [program, "--query-gpu=index,uuid,memory.total,memory.free", "--format=csv,noheader,nounits"]
    gpus = {}
    for line in subprocess.check_output(command, text=True, timeout=30).splitlines():
        index, uuid, total, free = line.split(", ")
        gpus[index, uuid] = Gpu(total=int(total) * MIB, free=int(free) * MIB)
    return gpus
