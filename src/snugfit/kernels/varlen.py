"""Prefill through torch's flash attention.

Its block table needs pages of 256 tokens, with keys that are not transposed. So the keys and values are gathered.
"""

import inspect

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import pad

from snugfit.config.constants import PAGE_SIZE, chunk_elements
from snugfit.kernels.interface import AttentionParams, BatchMetadata, KVCache
from snugfit.kernels.reference import by_page

_MAX_DIM = 256
_CAUSAL = (-1, 0)  # with fewer queries than keys, the queries are the last
# torch 2.11 has no such keyword, and takes fewer KV heads without it.
_GQA = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


def runs_on(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 0)


def takes(query: Tensor, value_dim: int, params: AttentionParams, cache: KVCache, metadata: BatchMetadata) -> bool:
    """Whether flash attention computes this layer, and the batch's keys are few enough to copy."""
    kv_heads, _, dim, _ = cache.keys.shape
    if params.window or params.chunk or params.softcap or params.sinks is not None:
        return False
    if cache.keys.dtype != query.dtype or dim != value_dim or dim % 8 or dim > _MAX_DIM:
        return False
    return sum(span.end for span in metadata.spans) * kv_heads * dim <= chunk_elements(on_gpu=True)


def attend(query: Tensor, params: AttentionParams, cache: KVCache, metadata: BatchMetadata) -> Tensor:
    """Attention for a batch whose keys and values are in the KV cache already."""
    total = sum(span.end for span in metadata.spans)
    seq_lens = metadata.positions[metadata.query_starts[1:] - 1] + 1
    key_starts = pad(seq_lens.cumsum(0), (1, 0))
    sequences = torch.repeat_interleave(seq_lens, output_size=total)
    positions = torch.arange(total, device=query.device) - key_starts[sequences]
    pages = metadata.page_table[sequences, positions // PAGE_SIZE]
    slots = positions % PAGE_SIZE
    key_pages, value_pages = by_page(cache, query.shape[-1])
    out = varlen_attn(
        query.contiguous(),
        key_pages[pages, slots].contiguous(),
        value_pages[pages, slots].contiguous(),
        cu_seq_q=metadata.query_starts.int(),
        cu_seq_k=key_starts.int(),
        max_q=metadata.max_query_len,
        max_k=metadata.max_seq_len,
        scale=params.scale,
        window_size=_CAUSAL,
        **_GQA,  # type: ignore[arg-type]
    )
    assert isinstance(out, Tensor)
    return out
