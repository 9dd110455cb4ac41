"""Fills parts of a skeleton: one block, or everything around the blocks."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.formats import read_weight
from snugfit.kernels.interface import Kernels
from snugfit.kernels.reference import ReferenceKernels
from snugfit.layouts import Entry
from snugfit.layouts.names import is_vision
from snugfit.model.skeleton import Skeleton, linear_names
from snugfit.weights import DenseWeight, Weight

Prepare = Callable[[Weight], Weight]


def unchanged(weight: Weight) -> Weight:
    return weight


class Embedding(nn.Module):
    def __init__(self, weight: Weight, scale: float, dtype: torch.dtype) -> None:
        super().__init__()
        self.stored = weight
        self.scale = torch.tensor(scale, dtype=dtype, device="cpu")

    def forward(self, ids: Tensor) -> Tensor:
        return self.stored.rows(ids.flatten()).dequantize(self.scale.dtype).unflatten(0, ids.shape) * self.scale


class Joined(nn.ModuleList):
    """A fused layer whose parts are stored apart, each perhaps on its own grid."""

    bias = None

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([part(x) for part in self], -1)


@dataclass(frozen=True)
class Loader:
    skeleton: Skeleton
    kernels: Kernels
    device: torch.device
    dtype: torch.dtype
    prepare: Prepare = unchanged  # applied to the blocks' linear weights
    prepare_head: Prepare = unchanged

    @classmethod
    def exact(cls, skeleton: Skeleton, device: torch.device) -> "Loader":
        """Float32 throughout, with each block dequantized once as it is read."""
        kernels = ReferenceKernels(torch.float32)
        return cls(skeleton, kernels, device, torch.float32, lambda weight: DenseWeight(weight.dequantize()))

    def block(self, index: int) -> nn.Module:
        block = self.twin(self.skeleton.blocks[index])
        self._fill(block, f"{self.skeleton.block_names[index]}.")
        return block

    def shell(self, head: bool = True, vision: bool = False) -> Any:
        """The model without its blocks. The caller puts in its own."""
        skeleton = self.skeleton
        model = copy.deepcopy(skeleton.model, {id(skeleton.blocks): nn.ModuleList()}).eval()
        self._compute_buffers(model)
        embedding = self._weight(skeleton.embedding_name)
        scale = getattr(model.get_input_embeddings(), "scalar_embed_scale", 1.0)
        model.set_input_embeddings(Embedding(embedding, scale, self.dtype))
        output: nn.Module = nn.Identity()
        if head:
            tied = len({skeleton.entries[f"{n}.weight"] for n in (skeleton.head_name, skeleton.embedding_name)}) == 1
            weight = self.prepare_head(embedding if tied else self._weight(skeleton.head_name))
            output = self.kernels.linear(weight, self._tensor(f"{skeleton.head_name}.bias"))
        model.set_output_embeddings(output)
        self._fill(model, "", vision)
        return model

    def twin(self, block: nn.Module) -> nn.Module:
        """A copy that shares the block's weights and config."""
        return copy.deepcopy(block, {id(self.skeleton.config): self.skeleton.config}).eval()

    def _weight(self, module: str) -> Weight:
        return self._read(self.skeleton.entries[f"{module}.weight"])

    def _read(self, entry: Entry) -> Weight:
        return read_weight(self.skeleton.checkpoint, entry).to(self.device)

    def _tensor(self, name: str) -> Tensor | None:
        entry = self.skeleton.entries.get(name)
        return None if entry is None else self._read(entry).dequantize(self.dtype)

    def _linear(self, module: str) -> nn.Module:
        entry = self.skeleton.entries[f"{module}.weight"]
        if entry.parts:
            return Joined(self.kernels.linear(self.prepare(self._read(part)), None) for part in entry.parts)
        return self.kernels.linear(self.prepare(self._read(entry)), self._tensor(f"{module}.bias"))

    def _fill(self, root: nn.Module, prefix: str, vision: bool = False) -> None:
        for name in linear_names(root):
            if vision or not is_vision(name):
                root.set_submodule(name, self._linear(prefix + name))
        for name, _ in list(root.named_parameters()):
            if vision or not is_vision(name):
                owner, _, leaf = name.rpartition(".")
                values = self._read(self.skeleton.entries[prefix + name]).dequantize(self.dtype)
                setattr(root.get_submodule(owner), leaf, nn.Parameter(values, requires_grad=False))

    def _compute_buffers(self, model: Any) -> None:
        """Rotary frequencies and the like are not stored. transformers computes them as it initialises a model."""
        for module in model.modules():
            for name, buffer in dict(module.named_buffers(recurse=False)).items():
                setattr(module, name, torch.empty_like(buffer, device=self.device))
            module._is_hf_initialized = False
        with torch.device("cpu"):
            model.initialize_weights()
