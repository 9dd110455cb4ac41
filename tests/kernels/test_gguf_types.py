"""GGUF's types on the native kernels, beside the values that the gguf library gives for the same bytes."""

from dataclasses import replace

import gguf
import pytest
import torch
from torch.nn.functional import silu

from snugfit.formats.codecs.gguf_blocks import decode_blocks
from snugfit.kernels.cpu.kernels import CpuKernels, instruction_sets
from snugfit.kernels.cpu.layers import JoinedLinear, PackedLinear
from snugfit.kernels.interface import AttentionParams, BatchMetadata, KVCache, Span
from snugfit.kernels.sublayers import MLP, Norm, PlainBlock, Residual, SelfAttention
from snugfit.model.loader import look_up_rows
from snugfit.weights.packing import pack
from tests.helpers.matrices import GGUF_TYPES, gguf_bytes, of_kind, on_the_int8_grid
from tests.helpers.tiny import relative_error

CPU = torch.device("cpu")
K_QUANTS = ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
every_isa = pytest.mark.parametrize("isa", instruction_sets())
every_type = pytest.mark.parametrize("type_name", GGUF_TYPES)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def weight_and_values(type_name, rows, columns):
    data = gguf_bytes(type_name, rows, columns)
    values = gguf.dequantize(data.numpy(), gguf.GGMLQuantizationType[type_name])
    return decode_blocks(type_name, data), torch.from_numpy(values)


@every_isa
@every_type
def test_a_layer_multiplies_by_the_values_of_the_gguf_library(isa, type_name):
    for columns in (256, 768):
        weight, values = weight_and_values(type_name, 70, columns)
        bias = torch.randn(70)
        layer = CpuKernels(isa).linear(weight, bias)
        assert isinstance(layer, PackedLinear)
        for tokens in (1, 2, 3, 4, 5, 6, 7, 75):
            x = on_the_int8_grid(tokens, columns, isa)
            assert relative_error(layer(x), x @ values.T + bias) < 2e-6


@every_type
def test_panels_hold_the_exact_values_in_about_the_bytes_of_the_file(type_name):
    weight, values = weight_and_values(type_name, 128, 512)
    packed = CpuKernels().pack(weight)
    chunks = list(packed.row_chunks(1))
    torch.testing.assert_close(torch.cat([chunk.dequantize() for chunk in chunks]), values, rtol=2e-7, atol=0)
    torch.testing.assert_close(chunks[1].unpacked().dequantize(), values[64:], rtol=2e-7, atol=0)
    extra_bits = 8 * (packed.panels.nbytes - gguf_bytes(type_name, 128, 512).nbytes) / values.numel()
    assert extra_bits == {"MXFP4": 1 / 4, "IQ4_XS": 1 / 16}.get(type_name, 0)


@every_type
def test_an_embedding_is_looked_up_exactly(type_name):
    weight, values = weight_and_values(type_name, 9, 256)
    ids = torch.tensor([[8, 0, 8], [3, 4, 1]])
    assert torch.equal(look_up_rows(weight, ids), values[ids])


@every_isa
@pytest.mark.parametrize("type_name", K_QUANTS)
def test_extreme_codes_and_activations_do_not_overflow(isa, type_name):
    weight = of_kind(type_name, 2, 256)
    codes = torch.tensor([[0], [2**weight.bits - 1]]).expand(2, 256)
    weight = replace(weight, words=pack(codes, weight.bits))
    layer = CpuKernels(isa).linear(weight, None)
    for tokens, value in [(1, 127.0), (1, -127.0), (9, 127.0), (9, -127.0)]:
        x = torch.full((tokens, 256), value)
        torch.testing.assert_close(layer(x), x @ weight.dequantize().T, rtol=1e-4, atol=1e-2)


@pytest.mark.parametrize("type_name", [*K_QUANTS, "Q5_1", "IQ4_XS"])
@pytest.mark.parametrize("columns", [range(256, 768), range(192, 576), range(32, 128), range(96, 768)], ids=str)
def test_a_shard_runs_natively_even_if_it_cuts_a_superblock(type_name, columns):
    weight, values = weight_and_values(type_name, 5, 768)
    layer = CpuKernels().linear(weight.slice_columns(columns), None)
    x = on_the_int8_grid(3, len(columns))
    assert isinstance(layer, PackedLinear)
    assert relative_error(layer(x), x @ values[:, columns].T) < 2e-6


def test_layers_of_every_type_share_one_input():
    kernels = CpuKernels()
    weights, values = zip(*(weight_and_values(name, 20, 256) for name in GGUF_TYPES), strict=True)
    joined = JoinedLinear([kernels.linear(weight, None) for weight in weights])
    x = on_the_int8_grid(5, 256)
    assert relative_error(joined(x), x @ torch.cat(values).T) < 2e-6


@every_isa
def test_a_block_of_mixed_types_is_fused(isa):
    """A lone token attends only to itself, so attention gives its values."""
    kernels = CpuKernels(isa)
    names = ["Q3_K", "Q2_K", "Q6_K", "Q5_K", "Q4_K", "IQ4_XS", "Q5_0"]
    weights, values = zip(*(weight_and_values(name, 256, 256) for name in names), strict=True)
    query, key, value, out, gate, up, down = (kernels.linear(weight, None) for weight in weights)
    residual = Residual(Norm(torch.ones(256), 1e-6))
    block = kernels.block(
        PlainBlock(residual, SelfAttention([query, key, value], out), residual, MLP([gate, up], down))
    )

    _, _, value, out, gate, up, down = (matrix.T for matrix in values)
    hidden = torch.randn(1, 256)
    expected = hidden + torch.rms_norm(hidden, [256]) @ value @ out
    normed = torch.rms_norm(expected, [256])
    expected += (silu(normed @ gate) * (normed @ up)) @ down
    cache = KVCache.empty(4, 1, 64, torch.bfloat16, CPU)
    metadata = BatchMetadata([Span(0, 1, [0])], CPU)
    actual = block(hidden, torch.ones(1, 64), torch.zeros(1, 64), AttentionParams(4, 0.125), cache, metadata)
    assert relative_error(actual, expected) < 0.02
