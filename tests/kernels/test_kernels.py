"""Every native kernel beside the reference path, on every instruction set that this machine has."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import snugfit
from snugfit.config.constants import ACTIVATION_GROUP_SIZE, PAGE_SIZE, PANEL_ROWS
from snugfit.kernels import _native
from snugfit.kernels.cpu.kernels import CpuKernels, instruction_sets, native_cpu
from snugfit.kernels.cpu.layers import PackedLinear
from snugfit.kernels.cpu.products import Int16Matrix
from snugfit.kernels.exact import exact_linear
from snugfit.kernels.interface import AttentionParams, BatchMetadata, KVCache, Span
from snugfit.kernels.reference import ReferenceKernels
from snugfit.weights import DenseWeight, IntegerWeight
from tests.helpers.gpu_cases import mxfp4_weight
from tests.helpers.matrices import KINDS, max_level, of_kind, on_the_int8_grid, random_weight
from tests.helpers.tiny import FAMILIES, MOE_FAMILIES, make_model, random_ids, relative_error

CPU = torch.device("cpu")
every_isa = pytest.mark.parametrize("isa", instruction_sets())


@pytest.fixture(autouse=True)
def several_threads():
    """For each test alone, so that the session's fixtures are made on the threads that other files use."""
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def native_and_reference(isa, weight, bias, x):
    layer = CpuKernels(isa).linear(weight, bias)
    assert isinstance(layer, PackedLinear)
    unpacked = torch.cat([chunk.dequantize() for chunk in layer.stored.row_chunks(1)])
    torch.testing.assert_close(unpacked, weight.dequantize(), rtol=1e-3, atol=weight.scales.abs().max().item() * 1e-6)
    return layer(x), ReferenceKernels(torch.float32).linear(weight, bias)(x)


@pytest.mark.slow
@every_isa
@given(
    bits=st.integers(2, 8),
    zeros=st.booleans(),
    rows=st.integers(1, 200),
    grouping=st.tuples(st.integers(1, 5), st.sampled_from([32, 64, 96, 128]))
    | st.tuples(st.just(1), st.integers(1, 300)),
    tokens=st.integers(1, 14) | st.sampled_from([71, 72, 73, 150]),
    scale=st.sampled_from([1e-9, 0.01, 1e6]),
)
@settings(max_examples=120)
def test_linear_equals_the_reference_on_odd_shapes(isa, bits, zeros, rows, grouping, tokens, scale):
    torch.manual_seed(rows)
    weight = random_weight(bits, rows, *grouping, scale, zeros)
    bias = torch.randn(rows) * scale if rows % 2 else None
    actual, expected = native_and_reference(isa, weight, bias, on_the_int8_grid(tokens, weight.shape[1], isa))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=scale * 2**bits * 0.01)


@pytest.mark.slow
@every_isa
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("tokens", [1, 5, 75])
def test_every_kind_of_weight_runs_natively_on_its_unpacked_values(isa, kind, tokens):
    torch.manual_seed(0)
    weight = of_kind(kind, 150, 384)
    bias = torch.randn(150) / 9
    layer = CpuKernels(isa).linear(weight, bias)
    x = torch.randn(tokens, weight.shape[1]).sign()
    unpacked = torch.cat([chunk.dequantize() for chunk in layer.stored.row_chunks(1)])
    assert isinstance(layer, PackedLinear)
    assert relative_error(layer(x), x @ unpacked.T + bias) < 1e-5
    assert relative_error(unpacked, weight.dequantize()) < (0.007 if kind.startswith(("nf4", "fp8")) else 1e-6)


@pytest.mark.slow
@every_isa
def test_mxfp4_of_the_shape_of_gpt_oss_runs_packed_at_any_scale(isa):
    torch.manual_seed(0)
    weight = mxfp4_weight(2880, 2880)
    row_shifts = torch.randint(-70, 100, (2880, 1))
    exponents = (weight.scales.view(torch.uint8) + row_shifts).clamp(min=0)
    weight = replace(weight, scales=exponents.to(torch.uint8).view(torch.float8_e8m0fnu))
    row_scales = torch.exp2(row_shifts[:, 0].float())
    bias = torch.randn(2880) * row_scales
    layer = CpuKernels(isa).linear(weight, bias)
    assert isinstance(layer, PackedLinear)
    values = weight.dequantize()
    for tokens in (1, 9):
        x = torch.randn(tokens, 2880).sign()
        torch.testing.assert_close(layer(x) / row_scales, (x @ values.T + bias) / row_scales, rtol=1e-5, atol=1e-3)


