"""Which architectures the engines have code for. tests/write_architectures.py reads the tables from their source."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from snugfit.architectures.families import WRAPPERS

_TABLES = json.loads(Path(__file__).with_name("architectures.json").read_text())
TRANSFORMERS, VLLM = _TABLES["transformers"], _TABLES["vllm"]
# Models declare these in float32 themselves, so transformers keeps them so whether or not a class lists them.
_ROUTER_BIASES = ("e_score_correction_bias", "expert_bias")

Config = Mapping[str, Any]


def model_types(config: Config) -> tuple[str, str]:
    """The model's, and that of the language model inside it. They are the same if it has no vision encoder."""
    outer = str(config.get("model_type"))
    return outer, str((config.get("text_config") or {}).get("model_type") or WRAPPERS.get(outer, outer))


def class_names(config: Config) -> list[str]:
    stated = config.get("architectures")
    return [str(name) for name in stated] if isinstance(stated, list) else []


def has_remote_code(config: Config) -> bool:
    auto_map = config.get("auto_map")
    return isinstance(auto_map, dict) and "AutoConfig" in auto_map


def transformers_code(config: Config) -> str:
    """Where the model's code comes from: built-in, remote or none."""
    outer, text = model_types(config)
    # Only snugfit's wrappers take any language model. Others have a text model of their own, which may be unlisted.
    if outer in TRANSFORMERS["model_types"] and (outer not in WRAPPERS or text in TRANSFORMERS["model_types"]):
        return "built-in"
    return (
        "remote"
        if has_remote_code(config) and any(key.startswith("AutoModel") for key in config["auto_map"])
        else "none"
    )


def vllm_code(config: Config) -> str:
    """As `transformers_code`. An architecture that it lacks may still run on its Transformers backend."""
    outer, _ = model_types(config)
    if not set(class_names(config)) & set(VLLM["architectures"]):
        return "built-in" if outer in VLLM["backend_model_types"] else "none"
    if outer in VLLM["own_model_types"] or transformers_code(config) == "built-in":
        return "built-in"
    return "remote" if has_remote_code(config) else "none"


def vllm_quantizes_embedding(config: Config) -> bool:
    return model_types(config)[1] in VLLM["quantized_embedding"]


def transformers_reads_separate_experts(config: Config) -> bool:
    """Its own models hold a block's experts in one tensor, and only some know how to stack those stored apart."""
    return transformers_code(config) != "built-in" or bool({*model_types(config)} & {*TRANSFORMERS["stacks_experts"]})


def stays_float32(name: str, config: Config) -> bool:
    """Whether transformers holds this tensor in float32 in a 16-bit model."""
    patterns = [
        pattern for model_type in model_types(config) for pattern in TRANSFORMERS["float32"].get(model_type, [])
    ]
    return any(pattern in name for pattern in [*_ROUTER_BIASES, *patterns])
