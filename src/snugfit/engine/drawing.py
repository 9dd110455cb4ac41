"""Draws tokens from rows of logits: temperature, then min-p, top-k and top-p. A GPU is never waited for."""

from typing import NamedTuple

import torch
from torch import Tensor

from snugfit.engine.sampling_params import SamplingParams

_TOP_P_CANDIDATES = 512  # that a CPU tries first, because sorting a whole vocabulary takes it milliseconds


class Filters(NamedTuple):
    """Rows are drawn together only if they have the same, so that no row's token depends on the others."""

    min_p: bool
    top_k: int  # torch orders tied tokens by how many it is asked for
    top_p: bool

    @classmethod
    def of(cls, params: SamplingParams) -> "Filters":
        return cls(params.min_p > 0, params.top_k, params.top_p < 1 and not params.top_k)


def draw_settings(params: SamplingParams, uniform: float) -> tuple[float, ...]:
    """One row of `draw`'s settings. `uniform` is in [0, 1), and a fraction of 0 could select an impossible token."""
    return (params.temperature, params.min_p, params.top_p, 1 - uniform)


def draw(logits: Tensor, settings: Tensor, filters: Filters) -> Tensor:
    """Inverse transform sampling, with random numbers from the host, so that a seed gives one answer on any device."""
    temperature, min_p, top_p, fraction = settings.split(1, dim=1)
    probs = ((logits - logits.amax(1, keepdim=True)) / temperature.float()).softmax(1)
    if filters.min_p:
        probs.masked_fill_(probs < min_p.float() * probs.amax(1, keepdim=True), 0)
        probs /= probs.sum(1, keepdim=True)
    if not (filters.top_k or filters.top_p):
        cumulative = probs.cumsum(1, dtype=torch.float64)
        return _first_reaching(cumulative, cumulative[:, -1:] * fraction)[:, 0]

    if filters.top_k:
        top_probs, top_tokens = probs.topk(min(filters.top_k, probs.shape[1]))
    else:
        top_probs, top_tokens = _nucleus_candidates(probs, top_p)
    cumulative = top_probs.cumsum(1, dtype=torch.float64)
    nucleus_mass = top_p
    if filters.top_k:
        nucleus_mass = top_p * cumulative[:, -1:]
    kept_mass = cumulative.gather(1, _first_reaching(cumulative, nucleus_mass))
    return top_tokens.gather(1, _first_reaching(cumulative, kept_mass * fraction))[:, 0]


def _nucleus_candidates(probs: Tensor, top_p: Tensor) -> tuple[Tensor, Tensor]:
    """The likeliest tokens first, at least as far as the nucleus goes."""
    if probs.is_cpu:
        top_probs, top_tokens = probs.topk(min(_TOP_P_CANDIDATES, probs.shape[1]))
        if (top_probs.sum(1, keepdim=True) >= top_p).all():
            return top_probs, top_tokens
    top_probs, top_tokens = probs.sort(descending=True)
    return top_probs, top_tokens


def _first_reaching(cumulative: Tensor, mass: Tensor) -> Tensor:
    """A row of NaN gets an index too, since the next step may look its token up before the host sees the fault."""
    return torch.searchsorted(cumulative, mass.contiguous()).clamp(max=cumulative.shape[1] - 1)
