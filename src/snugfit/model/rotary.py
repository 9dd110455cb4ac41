"""Phi-3's long rope changes every position's angles once a sequence passes a length."""

from typing import Any

import torch
from torch import Tensor, nn

from snugfit.model.skeleton import Skeleton


def switch_length(config: Any) -> int | None:
    rope = config.rope_parameters
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


class RotaryBySequence(nn.Module):
    """transformers switches for the whole batch. This asks it for each sequence, at that sequence's full length."""

    def __init__(self, rotary: nn.Module) -> None:
        super().__init__()
        self.rotary = rotary
        self.sequences: list[tuple[int, int]] = []  # for the coming step: tokens in the step, tokens in all

    def forward(self, hidden: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        counts, lengths = zip(*self.sequences, strict=True)
        angles = [
            self.rotary(hidden, nn.functional.pad(positions, (0, 1), value=length - 1))
            for positions, length in zip(position_ids.split(list(counts), 1), lengths, strict=True)
        ]
        cos, sin = (torch.cat([part[:, :-1] for part in parts], 1) for parts in zip(*angles, strict=True))
        return cos, sin


def frequency_divisors(skeleton: Skeleton) -> Tensor:
    """How much slower than plain rope each pair of a head turns."""
    scaled = type(skeleton.model.get_decoder().rotary_emb)(skeleton.config).inv_freq
    exponents = torch.arange(0, skeleton.head_dim, 2) / skeleton.head_dim
    return skeleton.config.rope_parameters["rope_theta"] ** -exponents / scaled
