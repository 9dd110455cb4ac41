"""Loads one rank's share of a part onto its tier, one tensor at a time."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.architectures.experts import Experts
from snugfit.config.constants import HEAD_CHUNK_ELEMENTS, PANEL_ROWS, scheme_on_loading
from snugfit.config.engine_config import (
    ModelConfig,
)
from snugfit.formats.codecs.finite import require_finite_fp8
from snugfit.formats.codecs.slices import read_slice
from snugfit.formats.layouts import Entry
from snugfit.formats.layouts.names import is_vision
from snugfit.kernels.cpu.kernels import CpuKernels
from snugfit.model.lazy import StoredEmbedding
from snugfit.model.loader import Embedding, Loader
from snugfit.model.mla import MLAAttention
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
    """A layer whose rows are held in pieces, each perhaps on its own grid."""

    bias = None

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([part(x) for part in self], -1)


class QuantizedInputLinear(nn.Module):
    def __init__(self, layer: nn.Module, rounding: ActivationQuantizer) -> None:
        super().__init__()
        self.layer, self.rounding = layer, rounding

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(self.rounding(x.float()).to(x.dtype))


@dataclass(frozen=True)
class ResidentLoader(Loader):
    config: ModelConfig
    inventory: Inventory
    shard_plan: ShardPlan
    store: MemoryStore | DiskStore | None  # None is a GPU's own memory
    prefetcher: Prefetcher | None = None

    def block(self, index: int) -> nn.Module:
        block, share = self._empty_block(index), self.shard_plan
        for experts in (module for module in block.modules() if isinstance(module, Experts)):
            for foreign in set(range(len(experts))) - set(share.experts):
                experts.register_module(str(foreign), None)
        if hasattr(attention := block.self_attn, "qkv_proj"):  # Phi-3 splits its output by these
            attention.config, attention.num_key_value_heads = copy.copy(attention.config), len(share.kv_heads)
            attention.config.num_attention_heads = len(share.heads)
        self._fill(block, f"{self.meta_model.block_names[index]}.")
        return block

    def ends(self, with_embedding: bool, with_head: bool) -> tuple[nn.Module | None, nn.Module | None]:
        """If the two are one matrix, they share its memory."""
        embedding = self._embedding() if with_embedding else None
        is_tied = self.inventory.head is None and isinstance(embedding, Embedding)
        return embedding, self._head(embedding.stored if is_tied else None) if with_head else None  # type: ignore[union-attr,arg-type]

    def final_norm(self) -> nn.Module:
        norm = copy.deepcopy(self.meta_model.model.get_decoder().norm)
        self._fill(norm, self.meta_model.blocks_name.rpartition(".")[0] + ".norm.")
        return norm

    def rotary(self) -> RotaryEmbedding:
        return RotaryEmbedding(self._frame().get_decoder().rotary_emb, self.meta_model.config, self.device)

    def vision_encoder(self) -> Any:
        self._fill(model := self._frame(), "", is_vision)
        return model

    def _embedding(self) -> nn.Module:
        entry = self._entry(self.meta_model.embedding_name)
        cut = self._cut(EMBEDDING, entry)
        if isinstance(self.store, DiskStore) and not entry.scheme:
            own = replace(entry, shape=cut.shape, first_row=cut.rows[0].start)
            return StoredEmbedding(self.meta_model.checkpoint, own, self.device, self._embedding_scale)
        weight = self._slice(entry, cut.rows[0], cut.columns)
        weight = (weight if entry.scheme else self.kernels.pack(weight)).to(self.device)
        if not isinstance(self.store, DiskStore):  # a copy into the arena would hold the largest matrix twice
            return Embedding(weight, self._embedding_scale, self.dtype)
        embedding = Embedding(self.store.keep(weight), self._embedding_scale, self.dtype)
        self.store.release_after(embedding, [embedding.stored])
        return embedding

    def _head(self, shared: Weight | None) -> nn.Module:
        name = self.meta_model.head_name
        entry, bias = self._entry(name), self._tensor(f"{name}.bias")
        rows, columns = self._cut(HEAD, entry).rows[0], range(entry.shape[1])
        step = (
            len(rows)
            if entry.scheme or self.store is None
            else max(1, HEAD_CHUNK_ELEMENTS // len(columns) // PANEL_ROWS) * PANEL_ROWS
        )
        bits = 8 if isinstance(self.kernels, CpuKernels) and self.inventory.schemes else None
        pieces = []
        for start in range(0, len(rows), step):
            own = rows[start : start + step]
            weight = shared.rows(slice(start, start + step)) if shared else self._slice(entry, own, columns)
            own_bias = None if bias is None else bias[own.start : own.stop]
            pieces.append(self._layer(_rounded(weight, bits), own_bias, shared))
        return ConcatenatedLinear(pieces) if len(pieces) > 1 else pieces[0]

    def _linear(self, module: str) -> nn.Module:
        entry = self._entry(module)
        if is_vision(module):
            return self._layer(self._slice(entry, *map(range, entry.shape)), self._tensor(f"{module}.bias"))
        if entry.parts:
            return ConcatenatedLinear(self._block_linear(part.stem, part, None) for part in entry.parts)
        return self._block_linear(module, entry, self._tensor(f"{module}.bias"))

    def _block_linear(self, name: str, entry: Entry, bias: Tensor | None) -> nn.Module:
        cut = self._cut(name, entry)
        first, *others = (self._slice(entry, rows, cut.columns) for rows in cut.rows)
        bits = None if self.meta_model.is_quantized else self.config.load_in_bits
        weight = _rounded(first.joined(others) if others else first, bits)
        if (latent := self.inventory.spec.mla) and name.endswith("kv_b_proj"):
            key_dim = self.inventory.spec.head_dim - latent.qk_rope_head_dim
            return MLAAttention(weight.dequantize(self.dtype).to(self.device, copy=True), key_dim, latent.v_head_dim)
        if bias is not None:  # where the ranks' outputs are summed, only the first adds it
            bias = None if cut.columns.start else torch.cat([bias[rows.start : rows.stop] for rows in cut.rows])
        layer = self._layer(weight, bias)
        layer = self.prefetcher.wrap(layer, ".experts." in name) if self.prefetcher else layer
        rounding = self._rounding(entry) if self.config.round_activations else None
        return QuantizedInputLinear(layer, rounding) if rounding else layer

    def _layer(self, weight: Weight, bias: Tensor | None, shared: Weight | None = None) -> nn.Module:
        packed = self.kernels.pack(weight)
        if not (shared and _same_memory(packed, shared)):
            packed = self.store.keep(packed) if self.store else packed.to(self.device)
        layer = self.kernels.linear(packed, bias)
        if isinstance(self.store, DiskStore):
            self.store.release_after(layer, [packed])
        return layer

    def _cut(self, name: str, entry: Entry) -> Shard:
        return self.shard_plan.shard(self.inventory.spec, name, *entry.shape)

    def _slice(self, entry: Entry, rows: range, columns: range) -> Weight:
        checkpoint, width = self.meta_model.checkpoint, entry.shape[1]
        if isinstance(self.store, DiskStore) and not entry.scheme and len(columns) == width:
            start = (entry.first_row + rows.start) * width
            if (values := self.store.view(checkpoint.tensors[entry.tensors[0]], start, (len(rows), width))) is not None:
                return DenseWeight(values)
        return require_finite_fp8(checkpoint, entry, read_slice(checkpoint, entry, rows, columns))


def _rounded(weight: Weight, bits: int | None) -> Weight:
    if not (bits and isinstance(weight, DenseWeight)):
        return weight
    return round_to_nearest(weight, grid_of(scheme_on_loading(bits, weight.shape[1]), weight.shape[1]))


def _same_memory(piece: Weight, whole: Weight) -> bool:
    return piece.tensors[0].untyped_storage().data_ptr() == whole.tensors[0].untyped_storage().data_ptr()
