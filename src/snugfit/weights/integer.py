"""Weights on an integer grid."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from snugfit.weights.base import Weight, groups_within
from snugfit.weights.packing import pack, slice_fields, unpack


@dataclass(frozen=True, eq=False)
class IntegerWeight(Weight):
    """value = (code - zero point) * scale, with one zero point and one scale for each group of a row."""

    words: Tensor  # int32 [rows, ceil(columns * bits / 32)]
    scales: Tensor  # [rows, groups], of either sign
    bits: int
    columns: int
    zeros: Tensor | None = None  # the zero points, uint8 [rows, groups]; None where all are 2^(bits-1)
    group_of: Tensor | None = None  # GPTQ's g_idx [columns]; None where groups are adjacent and of one size

    shared_by_rows: ClassVar = ("group_of",)

    @classmethod
    def from_levels(cls, levels: Tensor, scales: Tensor, bits: int, zeros: Tensor | None = None) -> "IntegerWeight":
        """Packs signed levels, from which the zero points have been subtracted. `zeros` are signed too."""
        columns = levels.shape[1]
        midpoint = 2 ** (bits - 1)
        codes = levels.to(torch.int16) + midpoint
        if zeros is not None:
            group_size = columns // zeros.shape[1]
            codes += zeros.to(torch.int16).repeat_interleave(group_size, 1)
            zeros = (zeros + midpoint).to(torch.uint8)
        return cls(pack(codes, bits), scales.contiguous(), bits=bits, columns=columns, zeros=zeros)

    @classmethod
    def simplest(
        cls, words: Tensor, scales: Tensor, bits: int, zeros: Tensor | None, group_of: Tensor
    ) -> "IntegerWeight":
        """Drops zero points and group indices that only state the default, which lets fast kernels take the weight."""
        columns = len(group_of)
        groups = scales.shape[1]
        adjacent_groups = torch.arange(columns, device=group_of.device) * groups // columns
        is_adjacent = columns % groups == 0 and torch.equal(group_of.long(), adjacent_groups)
        is_symmetric = zeros is None or bool((zeros == 2 ** (bits - 1)).all())
        return cls(
            words=words,
            scales=scales.contiguous(),
            bits=bits,
            columns=columns,
            zeros=None if is_symmetric else zeros,
            group_of=None if is_adjacent else group_of,
        )

    @property
    def shape(self) -> tuple[int, int]:
        return self.words.shape[0], self.columns

    @property
    def group_size(self) -> int:
        return self.columns // self.scales.shape[1]

    def codes(self) -> Tensor:
        return unpack(self.words, self.bits, self.columns)

    def zero_points(self) -> Tensor:
        if self.zeros is not None:
            return self.zeros
        return torch.full_like(self.scales, 2 ** (self.bits - 1), dtype=torch.uint8)

    def group_indices(self) -> Tensor:
        if self.group_of is not None:
            return self.group_of
        return torch.arange(self.columns, dtype=torch.int32, device=self.words.device) // self.group_size

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        values = self.codes().float()
        zero_points = self.zero_points()
        if self.group_of is not None:
            return values.sub_(zero_points[:, self.group_of]).mul_(self.scales[:, self.group_of]).to(dtype)
        groups = values.unflatten(1, (-1, self.group_size))
        groups.sub_(zero_points[..., None]).mul_(self.scales[..., None])
        return groups.flatten(1).to(dtype)

    def slice_columns(self, columns: range) -> "IntegerWeight":
        groups: Tensor | list[int]
        if self.group_of is None:
            groups, _ = groups_within(columns, self.group_size, self.columns)
            group_of = None
        else:
            groups, group_of = self.group_of[columns.start : columns.stop].unique(return_inverse=True)
            group_of = group_of.int()
        return IntegerWeight(
            words=slice_fields(self.words, self.bits, columns),
            scales=self.scales[:, groups],
            bits=self.bits,
            columns=len(columns),
            zeros=None if self.zeros is None else self.zeros[:, groups],
            group_of=group_of,
        )
