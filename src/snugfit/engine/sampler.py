"""Samples the next token from its logits: penalties, then temperature, min-p, top-k and top-p."""

import math
import random
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from snugfit.utils.errors import InputError

_MIN_TEMPERATURE = 1e-5  # below this, sampling is greedy
_TOP_P_CANDIDATES = 512  # tried first, because sorting a whole vocabulary takes milliseconds


@dataclass(frozen=True)
class SamplingParams:
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    repetition_penalty: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()  # pairs of a token and what is added to its logit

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
    """A token's log probability under the raw logits, before any penalty or temperature."""

    logprob: float
    rank: int  # 1 for the likeliest token
    top_logprobs: list[tuple[int, float]]


def sample(logits: Tensor, tokens: list[int], params: SamplingParams, rng: random.Random, prompt_len: int = 0) -> int:
    """Draws the token that follows `tokens`, which are a prompt and the answer so far. `logits` is not changed."""
    if params.repetition_penalty != 1:
        logits = _apply_repetition_penalty(logits, tokens, params.repetition_penalty)
    if params.logit_bias or params.presence_penalty or params.frequency_penalty:
        logits = _apply_bias_and_penalties(logits, tokens, prompt_len, params)
    if params.temperature < _MIN_TEMPERATURE:
        return int(logits.max(0).indices)

    probs = ((logits - logits.max()) / params.temperature).softmax(0)
    if params.min_p:
        probs.masked_fill_(probs < params.min_p * probs.max(), 0)
        probs /= probs.sum()
    if not params.top_k and params.top_p == 1:
        return int(_draw_index(probs, rng))
    top_probs, top_tokens = _apply_top_k_top_p(probs, params.top_k, params.top_p)
    return int(top_tokens[_draw_index(top_probs, rng)])


def _apply_repetition_penalty(logits: Tensor, tokens: list[int], penalty: float) -> Tensor:
    """As in transformers, it applies to the tokens of the prompt too."""
    text_tokens = [token for token in set(tokens) if token >= 0]  # image tokens are negative
    indices = torch.tensor(text_tokens, device=logits.device)
    repeated = logits[indices]
    penalized = torch.where(repeated > 0, repeated / penalty, repeated * penalty)
    return logits.index_put((indices,), penalized)


def _apply_bias_and_penalties(logits: Tensor, tokens: list[int], prompt_len: int, params: SamplingParams) -> Tensor:
    """As in OpenAI's API, the presence and frequency penalties count only the tokens of the answer."""
    biases = list(params.logit_bias)
    if params.presence_penalty or params.frequency_penalty:
        for token, count in Counter(tokens[prompt_len:]).items():
            biases.append((token, -params.presence_penalty - params.frequency_penalty * count))
    if not biases:
        return logits
    biased_tokens, amounts = zip(*biases, strict=True)
    indices = torch.tensor(biased_tokens, device=logits.device)
    return logits.index_add(0, indices, logits.new_tensor(amounts))


def _apply_top_k_top_p(probs: Tensor, top_k: int, top_p: float) -> tuple[Tensor, Tensor]:
    """Returns the probabilities and the tokens that top-k and then top-p leave, likeliest first."""
    if top_k:
        top_probs, top_tokens = probs.topk(min(top_k, len(probs)))
        nucleus_mass: Tensor | float = top_p * top_probs.sum()
    else:
        top_probs, top_tokens = probs.topk(min(_TOP_P_CANDIDATES, len(probs)))
        if top_probs.sum() < top_p:
            top_probs, top_tokens = probs.sort(descending=True)
        nucleus_mass = top_p
    num_kept = int((top_probs.cumsum(0) < nucleus_mass).sum()) + 1  # with the token that reaches the mass
    return top_probs[:num_kept], top_tokens[:num_kept]


def _draw_index(probs: Tensor, rng: random.Random) -> Tensor:
    """Draws by inverse transform sampling. The probabilities need not sum to 1."""
    cumulative = probs.cumsum(0, dtype=torch.float64)
    fraction = 1 - rng.random()  # never 0, which could select a token of probability 0
    return torch.searchsorted(cumulative, cumulative[-1] * fraction)


def logprobs_of(logits: Tensor, tokens: list[int], alternatives: int) -> list[Logprob]:
    """Scores each token under its row of `logits`, and lists that row's `alternatives` likeliest tokens."""
    results = []
    for row, token in zip(logits, tokens, strict=True):
        logprobs = row.log_softmax(0)
        logprob = logprobs[token]
        rank = int((logprobs > logprob).sum()) + 1
        top_values, top_tokens = logprobs.topk(min(alternatives, len(logprobs)))
        top_logprobs = list(zip(top_tokens.tolist(), top_values.tolist(), strict=True))
        results.append(Logprob(float(logprob), rank, top_logprobs))
    return results
