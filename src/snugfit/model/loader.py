"""Fills parts of a MetaModel with weights: one block, or everything around the blocks."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.architectures.attention import EAGER, PACKED, use_attention
from snugfit.architectures.linears import is_plain_linear, linear_names
from snugfit.architectures.meta_model import MetaModel
from snugfit.architectures.stubs import BlockList
from snugfit.formats.codecs import read_weight
from snugfit.formats.codecs.tensors import read_tensor
from snugfit.formats.layouts import Entry
from snugfit.formats.layouts.compressed_tensors import ACTIVATION_PARTS, activation_arguments
from snugfit.kernels.interface import Kernels
from snugfit.kernels.reference import ReferenceKernels
from snugfit.model.lazy import LazyLinear, StoredHead, look_up_on_disk
from snugfit.model.weight_view import WeightView
from snugfit.quantization.activations import ActivationQuantizer, KVCacheQuantizer
from snugfit.weights import Weight

LookUp = Callable[[Tensor], Tensor]  # from token ids to the rows of a table


@dataclass(frozen=True)
class Loader(ABC):
    """Loads modules onto one device. A subclass decides what a linear layer and a table of embeddings become."""

    meta_model: MetaModel
    kernels: Kernels
    device: torch.device
    dtype: torch.dtype

    @property
    def attention(self) -> str:
        return EAGER if self.meta_model.spec.general_reason else PACKED

    def block(self, index: int) -> nn.Module:
        block = self._empty_block(index)
        self._fill(block, f"{self.meta_model.block_names[index]}.")
        return block

    def model_without_blocks(self, vision: bool = False, loaded: dict[str, Any] | None = None) -> Any:
        """Loads everything around the blocks. The caller puts in blocks or stubs.

        `loaded` has what it need not load: the output layer, and the look-up of each table, by their names.
        """
        meta_model = self.meta_model
        spec = meta_model.spec
        memo = {id(meta_model.blocks): BlockList()}
        model = copy.deepcopy(meta_model.model, memo)
        use_attention(model, self.attention, include=lambda name: not spec.is_vision(name))
        for name in spec.vision_modules:
            _use_fast_attention(model.get_submodule(name))

        loaded = dict(loaded or {})
        head = loaded.pop(meta_model.head_name, None) or self._head()
        self._set_head(model, head)
        for name, look_up in loaded.items():
            self._set_table(model.get_submodule(name), name, look_up)
        is_left_out = spec.is_audio if vision else spec.is_vision
        self._fill(model, prefix="", include=lambda name: not is_left_out(name))
        # A model takes its device from its first parameter, which may be in a vision encoder that was not loaded.
        for name, parameter in list(model.named_parameters(remove_duplicate=False)):
            if parameter.is_meta:
                _set_tensor(model, name, None)
        return model

    def cache_scales(self, attention: str) -> tuple[Tensor, Tensor] | None:
        """Returns an attention module's scales of keys and values for an FP8 KV cache, if the checkpoint has them."""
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

    def lazy_table(self, module: str) -> LookUp:
        """A look-up that reads from the checkpoint each time."""
        return partial(look_up_on_disk, self.meta_model.checkpoint, self._entry(module))

    def _empty_block(self, index: int) -> Any:
        block = copy.deepcopy(self.meta_model.blocks[index])
        use_attention(block, self.attention)
        return block

    @abstractmethod
    def _linear(self, module: str) -> nn.Module: ...

    @abstractmethod
    def _table(self, module: str) -> LookUp: ...

    @abstractmethod
    def _head(self) -> nn.Module: ...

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
                stored[part] = (
                    read_tensor(self.meta_model.checkpoint, f"{entry.stored_stem}.{part}").float().to(self.device)
                )
        return replace(ActivationQuantizer.from_config(arguments), stored=stored)

    def _fill(self, root: nn.Module, prefix: str, include: Callable[[str], bool] = lambda name: True) -> None:
        """Loads the linear layers, tables, other parameters and buffers of `root`, which the model calls `prefix`."""
        for name in linear_names(root):
            if include(name):
                stock: Any = root.get_submodule(name)
                layer = self._linear(prefix + name)
                vars(layer).update(in_features=stock.in_features, out_features=stock.out_features)
                root.set_submodule(name, layer)
        for name, module in root.named_modules():
            if "weight" in module._parameters and prefix + name in self.meta_model.tables:
                self._set_table(module, prefix + name, self._table(prefix + name))
        for name, parameter in list(root.named_parameters(remove_duplicate=False)):
            if include(name) and prefix + name in self.meta_model.entries:
                values = self._stored_values(prefix + name, parameter)
                _set_tensor(root, name, nn.Parameter(values, requires_grad=False))
        for name, buffer in list(root.named_buffers(remove_duplicate=False)):
            is_stored = prefix + name in self.meta_model.entries
            _set_tensor(root, name, self._stored_values(prefix + name, buffer) if is_stored else buffer.to(self.device))

    def _stored_values(self, name: str, like: Tensor) -> Tensor:
        dtype = torch.float32 if self.meta_model.stays_float32(name) else self.dtype
        return self._read(self.meta_model.entries[name]).dequantize(dtype if like.is_floating_point() else like.dtype)

    def _set_head(self, model: Any, head: nn.Module) -> None:
        """A subclass with code of its own stays, and its one product with its weight goes to `head`."""
        name = self.meta_model.head_name
        stock = model.get_submodule(name)
        if is_plain_linear(stock):
            model.set_submodule(name, head)
            return
        del stock.weight
        stock.bias = None
        stock.weight = replace(self.weight_view(name), multiply=head)

    def weight_view(self, module: str) -> WeightView:
        """For the rare model code that reads a layer's weight. It is read from the checkpoint again."""
        entry = self._entry(module)
        return WeightView(entry.shape, self.dtype, self.device, read=lambda: self._read(entry).dequantize(self.dtype))

    def _set_table(self, embedding: Any, name: str, look_up: LookUp) -> None:
        """The stock module stays, since it may scale the rows or normalize them."""
        del embedding.weight
        embedding.weight = replace(self.weight_view(name), look_up=lambda ids: look_up(ids).to(ids.device, self.dtype))


