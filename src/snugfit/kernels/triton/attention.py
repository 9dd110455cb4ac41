"""Causal attention over the paged KV cache. All that varies is read on the device, so a CUDA graph can replay it."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugfit.config.constants import PAGE_SIZE
from snugfit.kernels.interface import AttentionParams, BatchMetadata, KVCache
from snugfit.kernels.triton.matmul import TARGET_PROGRAMS
from snugfit.kernels.triton.tiles import from_e4m3, in_bounds
from snugfit.utils.units import ceil_div

MAX_SPLIT_QUERY_LEN = 16  # longer queries keep the GPU busy without splitting their context
_MAX_SPLITS = 32
_MIN_DOT_SIZE = 16  # of each side of tl.dot


@dataclass(frozen=True)
class Layout:
    """What the kernel knows of a layer when it is compiled."""

    kv_heads: int
    queries_per_kv: int
    dim: int
    value_dim: int
    value_page_stride: int
    value_token_stride: int
    value_dim_stride: int
    window: int  # 0 for none
    chunk: int  # 0 for none
    softcap: float  # 0 for none
    page_size: int = PAGE_SIZE


@triton.jit
def _load_vectors(vectors, STRIDE: tl.constexpr, FIRST: tl.constexpr, COUNT: tl.constexpr, DIM: tl.constexpr):
    """Loads COUNT elements, from the FIRST on, of each vector that `vectors` points to."""
    d = FIRST + tl.arange(0, COUNT)
    return tl.load(vectors[:, None] + d[None, :] * STRIDE, in_bounds(d, DIM, COUNT)[None, :], 0)


@triton.jit
def _from_cache(cached, dtype: tl.constexpr):
    return from_e4m3(cached).to(dtype) if cached.dtype == tl.uint8 else cached


@triton.jit
def _load_values(values, page, slot, v, v_mask, is_written, LAYOUT: tl.constexpr):
    """Loads elements `v` of each token's value. They are zero for a token that is not written."""
    rows = page * LAYOUT.value_page_stride + slot * LAYOUT.value_token_stride
    offsets = rows[:, None] + v[None, :] * LAYOUT.value_dim_stride
    if LAYOUT.value_token_stride == 1:  # in an MLA cache, a mask along the page would make the loads narrow
        value = tl.load(values + offsets, v_mask[None, :], 0)
        value = tl.where(is_written[:, None], value, tl.zeros_like(value))
    else:
        value = tl.load(values + offsets, is_written[:, None] & v_mask[None, :], 0)
    return value


@triton.jit
def _first_visible(position, LAYOUT: tl.constexpr):
    first = position * 0
    if LAYOUT.chunk:
        first = position - position % LAYOUT.chunk
    if LAYOUT.window:
        first = tl.maximum(first, position + 1 - LAYOUT.window)
    return first


@triton.jit
def _softcap_and_mask(scores, query_positions, key_positions, LAYOUT: tl.constexpr):
    if LAYOUT.softcap > 0:
        scores = LAYOUT.softcap - 2 * LAYOUT.softcap / (tl.exp(scores * (2 / LAYOUT.softcap)) + 1)
    is_visible = key_positions[None, :] <= query_positions[:, None]
    if LAYOUT.window + LAYOUT.chunk > 0:
        is_visible &= key_positions[None, :] >= _first_visible(query_positions, LAYOUT)[:, None]
    return tl.where(is_visible, scores, float("-inf"))