@pytest.mark.slow
@every_isa
@pytest.mark.parametrize("family", [*MOE_FAMILIES, "granite"])
def test_native_experts_give_what_they_give_one_by_one(isa, family, tmp_path, monkeypatch):
    monkeypatch.setenv("SNUGFIT_ISA", isa)
    source = make_model(tmp_path, family, **(FAMILIES | MOE_FAMILIES)[family])
    model = snugfit.load(source, device="cpu", load_in_4bit=True)
    is_fused = all(block.fused for block in model._engine.runner.model.blocks)
    assert is_fused == (family != "deepseek_v2")  # whose RoPE is in complex numbers
    for name in ("fuse_experts", "fuse"):
        monkeypatch.setattr(f"snugfit.model.placed.{name}", lambda *_: None)
    unfused = snugfit.load(source, device="cpu", load_in_4bit=True)
    actual = model.logits(random_ids(90))
    expected = unfused.logits(random_ids(90))
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.quantile(0.9) < 0.02


@every_isa
@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize("tokens", [1, 9])
def test_extreme_codes_and_activations_do_not_saturate(isa, bits, tokens):
    levels = torch.tensor([[-(2 ** (bits - 1))], [2 ** (bits - 1) - 1]]).expand(2, 256)
    weight = IntegerWeight.from_levels(levels, torch.ones(2, 2).bfloat16(), bits)
    for sign in (1.0, -1.0):
        actual, expected = native_and_reference(isa, weight, None, torch.full((tokens, 256), sign * max_level(isa)))
        assert torch.equal(actual, expected)


@every_isa
def test_rounding_activations_costs_under_one_percent(isa):
    torch.manual_seed(0)
    actual, expected = native_and_reference(isa, random_weight(4, 130, 4, 64), None, torch.randn(2, 5, 256))
    assert relative_error(actual, expected) < 0.01


@every_isa
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_non_finite_activations_reach_their_own_row_and_no_other(isa, bad):
    x = torch.randn(3, 64)
    x[1, 40] = bad
    x[2] = 0
    actual, _ = native_and_reference(isa, random_weight(4, 10, 2, 32), None, x)
    assert actual[0].isfinite().all()
    assert not actual[1].isfinite().any()
    assert not actual[2].any()


@pytest.mark.slow
@every_isa
@given(
    kv_heads=st.integers(1, 3),
    queries_per_kv=st.integers(1, 7),
    dim=st.sampled_from([6, 32, 48, 80, 128]),
    window=st.none() | st.integers(1, 70),
    softcap=st.sampled_from([None, 0.7, 50.0]),
    sequences=st.lists(st.tuples(st.integers(1, 90), st.integers(1, 40)), min_size=1, max_size=3),
)
def test_paged_attention_equals_the_reference_on_odd_shapes(
    isa, kv_heads, queries_per_kv, dim, window, softcap, sequences
):
    torch.manual_seed(dim)
    params = AttentionParams(kv_heads * queries_per_kv, dim**-0.5, window, softcap)
    page_tables = torch.randperm(15).view(3, 5).tolist()
    prefill = []
    next_chunk = []
    decode = []
    for (cached, new), pages in zip(sequences, page_tables, strict=False):
        prefill.append(Span(0, cached, pages))
        next_chunk.append(Span(cached, cached + new, pages))
        decode.append(Span(cached + new, cached + new + 1, pages))

    native_cache = KVCache.empty(kv_heads, 15, dim, torch.bfloat16, CPU)
    reference_cache = KVCache.empty(kv_heads, 15, dim, torch.bfloat16, CPU)
    for cache in (native_cache, reference_cache):  # what a page held before must not matter
        cache.keys.fill_(torch.nan)
        cache.values.fill_(torch.nan)

    for spans in (prefill, next_chunk, decode):
        metadata = BatchMetadata(spans, CPU)
        tokens = len(metadata.positions)
        query = torch.randn(tokens, params.heads, dim)
        key = torch.randn(tokens, kv_heads, dim)
        value = torch.randn(tokens, kv_heads, dim)
        actual = CpuKernels(isa).attend(query, key, value, params, native_cache, metadata)
        expected = ReferenceKernels(torch.bfloat16).attend(query, key, value, params, reference_cache, metadata)
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("isa", [isa for isa in instruction_sets() if isa.startswith("avx")])
@given(rows=st.integers(1, 300), columns=st.integers(1, 110), depth=st.integers(1, 300), transposed=st.booleans())
def test_rounded_products_are_close_on_odd_shapes_and_never_overflow(isa, rows, columns, depth, transposed):
    _, cpu = native_cpu(isa)
    a = torch.randn(depth, rows).T if transposed else torch.randn(rows, depth)
    b = torch.randn(depth, columns).T if transposed else torch.randn(columns, depth)
    a[0] = 3.0
    b[0] = -5.0
    left = Int16Matrix(a, cpu)
    assert relative_error(left.add_product(torch.ones(rows, columns), Int16Matrix(b, cpu)), 1 + a @ b.T) < 5e-4
    assert relative_error(left.add_product(torch.zeros(rows, rows), left).triu(), (a @ a.T).triu()) < 5e-4
    wider = torch.full((rows, columns + 3), 7.0)
    left.product(Int16Matrix(b, cpu), wider[:, 1:-2])
    assert relative_error(wider[:, 1:-2], a @ b.T) < 5e-4 and (wider[:, [0, -2, -1]] == 7).all()
    b[-1, -1] = torch.nan
    assert left.add_product(torch.zeros(rows, columns), Int16Matrix(b, cpu))[:, -1].isnan().all()


