"""Keys that several families share."""

from typing import Any

from snugfit.checkpoint.gguf.metadata import Metadata

Config = dict[str, Any]


def experts(metadata: Metadata, count_key: str) -> Config:
    return {count_key: metadata["expert_count"], "num_experts_per_tok": metadata["expert_used_count"]}


def grouped_experts(metadata: Metadata) -> Config:
    return experts(metadata, "n_routed_experts") | {
        "moe_intermediate_size": metadata["expert_feed_forward_length"],
        "n_shared_experts": metadata.get("expert_shared_count", 0),
        "first_k_dense_replace": metadata.get("leading_dense_block_count", 0),
        "routed_scaling_factor": metadata.get("expert_weights_scale") or 1.0,
        "norm_topk_prob": metadata.get("expert_weights_norm", False),
        "n_group": metadata.get("expert_group_count") or 1,
        "topk_group": metadata.get("expert_group_used_count") or 1,
    }


def sliding_layers(metadata: Metadata, config: Config, period: int, default_window: int = 0) -> Config:
    """A flag for each block, or a period whose last block has full attention. With a period of 0, none has."""
    window = metadata.get("attention.sliding_window", default_window)
    if not window:
        return {"layer_types": ["full_attention"] * config["num_hidden_layers"]}
    pattern = metadata.get("attention.sliding_window_pattern", period)
    blocks = range(config["num_hidden_layers"])
    if isinstance(pattern, list):
        sliding = [index for index in blocks if pattern[index]]
    else:
        sliding = [index for index in blocks if pattern == 0 or (index + 1) % pattern]
    return {"sliding_window": window, "layer_types": layer_types(config, "sliding_attention", sliding)}


def blocks_with(metadata: Metadata, config: Config, tensor: str) -> list[int]:
    return [index for index in range(config["num_hidden_layers"]) if f"blk.{index}.{tensor}" in metadata.tensors]


def layer_types(config: Config, kind: str, blocks: list[int]) -> list[str]:
    return [kind if index in blocks else "full_attention" for index in range(config["num_hidden_layers"])]
