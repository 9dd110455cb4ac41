"""`convert` to GGUF, for each family."""

import copy

import gguf
import pytest
import torch

import snugfit
from tests.helpers.gguf_families import GGUF_FAMILIES
from tests.helpers.tiny import MOE_FAMILIES, make_model, random_ids, relative_error, stock_logits

IDS = random_ids(24)
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 256}


@pytest.mark.parametrize("family", GGUF_FAMILIES)
def test_the_file_gives_the_logits_of_its_source(family, tmp_path):
    model_type, config = copy.deepcopy(GGUF_FAMILIES[family])
    source = make_model(tmp_path / "source", model_type, dtype=torch.float32, **config)
    file = tmp_path / "model.gguf"
    assert snugfit.convert(source, file, progress=False).lossless
    with snugfit.load(file, dtype="float32") as model:
        assert relative_error(model.logits(IDS), stock_logits(source, IDS)) < 1e-4


def test_yarn_and_sampling_defaults_have_the_keys_of_llama_cpp(tmp_path):
    source = make_model(tmp_path / "source", "qwen2", rope_parameters=dict(YARN))
    (source / "generation_config.json").write_text('{"do_sample": true, "temperature": 0.5, "top_k": 20}')
    snugfit.convert(source, tmp_path / "model.gguf", progress=False)
    fields = {key: field.contents() for key, field in gguf.GGUFReader(tmp_path / "model.gguf").fields.items()}
    expected = {
        "qwen2.rope.scaling.type": "yarn",
        "qwen2.rope.scaling.factor": 4.0,
        "qwen2.rope.scaling.original_context_length": 256,
        "general.sampling.temp": 0.5,
        "general.sampling.top_k": 20,
    }
    assert expected.items() <= fields.items()


@pytest.mark.parametrize(
    ("model_type", "config", "message"),
    [
        ("bloom", {}, "it is bloom"),
        ("llama", {"hidden_act": "relu"}, "its hidden_act is relu"),
        ("qwen2", {"rope_parameters": YARN | {"beta_fast": 8}}, "YaRN's beta_fast is 8"),
        ("qwen3", {"attention_bias": True}, r"does not read blk\.0\.attn_q\.bias"),
        ("qwen3_moe", MOE_FAMILIES["qwen3_moe"], "its norm_topk_prob is False"),
        ("qwen3_moe", GGUF_FAMILIES["qwen3_moe"][1] | {"mlp_only_layers": [1]}, r"no place for .*1\.mlp\.gate_proj"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused_by_name(model_type, config, message, tmp_path):
    source = make_model(tmp_path / "source", model_type, **copy.deepcopy(config))
    with pytest.raises(snugfit.InputError, match=message):
        snugfit.convert(source, tmp_path / "model.gguf", progress=False)
    assert not (tmp_path / "model.gguf").exists()
