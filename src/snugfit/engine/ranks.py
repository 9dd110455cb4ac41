"""Starts the ranks that run one model, and makes them fail together while they load it."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import TypeVar

import torch

from snugfit.config.engine_config import EngineConfig
from snugfit.distributed.group import ProcessGroup
from snugfit.distributed.launch import RankInfo, join_torchrun, spawn
from snugfit.planner.budgets import gpus_of_ranks
from snugfit.utils import errors
from snugfit.utils.machine import torchrun_size

T = TypeVar("T")


def start_ranks(model_folder: Path, config: EngineConfig, exit_stack: ExitStack) -> RankInfo:
    """Joins the ranks that torchrun started, or else spawns workers if the config asks for several ranks."""
    world_size = config.parallel.world_size
    tp_size = config.parallel.tensor_parallel_size
    pp_size = config.parallel.pipeline_parallel_size
    if world_size == 1:
        return RankInfo(ProcessGroup())
    if torchrun_size() > 1:
        return join_torchrun(tp_size, pp_size)

    gpus_of_ranks(config.device, torch.cuda.device_count(), world_size)  # refuses missing GPUs before anything starts
    num_threads = torch.get_num_threads()
    worker_args = {"model": model_folder, "config": asdict(config), "threads": num_threads}
    rank_info = spawn("snugfit.engine.worker", worker_args, tp_size, pp_size, exit_stack)
    exit_stack.callback(torch.set_num_threads, num_threads)
    torch.set_num_threads(max(1, num_threads // world_size))
    return rank_info


def all_or_none(group: ProcessGroup, function: Callable[[], T]) -> T:
    """Every rank calls this with a function to run. If that fails on any rank, all of them raise its error."""
    try:
        result = function()
    except Exception as error:
        group.all_gather_object({"type": type(error).__name__, "message": f"Rank {group.rank}: {error}"})
        raise
    for failure in group.all_gather_object(None):
        if failure:
            error_type = getattr(errors, failure["type"], errors.SnugfitError)
            raise error_type(failure["message"])
    return result
