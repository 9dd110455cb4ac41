"""A model with no weights, and the stored tensor that belongs in each of its parameters."""

import copy
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from snugfit.checkpoint.header import FLOAT_DTYPES
from snugfit.checkpoint.reader import CONFIG, Checkpoint
from snugfit.errors import InputError
from snugfit.formats.tensors import DTYPES
from snugfit.layouts import Catalog, Entry
from snugfit.layouts.names import is_router, is_vision, published
from snugfit.model.attention import IMPLEMENTATION
from snugfit.model.experts import separate_experts
from snugfit.model.families import family_of

_EXPERT_LAYERS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


class Skeleton:
    """Building one checks the config against the headers. It reads no weights."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.family = family_of(checkpoint)
        self.catalog = Catalog(checkpoint)
        self.dtype = DTYPES[self.catalog.model_dtype]  # that engines will run the model in
        self.model = self._build()
        self.config = self.model.config.get_text_config()
        names = {module: name for name, module in self.model.named_modules()}
        self.blocks = self.model.get_decoder().layers
        self.block_names: list[str] = [names[block] for block in self.blocks]
        self.embedding_name: str = names[self.model.get_input_embeddings()]
        self.head_name: str = names[self.model.get_output_embeddings()]

        stored = self._entries_by_parameter()
        if self.model.config.tie_word_embeddings and f"{self.embedding_name}.weight" in stored:
            stored.setdefault(f"{self.head_name}.weight", stored[f"{self.embedding_name}.weight"])
        parameters = dict(self.model.named_parameters(remove_duplicate=False))
        self.entries = {
            name: self._checked(name, parameter, stored.get(name))
            for name, parameter in parameters.items()
            if self.family.sees_images or not is_vision(name)
        }
        for name, entry in stored.items():  # a quantizer may give a layer a bias that the architecture lacks
            layer = self.entries.get(name.removesuffix("bias") + "weight")
            if name not in parameters and layer and layer.scheme and entry.shape == layer.shape[:1]:
                self.entries[name] = entry
        self.unknown = [e.name for name, e in stored.items() if name not in parameters and name not in self.entries]

    @property
    def head_dim(self) -> int:
        """Of queries and keys."""
        attention = self.blocks[0].self_attn
        return getattr(attention, "qk_head_dim", None) or attention.head_dim

    @property
    def is_quantized(self) -> bool:
        return any(entry.scheme for entry in self.entries.values())

    def linears(self, index: int) -> Iterator[tuple[str, Entry]]:
        """A block's linear layers, named from the block."""
        for name in linear_names(self.blocks[index]):
            yield name, self.entries[f"{self.block_names[index]}.{name}.weight"]

    def _build(self) -> Any:
        settings = copy.deepcopy(self.checkpoint.config)
        for holder in (settings, settings.get("text_config") or {}):
            holder.pop("quantization_config", None)
        auto = transformers.AutoModelForImageTextToText if self.family.has_tower else transformers.AutoModelForCausalLM
        attention = {"text_config": IMPLEMENTATION} if self.family.has_tower else IMPLEMENTATION
        try:
            layers = settings.get("text_config", settings).get("num_hidden_layers", 1)
            if not 0 < layers <= len(self.checkpoint.tensors):
                raise ValueError(f"{layers} layers cannot be made from {len(self.checkpoint.tensors)} tensors")
            if settings["model_type"] == "mistral" and "layer_types" in settings:  # as AutoConfig reads it
                settings["model_type"] = "ministral"
            config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
            if getattr(config.get_text_config(), "use_bidirectional_attention", False):
                raise ValueError("it sets use_bidirectional_attention, which makes the model an encoder")
            with torch.device("meta"):
                model = auto.from_config(config, attn_implementation=attention, dtype=self.dtype)
                separate_experts(model)
                return model
        except Exception as error:  # transformers raises many types for a config that it cannot use
            raise InputError(f"{self.checkpoint.folder / CONFIG} does not describe a usable model: {error}") from error

    def _entries_by_parameter(self) -> dict[str, Entry]:
        renamings = [step for step in get_model_conversion_mapping(self.model) if isinstance(step, WeightRenaming)]
        state, entries = self.model.state_dict(), {}
        for name, entry in published(self.catalog.entries, self.model.config.model_type).items():
            name = re.sub(r"(?<=\d\.)w[123](?=\.)", lambda match: _EXPERT_LAYERS[match[0]], name)
            entries[rename_source_key(name, renamings, [], self.model.base_model_prefix, state)[0]] = entry
        return entries

    def _checked(self, name: str, parameter: nn.Parameter, entry: Entry | None) -> Entry:
        folder = self.checkpoint.folder
        if entry is None:
            raise InputError(f"{folder}: the tensor {name} is missing, and {CONFIG} calls for it.")
        if entry.shape != parameter.shape:
            raise InputError(
                f"{folder}: {entry.name} has shape {list(entry.shape)}, but {CONFIG} calls for {list(parameter.shape)}."
            )
        if entry.scheme is None and (dtype := self.checkpoint.tensors[entry.tensors[0]].dtype) not in FLOAT_DTYPES:
            raise InputError(f"{folder}: {entry.name} is stored as {dtype}, and {CONFIG} does not say how to read it.")
        return entry


def linear_names(root: nn.Module) -> list[str]:
    """Less routers, whose weight the code around them reads for itself."""
    return [n for n, module in root.named_modules() if isinstance(module, nn.Linear) and not is_router(f"{n}.weight")]
