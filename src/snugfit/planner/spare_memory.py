"""Gives a server's KV cache the memory that a placement has left."""

from bisect import bisect_left
from dataclasses import replace

from snugfit.config.constants import pages_for
from snugfit.planner.budgets import CPU
from snugfit.planner.device_map import DeviceMap

_MAX_FILL = 0.97  # of a budget. The rest is a margin for what the plan cannot know.
_SHARED_MACHINE_FRACTION = 0.25  # of the CPU memory that is left, where no --cpu-memory says that it is ours


def with_larger_cache(ranks: list[DeviceMap]) -> list[DeviceMap]:
    """Adds as many pages as fit, up to a full context for each sequence that may run. No part moves for them."""
    costs = ranks[0].costs
    size = costs.cache_size
    limits = [_limits(rank) for rank in ranks]

    def with_extra(num_pages: int) -> list[DeviceMap]:
        num_seqs = size.num_seqs
        if costs.sliding_pages:  # a short sequence needs as many of these pages as of the others
            num_seqs = min(costs.max_num_seqs, num_seqs + num_pages // costs.sliding_pages)
        larger = replace(size, num_seqs=num_seqs, total_pages=size.num_pages + num_pages)
        return [rank.with_cache_size(larger) for rank in ranks]

    def is_too_many(num_pages: int) -> bool:
        for rank, limit in zip(with_extra(num_pages), limits, strict=True):
            if any(usage.total > limit[name] for name, usage in rank.usage.items()):
                return True
        return False

    usable_pages = costs.max_num_seqs * pages_for(size.max_model_len)
    counts = range(usable_pages - size.num_pages + 1)
    extra_pages = bisect_left(counts, True, lo=1, key=is_too_many) - 1
    return with_extra(extra_pages) if extra_pages else ranks


def _limits(rank: DeviceMap) -> dict[str, int]:
    """The bytes to which each device may be filled."""
    limits = {}
    for name, usage in rank.usage.items():
        spare = max(0, int(_MAX_FILL * rank.budget.devices[name]) - usage.total)
        if name == CPU and rank.costs.config.device.cpu_memory is None:
            spare = int(_SHARED_MACHINE_FRACTION * spare)
        limits[name] = usage.total + spare
    return limits
