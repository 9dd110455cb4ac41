"""What transformers would use of a checkpoint, snugfit uses, or it stops and names it."""

import json

import pytest
import torch
import transformers

import snugfit
from snugfit.architectures.meta_model import MetaModel
from snugfit.checkpoint.reader import Checkpoint
from snugfit.kernels.cpu.layers import PackedExperts
from snugfit.model.layerwise import Batch, LayerwiseRunner
from snugfit.model.loader import LazyLoader
from tests.helpers.tiny import (
    FAMILIES,
    MOE_FAMILIES,
    VOCABULARY,
    edit_json,
    edit_tensors,
    make_model,
    random_ids,
    relative_error,
    stock_logits,
    tensors_of,
)

ROUNDED = {"scheme": "W8A16", "algorithm": "rtn", "progress": False}
IDS = random_ids(40)
EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
# Its blocks are given per-layer embeddings, which are looked up by token.
GEMMA4 = {
    "head_dim": 32,
    "global_head_dim": 32,
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size_per_layer_input": 32,
    "sliding_window": 8,
    "layer_types": ["sliding_attention", "full_attention"],
}


def logits(folder, ids=IDS, dtype="float32", **options):
    with snugfit.load(folder, dtype=dtype, **options) as model:
        return model.logits(ids)


@pytest.mark.slow
@pytest.mark.parametrize("stored", ["a different head", "the head alone", "a copy"])
def test_the_stored_tensors_decide_a_tie(source, out, stored):
    edits = {
        "a different head": lambda tensors: tensors.update({HEAD: tensors[EMBEDDING].roll(1, 0)}),
        "the head alone": lambda tensors: tensors.pop(EMBEDDING),
        "a copy": lambda tensors: tensors.update({HEAD: tensors[EMBEDDING].clone()}),
    }
    edit_json(source / "config.json", tie_word_embeddings=True)
    edit_tensors(source, edits[stored])
    expected = stock_logits(source, IDS)
    assert relative_error(logits(source), expected) < 1e-4
    count = transformers.AutoModelForCausalLM.from_pretrained(source).num_parameters()
    assert snugfit.inspect(source).parameters == snugfit.plan(source).parameters == count
    assert snugfit.inspect(source).engines["lmdeploy"]["ok"] == (stored == "a copy")
    assert snugfit.compress(source, out, **ROUNDED).passed
    assert relative_error(logits(out), expected) < 0.05
    # vLLM goes by the config, and reads only the embedding of a tied model.
    assert json.loads((out / "config.json").read_text())["tie_word_embeddings"] == (stored != "a different head")
    assert EMBEDDING in tensors_of(out)


def test_an_untied_head_that_is_not_stored_is_named(source):
    edit_tensors(source, lambda tensors: tensors.pop(HEAD))
    with pytest.raises(snugfit.InputError, match=r"lm_head\.weight is missing"):
        logits(source)


def test_weights_that_the_config_names_are_the_ones_used(source, out):
    (source / "other.safetensors").write_bytes((source / "model.safetensors").read_bytes())
    edit_tensors(source, lambda tensors: tensors[HEAD].neg_())
    edit_json(source / "config.json", transformers_weights="other.safetensors")
    expected = stock_logits(source, IDS)
    assert relative_error(logits(source), expected) < 1e-4
    snugfit.compress(source, out, **ROUNDED)
    assert relative_error(stock_logits(out, IDS), expected) < 0.05


@pytest.mark.parametrize("original", [{}, {"original_max_position_embeddings": 32}])
def test_yarn_added_to_a_config_extends_the_context(tmp_path, original):
    source = make_model(tmp_path, "qwen2", max_position_embeddings=32)
    edit_json(source / "config.json", rope_scaling={"type": "yarn", "factor": 4.0} | original)
    ids = random_ids(100)
    assert snugfit.plan(source).max_model_len == 128
    assert relative_error(logits(source, ids), stock_logits(source, ids)) < 1e-4
    with pytest.raises(snugfit.InputError, match="more than the 128 tokens"):
        logits(source, max_model_len=129)


