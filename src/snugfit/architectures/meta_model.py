"""A model with no weights, and the stored tensor that belongs in each of its parameters."""

import logging
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from snugfit.architectures.building import build_model, find_main_modules, takes_images
from snugfit.architectures.context import DEFAULT_CONTEXT, stated_context
from snugfit.architectures.dry_pass.model_spec import model_spec, require_runnable
from snugfit.architectures.experts import separate_experts
from snugfit.architectures.linears import linear_names
from snugfit.architectures.spec import ModelSpec
from snugfit.checkpoint.header import FLOAT_DTYPES
from snugfit.checkpoint.reader import CONFIG, Checkpoint
from snugfit.formats.codecs.tensors import DTYPES
from snugfit.formats.layouts import Catalog, Entry
from snugfit.formats.layouts.names import CACHE_SCALES, published
from snugfit.utils.errors import InputError

log = logging.getLogger(__name__)

_EXPERT_LAYERS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


class MetaModel:
    """Building one checks the config against the headers. It reads no weights."""

    def __init__(self, checkpoint: Checkpoint, trust_remote_code: bool = False, built: Any = None) -> None:
        self.checkpoint = checkpoint
        self.trust_remote_code = trust_remote_code
        self.catalog = Catalog(checkpoint)
        self.dtype = DTYPES[self.catalog.model_dtype]  # the dtype that engines run the model in
        self.model = built or build_model(checkpoint, torch.float32, trust_remote_code)
        separate_experts(self.model)
        self.takes_images = takes_images(self.model)
        self.config = self.model.config.get_text_config()
        self.blocks_name, self.embedding_name, self.head_name = find_main_modules(self.model, checkpoint)
        self.blocks = self.model.get_submodule(self.blocks_name)
        self.block_names = [f"{self.blocks_name}.{index}" for index in range(len(self.blocks))]

        parameters = self.model.state_dict()
        stored = self._entries_by_parameter(parameters)
        if getattr(self.model.config, "tie_word_embeddings", False):
            _tie(stored, f"{self.embedding_name}.weight", f"{self.head_name}.weight")
        # The tensors that snugfit loads, by parameter name.
        self.entries = self._parameter_entries(parameters, stored)
        self.entries |= self._quantizer_entries(parameters, stored)
        # These also include a vision encoder that other engines run and snugfit does not.
        self.all_entries = {name: entry for name, entry in stored.items() if name in parameters} | self.entries
        # The stored tensors that the model has no use for.
        self.unknown = [
            entry.name
            for name, entry in stored.items()
            if name not in self.all_entries and not self._is_in_prediction_layer(name)
        ]

    @cached_property
    def spec(self) -> ModelSpec:
        return model_spec(self.checkpoint, self.trust_remote_code)

    @cached_property
    def max_model_len(self) -> int:
        context = stated_context(self.config)
        if not context:
            log.warning("%s has no max_position_embeddings, so a context of %d is assumed.", CONFIG, DEFAULT_CONTEXT)
        return context or DEFAULT_CONTEXT

    @property
    def is_quantized(self) -> bool:
        return any(entry.scheme for entry in self.entries.values())

    @cached_property
    def tables(self) -> list[str]:
        """The embeddings with a row for each token or n-gram. They are large, and so are only looked up."""
        min_rows = min(self.config.vocab_size, self.model.get_submodule(self.embedding_name).num_embeddings)
        names = []
        for name, module in self.model.named_modules():
            if isinstance(module, nn.Embedding) and module.num_embeddings >= min_rows and not self.spec.is_vision(name):
                names.append(name)
        return names

    @cached_property
    def outer_tables(self) -> list[str]:
        return [name for name in self.tables if not name.startswith(f"{self.blocks_name}.")]

    def require_runnable(self) -> None:
        require_runnable(self.spec, self.checkpoint)

    def linears(self, index: int) -> Iterator[tuple[str, Entry]]:
        """Yields a block's linear layers, named relative to the block."""
        for name in linear_names(self.blocks[index]):
            yield name, self.entries[f"{self.block_names[index]}.{name}.weight"]

    def stays_float32(self, name: str) -> bool:
        """Whether transformers keeps this tensor's float32 values whatever dtype it runs in, as it does a router's."""
        entry = self.all_entries[name]
        endings = getattr(self.model, "_keep_in_fp32_modules_strict", None) or ()
        stored_dtype = self.checkpoint.tensors[entry.tensors[0]].dtype
        return stored_dtype == "F32" and name.endswith(tuple(endings))

    def _is_in_prediction_layer(self, name: str) -> bool:
        """Multi-token prediction layers are stored as blocks after the last one. The logits do not depend on them."""
        num_prediction_layers = getattr(self.config, "num_nextn_predict_layers", None) or 0
        match = re.match(rf"{re.escape(self.blocks_name)}\.(\d+)\.", name)
        if match is None:
            return False
        return len(self.blocks) <= int(match[1]) < len(self.blocks) + num_prediction_layers

    def _entries_by_parameter(self, parameters: dict[str, Tensor]) -> dict[str, Entry]:
        """Returns every stored tensor, under the name that transformers would load it into."""
        conversions = get_model_conversion_mapping(self.model)
        renamings = [conversion for conversion in conversions if isinstance(conversion, WeightRenaming)]
        entries = {}
        for name, entry in published(self.catalog.entries, self.model.config.model_type).items():
            if name not in parameters:
                name = re.sub(r"(?<=\d\.)w[123](?=\.)", lambda match: _EXPERT_LAYERS[match[0]], name)
                name = rename_source_key(name, renamings, [], self.model.base_model_prefix, parameters)[0]
            entries[name] = entry
        return entries

    def _parameter_entries(self, parameters: dict[str, Tensor], stored: dict[str, Entry]) -> dict[str, Entry]:
        """Returns the stored tensor of each parameter that snugfit uses, checked against the config."""
        computed_buffers = {name for name, buffer in self.model.named_buffers() if not buffer.is_meta}
        entries = {}
        for name, parameter in parameters.items():
            if name in computed_buffers and name not in stored:
                continue
            entries[name] = self._checked(name, parameter, stored.get(name))
        return entries

    def _quantizer_entries(self, parameters: dict[str, Tensor], stored: dict[str, Entry]) -> dict[str, Entry]:
        """Returns what a quantizer added to the architecture: KV cache scales, and biases of quantized layers."""
        entries = {}
        for name, entry in stored.items():
            if name in parameters:
                continue
            weight = self.entries.get(name.removesuffix("bias") + "weight")
            is_bias = weight and weight.scheme and entry.shape == weight.shape[:1]
            if is_bias or name.endswith(CACHE_SCALES):
                entries[name] = entry
        return entries

    def _checked(self, name: str, parameter: Tensor, entry: Entry | None) -> Entry:
        folder = self.checkpoint.folder
        if entry is None:
            raise InputError(f"{folder}: the tensor {name} is missing, and {CONFIG} calls for it.")
        if entry.shape != parameter.shape:
            raise InputError(
                f"{folder}: {entry.name} has shape {list(entry.shape)}, but {CONFIG} calls for {list(parameter.shape)}."
            )
        dtype = self.checkpoint.tensors[entry.tensors[0]].dtype
        if entry.scheme is None and parameter.is_floating_point() and dtype not in FLOAT_DTYPES:
            raise InputError(f"{folder}: {entry.name} is stored as {dtype}, and {CONFIG} does not say how to read it.")
        return entry


def _tie(stored: dict[str, Entry], embedding: str, head: str) -> None:
    """If only one of the embedding and the head is stored, it serves as both."""
    if embedding in stored:
        stored.setdefault(head, stored[embedding])
    elif head in stored:
        stored[embedding] = stored[head]
