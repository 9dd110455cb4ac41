"""What is handed to humming, judged by its own code around a stand-in for its CUDA kernels."""

import gc
import weakref

import pytest
import torch
from humming import ops, transform
from torch import nn
from torch.nn.functional import silu

import snugfit
from snugfit.kernels import reference
from snugfit.kernels.humming.kernels import HummingKernels
from snugfit.kernels.humming.weights import RepackedWeight
from snugfit.kernels.interface import InputFormat
from snugfit.weights import Float8Weight
from tests.gpu_check import is_kernel_failure
from tests.helpers.matrices import of_kind, random_weight
from tests.helpers.tiny import QUICK, make_model, random_ids, relative_error
from tests.kernels import fake_humming

KINDS = ["int2", "int3", "int4", "int6", "int8", "int4 in 16s", "int3 zeros", "int4 zeros", "mxfp4", "nvfp4", "fp8"]


def weight_of(kind, rows=96, columns=256):
    if kind == "w8":
        return random_weight(8, rows, 1, columns)
    if kind == "fp8 in 128s":
        return Float8Weight(of_kind("fp8", rows, columns).values, torch.rand(rows, columns // 128) / 999, 128)
    return of_kind(kind, rows, columns + 16 if kind == "nvfp4" else columns)


def finished(weight, bias=None, inputs=None):
    kernels = HummingKernels(torch.float16)
    layer = kernels.linear(kernels.pack(weight), bias)
    if inputs:
        kernels.allow_8bit_inputs(layer, inputs)
    kernels.finish(layer)
    return layer, kernels.slow_paths.sentences


def error_of(layer, weight, bias=0):
    x = torch.randn(2, 3, weight.shape[1]).half()
    return relative_error(layer(x).float(), x.float() @ weight.dequantize().T + bias)


@pytest.fixture
def launches(monkeypatch):
    torch.manual_seed(0)
    return fake_humming.install(monkeypatch, sm_version=90)


@pytest.mark.parametrize("kind", [*KINDS, "int4 shuffled", "fp8 in 128s", "Q4_0", "Q5_0", "Q8_0", "MXFP4"])
def test_humming_reads_each_kind_of_weight_as_it_is_meant(launches, kind):
    weight = weight_of(kind)
    bias = torch.randn(96).half()
    layer, slow_paths = finished(weight, bias)
    assert not slow_paths
    assert isinstance(layer.stored, RepackedWeight)
    assert error_of(layer, weight, bias) < 2e-3
    assert relative_error(layer.stored.dequantize(), weight.dequantize()) < 2e-3


@pytest.mark.parametrize(
    ("kind", "inputs", "sm_version", "dtype"),
    [
        ("w8", InputFormat(False, None), 75, torch.int8),
        ("fp8", InputFormat(True, None), 89, torch.float8_e4m3fn),
        ("fp8 in 128s", InputFormat(True, 128), 90, torch.float8_e4m3fn),
        ("fp8", InputFormat(True, None), 80, torch.float16),
    ],
)
def test_inputs_have_8_bits_where_the_gpu_has_such_tensor_cores(monkeypatch, kind, inputs, sm_version, dtype):
    launches = fake_humming.install(monkeypatch, sm_version)
    weight = weight_of(kind)
    layer, slow_paths = finished(weight, inputs=inputs)
    assert error_of(layer, weight) < 0.04
    assert launches[-1][0] == dtype
    assert len(slow_paths) == (dtype == torch.float16)


@pytest.mark.parametrize("kind", ["nf4", "int4 sharded", "fp8 blocks", "Q4_1", "Q6_K"])
def test_a_weight_that_humming_cannot_take_stays_with_triton(launches, kind):
    weight = weight_of(kind, rows=32)
    layer, [sentence] = finished(weight)
    assert "take Triton's matmul" in sentence
    assert error_of(layer, weight) < 2e-3
    assert not launches


@pytest.mark.parametrize("fault", [lambda inputs, **_: inputs.new_ones(len(inputs), 32), lambda **_: 1 / 0])
def test_a_humming_kernel_that_is_wrong_gives_way_to_triton(launches, monkeypatch, fault):
    monkeypatch.setattr(ops, "humming_gemm", fault)
    weight = weight_of("int4", rows=32)
    layer, [sentence] = finished(weight)
    assert is_kernel_failure(sentence)
    assert error_of(layer, weight) < 2e-3
    assert layer.checks.can_replay


def test_running_out_of_memory_costs_only_that_layer(launches, monkeypatch):
    def out_of_memory(*_, **__):
        raise torch.OutOfMemoryError

    kernels = HummingKernels(torch.float16)
    first, second = (kernels.linear(weight_of("int4"), None) for _ in range(2))
    with monkeypatch.context() as patch:
        patch.setattr(transform, "transform_humming_weight", out_of_memory)
        kernels.finish(first)
    kernels.finish(second)
    assert [isinstance(layer.stored, RepackedWeight) for layer in (first, second)] == [False, True]
    assert not any(map(is_kernel_failure, kernels.slow_paths.sentences))


@pytest.mark.parametrize("kind", ["int4 zeros", "nvfp4", "fp8"])
def test_experts_are_stacked_and_their_first_copy_is_freed(launches, kind):
    """This rank has experts 1 to 3 of 5."""
    kernels = HummingKernels(torch.float16)
    experts = [nn.ModuleList(kernels.linear(weight_of(kind, 128, 128), None) for _ in range(3)) for _ in range(3)]
    matrices = [[layer.stored.dequantize() for layer in expert] for expert in experts]
    codes = [weakref.ref(layer.stored.tensors[0]) for expert in experts for layer in expert]
    hidden = torch.randn(7, 128).half() / 8
    topk_ids = torch.stack([torch.randperm(5)[:2] for _ in range(7)])
    topk_weights = torch.rand(7, 2).half()
    expected = torch.zeros(7, 128)
    for index, (gate, up, down) in enumerate(matrices, 1):
        shares = (topk_weights * (topk_ids == index)).sum(1, keepdim=True)
        expected += shares * (silu(hidden.float() @ gate.T) * (hidden.float() @ up.T) @ down.T)

    stages = [[[gate, up], [down]] for gate, up, down in experts]
    fused = kernels.experts([[], *stages, []], one_by_one=lambda *_: expected)
    kernels.finish(nn.ModuleList(experts))
    assert relative_error(fused(hidden, topk_ids, topk_weights).float(), expected) < 4e-3
    assert relative_error(experts[1][2](hidden).float(), hidden.float() @ matrices[1][2].T) < 2e-3
    assert not kernels.slow_paths.sentences
    assert not any(alive() is not None for alive in codes)


@pytest.mark.slow
def test_a_w8a8_model_runs_fused_on_8_bits_and_holds_one_copy(tmp_path, monkeypatch):
    source = make_model(tmp_path / "source", num_hidden_layers=1)
    snugfit.compress(source, tmp_path / "out", scheme="W8A8", **QUICK)
    ids = random_ids(6)
    expected = snugfit.load(tmp_path / "out", dtype="float32").logits(ids)
    launches = fake_humming.install(monkeypatch, sm_version=90)
    codes = []

    class Kernels(HummingKernels):
        def linear(self, weight, bias):
            layer = super().linear(weight, bias)
            if layer.operand:
                codes.append(weakref.ref(weight.words))
            return layer

    def dequantized_product(x, operand, _):  # the interpreter would take a minute
        levels = operand.codes.view(torch.uint8).float() - 128
        return (x.float() @ (levels * operand.scales).T).half()

    monkeypatch.setattr("snugfit.kernels.triton.layers.multiply", dequantized_product)
    monkeypatch.setattr("snugfit.kernels.triton.attention.attend", reference.attend_to_cache)
    monkeypatch.setattr("snugfit.model.placed.kernels_for", lambda _, dtype, __, slow_paths: Kernels(dtype, slow_paths))
    monkeypatch.setattr("snugfit.planner.obstacles.kernels_obstacle", lambda *_, **__: None)
    model = snugfit.load(tmp_path / "out", dtype="float16", enforce_eager=True)
    launches.clear()
    assert relative_error(model.logits(ids), expected) < 0.03
    assert [dtype for dtype, _ in launches] == [torch.int8] * 4
    assert not any(map(is_kernel_failure, model.plan.slow_paths))
    gc.collect()
    assert [alive() is None for alive in codes] == [True] * 7
