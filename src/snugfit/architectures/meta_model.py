"""A model with no weights, and the stored tensor that belongs in each of its parameters."""

import logging
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import build_glob_alternation

from snugfit.architectures.adapters.merging import merge_adapter
from snugfit.architectures.adapters.unmerged import UnmergedAdapter
from snugfit.architectures.building import build_model, find_main_modules, takes_images
from snugfit.architectures.context import DEFAULT_CONTEXT, stated_context
from snugfit.architectures.dry_pass.model_spec import model_spec, require_runnable
from snugfit.architectures.experts import separate_experts
from snugfit.architectures.linears import linear_names
from snugfit.architectures.missing import described_entry, initialized_entry, matches_any
from snugfit.architectures.name_map import NameMap, tie
from snugfit.architectures.spec import ModelSpec
from snugfit.checkpoint.header import FLOAT_DTYPES
from snugfit.checkpoint.reader import CONFIG, Checkpoint
from snugfit.formats.codecs.tensors import DTYPES
from snugfit.formats.layouts import Catalog, Entry
from snugfit.formats.layouts.names import CACHE_SCALES, is_vision
from snugfit.utils.errors import InputError

log = logging.getLogger(__name__)

# Earlier versions of transformers stored these buffers, and it now passes over them.
_COMPUTED_BUFFERS = (r"rotary_emb\.inv_freq", r"(^|\.)position_ids$")


class MetaModel:
    """Building one checks the config against the headers. It reads no weights."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        trust_remote_code: bool = False,
        built: Any = None,
        replaced: dict[str, Entry] | None = None,
        catalog: Catalog | None = None,
    ) -> None:
        """The checkpoint's adapter is merged into it, unless `replaced` gives the parameters that it replaces."""
        if checkpoint.adapter and replaced is None and built is None:
            merge_adapter(checkpoint, partial(MetaModel, trust_remote_code=trust_remote_code))
        self.adapters: list[UnmergedAdapter] = []  # that the engine applies as it runs
        self.checkpoint = checkpoint
        self.trust_remote_code = trust_remote_code
        self.catalog = catalog or Catalog(checkpoint)
        self.dtype = DTYPES[self.catalog.model_dtype]  # the dtype that engines run the model in
        self.model = built or build_model(checkpoint, torch.float32, trust_remote_code)
        separate_experts(self.model)
        self.takes_images = takes_images(self.model)
        self.config = self.model.config.get_text_config()
        self.blocks_name, self.embedding_name, self.head_name = find_main_modules(self.model, checkpoint)
        self.blocks = self.model.get_submodule(self.blocks_name)
        self.block_names = [f"{self.blocks_name}.{index}" for index in range(len(self.blocks))]

        parameters = self.model.state_dict()
        self.name_map = NameMap(self.model, parameters)
        stored = self.name_map.entries(self.catalog)
        if getattr(self.model.config, "tie_word_embeddings", False):  # custom code may not list its ties
            tie(stored, [f"{self.embedding_name}.weight", f"{self.head_name}.weight"])
        if replaced:
            added = {entry.name for entry in replaced.values()}
            stored = {name: entry for name, entry in stored.items() if name not in added} | replaced
        if self._lacks_vision_weights(parameters, stored):
            log.warning("%s has no weights for its vision encoder, so the model takes only text.", checkpoint.folder)
            self.takes_images = False
            parameters = {name: parameter for name, parameter in parameters.items() if not is_vision(name)}
        # The tensors that snugfit loads, by parameter name.
        self.entries = self._parameter_entries(parameters, stored)
        self.catalog.model_biases = {entry.name for name, entry in self.entries.items() if name.endswith(".bias")}
        self.entries |= self._quantizer_entries(parameters, stored)
        unused = {name: entry for name, entry in stored.items() if name not in self.entries}
        # The stored tensors that the model has no use for, and those of them that transformers does not expect either.
        self.unused = {entry.name for entry in unused.values()}
        self.unknown = [entry.name for name, entry in unused.items() if not self._is_expected_unused(name)]

    @cached_property
    def spec(self) -> ModelSpec:
        spec = model_spec(self.checkpoint, self.trust_remote_code)
        return spec if self.takes_images else replace(spec, vision=None)

    @cached_property
    def max_model_len(self) -> int:
        context = stated_context(self.model)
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
        """Whether transformers holds this tensor in float32 whatever dtype it runs in, as it does a router's bias."""
        patterns = getattr(self.model, "_keep_in_fp32_modules_strict", None)
        if not patterns:
            return False
        regex, _, _ = build_glob_alternation(list(patterns))
        return regex.search(name) is not None

    def _lacks_vision_weights(self, parameters: dict[str, Tensor], stored: dict[str, Entry]) -> bool:
        """Some quantizers keep only the language model. A single missing tensor is an error all the same."""
        names = [name for name in parameters if is_vision(name)]
        return bool(names) and not any(name in stored for name in names)

    def _is_expected_unused(self, name: str) -> bool:
        patterns = getattr(self.model, "_keys_to_ignore_on_load_unexpected", None) or ()
        return matches_any([*patterns, *_COMPUTED_BUFFERS], name) or self._is_in_prediction_layer(name)

    def _is_in_prediction_layer(self, name: str) -> bool:
        """Multi-token prediction layers are stored as blocks after the last one. The logits do not depend on them."""
        num_prediction_layers = getattr(self.config, "num_nextn_predict_layers", None) or 0
        match = re.match(rf"{re.escape(self.blocks_name)}\.(\d+)\.", name)
        if match is None:
            return False
        return len(self.blocks) <= int(match[1]) < len(self.blocks) + num_prediction_layers

    def _parameter_entries(self, parameters: dict[str, Tensor], stored: dict[str, Entry]) -> dict[str, Entry]:
        """Returns the stored tensor of each parameter and buffer, checked against the config."""
        entries = {}
        for name, parameter in parameters.items():
            entry = stored.get(name) or self._stand_in(name, parameter)
            if entry:
                entries[name] = self._checked(parameter, entry)
        return entries

    def _stand_in(self, name: str, parameter: Tensor) -> Entry | None:
        """For a tensor that is not stored. Returns None for a buffer that keeps the values that the model computed."""
        checkpoint = self.checkpoint
        if checkpoint.omits_vision_encoder and is_vision(name):
            return described_entry(checkpoint, name, parameter, self.catalog.model_dtype)
        is_buffer = not parameter.is_meta
        if matches_any(getattr(self.model, "_keys_to_ignore_on_load_missing", None), name):
            return None if is_buffer else initialized_entry(checkpoint, name, self.model)
        if is_buffer and self.model.is_custom_code():  # such code often stores what it has computed, or does not
            return None
        if is_buffer and not parameter.is_floating_point():
            log.warning("%s: the tensor %s is missing, so it keeps its initial values.", checkpoint.folder, name)
            return None
        raise InputError(f"{checkpoint.folder}: the tensor {name} is missing, and {CONFIG} calls for it.")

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

    def _checked(self, parameter: Tensor, entry: Entry) -> Entry:
        folder = self.checkpoint.folder
        if entry.shape != parameter.shape:
            raise InputError(
                f"{folder}: {entry.name} has shape {list(entry.shape)}, but {CONFIG} calls for {list(parameter.shape)}."
            )
        if entry.scheme is None and parameter.is_floating_point():
            for name in entry.tensors:
                dtype = self.checkpoint.tensors[name].dtype
                if dtype not in FLOAT_DTYPES:
                    raise InputError(
                        f"{folder}: {name} is stored as {dtype}, and {CONFIG} does not say how to read it."
                    )
        return entry
