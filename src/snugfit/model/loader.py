"""Fills parts of a skeleton: one block, or everything around the blocks."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.architectures.meta_model import MetaModel, linear_names
from snugfit.formats.codecs import read_weight
from snugfit.formats.codecs.tensors import read_tensor
from snugfit.formats.layouts import Entry
from snugfit.formats.layouts.compressed_tensors import ACTIVATION_PARTS, activation_arguments
from snugfit.formats.layouts.names import is_vision
from snugfit.kernels.interface import Kernels
from snugfit.kernels.reference import ReferenceKernels
from snugfit.model.lazy import LazyLinear, StoredEmbedding, StoredHead
from snugfit.quantization.activations import ActivationQuantizer, KVCacheQuantizer
from snugfit.weights import Weight


class Embedding(nn.Module):
    def __init__(self, weight: Weight, scale: float, dtype: torch.dtype) -> None:
        super().__init__()
        self.stored = weight
        self.scale = torch.tensor(scale, dtype=dtype, device="cpu")

    def forward(self, ids: Tensor) -> Tensor:
        return self.stored.rows(ids.flatten()).dequantize(self.scale.dtype).unflatten(0, ids.shape) * self.scale


@dataclass(frozen=True)
class Loader(ABC):
    meta_model: MetaModel
    kernels: Kernels
    device: torch.device
    dtype: torch.dtype

    def block(self, index: int) -> nn.Module:
        block = self._empty_block(index)
        self._fill(block, f"{self.meta_model.block_names[index]}.")
        return block

    def cache_scales(self, index: int) -> tuple[Tensor, Tensor] | None:
        stem = f"{self.meta_model.block_names[index]}.self_attn"
        keys, values, both = (self._tensor(f"{stem}.{part}_scale") for part in ("k", "v", "kv"))
        keys, values = (both if scale is None else scale for scale in (keys, values))
        return None if keys is None or values is None else (keys, values)

    def _empty_block(self, index: int) -> Any:
        return copy.deepcopy(self.meta_model.blocks[index], {id(self.meta_model.config): self.meta_model.config}).eval()

    def _frame(self) -> Any:
        """The model without its blocks, and as yet without weights."""
        model = copy.deepcopy(self.meta_model.model, {id(self.meta_model.blocks): nn.ModuleList()}).eval()
        if self.meta_model.family.is_known:
            self._compute_buffers(model)
        return model

    @property
    def _embedding_scale(self) -> float:
        return getattr(self.meta_model.model.get_submodule(self.meta_model.embedding_name), "scalar_embed_scale", 1.0)

    @abstractmethod
    def _linear(self, module: str) -> nn.Module: ...

    def _entry(self, module: str) -> Entry:
        return self.meta_model.entries[f"{module}.weight"]

    def _read(self, entry: Entry) -> Weight:
        return read_weight(self.meta_model.checkpoint, entry).to(self.device)

    def _tensor(self, name: str) -> Tensor | None:
        entry = self.meta_model.entries.get(name)
        return None if entry is None else self._read(entry).dequantize(self.dtype)

    def _rounding(self, entry: Entry) -> ActivationQuantizer | None:
        """Of a layer's inputs, where the checkpoint tells engines to round them."""
        if not (entry.scheme and (arguments := activation_arguments(entry.scheme, entry))):
            return None
        parts = {part: f"{entry.stem}.{part}" for part in ACTIVATION_PARTS if entry.has(part)}
        stored = {p: read_tensor(self.meta_model.checkpoint, n).float().to(self.device) for p, n in parts.items()}
        return replace(ActivationQuantizer.described_by(arguments), stored=stored)

    def _fill(self, root: nn.Module, prefix: str, wanted: Callable[[str], bool] = lambda name: True) -> None:
        for name in linear_names(root):
            if wanted(name):
                root.set_submodule(name, self._linear(prefix + name))
        for name, _ in list(root.named_parameters()):
            if wanted(name):
                owner, _, leaf = name.rpartition(".")
                dtype = torch.float32 if self.meta_model.stays_float32(prefix + name) else self.dtype
                values = self._read(self.meta_model.entries[prefix + name]).dequantize(dtype)
                setattr(root.get_submodule(owner), leaf, nn.Parameter(values, requires_grad=False))
        for name, buffer in list(root.named_buffers()):
            if entry := self.meta_model.entries.get(prefix + name):
                buffer = read_tensor(self.meta_model.checkpoint, entry.name)
            owner, _, leaf = name.rpartition(".")
            dtype = torch.float32 if buffer.is_floating_point() else buffer.dtype
            setattr(root.get_submodule(owner), leaf, buffer.to(self.device, dtype))

    def _compute_buffers(self, model: Any) -> None:
        """Rotary frequencies and the like are not stored. transformers computes them as it initialises a model."""
        for module in model.modules():
            for name, buffer in dict(module.named_buffers(recurse=False)).items():
                setattr(module, name, torch.empty_like(buffer, device=self.device))
            module._is_hf_initialized = False
        with torch.device("cpu"):
            model.initialize_weights()


@dataclass(frozen=True)
class LazyLoader(Loader):
    """Float32 throughout, with each matrix read when it is used."""

    simulates: bool = False  # rounds activations and the cache, where the checkpoint tells engines to

    @classmethod
    def of(cls, meta_model: MetaModel, device: torch.device, simulates: bool = False) -> "LazyLoader":
        return cls(meta_model, ReferenceKernels(torch.float32), device, torch.float32, simulates=simulates)

    def shell(self, vision: bool = False) -> Any:
        """The model without its blocks. The caller puts in its own."""
        meta_model, model = self.meta_model, self._frame()
        if meta_model.family.is_known or type(model.get_submodule(meta_model.embedding_name)) is nn.Embedding:
            model.set_submodule(meta_model.embedding_name, self._embedding())
        model.set_submodule(meta_model.head_name, self._head())
        self._fill(model, "", lambda name: vision or not is_vision(name))
        # The model's code takes its own device from its first parameter, which may be an unloaded tower's.
        for name in [name for name, parameter in model.named_parameters() if parameter.is_meta]:
            owner, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(owner), leaf, None)
        return model

    def layers(self, names: Collection[str]) -> nn.Module:
        """Only these, each under its name."""
        root = nn.Module()
        for name in names:
            parent = root
            for step in name.split(".")[:-1]:
                parent = parent._modules.setdefault(step, nn.Module())  # type: ignore[assignment]
            root.set_submodule(name, self._linear(name))
        return root

    def cache_rounding(self, index: int) -> KVCacheQuantizer | None:
        scales = self.cache_scales(index) if self.simulates else None
        return KVCacheQuantizer(scales) if scales else None

    def _embedding(self) -> nn.Module:
        entry = self._entry(self.meta_model.embedding_name)
        if entry.scheme:
            return Embedding(self._read(entry), self._embedding_scale, self.dtype)
        return StoredEmbedding(self.meta_model.checkpoint, entry, self.device, self._embedding_scale)

    def _head(self) -> nn.Module:
        name = self.meta_model.head_name
        if self._entry(name).scheme or self.device.type != "cpu":  # a GPU would wait on the disk
            return self._linear(name)
        head = StoredHead(self.meta_model.checkpoint, self._entry(name), self.device)
        head.bias = self._tensor(f"{name}.bias")
        return head

    def _linear(self, module: str) -> nn.Module:
        entry = self._entry(module)
        layer = LazyLinear(partial(self._read, entry), self._tensor(f"{module}.bias"), ".experts." not in module)
        layer.round_inputs = self._rounding(entry) if self.simulates else None
        return layer
