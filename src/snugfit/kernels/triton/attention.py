"""Causal attention over the paged cache. All that varies is read on the device, so it can be replayed."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugfit.config.constants import PAGE_SIZE
from snugfit.kernels.interface import AttentionParams, BatchMetadata, KVCache
from snugfit.kernels.triton.matmul import PROGRAMS
from snugfit.kernels.triton.tiles import from_e4m3, within
from snugfit.utils.units import ceil_div

_MAX_SPLITS = 32


@dataclass(frozen=True)
class _Heads:
    count: int  # of keys and values
    sharing: int  # queries to each
    dim: int
    value_dim: int
    value_steps: tuple[int, ...]  # between pages, tokens and numbers
    window: int
    softcap: float
    page: int = PAGE_SIZE


@triton.jit
def _numbers(vectors, STEP: tl.constexpr, FIRST: tl.constexpr, COUNT: tl.constexpr, DIM: tl.constexpr):
    d = FIRST + tl.arange(0, COUNT)
    return tl.load(vectors[:, None] + d[None, :] * STEP, within(d, DIM, COUNT)[None, :], 0)


@triton.jit
def _floats(cached, dtype: tl.constexpr):
    return from_e4m3(cached).to(dtype) if cached.dtype == tl.uint8 else cached


@triton.jit(do_not_specialize=["table_width", "pages", "splits"])
def paged(
    queries, keys, values, out, weights, starts, positions, table, table_width, pages, splits, scale,
    HEADS: tl.constexpr, BQ: tl.constexpr, BT: tl.constexpr, BD: tl.constexpr, BR: tl.constexpr, BV: tl.constexpr,
):  # fmt: skip
    """A key/value head's queries are numbered token * sharing + head. The splits take BT tokens in turn.

    A key is taken as BD numbers and a rest of BR, since DeepSeek's 576, padded to 1024, would fill shared memory.
    """
    sequence, kv_head, split = tl.program_id(1), tl.program_id(2) // splits, tl.program_id(2) % splits
    first = tl.load(starts + sequence).to(tl.int32) * HEADS.sharing + tl.program_id(0) * BQ
    end = tl.load(starts + sequence + 1).to(tl.int32) * HEADS.sharing
    if first < end:
        numbers = tl.minimum(first + tl.arange(0, BQ), end - 1)
        own = tl.load(positions + numbers // HEADS.sharing).to(tl.int32)
        rows = (numbers // HEADS.sharing * HEADS.count + kv_head) * HEADS.sharing + numbers % HEADS.sharing
        v, slot = tl.arange(0, BV), tl.arange(0, BT) % HEADS.page
        is_value, query = within(v, HEADS.value_dim, BV), _numbers(queries + rows * HEADS.dim, 1, 0, BD, HEADS.dim)
        if BR:
            rest = _numbers(queries + rows * HEADS.dim, 1, BD, BR, HEADS.dim)
        last = tl.max(own)
        oldest = tl.maximum(tl.min(own) + 1 - HEADS.window, 0) if HEADS.window else last * 0
        peak, total = tl.full((BQ,), -1e30, tl.float32), tl.zeros((BQ,), tl.float32)
        mixed = tl.zeros((BQ, BV), tl.float32)
        for index in range(oldest // BT + split, last // BT + 1, splits):
            seen = index * BT + tl.arange(0, BT)
            listed = table + sequence * table_width + tl.minimum(seen // HEADS.page, last // HEADS.page)
            page = kv_head * pages + tl.load(listed)
            # A mask along a page would make the loads narrow. Unwritten keys lose their scores instead.
            own_keys = keys + page * HEADS.dim * HEADS.page + slot
            key = _floats(_numbers(own_keys, HEADS.page, 0, BD, HEADS.dim), query.dtype)
            scores = tl.dot(query, tl.trans(key))
            if BR:
                key_rest = _floats(_numbers(own_keys, HEADS.page, BD, BR, HEADS.dim), query.dtype)
                scores = tl.dot(rest, tl.trans(key_rest), scores)
            scores *= scale
            value_rows = page * HEADS.value_steps[0] + slot * HEADS.value_steps[1]
            at = value_rows[:, None] + v[None, :] * HEADS.value_steps[2]
            is_written = ((seen >= oldest) & (seen <= last))[:, None]
            if HEADS.value_steps[1] == 1:
                value = tl.load(values + at, is_value[None, :], 0)
                value = tl.where(is_written, value, tl.zeros_like(value))
            else:
                value = tl.load(values + at, is_written & is_value[None, :], 0)
            if HEADS.softcap > 0:
                scores = HEADS.softcap - 2 * HEADS.softcap / (tl.exp(scores * (2 / HEADS.softcap)) + 1)
            is_seen = seen[None, :] <= own[:, None]
            if HEADS.window:
                is_seen &= seen[None, :] > own[:, None] - HEADS.window
            scores = tl.where(is_seen, scores, float("-inf"))
            higher = tl.maximum(peak, tl.max(scores, 1))
            shares, fading = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
            mixed = tl.dot(shares.to(query.dtype), _floats(value, query.dtype), mixed * fading[:, None])
            peak, total = higher, total * fading + tl.sum(shares, 1)
        total = tl.maximum(total, 1e-30)  # a split may have had no tokens
        rows, is_real = rows * splits + split, first + tl.arange(0, BQ) < end
        at_out = rows[:, None] * HEADS.value_dim + v[None, :]
        tl.store(out + at_out, mixed / total[:, None], is_real[:, None] & is_value[None, :])
        tl.store(weights + rows, peak + tl.log(total), is_real)


@triton.jit(do_not_specialize=["splits"])
def join_splits(parts, weights, out, splits, DIM: tl.constexpr, BS: tl.constexpr, BV: tl.constexpr):
    split, v = tl.arange(0, BS), tl.arange(0, BV)
    rows, is_split = tl.program_id(0) * splits + split, split < splits
    own = tl.load(parts + rows[:, None] * DIM + v[None, :], is_split[:, None] & (v < DIM)[None, :], 0.0)
    logarithms = tl.load(weights + rows, is_split, float("-inf"))
    shares = tl.exp(logarithms - tl.max(logarithms))
    tl.store(out + tl.program_id(0) * DIM + v, tl.sum(own * shares[:, None], 0) / tl.sum(shares), v < DIM)


def tiling(queries: int, dim: int, is_fp8: bool) -> dict[str, int]:
    """For the most queries that a sequence has for one key/value head."""
    if dim > 256:
        return {"BQ": 16, "BT": 32, "num_stages": 1}
    stages = 1 if is_fp8 else 3  # Triton 3.6 fails to compile a pipeline of bytes
    return {"BQ": 16 if queries <= 16 else 64, "BT": 64 if dim <= 128 else 32, "num_stages": stages}


def attend(query: Tensor, value_dim: int, settings: AttentionParams, cache: KVCache, step: BatchMetadata) -> Tensor:
    """The step's keys and values are in the cache already."""
    (tokens, count, dim), (kv_heads, pages, *_), sequences = query.shape, cache.keys.shape, len(step.spans)
    limits = settings.window or 0, settings.softcap or 0.0
    heads = _Heads(kv_heads, count // kv_heads, dim, value_dim, cache.values.stride()[1:], *limits)
    sizes = tiling(step.max_query_len * heads.sharing, dim, cache.keys.itemsize == 1)
    tiles = ceil_div(step.max_query_len * heads.sharing, sizes["BQ"])
    splits = max(1, min(_MAX_SPLITS, PROGRAMS // (tiles * sequences * kv_heads))) if step.max_query_len <= 16 else 1
    out = query.new_empty(tokens, count, value_dim)
    parts = out if splits == 1 else query.new_empty(tokens, count, splits, value_dim)
    weights = query.new_empty(tokens, count, splits, dtype=torch.float32)
    keys, values = (x.view(torch.uint8) if x.itemsize == 1 else x for x in (cache.keys, cache.values))
    places = step.query_starts, step.positions, step.page_table, step.page_table.shape[1], pages
    key_width = max(16, 1 << dim.bit_length() - 1)
    rest, value_width = (max(16, triton.next_power_of_2(size)) for size in (max(1, dim - key_width), value_dim))
    with torch.cuda.device_of(query):
        paged[tiles, sequences, kv_heads * splits](
            query.contiguous(), keys, values, parts, weights, *places, splits, settings.scale * cache.scales[0],
            HEADS=heads, BD=key_width, BR=rest * (dim > key_width), BV=value_width, **sizes,
        )  # fmt: skip
        if splits > 1:
            join_splits[tokens * count,](parts, weights, out, splits, value_dim, _MAX_SPLITS, value_width)
    return out if cache.scales[1] == 1 else out * cache.scales[1]
