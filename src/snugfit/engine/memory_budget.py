"""Measures the memory that a rank may use, places the model within it, and holds torch to it."""

import logging
from contextlib import ExitStack
from dataclasses import replace

import torch

from snugfit.config.constants import CUDA_CONTEXT
from snugfit.config.engine_config import DeviceConfig
from snugfit.distributed.launch import RankInfo
from snugfit.model.devices import free_memory
from snugfit.planner.budgets import Budget, Gpu, budget_of, gpus_of_ranks
from snugfit.planner.planner import Placement, Planner
from snugfit.utils.machine import available_memory, resident_memory
from snugfit.utils.units import format_size

log = logging.getLogger(__name__)


def measure_budget(config: DeviceConfig, rank_info: RankInfo) -> Budget:
    """With several ranks, it also makes the rank's first GPU the current device."""
    local_world_size = rank_info.local_world_size
    gpu_indices = gpus_of_ranks(config, torch.cuda.device_count(), local_world_size)[rank_info.local_rank]
    if gpu_indices and rank_info.group.world_size > 1:
        torch.cuda.set_device(gpu_indices[0])

    gpus = {}
    for index in gpu_indices:
        _, total = torch.cuda.mem_get_info(index)
        free = free_memory(torch.device("cuda", index)) + CUDA_CONTEXT  # the plan counts the context itself
        gpus[index] = Gpu(total, free)

    resident = resident_memory()
    host_memory = available_memory() + resident * local_world_size
    return budget_of(config, gpus, host_memory, local_world_size, resident)


def choose_placement(planner: Planner) -> Placement:
    """A program that calls `load` may hold much memory already. That counts against --cpu-memory only if all fits."""
    placement = planner.best()
    if placement.fits or planner.config.device.cpu_memory is None:
        return placement

    budgets = [replace(budget, resident=0) for budget in planner.budgets]
    placement = replace(planner, budgets=budgets).best()
    if placement.fits:
        resident = format_size(planner.budgets[0].resident)
        log.warning("This process holds %s already. Only what snugfit needs is counted against --cpu-memory.", resident)
    return placement


def limit_gpu_memory(budget: Budget, exit_stack: ExitStack) -> None:
    """Makes torch's allocator free its cached blocks rather than pass the budget."""
    for name, size in budget.gpus.items():
        device = torch.device(name)
        limit = size - CUDA_CONTEXT + torch.cuda.memory_reserved(device)
        _, total = torch.cuda.mem_get_info(device)
        fraction = min(max(limit / total, 0.0), 1.0)
        torch.cuda.set_per_process_memory_fraction(fraction, device)
        exit_stack.callback(torch.cuda.set_per_process_memory_fraction, 1.0, device)
