"""Roughly how long a job takes, scaled from one matrix product on this machine."""

import torch

from snugfit.compression.calibration.experts import TOKENS_PER_COLUMN
from snugfit.compression.calibration_data import TextGenerator
from snugfit.compression.cost import Cost
from snugfit.compression.mixed_precision import SENSITIVITY_TOKENS
from snugfit.kernels.peaks import best_seconds
from snugfit.model.devices import matmul_precision


def expected_seconds(cost: Cost, author: TextGenerator | None) -> float:
    products = per_weight = 0.0
    for parts in cost.blocks:
        experts = sum(part.is_expert for part in parts)
        for part in parts:
            share = cost.top_k / experts if part.is_expert else 1.0
            seen = tokens = cost.tokens * share
            if part.is_expert:
                seen = min(
                    cost.tokens, max(tokens, TOKENS_PER_COLUMN * max(part.read, part.inner) / cost.ranks.world_size)
                )
            products += (
                2 * part.weights * (2 * tokens + 2 * seen * part.is_expert + 2.5 * cost.verification_tokens * share)
            )
            products += 2 * part.weights * SENSITIVITY_TOKENS * share * 3 * bool(cost.job.mixed_precision)
            if part.is_attention:
                products += 4 * part.inner * max(cost.job.lengths, default=0) * (tokens + cost.verification_tokens)
            if cost.method.solves:
                products += seen * (3 * part.read**2 + part.inner**2 + 2 * part.inner * cost.hidden)
                solving = 5 * part.outputs * part.read**2 + 3 * cost.hidden * part.inner**2
                products += (part.read**3 + part.inner**3) / 3 + solving / cost.ranks.world_size
            per_weight += part.weights
    products += 4 * cost.vocabulary * cost.hidden * cost.verification_tokens
    if author:
        active = sum(
            p.weights * (cost.top_k / len(parts) if p.is_expert else 1) for parts in cost.blocks for p in parts
        )
        products += 2 * (active + cost.vocabulary * cost.hidden) * cost.tokens * max(1, 16 / author.batch_size)
    # Reading, the scale search and packing cost as much as this many operations a weight.
    overhead = (9000 if cost.method.solves else 4000) * (1 if cost.on_cpu else 30)
    return 5 + (products + overhead * per_weight) / (0.45 * _operations_a_second(cost.ranks.device))


def _operations_a_second(device: torch.device) -> float:
    side = 1024 if device.type == "cpu" else 8192
    matrix = torch.ones(side, side, device=device)
    with matmul_precision(device, fast=True):
        return 2 * side**3 / best_seconds(lambda: matrix @ matrix, device, 0.1)
