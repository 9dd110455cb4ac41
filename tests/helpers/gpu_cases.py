"""The errors of the Triton kernels against the reference, in the interpreter or on a real GPU."""

from dataclasses import replace

import torch

from snugfit.config.constants import PAGE_SIZE
from snugfit.kernels import reference
from snugfit.kernels.interface import AttentionParams, BatchMetadata, KVCache, Span
from snugfit.kernels.triton import attention
from snugfit.kernels.triton.experts import Routing, Stack
from snugfit.kernels.triton.matmul import multiply
from snugfit.kernels.triton.operands import arranged, operand_of
from snugfit.weights import CodebookWeight
from snugfit.weights.codebook import float4_codebook
from tests.helpers.matrices import of_kind
from tests.helpers.tiny import relative_error

ATTENTIONS = ["grouped", "sliding and softcapped", "chunked with sinks", "sliding with sinks", "fp8", "mla"]
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}


def mxfp4_weight(rows, columns):
    """As gpt-oss's gate: every other row of a tensor. Scales span 2^-40 to 2^2, and a few groups have the lowest."""
    words = torch.randint(256, (2 * rows, columns // 2), dtype=torch.uint8)
    exponents = torch.randint(-40, 3, (2 * rows, columns // 32)) + 127
    exponents[:, ::7] = 0
    scales = exponents.to(torch.uint8).view(torch.float8_e8m0fnu)
    return CodebookWeight(words[::2], scales[::2], float4_codebook(words.device), columns)


def linear_error(kind, rows, columns, tokens, dtype, device):
    torch.manual_seed(0)
    weight = of_kind(kind, rows, columns).to(device)
    x = torch.randn(tokens, weight.shape[1], device=device).to(dtype)
    actual = multiply(x, operand_of(arranged(weight)))
    expected = x.float() @ weight.dequantize().T
    return relative_error(actual.float(), expected)


def experts_error(kind, columns, dtype, device):
    """The larger of the errors for one token and for many. Experts -1 and 3 belong to another rank."""
    torch.manual_seed(0)
    weights = [of_kind(kind, 24, columns).to(device) for _ in range(3)]
    stack = Stack.of([operand_of(arranged(weight)) for weight in weights])
    matrices = [weight.dequantize() for weight in weights]
    matrices.append(torch.zeros_like(matrices[0]))  # indices -1 and 3 both reach this one
    dense = torch.stack(matrices)

    one_token = torch.tensor([[2, 3, 0, -1]])
    many_tokens = torch.randint(-1, 4, (21, 2)).clamp(max=torch.tensor([0, 3]))
    errors = []
    for chosen in (one_token.to(device), many_tokens.to(device)):
        x = torch.randn(len(chosen), dense.shape[2], device=device).to(dtype)
        expected = torch.einsum("tk,tcnk->tcn", x.float(), dense[chosen]).flatten(0, 1)
        actual = stack.multiply(x, Routing(chosen, 3, allow_gemv=True))
        errors.append(relative_error(actual.float(), expected))
    return _max_or_nan(errors)


def attention_error(case, dtype, device, dim=40, kv_heads=2, heads=6):
    """The largest error over two chunks of prefill and one decode step, for a batch of two sequences."""
    torch.manual_seed(0)
    if case == "mla":
        kv_heads = 1
        dim = 48
        value_dim = 32
        cache = KVCache.for_mla(8, dim, value_dim, dtype, device)
    else:
        value_dim = dim
        cache_dtype = torch.float8_e4m3fn if case == "fp8" else dtype
        cache = KVCache.empty(kv_heads, 8, dim, cache_dtype, device)
    if case == "fp8":
        cache = replace(cache, scales=(0.5, 0.25))
    cache.keys.fill_(torch.nan)  # so that reading an unwritten slot shows
    cache.values.fill_(torch.nan)

    params = AttentionParams(heads, scale=0.3)
    if "sliding" in case:
        params = replace(params, window=37)
    if "softcapped" in case:
        params = replace(params, softcap=2.0)
    if "chunked" in case:
        params = replace(params, chunk=45)
    if "sinks" in case:
        sinks = torch.randn(heads, device=device) + 4
        sinks[0] = -torch.inf
        params = replace(params, sinks=sinks)

    long_pages = [5, 0, 7, 2]
    short_pages = [3]
    batches = [
        [Span(0, 70, long_pages), Span(0, 3, short_pages)],
        [Span(70, 99, long_pages), Span(3, 5, short_pages)],
        [Span(99, 100, long_pages), Span(5, 6, short_pages)],
    ]
    errors = []
    for spans in batches:
        _spoil_passed_slots(cache, spans[0], params)
        metadata = BatchMetadata(spans, device)
        tokens = len(metadata.slot_mapping)
        query = torch.randn(tokens, heads, dim, device=device).to(dtype)
        key = torch.randn(tokens, kv_heads, dim, device=device).to(dtype)
        value = torch.randn(tokens, kv_heads, dim, device=device).to(dtype)
        if case == "mla":
            value = key[..., :value_dim]
        # The reference also writes the keys and values that the kernel reads from the KV cache.
        expected = reference.paged_attention(query.float(), key, value, params, cache, metadata)
        actual = attention.attend(query, value_dim, params, cache, metadata)
        errors.append(relative_error(actual.float(), expected))
    return _max_or_nan(errors)


def _spoil_passed_slots(cache, span, params):
    """Writes NaN to the slots before the span's window or chunk, as their pages may have been reused."""
    passed = 0
    if params.window:
        passed = span.start + 1 - params.window
    if params.chunk:
        passed = span.start // params.chunk * params.chunk
    for position in range(passed):
        page = span.pages[position // PAGE_SIZE]
        cache.keys[:, page, :, position % PAGE_SIZE] = torch.nan
        cache.values[:, page, position % PAGE_SIZE] = torch.nan


def _max_or_nan(errors):
    """Python's own max can pass over a NaN."""
    return torch.tensor(errors).max().item()
