"""The dry pass takes a fast path only where it is right. Each case changes a model in one small way."""

import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama

import snugfit
from snugfit.architectures.dry_pass import model_spec as dry_pass
from snugfit.checkpoint.described import DescribedCheckpoint
from tests.helpers.layer_kinds import LAYER_KINDS
from tests.helpers.tiny import DIMENSIONS, MOE_FAMILIES


@pytest.fixture
def spec_of(tmp_path, monkeypatch):
    monkeypatch.setattr(dry_pass, "_specs", {})

    def spec_of(model_type, config=None):
        transformers.AutoConfig.for_model(model_type, **DIMENSIONS | (config or {})).save_pretrained(tmp_path)
        return dry_pass.model_spec(DescribedCheckpoint(tmp_path))

    return spec_of


@pytest.mark.parametrize(
    ("model_type", "config", "is_plain"),
    [
        ("llama", {}, [True, True]),
        ("qwen3_moe", MOE_FAMILIES["qwen3_moe"] | {"norm_topk_prob": False}, [True, True]),
        ("smollm3", {"no_rope_layers": [1, 0]}, [True, False]),
        ("llama", {"hidden_act": "gelu"}, [False, False]),
        pytest.param("olmoe", {"num_experts": 4, "num_experts_per_tok": 2}, [False, False], id="a norm over all heads"),
        pytest.param("helium", {"head_dim": 32}, [False, False], id="interleaved RoPE"),
        pytest.param("ministral3", {"max_position_embeddings": 2**18}, [False, False], id="far queries are scaled"),
        pytest.param("gemma", {"head_dim": 32, "hidden_act": "silu"}, [True, True], id="norms add one"),
        pytest.param("gemma3_text", {"head_dim": 32}, [True, True], id="sandwich norms and GELU with tanh"),
        pytest.param("olmo2", {}, [False, False], id="norms after the sublayers alone"),
    ],
)
def test_only_a_block_of_the_kernels_formula_is_plain(spec_of, model_type, config, is_plain):
    assert [block.plain is not None for block in spec_of(model_type, config).blocks] == is_plain


def test_a_clamp_that_small_activations_never_reach_keeps_a_block_unfused(spec_of, monkeypatch):
    def forward(mlp, x):
        return mlp.down_proj(mlp.act_fn(mlp.gate_proj(x)) * mlp.up_proj(x).clamp(-7, 7))

    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", forward)
    assert not any(block.plain for block in spec_of("llama").blocks)


def test_a_soft_cap_that_no_keyword_states_takes_the_general_path(spec_of, monkeypatch):
    def capped(module, query, key, value, mask, scaling, **_):
        scores = 50 * torch.tanh(query @ key.repeat_interleave(2, 1).mT * scaling / 50)
        return ((scores + mask).softmax(-1) @ value.repeat_interleave(2, 1)).transpose(1, 2), None

    monkeypatch.setattr(modeling_llama, "eager_attention_forward", capped)
    assert spec_of("llama").general_reason == "its attention is no plain softmax"


def test_windows_and_chunks_far_beyond_the_dry_pass_are_found(spec_of):
    model_type, config = LAYER_KINDS["chunked"]
    chunked, full = spec_of(model_type, config | {"attention_chunk_size": 8192}).blocks
    assert (chunked.attentions[0].chunk, chunked.attentions[0].window) == (8192, None)
    assert full.attentions[0].reach is None
    sliding = spec_of("mistral", {"sliding_window": 4096}).blocks[0].attentions[0]
    assert (sliding.chunk, sliding.window) == (None, 4096)


def test_shared_kv_names_its_source_and_head_sizes_differ_by_layer(spec_of):
    attentions = [block.attentions[0] for block in spec_of(*LAYER_KINDS["shared KV"]).blocks]
    assert [attention.kv_source for attention in attentions] == [None, None, 0, 1]
    assert [attention.head_dim for attention in attentions] == [32, 64, 32, 64]


def test_the_state_of_a_gated_delta_net_is_its_convolution_and_a_matrix_for_each_head(spec_of):
    recurrent, attending = spec_of(*LAYER_KINDS["gated delta net"]).blocks
    channels = 2 * 2 * 32 + 4 * 32
    assert recurrent.cache.state_bytes == 4 * (channels * 4 + 4 * 32 * 32)
    assert attending.cache.state_bytes == 0


def test_state_that_a_model_keeps_on_itself_is_refused(spec_of, monkeypatch):
    norm = modeling_llama.LlamaRMSNorm.forward
    forward = modeling_llama.LlamaModel.forward

    def forward_with_memory(model, input_ids, cache=None, **kwargs):
        if cache is None or cache.get_seq_length() == 0:
            model.norm.first_token = input_ids[0, 0]
        return forward(model, input_ids, cache=cache, **kwargs)

    monkeypatch.setattr(modeling_llama.LlamaModel, "forward", forward_with_memory)
    monkeypatch.setattr(modeling_llama.LlamaRMSNorm, "first_token", 1, raising=False)
    monkeypatch.setattr(modeling_llama.LlamaRMSNorm, "forward", lambda self, x: norm(self, x) * self.first_token)
    assert "with its cache" in spec_of("llama").refusal


def test_a_model_that_ignores_position_ids_takes_the_general_path(spec_of):
    config = {"d_model": 64, "decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 64}
    assert "packed" in spec_of("pegasus", config).general_reason


@pytest.mark.parametrize(
    ("model_type", "reason"),
    [("bert", "depend on later tokens"), ("openai-gpt", "does not return a cache"), ("t5", "no class that generates")],
)
def test_what_cannot_run_is_refused_from_its_config_alone(tmp_path, model_type, reason):
    transformers.AutoConfig.for_model(model_type, **DIMENSIONS).save_pretrained(tmp_path)
    with pytest.raises(snugfit.InputError, match=reason):
        snugfit.plan(tmp_path)
