"""Builds transformers' model from config.json, with its parameters on the meta device."""

import copy
from typing import Any, NamedTuple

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


class MainModules(NamedTuple):
    """The names of a model's list of blocks, its embedding and its output layer."""

    blocks: str
    embedding: str
    head: str


def build_model(checkpoint: Checkpoint, family: Family, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    config_dict = copy.deepcopy(checkpoint.config)
    model_type = config_dict.get("model_type")
    is_custom = model_type not in transformers.CONFIG_MAPPING
    has_remote_code = "auto_map" in config_dict
    if is_custom and not (trust_remote_code and has_remote_code):
        hint = "Its folder has code for it, which --trust-remote-code runs." if has_remote_code else ""
        raise InputError(
            f"{checkpoint.folder / CONFIG}: the architecture {model_type!r} is not supported by "
            f"transformers {transformers.__version__}. {hint}"
        )
    try:
        _check_num_layers(config_dict, num_tensors=len(checkpoint.tensors))
        if is_custom:
            return _custom_model(checkpoint, dtype)
        return _stock_model(config_dict, family, dtype)
    except Exception as error:  # transformers raises many types for a config that it cannot use
        raise InputError(f"{checkpoint.folder / CONFIG} does not describe a usable model: {error}") from error


def find_main_modules(model: Any, checkpoint: Checkpoint) -> MainModules:
    """The blocks are the ModuleList with the most parameters. The other two lie outside it and span the vocabulary."""
    modules = {name: module for name, module in model.named_modules() if not is_vision(name)}
    list_sizes = {}
    for name, module in modules.items():
        if isinstance(module, nn.ModuleList):
            list_sizes[name] = sum(parameter.numel() for parameter in module.parameters())
    blocks = max(list_sizes, key=lambda name: list_sizes[name], default="")

    vocab_size = model.config.get_text_config().vocab_size
    embeddings = []
    heads = []
    for name, module in modules.items():
        if name.startswith(f"{blocks}."):
            continue
        if isinstance(module, nn.Embedding) and module.num_embeddings >= vocab_size:
            embeddings.append(name)
        if isinstance(module, nn.Linear) and module.out_features >= vocab_size:
            heads.append(name)
    if not (blocks and embeddings and heads):
        raise InputError(f"{checkpoint.folder} is not a language model with an embedding, blocks and an output layer.")
    return MainModules(blocks=blocks, embedding=embeddings[0], head=heads[-1])


def _check_num_layers(config_dict: dict[str, Any], num_tensors: int) -> None:
    num_layers = config_dict.get("text_config", config_dict).get("num_hidden_layers", 1)
    max_layers = min(num_tensors or MAX_LAYERS, MAX_LAYERS)
    if not 0 < num_layers <= max_layers:
        raise ValueError(f"{num_layers} layers cannot be made from {num_tensors} tensors")


def _stock_model(config_dict: dict[str, Any], family: Family, dtype: torch.dtype) -> Any:
    for section in (config_dict, config_dict.get("text_config") or {}):
        section.pop("quantization_config", None)
    if config_dict["model_type"] == "mistral" and "layer_types" in config_dict:  # as AutoConfig reads it
        config_dict["model_type"] = "ministral"
    config = transformers.CONFIG_MAPPING[config_dict["model_type"]].from_dict(config_dict)
    if getattr(config.get_text_config(), "use_bidirectional_attention", False):
        raise ValueError("it sets use_bidirectional_attention, which makes the model an encoder")
    if not family.has_vision_encoder and "vision_config" in config_dict:
        raise ValueError(f"snugfit does not know the vision encoder of {config_dict['model_type']}")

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
    """Puts only the parameters on the meta device. An unknown model may compute its buffers only in `__init__`."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), requires_grad=False)

    with torch.device("cpu"), register_module_parameter_registration_hook(to_meta):
        model = auto.from_config(config, **options)
        separate_experts(model)
    return model
