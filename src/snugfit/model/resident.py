"""Loads a rank's shard of each module onto its device for the engine, one tensor at a time."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.architectures.experts import Experts, experts_in
from snugfit.architectures.spec import COLWISE_GATHER_OUTPUT, ROWWISE, ROWWISE_SPLIT_INPUT, BlockSpec
from snugfit.config.constants import HEAD_CHUNK_ELEMENTS, PANEL_ROWS, scheme_on_loading
from snugfit.config.engine_config import ModelConfig
from snugfit.formats.codecs.finite import require_finite_fp8
from snugfit.formats.codecs.slices import read_slice
from snugfit.formats.layouts import Entry
from snugfit.formats.layouts.compressed_tensors import activation_arguments
from snugfit.formats.layouts.views import take_rows
from snugfit.kernels.cpu.kernels import CpuKernels
from snugfit.kernels.cpu.layers import JoinedLinear, PackedLinear
from snugfit.kernels.interface import InputFormat
from snugfit.model.adapters.loading import AdapterLoader
from snugfit.model.lazy import look_up_on_disk
from snugfit.model.loader import Loader, LookUp, look_up_rows
from snugfit.model.mla import MLAAttention
from snugfit.model.offload import DiskStore, MemoryStore
from snugfit.model.parallel import Collectives, GatheredLinear, RowParallelLinear
from snugfit.model.prefetch import Prefetcher
from snugfit.planner.inventory import Inventory
from snugfit.planner.sharding import Shard, ShardPlan
from snugfit.quantization.activations import ActivationQuantizer
from snugfit.quantization.nearest import round_to_nearest
from snugfit.quantization.schemes import grid_of
from snugfit.weights import DenseWeight, Weight


class Table(nn.Module):
    """Some rows of an embedding, in the form in which they are stored."""

    def __init__(self, weight: Weight, device: torch.device) -> None:
        super().__init__()
        self.stored = weight
        self.device = device

    def forward(self, ids: Tensor) -> Tensor:
        return look_up_rows(self.stored, ids.to(self.device))


class ConcatenatedLinear(nn.ModuleList):
    """A layer whose rows are held in pieces, which may be quantized differently."""

    bias = None

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([part(x) for part in self], -1)


class QuantizedInputLinear(nn.Module):
    """A layer whose input is quantized and dequantized, as the checkpoint's activation scheme says."""

    def __init__(self, layer: nn.Module, quantizer: ActivationQuantizer) -> None:
        super().__init__()
        self.layer = layer
        self.quantizer = quantizer

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(self.quantizer(x.float()).to(x.dtype))


