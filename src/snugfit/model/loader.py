"""Fills parts of a MetaModel with weights: one block, or everything around the blocks."""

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
    """An embedding whose weight stays packed. Only the rows that are looked up are dequantized."""

    def __init__(self, weight: Weight, scale: float, dtype: torch.dtype) -> None:
        super().__init__()
        self.stored = weight
        self.scale = torch.tensor(scale, dtype=dtype, device="cpu")

    def forward(self, ids: Tensor) -> Tensor:
        rows = self.stored.rows(ids.flatten()).dequantize(self.scale.dtype)
        return rows.unflatten(0, ids.shape) * self.scale


@dataclass(frozen=True)
class Loader(ABC):
    """Loads modules onto one device. A subclass decides what a linear layer becomes."""

    meta_model: MetaModel
    kernels: Kernels
    device: torch.device
    dtype: torch.dtype

    def block(self, index: int) -> nn.Module:
        block = self._empty_block(index)
        self._fill(block, f"{self.meta_model.block_names[index]}.")
        return block

    def cache_scales(self, index: int) -> tuple[Tensor, Tensor] | None:
        """Returns the scales of keys and values for an FP8 KV cache, if the checkpoint has them."""
        attention = f"{self.meta_model.block_names[index]}.self_attn"
        k_scale = self._tensor(f"{attention}.k_scale")
        v_scale = self._tensor(f"{attention}.v_scale")
        kv_scale = self._tensor(f"{attention}.kv_scale")
        if k_scale is None:
            k_scale = kv_scale
        if v_scale is None:
            v_scale = kv_scale
        if k_scale is None or v_scale is None:
            return None
        return k_scale, v_scale

    def _empty_block(self, index: int) -> Any:
        config = self.meta_model.config
        memo = {id(config): config}  # so that the config is not copied
        return copy.deepcopy(self.meta_model.blocks[index], memo).eval()

    def _empty_model(self) -> Any:
        """Returns a copy of the model with no blocks, and as yet no weights."""
        memo = {id(self.meta_model.blocks): nn.ModuleList()}
        model = copy.deepcopy(self.meta_model.model, memo).eval()
        if self.meta_model.family.is_known:
            self._compute_buffers(model)
        return model

    @property
    def _embedding_scale(self) -> float:
        embedding = self.meta_model.model.get_submodule(self.meta_model.embedding_name)
        return getattr(embedding, "scalar_embed_scale", 1.0)

    @abstractmethod
    def _linear(self, module: str) -> nn.Module: ...

    def _entry(self, module: str) -> Entry:
        return self.meta_model.entries[f"{module}.weight"]

    def _read(self, entry: Entry) -> Weight:
        return read_weight(self.meta_model.checkpoint, entry).to(self.device)

    def _tensor(self, name: str) -> Tensor | None:
        entry = self.meta_model.entries.get(name)
        return None if entry is None else self._read(entry).dequantize(self.dtype)

    def _input_quantizer(self, entry: Entry) -> ActivationQuantizer | None:
        """Returns the quantizer of a layer's inputs, if the checkpoint tells engines to quantize them."""
        if not entry.scheme:
            return None
        arguments = activation_arguments(entry.scheme, entry)
        if not arguments:
            return None
        stored = {}
        for part in ACTIVATION_PARTS:
            if entry.has(part):
                stored[part] = read_tensor(self.meta_model.checkpoint, f"{entry.stem}.{part}").float().to(self.device)
        return replace(ActivationQuantizer.from_config(arguments), stored=stored)

    def _fill(self, root: nn.Module, prefix: str, include: Callable[[str], bool] = lambda name: True) -> None:
        """Loads the linear layers, other parameters and buffers of `root`, whose name in the model is `prefix`."""
        for name in linear_names(root):
            if include(name):
                root.set_submodule(name, self._linear(prefix + name))
        for name, _ in list(root.named_parameters()):
            if include(name):
                dtype = torch.float32 if self.meta_model.stays_float32(prefix + name) else self.dtype
                values = self._read(self.meta_model.entries[prefix + name]).dequantize(dtype)
                _set_tensor(root, name, nn.Parameter(values, requires_grad=False))
        for name, buffer in list(root.named_buffers()):
            entry = self.meta_model.entries.get(prefix + name)
            if entry:
                buffer = read_tensor(self.meta_model.checkpoint, entry.name)
            dtype = torch.float32 if buffer.is_floating_point() else buffer.dtype
            _set_tensor(root, name, buffer.to(self.device, dtype))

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
    """Makes float32 modules that read each matrix from disk when it is used."""

    fake_quantize: bool = (
        False  # whether to quantize activations and the KV cache where the checkpoint tells engines to
    )

    @classmethod
    def of(cls, meta_model: MetaModel, device: torch.device, fake_quantize: bool = False) -> "LazyLoader":
        kernels = ReferenceKernels(torch.float32)
        return cls(
            meta_model=meta_model, kernels=kernels, device=device, dtype=torch.float32, fake_quantize=fake_quantize
        )

    def model_without_blocks(self, vision: bool = False) -> Any:
        """Loads everything around the blocks. The caller puts in blocks or stubs."""
        meta_model = self.meta_model
        model = self._empty_model()
        if meta_model.family.is_known or type(model.get_submodule(meta_model.embedding_name)) is nn.Embedding:
            model.set_submodule(meta_model.embedding_name, self._embedding())
        model.set_submodule(meta_model.head_name, self._head())
        self._fill(model, prefix="", include=lambda name: vision or not is_vision(name))
        # A model takes its device from its first parameter, which may be in a vision encoder that was not loaded.
        for name, parameter in list(model.named_parameters()):
            if parameter.is_meta:
                _set_tensor(model, name, None)
        return model

    def layers(self, names: Collection[str]) -> nn.Module:
        """Returns a module that holds only these linear layers, each under its name."""
        root = nn.Module()
        for name in names:
            parent = root
            for child in name.split(".")[:-1]:
                parent = parent._modules.setdefault(child, nn.Module())  # type: ignore[assignment]
            root.set_submodule(name, self._linear(name))
        return root

    def cache_rounding(self, index: int) -> KVCacheQuantizer | None:
        scales = self.cache_scales(index) if self.fake_quantize else None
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
        bias = self._tensor(f"{module}.bias")
        layer = LazyLinear(partial(self._read, entry), bias, holds=".experts." not in module)
        if self.fake_quantize:
            layer.input_quantizer = self._input_quantizer(entry)
        return layer


def _set_tensor(root: nn.Module, name: str, tensor: Tensor | None) -> None:
    module_name, _, attribute = name.rpartition(".")
    setattr(root.get_submodule(module_name), attribute, tensor)
