"""The norms, activation and RoPE between a block's matmuls, each in one launch. They round where transformers does."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugfit.config.constants import PAGE_SIZE
from snugfit.kernels.interface import BatchMetadata, KVCache
from snugfit.kernels.sublayers import Norm
from snugfit.utils.units import ceil_div

_SILU_BLOCK = 1024


@triton.jit
def _rounded_product(a, b, dtype: tl.constexpr):
    return (a.to(tl.float32) * b.to(tl.float32)).to(dtype).to(tl.float32)


@triton.jit
def add_rms_norm_kernel(x, added, total, out, weight, epsilon, multiplier, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    dtype: tl.constexpr = out.dtype.element_ty
    column = tl.arange(0, BLOCK)
    offsets = tl.program_id(0) * WIDTH + column
    mask = column < WIDTH
    row = tl.load(x + offsets, mask, 0.0).to(tl.float32)
    weights = tl.load(weight + column, mask, 0.0)
    if added is not None:
        row += tl.load(added + offsets, mask, 0.0).to(tl.float32) * multiplier
        row = row.to(dtype).to(tl.float32)
        tl.store(total + offsets, row, mask)
    inverse_rms = tl.rsqrt(tl.sum(row * row) / WIDTH + epsilon)
    tl.store(out + offsets, _rounded_product(row, inverse_rms, dtype) * weights, mask)


@triton.jit
def silu_and_mul_kernel(gate_up, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pointers = gate_up + 2 * row * WIDTH + column
    mask = column < WIDTH
    gate = tl.load(pointers, mask, 0.0).to(tl.float32)
    up = tl.load(pointers + WIDTH, mask, 0.0)
    tl.store(out + row * WIDTH + column, _rounded_product(gate, tl.sigmoid(gate), up.dtype) * up, mask)


@triton.jit
def _norm_and_rope(head, weight, epsilon, cos, sin, DIM: tl.constexpr, ROTARY_DIM: tl.constexpr, BLOCK_D: tl.constexpr):
    """Loads one head, applies its RMS norm if `weight` is given, and rotates its first ROTARY_DIM elements."""
    dtype: tl.constexpr = head.dtype.element_ty
    HALF: tl.constexpr = ROTARY_DIM // 2
    d = tl.arange(0, BLOCK_D)
    is_first_half = d < HALF
    paired_d = tl.where(is_first_half, d + HALF, d - HALF)
    x = tl.load(head + d, d < DIM, 0.0).to(tl.float32)
    paired = tl.load(head + paired_d, d < ROTARY_DIM, 0.0).to(tl.float32)
    if weight is not None:
        inverse_rms = tl.rsqrt(tl.sum(x * x) / DIM + epsilon)
        x = _rounded_product(x, inverse_rms, dtype)
        x = _rounded_product(x, tl.load(weight + d, d < DIM, 0.0), dtype)
        paired = _rounded_product(paired, inverse_rms, dtype)
        paired = _rounded_product(paired, tl.load(weight + paired_d, d < ROTARY_DIM, 0.0), dtype)
    rotated_half = tl.where(is_first_half, -paired, paired)
    sin_term = _rounded_product(rotated_half, tl.load(sin + d, d < ROTARY_DIM, 0.0), dtype)
    cos_term = _rounded_product(x, tl.load(cos + d, d < ROTARY_DIM, 1.0), dtype)
    return cos_term + sin_term


@triton.jit(do_not_specialize=["pages"])
def rope_and_cache_kernel(
    qkv,
    out,
    keys,
    values,
    slot_mapping,
    pages,
    cos,
    sin,
    query_weight,
    query_epsilon,
    key_weight,
    key_epsilon,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """A program takes one query head of one token, or one key head and its value head."""
    token = tl.program_id(0)
    head = tl.program_id(1)
    d = tl.arange(0, BLOCK_D)
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * DIM
    cos += token * ROTARY_DIM
    sin += token * ROTARY_DIM
    if head < HEADS:
        query = _norm_and_rope(source, query_weight, query_epsilon, cos, sin, DIM, ROTARY_DIM, BLOCK_D)
        tl.store(out + (token * HEADS + head) * DIM + d, query, d < DIM)
    else:
        slot = tl.load(slot_mapping + token)
        value = tl.load(source + KV_HEADS * DIM + d, d < DIM)
        page = (head - HEADS) * pages + slot // PAGE_SIZE
        key = _norm_and_rope(source, key_weight, key_epsilon, cos, sin, DIM, ROTARY_DIM, BLOCK_D)
        tl.store(keys + (page * DIM + d) * PAGE_SIZE + slot % PAGE_SIZE, key, d < DIM)
        tl.store(values + (page * PAGE_SIZE + slot % PAGE_SIZE) * PADDED_DIM + d, value, d < DIM)


def add_rms_norm(x: Tensor, norm: Norm, added: Tensor | None = None, multiplier: float = 1.0) -> tuple[Tensor, Tensor]:
    """Returns `x + added * multiplier`, and its RMS norm."""
    tokens, width = x.shape
    total = x if added is None else torch.empty_like(x)
    out = torch.empty_like(x)
    block = triton.next_power_of_2(width)
    add_rms_norm_kernel[(tokens,)](
        x, added, total, out, norm.weight, norm.epsilon, multiplier, WIDTH=width, BLOCK=block, num_warps=8
    )
    return total, out


def silu_and_mul(gate_up: Tensor) -> Tensor:
    """Returns the SiLU of each row's first half, times its second half."""
    tokens = gate_up.shape[0]
    width = gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, width)
    silu_and_mul_kernel[(tokens, ceil_div(width, _SILU_BLOCK))](gate_up, out, WIDTH=width, BLOCK=_SILU_BLOCK)
    return out


def rope_and_cache(
    qkv: Tensor,
    query_norm: Norm | None,
    key_norm: Norm | None,
    cos: Tensor,
    sin: Tensor,
    cache: KVCache,
    metadata: BatchMetadata,
) -> Tensor:
    """Applies the norms and RoPE, writes the keys and values to the KV cache, and returns the queries."""
    tokens, qkv_width = qkv.shape
    kv_heads, pages, dim, _ = cache.keys.shape
    heads = qkv_width // dim - 2 * kv_heads
    out = qkv.new_empty(tokens, heads, dim)
    rope_and_cache_kernel[(tokens, heads + kv_heads)](
        qkv=qkv,
        out=out,
        keys=cache.keys,
        values=cache.values,
        slot_mapping=metadata.slot_mapping,
        pages=pages,
        cos=cos.contiguous(),
        sin=sin.contiguous(),
        query_weight=query_norm.weight if query_norm else None,
        query_epsilon=query_norm.epsilon if query_norm else 0.0,
        key_weight=key_norm.weight if key_norm else None,
        key_epsilon=key_norm.epsilon if key_norm else 0.0,
        HEADS=heads,
        KV_HEADS=kv_heads,
        DIM=dim,
        ROTARY_DIM=cos.shape[-1],
        PADDED_DIM=cache.values.shape[-1],
        PAGE_SIZE=PAGE_SIZE,
        BLOCK_D=triton.next_power_of_2(dim),
        num_warps=1,
    )
    return out