@dataclass(frozen=True)
class ResidentLoader(Loader):
    """Makes modules whose weights are packed for the kernels and stay loaded."""

    config: ModelConfig
    inventory: Inventory
    shard_plan: ShardPlan
    collectives: Collectives
    store: MemoryStore | DiskStore | None  # None on a GPU
    adapters: AdapterLoader
    prefetcher: Prefetcher | None = None

    def block(self, index: int, num_offloaded_experts: int = 0) -> nn.Module:
        """It leaves out the first of this rank's experts, if those are offloaded."""
        block = self._empty_block(index)
        for experts in experts_in(block):
            experts.keep_only(self.shard_plan.experts(len(experts))[num_offloaded_experts:])
            if self.shard_plan.tp_size > 1:
                experts.register_forward_hook(lambda module, args, output: self.collectives.all_reduce(output))
        self._fill(block, f"{self.meta_model.block_names[index]}.")
        return block

    def offloaded_experts(self, index: int, name: str, count: int) -> Experts:
        """The experts that `block` leaves out."""
        experts: Any = copy.deepcopy(self.meta_model.blocks[index].get_submodule(name))
        experts.keep_only(self.shard_plan.experts(len(experts))[:count])
        self._fill(experts, f"{self.meta_model.block_names[index]}.{name}.")
        return experts

    def table(self, module: str, rows: range) -> LookUp:
        """Loads these rows of an embedding. The look-up counts from the first of them."""
        entry = self._entry(module)
        if isinstance(self.store, DiskStore) and entry.has_float_rows:
            local_entry = take_rows(entry, rows)
            return lambda ids: look_up_on_disk(self.meta_model.checkpoint, local_entry, ids)
        weight = self._read_slice(entry, rows, range(entry.shape[1]))
        weight = (weight if entry.scheme else self.kernels.pack(weight)).to(self.device)
        if not isinstance(self.store, DiskStore):  # a copy into a MemoryStore would hold the largest matrix twice
            return Table(weight, self.device)
        table = Table(self.store.keep(weight), self.device)
        self.store.release_after(table, [table.stored])
        return table

    def head(self, embedding: LookUp | None) -> nn.Module:
        """`embedding` is the model's, if it is on this device. A head that is tied to it uses the same memory."""
        tied = None
        if self.inventory.head is None and isinstance(embedding, Table):
            tied = embedding.stored
        name = self.meta_model.head_name
        entry = self._entry(name)
        bias = self._tensor(f"{name}.bias")
        rows = self.shard_plan.vocab(entry.shape[0])
        columns = range(entry.shape[1])
        bits = 8 if isinstance(self.kernels, CpuKernels) and self.inventory.schemes else None

        chunk_size = len(rows)
        if self.store is not None and not entry.scheme:  # on the host, a float head is loaded in chunks
            chunk_size = max(1, HEAD_CHUNK_ELEMENTS // len(columns) // PANEL_ROWS) * PANEL_ROWS
        layers = []
        for start in range(0, len(rows), chunk_size):
            chunk = slice(start, start + chunk_size)
            chunk_rows = rows[chunk]
            weight = tied.rows(chunk) if tied else self._read_slice(entry, chunk_rows, columns)
            chunk_bias = None if bias is None else bias[chunk_rows.start : chunk_rows.stop]
            layers.append(self._packed_layer(_quantize_if_float(weight, bits), chunk_bias, tied))
        head = self.adapters.linear(name, self._joined(layers), bias, Shard(rows, columns))
        if self.shard_plan.tp_size == 1:
            return head
        shard_sizes = [len(plan.vocab(entry.shape[0])) for plan in self.shard_plan.all_ranks()]
        return GatheredLinear(head, self.collectives, shard_sizes)

    def in_8_bits(self, layer: Any) -> nn.Module:
        """A layer like a loaded one whose weight is float."""
        return self.kernels.linear(_quantize_if_float(layer.stored, bits=8), layer.bias)

    def _joined(self, layers: list[Any]) -> nn.Module:
        if len(layers) == 1:
            return layers[0]
        # On disk each layer must be called, so that its pages are released before the next is read.
        if isinstance(self.store, MemoryStore) and all(isinstance(layer, PackedLinear) for layer in layers):
            return JoinedLinear(layers)
        return ConcatenatedLinear(layers)

    def _fill(self, root: nn.Module, prefix: str, include: Callable[[str], bool] = lambda name: True) -> None:
        super()._fill(root, prefix, include)
        self.adapters.add_swaps(root, prefix)

    def _set_table(self, embedding: Any, name: str, look_up: LookUp) -> None:
        super()._set_table(embedding, name, self.adapters.table(name, look_up))

    def _table(self, module: str) -> LookUp:
        return self.table(module, range(self._entry(module).shape[0]))

    def _head(self) -> nn.Module:
        return self.head(embedding=None)

    def _linear(self, module: str) -> nn.Module:
        entry = self._entry(module)
        bias = self._tensor(f"{module}.bias")
        index, _, name = module.removeprefix(f"{self.meta_model.blocks_name}.").partition(".")
        if index.isdigit():
            layer = self._block_linear(self.inventory.spec.blocks[int(index)], module, name, bias)
        else:  # it is not sharded
            num_rows, num_columns = entry.shape
            layer = self._packed_layer(self._read_slice(entry, range(num_rows), range(num_columns)), bias)
            layer = self.adapters.linear(module, layer, bias)
        if ".experts." not in module:
            view = self.weight_view(module)
            stored = vars(layer).get("stored")
            if stored is not None and stored.shape == entry.shape:  # Mamba reads one at each step
                view = replace(view, read=lambda: vars(layer)["stored"].dequantize(self.dtype).to(self.device))
            vars(layer)["weight"] = view
            vars(layer).setdefault("bias", bias)
        return layer

    def _block_linear(self, block: BlockSpec, module: str, name: str, bias: Tensor | None) -> nn.Module:
        """`name` is the module's within its block."""
        entry = self._entry(module)
        shard = self.shard_plan.shard(block, name, *entry.shape)
        for attention in block.attentions:
            if attention.mla and name == f"{attention.name}.kv_b_proj":
                weight = self._shard_weight(entry, shard).dequantize(self.dtype).to(self.device)
                nope_dim = attention.head_dim - attention.mla.qk_rope_head_dim
                return MLAAttention(weight, nope_dim, attention.value_dim, self.adapters.absorbed(module, shard))

        layer = self._shard_layer(entry, shard, bias, is_expert=".experts." in f".{name}")
        layer = self.adapters.linear(module, layer, bias, shard)
        style = self.shard_plan.style(block, name, *entry.shape)
        if style == COLWISE_GATHER_OUTPUT:
            shard_sizes = [plan.shard(block, name, *entry.shape).shape[0] for plan in self.shard_plan.all_ranks()]
            return GatheredLinear(layer, self.collectives, shard_sizes)
        if style in (ROWWISE, ROWWISE_SPLIT_INPUT):
            return RowParallelLinear(layer, self.collectives, shard.columns if style == ROWWISE_SPLIT_INPUT else None)
        return layer

    def _shard_layer(self, entry: Entry, shard: Shard, bias: Tensor | None, is_expert: bool) -> nn.Module:
        if entry.parts:
            return ConcatenatedLinear(self._shard_parts(entry, shard, bias, is_expert))
        # The outputs of a layer that is sharded by columns are summed, so only the first rank adds the bias.
        shard_bias = None if bias is None or shard.columns.start else bias[shard.rows.start : shard.rows.stop]
        layer = self._packed_layer(self._shard_weight(entry, shard), shard_bias)
        input_format = _input_format(entry)
        if input_format and not (self.config.round_activations or self.config.exact_activations):
            self.kernels.allow_8bit_inputs(layer, input_format)
        if self.prefetcher:
            layer = self.prefetcher.wrap(layer, copy_ahead=not is_expert)
        quantizer = self._input_quantizer(entry) if self.config.round_activations else None
        return QuantizedInputLinear(layer, quantizer) if quantizer else layer

    def _shard_parts(self, entry: Entry, shard: Shard, bias: Tensor | None, is_expert: bool) -> list[nn.Module]:
        """The layers of a fused one that is stored split."""
        layers = []
        first_row = 0
        for part in entry.parts:
            rows = range(max(0, shard.rows.start - first_row), min(part.shape[0], shard.rows.stop - first_row))
            if rows:
                part_bias = None if bias is None else bias[first_row:]
                layers.append(self._shard_layer(part, Shard(rows, shard.columns), part_bias, is_expert))
            first_row += part.shape[0]
        return layers

    def _shard_weight(self, entry: Entry, shard: Shard) -> Weight:
        bits = None if self.meta_model.is_quantized else self.config.load_in_bits
        return _quantize_if_float(self._read_slice(entry, shard.rows, shard.columns), bits)

    def _packed_layer(self, weight: Weight, bias: Tensor | None, tied: Weight | None = None) -> nn.Module:
        packed = self.kernels.pack(weight)
        is_view_of_tied = tied is not None and _same_storage(packed, tied)
        if not is_view_of_tied:
            packed = self.store.keep(packed) if self.store else packed.to(self.device)
        layer = self.kernels.linear(packed, bias)
        if isinstance(self.store, DiskStore):
            self.store.release_after(layer, [packed])
        return layer

    def _read_slice(self, entry: Entry, rows: range, columns: range) -> Weight:
        """For the disk, whole rows of a float weight are mapped from the checkpoint and not read."""
        checkpoint = self.meta_model.checkpoint
        num_columns = entry.shape[1]
        can_map = not entry.scheme and entry.is_contiguous and len(columns) == num_columns
        if isinstance(self.store, DiskStore) and can_map:
            start = (entry.first_row + rows.start) * num_columns
            values = self.store.view(checkpoint.tensors[entry.tensors[0]], start, (len(rows), num_columns))
            if values is not None:
                return DenseWeight(values)
        return require_finite_fp8(checkpoint, entry, read_slice(checkpoint, entry, rows, columns))


def _input_format(entry: Entry) -> InputFormat | None:
    """None unless the checkpoint tells engines to round the layer's input to 8 bits, with no zero point."""
    arguments = activation_arguments(entry.scheme, entry) if entry.scheme else None
    if not arguments or arguments.get("num_bits", 8) != 8 or not arguments.get("symmetric", True):
        return None
    return InputFormat(is_float=arguments.get("type") == "float", group_size=arguments.get("group_size"))


def _quantize_if_float(weight: Weight, bits: int | None) -> Weight:
    if not bits or not isinstance(weight, DenseWeight):
        return weight
    num_columns = weight.shape[1]
    return round_to_nearest(weight, grid_of(scheme_on_loading(bits, num_columns), num_columns))


def _same_storage(a: Weight, b: Weight) -> bool:
    return a.tensors[0].untyped_storage().data_ptr() == b.tensors[0].untyped_storage().data_ptr()
