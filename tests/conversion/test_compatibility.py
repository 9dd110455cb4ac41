"""What inspect says that each engine loads, and that compress and convert keep to the same rules."""

import json
import shutil
from dataclasses import fields

import pytest
import torch
import transformers
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import snugfit
from snugfit.checkpoint.reader import Checkpoint
from snugfit.conversion.compatibility.architectures import TRANSFORMERS
from snugfit.conversion.compatibility.facts import checkpoint_facts
from snugfit.conversion.compatibility.layers import LayerFacts
from snugfit.conversion.compatibility.rules import ENGINES
from snugfit.formats.layouts import Catalog
from tests.helpers.foreign import assert_same_weights, to_gptq, weights_of
from tests.helpers.tiny import MOE_FAMILIES, QUICK, edit_json, edit_tensors, make_model, tensors_of
from tests.write_architectures import converted_weights, expert_layers, types_that_stack_experts

ROUNDED = {"algorithm": "rtn", "progress": False}
BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"
ROUTER = "model.layers.1.mlp.gate.weight"
TOKEN_INT8 = {"num_bits": 8, "type": "int", "strategy": "token", "dynamic": True}
TOKEN_FP8 = TOKEN_INT8 | {"type": "float"}
STATIC_INT8 = {"num_bits": 8, "type": "int", "strategy": "tensor"}
STATIC_FP8 = STATIC_INT8 | {"type": "float"}
INT4 = {"num_bits": 4, "strategy": "group", "group_size": 128}
INT8 = {"num_bits": 8, "strategy": "channel"}
FP8 = INT8 | {"type": "float"}


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("mixtral"), "mixtral", **MOE_FAMILIES["mixtral"])


def verdict(folder, engine):
    return snugfit.inspect(folder).engines[engine]


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def recipe(folder, *groups):
    named = {f"group_{index}": {"targets": ["Linear"]} | group for index, group in enumerate(groups)}
    modifier = {"QuantizationModifier": {"ignore": ["lm_head"], "config_groups": named}}
    (folder / "recipe.yaml").write_text(json.dumps({"a_stage": {"a_modifiers": modifier}}))
    return folder / "recipe.yaml"


def test_every_rule_asks_about_a_fact_that_exists(shared):
    model = checkpoint_facts(Catalog(Checkpoint(shared / "checkpoints/llama-awq"))).model
    rules = [rule for engine in ENGINES.values() for rule in engine["rules"] + engine.get("conditions", [])]
    asked = {key for rule in rules for key in rule.get("when", {}) | rule.get("only", {})}
    of_other_writers = {"packing_format", "quant_algo", "config_file"}  # test_other_writers.py has their verdicts
    assert asked - of_other_writers <= model.keys() | {field.name for field in fields(LayerFacts)}


def test_the_table_of_transformers_is_that_of_the_version_named():
    if transformers.__version__ != ENGINES["transformers"]["version"]:
        pytest.skip("another version of transformers is installed")
    assert set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES) <= set(TRANSFORMERS["model_types"])
    assert types_that_stack_experts() == TRANSFORMERS["stacks_experts"]
    assert converted_weights() == TRANSFORMERS["converted_weights"]
    assert expert_layers({"llama4": transformers.Llama4ForCausalLM}).items() < TRANSFORMERS["expert_layers"].items()


REMOTE_CODE = {"auto_map": {"AutoConfig": "code.Config", "AutoModelForCausalLM": "code.Model"}}