@dataclass(frozen=True)
class LazyLoader(Loader):
    """Makes float32 modules that read each matrix from disk when it is used."""

    fake_quantize: bool = False  # whether to round activations and the KV cache where the checkpoint tells engines to
    is_stock: bool = False  # whether to keep transformers' attention and masks, whatever the model could take

    @classmethod
    def of(cls, meta_model: MetaModel, device: torch.device, fake_quantize: bool = False) -> "LazyLoader":
        kernels = ReferenceKernels(torch.float32)
        return cls(
            meta_model=meta_model, kernels=kernels, device=device, dtype=torch.float32, fake_quantize=fake_quantize
        )

    @property
    def attention(self) -> str:
        return EAGER if self.is_stock else super().attention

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
        attentions = self.meta_model.spec.blocks[index].attentions
        if not (self.fake_quantize and attentions):
            return None
        scales = self.cache_scales(f"{self.meta_model.block_names[index]}.{attentions[0].name}")
        return KVCacheQuantizer(scales) if scales else None

    def _table(self, module: str) -> LookUp:
        entry = self._entry(module)
        return partial(look_up_rows, self._read(entry)) if entry.scheme else self.lazy_table(module)

    def _head(self) -> nn.Module:
        name = self.meta_model.head_name
        entry = self._entry(name)
        if not entry.has_float_rows or self.device.type != "cpu":  # a GPU would wait on the disk
            return self._linear(name)
        return StoredHead(self.meta_model.checkpoint, entry, self._tensor(f"{name}.bias"), self.device)

    def _linear(self, module: str) -> nn.Module:
        entry = self._entry(module)
        bias = self._tensor(f"{module}.bias")
        layer = LazyLinear(partial(self._read, entry), bias, holds=".experts." not in module)
        if self.fake_quantize:
            layer.input_quantizer = self._input_quantizer(entry)
        return layer


def look_up_rows(table: Weight, ids: Tensor) -> Tensor:
    """The table stays packed. Only the rows that are looked up are dequantized."""
    return table.rows(ids.flatten()).dequantize().unflatten(0, ids.shape)


def _use_fast_attention(encoder: nn.Module) -> None:
    """Eager attention would hold the scores of all an image's patches at once."""
    for module in encoder.modules():
        if getattr(module, "_supports_sdpa", False):
            use_attention(module, "sdpa")


def _set_tensor(root: nn.Module, name: str, tensor: Tensor | None) -> None:
    module_name, _, attribute = name.rpartition(".")
    setattr(root.get_submodule(module_name), attribute, tensor)
