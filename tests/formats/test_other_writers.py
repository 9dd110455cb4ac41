"""ModelOpt, AutoRound and MXFP8. Each checkpoint has a twin in floats, which stock transformers runs."""

import json
import shutil

import pytest
import torch
import transformers
from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8

import snugfit
from snugfit.architectures.meta_model import MetaModel
from snugfit.checkpoint.reader import Checkpoint
from snugfit.formats.codecs import read_weight
from snugfit.formats.codecs.slices import read_slice
from tests.helpers.foreign import assert_same_weights, to_gptq, weights_of
from tests.helpers.tiny import (
    MOE_FAMILIES,
    edit_json,
    edit_tensors,
    make_model,
    random_ids,
    relative_error,
    stock,
    stock_logits,
    tensors_of,
)

IDS = random_ids(16)
K_PROJ = "model.layers.0.self_attn.k_proj"
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def fp8(weight, block, scale_shape):
    """Returns a layer's tensors, and the weight that they stand for."""
    rows, columns = weight.shape
    blocks = weight.view(rows // block[0], block[0], columns // block[1], block[1])
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    values = (blocks / scales).to(torch.float8_e4m3fn)
    tensors = {"weight": values.view(rows, columns), "weight_scale": scales.view(scale_shape or scales.shape)}
    return tensors, (values.float() * scales).view(rows, columns)


def fp8_by_tensor(weight):
    tensors, twin = fp8(weight, weight.shape, (1,))
    return tensors | {"weight_scale": tensors["weight_scale"][0], "input_scale": torch.tensor(0.02)}, twin


def fp8_by_row(weight):
    return fp8(weight, (1, weight.shape[1]), (-1,))


def fp8_by_block(weight):
    return fp8(weight, (32, 32), None)


def mxfp8(weight):
    groups = weight.unflatten(1, (-1, 32))
    exponents = (groups.abs().amax(-1, keepdim=True) / 448).log2().ceil()
    values = (groups / 2**exponents).to(torch.float8_e4m3fn)
    tensors = {"weight": values.flatten(1), "weight_scale": (exponents[..., 0] + 127).byte()}
    return tensors, (values.float() * 2**exponents).flatten(1)


def mxfp8_as_fp8(weight):
    tensors, twin = mxfp8(weight)
    return {"weight": tensors["weight"], "weight_scale_inv": tensors["weight_scale"]}, twin


def nvfp4(weight):
    groups = weight.unflatten(1, (-1, 16))
    second_scale = weight.abs().max() / (6 * 448)
    scales = (groups.abs().amax(-1, keepdim=True) / 6 / second_scale).to(torch.float8_e4m3fn)
    steps = scales.float() * second_scale
    values = E2M1[((groups / steps).abs()[..., None] - E2M1).abs().argmin(-1)] * groups.sign()
    tensors = {
        "weight": pack_fp4_to_uint8(values.flatten(1)),
        "weight_scale": scales[..., 0],
        "weight_scale_2": second_scale,
        "input_scale": torch.tensor(0.004),
    }
    return tensors, (values * steps).flatten(1)


def mixed(weight):
    return nvfp4(weight) if 256 in weight.shape else fp8_by_tensor(weight)


def quantize(folder, encode, config, cache_scales=False):
    """Returns the twin's folder."""
    twin = shutil.copytree(folder, folder.with_name("twin"))
    floats = {}

    def store(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            stem = name.removesuffix(".weight")
            stored, floats[name] = encode(tensors.pop(name).float())
            tensors |= {f"{stem}.{suffix}": tensor.contiguous() for suffix, tensor in stored.items()}
            if cache_scales and stem.endswith(("k_proj", "v_proj")):
                tensors[f"{stem}.{stem[-6]}_scale"] = torch.tensor(0.03)

    edit_tensors(folder, store)
    edit_tensors(twin, lambda tensors: tensors.update(floats))
    edit_json(folder / "config.json", quantization_config=config)
    return twin


def modelopt(algorithm, **others):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head*"], **others}


def auto_round(data_type, group_size, **others):
    return {"quant_method": "auto-round", "bits": 8, "data_type": data_type, "group_size": group_size, **others}


LAYERS = {"a.mlp.experts": {"quant_algo": "NVFP4", "group_size": 16}, K_PROJ: {"quant_algo": "FP8"}}
MX_GROUP = {"weights": {"type": "float", "num_bits": 8, "strategy": "group", "group_size": 32}, "targets": ["Linear"]}
MX_CONFIG = {"quant_method": "compressed-tensors", "config_groups": {"group_0": MX_GROUP}, "ignore": ["lm_head"]}
# The writer, its config, a scheme that `inspect` names, and the engines that load it.
CASES = {
    "modelopt-tensor": (fp8_by_tensor, modelopt("FP8"), "fp8, one scale a tensor, static", {"vllm"}),
    "modelopt-row": (fp8_by_row, modelopt("FP8_PER_CHANNEL_PER_TOKEN"), "fp8, one scale a row", {"vllm"}),
    "modelopt-block": (fp8_by_block, modelopt("fp8_pb_wo", group_size=32), "fp8, blocks of 32 by 32", set()),
    "modelopt-nvfp4": (nvfp4, modelopt("NVFP4"), "nvfp4, groups of 16, static", {"vllm"}),
    "modelopt-mixed": (mixed, modelopt("MIXED_PRECISION", quantized_layers=LAYERS), "nvfp4", {"vllm"}),
    "modelopt-mxfp8": (mxfp8, modelopt("MXFP8"), "mxfp8, groups of 32", {"vllm"}),
    "compressed-tensors": (mxfp8, MX_CONFIG, "mxfp8", {"vllm", "transformers"}),
    "mxfp8": (mxfp8_as_fp8, {"quant_method": "mxfp8", "weight_block_size": [1, 32]}, "mxfp8", {"vllm", "transformers"}),
    "auto-round-mxfp8": (
        mxfp8,
        auto_round("mx_fp", 32, packing_format="auto_round:llm_compressor"),
        "mxfp8",
        {"vllm", "transformers"},
    ),
    "auto-round-row": (fp8_by_row, auto_round("fp", -1), "fp8, one scale a row", set()),
}


@pytest.mark.parametrize("name", CASES)
def test_it_is_named_read_whole_or_in_shards_and_converted_exactly(source, out, name):
    encode, config, scheme, engines = CASES[name]
    twin = quantize(source, encode, config)
    found = snugfit.inspect(source)
    assert found.format == config["quant_method"] and not found.problems + found.warnings
    assert any(each.startswith(scheme) for each in found.schemes)
    assert {engine for engine, verdict in found.engines.items() if verdict["ok"]} == engines
    assert found.parameters == snugfit.inspect(twin).parameters

    weights = weights_of(source)
    torch.testing.assert_close(weights, weights_of(twin), rtol=1e-6, atol=0)
    meta_model = MetaModel(Checkpoint(source))
    entry = meta_model.entries["model.layers.0.mlp.down_proj.weight"]
    shard = read_slice(meta_model.checkpoint, entry, range(64, 128), range(128, 256))
    assert torch.equal(shard.dequantize(), read_weight(meta_model.checkpoint, entry).dequantize()[64:, 128:])

    assert snugfit.convert(source, out, format="compressed-tensors", progress=False).lossless
    assert_same_weights(weights_of(out), weights)


@pytest.mark.parametrize(("encode", "algorithm"), [(nvfp4, "NVFP4"), (mxfp8, "MXFP8")])
@torch.no_grad()
def test_compressed_tensors_own_library_reads_the_conversion(source, out, encode, algorithm):
    twin = quantize(source, encode, modelopt(algorithm))
    snugfit.convert(source, out, engine="transformers", progress=False)
    model = stock(out).bfloat16()
    model(IDS)  # which unpacks the weights
    assert relative_error(model.get_submodule(K_PROJ).weight.float(), tensors_of(twin)[f"{K_PROJ}.weight"]) < 0.01


def test_nvfp4_experts_and_cache_scales_run_verify_and_convert(tmp_path, out):
    source = make_model(tmp_path / "source", "qwen3_moe", **MOE_FAMILIES["qwen3_moe"])
    original = shutil.copytree(source, tmp_path / "original")
    twin = quantize(source, nvfp4, None, cache_scales=True)
    described = {
        "producer": {"name": "modelopt"},
        "quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"},
    }
    (source / "hf_quant_config.json").write_text(json.dumps(described))
    with snugfit.load(source, dtype="float32") as model:
        assert relative_error(model.logits(IDS), stock_logits(twin, IDS)) < 1e-4
    assert snugfit.verify(source, against=original, progress=False).passed
    assert snugfit.inspect(source).engines["vllm"]["ok"]

    snugfit.convert(source, out, format="compressed-tensors", progress=False)
    written = tensors_of(out)
    assert written["model.layers.1.self_attn.v_scale"].item() == pytest.approx(0.03)
    assert written[f"{K_PROJ}.input_global_scale"].item() == pytest.approx(250)
    assert not (out / "hf_quant_config.json").exists()


def test_vllm_takes_modelopts_mxfp8_only_from_config_json(source):
    quantize(source, mxfp8, None)
    (source / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "MXFP8"}}))
    assert "only from config.json" in snugfit.inspect(source).engines["vllm"]["reason"]


