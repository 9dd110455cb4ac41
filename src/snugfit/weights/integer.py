"""Weights on an integer grid."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from snugfit.weights.base import Weight, groups_within
from snugfit.weights.packing import pack, slice_fields, unpack


@dataclass(frozen=True, eq=False)
class IntegerWeight(Weight):
    """value = (code - zero) * scale, with one zero and one scale for each group of a row."""

    words: Tensor  # int32 [rows, ceil(columns * bits / 32)]
    scales: Tensor  # [rows, groups], of either sign
    bits: int
    columns: int
    zeros: Tensor | None = None  # uint8 [rows, groups]; None where all are 2^(bits-1)
    group_of: Tensor | None = None  # [columns]; None where groups are adjacent and of one size

    shared_by_rows: ClassVar = ("group_of",)

    @classmethod
    def from_levels(cls, levels: Tensor, scales: Tensor, bits: int, zeros: Tensor | None = None) -> "IntegerWeight":
        """From signed levels, each less its zero point. Zero points are signed too."""
        codes = levels.to(torch.int16) + 2 ** (bits - 1)
        if zeros is not None:
            codes += zeros.to(torch.int16).repeat_interleave(levels.shape[1] // zeros.shape[1], 1)
            zeros = (zeros + 2 ** (bits - 1)).to(torch.uint8)
        return cls(pack(codes, bits), scales.contiguous(), bits, levels.shape[1], zeros)

    @classmethod
    def simplest(
        cls, words: Tensor, scales: Tensor, bits: int, zeros: Tensor | None, group_of: Tensor
    ) -> "IntegerWeight":
        """Drops zero points and group indices that say nothing, which lets fast kernels take the weight."""
        columns, groups = len(group_of), scales.shape[1]
        adjacent = torch.arange(columns, device=group_of.device) * groups // columns
        regular = columns % groups == 0 and torch.equal(group_of.long(), adjacent)
        centred = zeros is None or bool((zeros == 2 ** (bits - 1)).all())
        return cls(words, scales.contiguous(), bits, columns, None if centred else zeros, None if regular else group_of)

    @property
    def shape(self) -> tuple[int, int]:
        return self.words.shape[0], self.columns

    @property
    def group_size(self) -> int:
        return self.columns // self.scales.shape[1]

    def codes(self) -> Tensor:
        return unpack(self.words, self.bits, self.columns)

    def zero_points(self) -> Tensor:
        return (
            torch.full_like(self.scales, 2 ** (self.bits - 1), dtype=torch.uint8) if self.zeros is None else self.zeros
        )

    def group_indices(self) -> Tensor:
        if self.group_of is not None:
            return self.group_of
        return torch.arange(self.columns, dtype=torch.int32, device=self.words.device) // self.group_size

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        codes, zeros, scales = self.codes().float(), self.zero_points(), self.scales
        if self.group_of is not None:
            return codes.sub_(zeros[:, self.group_of]).mul_(scales[:, self.group_of]).to(dtype)
        return (
            codes.unflatten(1, (-1, self.group_size))
            .sub_(zeros[..., None])
            .mul_(scales[..., None])
            .flatten(1)
            .to(dtype)
        )

    def inputs(self, columns: range) -> "IntegerWeight":
        groups: Tensor | list[int]
        if self.group_of is None:
            groups, group_of = groups_within(columns, self.group_size, self.columns)[0], None
        else:
            groups, group_of = self.group_of[columns.start : columns.stop].unique(return_inverse=True)
            group_of = group_of.int()
        words, zeros = (
            slice_fields(self.words, self.bits, columns),
            None if self.zeros is None else self.zeros[:, groups],
        )
        return IntegerWeight(words, self.scales[:, groups], self.bits, len(columns), zeros, group_of)
