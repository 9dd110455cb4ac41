"""The lengths that a model's config states."""

from collections.abc import Mapping
from typing import Any

DEFAULT_CONTEXT = 2048
_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions", "context_length")
_MAX_CONTEXT = 2**31


def stated_context(model: Any) -> int | None:
    config = model.config.get_text_config()
    lengths = [getattr(config, key, None) for key in _CONTEXT_KEYS]
    positions = next((length for length in lengths if isinstance(length, int) and length > 0), None)
    if positions is None:
        return None
    for name, module in model.named_modules():
        # A table of positions with a row for padding counts from the row after it, as RoBERTa's does.
        is_position_table = "position" in name and getattr(module, "num_embeddings", None) == positions
        if is_position_table and module.padding_idx is not None:
            return positions - module.padding_idx - 1
    return max([positions, *(_yarn_context(positions, rope) for rope in _rope_parameters(config))])


def long_rope_threshold(config: Any) -> int | None:
    for rope in _rope_parameters(config):
        if rope.get("rope_type") == "longrope":
            return rope.get("original_max_position_embeddings") or config.max_position_embeddings
    return None


def _rope_parameters(config: Any) -> list[Mapping[str, Any]]:
    """A config has one set of them, or one for each type of layer."""
    rope = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [value for value in rope.values() if isinstance(value, Mapping)]
    return by_layer_type or [rope]


def _yarn_context(positions: int, rope: Mapping[str, Any]) -> int:
    """Users turn YaRN on by adding it to a config, and leave max_position_embeddings as it was."""
    if rope.get("rope_type") != "yarn" or not rope.get("factor"):
        return positions
    original = rope.get("original_max_position_embeddings") or positions
    return int(min(float(original) * float(rope["factor"]), _MAX_CONTEXT))
