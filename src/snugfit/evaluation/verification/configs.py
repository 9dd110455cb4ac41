"""A checkpoint's config, generation config and image settings beside its source's."""

import json
import re
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from snugfit.architectures.meta_model import MetaModel
from snugfit.architectures.processors import build_image_processor, stored_image_settings
from snugfit.checkpoint.localpaths import without_local_paths
from snugfit.checkpoint.reader import CONFIG
from snugfit.evaluation.verification.findings import Findings
from snugfit.model.generation_config import GENERATION_CONFIG, generation_config
from snugfit.utils.errors import InputError

# These change no answer, or are judged with the tensors or the tokenizer.
_IGNORED = re.compile(
    r"_.*|.*_version|.*dropout.*|output_.*|(bos|eos|pad)_token_id|(torch_)?dtype|(quantization|compression)_config"
    r"|auto_map|use_cache|cache_implementation|tie_word_embeddings|initializer_(range|factor)|pretraining_tp"
    r"|gradient_checkpointing|router_aux_loss_coef|id2label|label2id"
    r"|(image_)?processor_(class|type)|image_seq_length"
)
# transformers reads these from any model's config, though its class lacks them: in the masks, the cache, the rotary
# embedding and the loader. Each has the value that does what leaving it out does.
_NEUTRAL: dict[str, Any] = {
    "is_causal": True,
    "use_bidirectional_attention": False,
    "sliding_window": None,
    "attention_chunk_size": None,
    "layer_types": None,
    "kv_sharing_modes": None,
    "per_layer_config": None,
    "number_of_conv_states": 1,
    "head_dim": None,
    "partial_rotary_factor": 1.0,
    "max_position_embeddings": None,
    "original_max_position_embeddings": None,
    "fusion_config": None,
    "transformers_weights": None,
    # An image processor's steps.
    "do_resize": True,
    "do_rescale": True,
    "do_normalize": True,
}
# What transformers' `generate` takes for a key that is absent or null. For any other key, that is None.
GENERATION_DEFAULTS: dict[str, Any] = {
    "max_length": 20,
    "min_length": 0,
    "do_sample": False,
    "early_stopping": False,
    "num_beams": 1,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "typical_p": 1.0,
    "repetition_penalty": 1.0,
    "length_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "num_return_sequences": 1,
    "return_dict_in_generate": False,
    "remove_invalid_values": False,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
    "encoder_repetition_penalty": 1.0,
    "num_assistant_tokens": 20,
    "num_assistant_tokens_schedule": "constant",
    "assistant_confidence_threshold": 0.4,
    "assistant_lookbehind": 10,
    "target_lookbehind": 10,
    "num_beam_groups": 1,
    "diversity_penalty": 0.0,
    # These are None there, which does the same.
    "min_p": 0.0,
    "min_new_tokens": 0,
    "guidance_scale": 1.0,
    "renormalize_logits": False,
    "token_healing": False,
    "is_assistant": False,
    "disable_compile": False,
    "low_memory": False,
    "use_mtp": False,
}
_SAMPLING = re.compile(r"temperature|top_[kph]|(min|typical)_p|(epsilon|eta)_cutoff|repetition_penalty")


def compare_configs(model: MetaModel, source: MetaModel, findings: Findings) -> None:
    """The configs are compared as transformers resolves them, so an older spelling is no difference."""
    _compare(CONFIG, _resolved(model), _resolved(source), findings)

    generation = _without_paths(generation_config(model), model)
    source_generation = _without_paths(generation_config(source), source)
    _compare_generation(generation, source_generation, findings)

    source_settings = _image_settings(source)
    if not source_settings:
        return
    all_settings = _image_settings(model)
    for settings in all_settings:
        _compare("The image processor's config", settings, source_settings[0], findings)
    if not all_settings:
        findings.problems.append("The image processor's config is missing, and the source has one.")


