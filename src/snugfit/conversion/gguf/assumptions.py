"""Settings that a GGUF has no key for. llama.cpp takes one value for granted, so a model with another is refused."""

import re
from collections.abc import Collection
from typing import Any

from snugfit.conversion.gguf.language_model import LanguageModel

_GELU = ("gelu_pytorch_tanh", "gelu_new", "gelu")  # the first Gemma's configs say gelu, and mean its approximation
_QKV = ("attn_q", "attn_k", "attn_v")
_ATTENTION_AND_MLP = (*_QKV, "attn_output", "ffn_gate", "ffn_up", "ffn_down")
# The biases that an architecture reads, if it reads any.
_BIASES = {
    **dict.fromkeys(("llama", "mistral3", "granite", "granitemoe"), _ATTENTION_AND_MLP),
    **dict.fromkeys(("qwen2", "qwen2vl", "qwen2moe", "glm4"), _QKV),
    **dict.fromkeys(("qwen3next", "qwen35", "qwen35moe"), ("ssm_dt",)),
    **dict.fromkeys(("deepseek2", "lfm2moe"), ("exp_probs_b",)),
    "glm4moe": (*_QKV, "exp_probs_b"),
    "granitehybrid": (*_ATTENTION_AND_MLP, "ssm_dt", "ssm_conv1d"),
    "gpt-oss": (*_QKV, "attn_output", "ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"),
}
_GEMMA_27B_BLOCKS = {"gemma2": 46, "gemma3": 62}


def check_assumptions(model: LanguageModel, tensor_names: Collection[str]) -> None:
    architecture = model.architecture
    for key, allowed in _assumed_values(model).items():
        value = model.config.get(key, allowed[0])
        if value not in allowed:
            model.refuse(f"its {key} is {value}, and llama.cpp's {architecture} takes it to be {allowed[0]}")
    for name in tensor_names:
        if name.endswith(".bias") and re.sub(r"^blk\.\d+\.|\.bias$", "", name) not in _BIASES.get(architecture, ()):
            model.refuse(f"llama.cpp's {architecture} does not read {name}")

    has_experts = [f"blk.{index}.ffn_down_exps.weight" in tensor_names for index in range(len(model.source.blocks))]
    may_lead_with_dense = architecture in ("deepseek2", "glm4moe", "lfm2moe")
    if len(set(has_experts)) > 1 and not (may_lead_with_dense and has_experts == sorted(has_experts)):
        model.refuse(f"block {has_experts.index(False)} has no experts, which llama.cpp's {architecture} needs there")


def _assumed_values(model: LanguageModel) -> dict[str, tuple[Any, ...]]:
    config = model.config
    architecture = model.architecture
    num_blocks = len(model.source.blocks)
    assumed: dict[str, tuple[Any, ...]] = {
        "is_causal": (True,),
        "use_bidirectional_attention": (False, None, "vision"),
        "rope_interleave": (True,),
    }
    if architecture.startswith("gemma"):
        assumed["hidden_act" if architecture == "gemma" else "hidden_activation"] = _GELU
    else:
        assumed["hidden_act"] = ("silu", "swish")
    if architecture in _GEMMA_27B_BLOCKS:
        is_27b = num_blocks == _GEMMA_27B_BLOCKS[architecture]
        scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
        assumed["query_pre_attn_scalar"] = (scalar,)
    if architecture == "gemma3":
        assumed["attn_logit_softcapping"] = (None,)
    if architecture in ("qwen2moe", "qwen3moe", "qwen3next", "lfm2moe"):
        assumed["norm_topk_prob"] = (architecture != "qwen2moe",)
    if architecture == "lfm2moe":
        assumed |= {"routed_scaling_factor": (1.0,), "use_expert_bias": (True,)}
    if architecture == "smollm3":
        assumed["no_rope_layers"] = ([0 if index % 4 == 3 else 1 for index in range(num_blocks)],)
    if architecture == "gpt-oss":
        assumed["swiglu_limit"] = (7.0,)
    if "linear_key_head_dim" in config:
        assumed["linear_value_head_dim"] = (config["linear_key_head_dim"],)
    return assumed
