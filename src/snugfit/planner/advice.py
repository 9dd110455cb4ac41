"""What follows from a placement: what would fit instead, and a rough speed."""

import math
import os
from collections.abc import Iterator
from dataclasses import replace

from snugfit.config.presets import SCHEMES
from snugfit.planner.budgets import CPU, DISK
from snugfit.planner.costs import KVCacheSize
from snugfit.planner.device_map import DeviceMap
from snugfit.planner.inventory import VISION_ENCODER
from snugfit.planner.planner import Placement, Planner, context_lengths
from snugfit.utils.machine import cpu_quota, free_disk

# Bytes a second that decoding is assumed to read.
_GPU_SPEED, _CORE_SPEED, _MAX_CPU_SPEED, _DISK_SPEED = 600e9, 15e9, 60e9, 2e9
_MIN_CONTEXT = 256


def ways_to_fit(planner: Planner, failed: Placement) -> Iterator[str]:
    """Each has been planned, and fits."""
    inventory, config, room = planner.inventory, planner.config, failed.cache_size

    def would(advice: str, **changes: object) -> Iterator[str]:
        if (placement := replace(planner, **changes).at(room, may_offload=True)).fits:  # type: ignore[arg-type]
            yield advice + ", with offload" * (placement.offloaded and "offload" not in advice)

    if (least := inventory.spec.image_tokens + _MIN_CONTEXT) < room.max_model_len:
        rooms = [KVCacheSize(length, room.num_seqs) for length in context_lengths(least, room.max_model_len)]
        if shorter := planner.largest(rooms, may_offload=False) or planner.largest(rooms, may_offload=True):
            yield (
                f"a shorter context: --max-model-len {shorter.cache_size.max_model_len}"
                + ", with offload" * shorter.offloaded
            )
    if fewer := planner.largest(
        [KVCacheSize(room.max_model_len, count + 1) for count in range(room.num_seqs)], may_offload=True
    ):
        yield (
            f"fewer sequences at once: --max-num-seqs {fewer.cache_size.num_seqs}" + ", with offload" * fewer.offloaded
        )
    if not config.cache.dtype:
        yield from would(
            "an FP8 cache: --kv-cache-dtype fp8", config=replace(config, cache=replace(config.cache, dtype="F8_E4M3"))
        )
    widest = max((scheme.bits for scheme in inventory.schemes), default=16)
    for bits in (bits for bits in (8, 4, 3, 2) if bits < widest):
        quickly = f", or --load-in-{bits}bit" * (bits > 3 and widest == 16)
        smaller = inventory.in_scheme(SCHEMES[f"W{bits}A16"])
        if found := list(would(f"fewer bits: snugfit compress --scheme W{bits}A16", inventory=smaller)):
            on_loading = replace(planner, inventory=inventory.rounded_on_loading(max(bits, 4))).at(room, True)
            yield found[0] + quickly * (on_loading.fits and not on_loading.offloaded)
            if "offload" not in found[0]:
                break
    if not config.device.disk and all(budget.cpu for budget in planner.budgets):
        disk = free_disk(config.device.disk_folder) // config.parallel.world_size
        yield from would("offload to disk: --disk", budgets=[replace(budget, disk=disk) for budget in planner.budgets])
    roomy = replace(planner, budgets=[replace(budget, cpu=2**50) for budget in planner.budgets]).at(room, True)
    if roomy.fits:
        need = max(rank.usage[CPU].total for rank in roomy.ranks) * config.parallel.world_size / 2**30
        yield f"{'offload to ' * roomy.offloaded}more CPU memory: --cpu-memory {math.ceil(need * 10 + 0.2) / 10}"


def tokens_per_second(placement: Placement) -> float:
    """Of one sequence, if reading the weights is all that takes time."""
    together = placement.config.parallel.tensor_parallel_size
    cpu = min(_MAX_CPU_SPEED, _CORE_SPEED * (cpu_quota() or os.cpu_count() or 1))
    speeds = {CPU: cpu / together, DISK: _DISK_SPEED / together}

    def seconds(rank: DeviceMap) -> float:
        tiers = {part: tier for part, tier in rank.devices.items() if part != VISION_ENCODER}
        return sum(
            rank.costs.size(p, tier not in speeds).active / speeds.get(tier, _GPU_SPEED) for p, tier in tiers.items()
        )

    stages = (placement.ranks[start : start + together] for start in range(0, len(placement.ranks), together))
    return 1 / sum(max(map(seconds, stage)) for stage in stages)
