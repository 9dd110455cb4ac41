"""Attention on a CPU beside transformers' own eager function and masks."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from transformers import masking_utils
from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward

from snugfit.config.constants import PAGE_SIZE, pages_for
from snugfit.kernels import reference
from snugfit.kernels.cpu import products
from snugfit.kernels.cpu.kernels import CpuKernels, instruction_sets, native_cpu
from snugfit.kernels.interface import AttentionParams, BatchMetadata, KVCache, Span

CPU = torch.device("cpu")
FLOAT8 = torch.float8_e4m3fn
every_path = pytest.mark.parametrize("path", ["reference", *instruction_sets()])
SINKS = torch.tensor([-torch.inf, -2.0, 0.0, 1.5, 4.0, 200.0])
RULES = {
    "causal": {},
    "window": {"window": 37},
    "chunk": {"chunk": 41},
    "tiny chunk": {"chunk": 3},
    "chunk of whole pages": {"chunk": 64},
    "chunk and window": {"chunk": 41, "window": 9},
    "sinks": {"sinks": SINKS},
    "sinks and window": {"sinks": SINKS, "window": 37},
    "sinks and chunk": {"sinks": SINKS, "chunk": 41},
}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def kernels_of(path):
    return reference.ReferenceKernels(torch.bfloat16) if path == "reference" else CpuKernels(path)


def random_qkv(tokens, heads=6, kv_heads=2, dim=24):
    """Views that are not contiguous, of values that a bfloat16 cache holds exactly."""
    qkv = torch.randn(heads + 2 * kv_heads, dim, tokens).bfloat16().float().permute(2, 0, 1)
    return qkv.split([heads, kv_heads, kv_heads], 1)


def stock_mask(tokens, params):
    rules = [masking_utils.causal_mask_function]
    if params.window:
        rules.append(masking_utils.sliding_window_overlay(params.window))
    if params.chunk:
        rules.append(masking_utils.chunked_overlay(params.chunk, left_padding=torch.zeros(1, dtype=torch.long)))
    positions = torch.arange(tokens)
    return masking_utils.and_masks(*rules)(0, 0, positions[:, None], positions)


def stock_attention(query, key, value, params, mask):
    sinks = torch.full((params.heads,), -torch.inf) if params.sinks is None else params.sinks
    module = SimpleNamespace(num_key_value_groups=params.heads // key.shape[1], sinks=sinks, training=False)
    inputs = [x.transpose(0, 1)[None] for x in (query, key, value)]
    out, _ = eager_attention_forward(module, *inputs, torch.where(mask, 0, -torch.inf), params.scale)
    return out[0]


def cache_of_nan(key, pages):
    cache = KVCache.empty(key.shape[1], pages, key.shape[2], torch.bfloat16, CPU)
    cache.keys.fill_(torch.nan)
    cache.values.fill_(torch.nan)
    return cache


def spoil_unseen(cache, span, mask):
    """Writes NaN to every slot of the sequence that none of the span's queries sees."""
    for position in range(span.end):
        if not mask[span.start : span.end, position].any():
            page = span.pages[position // PAGE_SIZE]
            cache.keys[:, page, :, position % PAGE_SIZE] = torch.nan
            cache.values[:, page, position % PAGE_SIZE] = torch.nan


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@every_path
@pytest.mark.parametrize("rule", RULES)
def test_paged_attention_equals_transformers_and_reads_no_slot_that_it_cannot_see(path, rule):
    params = AttentionParams(6, 0.3, **RULES[rule])
    query, key, value = random_qkv(125)
    mask = stock_mask(125, params)
    expected = stock_attention(query, key, value, params, mask)
    cache = cache_of_nan(key, 8)
    # Two sequences of the same tokens: two steps of prefill, and then decoding over the start of a chunk.
    long_ends = [0, 70, 121, 122, 123, 124, 125]
    short_ends = [0, 3, 39, 40, 41, 42, 43]
    for step in range(6):
        spans = [Span(*long_ends[step : step + 2], [5, 0, 7, 2]), Span(*short_ends[step : step + 2], [3, 1])]
        for span in spans:
            spoil_unseen(cache, span, mask)
        metadata = BatchMetadata(spans, CPU)
        rows = metadata.positions
        actual = kernels_of(path).attend(query[rows], key[rows], value[rows], params, cache, metadata)
        assert_close(actual, expected[rows])


@every_path
@pytest.mark.parametrize(
    ("dim", "kv_heads", "queries_per_kv"),
    [(16, 1, 128), (24, 3, 5), (40, 1, 71), (80, 5, 1), (96, 2, 7), (112, 3, 3), (256, 1, 12), (512, 2, 2)],
)
def test_paged_attention_takes_any_shape(path, dim, kv_heads, queries_per_kv):
    heads = kv_heads * queries_per_kv
    params = AttentionParams(heads, dim**-0.5, sinks=torch.randn(heads))
    query, key, value = random_qkv(36, heads, kv_heads, dim)
    expected = stock_attention(query, key, value, params, stock_mask(36, params))
    cache = cache_of_nan(key, 2)
    for rows in (slice(0, 35), slice(35, 36)):
        metadata = BatchMetadata([Span(rows.start, rows.stop, [1, 0])], CPU)
        actual = kernels_of(path).attend(query[rows], key[rows], value[rows], params, cache, metadata)
        assert_close(actual, expected[rows])


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("is_native", [False, True])
def test_attention_without_a_cache_equals_transformers(rule, is_native, monkeypatch):
    monkeypatch.setattr(reference, "chunk_elements", lambda on_gpu: 6 * 100 * 7)  # seven queries at a time
    params = AttentionParams(6, 0.3, **RULES[rule])
    qkv = random_qkv(100)
    token = products.rounding_cpu.set(native_cpu()[1] if is_native else None)
    try:
        actual = products.attention(*qkv, params)
    finally:
        products.rounding_cpu.reset(token)
    assert_close(actual, stock_attention(*qkv, params, stock_mask(100, params)))


def test_gradients_through_sinks_and_chunks_equal_those_of_transformers():
    inputs = [x.clone().requires_grad_() for x in (*random_qkv(50), torch.randn(6))]
    *qkv, sinks = inputs
    params = AttentionParams(6, 0.3, chunk=41, sinks=sinks)
    actual = torch.autograd.grad(reference.causal_attention(*qkv, params).square().sum(), inputs)
    expected = torch.autograd.grad(stock_attention(*qkv, params, stock_mask(50, params)).square().sum(), inputs)
    assert_close(actual, expected)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("last_keys", [30, 55, 130])
def test_the_tokens_of_an_image_see_each_other(rule, last_keys, monkeypatch):
    monkeypatch.setattr(reference, "chunk_elements", lambda on_gpu: 6 * 130 * 7)
    params = AttentionParams(6, 0.3, **RULES[rule])
    query, key, value = random_qkv(130)
    mask = stock_mask(130, params)
    mask[103:125, 103:125] = True
    mask[110, -last_keys] = True  # outside the window or the chunk
    mask[111, 111] = False
    expected = stock_attention(query, key, value, params, mask)
    assert_close(reference.causal_attention(query, key, value, params, mask), expected)

    cache = cache_of_nan(key, pages_for(130))
    span = Span(100, 130, [3, 1, 4, 0, 2])
    reference.store(key[:100], value[:100], cache, BatchMetadata([replace(span, start=0, end=100)], CPU))
    spoil_unseen(cache, span, mask)
    metadata = BatchMetadata([span], CPU)
    visible = mask[100:, -last_keys:]
    assert_close(
        reference.paged_attention(query[100:], key[100:], value[100:], params, cache, metadata, visible), expected[100:]
    )


def test_a_mask_of_visible_keys_that_does_not_fit_is_refused():
    params = AttentionParams(6, 0.3)
    query, key, value = random_qkv(4)
    for visible in (torch.ones(4, 4), torch.ones(3, 4).bool(), torch.ones(4, 3).bool(), torch.ones(4, 5).bool()):
        with pytest.raises(ValueError, match="expected a bool mask"):
            reference.causal_attention(query, key, value, params, visible)
    metadata = BatchMetadata([Span(0, 2, [0]), Span(0, 2, [1])], CPU)
    with pytest.raises(ValueError, match="one sequence, not 2"):
        reference.paged_attention(query, key, value, params, cache_of_nan(key, 2), metadata, torch.ones(4, 4).bool())


@pytest.mark.parametrize("instruction_set", instruction_sets())
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(("dtype", "mla_rank"), [(FLOAT8, 0), (FLOAT8, 30), (torch.bfloat16, 30)])
def test_native_fp8_and_mla_caches_hold_the_bytes_and_give_the_result_of_torch(instruction_set, rule, dtype, mla_rank):
    query, key, value = random_qkv(600, kv_heads=1 if mla_rank else 2, dim=42)
    key *= torch.logspace(-4, 0, 42)  # down to FP8's subnormals
    key[5, :, :2] = torch.tensor([1000.0, -1000.0])  # beyond its range
    query[..., :2] = 0
    if mla_rank:
        value = key[..., :mla_rank]
    params = AttentionParams(6, 0.2, **RULES[rule])
    pages = list(reversed(range(19)))

    def run(attend):
        if mla_rank:
            cache = KVCache.for_mla(19, 42, mla_rank, dtype, CPU)
        else:
            cache = replace(KVCache.empty(2, 19, 42, dtype, CPU), scales=(0.5, 0.3))
        cache.keys.fill_(torch.nan)
        cache.values.fill_(torch.nan)
        outputs = []
        for start, end in ((0, 598), (598, 599), (599, 600)):
            metadata = BatchMetadata([Span(start, end, pages)], CPU)
            outputs.append(attend(query[start:end], key[start:end], value[start:end], params, cache, metadata))
        return torch.cat(outputs), cache.keys.view(torch.uint8)

    actual, actual_bytes = run(CpuKernels(instruction_set).attend)
    expected, expected_bytes = run(reference.paged_attention)
    assert torch.equal(actual_bytes, expected_bytes)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("instruction_set", instruction_sets())
def test_nan_stays_nan_in_a_native_fp8_cache(instruction_set):
    query, key, value = random_qkv(4)
    value[2, 0, 5] = torch.nan
    cache = KVCache.empty(2, 1, 24, FLOAT8, CPU)
    metadata = BatchMetadata([Span(0, 4, [0])], CPU)
    out = CpuKernels(instruction_set).attend(query, key, value, AttentionParams(6, 0.2), cache, metadata)
    assert out[2:, :3, 5].isnan().all()
    assert out[:, 3:].isfinite().all()
