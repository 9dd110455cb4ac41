"""gpt-oss as it is published, with its experts stacked and packed in MXFP4."""

import shutil

import gguf
import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import snugfit
from snugfit.architectures.meta_model import MetaModel
from snugfit.checkpoint.reader import Checkpoint
from snugfit.formats.codecs import read_weight
from snugfit.formats.codecs.slices import read_slice
from snugfit.weights import CodebookWeight
from tests.helpers.foreign import assert_same_weights, weights_of
from tests.helpers.layer_kinds import make_kind
from tests.helpers.tiny import QUICK, edit_json, edit_tensors, random_ids, relative_error, stock_logits, tensors_of

IDS = random_ids(24)
FLOAT_MODULES = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]


def pack_at_random(tensors):
    generator = torch.Generator().manual_seed(0)
    for name in [name for name, tensor in tensors.items() if tensor.ndim == 3]:
        experts, inputs, outputs = tensors.pop(name).shape
        groups = (experts, outputs, inputs // 32)
        tensors[f"{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8, generator=generator)
        tensors[f"{name}_scales"] = torch.randint(119, 122, groups, dtype=torch.uint8, generator=generator)


def unpack(tensors):
    for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
        tensors[name] = convert_moe_packed_tensors(tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales"))


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    folder = make_kind(tmp_path_factory.mktemp("packed"), "sinks", intermediate_size=128)
    edit_tensors(folder, pack_at_random)
    config = {"quant_method": "mxfp4", "modules_to_not_convert": FLOAT_MODULES}
    edit_json(folder / "config.json", quantization_config=config)
    return folder


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory, packed):
    """The same model in floats, as transformers unpacks it."""
    folder = make_kind(tmp_path_factory.mktemp("unpacked"), "sinks", intermediate_size=128)
    shutil.copy(packed / "model.safetensors", folder)
    edit_tensors(folder, unpack)
    return folder


def test_the_experts_stay_packed_and_have_transformers_values(packed, unpacked):
    expected = weights_of(unpacked)
    assert_same_weights(weights_of(packed), expected)
    meta_model = MetaModel(Checkpoint(packed))
    for layer in ("gate_proj", "up_proj", "down_proj"):
        name = f"model.layers.1.mlp.experts.2.{layer}.weight"
        entry = meta_model.entries[name]
        weight = read_weight(meta_model.checkpoint, entry)
        assert isinstance(weight, CodebookWeight) and weight.words.is_contiguous()
        assert entry.nbytes(meta_model.checkpoint) == weight.words.nbytes + weight.scales.nbytes
        shard = read_slice(meta_model.checkpoint, entry, range(64, 128), range(32, 96))
        assert torch.equal(shard.dequantize(), expected[name][64:, 32:96])


def test_inspect_counts_the_real_parameters(packed, unpacked):
    found = snugfit.inspect(packed)
    assert (found.format, found.bits_per_weight, found.problems) == ("mxfp4", 4.25, [])
    assert found.parameters == snugfit.inspect(unpacked).parameters
    assert [engine for engine, verdict in found.engines.items() if not verdict["ok"]] == ["llama.cpp"]


@pytest.mark.slow
def test_it_runs_and_verifies(packed, unpacked):
    expected = stock_logits(unpacked, IDS)
    assert relative_error(snugfit.load(packed, dtype="float32").logits(IDS), expected) < 1e-4
    assert relative_error(snugfit.load(packed).logits(IDS), expected) < 0.1
    assert snugfit.verify(packed, against=unpacked, progress=False).passed


@pytest.mark.slow
def test_the_plan_is_the_same_from_the_config_alone(packed, unpacked, tmp_path):
    for file in ("config.json", "tokenizer.json"):
        shutil.copy(packed / file, tmp_path)
    described, stored = (snugfit.plan(folder).to_dict()["devices"][0]["weights_bytes"] for folder in (tmp_path, packed))
    assert described == stored < 0.6 * snugfit.plan(unpacked).to_dict()["devices"][0]["weights_bytes"]


@pytest.mark.parametrize("options", [{"engine": "vllm"}, {"engine": "transformers"}, {"format": "compressed-tensors"}])
def test_convert_keeps_the_values_and_for_an_engine_the_layout(packed, out, options):
    assert snugfit.convert(packed, out, progress=False, **options).lossless
    assert_same_weights(weights_of(out), weights_of(packed))
    is_as_published = tensors_of(out).keys() == tensors_of(packed).keys()
    assert is_as_published == snugfit.inspect(out).engines["vllm"]["ok"] == ("engine" in options)


def test_convert_to_bf16_writes_the_stacks_that_transformers_reads(packed, unpacked, out):
    snugfit.convert(packed, out, format="bf16", allow_lossy=True, progress=False)
    assert_same_weights(tensors_of(out), tensors_of(unpacked))


def test_gguf_keeps_the_experts_in_mxfp4(packed, unpacked, tmp_path):
    assert snugfit.convert(packed, tmp_path / "model.gguf", progress=False).lossless
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(tmp_path / "model.gguf").tensors}
    up = tensors["blk.1.ffn_up_exps.weight"]
    expected = tensors_of(unpacked)["model.layers.1.mlp.experts.gate_up_proj"][..., 1::2].transpose(1, 2)
    assert up.tensor_type.name == "MXFP4"
    assert torch.equal(torch.tensor(gguf.dequantize(up.data, up.tensor_type)), expected.float())


@pytest.mark.slow
def test_it_is_a_source_of_compress(packed, out, data):
    report = snugfit.compress(packed, out, scheme="W8A16", data=data, **QUICK)
    assert report.passed and sum(report.schemes.values()) == 2 * (4 + 4 * 3)


def test_scales_that_do_not_fit_the_blocks_are_an_error(packed, out):
    name = "model.layers.0.mlp.experts.down_proj_scales"
    shutil.copytree(packed, out)
    edit_tensors(out, lambda tensors: tensors.update({name: tensors[name][:, 1:].clone()}))
    with pytest.raises(snugfit.InputError, match="down_proj_scales has shape"):
        snugfit.inspect(out)