def _image_settings(meta_model: MetaModel) -> list[dict[str, Any]]:
    """Each distinct config that is stored for the image processor, as it resolves it if it can be built."""
    checkpoint = meta_model.checkpoint
    if not meta_model.takes_images:
        return []
    distinct = []
    for settings in stored_image_settings(checkpoint):
        with suppress(InputError):  # it may need torchvision
            settings = json.loads(build_image_processor(checkpoint, meta_model.model.config, settings).to_json_string())
        settings = _without_paths(settings, meta_model)
        if settings not in distinct:
            distinct.append(settings)
    return distinct


def _resolved(meta_model: MetaModel) -> dict[str, Any]:
    return _without_paths(meta_model.model.config.to_dict(), meta_model)


def _without_paths(config: dict[str, Any], meta_model: MetaModel) -> dict[str, Any]:
    return without_local_paths(config, meta_model.checkpoint.folder)


def _compare_generation(config: dict[str, Any], source_config: dict[str, Any], findings: Findings) -> None:
    """Other quantizers drop the source's sampling defaults, or turn on do_sample. That spoils no model."""
    for key in sorted(config | source_config):
        value = _generation_value(config, key)
        source_value = _generation_value(source_config, key)
        if value == source_value or _IGNORED.fullmatch(key):
            continue
        difference = _difference(GENERATION_CONFIG, key, value, source_value)
        is_dropped = value == GENERATION_DEFAULTS.get(key)
        are_integers = type(value) is int and type(source_value) is int
        is_longer = key == "max_length" and are_integers and value > source_value
        if key == "do_sample" or is_longer or (is_dropped and _SAMPLING.fullmatch(key)):
            findings.warnings.append(difference)
        else:
            findings.problems.append(difference)


def _generation_value(config: dict[str, Any], key: str) -> Any:
    value = config.get(key)
    return GENERATION_DEFAULTS.get(key) if value in (None, []) else value


def _compare(
    file: str, config: Mapping[str, Any], source_config: Mapping[str, Any], findings: Findings, prefix: str = ""
) -> None:
    """A key that the config's class defines is on both sides, so one that is on a single side was added by a tool."""
    unread = []
    for key in sorted(config.keys() | source_config.keys()):
        if _IGNORED.fullmatch(key):
            continue
        value = config.get(key, _NEUTRAL.get(key))
        source_value = source_config.get(key, _NEUTRAL.get(key))
        if value == source_value:
            continue
        if key not in config or key not in source_config:
            if key not in _NEUTRAL:
                unread.append(prefix + key)
                continue
            holder = config if key in config else source_config
            if _is_implied(key, holder):
                continue
        is_section = key.endswith("_config") and key not in _NEUTRAL
        if is_section and isinstance(value, dict) and isinstance(source_value, dict):
            _compare(file, value, source_value, findings, f"{prefix}{key}.")
        elif key != "rope_parameters" or _with_rope_defaults(value) != _with_rope_defaults(source_value):
            findings.problems.append(_difference(file, prefix + key, value, source_value))
    if unread:
        findings.warnings.append(f"{file}: only one of the model and its source has {', '.join(unread)}.")


def _is_implied(key: str, config: Mapping[str, Any]) -> bool:
    """Whether transformers would work the same value out from the other keys."""
    value = config[key]
    if key == "head_dim" and config.get("num_attention_heads"):
        return value == config.get("hidden_size", 0) // config["num_attention_heads"]
    if key == "layer_types" and isinstance(value, list):
        implied = "sliding_attention" if config.get("sliding_window") else "full_attention"
        return all(kind == implied for kind in value)
    return key == "partial_rotary_factor" and value is None


def _with_rope_defaults(parameters: Any) -> Any:
    """Fills in partial_rotary_factor, which transformers copies into rope_parameters only if the config has it."""
    if not isinstance(parameters, dict):
        return parameters
    return {"partial_rotary_factor": 1.0} | parameters


def _difference(file: str, key: str, value: Any, source_value: Any) -> str:
    """A sentence about the difference. Within dicts, it names the first key that differs."""
    if isinstance(value, dict) and isinstance(source_value, dict):
        for name in value | source_value:
            if value.get(name) != source_value.get(name):
                return _difference(file, f"{key}.{name}", value.get(name), source_value.get(name))
    return f"{file}: {key} is {reprlib.repr(value)}, and in the source {reprlib.repr(source_value)}."
