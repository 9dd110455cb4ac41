"""From a model's name and the memory options to a planned, loaded and warm engine."""

import logging
import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from typing import TypeVar

import torch

from snugfit.architectures.families import require_known
from snugfit.architectures.meta_model import MetaModel
from snugfit.checkpoint.reader import Checkpoint
from snugfit.checkpoint.record import recorded_failure
from snugfit.config.constants import CUDA_CONTEXT
from snugfit.config.engine_config import (
    EngineConfig,
    ModelConfig,
)
from snugfit.config.settings import note_unneeded_flags
from snugfit.distributed.group import ProcessGroup
from snugfit.distributed.launch import RankInfo, join_torchrun, spawn
from snugfit.engine.core import Engine
from snugfit.engine.driver import Driver, worker_loop
from snugfit.engine.model_runner import ModelRunner
from snugfit.model.devices import free_memory, hold_threads_to_quota
from snugfit.planner.budgets import CPU, DISK, Budget, Gpu, budget_of, gpus_of_ranks
from snugfit.planner.device_map import DeviceMap
from snugfit.planner.inventory import HEAD, built_inventory
from snugfit.planner.planner import Placement, Planner
from snugfit.planner.report import Plan, shortage
from snugfit.planner.slow_paths import slow_paths_of
from snugfit.utils import errors
from snugfit.utils.errors import DoesNotFitError, SnugfitError
from snugfit.utils.machine import available_memory, keep_heap_small, resident_memory, torchrun_size
from snugfit.utils.slow_path_log import SlowPathLog
from snugfit.utils.units import format_size

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class LoadedEngine:
    engine: Engine
    config: EngineConfig
    plan: Plan
    exit_stack: ExitStack  # stops the other ranks, and closes files


