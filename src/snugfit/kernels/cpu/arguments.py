"""The tensors of a forward pass as the native kernels take them: by address, and so checked first."""

import weakref
from functools import lru_cache

import torch
from torch import Tensor

from snugfit.kernels import _native
from snugfit.kernels.interface import AttentionParams, BatchMetadata, KVCache


def float_rows(x: Tensor, width: int) -> Tensor:
    """Checks a tensor whose address the native code will read, and makes it contiguous."""
    if x.dtype is not torch.float32 or not x.is_cpu or x.shape[-1] != width:
        raise ValueError(f"expected float32 rows of {width} on the CPU, not {x.dtype} {list(x.shape)} on {x.device}")
    return x.contiguous()


def require_floats(x: Tensor, *shape: int) -> None:
    if x.dtype is not torch.float32 or not x.is_cpu or x.shape != shape:
        raise ValueError(f"expected float32 {list(shape)} on the CPU, not {x.dtype} {list(x.shape)} on {x.device}")


def checked_floats(x: Tensor, *shape: int) -> Tensor:
    require_floats(x, *shape)
    return x.contiguous()


def state_addresses(states: list[Tensor], *shape: int) -> list[int]:
    if not all(checked_floats(state, *shape) is state for state in states):
        raise ValueError("a state is updated in place, and so must be contiguous")
    return [state.data_ptr() for state in states]


def is_native_cache(cache: KVCache) -> bool:
    keys = cache.keys
    is_contiguous = keys.is_contiguous() and (cache.is_mla or cache.values.is_contiguous())
    return keys.dtype in (torch.bfloat16, torch.float8_e4m3fn) and keys.is_cpu and is_contiguous


class LayerAttention:
    """One layer's parameters and KV cache, as the native struct."""

    def __init__(self, params: AttentionParams, cache: KVCache) -> None:
        kv_heads, pages, dim, _ = cache.keys.shape
        if params.heads % kv_heads:
            raise ValueError(f"{kv_heads} KV heads cannot serve {params.heads} query heads")
        self.params = params
        self.cache = weakref.ref(cache)  # so that a block does not keep the memory of a cache that was replaced
        mla_rank = cache.values.shape[-1] if cache.is_mla else 0
        value_heads = 0 if cache.is_mla else kv_heads
        self.qkv_width = (params.heads + kv_heads + value_heads) * dim
        self.value_dim = mla_rank or dim
        self.sinks = None if params.sinks is None else float_rows(params.sinks, params.heads)
        key_scale, value_scale = cache.scales
        self.native = _native.Attention(
            params.heads,
            kv_heads,
            dim,
            params.window or 0,
            params.scale,
            params.softcap or 0,
            pages,
            cache.keys.data_ptr(),
            cache.values.data_ptr(),
            params.chunk or 0,
            0 if self.sinks is None else self.sinks.data_ptr(),
            mla_rank,
            cache.keys.dtype is torch.float8_e4m3fn,
            key_scale,
            value_scale,
        )


@lru_cache(maxsize=4)  # every layer asks for one of a few: that of full attention, of a sliding window or of chunks
def native_metadata(metadata: BatchMetadata) -> _native.BatchMetadata:
    return _native.BatchMetadata(
        tokens=len(metadata.positions),
        sequences=len(metadata.spans),
        page_table_width=metadata.page_table.shape[1],
        query_starts=metadata.query_starts.data_ptr(),
        positions=metadata.positions.data_ptr(),
        slot_mapping=metadata.slot_mapping.data_ptr(),
        page_table=metadata.page_table.data_ptr(),
    )
