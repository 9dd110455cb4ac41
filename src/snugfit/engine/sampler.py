"""Choosing the next token."""

import math
import random
from dataclasses import dataclass

import torch
from torch import Tensor

from snugfit.errors import InputError


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise InputError(f"--temperature must be 0 or more, not {self.temperature}.")
        if not 0 < self.top_p <= 1:
            raise InputError(f"--top-p must be above 0 and at most 1, not {self.top_p}.")
        if self.top_k < 0:
            raise InputError(f"--top-k must be 0 or more, not {self.top_k}.")


def sample(logits: Tensor, sampling: Sampling, chance: random.Random) -> int:
    if sampling.temperature < 1e-5:
        return int(logits.max(0).indices)
    tokens = None
    if sampling.top_k or sampling.top_p < 1:
        logits, tokens = logits.topk(min(sampling.top_k or len(logits), len(logits)))
    cumulative = (logits / sampling.temperature).softmax(0).cumsum(0, dtype=torch.float64)
    nucleus = cumulative[torch.searchsorted(cumulative, cumulative[-1] * sampling.top_p)]
    index = torch.searchsorted(cumulative, nucleus * (1 - chance.random()))
    return int(index if tokens is None else tokens[index])