def load_engine(model: str | os.PathLike[str], config: EngineConfig) -> LoadedEngine:
    """Under torchrun, ranks other than the first work for it until it ends, and then exit."""
    hold_threads_to_quota()
    meta_model = open_meta_model(model)
    with ExitStack() as exit_stack:
        sizes = config.parallel.tensor_parallel_size, config.parallel.pipeline_parallel_size
        if config.parallel.world_size == 1:
            member = RankInfo(ProcessGroup())
        elif torchrun_size() > 1:
            member = join_torchrun(*sizes)
        else:
            job = {
                "model": meta_model.checkpoint.folder,
                "config": asdict(config),
                "threads": torch.get_num_threads(),
            }
            gpus_of_ranks(
                config.device, torch.cuda.device_count(), config.parallel.world_size
            )  # it refuses before anything starts
            member = spawn("snugfit.engine.worker", job, *sizes, exit_stack)
            exit_stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(max(1, torch.get_num_threads() // config.parallel.world_size))
        decoder, plan = load_rank(meta_model, config, member, exit_stack)
        if member.group.rank:
            worker_loop(decoder)
            raise SystemExit(0)
        draft = _load_draft(config.draft_model, decoder, exit_stack)
        engine = Engine(decoder, config, draft)
        engine.warm_up()
        return LoadedEngine(engine, config, plan, exit_stack.pop_all())


def open_meta_model(model: str | os.PathLike[str]) -> MetaModel:
    require_known(checkpoint := Checkpoint(model))
    return MetaModel(checkpoint)


def load_rank(
    meta_model: MetaModel, config: EngineConfig, member: RankInfo, exit_stack: ExitStack
) -> tuple[ModelRunner, Plan]:
    """Every rank makes the same plan, from the budgets of all."""
    group = member.group
    exit_stack.callback(group.leave)
    keep_heap_small()
    own = _all_or_none(group, lambda: _budget(config, member))
    budgets = [Budget(**budget) for budget in group.all_gather_object(asdict(own))]
    draft = built_inventory(open_meta_model(config.draft_model)) if config.draft_model else None
    planner = Planner.of(replace(built_inventory(meta_model), draft=draft), config, budgets)
    placement = _placement(planner)
    plan = Plan._of(planner, placement)
    if not placement.fits:
        raise DoesNotFitError(shortage(plan))
    if group.rank == 0:
        note_unneeded_flags(config, bool(own.gpus), meta_model.is_quantized)
        _note_checkpoint(meta_model, config.model)
        _note_placement(placement, plan)
    for name, size in own.gpus.items() if config.device.gpu_memory or config.device.gpu_memory_utilization else ():
        _hold_gpu_to(torch.device(name), size, exit_stack)
    group.connect(torch.device(next(iter(own.gpus), CPU)))
    slow_paths = SlowPathLog(plan.slow_paths)
    if group.rank == 0 and config.parallel.world_size > 1:
        return _all_or_none(
            group, lambda: Driver(meta_model, placement, member, exit_stack, slow_paths)
        ).leading(), plan
    return _all_or_none(group, lambda: ModelRunner(meta_model, placement, group, exit_stack, slow_paths)), plan


def _load_draft(name: str | None, target: ModelRunner, exit_stack: ExitStack) -> ModelRunner | None:
    device_map = target.device_map
    costs = device_map.costs.draft
    if not (costs and name):
        return None
    tiers = dict.fromkeys(costs.parts, CPU if device_map.devices[HEAD] == DISK else device_map.devices[HEAD])
    placement = Placement(costs.config, [DeviceMap(costs, device_map.budget, tiers)])
    for sentence in slow_paths_of(placement):
        target.slow_paths.report(f"In the draft model: {sentence}")
    return ModelRunner(open_meta_model(name), placement, ProcessGroup(), exit_stack, target.slow_paths)


def _all_or_none(group: ProcessGroup, work: Callable[[], T]) -> T:
    """If it fails on any rank, all raise that error."""
    try:
        result = work()
    except Exception as error:
        group.all_gather_object([type(error).__name__, f"Rank {group.rank}: {error}"])
        raise
    for name, message in filter(None, group.all_gather_object(None)):
        raise getattr(errors, name, SnugfitError)(message)
    return result


def _budget(config: EngineConfig, member: RankInfo) -> Budget:
    own = gpus_of_ranks(config.device, torch.cuda.device_count(), member.local_count)[member.local_rank]
    if own and config.parallel.world_size > 1:
        torch.cuda.set_device(own[0])
    gpus = {
        index: Gpu(torch.cuda.mem_get_info(index)[1], free_memory(torch.device("cuda", index)) + CUDA_CONTEXT)
        for index in own
    }
    resident = resident_memory()
    return budget_of(
        config.device, gpus, available_memory() + resident * member.local_count, member.local_count, resident
    )


def _placement(planner: Planner) -> Placement:
    """A program that calls `load` may hold much else. That counts against the budget if there is room for it."""
    if (placement := planner.best()).fits or planner.config.device.cpu_memory is None:
        return placement
    alone = replace(planner, budgets=[replace(budget, resident=0) for budget in planner.budgets]).best()
    if alone.fits:
        held = format_size(planner.budgets[0].resident)
        log.warning("This process holds %s already. Only what snugfit needs is counted against --cpu-memory.", held)
    return alone


def _hold_gpu_to(device: torch.device, size: int, exit_stack: ExitStack) -> None:
    """torch then frees the blocks that it has cached, rather than pass the budget."""
    share = (size - CUDA_CONTEXT + torch.cuda.memory_reserved(device)) / torch.cuda.mem_get_info(device)[1]
    torch.cuda.set_per_process_memory_fraction(min(max(share, 0.0), 1.0), device)
    exit_stack.callback(torch.cuda.set_per_process_memory_fraction, 1.0, device)


def _note_checkpoint(meta_model: MetaModel, config: ModelConfig) -> None:
    if failure := recorded_failure(meta_model.checkpoint.folder):
        log.warning("This model failed its verification. %s", failure[0])
    if unknown := meta_model.unknown:
        log.warning("%d stored tensors are not part of the model: %s.", len(unknown), ", ".join(unknown[:5]))
    for problem in meta_model.catalog.problems:
        log.warning("%s snugfit goes by the zero points.", problem)
    if not config.round_activations and any(
        entry.scheme and entry.scheme.activations for entry in meta_model.entries.values()
    ):
        log.warning("The checkpoint's activation scales are not applied. --round-activations applies them.")


def _note_placement(placement: Placement, plan: Plan) -> None:
    costs = placement.ranks[0].costs
    shape, config = costs.inventory.spec, placement.config
    if not config.cache.max_model_len and plan.max_model_len < shape.max_model_len:
        log.warning(
            "Using a context of %s tokens, which fits, of the model's %s.",
            *map("{:,}".format, (plan.max_model_len, shape.max_model_len)),
        )
    if plan.offloaded:
        held = (f"{len(device['blocks'])} on {device['name']}" for device in plan.devices if device["blocks"])
        log.warning("Weights are offloaded. Of %d blocks: %s.", shape.num_layers, ", ".join(held))
    for sentence in plan.slow_paths:
        log.warning("%s", sentence)
