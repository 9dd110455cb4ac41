"""Activations times a packed weight: for one token on the CUDA cores, and for more on the tensor cores.

M counts tokens, N the weight's rows and K its columns.
"""

from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugfit.kernels.triton.operands import Layout, Operand
from snugfit.kernels.triton.tiles import (
    code_unit,
    column_factors,
    dequantize_tile,
    in_bounds,
    load_qparams,
    load_scales,
    raw_values,
    run_length,
)
from snugfit.utils.units import ceil_div

TARGET_PROGRAMS = 512  # so many keep a large GPU busy
_MAX_SMALL_TILE_TOKENS = 64


@triton.constexpr_function
def _columns_per_thread(layout):
    """The columns of one load: 16 bytes where codes divide a word, and otherwise the fewest whole words."""
    if 32 % layout.bits == 0 and layout.kind != "table":
        return 128 // layout.bits
    return 32 // (layout.bits & -layout.bits)


@triton.jit
def _load_inputs(x, order, k, LAYOUT: tl.constexpr, BLOCK_K: tl.constexpr):
    mask = in_bounds(k, LAYOUT.columns, BLOCK_K)
    columns = tl.load(order + k, mask, 0) if LAYOUT.is_sorted else k
    return tl.load(x + columns, mask, 0.0)


