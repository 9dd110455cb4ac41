"""Plain torch on any device: the path that faster kernels are tested against."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention

from snugfit.config.constants import PAGE_SIZE, chunk_elements, pages_for
from snugfit.kernels.exact import exact_linear
from snugfit.kernels.interface import AttentionParams, BatchMetadata, Kernels, KVCache
from snugfit.weights import DenseWeight, Weight

_FLOAT8 = torch.float8_e4m3fn
_FLOAT8_MAX = torch.finfo(_FLOAT8).max


class ReferenceKernels(Kernels):
    name = "reference"

    def __init__(self, dtype: torch.dtype) -> None:
        self.cache_dtype = dtype

    def pack(self, weight: Weight) -> Weight:
        """Converts a float weight to the compute dtype, unless that would make it larger."""
        if isinstance(weight, DenseWeight) and weight.values.itemsize >= self.cache_dtype.itemsize:
            return DenseWeight(weight.dequantize(self.cache_dtype))
        return weight

    def linear(self, weight: Weight, bias: Tensor | None) -> nn.Module:
        return Linear(weight, bias)

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        params: AttentionParams,
        cache: KVCache,
        metadata: BatchMetadata,
    ) -> Tensor:
        return paged_attention(query, key, value, params, cache, metadata)


class Linear(nn.Module):
    """Keeps the weight as it is stored, and dequantizes a few rows at a time."""

    def __init__(self, weight: Weight, bias: Tensor | None) -> None:
        super().__init__()
        self.stored = weight
        self.bias = bias

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(self.stored, DenseWeight) and self.stored.values.dtype == x.dtype:
            return exact_linear(x, self.stored.values, self.bias)
        # Unlike a loop variable, `map` frees each chunk before the next is made.
        out = torch.cat(list(map(partial(exact_linear, x), self._weight_chunks(x))), -1)
        return out if self.bias is None else out.add_(self.bias)

    def _weight_chunks(self, x: Tensor) -> Iterator[Tensor]:
        """Yields the weight's rows in the dtype of `x`."""
        elements = chunk_elements(on_gpu=not x.is_cpu)
        if not isinstance(self.stored, DenseWeight) or x.requires_grad:
            for rows in self.stored.row_chunks(elements):
                yield rows.dequantize(x.dtype)
            return
        # All chunks reuse one buffer, small enough for the heap: fresh pages would cost more than the conversion.
        chunks = [rows.values for rows in self.stored.row_chunks(elements // 2)]
        buffer = x.new_empty(chunks[0].shape)
        for chunk in chunks:
            yield buffer[: len(chunk)].copy_(chunk)


def causal_attention(
    query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, visible: Tensor | None = None
) -> Tensor:
    """Attention over one whole sequence, without a KV cache. The inputs and the result are [tokens, heads, dim].

    `visible` is bool [queries, n]: which of the sequence's last n keys each query sees, later ones included. For those
    keys it replaces the causal, window and chunk rules.
    """
    if visible is not None:
        _check_visible(visible, len(query), len(key))
    is_causal = visible is None and _first_visible(len(key) - 1, params) == 0
    if not is_causal or params.softcap is not None or params.sinks is not None:
        return _attend_in_chunks(query, key, value, params, len(key), visible)
    # With enable_gqa in place of the repeats, float32 on CUDA would build every score at once.
    queries_per_kv = query.shape[1] // key.shape[1]
    key = _heads_first(key).repeat_interleave(queries_per_kv, 1)
    value = _heads_first(value).repeat_interleave(queries_per_kv, 1)
    out = scaled_dot_product_attention(_heads_first(query), key, value, is_causal=True, scale=params.scale)
    return out[0].transpose(0, 1)


def paged_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    params: AttentionParams,
    cache: KVCache,
    metadata: BatchMetadata,
    visible: Tensor | None = None,
) -> Tensor:
    """Stores the keys and values, then attends. `visible` is as in `causal_attention`, for a batch of one sequence."""
    if visible is not None:
        if len(metadata.spans) != 1:
            raise ValueError(f"a mask of visible keys is for one sequence, not {len(metadata.spans)}")
        _check_visible(visible, len(query), metadata.max_seq_len)
    store(key, value, cache, metadata)
    return attend_to_cache(query, value.shape[-1], params, cache, metadata, visible)


def store(key: Tensor, value: Tensor, cache: KVCache, metadata: BatchMetadata) -> None:
    """Writes the batch's keys and values to their slots in the KV cache."""
    pages = metadata.slot_mapping // PAGE_SIZE
    offsets = metadata.slot_mapping % PAGE_SIZE
    key_pages, value_pages = by_page(cache, value.shape[-1])
    key_scale, value_scale = cache.scales
    key_pages[pages, offsets] = _to_cache_dtype(key, key_pages.dtype, key_scale)
    value_pages[pages, offsets] = _to_cache_dtype(value, value_pages.dtype, value_scale)


def attend_to_cache(
    query: Tensor,
    value_dim: int,
    params: AttentionParams,
    cache: KVCache,
    metadata: BatchMetadata,
    visible: Tensor | None = None,
) -> Tensor:
    """Attention for a batch whose keys and values are in the KV cache already."""
    key_pages, value_pages = by_page(cache, value_dim)

    def gather(pages: Tensor) -> tuple[Tensor, Tensor]:
        keys = key_pages[pages].to(query.dtype, memory_format=torch.contiguous_format).flatten(-4, -3)
        values = value_pages[pages].to(query.dtype, memory_format=torch.contiguous_format).flatten(-4, -3)
        if cache.scales != (1, 1):
            key_scale, value_scale = cache.scales
            keys.mul_(key_scale)
            values.mul_(value_scale)
        return keys, values

    is_batched_decode = len(query) == len(metadata.spans) > 1
    elements_per_page = max(key_pages[0].numel(), PAGE_SIZE * params.heads)  # of keys, or of scores
    padded_elements = metadata.page_table.numel() * elements_per_page
    if is_batched_decode and padded_elements <= chunk_elements(on_gpu=not query.is_cpu) // 2:
        keys, values = gather(metadata.page_table)
        return _decode_batch(query, keys, values, params, metadata.positions)

    outputs = []
    queries = query.split([span.end - span.start for span in metadata.spans])
    for span, seq_query, pages in zip(metadata.spans, queries, metadata.page_table, strict=True):
        first = _first_visible(span.start, params)
        if visible is not None:
            first = min(first, span.end - visible.shape[1])
        first_page = first // PAGE_SIZE
        length = span.end - first_page * PAGE_SIZE
        keys, values = gather(pages[first_page : pages_for(span.end)])
        outputs.append(_attend_in_chunks(seq_query, keys[:length], values[:length], params, span.end, visible))
    return torch.cat(outputs)


def _heads_first(x: Tensor) -> Tensor:
    """Views [tokens, heads, dim] as [1, heads, tokens, dim]."""
    return x.transpose(0, 1)[None]


def by_page(cache: KVCache, value_dim: int) -> tuple[Tensor, Tensor]:
    """Views all keys and values as [pages, PAGE_SIZE, heads, dim]."""
    keys = cache.keys.permute(1, 3, 0, 2)
    values = cache.values.permute(1, 2, 0, 3)[..., :value_dim]
    return keys, values


def _to_cache_dtype(x: Tensor, dtype: torch.dtype, scale: float) -> Tensor:
    if dtype == _FLOAT8:
        x = (x / scale).clamp_(-_FLOAT8_MAX, _FLOAT8_MAX)
    return x.to(dtype)


def _check_visible(visible: Tensor, query_len: int, seq_len: int) -> None:
    rows, columns = visible.shape
    if visible.dtype != torch.bool or rows != query_len or not query_len <= columns <= seq_len:
        raise ValueError(
            f"expected a bool mask of [{query_len}, {query_len} to {seq_len}], not {visible.dtype} [{rows}, {columns}]"
        )


def _first_visible(position: int, params: AttentionParams) -> int:
    """The first position that a query at `position` attends to."""
    first = 0
    if params.chunk:
        first = position - position % params.chunk
    if params.window:
        first = max(first, position + 1 - params.window)
    return first


def _causal_mask(query_positions: Tensor, key_positions: Tensor, params: AttentionParams) -> Tensor:
    """Which keys each query sees, as [queries, keys]."""
    query_positions = query_positions[:, None]
    mask = key_positions <= query_positions
    if params.chunk:
        mask &= key_positions >= query_positions - query_positions % params.chunk
    if params.window:
        mask &= key_positions > query_positions - params.window
    return mask


def _attend_in_chunks(
    query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, seq_len: int, visible: Tensor | None
) -> Tensor:
    """Attention for the last queries and keys of one sequence, a few queries at a time so that scores stay small."""
    query_len, heads, _ = query.shape
    first_query = seq_len - query_len
    first_key = seq_len - len(key)
    chunk_len = max(1, chunk_elements(on_gpu=not query.is_cpu) // (heads * len(key)))
    if visible is not None:
        is_unseen = pad(~visible.any(0), (len(key) - visible.shape[1], 0))
        value = value.masked_fill(is_unseen[:, None, None], 0)  # its page may have been reused
    key = _heads_first(key).float()
    value = _heads_first(value)

    outputs = []
    start = first_query
    for chunk in _heads_first(query).split(chunk_len, 2):
        end = start + chunk.shape[2]
        first = _first_visible(start, params)
        stop = end
        if visible is not None:
            first = min(first, seq_len - visible.shape[1])
            stop = seq_len
        query_positions = torch.arange(start, end, device=query.device)
        mask = _causal_mask(query_positions, torch.arange(first, stop, device=query.device), params)
        if visible is not None:
            mask[:, -visible.shape[1] :] = visible[start - first_query : end - first_query]
        rows = slice(first - first_key, stop - first_key)
        outputs.append(_masked_attention(chunk, key[:, :, rows], value[:, :, rows], mask[None], params))
        start = end
    return torch.cat(outputs, 2)[0].transpose(0, 1)


def _decode_batch(query: Tensor, keys: Tensor, values: Tensor, params: AttentionParams, positions: Tensor) -> Tensor:
    """Attention for one token of each sequence over padded pages, which saves a GPU its launches for each sequence."""
    keys = keys.transpose(1, 2)
    values = values.transpose(1, 2)
    mask = _causal_mask(positions, torch.arange(keys.shape[2], device=keys.device), params)
    values.masked_fill_(~mask[:, None, :, None], 0)  # unwritten slots and reused pages may hold NaN
    return _masked_attention(query[:, :, None], keys, values, mask[:, None], params)[:, :, 0]


def _masked_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, params: AttentionParams) -> Tensor:
    """The inputs are [sequences, heads, tokens, dim]. `mask` [sequences, queries, keys] is true where a key is seen."""
    _, kv_heads, seq_len, _ = key.shape
    grouped_query = query.float().unflatten(1, (kv_heads, -1))
    scores = torch.einsum("shgqd,shkd->shgqk", grouped_query, key.float()).mul_(params.scale)
    if params.softcap is not None:
        scores = scores.div_(params.softcap).tanh_() * params.softcap
    scores.masked_fill_(~mask[:, None, None], -torch.inf)
    if params.sinks is not None:
        sinks = params.sinks.reshape(kv_heads, -1, 1, 1).expand(*scores.shape[:-1], 1)
        scores = torch.cat([scores, sinks], -1)
    probabilities = scores.softmax(-1)[..., :seq_len].to(value.dtype)
    return torch.einsum("shgqk,shkd->shgqd", probabilities, value).flatten(1, 2)
