"""The C++ kernels in csrc/: packed weights, int8 activations and a bfloat16 cache."""

import ctypes
import logging
import os
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch  # before _native, so that both use torch's OpenMP runtime
from torch import Tensor, nn

from snugfit.kernels import _native, reference
from snugfit.kernels.cpu.packing import in_panels
from snugfit.kernels.cpu.panels import PanelWeight
from snugfit.kernels.interface import (
    AttentionParams,
    BatchMetadata,
    Block,
    Kernels,
    KVCache,
    MoE,
    PlainBlock,
    RunExperts,
    Stages,
)
from snugfit.utils.errors import InputError
from snugfit.weights import DenseWeight, Weight

log = logging.getLogger(__name__)

ISA_VARIABLE = "SNUGFIT_ISA"
_SOFT_PAUSE = 1


def instruction_sets() -> list[str]:
    """Those that this CPU has, fastest first."""
    return [kernels.name for kernels in _native.supported_kernels()]


def has_fast_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def native_cpu(instruction_set: str | None = None) -> tuple[str, _native.Cpu]:
    supported = {kernels.name: kernels for kernels in _native.supported_kernels()}
    name = (instruction_set or os.environ.get(ISA_VARIABLE) or next(iter(supported))).lower()
    if name not in supported:
        raise InputError(f"{ISA_VARIABLE}={name}: this CPU has {', '.join(supported)}.")
    return name, _native.Cpu(supported[name], torch.get_num_threads())


def release_threads() -> None:
    """Those that this thread has used. With more threads than cores, OpenMP would sleep at every barrier."""
    if pause := getattr(ctypes.CDLL(_native.__file__), "omp_pause_resource_all", None):
        pause(_SOFT_PAUSE)


