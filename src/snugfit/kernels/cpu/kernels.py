"""The C++ kernels in csrc/: packed weights, int8 activations and a bfloat16 or FP8 KV cache."""

import ctypes
import os
from collections.abc import Sequence

import torch  # before _native, so that both use torch's OpenMP runtime
from torch import Tensor, nn

from snugfit.kernels import _native, reference
from snugfit.kernels.cpu.arguments import LayerAttention, float_rows, is_native_cache, native_metadata
from snugfit.kernels.cpu.block import PackedBlock, PackedDeltaNetBlock, is_packed
from snugfit.kernels.cpu.layers import Bfloat16Linear, PackedExperts, PackedLinear
from snugfit.kernels.cpu.mixers import NativeMixers
from snugfit.kernels.cpu.packing import pack_panels
from snugfit.kernels.cpu.panels import PanelWeight
from snugfit.kernels.interface import (
    AttentionParams,
    BatchMetadata,
    Block,
    DeltaNetBlock,
    Kernels,
    KVCache,
    RunExperts,
    Stages,
)
from snugfit.kernels.sublayers import PlainBlock
from snugfit.utils.errors import InputError
from snugfit.utils.numa import cpus_by_node, node_of_each_cpu
from snugfit.weights import DenseWeight, Weight

ISA_VARIABLE = "SNUGFIT_ISA"
_OMP_PAUSE_SOFT = 1


def instruction_sets() -> list[str]:
    """The instruction sets that this CPU has, fastest first."""
    return [kernels.name for kernels in _native.supported_kernels()]


def native_cpu(instruction_set: str | None = None) -> tuple[str, _native.Cpu]:
    """The name and the handle of the given instruction set, of the one in SNUGFIT_ISA, or of the fastest."""
    supported = {kernels.name: kernels for kernels in _native.supported_kernels()}
    fastest = next(iter(supported))
    name = (instruction_set or os.environ.get(ISA_VARIABLE) or fastest).lower()
    if name not in supported:
        raise InputError(f"{ISA_VARIABLE}={name}: this CPU has {', '.join(supported)}.")
    num_nodes = max(1, len(cpus_by_node()))
    return name, _native.Cpu(supported[name], torch.get_num_threads(), num_nodes, node_of_each_cpu())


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
        if all(isinstance(layer, PackedLinear) for stages in experts for stage in stages for layer in stage):
            return PackedExperts(self.cpu, experts)
        return None

    def block(self, plain: PlainBlock) -> Block | None:
        return PackedBlock(self.cpu, plain) if is_packed(plain) else None

    def delta_net_block(self, plain: PlainBlock) -> DeltaNetBlock | None:
        return PackedDeltaNetBlock(self.cpu, plain) if is_packed(plain) else None
