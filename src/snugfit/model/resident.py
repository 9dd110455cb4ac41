"""Loads a rank's shard of each module onto its device for the engine, one tensor at a time."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.architectures.experts import experts_in
from snugfit.config.constants import HEAD_CHUNK_ELEMENTS, PANEL_ROWS, scheme_on_loading
from snugfit.config.engine_config import ModelConfig
from snugfit.formats.codecs.finite import require_finite_fp8
from snugfit.formats.codecs.slices import read_slice
from snugfit.formats.layouts import Entry
from snugfit.formats.layouts.names import is_vision
from snugfit.kernels.cpu.kernels import CpuKernels
from snugfit.model.lazy import StoredEmbedding
from snugfit.model.loader import Embedding, Loader
from snugfit.model.mla import MLAAttention, keep_kv_compressed
from snugfit.model.offload import DiskStore, MemoryStore
from snugfit.model.prefetch import Prefetcher
from snugfit.model.rotary import RotaryEmbedding
from snugfit.planner.inventory import EMBEDDING, HEAD, Inventory
from snugfit.planner.sharding import Shard, ShardPlan
from snugfit.quantization.activations import ActivationQuantizer
from snugfit.quantization.nearest import round_to_nearest
from snugfit.quantization.schemes import grid_of
from snugfit.weights import DenseWeight, Weight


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
    store: MemoryStore | DiskStore | None  # None on a GPU
    prefetcher: Prefetcher | None = None

    def block(self, index: int) -> nn.Module:
        block = self._empty_block(index)
        for experts in experts_in(block):
            for expert_index in set(range(len(experts))) - set(self.shard_plan.experts):
                experts.register_module(str(expert_index), None)  # another rank holds it
        attention = block.self_attn
        if hasattr(attention, "qkv_proj"):  # Phi-3 splits that layer's output by these head counts
            attention.config = copy.copy(attention.config)
            attention.config.num_attention_heads = len(self.shard_plan.heads)
            attention.num_key_value_heads = len(self.shard_plan.kv_heads)
        self._fill(block, f"{self.meta_model.block_names[index]}.")
        if isinstance(getattr(attention, "kv_b_proj", None), MLAAttention):
            keep_kv_compressed(attention)
        return block

    def embedding(self) -> nn.Module:
        entry = self._entry(self.meta_model.embedding_name)
        shard = self._shard(EMBEDDING, entry)
        if isinstance(self.store, DiskStore) and not entry.scheme:
            local_entry = replace(entry, shape=shard.shape, first_row=shard.rows[0].start)
            return StoredEmbedding(self.meta_model.checkpoint, local_entry, self.device, self._embedding_scale)
        weight = self._read_slice(entry, shard.rows[0], shard.columns)
        weight = (weight if entry.scheme else self.kernels.pack(weight)).to(self.device)
        if not isinstance(self.store, DiskStore):  # a copy into a MemoryStore would hold the largest matrix twice
            return Embedding(weight, self._embedding_scale, self.dtype)
        embedding = Embedding(self.store.keep(weight), self._embedding_scale, self.dtype)
        self.store.release_after(embedding, [embedding.stored])
        return embedding

    def head(self, embedding: nn.Module | None) -> nn.Module:
        """`embedding` is the model's, if it is on this device. A head that is tied to it uses the same memory."""
        tied = None
        if self.inventory.head is None and isinstance(embedding, Embedding):
            tied = embedding.stored
        name = self.meta_model.head_name
        entry = self._entry(name)
        bias = self._tensor(f"{name}.bias")
        rows = self._shard(HEAD, entry).rows[0]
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
        return ConcatenatedLinear(layers) if len(layers) > 1 else layers[0]

    def final_norm(self) -> nn.Module:
        norm = copy.deepcopy(self.meta_model.model.get_decoder().norm)
        text_model_name = self.meta_model.blocks_name.rpartition(".")[0]
        self._fill(norm, f"{text_model_name}.norm.")
        return norm

    def rotary(self) -> RotaryEmbedding:
        module = self._empty_model().get_decoder().rotary_emb
        return RotaryEmbedding(module, self.meta_model.config, self.inventory.spec.long_rope_threshold, self.device)

    def vision_encoder(self) -> Any:
        """Returns the model with only its vision encoder and projector loaded."""
        model = self._empty_model()
        self._fill(model, prefix="", include=is_vision)
        return model

    def _linear(self, module: str) -> nn.Module:
        entry = self._entry(module)
        if is_vision(module):  # it is not sharded
            num_rows, num_columns = entry.shape
            weight = self._read_slice(entry, range(num_rows), range(num_columns))
            return self._packed_layer(weight, self._tensor(f"{module}.bias"))
        if entry.parts:
            return ConcatenatedLinear(self._block_linear(part.stem, part, bias=None) for part in entry.parts)
        return self._block_linear(module, entry, self._tensor(f"{module}.bias"))

    def _block_linear(self, name: str, entry: Entry, bias: Tensor | None) -> nn.Module:
        shard = self._shard(name, entry)
        first, *others = [self._read_slice(entry, rows, shard.columns) for rows in shard.rows]
        bits = None if self.meta_model.is_quantized else self.config.load_in_bits
        weight = _quantize_if_float(first.joined(others) if others else first, bits)

        spec = self.inventory.spec
        if spec.mla and name.endswith("kv_b_proj"):
            nope_dim = spec.head_dim - spec.mla.qk_rope_head_dim
            return MLAAttention(weight.dequantize(self.dtype).to(self.device, copy=True), nope_dim, spec.mla.v_head_dim)

        layer = self._packed_layer(weight, _shard_bias(bias, shard))
        if self.prefetcher:
            layer = self.prefetcher.wrap(layer, is_expert=".experts." in name)
        quantizer = self._input_quantizer(entry) if self.config.round_activations else None
        return QuantizedInputLinear(layer, quantizer) if quantizer else layer

    def _packed_layer(self, weight: Weight, bias: Tensor | None, tied: Weight | None = None) -> nn.Module:
        packed = self.kernels.pack(weight)
        is_view_of_tied = tied is not None and _same_storage(packed, tied)
        if not is_view_of_tied:
            packed = self.store.keep(packed) if self.store else packed.to(self.device)
        layer = self.kernels.linear(packed, bias)
        if isinstance(self.store, DiskStore):
            self.store.release_after(layer, [packed])
        return layer

    def _shard(self, name: str, entry: Entry) -> Shard:
        return self.shard_plan.shard(self.inventory.spec, name, *entry.shape)

    def _read_slice(self, entry: Entry, rows: range, columns: range) -> Weight:
        """For the disk, whole rows of a float weight are mapped from the checkpoint and not read."""
        checkpoint = self.meta_model.checkpoint
        num_columns = entry.shape[1]
        if isinstance(self.store, DiskStore) and not entry.scheme and len(columns) == num_columns:
            start = (entry.first_row + rows.start) * num_columns
            values = self.store.view(checkpoint.tensors[entry.tensors[0]], start, (len(rows), num_columns))
            if values is not None:
                return DenseWeight(values)
        return require_finite_fp8(checkpoint, entry, read_slice(checkpoint, entry, rows, columns))


def _shard_bias(bias: Tensor | None, shard: Shard) -> Tensor | None:
    """The outputs of a layer that is sharded by columns are summed, so only the first rank adds the bias."""
    if bias is None or shard.columns.start > 0:
        return None
    return torch.cat([bias[rows.start : rows.stop] for rows in shard.rows])


def _quantize_if_float(weight: Weight, bits: int | None) -> Weight:
    if not bits or not isinstance(weight, DenseWeight):
        return weight
    num_columns = weight.shape[1]
    return round_to_nearest(weight, grid_of(scheme_on_loading(bits, num_columns), num_columns))


def _same_storage(a: Weight, b: Weight) -> bool:
    return a.tensors[0].untyped_storage().data_ptr() == b.tensors[0].untyped_storage().data_ptr()
