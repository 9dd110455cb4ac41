"""Finds the stored data of each parameter, by transformers' renamings, converters and ties."""

import re
from dataclasses import replace
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from snugfit.architectures.converters import Conversion
from snugfit.architectures.linears import transposed_weights
from snugfit.architectures.stacks import stacks_of
from snugfit.checkpoint.reader import CONFIG
from snugfit.formats.layouts import Catalog, Entry
from snugfit.formats.layouts.names import EXPERT_LAYERS, with_parts_joined
from snugfit.formats.layouts.views import transposed, unstacked
from snugfit.utils.errors import InputError

_NUMBERED_LAYER = re.compile(r"(?<=\d\.)w[123](?=\.)")
_EXPERT_LAYER = re.compile(r"(?P<moe>.+)\.experts\.(?P<index>\d+)\.(?P<layer>\w+\.weight)")


class NameMap:
    """`model` has its experts separated, and `parameters` is its state dict."""

    def __init__(self, model: Any, parameters: dict[str, Tensor]) -> None:
        self.model = model
        self.parameters = parameters
        self.stacks = stacks_of(model)
        transforms = get_model_conversion_mapping(model)
        self.renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        self.converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        self._converter_of = {pattern: each for each in self.converters for pattern in each.source_patterns}
        self.expert_parameters = {name for stack in self.stacks.values() for name in stack.parameters}
        self.transposed = transposed_weights(model)
        self._targets: dict[str, Any] = {**parameters, **self.stacks}

    def target_of(self, stored_name: str) -> tuple[str, str | None]:
        """The parameter or stack that a tensor goes into, and the source pattern of its converter if it has one.

        For a tensor that goes into none, the name is only renamed.
        """
        renamed, _ = self._rename(stored_name, self.renamings, [])
        if renamed in self.expert_parameters:  # it need not be stacked only to be taken apart
            return renamed, None
        converted, pattern = self._rename(stored_name, self.renamings, self.converters)
        if converted in self._targets:
            return converted, pattern
        # Quantizers write each expert by itself, also for models whose code reads them only stacked.
        with_layer_names = _NUMBERED_LAYER.sub(lambda match: EXPERT_LAYERS[match[0]], renamed)
        for name in (renamed, stored_name, with_layer_names):
            name, _ = self._rename(name, [], [])
            if name in self._targets:
                return name, None
        return self._expert_beside_stack(stored_name) or renamed, None

    def is_stacked_by_transformers(self, stored_name: str) -> bool:
        """Whether transformers' own loader puts this tensor of one expert into its stack."""
        converted, _ = self._rename(stored_name, self.renamings, self.converters)
        return converted in self.stacks

    def _expert_beside_stack(self, stored_name: str) -> str | None:
        """Reads `moe.experts.0.up_proj.weight` where transformers knows only the stack, `moe.up_proj.weight`."""
        match = _EXPERT_LAYER.fullmatch(stored_name)
        if match is None:
            return None
        stack, _ = self._rename(f"{match['moe']}.{match['layer']}", self.renamings, self.converters)
        return f"{self.stacks[stack].module}.{match['index']}.{match['layer']}" if stack in self.stacks else None

    def entries(self, catalog: Catalog) -> dict[str, Entry]:
        """Every stored tensor by the name of its parameter. Those that the model has no place for are there too."""
        entries: dict[str, Entry] = {}
        conversions: dict[str, Conversion] = {}
        for name in sorted(catalog.entries, key=dot_natural_key):  # the order in which transformers joins them
            entry = catalog.entries[name]
            # A checkpoint that is only described has the model's own names and shapes.
            target, pattern = (name, None) if catalog.checkpoint.is_described else self.target_of(name)
            if pattern is not None:
                if target not in conversions:
                    conversions[target] = self._conversion(target, pattern, catalog)
                conversions[target].sources.setdefault(pattern, []).append(entry)
            elif target in self.stacks:
                self._check_shape(entry.name, entry.shape, self.stacks[target].shape, catalog)
                entries |= self._split(target, unstacked(entry), catalog)
            elif target in self.transposed and entry.scheme is None:
                self._check_shape(entry.name, entry.shape, tuple(self.parameters[target].shape)[::-1], catalog)
                entries[target] = transposed(entry)
            else:
                entries[target] = entry

        for target, conversion in conversions.items():
            if target in self.stacks:
                for name, slices in conversion.slices().items():
                    entries |= self._split(name, slices, catalog)
            else:
                entries |= _named(conversion.entries(), catalog)
        entries = with_parts_joined(entries, is_fused=lambda name: name in self.parameters and name not in entries)
        for names in tied_groups(self.model):
            tie(entries, names)
        return entries

    def _rename(self, name: str, renamings: list[Any], converters: list[Any]) -> tuple[str, str | None]:
        return rename_source_key(name, renamings, converters, self.model.base_model_prefix, self._targets)

    def _conversion(self, first_target: str, pattern: str, catalog: Catalog) -> Conversion:
        converter = self._converter_of[pattern]
        names = [first_target]
        prefix, _, suffix = first_target.rpartition(converter.target_patterns[0])
        names += [prefix + target + suffix for target in converter.target_patterns[1:]]
        missing = [name for name in names if name not in self._targets]
        if missing:
            raise InputError(f"{catalog.checkpoint.folder}: the model has no {missing[0]} to convert weights into.")
        shapes = {name: tuple(self._targets[name].shape) for name in names}
        return Conversion(converter, shapes, self.model, catalog.checkpoint)

    def _split(self, stack_name: str, slices: list[Entry], catalog: Catalog) -> dict[str, Entry]:
        stack = self.stacks[stack_name]
        for entry in slices:
            self._check_shape(entry.name, entry.shape, stack.shape[1:], catalog)
        entries = stack.split(slices)
        for entry in entries.values():
            if entry.scheme and entry.view and entry.view.is_transposed:
                raise InputError(f"{catalog.checkpoint.folder}: {entry.name} is quantized along its outputs.")
        return _named(entries, catalog)

    def _check_shape(self, name: str, shape: tuple[int, ...], expected: tuple[int, ...], catalog: Catalog) -> None:
        if shape != expected:
            raise InputError(
                f"{catalog.checkpoint.folder}: {name} has shape {list(shape)}, but {CONFIG} calls for {list(expected)}."
            )


def tied_groups(model: Any) -> list[list[str]]:
    """Each set of parameters that are one tensor. The first is the one that transformers saves."""
    ties = getattr(model, "all_tied_weights_keys", None) or {}
    stacks = stacks_of(model) if any("experts" in name for name in ties) else {}
    groups: dict[str, list[str]] = {}
    for target, source in ties.items():
        pairs = [(target, source)]
        if target in stacks:
            pairs = list(zip(stacks[target].parameters, stacks[source].parameters, strict=True))
        for tied, original in pairs:
            groups.setdefault(original, [original]).append(tied)
    return list(groups.values())


def tie(entries: dict[str, Entry], names: list[str]) -> None:
    """Whichever of these parameters is stored serves for those that are not."""
    stored = [entries[name] for name in names if name in entries]
    if stored:
        for name in names:
            entries.setdefault(name, stored[0])


def _named(entries: dict[str, Entry], catalog: Catalog) -> dict[str, Entry]:
    """Gives each entry that is not stored as it is the name of its parameter."""
    return {name: entry if catalog.holds(entry) else replace(entry, name=name) for name, entry in entries.items()}
