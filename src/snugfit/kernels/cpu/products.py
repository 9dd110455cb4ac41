"""Calibration's matrix products and attention, which are rounded to 16 bits on a CPU where that is faster."""

from contextvars import ContextVar

import torch
from torch import Tensor

from snugfit.config.constants import pages_for
from snugfit.kernels import _native
from snugfit.kernels.cpu.kernels import CpuKernels
from snugfit.kernels.exact import exact_linear
from snugfit.kernels.interface import AttentionParams, BatchMetadata, KVCache, Span
from snugfit.kernels.reference import causal_attention
from snugfit.utils.units import ceil_div

rounding_cpu = ContextVar[_native.Cpu | None]("rounding_cpu", default=None)  # None keeps products exact

_MIN_SIDE = 2 * _native.INT16_TILE_ROWS  # below it, padding and rounding cost more than they save


def attention(query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
    """Attention over one whole sequence. The native kernel skips the masked scores, and rounds keys and values."""
    may_round = query.is_cpu and rounding_cpu.get() is not None
    if not may_round or any(x is not None and x.requires_grad for x in (query, key, value, params.sinks)):
        return causal_attention(query, key, value, params)
    kernels = CpuKernels()
    tokens, kv_heads, dim = key.shape
    pages = pages_for(tokens)
    cache = KVCache.empty(kv_heads, pages, dim, kernels.cache_dtype, query.device)
    metadata = BatchMetadata([Span(0, tokens, list(range(pages)))], query.device)
    return kernels.attend(query, key, value, params, cache, metadata)


class Int16Matrix:
    """A float32 matrix rounded to int16, with a scale for each row of each tile."""

    def __init__(self, x: Tensor, cpu: _native.Cpu) -> None:
        rows, depth = x.shape
        row_stride, depth_stride = x.stride()
        tile_count = ceil_div(rows, _native.INT16_TILE_ROWS) * ceil_div(depth, _native.INT16_TILE_DEPTH)
        self.cpu = cpu
        self.tiles = x.new_empty(tile_count * _native.INT16_TILE_BYTES, dtype=torch.uint8)
        self.native = _native.Int16Matrix(rows, depth, self.tiles.data_ptr())
        self.native.pack(cpu, x.data_ptr(), row_stride, depth_stride)

    @classmethod
    def if_faster(cls, x: Tensor) -> "Int16Matrix | None":
        """Rounds `x`, or returns None where rounding is off or would not pay."""
        cpu = rounding_cpu.get()
        if cpu is None or not x.is_cpu or x.dtype != torch.float32 or x.requires_grad:
            return None
        if min(x.shape) < _MIN_SIDE:
            return None
        return cls(x, cpu)

    def product(self, other: "Int16Matrix", out: Tensor) -> Tensor:
        """Writes `self @ other.T` to `out`, whose rows must be contiguous."""
        _native.product(
            self.cpu, self.native, other.native, out.data_ptr(), out.stride(0), accumulates=False, upper=False
        )
        return out

    def add_product(self, out: Tensor, other: "Int16Matrix") -> Tensor:
        """Adds `self @ other.T` to `out`. If `other` is `self`, only the upper triangle is complete."""
        _native.product(
            self.cpu, self.native, other.native, out.data_ptr(), out.stride(0), accumulates=True, upper=other is self
        )
        return out


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` for two matrices, rounded if `rounding_cpu` is set."""
    left_int16 = Int16Matrix.if_faster(left) if right.shape[1] >= _MIN_SIDE else None
    if left_int16 is None:
        return exact_linear(left, right.T)
    out = left.new_empty(len(left), right.shape[1])
    return left_int16.product(Int16Matrix(right.T, left_int16.cpu), out)
