"""Which routed experts leave the GPU that holds the rest of their block."""

from collections.abc import Mapping
from typing import NamedTuple

from snugfit.planner.costs import Costs
from snugfit.utils.units import ceil_div


class OffloadedExperts(NamedTuple):
    """The first of a rank's experts in one block. The others lie with the block."""

    num_experts: int
    device: str  # the CPU or the disk


def forced_experts(costs: Costs, blocks: list[int]) -> dict[int, int]:
    """The experts that --cpu-moe and --n-cpu-moe take from each block. As in llama.cpp, N counts dense blocks too."""
    config = costs.config.device
    forced = [index for index in blocks if config.cpu_moe or index < config.n_cpu_moe]
    return {index: len(costs.experts(index)) for index in forced if costs.experts(index)}


def spread_evenly(num_offloaded: int, experts_by_block: Mapping[int, int]) -> dict[int, int]:
    """Takes the same fraction of each block's experts, so that the GPU has a share to compute while the CPU works."""
    total = sum(experts_by_block.values())
    counts = {}
    num_seen = 0
    num_taken = 0
    for index, num_experts in experts_by_block.items():
        num_seen += num_experts
        count = ceil_div(num_seen * num_offloaded, total) - num_taken
        num_taken += count
        if count:
            counts[index] = count
    return counts
