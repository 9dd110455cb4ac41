"""Qwen 2 to 3.5."""

from snugfit.checkpoint.gguf.families.common import Config, blocks_with, experts, layer_types, sliding_layers
from snugfit.checkpoint.gguf.metadata import Metadata


def dense(model_type: str, metadata: Metadata, config: Config) -> Config:
    if not metadata.get("attention.sliding_window"):
        return {"model_type": model_type}
    return {"model_type": model_type, "use_sliding_window": True, **sliding_layers(metadata, config, period=0)}


def moe(model_type: str, metadata: Metadata, config: Config) -> Config:
    result = {"model_type": model_type, **experts(metadata, "num_experts")}
    result["moe_intermediate_size"] = metadata.shape("ffn_down_exps.weight")[-1]
    result["norm_topk_prob"] = model_type != "qwen2_moe"
    result["mlp_only_layers"] = blocks_with(metadata, config, "ffn_down.weight")
    if metadata.has("ffn_down_shexp.weight"):
        result["shared_expert_intermediate_size"] = metadata.shape("ffn_down_shexp.weight")[-1]
    return result


def gated_delta_net(model_type: str, metadata: Metadata, config: Config) -> Config:
    num_value_heads = metadata["ssm.time_step_rank"]
    result = {
        "model_type": model_type,
        "layer_types": layer_types(config, "linear_attention", blocks_with(metadata, config, "ssm_out.weight")),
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
        result |= moe(model_type, metadata, config)
    return result
