"""Whole GGUF models of mixed types on each path, beside the float32 reference path and beside the plan."""

import pytest
import torch

import snugfit
from snugfit.config.constants import has_native_kernel
from snugfit.config.gguf_types import GGUF_SCHEMES
from snugfit.kernels.cpu.kernels import CpuKernels
from snugfit.kernels.cpu.layers import PackedLinear
from snugfit.kernels.cpu.panels import PanelWeight
from snugfit.planner.inventory import LINEAR, ParameterInfo
from snugfit.planner.sizes import ComputeMode, _held_bytes
from tests.helpers.device_maps import place_on
from tests.helpers.gpus import fake_gpus
from tests.helpers.matrices import GGUF_TYPES, of_kind
from tests.helpers.tiny import make_model, random_ids, relative_error

SHAPES = {
    "llama": {"hidden_size": 256, "intermediate_size": 768, "tie_word_embeddings": True},
    "mixtral": {"hidden_size": 256, "intermediate_size": 96, "num_local_experts": 3, "num_experts_per_tok": 3},
}
SHORT = {"max_model_len": 32}


@pytest.fixture(scope="module", params=SHAPES)
def case(request, tmp_path_factory):
    """The source, its file, and the logits of the file's exact weights."""
    folder = tmp_path_factory.mktemp("gguf")
    source = make_model(folder / "source", request.param, **SHAPES[request.param])
    file = folder / "model.gguf"
    snugfit.compress(source, file, scheme="Q4_K_M", algorithm="rtn", progress=False)
    with snugfit.load(file, dtype="float32", **SHORT) as model:
        return source, file, model.logits(random_ids(20))


@pytest.mark.slow
def test_every_block_is_fused_and_the_output_layer_is_packed(case):
    _, file, expected = case
    with snugfit.load(file, **SHORT) as model:
        placed = model._engine.runner.model
        assert model.plan.slow_paths == []
        assert all(block.fused for block in placed.blocks)
        assert isinstance(placed.head, PackedLinear)
        assert relative_error(model.logits(random_ids(20)), expected) < 0.03


@pytest.mark.slow
def test_ranks_shard_the_superblocks(case, in_threads):
    _, file, expected = case
    with snugfit.load(file, tensor_parallel_size=2, **SHORT) as model:
        assert not any("reference" in sentence for sentence in model.plan.slow_paths)
        assert relative_error(model.logits(random_ids(20)), expected) < 0.03


@pytest.mark.slow
def test_panels_are_read_from_disk_and_unpacked_on_a_gpu(case, tmp_path, monkeypatch):
    _, file, expected = case
    place_on(monkeypatch, ["disk", "cuda:0"], "cuda:0")
    monkeypatch.setattr(
        "snugfit.model.prefetch.Prefetcher.measure_min_tokens", lambda self, _: setattr(self, "min_tokens", 2)
    )
    with fake_gpus(monkeypatch, count=1), snugfit.load(file, disk=True, disk_cache_dir=tmp_path, **SHORT) as model:
        assert relative_error(model.logits(random_ids(20)).float(), expected) < 0.05


@pytest.mark.slow
def test_the_plan_of_a_mix_counts_the_weights_that_its_file_has(case):
    source, file, _ = case
    planned = snugfit.plan(source, scheme="Q4_K_M", **SHORT).devices[0]["weights_bytes"]
    assert planned == snugfit.plan(file, **SHORT).devices[0]["weights_bytes"]


@pytest.mark.parametrize("type_name", GGUF_TYPES)
@pytest.mark.parametrize("columns", [range(768), range(384, 768)], ids=str)
def test_the_plan_counts_the_bytes_that_a_shard_takes(type_name, columns):
    torch.manual_seed(0)
    weight = of_kind(type_name, 70, 768).slice_columns(columns)
    layer = CpuKernels().linear(weight, None)
    parameter = ParameterInfo("layer", (70, 768), "U8", LINEAR, GGUF_SCHEMES[type_name])
    in_panels = _held_bytes(parameter, *weight.shape, ComputeMode(on_gpu=False, is_native=True, itemsize=4))
    on_gpu = _held_bytes(parameter, *weight.shape, ComputeMode(on_gpu=True, is_native=False, itemsize=2))
    # The plan leaves out a codebook's 16 values.
    assert 0 <= layer.stored.nbytes + layer.bias.nbytes - in_panels <= 16
    assert 0 <= weight.nbytes - on_gpu <= 64


@pytest.mark.parametrize("type_name", GGUF_TYPES)
def test_the_plan_knows_which_shards_the_native_kernels_take(type_name):
    weight = of_kind(type_name, 2, 512)
    for columns in (range(160, 320), range(80, 320), range(48, 144), range(16, 32), range(40, 280)):
        is_native = isinstance(CpuKernels().pack(weight.slice_columns(columns)), PanelWeight)
        assert has_native_kernel(GGUF_SCHEMES[type_name], columns) == is_native


def test_a_shard_that_no_kernel_takes_is_reported(tmp_path):
    source = make_model(tmp_path, num_attention_heads=16, num_key_value_heads=1, head_dim=16)
    plan = snugfit.plan(source, scheme="Q4_K_M", tensor_parallel_size=3, **SHORT)
    assert any("Shards of self_attn.o_proj take the reference path" in sentence for sentence in plan.slow_paths)
