"""The C++ kernels in csrc/: packed weights, int8 activations and a bfloat16 KV cache.

A call that runs for every layer passes its arguments by position, because pybind11 is slower with keywords.
"""

import ctypes
import os
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch  # before _native, so that both use torch's OpenMP runtime
from torch import Tensor, nn

from snugfit.kernels import _native, reference
from snugfit.kernels.cpu.packing import pack_panels
from snugfit.kernels.cpu.panels import PanelWeight
from snugfit.kernels.interface import (
    AttentionParams,
    BatchMetadata,
    Block,
    Kernels,
    KVCache,
    MoE,
    Norm,
    PlainBlock,
    RunExperts,
    Stages,
)
from snugfit.utils.errors import InputError
from snugfit.weights import DenseWeight, Weight

ISA_VARIABLE = "SNUGFIT_ISA"
_OMP_PAUSE_SOFT = 1
_MAX_MEMORY_BOUND_TOKENS = 4  # a matmul of so few waits on memory


def instruction_sets() -> list[str]:
    """The instruction sets that this CPU has, fastest first."""
    return [kernels.name for kernels in _native.supported_kernels()]


def has_fast_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def native_cpu(instruction_set: str | None = None) -> tuple[str, _native.Cpu]:
    """The name and the handle of the given instruction set, of the one in SNUGFIT_ISA, or of the fastest."""
    supported = {kernels.name: kernels for kernels in _native.supported_kernels()}
    fastest = next(iter(supported))
    name = (instruction_set or os.environ.get(ISA_VARIABLE) or fastest).lower()
    if name not in supported:
        raise InputError(f"{ISA_VARIABLE}={name}: this CPU has {', '.join(supported)}.")
    return name, _native.Cpu(supported[name], torch.get_num_threads())


def release_threads() -> None:
    """Ends the calling thread's OpenMP threads. With more threads than cores, OpenMP would sleep at every barrier."""
    pause = getattr(ctypes.CDLL(_native.__file__), "omp_pause_resource_all", None)
    if pause:
        pause(_OMP_PAUSE_SOFT)


class CpuKernels(Kernels):
    cache_dtype = torch.bfloat16
    can_fuse = True

    def __init__(self, instruction_set: str | None = None) -> None:
        self.name, self.cpu = native_cpu(instruction_set)

    def pack(self, weight: Weight) -> Weight:
        return pack_panels(weight, self.cpu)

    def linear(self, weight: Weight, bias: Tensor | None) -> nn.Module:
        weight = self.pack(weight)
        if isinstance(weight, PanelWeight):
            return PackedLinear(weight, bias, self.cpu)
        if isinstance(weight, DenseWeight) and weight.values.dtype == torch.bfloat16:
            return Bfloat16Linear(weight, None if bias is None else bias.bfloat16())
        return reference.Linear(weight, bias)

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        params: AttentionParams,
        cache: KVCache,
        metadata: BatchMetadata,
    ) -> Tensor:
        if cache.keys.dtype != self.cache_dtype or not cache.values.is_contiguous():  # an FP8 or MLA cache
            return reference.paged_attention(query, key, value, params, cache, metadata)
        if params.chunk or params.sinks is not None:
            return reference.paged_attention(query, key, value, params, cache, metadata)
        kv_heads, _, dim, _ = cache.keys.shape
        qkv = torch.cat([query, key, value], 1).flatten(1)
        qkv = _float_rows(qkv, (params.heads + 2 * kv_heads) * dim)
        out = qkv.new_empty(query.shape)
        attention = _native_attention(params, cache)
        _native.attend(self.cpu, attention, _native_metadata(metadata), qkv.data_ptr(), out.data_ptr())
        return out

    def experts(self, experts: Sequence[Stages], one_by_one: RunExperts) -> RunExperts | None:
        if all(_are_packed(stages) for stages in experts):
            return PackedExperts(self, experts)
        return None

    def block(self, plain: PlainBlock) -> Block | None:
        mlp = None
        if isinstance(plain.mlp, MoE):
            mlp = plain.mlp.experts
        elif _are_packed(plain.mlp):
            mlp = PackedExperts(self, [plain.mlp])
        if isinstance(mlp, PackedExperts) and _are_packed(plain.attention):
            return PackedBlock(self, plain, mlp)
        return None