class PackedLinear(nn.Module):
    def __init__(self, weight: PanelWeight, bias: Tensor | None, cpu: _native.Cpu) -> None:
        super().__init__()
        self.stored, self.cpu_kernels = weight, cpu
        self.rows, self.columns = weight.shape
        self.bias = torch.zeros_like(weight.multipliers) if bias is None else bias.float().contiguous()
        self.matrix = weight.matrix(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        x = _floats(x, self.columns)
        out = x.new_empty(*x.shape[:-1], self.rows)
        _native.project(self.cpu_kernels, [self.matrix], x.data_ptr(), x.numel() // self.columns, out.data_ptr())
        return out


class Bfloat16Linear(reference.Linear):
    """Decoding waits on memory and so reads the weights as they are. Prompts are faster in float32 on older CPUs."""

    def forward(self, x: Tensor) -> Tensor:
        as_stored = has_fast_bfloat16() or x.numel() <= 4 * x.shape[-1]
        return super().forward(x.bfloat16() if as_stored else x).float()


class CpuKernels(Kernels):
    cache_dtype = torch.bfloat16
    can_fuse = True

    def __init__(self, instruction_set: str | None = None) -> None:
        self.name, self.cpu = native_cpu(instruction_set)

    def pack(self, weight: Weight) -> Weight:
        return in_panels(weight, self.cpu)

    def linear(self, weight: Weight, bias: Tensor | None) -> nn.Module:
        if isinstance(weight := self.pack(weight), PanelWeight):
            return PackedLinear(weight, bias, self.cpu)
        if isinstance(weight, DenseWeight) and weight.values.dtype == torch.bfloat16:
            return Bfloat16Linear(weight, None if bias is None else bias.bfloat16())
        return reference.Linear(weight, bias)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, settings: AttentionParams, cache: KVCache, step: BatchMetadata
    ) -> Tensor:
        if cache.keys.dtype != self.cache_dtype or not cache.values.is_contiguous():  # FP8, or latent
            return reference.paged_attention(query, key, value, settings, cache, step)
        kv_heads, _, dim, _ = cache.keys.shape
        qkv = _floats(torch.cat([query, key, value], 1).flatten(1), (settings.heads + 2 * kv_heads) * dim)
        out = qkv.new_empty(query.shape)
        _native.attend(self.cpu, _attention(settings, cache), _step(step), qkv.data_ptr(), out.data_ptr())
        return out

    def experts(self, experts: Sequence[Stages], one_by_one: RunExperts) -> RunExperts | None:
        return PackedExperts(self, experts) if all(map(_are_packed, experts)) else None

    def block(self, plain: PlainBlock) -> Block | None:
        if isinstance(plain.mlp, MoE):
            mlp = plain.mlp.experts
        else:
            mlp = PackedExperts(self, [plain.mlp]) if _are_packed(plain.mlp) else None
        return (
            PackedBlock(self, plain, mlp) if isinstance(mlp, PackedExperts) and _are_packed(plain.attention) else None
        )


class PackedExperts:
    """Gated MLPs in one native call. It shares the matrices of their layers: gate and up, then down."""

    def __init__(self, kernels: CpuKernels, experts: Sequence[Stages]) -> None:
        self.cpu, self.experts = kernels.cpu, experts
        self.mixture = _native.Mixture([_native.Expert(*_matrices(stages or [[], []])) for stages in experts])

    def __call__(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        hidden, chosen = _floats(hidden, hidden.shape[-1]), chosen.long().contiguous()
        weights, out = _floats(weights, chosen.shape[1]), torch.zeros_like(hidden)
        routing = *chosen.shape, chosen.data_ptr(), weights.data_ptr()
        self.mixture.forward(self.cpu, hidden.data_ptr(), *routing, out.data_ptr())
        return out


class PackedBlock:
    """A whole decoder block in one native call. A dense one has one expert, and no router."""

    def __init__(self, kernels: CpuKernels, plain: PlainBlock, mlp: PackedExperts) -> None:
        self.cpu, self.width = kernels.cpu, len(plain.attention_norm.weight)
        self.kept_alive: list[object] = [plain, mlp]
        router = _native.Router(0, 0, False)
        if isinstance(mixture := plain.mlp, MoE):
            self.kept_alive.append(weight := _floats(mixture.router, self.width))
            router = _native.Router(weight.data_ptr(), mixture.top_k, mixture.renormalizes)
        norms = (
            _native.Norm(norm.weight.tolist(), norm.epsilon) if norm else _native.Norm([], 0) for norm in plain[:4]
        )
        self.block = _native.Block(*norms, *_matrices(plain.attention), mlp.mixture, router, plain.residual)

    def __call__(
        self, hidden: Tensor, cos: Tensor, sin: Tensor, settings: AttentionParams, cache: KVCache, step: BatchMetadata
    ) -> Tensor:
        """Updates `hidden` in place."""
        dim = cos.shape[-1]
        hidden, cos, sin = _floats(hidden, self.width), _floats(cos, dim), _floats(sin, dim)
        self.block.forward(
            self.cpu, _attention(settings, cache), _step(step), cos.data_ptr(), sin.data_ptr(), dim, hidden.data_ptr()
        )
        return hidden


def _are_packed(stages: Stages) -> bool:
    return all(isinstance(layer, PackedLinear) for stage in stages for layer in stage)


def _matrices(stages: Sequence[Sequence[Any]]) -> list[list[_native.Matrix]]:
    return [[layer.matrix for layer in stage] for stage in stages]


def _floats(x: Tensor, width: int) -> Tensor:
    if x.dtype != torch.float32 or not x.is_cpu or x.shape[-1] != width:
        raise ValueError(f"expected float32 rows of {width} on the CPU, not {x.dtype} {list(x.shape)} on {x.device}")
    return x.contiguous()


def _attention(settings: AttentionParams, cache: KVCache) -> _native.Attention:
    kv_heads, pages, dim, _ = cache.keys.shape
    return _native.Attention(
        *(settings.heads, kv_heads, dim, settings.window or 0, settings.scale, settings.softcap or 0, pages),
        *(cache.keys.data_ptr(), cache.values.data_ptr()),
    )


@lru_cache(maxsize=2)  # every layer asks for the same step, or for its sliding twin
def _step(step: BatchMetadata) -> _native.Step:
    addresses = (
        step.query_starts.data_ptr(),
        step.positions.data_ptr(),
        step.slot_mapping.data_ptr(),
        step.page_table.data_ptr(),
    )
    return _native.Step(len(step.positions), len(step.spans), step.page_table.shape[1], *addresses)
