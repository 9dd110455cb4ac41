"""The native block, which keeps the addresses of a layer's KV cache and sinks between calls."""

import weakref

import pytest
import torch

from snugfit.kernels.cpu.kernels import CpuKernels
from snugfit.kernels.interface import AttentionParams, BatchMetadata, KVCache, Span
from snugfit.kernels.sublayers import MLP, Norm, PlainBlock, Residual, SelfAttention
from tests.helpers.matrices import random_weight

CPU = torch.device("cpu")


def make_block():
    """Four query heads and two KV heads of 16."""
    torch.manual_seed(0)
    kernels = CpuKernels()
    query, key, value, out, gate, up, down = (
        kernels.linear(random_weight(4, rows, 2, 32), None) for rows in (64, 32, 32, 64, 64, 64, 64)
    )
    residual = Residual(Norm(torch.ones(64), 1e-6))
    return kernels.block(PlainBlock(residual, SelfAttention([query, key, value], out), residual, MLP([gate, up], down)))


def make_cache(dtype=torch.bfloat16):
    cache = KVCache.empty(2, 1, 16, dtype, CPU)
    cache.keys.fill_(torch.nan)
    return cache


def run(block, params, cache):
    hidden = torch.randn(5, 64, generator=torch.Generator().manual_seed(0))
    return block(hidden, torch.ones(5, 16), torch.zeros(5, 16), params, cache, BatchMetadata([Span(0, 5, [0])], CPU))


def test_a_block_follows_new_parameters_and_a_new_cache_and_keeps_no_cache_alive():
    block = make_block()
    cache = make_cache()
    plain = run(block, AttentionParams(4, 0.25), cache)
    for params in (AttentionParams(4, 0.25, chunk=2), AttentionParams(4, 0.25, sinks=torch.ones(8)[::2])):
        expected = run(make_block(), params, make_cache())
        assert not torch.allclose(expected, plain)
        for _ in range(2):
            assert torch.equal(run(block, params, cache), expected)

    other_cache = make_cache()
    run(block, params, other_cache)
    assert other_cache.keys[..., :5].isfinite().all()
    keys = weakref.ref(other_cache.keys)
    del other_cache
    assert keys() is None


@pytest.mark.parametrize(
    ("params", "dtype", "message"),
    [
        (AttentionParams(4, 0.25), torch.float16, "bfloat16 or FP8 KV cache"),
        (AttentionParams(6, 0.25), torch.bfloat16, "the block projects 128"),
        (AttentionParams(3, 0.25), torch.bfloat16, "cannot serve 3 query heads"),
        (AttentionParams(4, 0.25, sinks=torch.ones(2)), torch.bfloat16, "float32 rows of 4"),
        (AttentionParams(4, 0.25, sinks=torch.ones(4).bfloat16()), torch.bfloat16, "float32 rows of 4"),
    ],
)
def test_a_block_refuses_what_native_code_would_misread(params, dtype, message):
    with pytest.raises(ValueError, match=message):
        run(make_block(), params, make_cache(dtype))