class PackedLinear(nn.Module):
    def __init__(self, weight: PanelWeight, bias: Tensor | None, cpu: _native.Cpu) -> None:
        super().__init__()
        self.stored = weight
        self.native_cpu = cpu  # `cpu` is a method of nn.Module
        self.rows, self.columns = weight.shape
        self.bias = torch.zeros_like(weight.multipliers) if bias is None else bias.float().contiguous()
        self.matrix = weight.matrix(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        x = _float_rows(x, self.columns)
        tokens = x.numel() // self.columns
        out = x.new_empty(*x.shape[:-1], self.rows)
        _native.project(self.native_cpu, [self.matrix], x.data_ptr(), tokens, out.data_ptr())
        return out


class Bfloat16Linear(reference.Linear):
    """Decoding waits on memory, so it computes in the weight's bfloat16. Prefill is faster in float32 on older CPUs."""

    def forward(self, x: Tensor) -> Tensor:
        in_bfloat16 = has_fast_bfloat16() or x.numel() <= _MAX_MEMORY_BOUND_TOKENS * x.shape[-1]
        return super().forward(x.bfloat16() if in_bfloat16 else x).float()


class PackedExperts:
    """SiLU-gated experts in one native call. It uses the matrices of their layers, and copies none."""

    def __init__(self, kernels: CpuKernels, experts: Sequence[Stages]) -> None:
        self.cpu = kernels.cpu
        self.experts = experts  # keeps the matrices' memory alive
        self.moe = _native.MoE([_native_expert(stages) for stages in experts])

    def __call__(self, hidden: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        tokens, top_k = topk_ids.shape
        hidden = _float_rows(hidden, hidden.shape[-1])
        topk_ids = topk_ids.long().contiguous()
        topk_weights = _float_rows(topk_weights, top_k)
        out = torch.zeros_like(hidden)
        self.moe.forward(
            self.cpu, hidden.data_ptr(), tokens, top_k, topk_ids.data_ptr(), topk_weights.data_ptr(), out.data_ptr()
        )
        return out


class PackedBlock:
    """A whole transformer block in one native call. A dense block has one expert, and no router."""

    def __init__(self, kernels: CpuKernels, plain: PlainBlock, mlp: PackedExperts) -> None:
        self.cpu = kernels.cpu
        self.hidden_size = len(plain.attention_norm.weight)
        self.kept_alive: list[object] = [plain, mlp]  # the native block holds only addresses
        if isinstance(plain.mlp, MoE):
            router_weight = _float_rows(plain.mlp.router, self.hidden_size)
            self.kept_alive.append(router_weight)
            router = _native.Router(router_weight.data_ptr(), plain.mlp.top_k, plain.mlp.renormalizes)
        else:
            router = _native.Router(weight=0, top_k=0, renormalizes=False)
        qkv, out = plain.attention
        self.block = _native.Block(
            attention_norm=_native_norm(plain.attention_norm),
            query_norm=_native_norm(plain.query_norm),
            key_norm=_native_norm(plain.key_norm),
            mlp_norm=_native_norm(plain.mlp_norm),
            qkv=_matrices(qkv),
            out=_matrices(out),
            mlp=mlp.moe,
            router=router,
            residual_multiplier=plain.residual,
        )

    def __call__(
        self, hidden: Tensor, cos: Tensor, sin: Tensor, params: AttentionParams, cache: KVCache, metadata: BatchMetadata
    ) -> Tensor:
        """Updates `hidden` in place."""
        rotary_dim = cos.shape[-1]
        hidden = _float_rows(hidden, self.hidden_size)
        cos = _float_rows(cos, rotary_dim)
        sin = _float_rows(sin, rotary_dim)
        attention = _native_attention(params, cache)
        batch = _native_metadata(metadata)
        self.block.forward(self.cpu, attention, batch, cos.data_ptr(), sin.data_ptr(), rotary_dim, hidden.data_ptr())
        return hidden


def _are_packed(stages: Stages) -> bool:
    return all(isinstance(layer, PackedLinear) for stage in stages for layer in stage)


def _matrices(layers: Sequence[Any]) -> list[_native.Matrix]:
    return [layer.matrix for layer in layers]


def _float_rows(x: Tensor, width: int) -> Tensor:
    """Checks a tensor whose address the native code will read, and makes it contiguous."""
    if x.dtype != torch.float32 or not x.is_cpu or x.shape[-1] != width:
        raise ValueError(f"expected float32 rows of {width} on the CPU, not {x.dtype} {list(x.shape)} on {x.device}")
    return x.contiguous()


def _native_expert(stages: Stages) -> _native.Expert:
    if not stages:  # another rank holds it
        return _native.Expert(gate_up=[], down=[])
    gate_up, down = stages
    return _native.Expert(gate_up=_matrices(gate_up), down=_matrices(down))


def _native_norm(norm: Norm | None) -> _native.Norm:
    if norm is None:
        return _native.Norm(weight=[], epsilon=0)
    return _native.Norm(norm.weight.tolist(), norm.epsilon)


def _native_attention(params: AttentionParams, cache: KVCache) -> _native.Attention:
    kv_heads, pages, dim, _ = cache.keys.shape
    window = params.window or 0
    softcap = params.softcap or 0
    keys = cache.keys.data_ptr()
    values = cache.values.data_ptr()
    return _native.Attention(params.heads, kv_heads, dim, window, params.scale, softcap, pages, keys, values)


@lru_cache(maxsize=2)  # every layer asks for one of two: that of full attention, or that of the sliding window
def _native_metadata(metadata: BatchMetadata) -> _native.BatchMetadata:
    return _native.BatchMetadata(
        tokens=len(metadata.positions),
        sequences=len(metadata.spans),
        page_table_width=metadata.page_table.shape[1],
        query_starts=metadata.query_starts.data_ptr(),
        positions=metadata.positions.data_ptr(),
        slot_mapping=metadata.slot_mapping.data_ptr(),
        page_table=metadata.page_table.data_ptr(),
    )
