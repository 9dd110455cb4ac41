"""transformers' config for the language model of a GGUF.

GGUF names an architecture, and llama.cpp's code for it supplies what the keys leave out. Those rules are given here.
"""

from collections.abc import Callable
from functools import partial

from gguf import ExpertGatingFuncType

from snugfit.checkpoint.gguf.families import gemma, granite, qwen
from snugfit.checkpoint.gguf.families.common import (
    Config,
    blocks_with,
    experts,
    grouped_experts,
    layer_types,
    sliding_layers,
)
from snugfit.checkpoint.gguf.header import shortest_float
from snugfit.checkpoint.gguf.metadata import Metadata
from snugfit.checkpoint.gguf.rope import rope_parameters
from snugfit.utils.errors import InputError

_MAX_BLOCKS = 4096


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


def _llama(metadata: Metadata, config: Config) -> Config:
    window = metadata.get("attention.sliding_window") or None
    if metadata.get("expert_count"):
        return {"model_type": "mixtral", "sliding_window": window, **experts(metadata, "num_local_experts")}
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


def _gpt_oss(metadata: Metadata, config: Config) -> Config:
    return {
        "model_type": "gpt_oss",
        "rope_parameters": {"truncate": False} | config["rope_parameters"],
        **experts(metadata, "num_local_experts"),
        **sliding_layers(metadata, config, period=2),
    }


def _deepseek2(metadata: Metadata, config: Config) -> Config:
    if metadata.get("attention.temperature_scale"):
        raise InputError(f"{metadata.path} scales attention by position, which transformers' DeepSeek cannot do.")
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
        **grouped_experts(metadata),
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
        result |= grouped_experts(metadata)
    return result


def _lfm2(metadata: Metadata, config: Config) -> Config:
    result = {
        "model_type": "lfm2",
        "layer_types": layer_types(config, "conv", blocks_with(metadata, config, "shortconv.conv.weight")),
        "norm_eps": config["rms_norm_eps"],
        "conv_L_cache": metadata["shortconv.l_cache"],
        "block_auto_adjust_ff_dim": False,
    }
    if metadata.get("expert_count"):
        result |= {"model_type": "lfm2_moe", **experts(metadata, "num_experts")}
        result["moe_intermediate_size"] = metadata["expert_feed_forward_length"]
        result["num_dense_layers"] = metadata["leading_dense_block_count"]
        result["use_expert_bias"] = metadata.has("exp_probs_b.bias")
        result["routed_scaling_factor"] = metadata.get("expert_weights_scale") or 1.0
    return result


# With text alone, the M-RoPE of Qwen's vision-language models is plain RoPE.
_ARCHITECTURES: dict[str, Callable[[Metadata, Config], Config]] = {
    "deepseek2": _deepseek2,
    "gemma": gemma.gemma,
    "gemma2": gemma.gemma2,
    "gemma3": gemma.gemma3,
    "gemma4": gemma.gemma4,
    "glm4": _glm4,
    "glm4moe": _glm4,
    "gpt-oss": _gpt_oss,
    "granite": granite.granite,
    "granitehybrid": granite.granite,
    "granitemoe": granite.granite,
    "lfm2": _lfm2,
    "lfm2moe": _lfm2,
    "llama": _llama,
    "mistral3": _mistral3,
    "phi3": _phi3,
    "qwen2": partial(qwen.dense, "qwen2"),
    "qwen2moe": partial(qwen.moe, "qwen2_moe"),
    "qwen2vl": partial(qwen.dense, "qwen2"),
    "qwen3": partial(qwen.dense, "qwen3"),
    "qwen35": partial(qwen.gated_delta_net, "qwen3_5_text"),
    "qwen35moe": partial(qwen.gated_delta_net, "qwen3_5_moe_text"),
    "qwen3moe": partial(qwen.moe, "qwen3_moe"),
    "qwen3next": partial(qwen.gated_delta_net, "qwen3_next"),
    "qwen3vl": partial(qwen.dense, "qwen3"),
    "qwen3vlmoe": partial(qwen.moe, "qwen3_moe"),
    "smollm3": _smollm3,
}
