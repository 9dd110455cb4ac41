"""Adds what unmerged adapters hold to an inventory. Every rank counts them whole, apart from routed experts."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import TYPE_CHECKING

from snugfit.checkpoint.adapters.adapter import ADAPTER_TENSOR
from snugfit.planner.inventory import EXPERT, HEAD, OTHER, VISION_ENCODER, Inventory, ParameterInfo, Part

if TYPE_CHECKING:
    from snugfit.architectures.adapters.unmerged import UnmergedAdapter
    from snugfit.architectures.meta_model import MetaModel


def with_adapters(inventory: Inventory, meta_model: "MetaModel") -> Inventory:
    """The blocks that have none stay the same objects."""
    adapters = meta_model.adapters
    if not adapters:
        return inventory
    added: dict[int | str, Counter[ParameterInfo]] = defaultdict(Counter)
    for name, numel in _elements(meta_model, adapters).items():
        for part, parameter in _placed(meta_model, name, numel):
            added[part][parameter] += 1

    distinct: dict[object, Part] = {}

    def extended(part: Part, key: int | str) -> Part:
        if not added[key]:
            return part
        return distinct.setdefault((part, frozenset(added[key].items())), replace(part, items=part.items + added[key]))

    tokenizers = [adapter for adapter in adapters if adapter.prompt_folder]
    return replace(
        inventory,
        blocks=tuple(extended(block, index) for index, block in enumerate(inventory.blocks)),
        outer=extended(inventory.outer, HEAD),
        vision_encoder=inventory.vision_encoder and extended(inventory.vision_encoder, VISION_ENCODER),
        tokenizer_bytes=inventory.tokenizer_bytes * (1 + len(tokenizers)),
    )


def _elements(meta_model: "MetaModel", adapters: Sequence["UnmergedAdapter"]) -> Counter[str]:
    """For each parameter, the numbers that all adapters keep for it."""
    elements = Counter[str]()
    for adapter in adapters:
        for name, change in adapter.changes.items():
            shape = meta_model.entries[name].shape
            if name in adapter.swapped:
                elements[name] += prod(shape)
                continue
            if change.saved and name.removesuffix(".weight") not in meta_model.tables:  # a table stays on disk
                elements[name] += prod(shape)
            if change.token_rows:
                elements[name] += len(change.token_rows.tokens) * sum(shape)
            if change.low_rank:
                elements[name] += change.low_rank.rank * sum(shape)
            if change.low_rank and (change.low_rank.magnitude or change.low_rank.read_bias):
                elements[name] += 4 * shape[0]  # a gain and a shift, and the rows that stand for other adapters
    return elements


def _placed(meta_model: "MetaModel", name: str, numel: int) -> Iterator[tuple[int | str, ParameterInfo]]:
    parameter = ParameterInfo(name, (1, numel), "F32", OTHER, is_adapter=True)
    in_block = re.fullmatch(rf"{re.escape(meta_model.blocks_name)}\.(\d+)\.(.*)", name)
    if not in_block:
        yield VISION_ENCODER, parameter  # it is in a copy of all the model around the blocks
        if not meta_model.spec.is_vision(name):
            yield HEAD, parameter
        return
    index = int(in_block[1])
    moe = meta_model.spec.blocks[index].moe
    in_expert = re.fullmatch(rf"{re.escape(moe.name)}\.\d+(\..*)", in_block[2]) if moe else None
    if moe and in_expert:
        yield index, replace(parameter, name=f"{moe.name}{in_expert[1]}.adapter", role=EXPERT)
    else:
        yield index, replace(parameter, name=in_block[2])


def with_tables_of(inventory: Inventory, meta_model: "MetaModel") -> Inventory:
    """The base's inventory, with the embedding and the head that the model's own adapter has saved."""
    tensors = meta_model.checkpoint.tensors

    def loaded(stored: ParameterInfo, module: str) -> ParameterInfo:
        entry = meta_model.entries[f"{module}.weight"]
        if not entry.name.startswith(ADAPTER_TENSOR):
            return stored
        return replace(stored, shape=entry.shape, dtype=tensors[entry.name].dtype, scheme=None)

    if meta_model.checkpoint.adapter is None:
        return inventory
    head = None
    if inventory.head or not getattr(meta_model.model.config, "tie_word_embeddings", False):
        head = loaded(inventory.head or inventory.embedding, meta_model.head_name)
    return replace(inventory, embedding=loaded(inventory.embedding, meta_model.embedding_name), head=head)