@pytest.mark.parametrize(
    ("model_type", "architecture", "more", "loaders"),
    [
        ("llama", "LlamaForCausalLM", {}, {"vllm", "lmdeploy", "transformers"}),
        ("ministral", "MinistralForCausalLM", {}, {"vllm", "transformers"}),  # on vLLM's Transformers backend
        ("llama", "LLaMAForCausalLM", {}, {"vllm", "transformers"}),  # TurboMind goes by the class alone
        ("llama", None, {}, {"transformers"}),
        ("mpt", "MptForCausalLM", {}, {"transformers"}),  # vLLM dropped it
        ("odd", "OddForCausalLM", {}, set()),
        ("odd", "LlamaForCausalLM", {}, set()),
        ("odd", "OddForCausalLM", REMOTE_CODE, {"transformers"}),
        ("internlm2", "InternLM2ForCausalLM", REMOTE_CODE, {"vllm", "lmdeploy", "transformers"}),
        ("llama", "LlamaForCausalLM", {"rope_parameters": {"rope_type": "longrope"}}, {"vllm", "transformers"}),
    ],
)
def test_an_engine_loads_only_the_architectures_that_it_has(source, model_type, architecture, more, loaders):
    architectures = [architecture] if architecture else None
    edit_json(source / "config.json", model_type=model_type, architectures=architectures, **more)
    engines = snugfit.inspect(source).engines
    assert {name for name, engine in engines.items() if engine["ok"]} == loaders
    assert not any(engines[name]["fix"] for name in ("vllm", "lmdeploy", "transformers"))
    assert ("trust_remote_code" in engines["transformers"]["reason"]) == ("auto_map" in more)


def test_an_architecture_whose_code_reads_a_quantized_weight_itself_is_refused(tmp_path, out):
    snugfit.compress(make_model(tmp_path / "source", "nanochat"), out, scheme="W8A16", **ROUNDED)
    assert "reads some layers' weights itself" in verdict(out, "transformers")["reason"]
    with pytest.raises(AttributeError, match="no attribute 'weight'"):
        transformers.AutoModelForCausalLM.from_pretrained(out)


def test_nothing_is_written_for_an_engine_that_lacks_the_architecture(tmp_path, out, fails_before_output):
    source = make_model(tmp_path / "source", "persimmon")
    with pytest.raises(snugfit.InputError, match="does not have this architecture"):
        snugfit.compress(source, out, engine="vllm", **ROUNDED)
    with pytest.raises(snugfit.InputError, match="does not have this architecture"):
        snugfit.convert(source, out, engine="vllm")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("weights", "inputs", "dense_error", "moe_error"),
    [
        (INT4 | {"num_bits": 3}, None, None, None),
        (INT4 | {"num_bits": 8, "symmetric": False}, None, None, None),
        (INT4 | {"group_size": 16}, None, None, None),
        (INT4 | {"group_size": 8}, None, "multiple of 16", "multiple of 16"),
        (INT8 | {"num_bits": 3}, None, None, "Experts need groups"),
        (INT4, TOKEN_INT8, None, "only dynamic W8A8"),
        (INT4 | {"num_bits": 8}, TOKEN_INT8, None, "only dynamic W8A8"),
        (INT4, TOKEN_INT8 | {"symmetric": False}, "only symmetric, dynamic", "only symmetric, dynamic"),
        (INT4, STATIC_INT8, "only symmetric, dynamic", "only symmetric, dynamic"),
        (INT4, TOKEN_FP8, None, None),
        (INT4 | {"group_size": 64}, TOKEN_FP8, "groups of 128", "groups of 128"),
        (INT8, TOKEN_INT8, None, None),
        (INT8, STATIC_INT8, None, "only dynamic W8A8"),
        (FP8, None, None, "only with FP8 activations"),
        (FP8, TOKEN_FP8, None, None),
        (FP8, STATIC_FP8, None, "one for each token"),
        (FP8 | {"strategy": "tensor"}, TOKEN_FP8, None, "need activations with one too"),
        (FP8 | {"strategy": "block", "block_structure": [64, 64]}, TOKEN_FP8, "128 by 128", "128 by 128"),
    ],
)
def test_compress_for_vllm_takes_the_schemes_that_it_has_kernels_for(
    llama, mixtral, tmp_path, out, weights, inputs, dense_error, moe_error
):
    options = {"recipe": recipe(tmp_path, {"weights": weights, "input_activations": inputs}), "dry_run": True}
    for source, reason in ((llama, dense_error), (mixtral, moe_error)):
        if reason:
            with pytest.raises(snugfit.InputError, match=reason):
                snugfit.compress(source, out, engine="vllm", **options)
        else:
            assert snugfit.compress(source, out, engine="vllm", **options).bytes


