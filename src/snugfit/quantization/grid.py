"""Quantization grids. A grid gives the levels, the scales that are worth trying, and the Weight for the result."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from snugfit.quantization.levels import Levels
from snugfit.weights import IntegerWeight, Weight

# A group of zeros still needs a scale to divide by. This is the smallest that float16 holds.
MIN_SCALE = 2.0**-24

_LONG_GROUP = 256  # a group with more columns than this counts as long


class QuantParams(NamedTuple):
    """Scales and zero points in float32, already rounded to the values that would be stored."""

    scales: Tensor
    zero_points: Tensor | None = None  # in levels, and in GGUF not whole numbers; None on a symmetric grid


class Grid(ABC):
    group_size: int

    @property
    @abstractmethod
    def levels(self) -> Levels: ...

    @property
    def is_searched(self) -> bool:
        """Whether the solver tries `candidates` on whole groups, or only `scale_variations` on their first columns."""
        return True

    @property
    def is_searched_without_data(self) -> bool:
        """Whether rounding to nearest tries `candidates` too, or takes `min_max_params`."""
        return False

    @property
    def rows_per_scale(self) -> int:
        """Rows must be quantized in multiples of this."""
        return 1

    def fitted(self, values: Tensor) -> "Grid":
        """The grid for these weights [rows, columns], if its groups share something that must be chosen first."""
        return self

    def of_group(self, number: int) -> "Grid":
        """The part of a fitted grid that gives one group's candidates."""
        return self

    def min_max_params(self, mins: Tensor, maxes: Tensor) -> QuantParams:
        """The parameters [rows, groups] that just cover each group's range, with no clipping."""
        raise NotImplementedError

    def candidates(self, mins: Tensor, maxes: Tensor) -> QuantParams:
        """The parameters [candidates, rows] to try on one group, whose range in each row is given as [rows]."""
        raise NotImplementedError

    def scale_variations(self, scales: Tensor) -> Tensor:
        """Scales [candidates, rows] no smaller than `scales` [rows]. One will put the strongest columns near levels."""
        return scales[None]

    @abstractmethod
    def to_weight(self, levels: Tensor, params: QuantParams) -> Weight:
        """Packs levels [rows, columns] with their parameters [rows, groups]."""


@dataclass(frozen=True)
class IntegerGrid(Grid):
    bits: int
    group_size: int
    scale_dtype: torch.dtype
    positive_scales: bool = False
    symmetric: bool = True

    @property
    def levels(self) -> Levels:
        return Levels.integers(self.bits)

    @property
    def is_searched(self) -> bool:
        # In long groups a search costs much, and at 8 bits it gains little.
        return self.bits < 8 or self.group_size <= _LONG_GROUP

    def min_max_params(self, mins: Tensor, maxes: Tensor) -> QuantParams:
        if not self.symmetric:
            return self._asymmetric_params(mins, maxes, span=2**self.bits - 1)
        finer, _ = signed_scales(mins, maxes, self.levels, self.positive_scales)
        return QuantParams(as_stored(finer, self.scale_dtype))

    def candidates(self, mins: Tensor, maxes: Tensor) -> QuantParams:
        # The fewer the levels and the longer the group, the more outliers are worth clipping.
        min_ratio = {2: 0.55, 3: 0.70, 4: 0.80}.get(self.bits, 0.90)
        if self.group_size > _LONG_GROUP:
            min_ratio -= 0.30

        if not self.symmetric:
            # Each of 6 lower ends is paired with each of 6 upper ends.
            lows = multiples(mins, min_ratio, 1.05, count=6).repeat(6, 1)
            highs = multiples(maxes, min_ratio, 1.05, count=6).repeat_interleave(6, 0)
            return self._asymmetric_params(lows, highs, span=2**self.bits - 0.5)

        finer, coarser = signed_scales(mins, maxes, self.levels, self.positive_scales)
        if self.bits == 8:
            # Clipping costs more here than a finer scale gains.
            scales = multiples(finer, 0.99, 1.06, count=6)
        else:
            near_finer = multiples(finer, min_ratio, 1.15, count=24)
            near_coarser = multiples(coarser, min_ratio + 0.03, 1.05, count=8)
            scales = torch.cat([near_finer, near_coarser])
        return QuantParams(as_stored(scales, self.scale_dtype))

    def scale_variations(self, scales: Tensor) -> Tensor:
        return as_stored(multiples(scales, 1, 1.06, count=12), self.scale_dtype)

    def to_weight(self, levels: Tensor, params: QuantParams) -> IntegerWeight:
        return IntegerWeight.from_levels(levels, params.scales.to(self.scale_dtype), self.bits, params.zero_points)

    def _asymmetric_params(self, mins: Tensor, maxes: Tensor, span: float) -> QuantParams:
        """Centres each range on the grid, and stretches it over `span` levels.

        The lowest zero point is never used, because readers of the GPTQ format disagree on what it means.
        """
        maxes = maxes.clamp(min=0)
        mins = torch.minimum(mins, -maxes / (span - 1))
        scales = as_stored((maxes - mins) / span, self.scale_dtype)
        zero_points = (-0.5 - (mins + maxes) / (2 * scales)).round_()
        return QuantParams(scales, zero_points.clamp_(self.levels.low + 1, self.levels.high))


def signed_scales(mins: Tensor, maxes: Tensor, levels: Levels, only_positive: bool = False) -> tuple[Tensor, Tensor]:
    """The positive and the negative scale that just cover a group, with the one of smaller magnitude first.

    The grid reaches further below zero than above. A negative scale turns that side to where it is needed.
    """
    # A value within half a level of the grid's end still rounds to it.
    reach_below = 0.5 - levels.low
    reach_above = 0.5 + levels.high
    positive = torch.maximum(maxes / reach_above, -mins / reach_below).clamp(min=MIN_SCALE)
    if only_positive:
        return positive, positive
    negative = -torch.maximum(maxes / reach_below, -mins / reach_above).clamp(min=MIN_SCALE)
    negative_is_finer = -negative < positive
    finer = torch.where(negative_is_finer, negative, positive)
    coarser = torch.where(negative_is_finer, positive, negative)
    return finer, coarser


def multiples(values: Tensor, low: float, high: float, count: int) -> Tensor:
    """Multiplies `values` [rows] by evenly spaced factors from `low` to `high`, which gives [count, rows]."""
    return torch.linspace(low, high, count, device=values.device)[:, None] * values


def as_stored(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds scales to finite, nonzero values of `dtype`, and returns them in float32."""
    return scales.abs().clamp(MIN_SCALE, torch.finfo(dtype).max).copysign(scales).to(dtype).float()
