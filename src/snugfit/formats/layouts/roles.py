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
    """One of vision, router, expert, embedding, head, and linear for all the rest."""
    stem = name.removesuffix(".weight")
    if is_vision(name):
        return "vision"
    if is_router(name):
        return "router"
    if ".experts." in name:
        return "expert"
    if stem.endswith(_EMBEDDINGS):
        return "embedding"
    return "head" if stem.endswith(_HEADS) else "linear"


def is_prediction_layer(name: str, config: Mapping[str, Any]) -> bool:
    """Multi-token prediction is stored as blocks after the last, or as a module beside them. Loaders skip both."""
    if _PREDICTION_MODULE.search(name):
        return True
    count = (config.get("text_config") or config).get("num_hidden_layers")
    block = _BLOCK.search(name)
    return bool(block and isinstance(count, int) and int(block[1]) >= count and not is_vision(name))
