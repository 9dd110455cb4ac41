"""Activations times a packed weight: for one token on the plain cores, and for more on the tensor cores."""

from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugfit.kernels.triton.operands import Form, Operand
from snugfit.kernels.triton.tiles import by_run, lift, raw_values, run_of, steps_of, tile, unit, within
from snugfit.utils.units import ceil_div

PROGRAMS = 512  # that keep a large GPU busy


@triton.constexpr_function
def _columns_a_thread(form):
    """Those of one load: 16 bytes, or else the fewest whole words."""
    return 128 // form.bits if 32 % form.bits == 0 and form.kind != "table" else 32 // (form.bits & -form.bits)


@triton.jit
def _inputs(x, order, k, FORM: tl.constexpr, BK: tl.constexpr):
    is_there = within(k, FORM.columns, BK)
    return tl.load(x + (tl.load(order + k, is_there, 0) if FORM.is_sorted else k), is_there, 0.0)


@triton.jit
def _adjacent_inputs(x, order, firsts, FORM: tl.constexpr, BK: tl.constexpr, COUNT: tl.constexpr):
    """COUNT from each of `firsts`. In loads of 8, each stays in the thread that has its weights."""
    if COUNT > 8:
        low = _adjacent_inputs(x, order, firsts, FORM, BK, COUNT // 2)
        halves = tl.join(low, _adjacent_inputs(x, order, firsts + COUNT // 2, FORM, BK, COUNT // 2))
        own = tl.reshape(tl.permute(halves, 0, 2, 1), (firsts.shape[0], COUNT))
    else:
        own = _inputs(x, order, firsts[:, None] + tl.arange(0, COUNT)[None, :], FORM, BK)
    return own


@triton.jit
def one_token(x, out, words, scales, zeros, lookup, factor, FORM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    """A weight costs one mask and one multiplication. Scales and zero points are applied to whole runs."""
    OWN: tl.constexpr = _columns_a_thread(FORM)
    RUN: tl.constexpr = run_of(FORM, OWN)
    n = tl.program_id(0) * BN + tl.arange(0, BN)
    sums = tl.zeros((BN, BK // RUN), tl.float32)
    for start in range(0, FORM.columns, BK):
        values = tl.reshape(raw_values(words, lookup, n, start, FORM, BK, 32), (BN, BK // RUN, RUN))
        steps = steps_of(by_run(scales, lookup, n, start, FORM, BK, RUN, True), FORM)
        own = _adjacent_inputs(x, lookup, start + tl.arange(0, BK // OWN) * OWN, FORM, BK, OWN)
        own = tl.reshape(own, (BK // RUN, RUN)).to(tl.float32)
        dots = tl.sum(values * (own * tl.reshape(lift(FORM, BK, 32), own.shape))[None, :, :], 2)
        if FORM.kind == "integers":
            zero = 1 << (FORM.bits - 1) if zeros is None else by_run(zeros, lookup, n, start, FORM, BK, RUN, True)
            dots -= zero * (tl.sum(own, 1) * unit(FORM))[None, :]
        sums += dots * steps
    tl.store(out + n, tl.sum(sums, 1) * (factor / unit(FORM)), within(n, FORM.rows, BN))


@triton.jit
def product(rows, words, scales, zeros, lookup, n, first, FORM: tl.constexpr, COLUMNS: tl.constexpr, BK: tl.constexpr):
    """[n, rows] over COLUMNS from `first`. The weight is on the left, where tensor cores take it from registers."""
    sums = tl.zeros((n.shape[0], rows.shape[0]), tl.float32)
    for offset in range(0, COLUMNS, BK):
        own = _inputs(rows[:, None], lookup, first + offset + tl.arange(0, BK)[None, :], FORM, BK)
        sums = tl.dot(tile(words, scales, zeros, lookup, n, first + offset, FORM, BK, own.dtype), tl.trans(own), sums)
    return sums


@triton.jit
def store_product(out, targets, is_real, n, sums, FORM: tl.constexpr):
    is_there = within(n, FORM.rows, n.shape[0])[:, None] & is_real[None, :]
    tl.store(out + targets[None, :].to(tl.int64) * FORM.rows + n[:, None], sums, is_there)


@triton.jit(do_not_specialize=["tokens"])
def many_tokens(
    x, out, tokens, partials, arrived, words, scales, zeros, lookup, factor,
    FORM: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    """SPLITS programs share out the columns. The last to arrive adds up their sums, always in one order."""
    m, n = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) * BN + tl.arange(0, BN)
    rows = x + tl.minimum(m, tokens - 1).to(tl.int64) * FORM.columns
    SHARE: tl.constexpr = FORM.columns // SPLITS
    first = tl.program_id(2) * SHARE if SPLITS > 1 else 0
    sums = product(rows, words, scales, zeros, lookup, n, first, FORM, SHARE, BK) * factor
    if SPLITS == 1:
        store_product(out, m, m < tokens, n, sums, FORM)
    else:
        number = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
        shared = partials + (number * SPLITS * BN + tl.arange(0, BN)[:, None]) * BM + tl.arange(0, BM)[None, :]
        tl.store(shared + tl.program_id(2) * BN * BM, sums)
        tl.debug_barrier()
        if tl.atomic_add(arrived + number, 1) == SPLITS - 1:
            tl.store(arrived + number, 0)
            total = tl.load(shared, cache_modifier=".cg")
            for split in tl.static_range(1, SPLITS):
                total += tl.load(shared + split * BN * BM, cache_modifier=".cg")
            store_product(out, m, m < tokens, n, total, FORM)


@lru_cache(maxsize=4096)
def tiling(form: Form, tokens: int) -> dict[str, Any]:
    if tokens == 1 and form.group:
        return {"BN": 8, "BK": 64 * _columns_a_thread(form), "num_warps": 2}
    if tokens <= 64:
        return {"BM": max(16, triton.next_power_of_2(tokens)), "BN": 64, "BK": 128, "num_warps": 4, "num_stages": 4}
    return {"BM": 128, "BN": 128, "BK": 64, "num_warps": 4, "num_stages": 3}


def multiply(x: Tensor, weight: Operand) -> Tensor:
    """x is [tokens, columns]."""
    form, tokens = weight.form, x.shape[0]
    if form.is_sorted and weight.lookup is not None:  # once here, and not in every program
        x, form = x.index_select(1, weight.lookup), replace(form, is_sorted=False)
    x, out, sizes = x.contiguous(), x.new_empty(tokens, form.rows), tiling(form, tokens)
    across = ceil_div(form.rows, sizes["BN"])
    with torch.cuda.device_of(x):
        if "BM" not in sizes:
            one_token[across,](x, out, *weight[:5], form, **sizes)
            return out
        down = ceil_div(tokens, sizes["BM"])
        splits = _splits(form.columns, sizes["BK"], down * across * (1 if tokens <= 64 else 2))
        partials = x.new_empty((splits > 1) * splits * down * across * sizes["BM"] * sizes["BN"], dtype=torch.float32)
        arguments = x, out, tokens, partials, _arrivals(x.device), *weight[:5], form
        many_tokens[down, across, splits](*arguments, SPLITS=splits, **sizes)
    return out


def _splits(columns: int, step: int, load: int) -> int:
    """As many as keep the GPU busy, and take whole steps. A large tile counts twice toward the `load`."""
    return max(n for n in (1, 2, 4, 8) if n == 1 or (n * load <= PROGRAMS and columns % (n * step) == 0))


@cache
def _arrivals(device: torch.device) -> Tensor:
    """Each launch leaves them at zero."""
    return torch.zeros(PROGRAMS, dtype=torch.int32, device=device)
