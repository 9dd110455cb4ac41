"""A placement as a `vllm serve` command."""

import math
import shlex

from snugfit.config.constants import MIB
from snugfit.planner.budgets import DISK
from snugfit.planner.planner import Placement

VLLM_GPU_UTILIZATION = 0.95  # it refuses to start if less than its share is free


def can_shard_heads(heads: int, kv_heads: int, ranks: int) -> bool:
    return heads % ranks == 0 and (kv_heads % ranks == 0 or ranks % kv_heads == 0)


def vllm_command(model: str, placement: Placement) -> tuple[str, list[str]]:
    """With the ways in which vLLM will differ from the plan."""
    first = placement.ranks[0].costs
    config, shape, notes = placement.config, first.inventory.spec, []
    gpus = {name: size for rank in placement.ranks for name, size in rank.budget.gpus.items() if rank.usage[name].total}
    tensor, pipeline = config.parallel.tensor_parallel_size, config.parallel.pipeline_parallel_size
    if len(gpus) > config.parallel.world_size:  # it does not spread one process over several
        tensor, pipeline = len(gpus), 1
    if not can_shard_heads(shape.num_heads, shape.num_kv_heads, tensor):
        notes.append(f"vLLM cannot cut {shape.num_heads} heads in {tensor}, so its line uses a pipeline.")
        tensor, pipeline = 1, tensor * pipeline
    if min(gpus.values(), default=0) < 0.9 * max(gpus.values(), default=0):
        notes.append("vLLM gives each GPU an equal part, so the smallest decides whether it fits.")
    if first.inventory.schemes and not config.model.load_in_bits:
        notes.append("This counts memory only. `snugfit inspect` says whether vLLM loads the checkpoint.")
    if config.model.load_in_bits:
        notes.append(f"vLLM has no --load-in-{config.model.load_in_bits}bit. Compress the model first.")
    if any(tier == DISK for rank in placement.ranks for tier in rank.devices.values()):
        notes.append("vLLM does not offload to disk.")
    below = [use for rank in placement.ranks for name, use in rank.usage.items() if name not in rank.budget.gpus]
    # Its cache stays on the GPU, so as much again of the weights must leave.
    offloaded = sum(use.weights + use.cache for use in below) * placement.offloaded
    flags = {
        "--max-model-len": placement.cache_size.max_model_len,
        "--max-num-seqs": config.scheduler.max_num_seqs,
        "--tensor-parallel-size": tensor > 1 and tensor,
        "--pipeline-parallel-size": pipeline > 1 and pipeline,
        "--gpu-memory-utilization": gpus and config.device.gpu_memory_utilization,
        "--cpu-offload-gb": gpus and math.ceil(offloaded / len(gpus) / (1024 * MIB)),
        "--kv-cache-dtype": config.cache.dtype and "fp8",
        "--dtype": {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}.get(config.model.dtype or ""),
    }
    words = ["vllm", "serve", model, *(str(word) for flag, value in flags.items() if value for word in (flag, value))]
    indices = [name.removeprefix("cuda:") for name in gpus]
    skips_some = indices != list(map(str, range(len(indices))))
    return f"CUDA_VISIBLE_DEVICES={','.join(indices)} " * skips_some + shlex.join(words), notes
