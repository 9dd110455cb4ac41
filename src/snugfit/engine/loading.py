"""From a model's name and an EngineConfig to a planned, loaded and warm engine."""

import os
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial

import torch

from snugfit.architectures.adapters.opening import unmerged_model
from snugfit.architectures.adapters.unmerged import with_named_adapters
from snugfit.architectures.described import refuse_before_download
from snugfit.architectures.meta_model import MetaModel
from snugfit.checkpoint.reader import Checkpoint
from snugfit.config.engine_config import EngineConfig
from snugfit.config.settings import note_unneeded_flags
from snugfit.distributed.group import ProcessGroup
from snugfit.distributed.launch import RankInfo
from snugfit.engine.core import Engine
from snugfit.engine.driver import Driver, worker_loop
from snugfit.engine.load_warnings import log_paths, warn_about_checkpoint, warn_about_plan
from snugfit.engine.memory_budget import choose_placement, limit_gpu_memory, measure_budget
from snugfit.engine.model_runner import ModelRunner
from snugfit.engine.mtp import MTPRunner
from snugfit.engine.ranks import all_or_none, start_ranks
from snugfit.model.devices import limit_threads_to_quota
from snugfit.planner.budgets import CPU, Budget
from snugfit.planner.counting import built_inventory, with_mtp
from snugfit.planner.mtp import may_want_mtp
from snugfit.planner.planner import Placement, Planner
from snugfit.planner.report import Plan, shortage
from snugfit.planner.slow_paths import CANNOT_REWIND, DRAFT_PREFIX, paths_of
from snugfit.utils.errors import DoesNotFitError
from snugfit.utils.machine import keep_heap_small, return_freed_memory
from snugfit.utils.slow_path_log import SlowPathLog, print_slow_paths_of_worker


@dataclass(frozen=True)
class LoadedEngine:
    engine: Engine
    config: EngineConfig
    plan: Plan
    exit_stack: ExitStack  # stops the workers, and closes files


def load_engine(model: str | os.PathLike[str], config: EngineConfig) -> LoadedEngine:
    """Under torchrun only rank 0 returns. The other ranks run the worker loop until it closes, and then exit."""
    limit_threads_to_quota()
    if config.draft_model:
        refuse_before_download(config.draft_model, must_run=True)
    meta_model = open_meta_model(model)
    with ExitStack() as exit_stack:
        rank_info = start_ranks(meta_model.checkpoint.folder, config, exit_stack)
        runner, plan = load_rank(meta_model, config, rank_info, exit_stack)
        if rank_info.group.rank != 0:
            print_slow_paths_of_worker(rank_info.group.rank)
            worker_loop(runner)
            raise SystemExit(0)

        config = runner.placement.config  # with the limits that the plan chose
        engine = Engine(runner, config, _load_draft(runner, plan, exit_stack))
        engine.warm_up()
        engine.capture_graphs()
        return LoadedEngine(engine, config, plan, exit_stack.pop_all())


def _load_draft(runner: ModelRunner, plan: Plan, exit_stack: ExitStack) -> ModelRunner | None:
    placement = runner.placement.draft
    if not (placement and runner.can_rewind):
        return None
    slow_paths = SlowPathLog(plan.slow_paths, DRAFT_PREFIX)
    name = runner.placement.config.draft_model
    if not name:
        return MTPRunner(runner, placement, exit_stack, slow_paths)
    return ModelRunner(open_meta_model(name), placement, ProcessGroup(), exit_stack, slow_paths)


def open_meta_model(model: str | os.PathLike[str]) -> MetaModel:
    refuse_before_download(model, must_run=True)
    meta_model = unmerged_model(Checkpoint(model))
    meta_model.require_runnable()
    return meta_model


def load_rank(
    meta_model: MetaModel, config: EngineConfig, rank_info: RankInfo, exit_stack: ExitStack
) -> tuple[ModelRunner, Plan]:
    """Plans the memory and loads this rank's shard. Every rank makes the same plan, from the budgets of all."""
    group = rank_info.group
    exit_stack.callback(group.close)
    if config.lora_modules:
        meta_model = all_or_none(group, partial(with_named_adapters, meta_model, config.lora_modules))
    keep_heap_small()
    return_freed_memory()  # that of the dry pass, which would count as resident

    budget = all_or_none(group, lambda: measure_budget(config.device, rank_info))
    budgets = [Budget(**fields) for fields in group.all_gather_object(asdict(budget))]
    draft_inventory = built_inventory(open_meta_model(config.draft_model)) if config.draft_model else None
    inventory = replace(built_inventory(meta_model), draft=draft_inventory)
    if may_want_mtp(config, has_gpu=bool(budgets[0].gpus)):
        inventory = with_mtp(inventory, meta_model)
    planner = Planner.of(inventory, config, budgets)
    placement = choose_placement(planner)
    plan = Plan._of(planner, placement)
    if not placement.fits:
        raise DoesNotFitError(shortage(plan))

    if group.rank == 0:
        note_unneeded_flags(config, has_gpu=bool(budget.gpus), is_quantized=meta_model.is_quantized)
        warn_about_checkpoint(meta_model, config.model)
        warn_about_plan(plan, inventory.spec, config)

    if config.device.gpu_memory or config.device.gpu_memory_utilization:
        limit_gpu_memory(budget, exit_stack)
    first_device = next(iter(budget.gpus), CPU)
    group.connect(torch.device(first_device))
    slow_paths = SlowPathLog(plan.slow_paths)
    for adapter in meta_model.adapters:
        if adapter.runs_apart:
            slow_paths.report(f"The adapter {adapter.name} takes passes of its own: {adapter.runs_apart}.")
    runner = _load_runner(meta_model, placement, rank_info, exit_stack, slow_paths)

    # A rank may have found more as it loaded its blocks.
    for sentences in group.all_gather_object(slow_paths.sentences):
        for sentence in sentences:
            slow_paths.report(sentence)
    runner.can_rewind = all(group.all_gather_object(runner.can_rewind))
    if config.scheduler.num_draft_tokens and not runner.can_rewind:
        slow_paths.report(CANNOT_REWIND)
    unfused = group.all_gather_object([block.index for block in runner.model.blocks if not block.fused])
    plan = replace(plan, paths=paths_of(placement, unfused=[index for indices in unfused for index in indices]))
    if group.rank == 0:
        log_paths(plan)
    return runner, plan


def _load_runner(
    meta_model: MetaModel, placement: Placement, rank_info: RankInfo, exit_stack: ExitStack, slow_paths: SlowPathLog
) -> ModelRunner:
    group = rank_info.group
    if group.rank != 0 or group.world_size == 1:
        return all_or_none(group, lambda: ModelRunner(meta_model, placement, group, exit_stack, slow_paths))
    driver = all_or_none(group, lambda: Driver(meta_model, placement, rank_info, exit_stack, slow_paths))
    exit_stack.callback(driver.stop_workers)  # not sooner: only now do the workers enter their loop
    return driver
