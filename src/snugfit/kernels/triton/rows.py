"""What lies between a plain block's matrices, each in one launch. They round where transformers does."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugfit.config.constants import PAGE_SIZE
from snugfit.kernels.interface import BatchMetadata, KVCache, Norm
from snugfit.utils.units import ceil_div

_GATED = 1024  # values a program


@triton.jit
def _times(a, b, dtype: tl.constexpr):
    return (a.to(tl.float32) * b.to(tl.float32)).to(dtype).to(tl.float32)


@triton.jit
def normalize(x, added, total, out, weight, epsilon, multiplier, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    dtype: tl.constexpr = out.dtype.element_ty
    column = tl.arange(0, BLOCK)
    at, is_there = tl.program_id(0) * WIDTH + column, column < WIDTH
    own, weights = tl.load(x + at, is_there, 0.0).to(tl.float32), tl.load(weight + column, is_there, 0.0)
    if added is not None:
        own = (own + tl.load(added + at, is_there, 0.0).to(tl.float32) * multiplier).to(dtype).to(tl.float32)
        tl.store(total + at, own, is_there)
    tl.store(out + at, _times(own, tl.rsqrt(tl.sum(own * own) / WIDTH + epsilon), dtype) * weights, is_there)


@triton.jit
def gate(both, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    own = both + 2 * row * WIDTH + column
    gates, ups = tl.load(own, column < WIDTH, 0.0).to(tl.float32), tl.load(own + WIDTH, column < WIDTH, 0.0)
    tl.store(out + row * WIDTH + column, _times(gates, tl.sigmoid(gates), ups.dtype) * ups, column < WIDTH)


@triton.jit
def _rotated(head, weight, epsilon, cos, sin, DIM: tl.constexpr, TURNED: tl.constexpr, BD: tl.constexpr):
    dtype: tl.constexpr = head.dtype.element_ty
    d = tl.arange(0, BD)
    partner = tl.where(d < TURNED // 2, d + TURNED // 2, d - TURNED // 2)
    own = tl.load(head + d, d < DIM, 0.0).to(tl.float32)
    other = tl.load(head + partner, d < TURNED, 0.0).to(tl.float32)
    if weight is not None:
        factor = tl.rsqrt(tl.sum(own * own) / DIM + epsilon)
        own = _times(_times(own, factor, dtype), tl.load(weight + d, d < DIM, 0.0), dtype)
        other = _times(_times(other, factor, dtype), tl.load(weight + partner, d < TURNED, 0.0), dtype)
    turned = _times(tl.where(d < TURNED // 2, -other, other), tl.load(sin + d, d < TURNED, 0.0), dtype)
    return _times(own, tl.load(cos + d, d < TURNED, 1.0), dtype) + turned


@triton.jit(do_not_specialize=["pages"])
def rotate(
    qkv, out, keys, values, slots, pages, cos, sin, query_weight, query_epsilon, key_weight, key_epsilon,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, TURNED: tl.constexpr, PADDED: tl.constexpr,
    PAGE_SIZE: tl.constexpr, BD: tl.constexpr,
):  # fmt: skip
    token, head, d = tl.program_id(0), tl.program_id(1), tl.arange(0, BD)
    own, cos, sin = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * DIM, cos + token * TURNED, sin + token * TURNED
    if head < HEADS:
        query = _rotated(own, query_weight, query_epsilon, cos, sin, DIM, TURNED, BD)
        tl.store(out + (token * HEADS + head) * DIM + d, query, d < DIM)
    else:
        slot, value = tl.load(slots + token), tl.load(own + KV_HEADS * DIM + d, d < DIM)
        page, key = (
            (head - HEADS) * pages + slot // PAGE_SIZE,
            _rotated(own, key_weight, key_epsilon, cos, sin, DIM, TURNED, BD),
        )
        tl.store(keys + (page * DIM + d) * PAGE_SIZE + slot % PAGE_SIZE, key, d < DIM)
        tl.store(values + (page * PAGE_SIZE + slot % PAGE_SIZE) * PADDED + d, value, d < DIM)


def normalized(x: Tensor, norm: Norm, added: Tensor | None = None, multiplier: float = 1.0) -> tuple[Tensor, Tensor]:
    """x plus `added` times the multiplier, and its RMS norm."""
    total, out, block = (
        x if added is None else torch.empty_like(x),
        torch.empty_like(x),
        triton.next_power_of_2(x.shape[1]),
    )
    normalize[x.shape[0],](x, added, total, out, *norm, multiplier, x.shape[1], block, num_warps=8)
    return total, out


def gated(both: Tensor) -> Tensor:
    """SiLU of each row's first half, times its second."""
    out = both.new_empty(tokens := both.shape[0], width := both.shape[1] // 2)
    gate[tokens, ceil_div(width, _GATED)](both, out, width, _GATED)
    return out


def rotated_queries(
    qkv: Tensor, norms: tuple[Norm | None, ...], cos: Tensor, sin: Tensor, cache: KVCache, step: BatchMetadata
) -> Tensor:
    """Keys and values go into the cache. The norms are those of queries and of keys."""
    tokens, (kv_heads, pages, dim, _) = qkv.shape[0], cache.keys.shape
    out = qkv.new_empty(tokens, heads := qkv.shape[1] // dim - 2 * kv_heads, dim)
    query_norm, key_norm = (norm or (None, 0.0) for norm in norms)
    angles = cos.contiguous(), sin.contiguous()
    sizes = heads, kv_heads, dim, cos.shape[-1], cache.values.shape[-1], PAGE_SIZE, triton.next_power_of_2(dim)
    rotate[tokens, heads + kv_heads](
        qkv,
        out,
        cache.keys,
        cache.values,
        step.slot_mapping,
        pages,
        *angles,
        *query_norm,
        *key_norm,
        *sizes,
        num_warps=1,
    )
    return out
