"""A checkpoint's multi-token prediction (MTP) layer, as a model of one block with the main model's vocabulary.

From a token's last hidden state and the next token's embedding, it predicts the token after that.
"""

import re
from collections.abc import Container
from copy import copy, deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.architectures.building import build_model, find_main_modules
from snugfit.architectures.experts import separate_experts
from snugfit.architectures.meta_model import MetaModel
from snugfit.formats.layouts import Entry
from snugfit.formats.layouts.roles import is_prediction_layer
from snugfit.utils.errors import InputError

MTP_INPUT = "mtp_input"  # the name of that module in the model
_FINAL_NORM = "final_norm"
# What checkpoints call the modules around the block: DeepSeek and GLM, then Qwen, then others.
_STORED_NAMES = {
    f"{MTP_INPUT}.embedding_norm": r"enorm|pre_fc_norm_embedding|mtp_emb_norm\.0",
    f"{MTP_INPUT}.hidden_norm": r"hnorm|pre_fc_norm_hidden|mtp_hidden_norm\.0",
    f"{MTP_INPUT}.projection": r"eh_proj|mtp\.fc|mtp_linear_proj\.0",
    _FINAL_NORM: r"shared_head\.norm|mtp\.norm|final_layernorm",
}


class MTPInput(nn.Module):
    def __init__(self, norm: nn.Module, hidden_size: int) -> None:
        """`norm` is like the two that it needs."""
        super().__init__()
        self.embedding_norm = deepcopy(norm)
        self.hidden_norm = deepcopy(norm)
        self.projection = nn.Linear(2 * hidden_size, hidden_size, bias=False, device="meta")

    def forward(self, embeddings: Tensor, hidden: Tensor) -> Tensor:
        return self.projection(torch.cat([self.embedding_norm(embeddings), self.hidden_norm(hidden)], -1))


def has_mtp_layer(main: MetaModel) -> bool:
    return any(is_prediction_layer(name, main.checkpoint.config) for name in main.unused)


def mtp_model(main: MetaModel, only_experts: Container[int] | None = None) -> MetaModel:
    """Of several layers it takes the first. It raises InputError if the tensors do not make such a model."""
    checkpoint = copy(main.checkpoint)
    checkpoint.config = _one_block_config(main)
    model = build_model(checkpoint, torch.float32, trust_remote_code=False)
    separate_experts(model, only_experts)
    blocks_name, embedding_name, head_name = find_main_modules(model, checkpoint)
    final_norm = _final_norm(model, blocks_name)
    model.add_module(MTP_INPUT, MTPInput(model.get_submodule(final_norm), main.config.hidden_size).eval())

    entries = _renamed_entries(main, f"{blocks_name}.0", final_norm)
    entries[f"{embedding_name}.weight"] = main.entries[f"{main.embedding_name}.weight"]
    entries[f"{head_name}.weight"] = main.entries[f"{main.head_name}.weight"]
    main_norm = f"{_final_norm(main.model, main.blocks_name)}.weight"
    entries.setdefault(f"{final_norm}.weight", main.entries[main_norm])  # ERNIE's has none of its own
    catalog = copy(main.catalog)
    catalog.entries = entries
    layer = MetaModel(checkpoint, built=model, catalog=catalog)
    unknown = [name for name in layer.unknown if only_experts is None or ".experts." not in name]
    if unknown:
        raise InputError(f"snugfit has no place for {unknown[0]}.")
    if layer.spec.has_state:
        raise InputError("its block keeps state outside pages.")
    return layer


def _one_block_config(main: MetaModel) -> dict[str, Any]:
    """The block is of the last one's kind, unless the config gives its own."""
    stored = main.checkpoint.config
    config = (stored.get("text_config") or stored) | main.config.to_dict()
    for key, value in list(config.items()):
        is_by_block = isinstance(value, list) and len(value) == len(main.blocks)
        if is_by_block and key.endswith(("layer_types", "_layers", "_per_layer")):
            config[key] = (config.get(f"mtp_{key}") or value[-1:])[:1]
    config["num_hidden_layers"] = 1
    config["tie_word_embeddings"] = False  # where the main model ties them, they are one entry
    if "first_k_dense_replace" in config:
        config["first_k_dense_replace"] = 0
    return config


def _final_norm(model: nn.Module, blocks_name: str) -> str:
    parent = blocks_name.rpartition(".")[0]
    children = model.get_submodule(parent).named_children()
    names = [name for name, child in children if [parameter.ndim for parameter in child.parameters()] == [1]]
    if len(names) != 1:
        raise InputError("the model has no single final norm.")
    return f"{parent}.{names[0]}"


def _renamed_entries(main: MetaModel, block_name: str, final_norm: str) -> dict[str, Entry]:
    in_block = re.compile(rf"(?:^|\.)(?:layers\.{len(main.blocks)}|mtp[._]layers\.0|mtp_block\.0)\.(.+)")
    entries = {}
    for name, entry in main.catalog.entries.items():
        block_match = in_block.search(name)
        is_later_layer = not block_match and re.search(r"(layers|mtp_block)\.\d", name)
        if is_later_layer or not is_prediction_layer(name, main.checkpoint.config):
            continue
        module = _module_around_block(name)
        if module:
            module = final_norm if module == _FINAL_NORM else module
            entries[f"{module}.{name.rpartition('.')[2]}"] = entry
        elif block_match and not block_match[1].startswith(("embed_tokens.", "shared_head.head.")):  # mere copies
            entries[f"{block_name}.{block_match[1]}"] = entry
    return entries


def _module_around_block(stored_name: str) -> str | None:
    for module, pattern in _STORED_NAMES.items():
        if re.search(rf"(^|\.)({pattern})\.\w+$", stored_name):
            return module
    return None
