"""Calibration's matrix products on a CPU with AVX2 alone, where int16 is faster than float32."""

from contextvars import ContextVar

import torch
from torch import Tensor

from snugfit.kernels import _native
from snugfit.layouts.entry import ceil_div

rounding_cpu = ContextVar[_native.Cpu | None]("rounding_cpu", default=None)  # None keeps products exact

_LEAST_SIDE = 2 * _native.LINES  # below it, padding and rounding cost more than they save


class Factor:
    """A float32 matrix, with each row rounded in blocks."""

    def __init__(self, x: Tensor, cpu: _native.Cpu) -> None:
        blocks = ceil_div(len(x), _native.LINES) * ceil_div(x.shape[1], _native.DEPTH)
        self.packed, self.cpu = x.new_empty(blocks * _native.LINES_BYTES, dtype=torch.uint8), cpu
        self.native = _native.Factor(len(x), x.shape[1], self.packed.data_ptr())
        self.native.pack(cpu, x.data_ptr(), *x.stride())

    @classmethod
    def if_faster(cls, x: Tensor) -> "Factor | None":
        suits = x.is_cpu and x.dtype == torch.float32 and not x.requires_grad and min(x.shape) >= _LEAST_SIDE
        return cls(x, cpu) if suits and (cpu := rounding_cpu.get()) else None

    def add_product(self, out: Tensor, other: "Factor") -> Tensor:
        """Adds this times the other's transpose to a contiguous `out`. Of its own square, only the upper triangle."""
        _native.add_product(self.cpu, self.native, other.native, other is self, out.data_ptr())
        return out
