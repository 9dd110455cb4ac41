"""The names that transformers may give a language model's tensors. Those that a GGUF holds are then picked out."""

from collections.abc import Iterator, Mapping
from typing import Any

_OUTER = (
    "model.embed_tokens",
    "model.embed_tokens_per_layer",
    "model.per_layer_model_projection",
    "model.per_layer_projection_norm",
    "model.norm",
    "lm_head",
)
_MLP = ("gate_proj", "up_proj", "down_proj")


def _within(module: str, *names: str) -> tuple[str, ...]:
    return tuple(f"{module}.{name}" for name in names)


# Where two names have one place in a GGUF, the first is taken. So a model's own come before these.
_USUAL = (
    "input_layernorm",
    "post_attention_layernorm",
    "pre_feedforward_layernorm",
    "post_feedforward_layernorm",
    *_within("self_attn", "q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm", "sinks"),
    *_within("mlp", *_MLP, "gate", "gate.e_score_correction_bias", "shared_expert_gate"),
    *_within("mlp.shared_expert", *_MLP),
)
_GRANITE = ("block_sparse_moe.router", "shared_mlp.input_linear", "shared_mlp.output_linear")
_MAMBA = _within("mamba", "in_proj", "conv1d", "norm", "out_proj", "dt_bias", "A_log", "D")
_DELTA_NET = _within("linear_attn", "conv1d", "norm", "out_proj", "dt_bias", "A_log")
_QWEN3_5 = _DELTA_NET + _within("linear_attn", "in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")
_SHARED_EXPERTS = _within("mlp.shared_experts", *_MLP)
_MLA = _within(
    "self_attn", "q_a_proj", "q_a_layernorm", "q_b_proj", "kv_a_proj_with_mqa", "kv_a_layernorm", "kv_b_proj"
)
_LFM2 = (
    "operator_norm",
    "ffn_norm",
    *_within("self_attn", "out_proj", "q_layernorm", "k_layernorm"),
    *_within("conv", "conv", "in_proj", "out_proj"),
    *_within("feed_forward", "w1", "w2", "w3", "gate", "expert_bias"),
)
_GEMMA4 = (
    "layer_scalar",
    "per_layer_input_gate",
    "per_layer_projection",
    "post_per_layer_input_norm",
    "post_feedforward_layernorm_1",
    "post_feedforward_layernorm_2",
    "pre_feedforward_layernorm_2",
    *_within("router", "proj", "scale", "per_expert_scale"),
)
_PARTICULAR = {
    "deepseek_v2": _MLA + _SHARED_EXPERTS,
    "deepseek_v3": _MLA + _SHARED_EXPERTS,
    "gemma4_text": _GEMMA4,
    "glm4": ("mlp.gate_up_proj", "post_self_attn_layernorm", "post_mlp_layernorm"),
    "glm4_moe": _SHARED_EXPERTS,
    "gpt_oss": ("mlp.router",),
    "granitemoe": _GRANITE[:1],
    "granitemoehybrid": _GRANITE + _MAMBA,
    "granitemoeshared": _GRANITE,
    "lfm2": _LFM2,
    "lfm2_moe": _LFM2,
    "mixtral": ("block_sparse_moe.gate",),
    "phi3": ("self_attn.qkv_proj", "mlp.gate_up_proj"),
    "qwen3_5_moe_text": _QWEN3_5,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_next": _DELTA_NET + _within("linear_attn", "in_proj_qkvz", "in_proj_ba"),
}
_EXPERTS_MODULES = {
    "gemma4_text": "experts",
    "granitemoe": "block_sparse_moe.experts",
    "granitemoehybrid": "block_sparse_moe.experts",
    "granitemoeshared": "block_sparse_moe.experts",
    "lfm2_moe": "feed_forward.experts",
    "mixtral": "block_sparse_moe.experts",
}
_BARE_PARAMETERS = ("sinks", "_bias", "A_log", ".D", "scale", "layer_scalar")


def possible_names(config: Mapping[str, Any], num_experts: int) -> Iterator[str]:
    model_type = config["model_type"]
    experts = _EXPERTS_MODULES.get(model_type, "mlp.experts")
    in_block = [*_PARTICULAR.get(model_type, ()), *_USUAL]
    layers = ("w1", "w2", "w3") if model_type in ("lfm2_moe", "mixtral") else _MLP
    for index in range(num_experts):
        in_block += _within(f"{experts}.{index}", *layers)

    yield from _parameters(_OUTER)
    if model_type.startswith("lfm2"):
        yield "model.embedding_norm.weight"
    for index in range(config["num_hidden_layers"]):
        yield from _parameters(_within(f"model.layers.{index}", *in_block))


def _parameters(names: tuple[str, ...]) -> Iterator[str]:
    for name in names:
        if name.endswith(_BARE_PARAMETERS):
            yield name
        else:
            yield f"{name}.weight"
            yield f"{name}.bias"
