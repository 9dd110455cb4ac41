"""An MoE whose experts lie partly on the host gives the logits of one device."""

import math

import pytest
import torch

import snugfit
from snugfit.kernels.cpu.kernels import CpuKernels
from snugfit.kernels.cpu.layers import PackedExperts
from snugfit.kernels.cpu.panels import PanelWeight
from snugfit.kernels.triton.kernels import TritonKernels
from snugfit.model.placed import _weights_of
from snugfit.model.prefetch import Prefetcher
from snugfit.model.split_experts import SplitExperts
from snugfit.weights import CodebookWeight, IntegerWeight
from snugfit.weights.packing import pack
from tests.helpers.device_maps import offload_experts
from tests.helpers.gpus import device_of, fake_gpus
from tests.helpers.matrices import of_kind
from tests.helpers.routing import token_errors
from tests.helpers.tiny import MOE_FAMILIES, make_model, random_ids, relative_error, stock_logits

FAMILIES = MOE_FAMILIES | {
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 32},  # biases, and another gate
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 128, "head_dim": 32},  # densely routed
}


def splits_of(model):
    modules = [module for block in model._engine.runner.model.blocks for module in block.module.modules()]
    return [module.fused for module in modules if isinstance(getattr(module, "fused", None), SplitExperts)]


def logits_on_cpu_and_streamed(model, ids, monkeypatch):
    logits = []
    for min_tokens, unused in ((math.inf, "streamed"), (0, "on_host")):
        with monkeypatch.context() as patch:
            for split in splits_of(model):
                split.prefetcher.min_tokens = min_tokens
                if unused == "streamed":
                    patch.setattr(Prefetcher, "compute", None)
                else:
                    patch.setattr(split, "run_on_host", None)
            logits.append(model.logits(ids))
    return logits


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "count", "device"),
    [
        ("mixtral", 1, "cpu"),
        ("mixtral", 4, "disk"),
        ("deepseek_v2", 3, "cpu"),
        ("gpt_oss", 2, "cpu"),
        ("llama4_text", 2, "cpu"),
    ],
)
def test_split_experts_give_the_logits_of_transformers(tmp_path, monkeypatch, family, count, device):
    folder = make_model(tmp_path / "model", family, **FAMILIES[family])
    ids = random_ids(40)
    expected = stock_logits(folder, ids)
    offload_experts(monkeypatch, count, device)
    with fake_gpus(monkeypatch):
        model = snugfit.load(folder, dtype="float32", disk=True, disk_cache_dir=tmp_path / "cache")
        assert splits_of(model)
        for split in splits_of(model):
            weights = _weights_of(split.on_host)
            assert len(weights) == 3 * count
            assert {str(device_of(tensor)) for weight in weights for tensor in weight.tensors} == {"cpu"}
        for logits in logits_on_cpu_and_streamed(model, ids, monkeypatch):
            assert relative_error(logits, expected) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_packed_experts_run_on_the_native_kernels_in_the_planned_memory(tmp_path, out, monkeypatch, family):
    source = make_model(tmp_path / "source", family, **FAMILIES[family])
    snugfit.compress(source, out, algorithm="rtn", group_size=32, progress=False)
    ids = random_ids(40)
    expected = snugfit.load(out, dtype="float32", device="cpu").logits(ids)
    with fake_gpus(monkeypatch):
        model = snugfit.load(out, n_cpu_moe=1)
        (split,) = splits_of(model)
        is_reported = any("offloaded experts one by one" in sentence for sentence in model.plan.slow_paths)
        assert isinstance(split.run_on_host, PackedExperts) == (family == "mixtral") != is_reported
        held = sum(weight.nbytes for weight in _weights_of(split.on_host))
        assert 1 <= model.plan.devices[-1]["experts_bytes"] / held < 1.06  # the plan counts biases too
        assert model._engine.scheduler.max_batched_tokens == model.plan.max_num_batched_tokens == 4096
        for logits in logits_on_cpu_and_streamed(model, ids, monkeypatch):
            assert token_errors(logits, expected).median() < 0.03  # a few tokens may be ties in the router
        answers = model.generate(["a", "bc"], max_tokens=3, ignore_eos=True)
        assert [answer.completion_tokens for answer in answers] == [3, 3]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["int4 zeros", "int4 shuffled", "nvfp4"])
def test_streamed_panels_take_the_triton_kernel(monkeypatch, kind):
    torch.manual_seed(0)
    weight = of_kind(kind, 70, 256)
    x = torch.randn(19, weight.shape[1]).half()
    kernels = TritonKernels(torch.float16)
    with fake_gpus(monkeypatch):
        prefetcher = Prefetcher(kernels, x.device, x.dtype)
    output = prefetcher._multiply(x, CpuKernels().pack(weight))
    assert relative_error(output.float(), x.float() @ weight.dequantize().T) < 2e-3
    assert kernels.slow_paths.sentences == []


def integers(bits, columns, groups, has_zeros=False, is_shuffled=False):
    zeros = torch.randint(2**bits, (70, groups), dtype=torch.uint8) if has_zeros else None
    group_of = torch.randint(groups, (columns,), dtype=torch.int32) if is_shuffled else None
    words = pack(torch.randint(2**bits, (70, columns)), bits)
    return IntegerWeight(words, torch.randn(70, groups).bfloat16(), bits, columns, zeros, group_of)


def float4(columns, groups):
    words = torch.randint(256, (70, columns // 2), dtype=torch.uint8)
    codebook = CodebookWeight.from_float4(torch.zeros(1, 32), torch.ones(1, 1)).codebook
    return CodebookWeight(words, torch.rand(70, groups).bfloat16(), codebook, columns, divisor=3.0)


@pytest.mark.parametrize(
    "make_weight",
    [
        *(lambda bits=bits: integers(bits, 128, 2, has_zeros=bits % 3 != 1) for bits in range(2, 9)),
        lambda: integers(4, 72, 1),
        lambda: integers(4, 128, 4, has_zeros=True, is_shuffled=True),
        lambda: integers(4, 48, 3),
        lambda: float4(128, 4),
        lambda: float4(80, 5),
    ],
)
def test_panels_unpack_to_a_weight_with_the_same_products(make_weight):
    torch.manual_seed(0)
    weight = make_weight()
    panels = CpuKernels().pack(weight)
    assert isinstance(panels, PanelWeight)
    x = torch.randn(5, weight.shape[1])
    products = [panels.inputs(x) @ rows.unpacked().dequantize().T for rows in panels.row_chunks(1)]
    assert relative_error(torch.cat(products, -1), x @ weight.dequantize().T) < 1e-5
