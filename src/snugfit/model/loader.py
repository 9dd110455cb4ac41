"""Fills parts of a skeleton: one block, or everything around the blocks."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.formats import read_weight
from snugfit.formats.tensors import read_tensor
from snugfit.kernels.interface import Kernels
from snugfit.kernels.reference import ReferenceKernels
from snugfit.model.skeleton import Skeleton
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
        block, prefix = self.twin(self.skeleton.blocks[index]), self.skeleton.block_names[index]
        for name, _ in self.skeleton.linears(index):
            weight = self.prepare(self._weight(f"{prefix}.{name}"))
            block.set_submodule(name, self.kernels.linear(weight, self._tensor(f"{prefix}.{name}.bias")))
        self._fill_parameters(block, f"{prefix}.")
        return block

    def shell(self, head: bool = True) -> Any:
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
        self._fill_parameters(model, "")
        return model

    def twin(self, block: nn.Module) -> nn.Module:
        """A copy that shares the block's weights and config."""
        return copy.deepcopy(block, {id(self.skeleton.config): self.skeleton.config}).eval()

    def _weight(self, module: str) -> Weight:
        return read_weight(self.skeleton.checkpoint, self.skeleton.entries[f"{module}.weight"]).to(self.device)

    def _tensor(self, name: str) -> Tensor | None:
        entry = self.skeleton.entries.get(name)
        return None if entry is None else read_tensor(self.skeleton.checkpoint, entry.name).to(self.device, self.dtype)

    def _fill_parameters(self, root: nn.Module, prefix: str) -> None:
        for name, _ in list(root.named_parameters()):
            if (tensor := self._tensor(prefix + name)) is not None:
                owner, _, leaf = name.rpartition(".")
                setattr(root.get_submodule(owner), leaf, nn.Parameter(tensor, requires_grad=False))

    def _compute_buffers(self, model: Any) -> None:
        """Rotary frequencies are not stored. transformers computes them when it initialises their module."""
        decoder = model.get_decoder()
        for module in decoder.modules():
            if buffers := dict(module.named_buffers(recurse=False)):
                for name, buffer in buffers.items():
                    setattr(module, name, torch.empty_like(buffer, device=self.device))
                with torch.device("cpu"):
                    decoder._init_weights(module)