def test_a_rule_for_experts_is_not_held_against_the_attention_beside_them(mixtral, tmp_path, out):
    attention = {"targets": ["re:.*self_attn.*"], "weights": INT4, "input_activations": TOKEN_INT8}
    snugfit.compress(mixtral, out, recipe=recipe(tmp_path, {"weights": INT4}, attention), engine="vllm", **ROUNDED)
    assert verdict(out, "vllm")["ok"]


def test_w4a8_experts_reach_vllm_with_the_same_weights_and_float_activations(mixtral, tmp_path, out):
    snugfit.compress(mixtral, tmp_path / "w4a8", scheme="W4A8", smoothing=0, **ROUNDED)
    assert "only dynamic W8A8" in verdict(tmp_path / "w4a8", "vllm")["reason"]
    assert snugfit.convert(tmp_path / "w4a8", out, engine="vllm", progress=False).lossless
    assert verdict(out, "vllm")["ok"] and list(snugfit.inspect(out).schemes) == ["int4, groups of 128"]
    assert_same_weights(weights_of(out), weights_of(tmp_path / "w4a8"))


def test_w4a8_with_a_weight_in_each_byte_is_read_and_repacked_exactly(llama, tmp_path, out):
    def unpack(tensors):
        for name in [name for name in tensors if name.endswith("_packed")]:
            shape = torch.Size(tensors.pop(name.replace("_packed", "_shape")))
            tensors[name.removesuffix("_packed")] = unpack_from_int32(tensors.pop(name), 4, shape).contiguous()

    snugfit.compress(llama, tmp_path / "new", scheme="W4A8", smoothing=0, engine="vllm", **ROUNDED)
    old = shutil.copytree(tmp_path / "new", tmp_path / "old")
    (old / "snugfit.json").unlink()
    edit_tensors(old, unpack)
    (old / "config.json").write_text((old / "config.json").read_text().replace("pack-quantized", "int-quantized"))
    for engine in ("vllm", "lmdeploy"):
        assert "pack-quantized" in verdict(old, engine)["reason"] and verdict(old, engine)["fix"].endswith(engine)
    assert snugfit.convert(old, out, engine="vllm", progress=False).lossless
    assert_same_weights(tensors_of(out), tensors_of(tmp_path / "new"))
    assert config_of(out) == config_of(tmp_path / "new")
    assert config_of(out)["quantization_config"]["format"] == "pack-quantized"
    assert verdict(out, "vllm")["reason"] == "It loads."
    assert verdict(out, "lmdeploy")["reason"] == "It loads, and leaves the activations in 16 bits."


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings", "scheme", "reason"),
    [
        ("mistral", {}, "W8A8", None),
        ("llama", {}, "W4A16", None),
        ("llama", {}, "W6A16", "2, 4 or 8 bits"),
        ("llama", {}, "W4A16_ASYM", "symmetric"),
        ("llama", {"tie_word_embeddings": True}, "W4A16", "cannot tie"),
        ("mixtral", MOE_FAMILIES["mixtral"], "W4A16", "keeps the embedding in float"),
    ],
)
def test_vllm_takes_some_quantized_embeddings(tmp_path, out, family, settings, scheme, reason):
    source = make_model(tmp_path / "source", family, **settings)
    snugfit.compress(source, out, scheme=scheme, smoothing=0, quantize_embedding=True, **ROUNDED)
    assert (reason or "It loads") in verdict(out, "vllm")["reason"]
    groups = config_of(out)["quantization_config"]["config_groups"].values()
    assert sum("Embedding" in group["targets"] for group in groups) == 1
    converted = snugfit.convert(out, tmp_path / "converted", engine="vllm", allow_lossy=True, progress=False)
    assert converted.lossless == (reason is None)
    assert verdict(tmp_path / "converted", "vllm")["ok"]


