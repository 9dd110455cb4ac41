"""Weights whose 4-bit codes index a table: NF4 and the kinds of FP4."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from snugfit.weights.base import Weight, groups_within
from snugfit.weights.packing import pack, slice_fields, unpack

_E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]


def float4_codebook(device: torch.device) -> Tensor:
    negatives = [-value for value in _E2M1]
    return torch.tensor(_E2M1 + negatives, device=device)


@dataclass(frozen=True, eq=False)
class CodebookWeight(Weight):
    """value = codebook[code] * (scale / divisor), with one scale for each group of adjacent columns."""

    words: Tensor  # two codes a byte, the low nibble first
    scales: Tensor  # [rows, groups]
    codebook: Tensor  # float32 [16]
    columns: int
    divisor: float = 1.0  # NVFP4's global scale

    shared_by_rows: ClassVar = ("codebook",)

    @classmethod
    def from_float4(cls, values: Tensor, scales: Tensor, divisor: float = 1.0) -> "CodebookWeight":
        """Packs `values` [rows, columns], which must already be E2M1 numbers."""
        codebook = float4_codebook(values.device)
        codes = torch.bucketize(values.abs().contiguous(), codebook[:8], out_int32=True).to(torch.uint8)
        codes.add_(values < 0, alpha=8)  # the sign bit
        words = pack(codes, 4).view(torch.uint8)
        return cls(words, scales.contiguous(), codebook, columns=values.shape[1], divisor=divisor)

    @property
    def shape(self) -> tuple[int, int]:
        return self.words.shape[0], self.columns

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        values = self.codebook[unpack(self.words, 4, self.columns).int()]
        groups = values.unflatten(1, (self.scales.shape[1], -1))
        groups.mul_(self.scales.float()[..., None] / self.divisor)
        return groups.flatten(1).to(dtype)

    def slice_columns(self, columns: range) -> "CodebookWeight":
        group_size = self.columns // self.scales.shape[1]
        groups, _ = groups_within(columns, group_size, self.columns)
        scales = torch.stack([self.scales[:, group] for group in groups], 1)  # torch cannot index its smallest floats
        return replace(self, words=slice_fields(self.words, 4, columns), scales=scales, columns=len(columns))
