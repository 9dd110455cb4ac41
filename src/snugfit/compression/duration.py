"""Roughly how long a job takes: its operations, divided by the speed of one matrix product on this machine."""

import torch

from snugfit.compression.calibration.experts import TOKENS_PER_COLUMN
from snugfit.compression.calibration_data import TextGenerator
from snugfit.compression.workload import SublayerSize, Workload
from snugfit.kernels.peaks import best_seconds
from snugfit.model.devices import matmul_precision

_STARTUP_SECONDS = 5
_EFFICIENCY = 0.45  # the fraction of the measured speed that a run reaches
# Reading, the scale search and packing cost as much as this many operations a weight, on a CPU.
_SOLVING_OVERHEAD = 9000
_ROUNDING_OVERHEAD = 4000
_GPU_OVERHEAD_FACTOR = 30


def expected_seconds(workload: Workload, text_generator: TextGenerator | None) -> float:
    operations = 0.0
    num_weights = 0
    for block in workload.blocks:
        num_experts = len([sublayer for sublayer in block if sublayer.is_expert])
        for sublayer in block:
            routed_fraction = workload.top_k / num_experts if sublayer.is_expert else 1.0
            operations += _sublayer_operations(workload, sublayer, routed_fraction)
            num_weights += sublayer.num_weights
    operations += (
        4 * workload.vocab_size * workload.embedding_size * workload.verification_tokens
    )  # both models' logits
    operations += sum(workload.output_hessian_elements) * max(workload.backward_tokens, default=0)
    if text_generator:
        operations += _generation_operations(workload, text_generator)

    overhead = _SOLVING_OVERHEAD if workload.method.uses_gptq else _ROUNDING_OVERHEAD
    if not workload.on_cpu:
        overhead *= _GPU_OVERHEAD_FACTOR
    operations += overhead * num_weights
    return _STARTUP_SECONDS + operations / (_EFFICIENCY * _operations_per_second(workload.ranks.device))


def _sublayer_operations(workload: Workload, sublayer: SublayerSize, routed_fraction: float) -> float:
    """`routed_fraction` is the fraction of all tokens that pass through the sublayer."""
    routed_tokens = workload.local_tokens * routed_fraction
    calibrated_tokens = routed_tokens
    forward_tokens = 2 * routed_tokens  # in both streams
    if sublayer.is_expert:  # one that gets too few tokens borrows more
        columns = max(sublayer.input_size, sublayer.intermediate_size)
        min_tokens = TOKENS_PER_COLUMN * columns / workload.ranks.world_size
        calibrated_tokens = min(workload.local_tokens, max(routed_tokens, min_tokens))
        forward_tokens += 2 * calibrated_tokens
    forward_tokens += 2.5 * workload.verification_tokens * routed_fraction
    forward_tokens += 3 * sum(workload.backward_tokens) * routed_fraction

    operations = 2 * sublayer.num_weights * forward_tokens
    if sublayer.is_attention:
        seq_len = max(workload.job.lengths, default=0)
        operations += 4 * sublayer.intermediate_size * seq_len * (routed_tokens + workload.verification_tokens)
    if workload.method.uses_gptq:
        operations += _solver_operations(workload, sublayer, calibrated_tokens)
    return operations


def _solver_operations(workload: Workload, sublayer: SublayerSize, tokens: float) -> float:
    input_size = sublayer.input_size
    intermediate_size = sublayer.intermediate_size
    hessians = tokens * (3 * input_size**2 + intermediate_size**2 + 2 * intermediate_size * workload.hidden_size)
    cholesky = 2 * (input_size**3 + intermediate_size**3) / 3
    solving = (3 * sublayer.projected_size + 2 * input_size) * input_size**2
    solving += 3 * workload.hidden_size * intermediate_size**2
    return hessians + cholesky + solving / workload.ranks.world_size


def _generation_operations(workload: Workload, text_generator: TextGenerator) -> float:
    active_weights: float = workload.vocab_size * workload.embedding_size
    for block in workload.blocks:
        for sublayer in block:
            routed_fraction = workload.top_k / len(block) if sublayer.is_expert else 1
            active_weights += sublayer.num_weights * routed_fraction
    slowdown = max(1, 16 / text_generator.batch_size)  # a smaller batch is bound by memory bandwidth
    generated_tokens = workload.local_tokens - sum(workload.ranks.shard(workload.job.data_lengths))
    return 2 * active_weights * generated_tokens * slowdown


def _operations_per_second(device: torch.device) -> float:
    side = 1024 if device.type == "cpu" else 8192
    matrix = torch.ones(side, side, device=device)
    with matmul_precision(device, fast=True):
        return 2 * side**3 / best_seconds(lambda: matrix @ matrix, device, 0.1)
