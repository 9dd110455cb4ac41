"""A grid: its levels, the scales worth trying on it, and the Weight that holds the result."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from snugfit.quantization.levels import Levels
from snugfit.weights import IntegerWeight, Weight

# A group of zeros still needs a scale to divide by. This is the least that float16 holds.
MIN_SCALE = 2.0**-24


class Scales(NamedTuple):
    """Each is exactly as it would be stored."""

    steps: Tensor
    zeros: Tensor | None = None  # signed, as the levels are


class Grid(ABC):
    group_size: int

    @property
    @abstractmethod
    def levels(self) -> Levels: ...

    @property
    def is_searched(self) -> bool:
        """Whether the solver tries candidates. Otherwise it chooses among `variations` at a group's start."""
        return True

    @property
    def correction(self) -> float:
        """The share of earlier layers' errors that is made up for. Where they are mostly noise, all would overfit."""
        return 0.5

    @property
    def rows_together(self) -> int:
        return 1

    @abstractmethod
    def covering(self, smallest: Tensor, largest: Tensor) -> Scales:
        """For groups [rows, groups] with these extremes."""

    def candidates(self, smallest: Tensor, largest: Tensor) -> Scales:
        """[candidates, rows] for one group of each row."""
        raise NotImplementedError

    def variations(self, steps: Tensor) -> Tensor:
        """[candidates, rows] that cover as `steps` does. Under one of them, the strongest columns land near levels."""
        return steps[None]

    @abstractmethod
    def weight(self, levels: Tensor, scales: Scales) -> Weight: ...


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
        return self.bits < 8 or self.group_size <= 256  # in long groups a search costs much, and at 8 bits gains little

    @property
    def correction(self) -> float:
        return 0.5 if self.bits == 8 else 1.0

    def covering(self, smallest: Tensor, largest: Tensor) -> Scales:
        if not self.symmetric:
            return self._shifted(smallest, largest, 2**self.bits - 1)
        return Scales(as_stored(self._signed(smallest, largest)[0], self.scale_dtype))

    def candidates(self, smallest: Tensor, largest: Tensor) -> Scales:
        # The fewer the levels and the longer the group, the more outliers are worth clipping.
        lowest = {2: 0.55, 3: 0.70, 4: 0.80}.get(self.bits, 0.90) - (0.30 if self.group_size > 256 else 0)
        if not self.symmetric:
            lows, highs = (multiples(end, lowest, 1.05, 6) for end in (smallest, largest))
            return self._shifted(lows.repeat(6, 1), highs.repeat_interleave(6, 0), 2**self.bits - 0.5)
        finer, other = self._signed(smallest, largest)
        if self.bits == 8:  # clipping costs more than a finer step gains
            return Scales(as_stored(multiples(finer, 0.99, 1.06, 6), self.scale_dtype))
        steps = torch.cat([multiples(finer, lowest, 1.15, 24), multiples(other, lowest + 0.03, 1.05, 8)])
        return Scales(as_stored(steps, self.scale_dtype))

    def variations(self, steps: Tensor) -> Tensor:
        return as_stored(multiples(steps, 1, 1.06, 12), self.scale_dtype)

    def weight(self, levels: Tensor, scales: Scales) -> IntegerWeight:
        return IntegerWeight.from_levels(levels, scales.steps.to(self.scale_dtype), self.bits, scales.zeros)

    def _signed(self, smallest: Tensor, largest: Tensor) -> tuple[Tensor, Tensor]:
        """The scale of each sign that just covers a group, the finer one first.

        The grid has one more level below zero than above. A negative scale turns that side to where it is needed.
        """
        below, above = 0.5 - self.levels.low, 0.5 + self.levels.high
        positive = torch.maximum(largest / above, -smallest / below).clamp(min=MIN_SCALE)
        if self.positive_scales:
            return positive, positive
        negative = -torch.maximum(largest / below, -smallest / above).clamp(min=MIN_SCALE)
        flip = -negative < positive
        return torch.where(flip, negative, positive), torch.where(flip, positive, negative)

    def _shifted(self, smallest: Tensor, largest: Tensor, span: float) -> Scales:
        """The lowest zero point is never used: GPTQ's readers disagree on what it means."""
        largest = largest.clamp(min=0)
        smallest = torch.minimum(smallest, -largest / (span - 1))
        steps = as_stored((largest - smallest) / span, self.scale_dtype)
        zeros = (-0.5 - (smallest + largest) / (2 * steps)).round_()
        return Scales(steps, zeros.clamp_(self.levels.low + 1, self.levels.high))


def multiples(scale: Tensor, low: float, high: float, count: int) -> Tensor:
    return torch.linspace(low, high, count, device=scale.device)[:, None] * scale


def as_stored(scales: Tensor, dtype: torch.dtype) -> Tensor:
    return scales.abs().clamp(MIN_SCALE, torch.finfo(dtype).max).copysign(scales).to(dtype).float()
