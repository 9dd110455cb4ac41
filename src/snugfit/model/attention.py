"""Attention over many sequences laid end to end, plugged into transformers' blocks.

A forward pass is given `sequences=`, which says where each sequence lies and where its keys are kept.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.kernels.cpu.products import attention
from snugfit.kernels.interface import AttentionParams, BatchMetadata, Kernels, KVCache
from snugfit.model.mla import MLAAttention

RoundCache = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class Sequences(ABC):
    @abstractmethod
    def attend(self, query: Tensor, key: Tensor, value: Tensor, settings: AttentionParams) -> Tensor:
        """Inputs and result are [tokens, heads, dim]."""

    def forward(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: None,
        *,
        scaling: float,
        sliding_window: int | None = None,
        softcap: float | None = None,
        **_: Any,
    ) -> Tensor:
        """As transformers calls an attention function."""
        settings = AttentionParams(query.shape[1], scaling, sliding_window, softcap)
        query, key, value = (x[0].transpose(0, 1) for x in (query, key, value))
        if isinstance(latent := module._modules.get("kv_b_proj"), MLAAttention):
            return latent.attend(query, key, partial(self.attend, settings=settings))[None]
        narrow = value.shape[-1]  # DeepSeek's values are narrower than its keys
        if narrow < key.shape[-1]:
            value = nn.functional.pad(value, (0, key.shape[-1] - narrow))
        return self.attend(query, key, value, settings)[None, ..., :narrow]


@dataclass(frozen=True)
class WholeSequences(Sequences):
    """Each is computed in one pass, so nothing is cached."""

    lengths: list[int]
    round_cache: RoundCache | None = None

    def attend(self, query: Tensor, key: Tensor, value: Tensor, settings: AttentionParams) -> Tensor:
        if self.round_cache:
            key, value = self.round_cache(key, value)
        parts = zip(*(x.split(self.lengths) for x in (query, key, value)), strict=True)
        return torch.cat([attention(q, k, v, settings) for q, k, v in parts])


@dataclass(frozen=True)
class PagedSequences(Sequences):
    kernels: Kernels
    cache: KVCache  # of the block that it is given to
    step: BatchMetadata

    def attend(self, query: Tensor, key: Tensor, value: Tensor, settings: AttentionParams) -> Tensor:
        return self.kernels.attend(query, key, value, settings, self.cache, self.step)
