"""Which architectures the engines have code for. tests/write_architectures.py reads the tables from their source."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_TABLES = json.loads(Path(__file__).with_name("architectures.json").read_text())
TRANSFORMERS = _TABLES["transformers"]
VLLM = _TABLES["vllm"]
# The model code creates these in float32, so transformers keeps them so even if the model's class does not list them.
_ROUTER_BIASES = ("e_score_correction_bias", "expert_bias")

Config = Mapping[str, Any]
# Models that wrap any language model, and the one that each has unless its config names another.
WRAPPERS = {"gemma3": "gemma3_text", "llava": "llama", "llava_next": "llama", "idefics3": "llama", "smolvlm": "llama"}


def model_types(config: Config) -> tuple[str, str]:
    """The model_type of the whole model and of its language model. They are the same without a vision encoder."""
    model_type = str(config.get("model_type"))
    text_config = config.get("text_config") or {}
    text_model_type = text_config.get("model_type") or WRAPPERS.get(model_type, model_type)
    return model_type, str(text_model_type)


def class_names(config: Config) -> list[str]:
    stated = config.get("architectures")
    return [str(name) for name in stated] if isinstance(stated, list) else []


def has_remote_code(config: Config) -> bool:
    auto_map = config.get("auto_map")
    return isinstance(auto_map, dict) and "AutoConfig" in auto_map


def transformers_code(config: Config) -> str:
    """Where transformers gets the model's code: built-in, remote or none."""
    model_type, text_model_type = model_types(config)
    built_in = TRANSFORMERS["model_types"]
    # Only the models in WRAPPERS take any language model. Others have a fixed one, which may not be listed.
    if model_type in built_in and (model_type not in WRAPPERS or text_model_type in built_in):
        return "built-in"
    if has_remote_code(config) and any(key.startswith("AutoModel") for key in config["auto_map"]):
        return "remote"
    return "none"


def vllm_code(config: Config) -> str:
    """As `transformers_code`, for vLLM. An architecture that it lacks may still run on its Transformers backend."""
    model_type, _ = model_types(config)
    if not set(class_names(config)) & set(VLLM["architectures"]):
        return "built-in" if model_type in VLLM["backend_model_types"] else "none"
    if model_type in VLLM["config_model_types"] or transformers_code(config) == "built-in":
        return "built-in"
    return "remote" if has_remote_code(config) else "none"


def vllm_quantizes_embedding(config: Config) -> bool:
    _, text_model_type = model_types(config)
    return text_model_type in VLLM["quantized_embedding"]


def transformers_experts(config: Config, format: str) -> str:
    """How transformers reads a checkpoint's experts in this format.

    `layers` if it has a module for each expert. Otherwise it holds a block's experts in one tensor, and the result is
    `restacked` if it can stack experts that are stored apart, and `stacked` if it cannot.
    """
    types = set(model_types(config))
    if transformers_code(config) != "built-in" or format in _formats_with_expert_layers(types):
        return "layers"
    return "stacked" if types.isdisjoint(TRANSFORMERS["stacks_experts"]) else "restacked"


def _formats_with_expert_layers(types: set[str]) -> list[str]:
    return [format for model_type in types for format in TRANSFORMERS["expert_layers"].get(model_type, [])]


def converted_weights(config: Config) -> list[str]:
    """Regular expressions for the stored weights that transformers joins, splits or transposes as it loads them."""
    sections = [config, *(section for section in config.values() if isinstance(section, dict))]
    patterns = []
    for section in sections:
        patterns += TRANSFORMERS["converted_weights"].get(str(section.get("model_type")), [])
    return [pattern.replace("*.", r".*\.") + "$" for pattern in patterns]


def stays_float32(name: str, config: Config) -> bool:
    """Whether transformers holds this tensor in float32 in a 16-bit model."""
    patterns = list(_ROUTER_BIASES)
    for model_type in model_types(config):
        patterns += TRANSFORMERS["float32"].get(model_type, [])
    return any(pattern in name for pattern in patterns)
