"""How the stacked parameters of transformers' experts divide into the layers of each `Expert`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import nn

from snugfit.architectures.experts import Experts
from snugfit.formats.layouts import Entry
from snugfit.formats.layouts.views import take_rows, transposed


@dataclass(frozen=True)
class Stack:
    """One stacked parameter of the stock model. Its layout follows from the flags of its experts, not from shapes."""

    module: str
    experts: Experts
    layers: tuple[str, ...]  # those of each expert that it holds
    kind: str  # weight or bias

    @property
    def is_transposed(self) -> bool:
        return self.experts.is_transposed and self.kind == "weight"

    @property
    def shape(self) -> tuple[int, ...]:
        layer = self.experts[0].get_submodule(self.layers[0])
        outputs = len(self.layers) * layer.out_features
        if self.kind == "bias":
            return len(self.experts), outputs
        if self.is_transposed:
            return len(self.experts), layer.in_features, outputs
        return len(self.experts), outputs, layer.in_features

    @property
    def parameters(self) -> list[str]:
        """The names of the parameters that take its place."""
        indices = range(len(self.experts))
        return [f"{self.module}.{index}.{layer}.{self.kind}" for index in indices for layer in self.layers]

    def split(self, slices: Sequence[Entry]) -> dict[str, Entry]:
        """Takes each expert's slice of the stack, and returns the entries of `parameters`."""
        entries = []
        for entry in slices:
            matrix = transposed(entry) if self.is_transposed else entry
            entries += [take_rows(matrix, rows) for rows in self.layer_rows(matrix.shape[0])]
        return dict(zip(self.parameters, entries, strict=True))

    def layer_rows(self, outputs: int) -> list[range]:
        if len(self.layers) == 1:
            return [range(outputs)]
        if self.experts.is_concatenated:
            return [range(outputs // 2), range(outputs // 2, outputs)]
        return [range(0, outputs, 2), range(1, outputs, 2)]


def stacks_of(model: nn.Module) -> dict[str, Stack]:
    """The stacks that were separated, by their names in the stock model."""
    stacks = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if not isinstance(module, Experts):
            continue
        if module.has_gate:
            layers_by_parameter = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
        else:
            layers_by_parameter = {"up_proj": ("up_proj",), "down_proj": ("down_proj",)}
        for parameter, layers in layers_by_parameter.items():
            stack = Stack(name, module, layers, "weight")
            stacks[f"{name}.{parameter}"] = stack
            if module.has_bias:
                stacks[f"{name}.{parameter}_bias"] = replace(stack, kind="bias")
    return stacks
