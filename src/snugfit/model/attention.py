"""Attention over packed sequences, plugged into transformers' blocks.

A forward pass is given `sequences=`, which says where each sequence starts and where its keys and values are cached.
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
from snugfit.utils.errors import InputError

RoundCache = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]

# transformers hands every keyword of a forward pass on to the attention function. These do not change its result.
_IGNORED_KEYWORDS = {
    "position_ids",
    "cache_position",
    "use_cache",
    "return_dict",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    # It copies these from any config that has them, even a language model's.
    "vision_feature_layer",
    "vision_feature_select_strategy",
    "vision_aspect_ratio",
}
# These do not change the result as long as they have these values.
_NEUTRAL_VALUES = {"dropout": 0.0, "is_causal": True}


class Sequences(ABC):
    @abstractmethod
    def attend(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        """The inputs and the result are [tokens, heads, dim]."""

    def forward(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        *,
        scaling: float,
        sliding_window: int | None = None,
        softcap: float | None = None,
        **kwargs: Any,
    ) -> Tensor:
        """Has the signature of transformers' attention functions, whose inputs are [1, heads, tokens, dim]."""
        _check_supported(module, mask, kwargs)
        params = AttentionParams(query.shape[1], scaling, sliding_window, softcap)
        query = query[0].transpose(0, 1)
        key = key[0].transpose(0, 1)
        value = value[0].transpose(0, 1)
        mla = module._modules.get("kv_b_proj")
        if isinstance(mla, MLAAttention):
            return mla.attend(query, key, value, partial(self.attend, params=params))[None]
        value_dim = value.shape[-1]
        if value_dim < key.shape[-1]:  # DeepSeek's values are narrower than its keys
            value = nn.functional.pad(value, (0, key.shape[-1] - value_dim))
        return self.attend(query, key, value, params)[None, ..., :value_dim]


@dataclass(frozen=True)
class WholeSequences(Sequences):
    """Sequences that are each computed in one pass, and so need no KV cache."""

    lengths: list[int]
    round_cache: RoundCache | None = None  # rounds keys and values as a quantized KV cache would

    def attend(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        if self.round_cache:
            key, value = self.round_cache(key, value)
        queries = query.split(self.lengths)
        keys = key.split(self.lengths)
        values = value.split(self.lengths)
        return torch.cat([attention(q, k, v, params) for q, k, v in zip(queries, keys, values, strict=True)])


@dataclass(frozen=True)
class PagedSequences(Sequences):
    """The sequences of an engine step, with the paged KV cache of the block that they are given to."""

    kernels: Kernels
    cache: KVCache
    metadata: BatchMetadata

    def attend(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        return self.kernels.attend(query, key, value, params, self.cache, self.metadata)


def _check_supported(module: nn.Module, mask: Tensor | None, kwargs: dict[str, Any]) -> None:
    """The kernels compute causal attention. Dropping a mask or, say, attention sinks would give wrong logits."""
    if mask is not None:
        raise InputError(f"{type(module).__name__} passes an attention mask, which snugfit's attention does not apply.")
    for name, value in kwargs.items():
        if value is None or name in _IGNORED_KEYWORDS:
            continue
        if name in _NEUTRAL_VALUES and value == _NEUTRAL_VALUES[name]:
            continue
        argument = f"{name}={value}" if isinstance(value, int | float) else name
        raise InputError(f"{type(module).__name__} passes {argument}, which snugfit's attention does not support.")
