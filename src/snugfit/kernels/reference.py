"""Plain torch on any device: the path that faster kernels are tested against."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, scaled_dot_product_attention

from snugfit.config.constants import PAGE_SIZE, chunk_elements, pages_for
from snugfit.kernels.interface import AttentionParams, BatchMetadata, Kernels, KVCache
from snugfit.weights import DenseWeight, Weight

_FLOAT8 = torch.float8_e4m3fn


class Linear(nn.Module):
    """Keeps the weight as it is stored, and dequantizes a few rows at a time."""

    def __init__(self, weight: Weight, bias: Tensor | None) -> None:
        super().__init__()
        self.stored = weight
        self.bias = bias

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(self.stored, DenseWeight) and self.stored.values.dtype == x.dtype:
            return linear(x, self.stored.values, self.bias)
        out = torch.cat(list(map(partial(linear, x), self._chunks(x))), -1)
        return out if self.bias is None else out.add_(self.bias)

    def _chunks(self, x: Tensor) -> Iterator[Tensor]:
        elements = chunk_elements(not x.is_cpu)
        if not isinstance(self.stored, DenseWeight) or x.requires_grad:
            return (rows.dequantize(x.dtype) for rows in self.stored.row_chunks(elements))
        # All share one buffer, small enough for the heap: fresh pages would cost more than the conversion.
        parts = [rows.values for rows in self.stored.row_chunks(elements // 2)]
        buffer = x.new_empty(parts[0].shape)
        return (buffer[: len(part)].copy_(part) for part in parts)


def causal_attention(query: Tensor, key: Tensor, value: Tensor, settings: AttentionParams) -> Tensor:
    """One whole sequence, as [tokens, heads, dim]."""
    if settings.softcap is not None or len(key) > (settings.window or len(key)):
        return _in_chunks(query, key, value, settings)
    query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
    sharing = query.shape[1] // key.shape[1]  # with enable_gqa, float32 on CUDA would build every score at once
    key, value = key.repeat_interleave(sharing, 1), value.repeat_interleave(sharing, 1)
    return scaled_dot_product_attention(query, key, value, is_causal=True, scale=settings.scale)[0].transpose(0, 1)


def _by_page(cache: KVCache, value_dim: int) -> tuple[Tensor, Tensor]:
    """All keys and values, as [pages, PAGE, heads, dim]."""
    return cache.keys.permute(1, 3, 0, 2), cache.values.permute(1, 2, 0, 3)[..., :value_dim]


def store(key: Tensor, value: Tensor, cache: KVCache, step: BatchMetadata) -> None:
    places = step.slot_mapping // PAGE_SIZE, step.slot_mapping % PAGE_SIZE
    for own, new, scale in zip(_by_page(cache, value.shape[-1]), (key, value), cache.scales, strict=True):
        if own.dtype == _FLOAT8:
            new = (new / scale).clamp_(-torch.finfo(_FLOAT8).max, torch.finfo(_FLOAT8).max)
        own[places] = new.to(own.dtype)


def paged_attention(
    query: Tensor, key: Tensor, value: Tensor, settings: AttentionParams, cache: KVCache, step: BatchMetadata
) -> Tensor:
    store(key, value, cache, step)
    return attend_to_cache(query, value.shape[-1], settings, cache, step)


def attend_to_cache(
    query: Tensor, value_dim: int, settings: AttentionParams, cache: KVCache, step: BatchMetadata
) -> Tensor:
    stores = _by_page(cache, value_dim)

    def gathered(pages: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = (
            own[pages].to(query.dtype, memory_format=torch.contiguous_format).flatten(-4, -3) for own in stores
        )
        return (keys, values) if cache.scales == (1, 1) else (keys.mul_(cache.scales[0]), values.mul_(cache.scales[1]))

    padded = step.page_table.numel() * max(stores[0][0].numel(), PAGE_SIZE * settings.heads)
    if len(query) == len(step.spans) > 1 and padded <= chunk_elements(not query.is_cpu) // 2:
        return _decode_together(query, *gathered(step.page_table), settings, step.positions)
    out = []
    for span, own, pages in zip(
        step.spans, query.split([s.end - s.start for s in step.spans]), step.page_table, strict=True
    ):
        first = max(0, span.start + 1 - (settings.window or span.end)) // PAGE_SIZE
        keys, values = (x[: span.end - first * PAGE_SIZE] for x in gathered(pages[first : pages_for(span.end)]))
        out.append(_in_chunks(own, keys, values, settings))
    return torch.cat(out)


def _in_chunks(query: Tensor, key: Tensor, value: Tensor, settings: AttentionParams) -> Tensor:
    """The queries are the last tokens. Only so many are taken at a time that their scores stay small."""
    query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
    parts, end = [], key.shape[2] - query.shape[2]
    key = key.float()
    for chunk in query.split(max(1, chunk_elements(not query.is_cpu) // (query.shape[1] * key.shape[2])), 2):
        first = max(0, end + 1 - (settings.window or key.shape[2]))
        positions = torch.arange(end - first, end - first + chunk.shape[2], device=query.device)[None]
        end += chunk.shape[2]
        parts.append(_masked_attention(chunk, key[:, :, first:end], value[:, :, first:end], positions, settings))
    return torch.cat(parts, 2)[0].transpose(0, 1)


def _decode_together(
    query: Tensor, keys: Tensor, values: Tensor, settings: AttentionParams, positions: Tensor
) -> Tensor:
    """One token of each sequence over its padded pages, so that a GPU is not launched once a sequence."""
    keys, values = keys.transpose(1, 2), values.transpose(1, 2)
    unwritten = torch.arange(keys.shape[2], device=keys.device) > positions[:, None]
    values.masked_fill_(unwritten[:, None, :, None], 0)
    return _masked_attention(query[:, :, None], keys, values, positions[:, None], settings)[:, :, 0]


def _masked_attention(
    query: Tensor, key: Tensor, value: Tensor, positions: Tensor, settings: AttentionParams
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

    def pack(self, weight: Weight) -> Weight:
        is_wide = isinstance(weight, DenseWeight) and weight.values.itemsize >= self.cache_dtype.itemsize
        return DenseWeight(weight.dequantize(self.cache_dtype)) if is_wide else weight

    def linear(self, weight: Weight, bias: Tensor | None) -> nn.Module:
        return Linear(weight, bias)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, settings: AttentionParams, cache: KVCache, step: BatchMetadata
    ) -> Tensor:
        return paged_attention(query, key, value, settings, cache, step)
