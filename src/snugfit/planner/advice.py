"""What follows from a placement: what would fit instead, and a rough speed."""

import math
import os
from collections.abc import Iterator
from dataclasses import replace

from snugfit.config.presets import SCHEMES
from snugfit.planner.budgets import CPU, DISK
from snugfit.planner.cache_sizes import context_lengths
from snugfit.planner.costs import KVCacheSize
from snugfit.planner.device_map import DeviceMap
from snugfit.planner.inventory import VISION_ENCODER
from snugfit.planner.planner import Placement, Planner
from snugfit.utils.machine import cpu_quota, free_disk

# The bytes a second that decoding is assumed to read.
_GPU_BANDWIDTH = 600e9
_CORE_BANDWIDTH = 15e9
_MAX_CPU_BANDWIDTH = 60e9
_DISK_BANDWIDTH = 2e9

_MIN_CONTEXT = 256
_UNLIMITED = 2**50


def ways_to_fit(planner: Planner, failed: Placement) -> Iterator[str]:
    """Suggests changes of one option each. Every suggestion has been planned, and fits."""
    for suggest in (_shorter_context, _fewer_sequences, _fp8_kv_cache, _fewer_bits, _disk_offload, _more_cpu_memory):
        yield from suggest(planner, failed.cache_size)


def _shorter_context(planner: Planner, cache_size: KVCacheSize) -> Iterator[str]:
    min_len = planner.inventory.spec.image_tokens + _MIN_CONTEXT
    if min_len >= cache_size.max_model_len:
        return
    lengths = context_lengths(min_len, cache_size.max_model_len)
    cache_sizes = [replace(cache_size, max_model_len=length) for length in lengths]
    placement = planner.largest(cache_sizes, may_offload=False) or planner.largest(cache_sizes, may_offload=True)
    if placement:
        yield _noting_offload(f"a shorter context: --max-model-len {placement.cache_size.max_model_len}", placement)


def _fewer_sequences(planner: Planner, cache_size: KVCacheSize) -> Iterator[str]:
    counts = range(1, cache_size.num_seqs + 1)
    cache_sizes = [KVCacheSize(cache_size.max_model_len, count, max_running=count) for count in counts]
    placement = planner.largest(cache_sizes, may_offload=True)
    if placement:
        yield _noting_offload(f"fewer sequences at once: --max-num-seqs {placement.cache_size.num_seqs}", placement)


def _fp8_kv_cache(planner: Planner, cache_size: KVCacheSize) -> Iterator[str]:
    config = planner.config
    if config.cache.dtype or planner.inventory.spec.general_reason:
        return
    fp8_config = replace(config, cache=replace(config.cache, dtype="F8_E4M3"))
    placement = replace(planner, config=fp8_config).at(cache_size, may_offload=True)
    if placement.fits:
        yield _noting_offload("an FP8 cache: --kv-cache-dtype fp8", placement)


def _fewer_bits(planner: Planner, cache_size: KVCacheSize) -> Iterator[str]:
    """Suggests each scheme that fits, down to the first that needs no offload."""
    inventory = planner.inventory
    current_bits = max((scheme.bits for scheme in inventory.schemes), default=16)
    for bits in (8, 4, 3, 2):
        if bits >= current_bits:
            continue
        scheme = f"W{bits}A16"
        compressed = replace(planner, inventory=inventory.in_scheme(SCHEMES[scheme]))
        placement = compressed.at(cache_size, may_offload=True)
        if not placement.fits:
            continue
        suggestion = _noting_offload(f"fewer bits: snugfit compress --scheme {scheme}", placement)
        if current_bits == 16 and bits in (4, 8):
            rounded = replace(planner, inventory=inventory.rounded_on_loading(bits)).at(cache_size, may_offload=True)
            if rounded.fits and not rounded.offloaded:
                suggestion += f", or --load-in-{bits}bit"
        yield suggestion
        if not placement.offloaded:
            return


def _disk_offload(planner: Planner, cache_size: KVCacheSize) -> Iterator[str]:
    config = planner.config
    if config.device.disk or not all(budget.cpu for budget in planner.budgets):
        return
    disk = free_disk(config.device.disk_folder) // config.parallel.world_size
    budgets = [replace(budget, disk=disk) for budget in planner.budgets]
    if replace(planner, budgets=budgets).at(cache_size, may_offload=True).fits:
        yield "offload to disk: --disk"


def _more_cpu_memory(planner: Planner, cache_size: KVCacheSize) -> Iterator[str]:
    budgets = [replace(budget, cpu=_UNLIMITED) for budget in planner.budgets]
    placement = replace(planner, budgets=budgets).at(cache_size, may_offload=True)
    if not placement.fits:
        return
    # Ranks get equal parts of --cpu-memory, so the one that needs the most decides.
    max_per_rank = max(rank.usage[CPU].total for rank in placement.ranks)
    needed_gib = max_per_rank * planner.config.parallel.world_size / 2**30
    rounded_gib = math.ceil(needed_gib * 10 + 0.2) / 10  # up to a tenth, with a small margin
    prefix = "offload to " if placement.offloaded else ""
    yield f"{prefix}more CPU memory: --cpu-memory {rounded_gib}"


def _noting_offload(suggestion: str, placement: Placement) -> str:
    return f"{suggestion}, with offload" if placement.offloaded else suggestion


def tokens_per_second(placement: Placement) -> float:
    """The decoding speed of one sequence, if reading the weights is all that takes time."""
    tp_size = placement.config.parallel.tensor_parallel_size
    num_cores = cpu_quota() or os.cpu_count() or 1
    cpu_bandwidth = min(_MAX_CPU_BANDWIDTH, _CORE_BANDWIDTH * num_cores)
    # The ranks of a stage read at the same time, from the same memory and disk. Stages take turns.
    host_bandwidths = {CPU: cpu_bandwidth / tp_size, DISK: _DISK_BANDWIDTH / tp_size}
    seconds = [_seconds_per_token(rank, host_bandwidths) for rank in placement.ranks]
    stage_seconds = [max(seconds[start : start + tp_size]) for start in range(0, len(seconds), tp_size)]
    return 1 / sum(stage_seconds)


def _seconds_per_token(rank: DeviceMap, host_bandwidths: dict[str, float]) -> float:
    seconds = []
    for part, device in rank.devices.items():
        if part == VISION_ENCODER:
            continue
        size = rank.costs.size(part, on_gpu=device not in host_bandwidths)
        seconds.append(size.active / host_bandwidths.get(device, _GPU_BANDWIDTH))
    for index, (num_experts, device) in rank.offloaded_experts.items():
        seconds.append(rank.costs.experts_size(index, num_experts, on_gpu=False).active / host_bandwidths[device])
        seconds.append(-rank.costs.experts_size(index, num_experts, on_gpu=True).active / _GPU_BANDWIDTH)
    return sum(seconds)
