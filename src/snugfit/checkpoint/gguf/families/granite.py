"""Granite, with or without experts and Mamba layers."""

from snugfit.checkpoint.gguf.families.common import Config, blocks_with, experts, layer_types
from snugfit.checkpoint.gguf.metadata import Metadata


def granite(metadata: Metadata, config: Config) -> Config:
    result: Config = {
        "model_type": "granite",
        "mlp_bias": metadata.has("ffn_up.bias"),
        "attention_multiplier": metadata.get("attention.scale") or config["head_dim"] ** -0.5,
        "embedding_multiplier": metadata.get("embedding_scale") or 1.0,
        "residual_multiplier": metadata.get("residual_scale") or 1.0,
        "logits_scaling": metadata.get("logit_scale") or 1.0,
    }
    if metadata.has("ffn_down_exps.weight"):
        result |= {"model_type": "granitemoe", **experts(metadata, "num_local_experts")}
    if metadata.has("ffn_down_shexp.weight"):
        result["model_type"] = "granitemoeshared"
        result["shared_intermediate_size"] = metadata.shape("ffn_down_shexp.weight")[-1]
    # Granite 4 without Mamba layers is stored as Granite 3, and keeps the keys of a hybrid.
    has_rope = metadata.get("rope.scaling.finetuned", True)
    if metadata.get("ssm.inner_size") or not has_rope:
        result |= _granite_hybrid(metadata, config) | {"position_embedding_type": "rope" if has_rope else "nope"}
    return result


def _granite_hybrid(metadata: Metadata, config: Config) -> Config:
    mamba_blocks = blocks_with(metadata, config, "ssm_out.weight")
    result: Config = {
        "model_type": "granitemoehybrid",
        "layer_types": layer_types(config, "linear_attention", mamba_blocks),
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
