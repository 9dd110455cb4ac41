"""What a stored weight is for, as far as its name tells."""

import re
from collections.abc import Mapping
from typing import Any

from snugfit.formats.layouts.names import is_router, is_vision

_EMBEDDINGS = ("embed_tokens", "embed_in", "wte", "embeddings", "embedding")
_HEADS = ("lm_head", "embed_out")
_BLOCK = re.compile(r"layers\.(\d+)\.")
_PREDICTION_MODULE = re.compile(r"(^|\.)mtp[._]")


def role_of(name: str) -> str:
    """Returns vision, router, expert, embedding or head, or linear for all the rest."""
    stem = name.removesuffix(".weight")
    if is_vision(name):
        return "vision"
    if is_router(name):
        return "router"
    if ".experts." in name:
        return "expert"
    if stem.endswith(_EMBEDDINGS):
        return "embedding"
    if stem.endswith(_HEADS):
        return "head"
    return "linear"


def is_prediction_layer(name: str, config: Mapping[str, Any]) -> bool:
    """Whether a weight is for multi-token prediction, which loaders skip.

    Such weights are stored as blocks after the last one, or as a module beside the blocks.
    """
    if _PREDICTION_MODULE.search(name):
        return True
    text_config = config.get("text_config") or config
    num_layers = text_config.get("num_hidden_layers")
    block = _BLOCK.search(name)
    if block is None or not isinstance(num_layers, int):
        return False
    return int(block[1]) >= num_layers and not is_vision(name)
