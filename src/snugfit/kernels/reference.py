"""Plain torch on any device: the path that faster kernels are tested against."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, scaled_dot_product_attention

from snugfit.kernels.interface import PAGE, AttentionSettings, Kernels, LayerCache, Step
from snugfit.weights import DenseWeight, Weight

_CPU_CHUNK, _GPU_CHUNK = 2**21, 2**26  # weights dequantized at a time
_QUERY_CHUNK = 512


class Linear(nn.Module):
    """Keeps the weight as it is stored, and dequantizes a few rows at a time."""

    def __init__(self, weight: Weight, bias: Tensor | None) -> None:
        super().__init__()
        self.stored = weight
        self.bias = bias

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(self.stored, DenseWeight) and self.stored.values.dtype == x.dtype:
            return linear(x, self.stored.values, self.bias)
        chunks = self.stored.row_chunks(_CPU_CHUNK if x.is_cpu else _GPU_CHUNK)
        out = torch.cat([linear(x, rows.dequantize(x.dtype)) for rows in chunks], -1)
        return out if self.bias is None else out.add_(self.bias)


def causal_attention(query: Tensor, key: Tensor, value: Tensor, settings: AttentionSettings) -> Tensor:
    """One sequence, as [tokens, heads, dim]. The queries are its last tokens."""
    query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
    queries, keys = query.shape[2], key.shape[2]
    if settings.softcap is None and queries in (1, keys) and keys <= (settings.window or keys):
        sharing = query.shape[1] // key.shape[1]  # with enable_gqa, float32 on CUDA would build every score at once
        key, value = key.repeat_interleave(sharing, 1), value.repeat_interleave(sharing, 1)
        out = scaled_dot_product_attention(query, key, value, is_causal=queries > 1, scale=settings.scale)
        return out[0].transpose(0, 1)
    parts, end = [], keys - queries
    for chunk in query.split(_QUERY_CHUNK, 2):
        end += chunk.shape[2]
        positions = torch.arange(end - chunk.shape[2], end, device=query.device)[None]
        parts.append(_masked_attention(chunk, key[:, :, :end], value[:, :, :end], positions, settings))
    return torch.cat(parts, 2)[0].transpose(0, 1)


def _decode_together(
    query: Tensor, keys: Tensor, values: Tensor, settings: AttentionSettings, positions: Tensor
) -> Tensor:
    """One token of each sequence over its padded pages, so that a GPU is not launched once a sequence."""
    keys, values = (x.flatten(1, 2).transpose(1, 2).to(query.dtype) for x in (keys, values))
    unwritten = torch.arange(keys.shape[2], device=keys.device) > positions[:, None]
    values.masked_fill_(unwritten[:, None, :, None], 0)
    return _masked_attention(query[:, :, None], keys, values, positions[:, None], settings)[:, :, 0]


def _masked_attention(
    query: Tensor, key: Tensor, value: Tensor, positions: Tensor, settings: AttentionSettings
) -> Tensor:
    """All are [sequences, heads, tokens, dim]. `positions` [sequences, tokens] are the queries'."""
    distance = positions[:, None, None, :, None] - torch.arange(key.shape[2], device=key.device)
    hidden = (distance < 0) | (distance >= (settings.window or key.shape[2]))
    shared = query.float().unflatten(1, (key.shape[1], -1))
    scores = torch.einsum("shgqd,shkd->shgqk", shared, key.float()).mul_(settings.scale)
    if settings.softcap is not None:
        scores = scores.div_(settings.softcap).tanh_() * settings.softcap
    weights = scores.masked_fill_(hidden, -torch.inf).softmax(-1).to(value.dtype)
    return torch.einsum("shgqk,shkd->shgqd", weights, value).flatten(1, 2)


class ReferenceKernels(Kernels):
    name = "reference"

    def __init__(self, dtype: torch.dtype) -> None:
        self.cache_dtype = dtype

    def linear(self, weight: Weight, bias: Tensor | None) -> nn.Module:
        return Linear(weight, bias)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, settings: AttentionSettings, cache: LayerCache, step: Step
    ) -> Tensor:
        keys, values = cache.keys.permute(1, 3, 0, 2), cache.values.permute(1, 2, 0, 3)[..., : value.shape[-1]]
        keys[step.slots // PAGE, step.slots % PAGE] = key.to(keys.dtype)
        values[step.slots // PAGE, step.slots % PAGE] = value.to(values.dtype)
        if len(query) == len(step.spans) > 1 and step.table.numel() * keys[0].numel() <= _GPU_CHUNK:
            return _decode_together(query, keys[step.table], values[step.table], settings, step.positions)
        queries = query.split([span.end - span.start for span in step.spans])
        out = []
        for span, own, pages in zip(step.spans, queries, step.table, strict=True):
            seen = (x[pages[: len(span.pages)]].flatten(0, 1)[: span.end].to(query.dtype) for x in (keys, values))
            out.append(causal_attention(own, next(seen), next(seen), settings))
        return torch.cat(out)
