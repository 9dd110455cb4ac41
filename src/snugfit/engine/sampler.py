"""Choosing the next token."""

import math
import random
from dataclasses import dataclass

import torch
from torch import Tensor

from snugfit.errors import InputError

_LIKELY_NUCLEUS = 512  # tried first, because sorting a whole vocabulary takes milliseconds


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    repetition_penalty: float = 1.0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise InputError(f"--temperature must be 0 or more, not {self.temperature}.")
        if not 0 < self.top_p <= 1:
            raise InputError(f"--top-p must be above 0 and at most 1, not {self.top_p}.")
        if self.top_k < 0:
            raise InputError(f"--top-k must be 0 or more, not {self.top_k}.")
        if not 0 < self.repetition_penalty < math.inf:
            raise InputError(f"--repetition-penalty must be above 0, not {self.repetition_penalty}.")


def sample(logits: Tensor, seen: list[int], sampling: Sampling, chance: random.Random) -> int:
    if (penalty := sampling.repetition_penalty) != 1:
        tokens = torch.tensor([token for token in set(seen) if token >= 0], device=logits.device)
        repeated = logits[tokens]
        logits = logits.index_put((tokens,), torch.where(repeated > 0, repeated / penalty, repeated * penalty))
    if sampling.temperature < 1e-5:
        return int(logits.max(0).indices)
    weights, candidates = _candidates((logits / sampling.temperature).softmax(0), sampling)
    cumulative = weights.cumsum(0, dtype=torch.float64)
    index = torch.searchsorted(cumulative, cumulative[-1] * (1 - chance.random()))
    return int(index if candidates is None else candidates[index])


def _candidates(probabilities: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor | None]:
    """The weights of the tokens that top-k and then top-p leave, and those tokens if they are not all."""
    if not sampling.top_k and sampling.top_p == 1:
        return probabilities, None
    weights, tokens = probabilities.topk(min(sampling.top_k or _LIKELY_NUCLEUS, len(probabilities)))
    if not sampling.top_k and weights.sum() < sampling.top_p:
        weights, tokens = probabilities.sort(descending=True)
    wanted = sampling.top_p * (weights.sum() if sampling.top_k else 1.0)
    kept = int((weights.cumsum(0) < wanted).sum()) + 1
    return weights[:kept], tokens[:kept]
