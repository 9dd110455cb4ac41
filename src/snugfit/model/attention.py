"""The handlers of transformers' attention calls: on whole sequences, or on a paged KV cache."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.architectures.spec import AttentionSpec
from snugfit.kernels import reference
from snugfit.kernels.cpu.products import attention
from snugfit.kernels.interface import AttentionParams, Kernels, KVCache
from snugfit.model.forward_context import ForwardContext
from snugfit.model.mla import MLAAttention

RoundCache = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def attention_params(spec: AttentionSpec, num_heads: int, sinks: Tensor | None = None) -> AttentionParams:
    float_sinks = None if sinks is None else sinks.float().flatten()
    return AttentionParams(num_heads, spec.scale, spec.window, spec.softcap, spec.chunk, float_sinks)


@dataclass
class Attention(ABC):
    """It reads no mask and no keyword but the sinks: the dry pass has shown that `spec` says all that they do."""

    spec: AttentionSpec
    mla: MLAAttention | None = field(default=None, kw_only=True)

    @abstractmethod
    def attend(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        """The inputs and the result are [tokens, heads, dim]."""

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, *_: Any, s_aux: Any = None, **__: Any) -> Tensor:
        params = attention_params(self.spec, query.shape[1], s_aux)
        query = query[0].transpose(0, 1)
        key = key[0].transpose(0, 1)
        value = value[0].transpose(0, 1)
        if self.mla:
            return self.mla.attend(query, key, value, partial(self.attend, params=params)).contiguous()[None]
        value_dim = value.shape[-1]
        if value_dim < key.shape[-1]:  # the kernels take values as wide as the keys
            value = nn.functional.pad(value, (0, key.shape[-1] - value_dim))
        return self.attend(query, key, value, params)[None, ..., :value_dim].contiguous()


@dataclass
class WholeAttention(Attention):
    """For sequences that are each computed in one pass, and so need no KV cache."""

    lengths: list[int]
    visible: Tensor | None  # the mask of a single sequence in which some tokens see later ones
    round_cache: RoundCache | None  # rounds keys and values as a quantized KV cache would

    def attend(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        if self.round_cache:
            key, value = self.round_cache(key, value)
        if self.visible is not None:
            return reference.causal_attention(query, key, value, params, self.visible)
        queries = query.split(self.lengths)
        keys = key.split(self.lengths)
        values = value.split(self.lengths)
        return torch.cat([attention(q, k, v, params) for q, k, v in zip(queries, keys, values, strict=True)])


@dataclass
class PagedAttention(Attention):
    """With shared KV, `cache` is that of the block that made the keys, and they are written to it again unchanged."""

    block_index: int
    kernels: Kernels
    cache: KVCache
    is_sliding: bool  # whether the cache holds only the sliding-window pages
    context: ForwardContext

    def attend(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        device = self.cache.keys.device
        metadata = self.context.metadata(device, self.is_sliding)
        visible = self.context.two_way_masks.get(self.block_index)
        if visible is not None:
            return reference.paged_attention(query, key, value, params, self.cache, metadata, visible.to(device))
        return self.kernels.attend(query, key, value, params, self.cache, metadata)
