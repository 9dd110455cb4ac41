"""Shrinks the default config of any causal or image-text type of transformers, and keeps each kind of its layers."""

import dataclasses
import inspect
from copy import deepcopy
from pathlib import Path

import transformers
from transformers.models.auto import modeling_auto

from tiny_overrides import CLASSES, OVERRIDES, REQUIRED
from tiny_sizes import BOS, DERIVED, EOS, FIRST_SPARE, LAYER_COUNTS, LAYER_INDICES, PAD, SIZES

CLASS_NAMES = {
    **modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    **CLASSES,
}
MODEL_TYPES = sorted(CLASS_NAMES)
MAX_LAYERS = 6
SPECIAL_TOKENS = {"pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS, "decoder_start_token_id": BOS}


def model_class(model_type):
    return getattr(transformers, CLASS_NAMES[model_type])


def tiny_config(model_type):
    default = transformers.CONFIG_MAPPING[model_type](**deepcopy(REQUIRED.get(model_type, {})))
    return shrink(default, {}, spare_tokens={})


def shrink(default, overrides, spare_tokens):
    if "model_type" in overrides:
        default = transformers.CONFIG_MAPPING[overrides.pop("model_type")]()
    overrides = deepcopy(OVERRIDES.get(default.model_type, {}) | overrides)
    fields = {field.name for field in dataclasses.fields(default) if field.init}
    values = {
        key: deepcopy(value)
        for key, value in vars(default).items()
        if (key in fields or key in SIZES) and key not in DERIVED
    }
    keep_each_kind_of_layer(values)
    for key, value in values.items():
        if isinstance(value, transformers.PreTrainedConfig):
            values[key] = shrink(value, overrides.pop(key, {}), spare_tokens)
        else:
            values[key] = tiny_value(key, value, spare_tokens)
    if values.get("kv_lora_rank"):
        fit_mla(values, default)
    if (values.get("n_group") or 1) > 1:
        fit_expert_groups(values)
    if "is_decoder" in values and not default.is_encoder_decoder:
        values["is_decoder"] = True
    if values.get("rope_parameters"):
        fit_rope(values["rope_parameters"], values | overrides, uses_mrope(default))
    return type(default)(**values | overrides)


def tiny_value(key, value, spare_tokens):
    if value is None or isinstance(value, bool):
        return value
    if key in SPECIAL_TOKENS:
        return [SPECIAL_TOKENS[key]] if isinstance(value, list) else SPECIAL_TOKENS[key]
    if isinstance(value, int) and is_token(key, value):
        return spare_tokens.setdefault(value, FIRST_SPARE + len(spare_tokens))
    if key == "num_key_value_heads" and value == 1:  # multi-query attention
        return value
    if key in SIZES and isinstance(value, int | float) and value > 0:
        return SIZES[key]
    if key.removesuffix("_per_layer") in SIZES and isinstance(value, list):
        return [SIZES[key.removesuffix("_per_layer")]] * len(value)
    return value


def is_token(key, value):
    return key.endswith(("_token_id", "_token_index")) or (key.endswith("_id") and value >= FIRST_SPARE)


def keep_each_kind_of_layer(values):
    """Keeps the first layer of each kind and the last layer, in every list that describes layers."""
    counts = [key for key in LAYER_COUNTS if isinstance(values.get(key), int)]
    if not counts:
        return
    total = values[counts[0]]
    indexed = [key for key in LAYER_INDICES if values.get(key)]
    listed = [
        key
        for key, value in values.items()
        if isinstance(value, list | tuple) and len(value) == total > 2 and key not in indexed
    ]
    kinds = [key for key in listed if len(set(map(str, values[key]))) <= 4]
    first = {}
    for layer in range(total):
        kind = [values[key][layer] for key in kinds] + [layer in values[key] for key in indexed]
        first.setdefault(str(kind), layer)
    kept = sorted({*list(first.values())[: MAX_LAYERS - 1], total - 1})
    for key in counts:
        values[key] = len(kept)
    for key in listed:
        values[key] = [values[key][layer] for layer in kept]
    for key in indexed:
        values[key] = [index for index, layer in enumerate(kept) if layer in values[key]]


def fit_mla(values, default):
    if "num_key_value_heads" in values:
        values["num_key_value_heads"] = SIZES["num_attention_heads"]
    if values.get("head_dim") and default.head_dim == default.qk_rope_head_dim:
        values["head_dim"] = values["qk_rope_head_dim"]


def fit_expert_groups(values):
    """Two groups of three, so that the router still has a choice within the group that it takes."""
    values["n_group"] = 2
    for key in ("num_experts", "num_local_experts", "n_routed_experts"):
        if values.get(key):
            values[key] = 6


def uses_mrope(config):
    """The default sections are often in the model's code, and not in its config."""
    path = inspect.getfile(type(config)).replace("configuration_", "modeling_")
    if "vision" in config.model_type or not Path(path).exists():
        return False
    return "mrope_section" in Path(path).read_text()


def fit_rope(rope, values, has_sections):
    if nested := [value for value in rope.values() if isinstance(value, dict)]:
        for parameters in nested:
            fit_rope(parameters, values, has_sections)
        return
    if "original_max_position_embeddings" in rope:
        rope["original_max_position_embeddings"] = SIZES["original_max_position_embeddings"]
    if has_sections or "mrope_section" in rope:
        head_dim = values.get("head_dim") or SIZES["head_dim"]
        pairs = int(head_dim * rope.get("partial_rotary_factor", 1.0)) // 2
        third = pairs // 3
        rope["mrope_section"] = [third, third, pairs - 2 * third]
