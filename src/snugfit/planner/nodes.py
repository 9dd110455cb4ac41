"""The ranks and the budgets of several machines that are alike."""

from dataclasses import replace

from snugfit.config.engine_config import EngineConfig, ParallelConfig
from snugfit.config.settings import MAX_RANKS
from snugfit.planner.budgets import Budget, stated_budgets
from snugfit.utils.errors import InputError, require_min


def over_nodes(config: EngineConfig, nnodes: int) -> tuple[EngineConfig, list[Budget]]:
    """Gives each GPU of each node a rank. The GPUs of later nodes get names such as node1/cuda:0."""
    require_min(1, nnodes=nnodes)
    gpus_per_node = len(stated_budgets(config.device, ranks=1)[0].gpus)
    if not gpus_per_node:
        raise InputError("--nnodes needs the GPUs of one node, such as --gpu-memory 80,80,80,80.")
    if nnodes * gpus_per_node > MAX_RANKS:
        raise InputError(f"--nnodes {nnodes}: the limit is {MAX_RANKS:,} GPUs in all.")
    parallel = _parallel_config(config.parallel, nnodes, gpus_per_node)

    first_node = stated_budgets(config.device, gpus_per_node)
    budgets = list(first_node)
    for node in range(1, nnodes):
        for budget in first_node:
            gpus = {f"node{node}/{name}": size for name, size in budget.gpus.items()}
            budgets.append(replace(budget, gpus=gpus))
    return replace(config, parallel=parallel), budgets


def _parallel_config(stated: ParallelConfig, nnodes: int, gpus_per_node: int) -> ParallelConfig:
    """By default each node is one stage, since tensor parallelism needs a node's fast links."""
    num_gpus = nnodes * gpus_per_node
    tp_size = stated.tensor_parallel_size
    pp_size = stated.pipeline_parallel_size
    if stated.world_size == 1:
        return ParallelConfig(gpus_per_node, nnodes)
    if pp_size == 1:
        pp_size = num_gpus // tp_size
    elif tp_size == 1:
        tp_size = num_gpus // pp_size
    if tp_size * pp_size != num_gpus:
        raise InputError(f"-tp times -pp must be the {num_gpus} GPUs of {nnodes} nodes with {gpus_per_node} each.")
    return ParallelConfig(tp_size, pp_size)
