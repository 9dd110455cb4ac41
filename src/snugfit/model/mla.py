"""DeepSeek's attention on the compressed vectors themselves, so that the cache need not hold each head's keys."""

from collections.abc import Callable

import torch
from torch import Tensor, nn


class MLAAttention(nn.Module):
    """Stands in for kv_b_proj, whose two halves it applies to the queries and to the result instead."""

    def __init__(self, expansion: Tensor, key_dim: int, value_dim: int) -> None:
        super().__init__()
        self.to_keys, self.to_values = expansion.unflatten(0, (-1, key_dim + value_dim)).split([key_dim, value_dim], 1)
        self.latent = expansion[:0]

    def forward(self, latent: Tensor) -> Tensor:
        """One head of zeros, to which transformers joins the key's rotary part."""
        self.latent = latent.reshape(-1, 1, latent.shape[-1])
        return latent.new_zeros(*latent.shape[:-1], self.to_keys.shape[1] + self.to_values.shape[1])

    def attend(self, query: Tensor, key: Tensor, attend: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Tensor:
        plain, (latent, self.latent) = self.to_keys.shape[1], (self.latent, self.to_keys[:0])
        query = torch.cat([torch.einsum("thd,hdr->thr", query[..., :plain], self.to_keys), query[..., plain:]], -1)
        mixed = attend(query, torch.cat([latent, key[..., plain:]], -1), latent)
        return torch.einsum("thr,hvr->thv", mixed, self.to_values)
