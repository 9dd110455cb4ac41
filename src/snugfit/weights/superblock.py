"""Weights whose scales are quantized too, as in GGUF's K-quants."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from snugfit.weights.base import Weight, groups_within
from snugfit.weights.packing import slice_fields, unpack


@dataclass(frozen=True, eq=False)
class SuperblockWeight(Weight):
    """value = level * (scale * super scale) - min * super min. A superblock is several adjacent groups of a row.

    With mins, a level is its code. Without, it is the code less 2^(bits-1), or the code's entry in a codebook.
    """

    words: Tensor  # int32 [rows, columns * bits / 32]
    scales: Tensor  # int8 [rows, groups]
    super_scales: Tensor  # float16 [rows, superblocks]
    bits: int
    columns: int
    mins: Tensor | None = None  # int8 [rows, groups]
    super_mins: Tensor | None = None  # float16 [rows, superblocks]
    codebook: Tensor | None = None  # float32 [16]

    shared_by_rows: ClassVar = ("codebook",)

    @property
    def shape(self) -> tuple[int, int]:
        return self.words.shape[0], self.columns

    @property
    def group_size(self) -> int:
        return self.columns // self.scales.shape[1]

    @property
    def superblock_size(self) -> int:
        return self.columns // self.super_scales.shape[1]

    def codes(self) -> Tensor:
        return unpack(self.words, self.bits, self.columns)

    def group_scales(self) -> Tensor:
        """float32 [rows, groups], and exact."""
        return _times_super(self.scales, self.super_scales)

    def group_mins(self) -> Tensor | None:
        """What is subtracted from each group's values."""
        if self.mins is None or self.super_mins is None:
            return None
        return _times_super(self.mins, self.super_mins)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        mins = self.group_mins()
        if self.codebook is not None:
            levels = self.codebook[self.codes().int()]
        elif mins is None:
            levels = self.codes().float().sub_(2 ** (self.bits - 1))
        else:
            levels = self.codes().float()
        groups = levels.unflatten(1, (-1, self.group_size)).mul_(self.group_scales()[..., None])
        if mins is not None:
            groups.sub_(mins[..., None])
        return groups.flatten(1).to(dtype)

    def slice_columns(self, columns: range) -> "SuperblockWeight":
        groups, group_size = groups_within(columns, self.group_size, self.columns)
        superblocks, superblock_size = groups_within(columns, self.superblock_size, self.columns)
        assert superblock_size % group_size == 0
        return replace(
            self,
            words=slice_fields(self.words, self.bits, columns),
            scales=self.scales[:, groups],
            super_scales=self.super_scales[:, superblocks],
            columns=len(columns),
            mins=None if self.mins is None else self.mins[:, groups],
            super_mins=None if self.super_mins is None else self.super_mins[:, superblocks],
        )


def _times_super(values: Tensor, supers: Tensor) -> Tensor:
    by_superblock = values.float().unflatten(1, (supers.shape[1], -1))
    return by_superblock.mul_(supers[..., None]).flatten(1)
