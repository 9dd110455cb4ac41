"""Choosing the next token."""

import math
import random
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from snugfit.utils.errors import InputError

_LIKELY_NUCLEUS = 512  # tried first, because sorting a whole vocabulary takes milliseconds


@dataclass(frozen=True)
class SamplingParams:
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    repetition_penalty: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()  # tokens, each with what is added to its logit

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise InputError(f"--temperature must be 0 or more, not {self.temperature}.")
        if not 0 < self.top_p <= 1:
            raise InputError(f"--top-p must be above 0 and at most 1, not {self.top_p}.")
        if not 0 <= self.min_p <= 1:
            raise InputError(f"min_p must be from 0 to 1, not {self.min_p}.")
        if self.top_k < 0:
            raise InputError(f"--top-k must be 0 or more, not {self.top_k}.")
        if not 1e-3 <= self.repetition_penalty <= 1e3:
            raise InputError(f"--repetition-penalty must be from 0.001 to 1000, not {self.repetition_penalty}.")


class Logprob(NamedTuple):
    """Of the model's own distribution, before any penalty or temperature."""

    logprob: float
    rank: int
    top_logprobs: list[tuple[int, float]]


def logprobs_of(logits: Tensor, tokens: list[int], alternatives: int) -> list[Logprob]:
    """A row of logits for each token."""
    scores = []
    for row, token in zip(logits, tokens, strict=True):
        row = row.log_softmax(0)
        values, likeliest = row.topk(min(alternatives, len(row)))
        pairs = list(zip(likeliest.tolist(), values.tolist(), strict=True))
        scores.append(Logprob(float(row[token]), int((row > row[token]).sum()) + 1, pairs))
    return scores


def sample(
    logits: Tensor, seen: list[int], sampling: SamplingParams, rng: random.Random, prompt_tokens: int = 0
) -> int:
    logits = _penalised(logits, seen, sampling, prompt_tokens)
    if sampling.temperature < 1e-5:
        return int(logits.max(0).indices)
    probabilities = ((logits - logits.max()) / sampling.temperature).softmax(0)
    if sampling.min_p:
        probabilities = probabilities.masked_fill_(probabilities < sampling.min_p * probabilities.max(), 0)
        probabilities /= probabilities.sum()
    weights, candidates = _candidates(probabilities, sampling)
    cumulative = weights.cumsum(0, dtype=torch.float64)
    index = torch.searchsorted(cumulative, cumulative[-1] * (1 - rng.random()))
    return int(index if candidates is None else candidates[index])


def _penalised(logits: Tensor, seen: list[int], sampling: SamplingParams, prompt_tokens: int) -> Tensor:
    if (penalty := sampling.repetition_penalty) != 1:
        tokens = torch.tensor([token for token in set(seen) if token >= 0], device=logits.device)
        repeated = logits[tokens]
        logits = logits.index_put((tokens,), torch.where(repeated > 0, repeated / penalty, repeated * penalty))
    changes = list(sampling.logit_bias)
    if sampling.presence_penalty or sampling.frequency_penalty:  # as in OpenAI's API, these count only the answer
        counts = Counter(seen[prompt_tokens:])
        changes += [(token, -sampling.presence_penalty - sampling.frequency_penalty * n) for token, n in counts.items()]
    if not changes:
        return logits
    places, amounts = zip(*changes, strict=True)
    return logits.index_add(0, torch.tensor(places, device=logits.device), logits.new_tensor(amounts))


def _candidates(probabilities: Tensor, sampling: SamplingParams) -> tuple[Tensor, Tensor | None]:
    """The weights of the tokens that top-k and then top-p leave, and those tokens if they are not all."""
    if not sampling.top_k and sampling.top_p == 1:
        return probabilities, None
    weights, tokens = probabilities.topk(min(sampling.top_k or _LIKELY_NUCLEUS, len(probabilities)))
    if not sampling.top_k and weights.sum() < sampling.top_p:
        weights, tokens = probabilities.sort(descending=True)
    wanted = sampling.top_p * (weights.sum() if sampling.top_k else 1.0)
    kept = int((weights.cumsum(0) < wanted).sum()) + 1
    return weights[:kept], tokens[:kept]
