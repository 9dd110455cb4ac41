"""DeepSeek's multi-head latent attention (MLA), computed on the compressed KV so that only that is cached.

transformers expands the compressed KV to a key and a value for each head, with kv_b_proj. Here the key half of that
matrix is applied to the queries instead, and its value half to the output of attention.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.model.adapters.layers import LowRankStack


class MLAAttention(nn.Module):
    """Takes the place of kv_b_proj, and holds its weight. It is never called as a layer."""

    def __init__(
        self, kv_b_weight: Tensor, qk_nope_head_dim: int, v_head_dim: int, adapters: LowRankStack | None = None
    ) -> None:
        super().__init__()
        self.adapters = adapters
        by_head = kv_b_weight.unflatten(0, (-1, qk_nope_head_dim + v_head_dim))
        to_keys, to_values = by_head.split([qk_nope_head_dim, v_head_dim], 1)
        self.to_keys = to_keys.mT.clone(memory_format=torch.contiguous_format)  # [heads, kv_lora_rank, dim]
        self.to_values = to_values.clone(memory_format=torch.contiguous_format)  # [heads, dim, kv_lora_rank]

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, attend: Callable[[Tensor, Tensor, Tensor], Tensor]
    ) -> Tensor:
        """All are [tokens, heads, dim]. `key` and `value` are compressed, and have one head."""
        nope_dim = self.to_keys.shape[2]
        query_nope = query[..., :nope_dim]
        query_rope = query[..., nope_dim:]
        compressed_query = torch.einsum("thd,hrd->thr", query_nope, self.to_keys)
        adapters = self.adapters
        span = adapters.span() if adapters else None
        if adapters and span:
            up = adapters.up[span].unflatten(1, (len(self.to_keys), -1))  # [the adapters' ranks, heads, dim]
            hidden = adapters.masked(torch.einsum("thd,ahd->tha", query_nope, up[..., :nope_dim]), span)
            compressed_query = compressed_query + hidden @ adapters.down[span]

        compressed_output = attend(torch.cat([compressed_query, query_rope], -1), key, value)
        output = torch.einsum("thr,hvr->thv", compressed_output, self.to_values)
        if adapters and span:
            hidden = adapters.masked(compressed_output @ adapters.down[span].T, span)
            output = output + torch.einsum("tha,ahv->thv", hidden, up[..., nope_dim:])
        return output


def keep_kv_compressed(attention: Any) -> None:
    """Makes transformers' attention module hand the compressed KV to its handler, as one head that all attend to."""
    attention.expand_kv = lambda compressed_kv, key_rope: (torch.cat([compressed_kv, key_rope], -1), compressed_kv)
