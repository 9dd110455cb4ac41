"""A placement as a `vllm serve` command."""

import math
import shlex

from snugfit.checkpoint.header import TORCH_NAMES
from snugfit.config.engine_config import ParallelConfig
from snugfit.planner.device_map import DeviceMap
from snugfit.planner.planner import Placement

VLLM_GPU_UTILIZATION = 0.95  # vLLM refuses to start if less than this fraction of a GPU is free
_HEAD_NODE = "HEAD_NODE_IP"
_MAX_GPUS_OF_A_NODE = 8  # of most machines


def can_shard_heads(heads: int, kv_heads: int, ranks: int) -> bool:
    """Whether vLLM accepts this tensor-parallel size. It only shards evenly."""
    return heads % ranks == 0 and (kv_heads % ranks == 0 or ranks % kv_heads == 0)


def vllm_command(
    model: str, placement: Placement, nnodes: int = 1, revision: str | None = None
) -> tuple[str, list[str]]:
    """Returns a command line for each node, and a note for each way in which vLLM will differ from the plan."""
    spec = placement.ranks[0].costs.inventory.spec
    gpus = _used_gpus(placement.ranks)
    parallel = placement.config.parallel
    if len(gpus) > parallel.world_size:  # vLLM does not spread one process over several GPUs
        parallel = ParallelConfig(tensor_parallel_size=len(gpus))

    notes = []
    tp_size = parallel.tensor_parallel_size
    if not can_shard_heads(spec.num_heads, spec.num_kv_heads, tp_size):
        notes.append(f"vLLM cannot shard {spec.num_heads} heads over {tp_size} ranks, so its line uses a pipeline.")
        parallel = ParallelConfig(pipeline_parallel_size=parallel.world_size)
    notes += _differences(placement, gpus)

    revision_flags = ["--revision", revision] if revision else []
    command = shlex.join(["vllm", "serve", model, *revision_flags, *_flags(placement, parallel, num_gpus=len(gpus))])
    node_gpus = _used_gpus(placement.ranks[: len(placement.ranks) // nnodes])  # all nodes are alike
    indices = [name.removeprefix("cuda:") for name in node_gpus]
    if indices != [str(index) for index in range(len(indices))]:
        command = f"CUDA_VISIBLE_DEVICES={','.join(indices)} {command}"
    if nnodes == 1:
        if len(gpus) > _MAX_GPUS_OF_A_NODE:
            notes.append("The line is for one machine. For several, give one's GPUs and --nnodes.")
        return command, notes
    notes.append(f"Run one line on each node. {_HEAD_NODE} stands for the address of the first, which serves the API.")
    return "\n".join(_on_node(command, nnodes, node_rank) for node_rank in range(nnodes)), notes


def _on_node(command: str, nnodes: int, node_rank: int) -> str:
    """These are the flags of vLLM's multiprocessing backend, which needs no Ray."""
    command += f" --nnodes {nnodes} --node-rank {node_rank} --master-addr {_HEAD_NODE}"
    return f"{command} --headless" if node_rank else command


def _used_gpus(ranks: list[DeviceMap]) -> dict[str, int]:
    """The budget of each GPU that holds anything."""
    gpus = {}
    for rank in ranks:
        for name, size in rank.budget.gpus.items():
            if rank.usage[name].total:
                gpus[name] = size
    return gpus


def _differences(placement: Placement, gpus: dict[str, int]) -> list[str]:
    notes = []
    if gpus and min(gpus.values()) < 0.9 * max(gpus.values()):
        notes.append("vLLM gives each GPU an equal part, so the smallest decides whether it fits.")
    load_in_bits = placement.config.model.load_in_bits
    if load_in_bits:
        notes.append(f"vLLM has no --load-in-{load_in_bits}bit. Compress the model first.")
    elif placement.ranks[0].costs.inventory.schemes:
        notes.append("This counts memory only. `snugfit inspect` says whether vLLM loads the checkpoint.")
    if any(rank.uses_disk for rank in placement.ranks):
        notes.append("vLLM does not offload to disk.")
    if placement.has_offloaded_experts:
        notes.append("The speed is snugfit's. vLLM's --cpu-offload-gb computes offloaded experts on the GPU.")
    return notes


def _flags(placement: Placement, parallel: ParallelConfig, num_gpus: int) -> list[str]:
    config = placement.config
    flags = ["--max-model-len", str(placement.cache_size.max_model_len)]
    flags += ["--max-num-seqs", str(placement.max_num_seqs)]
    if not config.scheduler.auto_batched_tokens:
        flags += ["--max-num-batched-tokens", str(config.scheduler.max_batched_tokens)]
    if parallel.tensor_parallel_size > 1:
        flags += ["--tensor-parallel-size", str(parallel.tensor_parallel_size)]
    if parallel.pipeline_parallel_size > 1:
        flags += ["--pipeline-parallel-size", str(parallel.pipeline_parallel_size)]
    if num_gpus and config.device.gpu_memory_utilization:
        flags += ["--gpu-memory-utilization", str(config.device.gpu_memory_utilization)]
    offloaded = _bytes_to_offload(placement)
    if num_gpus and offloaded:
        flags += ["--cpu-offload-gb", str(math.ceil(offloaded / num_gpus / 2**30))]
    if config.cache.dtype:
        flags += ["--kv-cache-dtype", "fp8"]
    if config.model.dtype:
        flags += ["--dtype", TORCH_NAMES[config.model.dtype]]
    return flags


def _bytes_to_offload(placement: Placement) -> int:
    """vLLM keeps all its KV cache on the GPUs, so it must offload more weights for the cache that the plan offloads."""
    if not placement.offloaded:
        return 0
    total = 0
    for rank in placement.ranks:
        for name, usage in rank.usage.items():
            if name not in rank.budget.gpus:
                total += usage.weights + usage.cache
    return total
