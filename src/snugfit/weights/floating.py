"""Weights in 8-bit floats."""

from dataclasses import dataclass

import torch
from torch import Tensor

from snugfit.weights.base import Weight, groups_within


@dataclass(frozen=True, eq=False)
class Float8Weight(Weight):
    """value = float8 * scale. A scale that rows share is repeated for each, so that rows can be sliced anywhere."""

    values: Tensor  # [rows, columns]
    scales: Tensor  # [rows, ceil(columns / group_size)]
    group_size: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[0], self.values.shape[1]

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        scales = self.scales.repeat_interleave(self.group_size, 1)[:, : self.shape[1]]
        return self.values.float().mul_(scales).to(dtype)

    def slice_columns(self, columns: range) -> "Float8Weight":
        groups, group_size = groups_within(columns, self.group_size, self.shape[1])
        return Float8Weight(self.values[:, columns.start : columns.stop], self.scales[:, groups], group_size)
