"""Linear layers and experts on the CPU.

A call that runs for every layer passes its arguments by position, because pybind11 is slower with keywords.
"""

from collections.abc import Sequence
from typing import Any

import torch  # before _native, so that both use torch's OpenMP runtime
from torch import Tensor, nn

from snugfit.kernels import _native, reference
from snugfit.kernels.cpu.arguments import float_rows
from snugfit.kernels.cpu.panels import PanelWeight
from snugfit.kernels.interface import Stages

_MAX_MEMORY_BOUND_TOKENS = 4  # a matmul of so few waits on memory


def has_fast_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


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
        self.matrices = matrices_of(layers)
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

    def __init__(self, cpu: _native.Cpu, experts: Sequence[Stages]) -> None:
        self.cpu = cpu
        self.experts = experts  # keeps the matrices' memory alive
        self.native_experts = [_native_expert(stages) for stages in experts]
        self.moe = _native.MoE(self.native_experts)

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


def matrices_of(layers: Sequence[Any]) -> list[_native.Matrix]:
    return [layer.matrix for layer in layers]


def _native_expert(stages: Stages) -> _native.Expert:
    if not stages:  # another rank holds it
        return _native.Expert(gate_up=[], down=[])
    gate_up, down = stages
    return _native.Expert(gate_up=matrices_of(gate_up), down=matrices_of(down))
