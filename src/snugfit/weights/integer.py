"""Weights on an integer grid."""

from dataclasses import dataclass

import torch
from torch import Tensor

from snugfit.weights.base import Weight
from snugfit.weights.packing import pack, unpack


@dataclass(frozen=True, eq=False)
class IntegerWeight(Weight):
    """value = (code - 2^(bits-1)) * scale, with one scale for each group of adjacent columns."""

    words: Tensor  # int32 [rows, ceil(columns * bits / 32)]
    scales: Tensor  # [rows, groups], of either sign
    bits: int
    columns: int

    @classmethod
    def from_levels(cls, levels: Tensor, scales: Tensor, bits: int) -> "IntegerWeight":
        """From signed levels, -2^(bits-1) to 2^(bits-1) - 1."""
        return cls(pack(levels + 2 ** (bits - 1), bits), scales.contiguous(), bits, levels.shape[1])

    @property
    def shape(self) -> tuple[int, int]:
        return self.words.shape[0], self.columns

    @property
    def group_size(self) -> int:
        return self.columns // self.scales.shape[1]

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        levels = unpack(self.words, self.bits, self.columns).float().sub_(2 ** (self.bits - 1))
        return levels.unflatten(1, (-1, self.group_size)).mul_(self.scales[..., None]).flatten(1).to(dtype)
