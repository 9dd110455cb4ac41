"""A symmetric integer grid, and the scales worth trying on it."""

from dataclasses import dataclass

import torch
from torch import Tensor

# A group of zeros still needs a scale to divide by. This is the least that float16 holds.
_LEAST_SCALE = 2.0**-24


@dataclass(frozen=True)
class Grid:
    bits: int
    group_size: int
    scale_dtype: torch.dtype
    positive_scales: bool = False

    @property
    def levels(self) -> tuple[int, int]:
        return -(2 ** (self.bits - 1)), 2 ** (self.bits - 1) - 1

    def covering_scales(self, smallest: Tensor, largest: Tensor) -> tuple[Tensor, Tensor]:
        """The scale of each sign that just covers a group, the finer one first.

        The grid has one more level below zero than above. A negative scale turns that side to where it is needed.
        """
        below, above = 0.5 - self.levels[0], 0.5 + self.levels[1]
        positive = torch.maximum(largest / above, -smallest / below).clamp(min=_LEAST_SCALE)
        if self.positive_scales:
            return positive, positive
        negative = -torch.maximum(largest / below, -smallest / above).clamp(min=_LEAST_SCALE)
        flip = -negative < positive
        return torch.where(flip, negative, positive), torch.where(flip, positive, negative)

    def candidate_scales(self, smallest: Tensor, largest: Tensor) -> Tensor:
        """[candidates, rows], each exactly as it would be stored."""
        finer, other = self.covering_scales(smallest, largest)

        def multiples(scale: Tensor, low: float, high: float, count: int) -> Tensor:
            return torch.linspace(low, high, count, device=scale.device)[:, None] * scale

        if self.bits == 8:  # clipping costs more than a finer step gains
            return self.as_stored(multiples(finer, 0.99, 1.06, 6))
        lowest = 0.80 if self.group_size <= 256 else 0.50  # long groups have outliers that are worth clipping
        return self.as_stored(torch.cat([multiples(finer, lowest, 1.15, 24), multiples(other, 0.83, 1.05, 8)]))

    def as_stored(self, scales: Tensor) -> Tensor:
        magnitudes = scales.abs().clamp(_LEAST_SCALE, torch.finfo(self.scale_dtype).max)
        return magnitudes.copysign(scales).to(self.scale_dtype).float()
