"""Grids of small floats: FP8, NVFP4 and MXFP4."""

from dataclasses import dataclass

import torch
from torch import Tensor

from snugfit.quantization.grid import Grid, Scales, as_stored, multiples
from snugfit.quantization.levels import FLOAT4, FLOAT8, Levels, power_below
from snugfit.weights import CodebookWeight, Float8Weight

_HEADROOM = 1.125  # error feedback may carry a weight past the largest that the source had
_TWO_LEVELS = 448 / 384  # as much room, with that weight still on a level: it may be one that the model hangs on
_MIN_FLOAT8 = 2.0**-9
_MIN_POWER = 2.0**-100


@dataclass(frozen=True)
class Float8Grid(Grid):
    group_size: int
    scale_dtype: torch.dtype
    block_rows: int | None  # that share a scale; None is all
    peak: float  # of all layers that engines fuse with this one

    @property
    def levels(self) -> Levels:
        return FLOAT8

    @property
    def is_searched(self) -> bool:
        return False  # floats gain nothing by clipping

    @property
    def correction(self) -> float:
        return 0.0 if self.block_rows is None else 0.5

    @property
    def rows_together(self) -> int:
        return self.block_rows or 1

    def covering(self, smallest: Tensor, largest: Tensor) -> Scales:
        peaks = torch.maximum(largest, -smallest)
        if self.block_rows is None:
            peaks = torch.full_like(peaks, self.peak * _TWO_LEVELS)
        elif self.block_rows > 1:
            peaks = torch.cat([block.amax(0).expand_as(block) for block in peaks.split(self.block_rows)])
        return Scales(as_stored(peaks / FLOAT8.high, self.scale_dtype))

    def variations(self, steps: Tensor) -> Tensor:
        return as_stored(multiples(steps, 1, 2, 48), self.scale_dtype) if self.block_rows == 1 else steps[None]

    def weight(self, levels: Tensor, scales: Scales) -> Float8Weight:
        values = levels.to(torch.float8_e4m3fn).contiguous()
        return Float8Weight(values, scales.steps.to(self.scale_dtype), self.group_size)


@dataclass(frozen=True)
class Nvfp4Grid(Grid):
    """Groups of 16 with FP8 scales, all divided by one number."""

    peak: float  # of all layers that engines fuse with this one
    group_size: int = 16

    @property
    def levels(self) -> Levels:
        return FLOAT4

    @property
    def correction(self) -> float:
        return 1.0

    @property
    def divisor(self) -> float:
        """Leaves room for scales that put a group's largest weight at 4, not 6."""
        divisor = FLOAT8.high * 4 / (_HEADROOM * max(self.peak, 2.0**-24))
        return torch.tensor(divisor, device="cpu").item()  # as float32 stores it

    def covering(self, smallest: Tensor, largest: Tensor) -> Scales:
        return Scales(nvfp4_steps(torch.maximum(largest, -smallest) / FLOAT4.high, self.divisor))

    def candidates(self, smallest: Tensor, largest: Tensor) -> Scales:
        steps = multiples(torch.maximum(largest, -smallest) / FLOAT4.high, 0.8, 1.7, 14)
        return Scales(nvfp4_steps(steps, self.divisor))

    def weight(self, levels: Tensor, scales: Scales) -> CodebookWeight:
        return CodebookWeight.from_float4(levels, (scales.steps * self.divisor).to(torch.float8_e4m3fn), self.divisor)


@dataclass(frozen=True)
class Mxfp4Grid(Grid):
    """Groups of 32, each scaled by a power of two."""

    group_size: int = 32

    @property
    def levels(self) -> Levels:
        return FLOAT4

    def covering(self, smallest: Tensor, largest: Tensor) -> Scales:
        return Scales(mxfp4_steps(torch.maximum(largest, -smallest)))

    def candidates(self, smallest: Tensor, largest: Tensor) -> Scales:
        steps = self.covering(smallest, largest).steps
        return Scales(torch.stack([steps, steps / 2, steps * 2]))

    def weight(self, levels: Tensor, scales: Scales) -> CodebookWeight:
        return CodebookWeight.from_float4(levels, scales.steps.to(torch.float8_e8m0fnu))


def nvfp4_steps(wanted: Tensor, divisor: float | Tensor) -> Tensor:
    return FLOAT8.nearest(wanted * divisor).clamp_(min=_MIN_FLOAT8) / divisor


def mxfp4_steps(peaks: Tensor) -> Tensor:
    """A peak lands between 3.5 and 7, as engines choose for activations."""
    return power_below(peaks + power_below(peaks) / 4).clamp_(min=_MIN_POWER) / 4
