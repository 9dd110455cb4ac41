"""Each slow path is in the plan and the log, with its reason. What the loaded model does is the judge."""

import json

import pytest

import snugfit
from snugfit.architectures.experts import Experts
from tests.helpers.device_maps import place_on
from tests.helpers.layer_kinds import make_kind
from tests.helpers.tiny import MOE_FAMILIES, edit_json, make_model

ROUNDED = {"load_in_8bit": True}


def sentences_with(plan, words):
    return [sentence for sentence in plan.slow_paths if words in sentence]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "config", "options", "reason"),
    [
        ("llama", {}, ROUNDED, None),
        ("mixtral", {}, ROUNDED, None),
        ("gemma2", {}, ROUNDED, None),
        ("llama", {}, ROUNDED | {"kv_cache_dtype": "fp8"}, None),
        ("llama", {}, {}, "needs quantized weights"),
        ("mixtral", {}, {}, "needs quantized weights"),
        ("llama", {"hidden_act": "gelu"}, ROUNDED, "their structure"),
        ("mixtral", {"hidden_act": "gelu"}, ROUNDED, "their structure"),
        ("deepseek_v2", MOE_FAMILIES["deepseek_v2"], ROUNDED, "their structure"),
    ],
)
def test_the_plan_says_which_blocks_and_experts_are_not_fused(tmp_path, caplog, family, config, options, reason):
    folder = make_model(tmp_path, family, **config)
    with snugfit.load(folder, max_model_len=16, **options) as model:
        blocks = model._engine.runner.model.blocks
        experts = [module for block in blocks for module in block.module.modules() if isinstance(module, Experts)]
        assert all(bool(block.fused) == (reason is None) for block in blocks)
        assert model.plan.paths == {"packed" if reason else "fused": [0, 1]}
        unfused = sentences_with(model.plan, "2 of 2 blocks run unfused")
        assert [reason in sentence for sentence in unfused] == ([True] if reason else [])
        assert bool(sentences_with(model.plan, "one by one")) == any(not module.fused for module in experts)
        assert model.plan.slow_paths == snugfit.plan(folder, max_model_len=16, **options).slow_paths
        assert all(sentence in caplog.text for sentence in model.plan.slow_paths)


def test_a_quantized_model_with_no_options_takes_no_slow_path(compressed):
    assert snugfit.load(compressed).plan.slow_paths == []


def test_experts_on_disk_are_reported(tmp_path, monkeypatch):
    folder = make_model(tmp_path / "model", "mixtral")
    place_on(monkeypatch, ["disk", "cpu"], "cpu")
    model = snugfit.load(folder, disk=True, disk_cache_dir=tmp_path, **ROUNDED)
    assert sentences_with(model.plan, "1 of 2 blocks run their experts one by one: offloaded experts")


def test_a_slow_path_that_is_found_while_loading_joins_the_plan(compressed, monkeypatch):
    monkeypatch.setattr("snugfit.model.fused._TOLERANCE", -1)
    plan = snugfit.load(compressed).plan
    assert len(sentences_with(plan, "gave another result")) == 2
    assert plan.paths == {"packed": [0, 1]}


def test_the_plan_and_the_log_say_each_blocks_path(tmp_path, cli, caplog):
    folder = make_kind(tmp_path, "convolution", num_hidden_layers=4)
    line = "Blocks: 3 general (0, 2-3), 1 packed (1)."
    plan = snugfit.load(folder, dtype="float32").plan
    assert line in caplog.text
    assert line in cli("plan", folder, "--dtype", "float32").out
    assert plan.paths == {"general": [0, 2, 3], "packed": [1]}
    assert sentences_with(plan, "In 3 of 4 blocks, conv takes the general path")
    assert snugfit.plan(folder).paths == {"packed": [0, 1, 2, 3]}


def test_a_model_on_the_general_path_is_not_also_called_unfused(tmp_path):
    plan = snugfit.plan(make_kind(tmp_path, "indexed"))
    assert plan.paths == {"general": [0, 1]}
    assert sentences_with(plan, "The model takes the general path")
    assert not sentences_with(plan, "unfused")


def test_what_tensor_parallelism_leaves_whole_is_named(tmp_path, llama):
    def sentences(folder):
        return " ".join(snugfit.plan(folder, tensor_parallel_size=2).slow_paths)

    assert "every rank" not in sentences(llama).lower()
    assert "every rank computes self_attn" in sentences(make_model(tmp_path / "phi3", "phi3"))
    assert "every rank computes linear_attn" in sentences(make_kind(tmp_path / "delta", "gated delta net"))
    assert "the model has no tp_plan" in sentences(make_kind(tmp_path / "bloom", "ALiBi"))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"dtype": "float32"}, "take the reference path: --dtype float32"),
        ({"gpu_memory": 8, "enforce_eager": True}, "without CUDA graphs: --enforce-eager"),
        ({"gpu_memory": "8,8", "pipeline_parallel_size": 2}, "without CUDA graphs: the blocks are split"),
        ({"gpu_memory": 8, "gpu_layers": 1}, "without CUDA graphs: the blocks and the output layer"),
        ({"gpu_memory": 8, "max_num_seqs": 257}, "more than 256 sequences"),
        ({"gpu_memory": 8, "speculate": 2}, "draft tokens"),
    ],
)
def test_an_option_that_costs_a_fast_path_is_named(compressed, options, words):
    assert sentences_with(snugfit.plan(compressed, **options), words)


def test_one_gpu_takes_no_slow_path(compressed):
    assert snugfit.plan(compressed, gpu_memory=8).slow_paths == []


def test_long_rope_turns_prefix_caching_off_only_past_its_threshold(tmp_path):
    folder = make_model(tmp_path, "phi3")
    factors = [1.0] * 16
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": factors, "long_factor": factors}
    edit_json(folder / "config.json", rope_parameters=rope, original_max_position_embeddings=64, sliding_window=None)
    for max_model_len in (64, 65):
        model = snugfit.load(folder, max_model_len=max_model_len)
        is_reported = bool(sentences_with(model.plan, "Prefix caching is off: long RoPE"))
        assert is_reported == (max_model_len > 64)
        assert model._engine.scheduler.enable_prefix_caching != is_reported


def test_the_command_prints_them(cli, llama):
    sentences = json.loads(cli("plan", llama, "--json").out)["slow_paths"]
    assert sentences
    assert sentences[0] in cli("plan", llama).out


def test_the_draft_models_slow_paths_are_in_the_plan(compressed, llama):
    planned = snugfit.plan(compressed, draft_model=llama).slow_paths
    assert planned == ["In the draft model: 2 of 2 blocks run unfused: the fused kernel needs quantized weights."]
    assert snugfit.load(compressed, draft_model=llama).plan.slow_paths == planned
