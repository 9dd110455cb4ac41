"""Grids of small floats: FP8, NVFP4 and MXFP4."""

from dataclasses import dataclass

import torch
from torch import Tensor

from snugfit.quantization.grid import Grid, QuantParams, as_stored, multiples
from snugfit.quantization.levels import FLOAT4, FLOAT8, Levels, floor_power_of_two
from snugfit.weights import CodebookWeight, Float8Weight

# Error propagation may carry a weight past the largest that the source had.
_NVFP4_HEADROOM = 1.125
# About as much, but the largest weight stays exactly on a level, two from the top. The model may depend on it.
_FLOAT8_HEADROOM = 448 / 384

_MIN_FLOAT8 = 2.0**-9
_MIN_POWER_OF_TWO = 2.0**-100


@dataclass(frozen=True)
class Float8Grid(Grid):
    group_size: int
    scale_dtype: torch.dtype
    block_rows: int | None  # the rows that share a scale; None means one scale for the tensor
    peak: float  # the largest magnitude in all the layers that engines fuse with this one

    @property
    def levels(self) -> Levels:
        return FLOAT8

    @property
    def is_searched(self) -> bool:
        return False  # floats gain nothing by clipping

    @property
    def rows_per_scale(self) -> int:
        return self.block_rows or 1

    def min_max_params(self, mins: Tensor, maxes: Tensor) -> QuantParams:
        peaks = torch.maximum(maxes, -mins)
        if self.block_rows is None:
            peaks = torch.full_like(peaks, self.peak * _FLOAT8_HEADROOM)
        elif self.block_rows > 1:
            peaks = torch.cat([block.amax(0).expand_as(block) for block in peaks.split(self.block_rows)])
        return QuantParams(as_stored(peaks / FLOAT8.high, self.scale_dtype))

    def scale_variations(self, scales: Tensor) -> Tensor:
        if self.block_rows != 1:  # a row cannot choose a scale that it shares with others
            return scales[None]
        return as_stored(multiples(scales, 1, 2, count=48), self.scale_dtype)

    def to_weight(self, levels: Tensor, params: QuantParams) -> Float8Weight:
        values = levels.to(torch.float8_e4m3fn).contiguous()
        return Float8Weight(values, params.scales.to(self.scale_dtype), self.group_size)


@dataclass(frozen=True)
class Nvfp4Grid(Grid):
    """Groups of 16 with FP8 scales, which are all divided by one global scale."""

    peak: float  # the largest magnitude in all the layers that engines fuse with this one
    group_size: int = 16

    @property
    def levels(self) -> Levels:
        return FLOAT4

    @property
    def global_scale(self) -> float:
        """Small enough for FP8 to hold a scale that puts a group's largest weight at level 4 rather than 6."""
        global_scale = FLOAT8.high * 4 / (_NVFP4_HEADROOM * max(self.peak, 2.0**-24))
        return torch.tensor(global_scale, device="cpu").item()  # as float32 stores it

    def min_max_params(self, mins: Tensor, maxes: Tensor) -> QuantParams:
        scales = torch.maximum(maxes, -mins) / FLOAT4.high
        return QuantParams(nvfp4_scales(scales, self.global_scale))

    def candidates(self, mins: Tensor, maxes: Tensor) -> QuantParams:
        scales = multiples(torch.maximum(maxes, -mins) / FLOAT4.high, 0.8, 1.7, count=14)
        return QuantParams(nvfp4_scales(scales, self.global_scale))

    def to_weight(self, levels: Tensor, params: QuantParams) -> CodebookWeight:
        scales = (params.scales * self.global_scale).to(torch.float8_e4m3fn)
        return CodebookWeight.from_float4(levels, scales, self.global_scale)


@dataclass(frozen=True)
class Mxfp4Grid(Grid):
    """Groups of 32, each scaled by a power of two."""

    group_size: int = 32

    @property
    def levels(self) -> Levels:
        return FLOAT4

    def min_max_params(self, mins: Tensor, maxes: Tensor) -> QuantParams:
        return QuantParams(mxfp4_scales(torch.maximum(maxes, -mins)))

    def candidates(self, mins: Tensor, maxes: Tensor) -> QuantParams:
        scales = self.min_max_params(mins, maxes).scales
        return QuantParams(torch.stack([scales, scales / 2, scales * 2]))

    def to_weight(self, levels: Tensor, params: QuantParams) -> CodebookWeight:
        return CodebookWeight.from_float4(levels, params.scales.to(torch.float8_e8m0fnu))


def nvfp4_scales(exact_scales: Tensor, global_scale: float | Tensor) -> Tensor:
    """The nearest scales that NVFP4 can store, which are FP8 numbers divided by the global scale."""
    return FLOAT8.nearest(exact_scales * global_scale).clamp_(min=_MIN_FLOAT8) / global_scale


def mxfp4_scales(peaks: Tensor) -> Tensor:
    """The powers of two that put each peak between 3.5 and 7, which is how engines scale activations."""
    return floor_power_of_two(peaks + floor_power_of_two(peaks) / 4).clamp_(min=_MIN_POWER_OF_TWO) / 4
