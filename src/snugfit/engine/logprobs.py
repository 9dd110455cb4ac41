"""The log probabilities of tokens, under the raw logits: before any penalty or temperature."""

from typing import NamedTuple

import torch
from torch import Tensor


class Logprob(NamedTuple):
    logprob: float
    rank: int  # 1 for the likeliest token
    top_logprobs: list[tuple[int, float]]

    @classmethod
    def from_scores(cls, scores: list[float], num_alternatives: int) -> "Logprob":
        """`scores` is a row of `score_tokens`, which may list more alternatives."""
        logprob, rank, *top = scores
        tokens = map(int, top[: len(top) // 2])
        alternatives = list(zip(tokens, top[len(top) // 2 :], strict=True))
        return cls(logprob, int(rank), alternatives[:num_alternatives])


def score_tokens(logits: Tensor, tokens: Tensor, num_alternatives: int) -> Tensor:
    """For each row: its token's log probability and rank, the likeliest tokens, and theirs. All are float64."""
    logprobs = logits.log_softmax(1)
    logprob = logprobs.gather(1, tokens[:, None])
    rank = (logprobs > logprob).sum(1, keepdim=True) + 1
    top_logprobs, top_tokens = logprobs.topk(min(num_alternatives, logits.shape[1]))
    return torch.cat([columns.double() for columns in (logprob, rank, top_tokens, top_logprobs)], 1)


def logprobs_of(logits: Tensor, tokens: list[int], num_alternatives: int) -> list[Logprob]:
    scores = score_tokens(logits, torch.tensor(tokens, dtype=torch.long, device=logits.device), num_alternatives)
    return [Logprob.from_scores(row, num_alternatives) for row in scores.tolist()]