@triton.jit(do_not_specialize=["page_table_width", "pages", "splits"])
def paged_attention_kernel(
    queries,
    keys,
    values,
    sinks,
    out,
    log_sums,
    query_starts,
    positions,
    page_table,
    page_table_width,
    pages,
    splits,
    scale,
    LAYOUT: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_KV: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_D_TAIL: tl.constexpr,
    BLOCK_V: tl.constexpr,
):
    """Flash attention for BLOCK_Q queries of one sequence and KV head. The splits take BLOCK_KV tokens in turn.

    The queries of a KV head are numbered token * queries_per_kv + head. A key is taken as BLOCK_D elements and a tail,
    since DeepSeek's 576, padded to 1024, would fill shared memory.
    """
    sequence = tl.program_id(1)
    kv_head = tl.program_id(2) // splits
    split = tl.program_id(2) % splits
    first_query = tl.load(query_starts + sequence).to(tl.int32) * LAYOUT.queries_per_kv + tl.program_id(0) * BLOCK_Q
    end_query = tl.load(query_starts + sequence + 1).to(tl.int32) * LAYOUT.queries_per_kv
    if first_query < end_query:
        q = tl.minimum(first_query + tl.arange(0, BLOCK_Q), end_query - 1)
        token = q // LAYOUT.queries_per_kv
        query_positions = tl.load(positions + token).to(tl.int32)
        rows = (token * LAYOUT.kv_heads + kv_head) * LAYOUT.queries_per_kv + q % LAYOUT.queries_per_kv
        v = tl.arange(0, BLOCK_V)
        slot = tl.arange(0, BLOCK_KV) % LAYOUT.page_size
        v_mask = in_bounds(v, LAYOUT.value_dim, BLOCK_V)
        query_rows = queries + rows * LAYOUT.dim
        query = _load_vectors(query_rows, 1, 0, BLOCK_D, LAYOUT.dim)
        if BLOCK_D_TAIL:
            query_tail = _load_vectors(query_rows, 1, BLOCK_D, BLOCK_D_TAIL, LAYOUT.dim)

        last_position = tl.max(query_positions)
        first_position = _first_visible(tl.min(query_positions), LAYOUT)

        max_score = tl.full((BLOCK_Q,), -1e30, tl.float32)
        exp_sum = tl.zeros((BLOCK_Q,), tl.float32)
        if sinks is not None:  # the first split starts as if it had seen one key whose value is zero
            sink = tl.load(sinks + kv_head * LAYOUT.queries_per_kv + q % LAYOUT.queries_per_kv)
            sink = tl.where(split == 0, sink, float("-inf"))
            max_score = tl.maximum(max_score, sink)
            exp_sum = tl.exp(sink - max_score)
        accumulator = tl.zeros((BLOCK_Q, BLOCK_V), tl.float32)
        for block in range(first_position // BLOCK_KV + split, last_position // BLOCK_KV + 1, splits):
            key_positions = block * BLOCK_KV + tl.arange(0, BLOCK_KV)
            seq_pages = page_table + sequence * page_table_width
            page_index = tl.minimum(key_positions // LAYOUT.page_size, last_position // LAYOUT.page_size)
            page = kv_head * pages + tl.load(seq_pages + page_index)

            # A mask along a page would make the loads narrow. Unwritten keys lose their scores instead.
            key_rows = keys + page * LAYOUT.dim * LAYOUT.page_size + slot
            key = _load_vectors(key_rows, LAYOUT.page_size, 0, BLOCK_D, LAYOUT.dim)
            scores = tl.dot(query, tl.trans(_from_cache(key, query.dtype)))
            if BLOCK_D_TAIL:
                key_tail = _load_vectors(key_rows, LAYOUT.page_size, BLOCK_D, BLOCK_D_TAIL, LAYOUT.dim)
                scores = tl.dot(query_tail, tl.trans(_from_cache(key_tail, query.dtype)), scores)
            scores *= scale
            is_written = (key_positions >= first_position) & (key_positions <= last_position)
            value = _load_values(values, page, slot, v, v_mask, is_written, LAYOUT)
            scores = _softcap_and_mask(scores, query_positions, key_positions, LAYOUT)

            # Online softmax.
            new_max = tl.maximum(max_score, tl.max(scores, 1))
            exps = tl.exp(scores - new_max[:, None])
            rescale = tl.exp(max_score - new_max)
            accumulator = tl.dot(exps.to(query.dtype), _from_cache(value, query.dtype), accumulator * rescale[:, None])
            max_score = new_max
            exp_sum = exp_sum * rescale + tl.sum(exps, 1)

        exp_sum = tl.maximum(exp_sum, 1e-30)  # a split may have had no tokens
        out_rows = rows * splits + split
        q_mask = first_query + tl.arange(0, BLOCK_Q) < end_query
        out_offsets = out_rows[:, None] * LAYOUT.value_dim + v[None, :]
        tl.store(out + out_offsets, accumulator / exp_sum[:, None], q_mask[:, None] & v_mask[None, :])
        tl.store(log_sums + out_rows, max_score + tl.log(exp_sum), q_mask)


@triton.jit(do_not_specialize=["splits"])
def merge_splits_kernel(
    partials, log_sums, out, splits, DIM: tl.constexpr, MAX_SPLITS: tl.constexpr, BLOCK_V: tl.constexpr
):
    """Averages the splits' outputs for one query, each weighted by its part of the softmax."""
    split = tl.arange(0, MAX_SPLITS)
    v = tl.arange(0, BLOCK_V)
    rows = tl.program_id(0) * splits + split
    split_mask = split < splits
    outputs = tl.load(partials + rows[:, None] * DIM + v[None, :], split_mask[:, None] & (v < DIM)[None, :], 0.0)
    log_sum = tl.load(log_sums + rows, split_mask, float("-inf"))
    weights = tl.exp(log_sum - tl.max(log_sum))
    tl.store(out + tl.program_id(0) * DIM + v, tl.sum(outputs * weights[:, None], 0) / tl.sum(weights), v < DIM)


def attend(query: Tensor, value_dim: int, params: AttentionParams, cache: KVCache, metadata: BatchMetadata) -> Tensor:
    """Attention for a batch whose keys and values are in the KV cache already."""
    tokens, heads, dim = query.shape
    kv_heads, pages, _, _ = cache.keys.shape
    sequences = len(metadata.spans)
    key_scale, value_scale = cache.scales
    is_fp8 = cache.keys.itemsize == 1
    layout = layout_of(value_dim, params, cache)
    max_queries = metadata.max_query_len * layout.queries_per_kv
    config = _launch_config(max_queries, dim, value_dim, is_fp8)
    query_tiles = ceil_div(max_queries, config["BLOCK_Q"])
    splits = 1
    if metadata.max_query_len <= MAX_SPLIT_QUERY_LEN:
        programs = query_tiles * sequences * kv_heads
        splits = max(1, min(_MAX_SPLITS, TARGET_PROGRAMS // programs))

    out = query.new_empty(tokens, heads, value_dim)
    partials = out if splits == 1 else query.new_empty(tokens, heads, splits, value_dim)
    log_sums = query.new_empty(tokens, heads, splits, dtype=torch.float32)
    with torch.cuda.device_of(query):
        paged_attention_kernel[(query_tiles, sequences, kv_heads * splits)](
            queries=query.contiguous(),
            keys=cache.keys.view(torch.uint8) if is_fp8 else cache.keys,
            values=cache.values.view(torch.uint8) if is_fp8 else cache.values,
            sinks=None if params.sinks is None else params.sinks.contiguous(),
            out=partials,
            log_sums=log_sums,
            query_starts=metadata.query_starts,
            positions=metadata.positions,
            page_table=metadata.page_table,
            page_table_width=metadata.page_table.shape[1],
            pages=pages,
            splits=splits,
            scale=params.scale * key_scale,
            LAYOUT=layout,
            **config,
        )
        if splits > 1:
            merge_splits_kernel[(tokens * heads,)](
                partials, log_sums, out, splits, DIM=value_dim, MAX_SPLITS=_MAX_SPLITS, BLOCK_V=config["BLOCK_V"]
            )
    return out if value_scale == 1 else out * value_scale


def layout_of(value_dim: int, params: AttentionParams, cache: KVCache) -> Layout:
    kv_heads, _, dim, _ = cache.keys.shape
    _, page_stride, token_stride, dim_stride = cache.values.stride()
    return Layout(
        kv_heads=kv_heads,
        queries_per_kv=params.heads // kv_heads,
        dim=dim,
        value_dim=value_dim,
        value_page_stride=page_stride,
        value_token_stride=token_stride,
        value_dim_stride=dim_stride,
        window=params.window or 0,
        chunk=params.chunk or 0,
        softcap=params.softcap or 0.0,
    )


def _launch_config(max_queries: int, dim: int, value_dim: int, is_fp8: bool) -> dict[str, int]:
    """Block sizes and launch options, given the most queries that a sequence has for one KV head."""
    power_below_dim = 1 << (dim.bit_length() - 1)
    block_d = max(_MIN_DOT_SIZE, power_below_dim)
    config = {
        "BLOCK_D": block_d,
        "BLOCK_D_TAIL": _block_size(dim - block_d) if dim > block_d else 0,
        "BLOCK_V": _block_size(value_dim),
    }
    if dim > 256:
        return config | {"BLOCK_Q": 16, "BLOCK_KV": 32, "num_stages": 1}
    return config | {
        "BLOCK_Q": 16 if max_queries <= 16 else 64,
        "BLOCK_KV": 64 if dim <= 128 else 32,
        "num_stages": 1 if is_fp8 else 3,  # Triton 3.6 fails to compile a pipeline of bytes
    }


def _block_size(size: int) -> int:
    return max(_MIN_DOT_SIZE, triton.next_power_of_2(size))
