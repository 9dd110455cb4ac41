"""Calibration's products on a CPU with AVX2 alone, where 16 bits are faster than float32."""

from contextvars import ContextVar

import torch
from torch import Tensor

from snugfit.config.constants import pages_for
from snugfit.kernels import _native
from snugfit.kernels.cpu.kernels import CpuKernels
from snugfit.kernels.interface import AttentionParams, BatchMetadata, KVCache, Span
from snugfit.kernels.reference import causal_attention
from snugfit.utils.units import ceil_div

rounding_cpu = ContextVar[_native.Cpu | None]("rounding_cpu", default=None)  # None keeps products exact

_MIN_SIDE = 2 * _native.LINES  # below it, padding and rounding cost more than they save


def attention(query: Tensor, key: Tensor, value: Tensor, settings: AttentionParams) -> Tensor:
    """One whole sequence. The native kernel skips the hidden half of the scores, and rounds keys and values."""
    if not (query.is_cpu and rounding_cpu.get()) or any(x.requires_grad for x in (query, key, value)):
        return causal_attention(query, key, value, settings)
    kernels, (tokens, heads, dim) = CpuKernels(), key.shape
    cache = KVCache.empty(heads, pages := pages_for(tokens), dim, kernels.cache_dtype, query.device)
    return kernels.attend(
        query, key, value, settings, cache, BatchMetadata([Span(0, tokens, list(range(pages)))], query.device)
    )


class Int16Matrix:
    """A float32 matrix, with each row rounded in blocks."""

    def __init__(self, x: Tensor, cpu: _native.Cpu) -> None:
        blocks = ceil_div(len(x), _native.LINES) * ceil_div(x.shape[1], _native.DEPTH)
        self.packed, self.cpu = x.new_empty(blocks * _native.LINES_BYTES, dtype=torch.uint8), cpu
        self.native = _native.Factor(len(x), x.shape[1], self.packed.data_ptr())
        self.native.pack(cpu, x.data_ptr(), *x.stride())

    @classmethod
    def if_faster(cls, x: Tensor) -> "Int16Matrix | None":
        suits = x.is_cpu and x.dtype == torch.float32 and not x.requires_grad and min(x.shape) >= _MIN_SIDE
        return cls(x, cpu) if suits and (cpu := rounding_cpu.get()) else None

    def add_product(self, out: Tensor, other: "Int16Matrix") -> Tensor:
        """Adds this times the other's transpose to a contiguous `out`. Of its own square, only the upper triangle."""
        _native.add_product(self.cpu, self.native, other.native, other is self, out.data_ptr())
        return out
