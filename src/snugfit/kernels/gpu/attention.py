"""Causal attention over the paged cache. All that varies is read on the device, so it can be replayed."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugfit.kernels.gpu.tiles import from_e4m3
from snugfit.kernels.interface import AttentionSettings, LayerCache, Step
from snugfit.placement.limits import PAGE

_PROGRAMS = 512  # that keep a large GPU busy
_MOST_SPLITS = 32


@triton.jit(do_not_specialize=["table_width"])
def paged(
    queries, keys, values, out, weights, starts, positions, table, table_width, pages, scale,
    KV_HEADS: tl.constexpr, SHARING: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    VALUE_PAGE: tl.constexpr, VALUE_TOKEN: tl.constexpr, VALUE_STEP: tl.constexpr, WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr, FP8: tl.constexpr, SPLITS: tl.constexpr, PAGE: tl.constexpr,
    BQ: tl.constexpr, BD: tl.constexpr, BV: tl.constexpr,
):  # fmt: skip
    """A key/value head's queries are numbered token * SHARING + head. Each split takes every SPLITS-th page."""
    sequence, kv_head, split = tl.program_id(1), tl.program_id(2) // SPLITS, tl.program_id(2) % SPLITS
    first, end = tl.load(starts + sequence) * SHARING + tl.program_id(0) * BQ, tl.load(starts + sequence + 1) * SHARING
    if first < end:
        numbers = tl.minimum(first + tl.arange(0, BQ), end - 1)
        own = tl.load(positions + numbers // SHARING)
        rows = (numbers // SHARING * KV_HEADS + kv_head) * SHARING + numbers % SHARING
        d, v, slot = tl.arange(0, BD), tl.arange(0, BV), tl.arange(0, PAGE)
        query = tl.load(queries + rows[:, None] * DIM + d[None, :], d[None, :] < DIM, 0.0)
        last = tl.max(own)
        oldest = tl.maximum(tl.min(own) + 1 - WINDOW, 0) if WINDOW else last * 0
        peak, total = tl.full((BQ,), -1e30, tl.float32), tl.zeros((BQ,), tl.float32)
        mixed = tl.zeros((BQ, BV), tl.float32)
        index = oldest // PAGE + split
        while index * PAGE <= last:
            page, seen = kv_head * pages + tl.load(table + sequence * table_width + index), index * PAGE + slot
            is_written = (seen >= oldest) & (seen <= last)
            key = tl.load(
                keys + (page * DIM + d[:, None]) * PAGE + slot[None, :], (d[:, None] < DIM) & is_written[None, :], 0
            )
            at = page * VALUE_PAGE + slot[:, None] * VALUE_TOKEN + v[None, :] * VALUE_STEP
            value = tl.load(values + at, is_written[:, None] & (v[None, :] < VALUE_DIM), 0)
            if FP8:
                key, value = from_e4m3(key).to(query.dtype), from_e4m3(value).to(query.dtype)
            scores = tl.dot(query, key) * scale
            if SOFTCAP > 0:
                scores = SOFTCAP - 2 * SOFTCAP / (tl.exp(scores * (2 / SOFTCAP)) + 1)
            is_seen = seen[None, :] <= own[:, None]
            if WINDOW:
                is_seen &= seen[None, :] > own[:, None] - WINDOW
            scores = tl.where(is_seen, scores, float("-inf"))
            higher = tl.maximum(peak, tl.max(scores, 1))
            shares, fading = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
            mixed = tl.dot(shares.to(query.dtype), value, mixed * fading[:, None])
            peak, total = higher, total * fading + tl.sum(shares, 1)
            index += SPLITS
        total = tl.maximum(total, 1e-30)  # a split may have had no page
        rows = rows * SPLITS + split
        tl.store(out + rows[:, None] * VALUE_DIM + v[None, :], mixed / total[:, None], v[None, :] < VALUE_DIM)
        tl.store(weights + rows, peak + tl.log(total))


def attend(query: Tensor, value_dim: int, settings: AttentionSettings, cache: LayerCache, step: Step) -> Tensor:
    """The step's keys and values are in the cache already."""
    (tokens, heads, dim), (kv_heads, pages, *_), sequences = query.shape, cache.keys.shape, len(step.spans)
    longest = max(span.end - span.start for span in step.spans) * heads // kv_heads
    rows, is_fp8 = 64 if longest > 16 and dim <= 256 else 16, cache.keys.itemsize == 1
    tiles = triton.cdiv(longest, rows)
    splits = min(_MOST_SPLITS, triton.next_power_of_2(max(1, _PROGRAMS // (tiles * sequences * kv_heads))))
    splits = splits if tokens == sequences else 1
    out, weights = (
        query.new_empty(tokens, heads, splits, value_dim),
        query.new_empty(tokens, heads, splits, dtype=torch.float32),
    )
    keys, values = (x.view(torch.uint8) if is_fp8 else x for x in (cache.keys, cache.values))
    with torch.cuda.device_of(query):
        paged[tiles, sequences, kv_heads * splits](
            *(query.contiguous(), keys, values, out, weights, step.starts, step.positions, step.table),
            *(
                step.table.shape[1],
                pages,
                settings.scale * cache.scales[0],
                kv_heads,
                heads // kv_heads,
                dim,
                value_dim,
            ),
            *(*values.stride()[1:], settings.window or 0, settings.softcap or 0, is_fp8, splits, PAGE, rows),
            *(max(16, triton.next_power_of_2(size)) for size in (dim, value_dim)),
        )
    mixed = out[:, :, 0] if splits == 1 else (out * weights.softmax(-1)[..., None]).sum(2).to(out.dtype)
    return mixed if cache.scales[1] == 1 else mixed * cache.scales[1]
