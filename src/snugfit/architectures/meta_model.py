"""A model with no weights, and the stored tensor that belongs in each of its parameters."""

import logging
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from snugfit.architectures.building import build_model, main_parts
from snugfit.architectures.families import family_of
from snugfit.architectures.spec import extended_context
from snugfit.checkpoint.header import FLOAT_DTYPES
from snugfit.checkpoint.reader import CONFIG, Checkpoint
from snugfit.formats.codecs.tensors import DTYPES
from snugfit.formats.layouts import Catalog, Entry
from snugfit.formats.layouts.names import CACHE_SCALES, is_router, is_vision, published
from snugfit.utils.errors import InputError

log = logging.getLogger(__name__)

_DEFAULT_CONTEXT = 2048
_EXPERT_LAYERS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


class MetaModel:
    """Building one checks the config against the headers. It reads no weights."""

    def __init__(self, checkpoint: Checkpoint, trust_remote_code: bool = False, built: Any = None) -> None:
        self.checkpoint, self.trust_remote_code = checkpoint, trust_remote_code
        self.family = family_of(checkpoint)
        self.catalog = Catalog(checkpoint)
        self.dtype = DTYPES[self.catalog.model_dtype]  # that engines will run the model in
        self.model = built or build_model(checkpoint, self.family, self.dtype, trust_remote_code)
        self.config = self.model.config.get_text_config()
        self.blocks_name, self.embedding_name, self.head_name = main_parts(self.model, checkpoint)
        self.blocks = self.model.get_submodule(self.blocks_name)
        self.block_names = [f"{self.blocks_name}.{index}" for index in range(len(self.blocks))]

        parameters = self.model.state_dict()
        stored = self._entries_by_parameter(parameters)
        if getattr(self.model.config, "tie_word_embeddings", False):
            _tie(stored, f"{self.embedding_name}.weight", f"{self.head_name}.weight")
        optional = {name for name, buffer in self.model.named_buffers() if not buffer.is_meta}
        self.entries = {
            name: self._checked(name, parameter, stored.get(name))
            for name, parameter in parameters.items()
            if (self.family.takes_images or not is_vision(name)) and (name in stored or name not in optional)
        }
        for name, entry in stored.items():  # a quantizer may give a layer a bias that the architecture lacks
            layer = self.entries.get(name.removesuffix("bias") + "weight")
            is_bias = layer and layer.scheme and entry.shape == layer.shape[:1]
            if name not in parameters and (is_bias or name.endswith(CACHE_SCALES)):
                self.entries[name] = entry
        # With a vision tower that other engines run, and snugfit does not.
        self.all_entries = {name: entry for name, entry in stored.items() if name in parameters} | self.entries
        self.unknown = [
            entry.name
            for name, entry in stored.items()
            if name not in self.all_entries and not self._is_in_prediction_layer(name)
        ]

    @cached_property
    def max_model_len(self) -> int:
        positions = getattr(self.config, "max_position_embeddings", None)
        if not positions:
            log.warning("%s has no max_position_embeddings, so a context of %d is assumed.", CONFIG, _DEFAULT_CONTEXT)
            positions = _DEFAULT_CONTEXT
        return extended_context(positions, getattr(self.config, "rope_parameters", None))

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

    def stays_float32(self, name: str) -> bool:
        """Whether transformers keeps this tensor's float32 values whatever dtype it runs in, as it does a router's."""
        entry = self.all_entries[name]
        endings = getattr(self.model, "_keep_in_fp32_modules_strict", None) or ()
        return self.checkpoint.tensors[entry.tensors[0]].dtype == "F32" and name.endswith(tuple(endings))

    def _is_in_prediction_layer(self, name: str) -> bool:
        """Multi-token prediction is stored as blocks after the last. It decides no answer."""
        count = getattr(self.config, "num_nextn_predict_layers", None) or 0
        block = re.match(rf"{re.escape(self.blocks_name)}\.(\d+)\.", name)
        return block is not None and 0 <= int(block[1]) - len(self.blocks) < count

    def _entries_by_parameter(self, state: dict[str, Tensor]) -> dict[str, Entry]:
        renamings = [step for step in get_model_conversion_mapping(self.model) if isinstance(step, WeightRenaming)]
        entries = {}
        for name, entry in published(self.catalog.entries, self.model.config.model_type).items():
            if name not in state:
                name = re.sub(r"(?<=\d\.)w[123](?=\.)", lambda match: _EXPERT_LAYERS[match[0]], name)
                name = rename_source_key(name, renamings, [], self.model.base_model_prefix, state)[0]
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
    """Whichever is not stored is the other."""
    if embedding in stored:
        stored.setdefault(head, stored[embedding])
    elif head in stored:
        stored[embedding] = stored[head]


def linear_names(root: nn.Module) -> list[str]:
    """Less routers, whose weight the code around them reads for itself."""
    return [n for n, module in root.named_modules() if isinstance(module, nn.Linear) and not is_router(f"{n}.weight")]
