"""The names that a model's weights are written under, where they cannot keep those of the source."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace

from torch import nn

from snugfit.architectures.meta_model import MetaModel
from snugfit.conversion.compatibility.plan import Plan
from snugfit.formats.layouts import Entry

_BLOCK = re.compile(r".*?\.\d+\.")
_STACK_NAME = re.compile(r"(\.experts)?\.\w+(\.weight)?$")


def taken_apart(model: MetaModel, changed: Collection[str]) -> dict[str, Entry]:
    """The source's entries by the names to write. The `changed` parameters each get a tensor of their own.

    Such a parameter may be stored in a stack of experts or in a fused layer, and then so do all the others in it.
    """
    catalog = model.catalog
    derived = {name: entry for name, entry in model.entries.items() if not catalog.holds(entry)}
    for name in changed:  # a quantized layer's tensors are named after its weight, so that must be called one
        if name.endswith(".weight") and not model.entries[name].name.endswith(".weight"):
            derived[name] = model.entries[name]
    changed_modules = {name.rpartition(".")[0] for name in changed}  # a bias goes with its weight
    tensors: set[str] = set()
    for name, entry in derived.items():
        if name.rpartition(".")[0] in changed_modules:
            tensors.update(entry.tensors)

    entries = {name: entry for name, entry in catalog.entries.items() if tensors.isdisjoint(entry.tensors)}
    namer = _Namer(model)
    written = set()
    for name, entry in derived.items():
        if not tensors.isdisjoint(entry.tensors) and entry not in written:  # tied parameters are written once
            entries[namer.name_of(name, entry)] = entry
            written.add(entry)
    return entries


def converted_for(engine: str | None, model: MetaModel) -> set[str]:
    """The parameters that this engine needs written as the model holds them, apart from experts.

    In a compressed-tensors model, transformers fails to join or split tensors that are in float.
    """
    if engine != "transformers":
        return set()
    converted = {name for name, entry in model.entries.items() if not model.catalog.holds(entry)}
    return converted - model.name_map.expert_parameters


def with_modules(plan: Plan, model: MetaModel) -> Plan:
    """Tells the plan the model's linear layers, which a quantization config must list by transformers' names too."""
    written_as = {move.source: move.target.stem for move in plan.moves}
    modules = {}
    for name, module in model.model.named_modules(remove_duplicate=False):
        entry = model.entries.get(f"{name}.weight")
        if not isinstance(module, nn.Linear):
            continue
        is_tied_head = name == model.head_name and entry is model.entries[f"{model.embedding_name}.weight"]
        modules[name] = name if entry is None or is_tied_head else written_as.get(entry, name)
    transposed = frozenset(model.entries[name] for name in model.name_map.transposed)
    return replace(plan, modules=modules, transposed=transposed)


class _Namer:
    """Names a parameter as much like the source's tensors as it can, so long as that is read back as the parameter."""

    def __init__(self, model: MetaModel) -> None:
        self.name_map = model.name_map
        self.stack_of = {name: key for key, stack in self.name_map.stacks.items() for name in stack.parameters}

    def name_of(self, parameter: str, entry: Entry) -> str:
        stack = self.stack_of.get(parameter)
        for name in self._candidates(parameter, entry.tensors[0]):
            if self.name_map.target_of(name)[0] in (parameter, stack):
                return name
        return parameter

    def _candidates(self, parameter: str, stored_name: str) -> Iterator[str]:
        if parameter in self.stack_of:
            index, layer, kind = parameter.split(".")[-3:]
            moe = _STACK_NAME.sub("", stored_name)
            yield f"{moe}.experts.{index}.{self._stored_layer_name(parameter, layer)}.{kind}"
        stored_block = _BLOCK.match(stored_name)
        block = _BLOCK.match(parameter)
        if stored_block and block:
            yield stored_block[0] + parameter.removeprefix(block[0])

    def _stored_layer_name(self, parameter: str, layer: str) -> str:
        """What the converter that stacks these experts calls the layer, such as w1."""
        stack_name = self.stack_of[parameter]
        layers = self.name_map.stacks[stack_name].layers
        for converter in self.name_map.converters:
            patterns = converter.source_patterns
            if stack_name.endswith(converter.target_patterns[0]) and len(patterns) == len(layers):
                match = re.search(r"\*\\?\.(\w+)", patterns[layers.index(layer)])
                if match:
                    return match[1]
        return layer
