"""A tiny model for each kind of layer, with windows and budgets that a short prompt passes."""

from tests.helpers.tiny import MOE_FAMILIES, VOCABULARY, make_model

_SLIDING_AND_FULL = ["sliding_attention", "full_attention"]
_MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_chunk_size": 8}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64}
# Each kind's model type and config.
LAYER_KINDS = {
    "sinks": ("gpt_oss", _EXPERTS | {"head_dim": 32, "sliding_window": 8, "layer_types": _SLIDING_AND_FULL}),
    "chunked": (
        "llama4_text",
        _EXPERTS
        | {
            "num_experts_per_tok": 1,
            "intermediate_size_mlp": 128,
            "head_dim": 32,
            "attention_chunk_size": 12,
            "no_rope_layers": [1, 0],
            "floor_scale": 4,
            "attn_scale": 1.0,
        },
    ),
    "shared KV": (
        "gemma4_text",
        {
            "num_hidden_layers": 4,
            "num_kv_shared_layers": 2,
            "layer_types": _SLIDING_AND_FULL * 2,
            "sliding_window": 8,
            "head_dim": 32,
            "global_head_dim": 64,
            "vocab_size_per_layer_input": VOCABULARY,
            "hidden_size_per_layer_input": 32,
        },
    ),
    "Mamba-2": (
        "granitemoehybrid",
        _MAMBA2 | _EXPERTS | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 128},
    ),
    "gated delta net": (
        "qwen3_5_text",
        {
            "layer_types": ["linear_attention", "full_attention"],
            "head_dim": 32,
            "linear_key_head_dim": 32,
            "linear_value_head_dim": 32,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
        },
    ),
    "convolution": ("lfm2", {"full_attn_idxs": [1], "block_auto_adjust_ff_dim": False}),
    "hybrid": ("falcon_h1", _MAMBA2 | {"mamba_d_ssm": 256, "head_dim": 32}),
    "indexed": (
        "deepseek_v32",
        MOE_FAMILIES["deepseek_v3"] | {"index_topk": 16, "index_head_dim": 32, "index_n_heads": 16},
    ),
    "attention residuals": (
        "inkling2_text",
        {
            "num_hidden_layers": 3,
            "layer_types": ["hybrid_sliding", "hybrid", "hybrid"],
            "n_layers_per_attn_res_block": 2,
            "head_dim": 32,
            "swa_head_dim": 32,
            "swa_num_attention_heads": 4,
            "swa_num_key_value_heads": 2,
            "sliding_window_size": 8,
            "rel_extent": 16,
            "n_routed_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 64,
            "unpadded_vocab_size": VOCABULARY,
        },
    ),
    "looped": (
        "dory",
        {
            "num_hidden_layers": 4,
            "layer_types": ["full_attention"] * 4,
            "n_input_layers": 1,
            "n_recurrent_layers": 2,
            "n_output_layers": 1,
            "n_recurrent_loops": 2,
            "initializer_range": 1.0,  # its own default: with small weights, rounding errors grow with each loop
            "head_dim": 32,
        },
    ),
    "ALiBi": ("bloom", {}),
    "Mamba-1": ("mamba", {"state_size": 8}),
}


def make_kind(folder, kind, **options):
    model_type, config = LAYER_KINDS[kind]
    return make_model(folder, model_type, **config | options)