def test_bits_below_four_go_with_vllm(llama, out, data, caplog):
    assert snugfit.compress(llama, out, bits=3.5, engine="vllm", data=data, **QUICK).bits_per_weight <= 3.5
    assert verdict(out, "vllm")["ok"] and "will not load" not in caplog.text


def test_lmdeploy_gets_one_group_size_for_all_layers(llama, tmp_path, out):
    finer = {"targets": ["re:.*down_proj"], "weights": INT4 | {"group_size": 32}}
    mixed = tmp_path / "mixed"
    snugfit.compress(llama, mixed, recipe=recipe(tmp_path, {"weights": INT4}, finer), **ROUNDED)
    assert "group size of group_0" in verdict(mixed, "lmdeploy")["reason"]
    assert snugfit.convert(mixed, out, engine="lmdeploy", progress=False).lossless
    assert snugfit.inspect(out).schemes == {"int4, groups of 32": 14} and verdict(out, "lmdeploy")["ok"]
    assert_same_weights(weights_of(out), weights_of(mixed))
    quantization = config_of(out)["quantization_config"]
    renamed = {"config_groups": {"weights": quantization["config_groups"]["group_0"]}}
    edit_json(out / "config.json", quantization_config=quantization | renamed)
    assert "needs config_groups.group_0" in verdict(out, "lmdeploy")["reason"] and verdict(out, "vllm")["ok"]


@pytest.mark.parametrize(
    ("format", "change", "refusing_engines"),
    [
        ("awq", {"version": "GEMM"}, {"lmdeploy"}),
        ("awq", {"zero_point": None}, {"vllm"}),
        ("gptq", {"quant_method": "auto-round"}, {"lmdeploy"}),
        ("gptq", {"quant_method": None}, {"vllm", "lmdeploy", "transformers"}),
    ],
)
def test_keys_that_an_engine_insists_on_are_checked_and_mended(source, tmp_path, out, format, change, refusing_engines):
    to_gptq(source, group=128)
    snugfit.convert(source, out, format=format, progress=False)
    changed = config_of(out)["quantization_config"] | change
    edit_json(out / "config.json", quantization_config={key: v for key, v in changed.items() if v is not None})
    engines = snugfit.inspect(out).engines
    assert {name for name, engine in engines.items() if not engine["ok"]} == {"llama.cpp", *refusing_engines}
    for engine in refusing_engines:
        assert snugfit.convert(out, tmp_path / engine, engine=engine, progress=False).lossless
        assert verdict(tmp_path / engine, engine)["ok"]


def test_kv_cache_scales_alone_make_a_compressed_tensors_model_to_the_engines(mixtral, tmp_path, out, data):
    options = {"scheme": "UNQUANTIZED", "kv_cache_dtype": "fp8", "data": data} | QUICK
    with pytest.raises(snugfit.InputError, match="takes all experts"):
        snugfit.compress(mixtral, out, engine="transformers", **options)
    snugfit.compress(mixtral, out, **options)
    assert [verdict(out, engine)["ok"] for engine in ("vllm", "lmdeploy", "transformers")] == [True, False, False]
    with pytest.raises(RuntimeError, match="automatic conversion"):
        transformers.AutoModelForCausalLM.from_pretrained(out)
    assert snugfit.convert(out, tmp_path / "plain", engine="transformers", progress=False).lossless
    assert_same_weights(tensors_of(tmp_path / "plain"), tensors_of(mixtral))


