"""The values that a few bits can hold, before any scale."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

_EXPONENT_BITS = 0x7F800000


@dataclass(frozen=True)
class Levels:
    """An integer type, a small float type, or a codebook."""

    low: float
    high: float
    spacing: float = 0.0  # of the floats between 1 and 2; 0 for integers
    min_normal: float = 0.0
    codebook: tuple[int, ...] = ()  # all the levels, rising, if they follow no rule

    @classmethod
    def integers(cls, bits: int) -> "Levels":
        return cls(low=-(2 ** (bits - 1)), high=2 ** (bits - 1) - 1)

    @property
    def is_float(self) -> bool:
        return self.spacing != 0

    def codebook_on(self, device: torch.device) -> Tensor | None:
        return _codebook_tensor(self.codebook, device) if self.codebook else None

    def nearest(self, values: Tensor, zero_points: Tensor | None = None) -> Tensor:
        """Rounds to the nearest level. With zero points, the result is that level minus its zero point."""
        if zero_points is not None:
            return (values + zero_points).round_().clamp_(self.low, self.high).sub_(zero_points)
        codebook = self.codebook_on(values.device)
        if codebook is not None:
            midpoints = (codebook[:-1] + codebook[1:]) / 2
            return codebook[torch.bucketize(values, midpoints)]
        values = values.clamp(self.low, self.high)
        if not self.is_float:
            return values.round_()
        spacings = floor_power_of_two(values).clamp_(min=self.min_normal).mul_(self.spacing)
        return values.div_(spacings).round_().mul_(spacings)


FLOAT8 = Levels(low=-448.0, high=448.0, spacing=1 / 8, min_normal=2.0**-6)  # E4M3
FLOAT4 = Levels(low=-6.0, high=6.0, spacing=1 / 2, min_normal=1.0)  # E2M1


def floor_power_of_two(values: Tensor) -> Tensor:
    """The largest power of two that is not above each float32's magnitude."""
    return (values.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)


@cache  # the search asks at every column, and a copy to a GPU would make it wait
def _codebook_tensor(codebook: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(codebook, dtype=torch.float32, device=device)