@triton.jit
def _load_adjacent_inputs(x, order, starts, LAYOUT: tl.constexpr, BLOCK_K: tl.constexpr, COUNT: tl.constexpr):
    """Loads COUNT inputs from each of `starts`. In loads of 8, each stays in the thread that has its weights."""
    if COUNT > 8:
        low = _load_adjacent_inputs(x, order, starts, LAYOUT, BLOCK_K, COUNT // 2)
        high = _load_adjacent_inputs(x, order, starts + COUNT // 2, LAYOUT, BLOCK_K, COUNT // 2)
        inputs = tl.reshape(tl.permute(tl.join(low, high), 0, 2, 1), (starts.shape[0], COUNT))
    else:
        inputs = _load_inputs(x, order, starts[:, None] + tl.arange(0, COUNT)[None, :], LAYOUT, BLOCK_K)
    return inputs


@triton.jit
def gemv_kernel(
    x,
    out,
    codes,
    scales,
    zeros,
    lookup,
    super_scales,
    super_mins,
    global_scale,
    LAYOUT: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """One token. A weight costs one mask and one multiplication, as scales, zeros and mins apply to whole runs."""
    THREAD_COLUMNS: tl.constexpr = _columns_per_thread(LAYOUT)
    RUN: tl.constexpr = run_length(LAYOUT, THREAD_COLUMNS)
    RUNS: tl.constexpr = BLOCK_K // RUN
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    sums = tl.zeros((BLOCK_N, RUNS), tl.float32)
    for start in range(0, LAYOUT.columns, BLOCK_K):
        values = raw_values(codes, lookup, n, start, LAYOUT, BLOCK_K, WORD_BITS=32)
        values = tl.reshape(values, (BLOCK_N, RUNS, RUN))
        scale = load_scales(scales, super_scales, lookup, n, start, LAYOUT, BLOCK_K, RUN, FLAT=True)

        thread_starts = start + tl.arange(0, BLOCK_K // THREAD_COLUMNS) * THREAD_COLUMNS
        inputs = _load_adjacent_inputs(x, lookup, thread_starts, LAYOUT, BLOCK_K, THREAD_COLUMNS)
        inputs = tl.reshape(inputs, (RUNS, RUN)).to(tl.float32)
        factors = tl.reshape(column_factors(LAYOUT, BLOCK_K, WORD_BITS=32), inputs.shape)
        dots = tl.sum(values * (inputs * factors)[None, :, :], 2)
        if LAYOUT.has_mins:
            mins = load_scales(zeros, super_mins, lookup, n, start, LAYOUT, BLOCK_K, RUN, FLAT=True)
            sums -= mins * (tl.sum(inputs, 1) * code_unit(LAYOUT))[None, :]
        elif LAYOUT.kind == "integers":
            if zeros is None:
                zero = 1 << (LAYOUT.bits - 1)
            else:
                zero = load_qparams(zeros, lookup, n, start, LAYOUT, BLOCK_K, RUN, FLAT=True)
            dots -= zero * (tl.sum(inputs, 1) * code_unit(LAYOUT))[None, :]
        sums += dots * scale
    tl.store(out + n, tl.sum(sums, 1) * (global_scale / code_unit(LAYOUT)), in_bounds(n, LAYOUT.rows, BLOCK_N))


@triton.jit
def tile_product(
    x_rows,
    codes,
    scales,
    zeros,
    lookup,
    super_scales,
    super_mins,
    n,
    first_column,
    LAYOUT: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """The product [n, tokens] over COLUMNS columns. `x_rows` points to each token's activations.

    The weight is on the left, where tensor cores take it from registers.
    """
    sums = tl.zeros((n.shape[0], x_rows.shape[0]), tl.float32)
    for offset in range(0, COLUMNS, BLOCK_K):
        start = first_column + offset
        inputs = _load_inputs(x_rows[:, None], lookup, start + tl.arange(0, BLOCK_K)[None, :], LAYOUT, BLOCK_K)
        weights = dequantize_tile(
            codes, scales, zeros, lookup, super_scales, super_mins, n, start, LAYOUT, BLOCK_K, inputs.dtype
        )
        sums = tl.dot(weights, tl.trans(inputs), sums)
    return sums


@triton.jit
def store_product(out, m, m_mask, n, sums, LAYOUT: tl.constexpr):
    mask = in_bounds(n, LAYOUT.rows, n.shape[0])[:, None] & m_mask[None, :]
    tl.store(out + m[None, :].to(tl.int64) * LAYOUT.rows + n[:, None], sums, mask)


@triton.jit(do_not_specialize=["tokens"])
def gemm_kernel(
    x,
    out,
    tokens,
    partials,
    counters,
    codes,
    scales,
    zeros,
    lookup,
    super_scales,
    super_mins,
    global_scale,
    LAYOUT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLIT_K: tl.constexpr,
):
    """Many tokens. SPLIT_K programs divide the columns, and the last to finish adds their sums, always in one order."""
    SPLIT_COLUMNS: tl.constexpr = LAYOUT.columns // SPLIT_K
    m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    x_rows = x + tl.minimum(m, tokens - 1).to(tl.int64) * LAYOUT.columns
    first_column = tl.program_id(2) * SPLIT_COLUMNS if SPLIT_K > 1 else 0
    sums = tile_product(
        x_rows, codes, scales, zeros, lookup, super_scales, super_mins, n, first_column, LAYOUT, SPLIT_COLUMNS, BLOCK_K
    )
    sums *= global_scale
    if SPLIT_K == 1:
        store_product(out, m, m < tokens, n, sums, LAYOUT)
    else:
        # `partials` is [tiles, SPLIT_K, BLOCK_N, BLOCK_M].
        tile = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
        partial_rows = tile * SPLIT_K * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
        first_partial = partials + partial_rows * BLOCK_M + tl.arange(0, BLOCK_M)[None, :]
        tl.store(first_partial + tl.program_id(2) * BLOCK_N * BLOCK_M, sums)
        tl.debug_barrier()
        if tl.atomic_add(counters + tile, 1) == SPLIT_K - 1:
            tl.store(counters + tile, 0)
            total = tl.load(first_partial, cache_modifier=".cg")
            for split in tl.static_range(1, SPLIT_K):
                total += tl.load(first_partial + split * BLOCK_N * BLOCK_M, cache_modifier=".cg")
            store_product(out, m, m < tokens, n, total, LAYOUT)


@lru_cache(maxsize=4096)
def launch_config(layout: Layout, tokens: int) -> dict[str, Any]:
    """Block sizes and launch options. Those without BLOCK_M are for the kernels of one token."""
    if tokens == 1 and layout.group_size:
        return {"BLOCK_N": 8, "BLOCK_K": 64 * _columns_per_thread(layout), "num_warps": 2}
    if tokens <= _MAX_SMALL_TILE_TOKENS:
        block_m = max(16, triton.next_power_of_2(tokens))
        return {"BLOCK_M": block_m, "BLOCK_N": 64, "BLOCK_K": 128, "num_warps": 4, "num_stages": 4}
    return {"BLOCK_M": 128, "BLOCK_N": 128, "BLOCK_K": 64, "num_warps": 4, "num_stages": 3}


def multiply(x: Tensor, weight: Operand, config: dict[str, Any] | None = None) -> Tensor:
    """Returns x [tokens, columns] times the transposed weight. `config` replaces `launch_config`'s."""
    layout = weight.layout
    if layout.is_sorted and weight.lookup is not None:
        # The inputs are reordered once here, and not in every program.
        x = x.index_select(1, weight.lookup)
        layout = replace(layout, is_sorted=False)
    x = x.contiguous()
    tokens = x.shape[0]
    out = x.new_empty(tokens, layout.rows)
    config = config or launch_config(layout, tokens)
    n_tiles = ceil_div(layout.rows, config["BLOCK_N"])

    with torch.cuda.device_of(x):
        if "BLOCK_M" not in config:
            gemv_kernel[(n_tiles,)](x, out, *weight.tensors, weight.global_scale, layout, **config)
            return out

        m_tiles = ceil_div(tokens, config["BLOCK_M"])
        split_k = _split_k(layout.columns, config["BLOCK_K"], m_tiles * n_tiles, tokens)
        partial_elements = 0
        if split_k > 1:
            partial_elements = split_k * m_tiles * n_tiles * config["BLOCK_M"] * config["BLOCK_N"]
        partials = x.new_empty(partial_elements, dtype=torch.float32)
        counters = _split_k_counters(x.device)
        gemm_kernel[(m_tiles, n_tiles, split_k)](
            x, out, tokens, partials, counters, *weight.tensors, weight.global_scale, layout, SPLIT_K=split_k, **config
        )
    return out


def _split_k(columns: int, block_k: int, tiles: int, tokens: int) -> int:
    """The most splits that stay within TARGET_PROGRAMS and give each split whole blocks."""
    programs = tiles if tokens <= _MAX_SMALL_TILE_TOKENS else 2 * tiles  # a large tile counts twice
    for splits in (8, 4, 2):
        if splits * programs <= TARGET_PROGRAMS and columns % (splits * block_k) == 0:
            return splits
    return 1


@cache
def _split_k_counters(device: torch.device) -> Tensor:
    """How many splits of each tile have finished. Each launch leaves them at zero."""
    return torch.zeros(TARGET_PROGRAMS, dtype=torch.int32, device=device)
