"""Integer weights in the layout of the native kernels, which csrc/kernels.h describes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from snugfit.kernels import _native
from snugfit.layouts.entry import ceil_div
from snugfit.placement.limits import PANEL, RUN
from snugfit.weights import IntegerWeight, Weight


@dataclass(frozen=True, eq=False)
class PanelWeight(Weight):
    panels: Tensor  # uint8 [panels, groups, bytes]
    multipliers: Tensor  # [rows]: powers of two, which bring bfloat16's scales into float16's range exactly
    bits: int
    columns: int

    @classmethod
    def of(cls, weight: IntegerWeight, cpu: _native.Cpu) -> "PanelWeight":
        (rows, columns), groups = weight.shape, weight.scales.shape[1]
        exponents = weight.scales.float().abs().amax(1).frexp().exponent
        multipliers = torch.exp2((exponents - 15).clamp(min=-126).float())
        scales, words = (weight.scales.float() / multipliers[:, None]).half().contiguous(), weight.words.contiguous()
        size = PANEL * (2 + ceil_div(columns, RUN) * RUN // groups * weight.bits // 8)
        panels = words.new_empty(ceil_div(rows, PANEL), groups, size, dtype=torch.uint8)
        packed = cls(panels, multipliers, weight.bits, columns)
        packed.matrix(multipliers).fill(cpu, words.data_ptr(), scales.data_ptr())
        return packed

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.multipliers), self.columns

    def matrix(self, bias: Tensor) -> _native.Matrix:
        """A view, which this weight and the bias must outlive."""
        addresses = self.panels.data_ptr(), self.multipliers.data_ptr(), bias.data_ptr()
        return _native.Matrix(self.bits, *self.shape, self.panels.shape[1], *addresses)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        scales = self.panels[..., : 2 * PANEL].contiguous().view(torch.float16).float()
        codes = self.panels[..., 2 * PANEL :].unflatten(-1, (-1, PANEL, 4))
        if self.bits == 4:
            codes = torch.cat([codes & 15, codes >> 4], -1)
        values = codes.float().sub_(2 ** (self.bits - 1)).mul_(scales[:, :, None, :, None])
        rows = values.permute(0, 3, 1, 2, 4).flatten(2).flatten(0, 1)[: self.shape[0], : self.columns]
        return rows.mul_(self.multipliers[:, None]).to(dtype)

    def row_chunks(self, elements: int) -> Iterator["PanelWeight"]:
        step = max(1, elements // self.columns // PANEL)
        for panels, multipliers in zip(self.panels.split(step), self.multipliers.split(step * PANEL), strict=True):
            yield replace(self, panels=panels, multipliers=multipliers)
