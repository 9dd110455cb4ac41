"""A tiny model for each architecture of GGUF, with what is particular to it turned on."""

from tests.helpers.layer_kinds import LAYER_KINDS
from tests.helpers.tiny import FAMILIES, MOE_FAMILIES, VOCABULARY

_YARN = {"rope_type": "yarn", "rope_theta": 1000.0, "factor": 4.0, "original_max_position_embeddings": 256}
_LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1000.0,
    "partial_rotary_factor": 0.75,
    "short_factor": [1 + index / 8 for index in range(12)],
    "long_factor": [2.0 + index for index in range(12)],
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_SHARED_EXPERT = _EXPERTS | {"shared_expert_intermediate_size": 96}
_DELTA_NET = LAYER_KINDS["gated delta net"][1]
_MAMBA = LAYER_KINDS["Mamba-2"][1] | {"mamba_n_heads": 4, "mamba_d_head": 64, "mamba_n_groups": 1}
_GEMMA4 = LAYER_KINDS["shared KV"][1]
_ROUTING = {"n_group": 2, "topk_group": 1, "routed_scaling_factor": 2.0, "num_nextn_predict_layers": 0}
_MSCALE = {"mscale": 0.7, "mscale_all_dim": 0.7}

# Each case's model type and config.
GGUF_FAMILIES = {
    "llama": ("llama", FAMILIES["llama"] | {"rope_parameters": _LLAMA3 | {"original_max_position_embeddings": 8192}}),
    "llama, other factors": ("llama", {"rope_parameters": _LLAMA3 | {"original_max_position_embeddings": 64}}),
    "mixtral": ("mixtral", MOE_FAMILIES["mixtral"]),
    "ministral3": (
        "ministral3",
        {
            "head_dim": 32,
            "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3},
        },
    ),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "qwen2": ("qwen2", {"rope_parameters": _YARN}),
    "qwen2_moe": ("qwen2_moe", _SHARED_EXPERT),
    "qwen3": ("qwen3", FAMILIES["qwen3"]),
    "qwen3_moe": ("qwen3_moe", MOE_FAMILIES["qwen3_moe"] | {"norm_topk_prob": True}),
    "qwen3_next": ("qwen3_next", _DELTA_NET | _SHARED_EXPERT),
    "qwen3_5": ("qwen3_5_text", _DELTA_NET),
    "qwen3_5_moe": ("qwen3_5_moe_text", _DELTA_NET | _SHARED_EXPERT),
    "gemma": ("gemma", {"head_dim": 48}),
    "gemma2": ("gemma2", FAMILIES["gemma2"] | {"query_pre_attn_scalar": 32}),
    "gemma3": (
        "gemma3_text",
        {"num_hidden_layers": 6, "head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8},
    ),
    "gemma4": ("gemma4_text", _GEMMA4 | {"use_double_wide_mlp": True, "final_logit_softcapping": 3.0}),
    "gemma4 with experts": (
        "gemma4_text",
        _GEMMA4
        | {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": VOCABULARY}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64},
    ),
    "phi3": ("phi3", {"rope_parameters": _LONG_ROPE, "original_max_position_embeddings": 256}),
    "granite": ("granite", FAMILIES["granite"]),
    "granitemoe": ("granitemoe", MOE_FAMILIES["granitemoe"]),
    "granitemoeshared": ("granitemoeshared", MOE_FAMILIES["granitemoe"] | {"shared_intermediate_size": 96}),
    "granite hybrid": ("granitemoehybrid", _MAMBA),
    "granite hybrid, dense": ("granitemoehybrid", _MAMBA | {"num_local_experts": 0, "intermediate_size": 128}),
    "gpt_oss": ("gpt_oss", LAYER_KINDS["sinks"][1]),
    "deepseek_v2": ("deepseek_v2", MOE_FAMILIES["deepseek_v2"] | {"rope_parameters": _YARN | _MSCALE}),
    "deepseek_v3": ("deepseek_v3", MOE_FAMILIES["deepseek_v3"] | _ROUTING),
    "glm4": ("glm4", {"head_dim": 32}),
    "glm4_moe": (
        "glm4_moe",
        _ROUTING | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "use_qk_norm": True},
    ),
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}),
    "lfm2_moe": ("lfm2_moe", _EXPERTS | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1}),
}
