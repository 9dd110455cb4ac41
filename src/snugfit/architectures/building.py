"""Builds transformers' model from config.json, with its parameters on the meta device."""

import copy
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.models.auto import modeling_auto

from snugfit.architectures.attention import EAGER
from snugfit.architectures.linears import replace_conv1d
from snugfit.checkpoint.reader import CONFIG, Checkpoint
from snugfit.utils.errors import InputError

_MAX_LAYERS = 4096
# snugfit reads the quantization itself, and wants only logits from a forward pass.
_IGNORED_KEYS = (
    "quantization_config",
    "return_dict",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
)
_TEXT_CLASSES = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
_IMAGE_TEXT_CLASSES = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


class MainModules(NamedTuple):
    """The names of a model's list of blocks, its embedding and its output layer."""

    blocks: str
    embedding: str
    head: str


def build_model(checkpoint: Checkpoint, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    """The model has transformers' eager attention. Its buffers, such as RoPE's frequencies, are real."""
    config_dict = copy.deepcopy(checkpoint.config)
    model_type = config_dict.get("model_type")
    is_custom = model_type not in transformers.CONFIG_MAPPING
    has_remote_code = "auto_map" in config_dict
    if is_custom and not (trust_remote_code and has_remote_code):
        hint = ""
        if has_remote_code:
            hint = "Its folder has code for it. `compress`, `verify` and `convert` run that with --trust-remote-code."
        raise InputError(
            f"{checkpoint.folder / CONFIG}: the architecture {model_type!r} is not supported by "
            f"transformers {transformers.__version__}. {hint}"
        )
    try:
        _check_num_layers(config_dict, num_tensors=len(checkpoint.tensors))
        model = _custom_model(checkpoint, dtype) if is_custom else _stock_model(config_dict, dtype)
    except Exception as error:  # transformers raises many types for a config that it cannot use
        raise InputError(f"{checkpoint.folder / CONFIG} does not describe a usable model: {error}") from error
    if getattr(model.config, "is_encoder_decoder", False):
        raise InputError(f"{checkpoint.folder / CONFIG} describes an encoder-decoder model. snugfit takes decoders.")
    replace_conv1d(model)
    return model.eval().requires_grad_(False)


def has_text_class(model_type: str) -> bool:
    return model_type in _TEXT_CLASSES


def takes_images(model: Any) -> bool:
    return type(model).__name__ == _IMAGE_TEXT_CLASSES.get(model.config.model_type)


def is_in_language_model(model: Any, name: str) -> bool:
    return _config_class(model, name) is type(model.config.get_text_config())


def _config_class(model: Any, name: str) -> type:
    """That of the nearest module at or around `name` that has a config. An encoder's is not the language model's."""
    while not isinstance(vars(model.get_submodule(name)).get("config"), transformers.PreTrainedConfig):
        name = name.rpartition(".")[0]
    return type(model.get_submodule(name).config)


def find_main_modules(model: Any, checkpoint: Checkpoint) -> MainModules:
    """The blocks are the language model's ModuleList with the most parameters."""
    names = {module: name for name, module in model.named_modules()}
    list_sizes = {}
    for module, name in names.items():
        if isinstance(module, nn.ModuleList) and is_in_language_model(model, name):
            list_sizes[name] = sum(parameter.numel() for parameter in module.parameters())
    blocks = max(list_sizes, key=lambda name: list_sizes[name], default="")

    vocab_size = model.config.get_text_config().vocab_size
    outer_configs = (type(model.config), type(model.config.get_text_config()))
    embeddings = []
    heads = []
    for module, name in names.items():
        if name.startswith(f"{blocks}.") or _config_class(model, name) not in outer_configs:
            continue
        if isinstance(module, nn.Embedding) and module.num_embeddings >= vocab_size:
            embeddings.append(name)
        if isinstance(module, nn.Linear) and module.out_features >= vocab_size:
            heads.append(name)
    embeddings = _stated_module(model.get_input_embeddings, nn.Embedding, names) or embeddings
    heads = _stated_module(model.get_output_embeddings, nn.Linear, names) or heads
    if not (blocks and embeddings and heads):
        raise InputError(f"{checkpoint.folder} is not a language model with an embedding, blocks and an output layer.")
    return MainModules(blocks=blocks, embedding=embeddings[0], head=heads[-1])


def _stated_module(getter: Any, kind: type, names: dict[nn.Module, str]) -> list[str]:
    """The name of the module that the model itself points to, if it is of this kind."""
    try:
        module = getter()
    except (AttributeError, NotImplementedError):
        return []
    return [names[module]] if isinstance(module, kind) and module in names else []


def _check_num_layers(config_dict: dict[str, Any], num_tensors: int) -> None:
    text_config = config_dict.get("text_config") or config_dict
    num_layers = text_config.get("num_hidden_layers", 1)
    max_layers = min(num_tensors or _MAX_LAYERS, _MAX_LAYERS)
    if not 0 < num_layers <= max_layers:
        raise ValueError(f"{num_layers} layers cannot be made from {num_tensors} tensors")


def _stock_model(config_dict: dict[str, Any], dtype: torch.dtype) -> Any:
    for section in (config_dict, config_dict.get("text_config") or {}):
        for key in _IGNORED_KEYS:
            section.pop(key, None)
    if config_dict["model_type"] == "mistral" and "layer_types" in config_dict:  # as AutoConfig reads it
        config_dict["model_type"] = "ministral"
    config_class = transformers.CONFIG_MAPPING[config_dict["model_type"]]
    config = config_class.from_dict(config_class._decode_special_floats(config_dict))  # JSON has no infinity
    with torch.device("meta"):
        model = _constructor(config)(config, attn_implementation=EAGER, dtype=dtype)
    _compute_buffers(model)
    return model


def _constructor(config: Any) -> Any:
    """A type that has both classes takes images, unless the checkpoint was saved from the one for text alone."""
    text_class = _TEXT_CLASSES.get(config.model_type)
    image_text_class = _IMAGE_TEXT_CLASSES.get(config.model_type)
    if not (text_class or image_text_class):
        raise ValueError(f"transformers has no class that generates text with {config.model_type}")
    is_text_only = text_class != image_text_class and text_class in (config.architectures or ())
    if image_text_class and not is_text_only:
        return getattr(transformers, image_text_class)._from_config
    return partial(transformers.AutoModelForCausalLM.from_config, trust_remote_code=False)


def _compute_buffers(model: Any) -> None:
    """transformers computes them as it initialises a model, which does nothing to parameters on the meta device."""
    for module in model.modules():
        for name, parameter in dict(module.named_parameters(recurse=False)).items():
            if not parameter.is_meta:  # some ways of making a tensor ignore the default device
                setattr(module, name, nn.Parameter(parameter.to("meta"), requires_grad=False))
        for name, buffer in dict(module.named_buffers(recurse=False)).items():
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
        module._is_hf_initialized = False
    with torch.device("cpu"), torch.random.fork_rng(devices=[]):
        model.initialize_weights()


def _custom_model(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    """Puts only the parameters on the meta device. Such code may compute its buffers only in `__init__`."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), requires_grad=False)

    config = transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=True)
    vars(config).pop("quantization_config", None)
    auto = transformers.AutoModelForCausalLM
    with torch.device("cpu"), register_module_parameter_registration_hook(to_meta):
        return auto.from_config(config, dtype=dtype, attn_implementation=EAGER, trust_remote_code=True)