def test_the_scales_of_a_cache_in_another_type_are_left_out(source):
    quantize(source, fp8_by_tensor, modelopt("FP8", kv_cache_scheme="NVFP4"), cache_scales=True)
    assert "are left out" in snugfit.inspect(source).warnings[0]
    assert not any(name.endswith("k_scale") for name in weights_of(source))


def test_auto_rounds_layers_may_each_have_their_own_settings(source):
    to_gptq(source, bits=4, group=128, wanted=lambda name: "down_proj" not in name)
    floats = to_gptq(source, bits=8, group=32, sym=False, wanted=lambda name: "down_proj" in name)
    extra_config = {".*down_proj.*": {"bits": 8, "group_size": 32, "sym": False}}
    config = auto_round("int", 128, bits=4, packing_format="auto_round:auto_gptq", extra_config=extra_config)
    edit_json(source / "config.json", quantization_config=config)
    found = snugfit.inspect(source)
    assert found.schemes == {"int4, groups of 128": 12, "int8, groups of 32, zero points": 2}
    assert "must be symmetric" in found.engines["vllm"]["reason"]
    name = "model.layers.1.mlp.down_proj.weight"
    assert torch.equal(weights_of(source)[name], floats[name])


@pytest.mark.parametrize(
    ("config", "added", "message"),
    [
        (modelopt("W4A8_AWQ"), None, "ModelOpt's W4A8_AWQ cannot be read"),
        (modelopt("NVFP4"), f"{K_PROJ}.pre_quant_scale", "scales a layer's inputs"),
        (modelopt("NVFP4"), "model.layers.0.mlp.experts.down_proj_weight_scale", "stored one by one"),
        (modelopt("MXFP4"), None, "weight_scale is F8_E4M3"),
        (modelopt("MIXED_PRECISION", quantized_layers=[1]), None, "malformed"),
        (auto_round("mx_int", 32), None, "mx_int of 8 bits cannot be read"),
        (auto_round("nv_fp", 16, rotation_config={"seed": 1}), None, "rotated weights"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(source, config, added, message):
    quantize(source, nvfp4, config)
    if added:
        edit_tensors(source, lambda tensors: tensors.update({added: torch.ones(128)}))
    with pytest.raises(snugfit.InputError, match=message):
        snugfit.inspect(source)


def test_a_gguf_is_judged_as_one_and_its_fix_works(llama, tmp_path, out):
    file = tmp_path / "tiny.gguf"
    snugfit.convert(llama, file, format="gguf", progress=False)
    found = snugfit.inspect(file)
    assert found.format == "gguf"
    assert {engine for engine, verdict in found.engines.items() if verdict["ok"]} == {"llama.cpp", "transformers"}
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=file.name, dtype=torch.float32)
    assert relative_error(loaded(IDS).logits, stock_logits(llama, IDS)) < 0.01
    assert found.engines["vllm"]["fix"] == f"snugfit convert {file} OUT --for vllm"
    snugfit.convert(file, out, engine="vllm", progress=False)
    assert snugfit.inspect(out).engines["vllm"]["ok"]


def test_a_gguf_of_several_types_gets_one_width_for_vllm(tmp_path, out):
    file = tmp_path / "tiny.gguf"
    source = make_model(tmp_path / "source", hidden_size=256)
    snugfit.compress(source, file, scheme="Q4_K_M", algorithm="rtn", progress=False)
    found = snugfit.inspect(file)
    assert found.schemes.keys() >= {"Q4_K", "Q6_K"} and found.engines["vllm"]["fix"].endswith("--allow-lossy")
    snugfit.convert(file, out, engine="vllm", allow_lossy=True, progress=False)
    converted = snugfit.inspect(out)
    assert converted.engines["vllm"]["ok"] and list(converted.schemes) == ["int8, groups of 32"]
