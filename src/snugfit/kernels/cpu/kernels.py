"""The C++ kernels in csrc/: packed weights, int8 activations and a bfloat16 or FP8 KV cache.

A call that runs for every layer passes its arguments by position, because pybind11 is slower with keywords.
"""

import ctypes
import os
from collections.abc import Sequence
from typing import Any

import torch  # before _native, so that both use torch's OpenMP runtime
from torch import Tensor, nn

from snugfit.kernels import _native, reference
from snugfit.kernels.cpu.arguments import LayerAttention, float_rows, is_native_cache, native_metadata
from snugfit.kernels.cpu.mixers import NativeMixers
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
        self.mixers = NativeMixers(self.cpu)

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
        if not is_native_cache(cache):
            return reference.paged_attention(query, key, value, params, cache, metadata)
        attention = LayerAttention(params, cache)
        heads = [query, key] if cache.is_mla else [query, key, value]
        qkv = float_rows(torch.cat(heads, 1).flatten(1), attention.qkv_width)
        out = qkv.new_empty(len(query), params.heads, attention.value_dim)
        _native.attend(self.cpu, attention.native, native_metadata(metadata), qkv.data_ptr(), out.data_ptr())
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
            mlp = PackedExperts(self, [plain.mlp], plain.is_gelu)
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
        x = float_rows(x, self.columns)
        tokens = x.numel() // self.columns
        out = x.new_empty(*x.shape[:-1], self.rows)
        _native.project(self.native_cpu, [self.matrix], x.data_ptr(), tokens, out.data_ptr())
        return out


class JoinedLinear(nn.Module):
    """Packed layers that read one input, in one native call whose output has all their rows."""

    def __init__(self, layers: Sequence[PackedLinear]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.native_cpu = layers[0].native_cpu
        self.matrices = _matrices(layers)
        self.rows = sum(layer.rows for layer in layers)
        self.columns = layers[0].columns

    def forward(self, x: Tensor) -> Tensor:
        x = float_rows(x, self.columns)
        out = x.new_empty(*x.shape[:-1], self.rows)
        _native.project(self.native_cpu, self.matrices, x.data_ptr(), x.numel() // self.columns, out.data_ptr())
        return out


class Bfloat16Linear(reference.Linear):
    """Decoding waits on memory, so it computes in the weight's bfloat16. Prefill is faster in float32 on older CPUs."""

    def forward(self, x: Tensor) -> Tensor:
        in_bfloat16 = has_fast_bfloat16() or x.numel() <= _MAX_MEMORY_BOUND_TOKENS * x.shape[-1]
        return super().forward(x.bfloat16() if in_bfloat16 else x).float()


class PackedExperts:
    """Gated experts in one native call. It uses the matrices of their layers, and copies none."""

    def __init__(self, kernels: CpuKernels, experts: Sequence[Stages], is_gelu: bool = False) -> None:
        self.cpu = kernels.cpu
        self.experts = experts  # keeps the matrices' memory alive
        self.moe = _native.MoE([_native_expert(stages, is_gelu) for stages in experts])

    def __call__(self, hidden: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        tokens, top_k = topk_ids.shape
        hidden = float_rows(hidden, hidden.shape[-1])
        topk_ids = topk_ids.long().contiguous()
        topk_weights = float_rows(topk_weights, top_k)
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
            router_weight = float_rows(plain.mlp.router, self.hidden_size)
            self.kept_alive.append(router_weight)
            router = _native.Router(router_weight.data_ptr(), plain.mlp.top_k, plain.mlp.renormalizes)
        else:
            router = _native.Router(weight=0, top_k=0, renormalizes=False)
        qkv, out = plain.attention
        self.qkv_width = sum(layer.rows for layer in qkv if isinstance(layer, PackedLinear))
        self.attention: LayerAttention | None = None  # of the last call, which the next usually repeats
        self.block = _native.Block(
            attention_norm=_native_norm(plain.attention_norm),
            query_norm=_native_norm(plain.query_norm),
            key_norm=_native_norm(plain.key_norm),
            mlp_norm=_native_norm(plain.mlp_norm),
            attention_output_norm=_native_norm(plain.attention_output_norm),
            mlp_output_norm=_native_norm(plain.mlp_output_norm),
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
        hidden = float_rows(hidden, self.hidden_size)
        cos = float_rows(cos, rotary_dim)
        sin = float_rows(sin, rotary_dim)
        attention = self.attention
        if attention is None or attention.params is not params or attention.cache() is not cache:
            attention = self._checked_attention(params, cache)
            self.attention = attention
        batch = native_metadata(metadata)
        self.block.forward(
            self.cpu, attention.native, batch, cos.data_ptr(), sin.data_ptr(), rotary_dim, hidden.data_ptr()
        )
        return hidden

    def _checked_attention(self, params: AttentionParams, cache: KVCache) -> LayerAttention:
        if not is_native_cache(cache):
            raise ValueError("a fused block needs a contiguous bfloat16 or FP8 KV cache on the CPU")
        attention = LayerAttention(params, cache)
        if attention.qkv_width != self.qkv_width:
            raise ValueError(f"the heads have {attention.qkv_width} elements, but the block projects {self.qkv_width}")
        return attention


def _are_packed(stages: Stages) -> bool:
    return all(isinstance(layer, PackedLinear) for stage in stages for layer in stage)


def _matrices(layers: Sequence[Any]) -> list[_native.Matrix]:
    return [layer.matrix for layer in layers]


def _native_expert(stages: Stages, is_gelu: bool) -> _native.Expert:
    if not stages:  # another rank holds it
        return _native.Expert(gate_up=[], down=[])
    gate_up, down = stages
    return _native.Expert(gate_up=_matrices(gate_up), down=_matrices(down), is_gelu=is_gelu)


def _native_norm(norm: Norm | None) -> _native.Norm:
    if norm is None:
        return _native.Norm(weight=[], epsilon=0)
    return _native.Norm(norm.weight.tolist(), norm.epsilon)