def test_large_float32_products_are_exact_whatever_the_strides():
    x = torch.randn(2, 256, 700)[..., :600]
    bias = torch.randn(300)
    for weight in (torch.randn(300, 600), torch.randn(600, 300).T, torch.randn(300, 900)[:, 300:]):
        assert relative_error(exact_linear(x, weight, bias), x.double() @ weight.double().T + bias) < 1e-6


def test_a_float_weight_of_several_uneven_chunks_gives_the_plain_product_and_gradient():
    values = torch.randn(2500, 1000).bfloat16()
    x = torch.randn(3, 1000)
    layer = ReferenceKernels(torch.float32).linear(DenseWeight(values), None)
    assert relative_error(layer(x), x @ values.float().T) < 1e-5
    (gradient,) = torch.autograd.grad(layer(x.requires_grad_()).sum(), x)
    assert relative_error(gradient[0], values.float().sum(0)) < 1e-5


@pytest.mark.parametrize("has_bfloat16", [False, True])
def test_prefill_is_rounded_to_bfloat16_only_on_a_cpu_that_has_it(monkeypatch, has_bfloat16):
    monkeypatch.setattr("snugfit.kernels.cpu.layers.has_fast_bfloat16", lambda: has_bfloat16)
    values = torch.randn(96, 256).bfloat16()
    bias = torch.randn(96).bfloat16()
    x = torch.randn(20, 256)
    error = relative_error(CpuKernels().linear(DenseWeight(values), bias)(x), x @ values.float().T + bias)
    if has_bfloat16:
        assert 1e-4 < error < 1e-2
    else:
        assert error < 1e-5


def test_python_and_native_code_agree_on_their_sizes():
    assert PAGE_SIZE == _native.PAGE_SIZE
    assert PANEL_ROWS == _native.PANEL_ROWS
    assert ACTIVATION_GROUP_SIZE == _native.RUN_SIZE


@pytest.mark.slow
def test_the_instruction_set_can_be_chosen_and_a_wrong_one_is_refused(compressed, monkeypatch):
    assert snugfit.load(compressed, device="cpu").kernels == instruction_sets()[0]
    monkeypatch.setenv("SNUGFIT_ISA", "Portable")
    assert snugfit.load(compressed, device="cpu").kernels == "portable"
    monkeypatch.setenv("SNUGFIT_ISA", "mmx")
    with pytest.raises(snugfit.InputError, match=r"SNUGFIT_ISA=mmx: this CPU has .*portable"):
        snugfit.load(compressed, device="cpu")


def test_a_packed_layer_is_no_larger_than_its_stored_weight():
    weight = random_weight(4, 128, 4, 64)
    assert CpuKernels().pack(weight).panels.nbytes == weight.nbytes == 128 * 256 * 4.25 / 8