def test_static_scales_of_the_format_fp8_get_the_shape_that_transformers_wants(llama, tmp_path, out, data):
    snugfit.compress(llama, tmp_path / "fp8", format="fp8", kv_cache_dtype="fp8", data=data, **QUICK)
    assert snugfit.convert(tmp_path / "fp8", out, engine="transformers", progress=False).lossless
    loaded = transformers.AutoModelForCausalLM.from_pretrained(out).state_dict()
    for name in ("model.layers.1.self_attn.k_scale", "model.layers.1.mlp.up_proj.input_scale"):
        assert loaded[name].item() == pytest.approx(tensors_of(tmp_path / "fp8")[name].item(), rel=2**-8)
    assert verdict(out, "transformers")["ok"]
    edit_tensors(out, lambda tensors: tensors[name].squeeze_())
    assert "no dimensions" in verdict(out, "transformers")["reason"]


@pytest.mark.slow
@pytest.mark.parametrize("prefix", ["model.layers.2.", "mtp.layers.0.", "model.mtp_layers.0."])
def test_a_prediction_layer_is_no_fault(tmp_path, out, prefix):
    def add_prediction_layer(tensors):
        for name in [name for name in tensors if name.startswith("model.layers.1.")]:
            tensors[name.replace("model.layers.1.", prefix)] = tensors[name].clone()
        tensors[f"{prefix}eh_proj.weight"] = torch.zeros(128, 256, dtype=torch.bfloat16)

    source = make_model(tmp_path / "source", "deepseek_v3", **MOE_FAMILIES["deepseek_v3"])
    edit_tensors(source, add_prediction_layer)
    snugfit.compress(source, out, scheme="W8A16", engine="transformers", **ROUNDED)
    for found in map(snugfit.inspect, (source, out)):
        assert found.problems == [] and found.engines["transformers"]["ok"] and found.engines["vllm"]["ok"]


def test_a_prediction_layer_does_not_stand_in_for_a_missing_block(source):
    def move_last_block(tensors):
        for name in [name for name in tensors if ".layers.1." in name]:
            tensors[name.replace(".layers.1.", ".layers.2.")] = tensors.pop(name)

    edit_tensors(source, move_last_block)
    assert snugfit.inspect(source).problems == ["config.json says num_hidden_layers is 2, but 1 are stored."]


def test_a_failed_model_is_a_problem_though_it_loads(compressed, out, cli):
    shutil.copytree(compressed, out)
    edit_json(out / "snugfit.json", report={"passed": False, "problems": ["It loops."]})
    result = cli("inspect", out)
    assert result.status == 1 and "problem: The model failed its verification: It loops." in result.out
    assert verdict(out, "vllm")["reason"] == "It loads." and verdict(out, "llama.cpp")["fix"]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_what_transformers_holds_in_float32_stays_so(tmp_path, data, dtype):
    def widen(tensors):
        tensors[BIAS] = 8 + torch.tensor([0.0, 0.01, 0.02, 0.03])  # all one value in bfloat16
        tensors[ROUTER] = tensors[ROUTER].float() * 1.001

    source = make_model(tmp_path / "source", "deepseek_v3", dtype, **MOE_FAMILIES["deepseek_v3"])
    edit_tensors(source, widen)
    snugfit.compress(source, tmp_path / "ct", scheme="W8A8", data=data, **QUICK)
    for format in ("gptq", "fp8", "bf16"):
        snugfit.convert(tmp_path / "ct", tmp_path / format, format=format, allow_lossy=True, progress=False)
    for folder in ("ct", "gptq", "fp8", "bf16"):
        for name in (BIAS, ROUTER):
            assert_same_weights(tensors_of(tmp_path / folder)[name], tensors_of(source)[name])
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "bf16").state_dict()
    in_float32 = {name for name, tensor in tensors_of(tmp_path / "bf16").items() if tensor.dtype == torch.float32}
    assert in_float32 == {name for name, tensor in loaded.items() if tensor.dtype == torch.float32} == {BIAS, ROUTER}
