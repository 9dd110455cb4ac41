"""Weights whose 4-bit codes index a table: NF4 and the kinds of FP4."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from snugfit.weights.base import Weight
from snugfit.weights.packing import unpack


@dataclass(frozen=True, eq=False)
class CodebookWeight(Weight):
    """value = codebook[code] * (scale / divisor), with one scale for each group of adjacent columns."""

    words: Tensor  # two codes a byte, the low nibble first
    scales: Tensor  # [rows, groups]
    codebook: Tensor  # float32 [16]
    columns: int
    divisor: float = 1.0

    shared_by_rows: ClassVar = ("codebook",)

    @property
    def shape(self) -> tuple[int, int]:
        return self.words.shape[0], self.columns

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        values = self.codebook[unpack(self.words, 4, self.columns).int()].unflatten(1, (self.scales.shape[1], -1))
        return values.mul_(self.scales.float()[..., None] / self.divisor).flatten(1).to(dtype)
