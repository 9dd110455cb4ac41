"""transformers' config for the language model of a GGUF.

GGUF names an architecture, and llama.cpp's code for it supplies what the keys leave out. Those rules are given here.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from gguf import ExpertGatingFuncType

from snugfit.checkpoint.gguf.header import shortest_float
from snugfit.checkpoint.gguf.metadata import Metadata
from snugfit.checkpoint.gguf.rope import DEFAULT_THETA, rope_parameters
from snugfit.utils.errors import InputError

Config = dict[str, Any]

_MAX_BLOCKS = 4096
_GEMMA_27B_BLOCKS = {"gemma2": 46, "gemma3": 62}  # only that size scales its queries by hidden_size over the heads


def require_known_architecture(metadata: Metadata) -> None:
    if metadata.get("general.type") == "adapter":
        raise InputError(f"{metadata.path} is an adapter in GGUF. Give the PEFT folder that it was converted from.")
    if metadata.architecture == "clip":
        raise InputError(f"{metadata.path} is a vision encoder. Give the language model's file that lies beside it.")
    if metadata.architecture not in _ARCHITECTURES:
        raise InputError(
            f"{metadata.path} has the architecture {metadata.architecture!r:.60}. snugfit reads GGUF files of "
            f"{', '.join(sorted(_ARCHITECTURES))}. Give the model's original checkpoint instead."
        )
    if metadata.get("attention.causal") is False:
        raise InputError(f"{metadata.path} is an embedding model, which does not generate text.")


def text_config(metadata: Metadata) -> Config:
    config = _common(metadata)
    return config | _ARCHITECTURES[metadata.architecture](metadata, config)


def _common(metadata: Metadata) -> Config:
    num_blocks = metadata["block_count"] - metadata.get("nextn_predict_layers", 0)
    if not 0 < num_blocks <= _MAX_BLOCKS:
        raise InputError(f"{metadata.path} gives {num_blocks} blocks.")
    vocab_size, hidden_size = metadata.shape("token_embd.weight")
    num_heads = max(metadata.per_block("attention.head_count", num_blocks))
    num_kv_heads = num_heads
    if metadata.get("attention.head_count_kv"):
        num_kv_heads = max(metadata.per_block("attention.head_count_kv", num_blocks)) or num_heads
    head_dim = metadata.get("attention.key_length") or hidden_size // num_heads
    config = {
        "vocab_size": vocab_size,
        "hidden_size": hidden_size,
        "num_hidden_layers": num_blocks,
        "num_attention_heads": num_heads,
        "num_key_value_heads": num_kv_heads,
        "head_dim": head_dim,
        "max_position_embeddings": metadata["context_length"],
        "rms_norm_eps": metadata["attention.layer_norm_rms_epsilon"],
        "rope_parameters": rope_parameters(metadata, head_dim),
        "attention_bias": metadata.has("attn_q.bias"),
        "tie_word_embeddings": "output.weight" not in metadata.tensors,
    }
    if metadata.get("feed_forward_length"):
        config["intermediate_size"] = metadata.per_block("feed_forward_length", num_blocks)[0]
    return config


def _gemma(metadata: Metadata, config: Config) -> Config:
    return {"model_type": "gemma"}


def _qwen(model_type: str, metadata: Metadata, config: Config) -> Config:
    if not metadata.get("attention.sliding_window"):
        return {"model_type": model_type}
    return {"model_type": model_type, "use_sliding_window": True, **_sliding_layers(metadata, config, period=0)}


def _llama(metadata: Metadata, config: Config) -> Config:
    window = metadata.get("attention.sliding_window") or None
    if metadata.get("expert_count"):
        return {"model_type": "mixtral", "sliding_window": window, **_experts(metadata, "num_local_experts")}
    if window:
        return {"model_type": "mistral", "sliding_window": window}
    return {"model_type": "llama", "mlp_bias": metadata.has("ffn_up.bias")}


def _mistral3(metadata: Metadata, config: Config) -> Config:
    beta = metadata.get("attention.temperature_scale")
    if not beta:
        return _llama(metadata, config)
    rope = config["rope_parameters"] | {"llama_4_scaling_beta": beta}
    multiplier = metadata.get("rope.scaling.yarn_log_multiplier")
    if multiplier:
        rope |= {"mscale": 1.0, "mscale_all_dim": multiplier}
    return {"model_type": "ministral3", "rope_parameters": rope}


def _smollm3(metadata: Metadata, config: Config) -> Config:
    result: Config = {"model_type": "smollm3"}
    pattern = metadata.get("attention.rope_pattern")
    if pattern:
        result["no_rope_layers"] = [int(has_rope) for has_rope in pattern]
    return result


def _phi3(metadata: Metadata, config: Config) -> Config:
    return {
        "model_type": "phi3",
        "original_max_position_embeddings": metadata.get("rope.scaling.original_context_length", 4096),
        "sliding_window": metadata.get("attention.sliding_window") or None,
    }


def _qwen_moe(model_type: str, metadata: Metadata, config: Config) -> Config:
    result = {"model_type": model_type, **_experts(metadata, "num_experts")}
    result["moe_intermediate_size"] = metadata.shape("ffn_down_exps.weight")[-1]
    result["norm_topk_prob"] = model_type != "qwen2_moe"
    result["mlp_only_layers"] = _blocks_with(metadata, config, "ffn_down.weight")
    if metadata.has("ffn_down_shexp.weight"):
        result["shared_expert_intermediate_size"] = metadata.shape("ffn_down_shexp.weight")[-1]
    return result


def _gated_delta_net(model_type: str, metadata: Metadata, config: Config) -> Config:
    num_value_heads = metadata["ssm.time_step_rank"]
    result = {
        "model_type": model_type,
        "layer_types": _layer_types(config, "linear_attention", _blocks_with(metadata, config, "ssm_out.weight")),
        "linear_conv_kernel_dim": metadata["ssm.conv_kernel"],
        "linear_key_head_dim": metadata["ssm.state_size"],
        "linear_num_key_heads": metadata["ssm.group_count"],
        "linear_num_value_heads": num_value_heads,
        "linear_value_head_dim": metadata["ssm.inner_size"] // num_value_heads,
        "rope_parameters": {"partial_rotary_factor": 1.0} | config["rope_parameters"],
    }
    sections = metadata.get("rope.dimension_sections")
    if sections:
        result["rope_parameters"] |= {"mrope_section": sections[:3], "mrope_interleaved": True}
    if metadata.get("expert_count"):
        result |= _qwen_moe(model_type, metadata, config)
    return result


def _gemma2(metadata: Metadata, config: Config) -> Config:
    query_scalar = config["head_dim"]
    if config["num_hidden_layers"] == _GEMMA_27B_BLOCKS.get(metadata.architecture):
        query_scalar = config["hidden_size"] // config["num_attention_heads"]
    return {
        "model_type": "gemma2",
        "query_pre_attn_scalar": query_scalar,
        "attn_logit_softcapping": metadata.get("attn_logit_softcapping") or None,
        "final_logit_softcapping": metadata.get("final_logit_softcapping") or None,
        **_sliding_layers(metadata, config, period=2),
    }


def _gemma3(metadata: Metadata, config: Config) -> Config:
    sliding_rope = {"rope_type": "default", "rope_theta": metadata.get("rope.freq_base_swa", DEFAULT_THETA)}
    return _gemma2(metadata, config) | {
        "model_type": "gemma3_text",
        "rope_parameters": {"full_attention": config["rope_parameters"], "sliding_attention": sliding_rope},
        **_sliding_layers(metadata, config, period=6),
    }


def _gemma4(metadata: Metadata, config: Config) -> Config:
    result = _gemma3(metadata, config)
    del result["query_pre_attn_scalar"], result["attn_logit_softcapping"]
    num_blocks = config["num_hidden_layers"]
    kv_heads = dict(zip(result["layer_types"], metadata.per_block("attention.head_count_kv", num_blocks), strict=True))
    keys_only = set(_blocks_with(metadata, config, "attn_k.weight"))
    keys_only -= set(_blocks_with(metadata, config, "attn_v.weight"))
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


def _gpt_oss(metadata: Metadata, config: Config) -> Config:
    return {
        "model_type": "gpt_oss",
        "rope_parameters": {"truncate": False} | config["rope_parameters"],
        **_experts(metadata, "num_local_experts"),
        **_sliding_layers(metadata, config, period=2),
    }


def _granite(metadata: Metadata, config: Config) -> Config:
    result = {
        "model_type": "granite",
        "mlp_bias": metadata.has("ffn_up.bias"),
        "attention_multiplier": metadata.get("attention.scale") or config["head_dim"] ** -0.5,
        "embedding_multiplier": metadata.get("embedding_scale") or 1.0,
        "residual_multiplier": metadata.get("residual_scale") or 1.0,
        "logits_scaling": metadata.get("logit_scale") or 1.0,
    }
    if metadata.has("ffn_down_exps.weight"):
        result |= {"model_type": "granitemoe", **_experts(metadata, "num_local_experts")}
    if metadata.has("ffn_down_shexp.weight"):
        result["model_type"] = "granitemoeshared"
        result["shared_intermediate_size"] = metadata.shape("ffn_down_shexp.weight")[-1]
    # Granite 4 without Mamba layers is stored as Granite 3, and keeps the keys of a hybrid.
    has_rope = metadata.get("rope.scaling.finetuned", True)
    if metadata.get("ssm.inner_size") or not has_rope:
        result |= _granite_hybrid(metadata, config) | {"position_embedding_type": "rope" if has_rope else "nope"}
    return result


def _granite_hybrid(metadata: Metadata, config: Config) -> Config:
    mamba_blocks = _blocks_with(metadata, config, "ssm_out.weight")
    result = {
        "model_type": "granitemoehybrid",
        "layer_types": _layer_types(config, "linear_attention", mamba_blocks),
    }
    if not metadata.has("ffn_down_exps.weight"):
        result["num_local_experts"] = 0
        result["num_experts_per_tok"] = 0
        result["shared_intermediate_size"] = metadata.shape("ffn_down.weight")[-1]
    if metadata.get("ssm.inner_size"):
        result |= {
            "mamba_n_heads": metadata["ssm.time_step_rank"],
            "mamba_d_head": metadata["ssm.inner_size"] // metadata["ssm.time_step_rank"],
            "mamba_n_groups": metadata["ssm.group_count"],
            "mamba_d_state": metadata["ssm.state_size"],
            "mamba_d_conv": metadata["ssm.conv_kernel"],
            "mamba_expand": metadata["ssm.inner_size"] // config["hidden_size"],
            "mamba_conv_bias": metadata.has("ssm_conv1d.bias"),
        }
    return result


def _deepseek2(metadata: Metadata, config: Config) -> Config:
    rope_dim = metadata["rope.dimension_count"]
    key_dim = metadata.get("attention.key_length_mla") or metadata["attention.key_length"]
    rope = rope_parameters(metadata, rope_dim)
    multiplier = metadata.get("rope.scaling.yarn_log_multiplier")
    if multiplier:
        rope |= dict.fromkeys(("mscale", "mscale_all_dim"), shortest_float(10 * multiplier))
    gating = metadata.get("expert_gating_func")
    is_sigmoid = gating == ExpertGatingFuncType.SIGMOID or metadata.has("exp_probs_b.bias")
    result = {
        "model_type": "deepseek_v3" if is_sigmoid else "deepseek_v2",
        "num_key_value_heads": config["num_attention_heads"],
        "head_dim": rope_dim,
        "rope_parameters": rope,
        "q_lora_rank": metadata.get("attention.q_lora_rank") or None,
        "kv_lora_rank": metadata["attention.kv_lora_rank"],
        "qk_rope_head_dim": rope_dim,
        "qk_nope_head_dim": key_dim - rope_dim,
        "v_head_dim": metadata.get("attention.value_length_mla") or metadata["attention.value_length"],
        **_grouped_experts(metadata),
    }
    if not is_sigmoid:
        result["topk_method"] = "group_limited_greedy" if result["n_group"] > 1 else "greedy"
    return result


def _glm4(metadata: Metadata, config: Config) -> Config:
    if metadata.get("rope.dimension_sections"):
        raise InputError(f"{metadata.path} is GLM's vision-language model. Give its original checkpoint instead.")
    result = {"model_type": "glm4", "rope_parameters": {"partial_rotary_factor": 1.0} | config["rope_parameters"]}
    if metadata.get("expert_count"):
        result |= {"model_type": "glm4_moe", "use_qk_norm": metadata.has("attn_q_norm.weight")}
        result |= _grouped_experts(metadata)
    return result


def _lfm2(metadata: Metadata, config: Config) -> Config:
    result = {
        "model_type": "lfm2",
        "layer_types": _layer_types(config, "conv", _blocks_with(metadata, config, "shortconv.conv.weight")),
        "norm_eps": config["rms_norm_eps"],
        "conv_L_cache": metadata["shortconv.l_cache"],
        "block_auto_adjust_ff_dim": False,
    }
    if metadata.get("expert_count"):
        result |= {"model_type": "lfm2_moe", **_experts(metadata, "num_experts")}
        result["moe_intermediate_size"] = metadata["expert_feed_forward_length"]
        result["num_dense_layers"] = metadata["leading_dense_block_count"]
        result["use_expert_bias"] = metadata.has("exp_probs_b.bias")
        result["routed_scaling_factor"] = metadata.get("expert_weights_scale") or 1.0
    return result


def _experts(metadata: Metadata, count_key: str) -> Config:
    return {count_key: metadata["expert_count"], "num_experts_per_tok": metadata["expert_used_count"]}


def _grouped_experts(metadata: Metadata) -> Config:
    return _experts(metadata, "n_routed_experts") | {
        "moe_intermediate_size": metadata["expert_feed_forward_length"],
        "n_shared_experts": metadata.get("expert_shared_count", 0),
        "first_k_dense_replace": metadata.get("leading_dense_block_count", 0),
        "routed_scaling_factor": metadata.get("expert_weights_scale") or 1.0,
        "norm_topk_prob": metadata.get("expert_weights_norm", False),
        "n_group": metadata.get("expert_group_count") or 1,
        "topk_group": metadata.get("expert_group_used_count") or 1,
    }


def _sliding_layers(metadata: Metadata, config: Config, period: int) -> Config:
    """A flag for each block, or a period whose last block has full attention. With a period of 0, none has."""
    window = metadata.get("attention.sliding_window")
    if not window:
        return {"layer_types": ["full_attention"] * config["num_hidden_layers"]}
    pattern = metadata.get("attention.sliding_window_pattern", period)
    blocks = range(config["num_hidden_layers"])
    if isinstance(pattern, list):
        sliding = [index for index in blocks if pattern[index]]
    else:
        sliding = [index for index in blocks if pattern == 0 or (index + 1) % pattern]
    return {"sliding_window": window, "layer_types": _layer_types(config, "sliding_attention", sliding)}


def _blocks_with(metadata: Metadata, config: Config, tensor: str) -> list[int]:
    return [index for index in range(config["num_hidden_layers"]) if f"blk.{index}.{tensor}" in metadata.tensors]


def _layer_types(config: Config, kind: str, blocks: list[int]) -> list[str]:
    return [kind if index in blocks else "full_attention" for index in range(config["num_hidden_layers"])]


# With text alone, the M-RoPE of Qwen's vision-language models is plain RoPE.
_ARCHITECTURES: dict[str, Callable[[Metadata, Config], Config]] = {
    "deepseek2": _deepseek2,
    "gemma": _gemma,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "glm4": _glm4,
    "glm4moe": _glm4,
    "gpt-oss": _gpt_oss,
    "granite": _granite,
    "granitehybrid": _granite,
    "granitemoe": _granite,
    "lfm2": _lfm2,
    "lfm2moe": _lfm2,
    "llama": _llama,
    "mistral3": _mistral3,
    "phi3": _phi3,
    "qwen2": partial(_qwen, "qwen2"),
    "qwen2moe": partial(_qwen_moe, "qwen2_moe"),
    "qwen2vl": partial(_qwen, "qwen2"),
    "qwen3": partial(_qwen, "qwen3"),
    "qwen35": partial(_gated_delta_net, "qwen3_5_text"),
    "qwen35moe": partial(_gated_delta_net, "qwen3_5_moe_text"),
    "qwen3moe": partial(_qwen_moe, "qwen3_moe"),
    "qwen3next": partial(_gated_delta_net, "qwen3_next"),
    "qwen3vl": partial(_qwen, "qwen3"),
    "qwen3vlmoe": partial(_qwen_moe, "qwen3_moe"),
    "smollm3": _smollm3,
}
