"""From config.json to transformers' model, with no memory behind its parameters."""

import copy
from typing import Any

import torch
import transformers
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from snugfit.architectures.attention import IMPLEMENTATION
from snugfit.architectures.experts import separate_experts
from snugfit.architectures.families import MAX_LAYERS, Family
from snugfit.checkpoint.reader import CONFIG, Checkpoint
from snugfit.formats.layouts.names import is_vision
from snugfit.utils.errors import InputError


def build_model(checkpoint: Checkpoint, family: Family, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    settings = copy.deepcopy(checkpoint.config)
    is_custom = settings.get("model_type") not in transformers.CONFIG_MAPPING
    if is_custom and not (trust_remote_code and "auto_map" in settings):
        way_out = "Its folder has code for it, which --trust-remote-code runs." * ("auto_map" in settings)
        raise InputError(
            f"{checkpoint.folder / CONFIG}: the architecture {settings.get('model_type')!r} is not supported by "
            f"transformers {transformers.__version__}. {way_out}"
        )
    try:
        layers = settings.get("text_config", settings).get("num_hidden_layers", 1)
        if not 0 < layers <= min(len(checkpoint.tensors) or MAX_LAYERS, MAX_LAYERS):
            raise ValueError(f"{layers} layers cannot be made from {len(checkpoint.tensors)} tensors")
        if is_custom:
            return _custom_model(checkpoint, dtype)
        return _stock_model(settings, family, dtype)
    except Exception as error:  # transformers raises many types for a config that it cannot use
        raise InputError(f"{checkpoint.folder / CONFIG} does not describe a usable model: {error}") from error


def main_parts(model: Any, checkpoint: Checkpoint) -> tuple[str, str, str]:
    """The names of the list of blocks, the embedding and the output layer."""
    modules = {name: module for name, module in model.named_modules() if not is_vision(name)}
    sizes = {
        name: sum(parameter.numel() for parameter in module.parameters())
        for name, module in modules.items()
        if isinstance(module, nn.ModuleList)
    }
    blocks, vocabulary = max(sizes, key=sizes.__getitem__, default=""), model.config.get_text_config().vocab_size
    around = {name: module for name, module in modules.items() if not name.startswith(f"{blocks}.")}
    embeddings = [n for n, m in around.items() if isinstance(m, nn.Embedding) and m.num_embeddings >= vocabulary]
    heads = [n for n, m in around.items() if isinstance(m, nn.Linear) and m.out_features >= vocabulary]
    if not (blocks and embeddings and heads):
        raise InputError(f"{checkpoint.folder} is not a language model with an embedding, blocks and an output layer.")
    return blocks, embeddings[0], heads[-1]


def _stock_model(settings: dict[str, Any], family: Family, dtype: torch.dtype) -> Any:
    for holder in (settings, settings.get("text_config") or {}):
        holder.pop("quantization_config", None)
    if settings["model_type"] == "mistral" and "layer_types" in settings:  # as AutoConfig reads it
        settings["model_type"] = "ministral"
    config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
    if getattr(config.get_text_config(), "use_bidirectional_attention", False):
        raise ValueError("it sets use_bidirectional_attention, which makes the model an encoder")
    if not family.has_vision_encoder and "vision_config" in settings:
        raise ValueError(f"snugfit does not know the vision tower of {settings['model_type']}")
    auto = transformers.AutoModelForImageTextToText if family.has_vision_encoder else transformers.AutoModelForCausalLM
    if not family.is_known:
        return _with_real_buffers(auto, config, dtype=dtype, attn_implementation="eager", trust_remote_code=False)
    attention = {"text_config": IMPLEMENTATION} if family.has_vision_encoder else IMPLEMENTATION
    with torch.device("meta"):
        model = auto.from_config(config, attn_implementation=attention, dtype=dtype, trust_remote_code=False)
        separate_experts(model)
    return model


def _custom_model(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    config = transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=True)
    vars(config).pop("quantization_config", None)
    auto = transformers.AutoModelForCausalLM
    return _with_real_buffers(auto, config, dtype=dtype, attn_implementation="eager", trust_remote_code=True)


def _with_real_buffers(auto: Any, config: Any, **options: Any) -> Any:
    """Code that we have not read may compute its buffers nowhere but in its constructors."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), requires_grad=False)

    with torch.device("cpu"), register_module_parameter_registration_hook(to_meta):
        model = auto.from_config(config, **options)
        separate_experts(model)
    return model
