"""What follows from a placement: what would fit instead, a rough speed, and the same run in vLLM."""

import math
import os
import shlex
from collections.abc import Iterator
from dataclasses import replace

from snugfit.layouts.presets import SCHEMES
from snugfit.machine import cpu_quota, free_disk
from snugfit.placement.budgets import CPU, DISK
from snugfit.placement.costs import Room
from snugfit.placement.inventory import TOWER
from snugfit.placement.limits import MIB
from snugfit.placement.planner import Placement, Planner, context_lengths
from snugfit.placement.seating import Seating

# Bytes a second that decoding is assumed to read.
_GPU_SPEED, _CORE_SPEED, _MOST_CPU_SPEED, _DISK_SPEED = 600e9, 15e9, 60e9, 2e9
_LEAST_CONTEXT = 256
VLLM_SHARE = 0.95  # it refuses to start if less than its share is free


def ways_to_fit(planner: Planner, failed: Placement) -> Iterator[str]:
    """Each has been planned, and fits."""
    inventory, settings, room = planner.inventory, planner.settings, failed.room

    def would(advice: str, **changes: object) -> Iterator[str]:
        if (placement := replace(planner, **changes).at(room, may_offload=True)).fits:  # type: ignore[arg-type]
            yield advice + ", with offload" * (placement.offloaded and "offload" not in advice)

    if (least := inventory.shape.image_tokens + _LEAST_CONTEXT) < room.context:
        rooms = [Room(length, room.contexts) for length in context_lengths(least, room.context)]
        if shorter := planner.largest(rooms, may_offload=False) or planner.largest(rooms, may_offload=True):
            yield f"a shorter context: --max-model-len {shorter.room.context}" + ", with offload" * shorter.offloaded
    if fewer := planner.largest([Room(room.context, count + 1) for count in range(room.contexts)], may_offload=True):
        yield f"fewer sequences at once: --max-num-seqs {fewer.room.contexts}" + ", with offload" * fewer.offloaded
    if not settings.cache_dtype:
        yield from would("an FP8 cache: --kv-cache-dtype fp8", settings=replace(settings, kv_cache_dtype="fp8"))
    widest = max((scheme.bits for scheme in inventory.schemes), default=16)
    for bits in (bits for bits in (8, 4, 3, 2) if bits < widest):
        quickly = f", or --load-in-{bits}bit" * (bits > 3 and widest == 16)
        smaller = inventory.in_scheme(SCHEMES[f"W{bits}A16"])
        if found := list(would(f"fewer bits: snugfit compress --scheme W{bits}A16", inventory=smaller)):
            on_loading = replace(planner, inventory=inventory.rounded_on_loading(max(bits, 4))).at(room, True)
            yield found[0] + quickly * (on_loading.fits and not on_loading.offloaded)
            if "offload" not in found[0]:
                break
    if not settings.disk and all(budget.cpu for budget in planner.budgets):
        disk = free_disk(settings.disk_folder) // settings.ranks
        yield from would("offload to disk: --disk", budgets=[replace(budget, disk=disk) for budget in planner.budgets])
    roomy = replace(planner, budgets=[replace(budget, cpu=2**50) for budget in planner.budgets]).at(room, True)
    if roomy.fits:
        need = max(rank.uses[CPU].total for rank in roomy.ranks) * settings.ranks / 2**30
        yield f"{'offload to ' * roomy.offloaded}more CPU memory: --cpu-memory {math.ceil(need * 10 + 0.2) / 10}"


def tokens_per_second(placement: Placement) -> float:
    """Of one sequence, if reading the weights is all that takes time."""
    together = placement.ranks[0].costs.settings.tensor_parallel_size
    cpu = min(_MOST_CPU_SPEED, _CORE_SPEED * (cpu_quota() or os.cpu_count() or 1))
    speeds = {CPU: cpu / together, DISK: _DISK_SPEED / together}

    def seconds(rank: Seating) -> float:
        tiers = {part: tier for part, tier in rank.tiers.items() if part != TOWER}
        return sum(
            rank.costs.size(p, tier not in speeds).active / speeds.get(tier, _GPU_SPEED) for p, tier in tiers.items()
        )

    stages = (placement.ranks[start : start + together] for start in range(0, len(placement.ranks), together))
    return 1 / sum(max(map(seconds, stage)) for stage in stages)


def vllm_command(model: str, placement: Placement) -> tuple[str, list[str]]:
    """With the ways in which vLLM will differ from the plan."""
    first = placement.ranks[0].costs
    settings, shape, notes = first.settings, first.inventory.shape, []
    gpus = {name: size for rank in placement.ranks for name, size in rank.budget.gpus.items() if rank.uses[name].total}
    tensor, pipeline = settings.tensor_parallel_size, settings.pipeline_parallel_size
    if len(gpus) > settings.ranks:  # it does not spread one process over several
        tensor, pipeline = len(gpus), 1
    if shape.heads % tensor or (shape.kv_heads % tensor and tensor % shape.kv_heads):
        notes.append(f"vLLM cannot cut {shape.heads} heads in {tensor}, so its line uses a pipeline.")
        tensor, pipeline = 1, tensor * pipeline
    if min(gpus.values(), default=0) < 0.9 * max(gpus.values(), default=0):
        notes.append("vLLM gives each GPU an equal part, so the smallest decides whether it fits.")
    if odd := [scheme for scheme in first.inventory.schemes if scheme.bits not in (4, 8)]:
        notes.append(f"vLLM does not load {odd[0]}.")
    if settings.round_to:
        notes.append(f"vLLM has no --load-in-{settings.round_to}bit. Compress the model first.")
    if any(tier == DISK for rank in placement.ranks for tier in rank.tiers.values()):
        notes.append("vLLM does not offload to disk.")
    below = [use for rank in placement.ranks for name, use in rank.uses.items() if name not in rank.budget.gpus]
    # Its cache stays on the GPU, so as much again of the weights must leave.
    offloaded = sum(use.weights + use.cache for use in below) * placement.offloaded
    flags = {
        "--max-model-len": placement.room.context,
        "--max-num-seqs": settings.sequences,
        "--tensor-parallel-size": tensor > 1 and tensor,
        "--pipeline-parallel-size": pipeline > 1 and pipeline,
        "--gpu-memory-utilization": gpus and settings.gpu_memory_utilization,
        "--cpu-offload-gb": gpus and math.ceil(offloaded / len(gpus) / (1024 * MIB)),
        "--kv-cache-dtype": settings.cache_dtype and "fp8",
        "--dtype": {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}.get(settings.compute_dtype or ""),
    }
    words = ["vllm", "serve", model, *(str(word) for flag, value in flags.items() if value for word in (flag, value))]
    indices = [name.removeprefix("cuda:") for name in gpus]
    skips_some = indices != list(map(str, range(len(indices))))
    return f"CUDA_VISIBLE_DEVICES={','.join(indices)} " * skips_some + shlex.join(words), notes