def test_a_float32_router_is_not_rounded(tmp_path):
    def narrow_the_choice(tensors):
        tensors["model.layers.1.mlp.gate.e_score_correction_bias"] = 8 + torch.tensor([0.0, 0.01, 0.02, 0.03])
        tensors["model.layers.1.mlp.gate.weight"] = tensors["model.layers.1.mlp.gate.weight"].float() / 201

    source = make_model(tmp_path, "deepseek_v3", **MOE_FAMILIES["deepseek_v3"])
    edit_tensors(source, narrow_the_choice)
    with snugfit.load(source, dtype="bfloat16") as model:
        assert relative_error(model.logits(IDS), stock_logits(source, IDS)) < 0.05
        router = model._engine.runner.model.blocks[1].module.mlp.gate
        assert torch.equal(router.weight, tensors_of(source)["model.layers.1.mlp.gate.weight"])


@pytest.mark.slow
@pytest.mark.parametrize(("scheme", "part"), [("FP8_DYNAMIC", "weight"), ("NVFP4A16", "weight_scale")])
def test_a_nan_in_fp8_is_refused_on_every_path(llama, out, tmp_path, scheme, part):
    snugfit.compress(llama, out, **ROUNDED | {"scheme": scheme})
    edit_tensors(out, lambda tensors: tensors[f"model.layers.1.mlp.up_proj.{part}"][3, 1].fill_(torch.nan))
    for dtype in ("auto", "float32", "bfloat16"):
        with pytest.raises(snugfit.InputError, match=r"model\.layers\.1\.mlp\.up_proj\.weight holds NaN"):
            logits(out, dtype=dtype)


def test_a_prediction_layer_is_no_fault(tmp_path, out, caplog):
    source = make_model(tmp_path / "source", "deepseek_v3", **MOE_FAMILIES["deepseek_v3"], num_hidden_layers=3)
    edit_json(source / "config.json", num_hidden_layers=2, num_nextn_predict_layers=1)
    edit_tensors(source, lambda tensors: tensors.update({"model.layers.2.embed_tokens.weight": -tensors[EMBEDDING]}))
    assert relative_error(logits(source), stock_logits(source, IDS)) < 1e-4
    report = snugfit.compress(source, out, **ROUNDED)
    assert report.passed
    assert report.warnings == []
    assert "not part of the model" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("family", [*FAMILIES, *MOE_FAMILIES, "gpt_neox"])
@torch.no_grad()
def test_a_layerwise_run_gives_transformers_logits(tmp_path, family):
    configs = FAMILIES | MOE_FAMILIES
    source = make_model(tmp_path, family, torch.float32, **configs.get(family, {}))
    windows = [random_ids(length, seed)[0].tolist() for seed, length in enumerate([30, 30, 11])]
    loader = LazyLoader.of(MetaModel(Checkpoint(source)), torch.device("cpu"))
    layerwise = LayerwiseRunner(loader, windows)
    hidden = torch.empty(layerwise.tokens, layerwise.hidden_size)
    layerwise.embed(hidden)
    for index in range(2):
        for batch in layerwise.batches:
            hidden[batch.rows] = layerwise.run(loader.block(index), index, batch, hidden[batch.rows])
    hidden = torch.cat([layerwise.head_inputs(batch, hidden[batch.rows], {}) for batch in layerwise.batches])
    expected = torch.cat([stock_logits(source, torch.tensor([window]))[0] for window in windows])
    assert relative_error(layerwise.logits(hidden), expected) < 1e-4


@pytest.mark.slow
def test_a_wrong_layerwise_run_fails_the_verification(tmp_path, monkeypatch):
    source = make_model(tmp_path, "gemma4_text", **GEMMA4)
    assert snugfit.verify(source, against=source, progress=False).passed
    monkeypatch.setattr(Batch, "ids", lambda batch, device: torch.zeros(1, batch.tokens, dtype=torch.long))
    verdict = snugfit.verify(source, against=source, progress=False)
    assert verdict.kl == 0
    assert "off by" in verdict.problems[0]
    assert "its own forward" in verdict.problems[0]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3"])
def test_a_wrong_kernel_for_experts_is_named_and_not_used(tmp_path, out, monkeypatch, caplog, family):
    snugfit.compress(make_model(tmp_path / "source", family, **MOE_FAMILIES[family]), out, group_size=32, **ROUNDED)
    logits(out, dtype="auto")
    assert "one by one" not in caplog.text
    correct_call = PackedExperts.__call__
    monkeypatch.setattr(PackedExperts, "__call__", lambda self, *routed: 1.5 * correct_call(self, *routed))
    with snugfit.load(out) as model:
        assert model._engine.runner.model.blocks[1].module.mlp.experts.fused is None
    assert "The experts of model.layers.1 run one by one" in caplog.text
