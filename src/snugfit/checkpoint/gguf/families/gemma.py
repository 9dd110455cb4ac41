"""Gemma 1 to 4."""

from snugfit.checkpoint.gguf.families.common import Config, blocks_with, sliding_layers
from snugfit.checkpoint.gguf.metadata import Metadata
from snugfit.checkpoint.gguf.rope import DEFAULT_THETA

_GEMMA_27B_BLOCKS = {"gemma2": 46, "gemma3": 62}  # only that size scales its queries by hidden_size over the heads


def gemma(metadata: Metadata, config: Config) -> Config:
    return {"model_type": "gemma"}


def gemma2(metadata: Metadata, config: Config) -> Config:
    return {
        "model_type": "gemma2",
        "query_pre_attn_scalar": _query_scalar(metadata, config),
        "attn_logit_softcapping": metadata.get("attn_logit_softcapping", 50.0) or None,
        "final_logit_softcapping": metadata.get("final_logit_softcapping", 30.0) or None,
        **sliding_layers(metadata, config, period=2, default_window=4096),
    }


def _query_scalar(metadata: Metadata, config: Config) -> int:
    if config["num_hidden_layers"] == _GEMMA_27B_BLOCKS.get(metadata.architecture):
        return config["hidden_size"] // config["num_attention_heads"]
    return config["head_dim"]


def gemma3(metadata: Metadata, config: Config) -> Config:
    sliding_rope = {"rope_type": "default", "rope_theta": metadata.get("rope.freq_base_swa", DEFAULT_THETA)}
    return {
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": _query_scalar(metadata, config),
        "final_logit_softcapping": metadata.get("final_logit_softcapping") or None,
        "rope_parameters": {"full_attention": config["rope_parameters"], "sliding_attention": sliding_rope},
        **sliding_layers(metadata, config, period=6),
    }


def gemma4(metadata: Metadata, config: Config) -> Config:
    result = gemma3(metadata, config)
    del result["query_pre_attn_scalar"]
    num_blocks = config["num_hidden_layers"]
    kv_heads = dict(zip(result["layer_types"], metadata.per_block("attention.head_count_kv", num_blocks), strict=True))
    keys_only = set(blocks_with(metadata, config, "attn_k.weight"))
    keys_only -= set(blocks_with(metadata, config, "attn_v.weight"))
    result |= {
        "model_type": "gemma4_text",
        "head_dim": metadata["attention.key_length_swa"],
        "global_head_dim": config["head_dim"],
        "num_key_value_heads": kv_heads.get("sliding_attention", config["num_key_value_heads"]),
        "num_global_key_value_heads": kv_heads.get("full_attention"),
        "attention_k_eq_v": bool(keys_only),
        "num_kv_shared_layers": metadata.get("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": len(set(metadata.per_block("feed_forward_length", num_blocks))) > 1,
        "hidden_size_per_layer_input": metadata.get("embedding_length_per_layer_input", 0),
    }
    if result["hidden_size_per_layer_input"]:
        result["vocab_size_per_layer_input"] = metadata.shape("per_layer_token_embd.weight")[0]
    if metadata.has("ffn_down_exps.weight"):
        result["enable_moe_block"] = True
        result["num_experts"] = metadata["expert_count"]
        result["top_k_experts"] = metadata["expert_used_count"]
        result["moe_intermediate_size"] = metadata.shape("ffn_down_exps.weight")[-1]
    return result
