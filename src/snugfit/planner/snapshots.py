"""How many snapshots prefix caching should have, for a model with sliding windows or state."""

from dataclasses import replace

from snugfit.config.constants import MIB, SNAPSHOTS_PER_CHAT
from snugfit.config.engine_config import DEFAULT_NUM_SEQS
from snugfit.planner.device_map import DeviceMap
from snugfit.planner.obstacles import long_rope_obstacle

_SPARE_SNAPSHOTS = 2  # for prefixes that chats share
# Snapshots are cheap while all of them take no more than the larger of these.
_CHEAP_FRACTION = 0.05  # of the weights
_CHEAP_BYTES = 4 * MIB


def wanted_snapshots(ranks: list[DeviceMap]) -> int:
    """A server wants them for as many chats as it runs at once. A program gets that many only if they are cheap."""
    costs = ranks[0].costs
    config = costs.config
    if not (config.cache.enable_prefix_caching and costs.needs_snapshots):
        return 0
    if long_rope_obstacle(costs.inventory.spec, costs.cache_size.max_model_len):
        return 0
    num_chats = costs.max_num_seqs
    if config.scheduler.auto_num_seqs:  # those of hundreds of chats would leave no memory for the KV cache
        num_chats = min(num_chats, DEFAULT_NUM_SEQS)
    max_count = SNAPSHOTS_PER_CHAT * num_chats + _SPARE_SNAPSHOTS
    if config.serving:
        return max_count

    min_count = SNAPSHOTS_PER_CHAT * costs.cache_size.num_seqs
    if not costs.inventory.spec.general_reason:  # there, each is a copy of the whole cache
        min_count += _SPARE_SNAPSHOTS
    weights = sum(usage.weights for rank in ranks for usage in rank.usage.values())
    cheap_bytes = max(_CHEAP_BYTES, int(_CHEAP_FRACTION * weights))
    snapshot_bytes = sum(_cache_bytes(rank, 1) - _cache_bytes(rank, 0) for rank in ranks)
    return min(max_count, max(min_count, cheap_bytes // max(1, snapshot_bytes)))


def with_snapshots(rank: DeviceMap, count: int) -> DeviceMap:
    return rank.with_cache_size(replace(rank.costs.cache_size, num_snapshots=count))


def _cache_bytes(rank: DeviceMap, num_snapshots: int) -> int:
    return sum(usage.cache for usage in with_snapshots(rank, num_snapshots).usage.values())
