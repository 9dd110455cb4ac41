"""The values that a few bits can hold, before any scale."""

from dataclasses import dataclass

import torch
from torch import Tensor

_EXPONENT_BITS = 0x7F800000


@dataclass(frozen=True)
class Levels:
    low: float
    high: float
    spacing: float = 0.0  # of floats between 1 and 2; 0 for integers
    min_normal: float = 0.0

    @classmethod
    def integers(cls, bits: int) -> "Levels":
        return cls(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)

    def nearest(self, values: Tensor, zeros: Tensor | None = None) -> Tensor:
        """With zero points, the result is the level less its zero point."""
        if zeros is not None:
            return values.round().clamp_(self.low - zeros, self.high - zeros)
        values = values.clamp(self.low, self.high)
        if not self.spacing:
            return values.round_()
        steps = power_below(values).clamp_(min=self.min_normal).mul_(self.spacing)
        return values.div_(steps).round_().mul_(steps)


FLOAT8 = Levels(-448.0, 448.0, 1 / 8, 2.0**-6)  # E4M3
FLOAT4 = Levels(-6.0, 6.0, 1 / 2, 1.0)  # E2M1


def power_below(values: Tensor) -> Tensor:
    """The largest power of two that is not above each float32's magnitude."""
    return (values.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
