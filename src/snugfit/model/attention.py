"""Attention over many sequences laid end to end, plugged into transformers' blocks.

A forward pass is given `sequences=`, which says where each sequence lies and where its keys are kept.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from snugfit.kernels.interface import AttentionSettings, Kernels, LayerCache, Step
from snugfit.kernels.reference import causal_attention

IMPLEMENTATION = "snugfit"
RoundCache = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class Sequences(Protocol):
    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, settings: AttentionSettings) -> Tensor: ...


@dataclass(frozen=True)
class WholeSequences:
    """Each is computed in one pass, so nothing is cached."""

    lengths: list[int]
    round_cache: RoundCache | None = None

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, settings: AttentionSettings) -> Tensor:
        if self.round_cache:
            key, value = self.round_cache(key, value)
        parts = zip(*(x.split(self.lengths) for x in (query, key, value)), strict=True)
        return torch.cat([causal_attention(q, k, v, settings) for q, k, v in parts])


@dataclass(frozen=True)
class PagedSequences:
    kernels: Kernels
    caches: list[LayerCache]
    step: Step

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, settings: AttentionSettings) -> Tensor:
        return self.kernels.attend(query, key, value, settings, self.caches[layer], self.step)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    sequences: Sequences,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    settings = AttentionSettings(query.shape[1], scaling, sliding_window, softcap)
    query, key, value = (x[0].transpose(0, 1) for x in (query, key, value))
    layer: Any = module.layer_idx
    narrow = value.shape[-1]  # DeepSeek's values are narrower than its keys
    if narrow < key.shape[-1]:
        value = nn.functional.pad(value, (0, key.shape[-1] - narrow))
    return sequences.attend(layer, query, key, value, settings)[None, ..., :narrow], None


AttentionInterface.register(IMPLEMENTATION, _attention)
