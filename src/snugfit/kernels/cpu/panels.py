"""Quantized weights in the layout of the native kernels, which csrc/kernels.h describes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import ClassVar

import torch
from torch import Tensor

from snugfit.config.constants import ACTIVATION_GROUP_SIZE, PANEL_ROWS
from snugfit.kernels import _native
from snugfit.weights import Weight


class Extra(IntEnum):
    NONE = 0
    ZEROS = 1
    HALVES = 2


@dataclass(frozen=True, eq=False)
class PanelWeight(Weight):
    panels: Tensor  # uint8 [panels, groups, bytes]
    multipliers: Tensor  # [rows], which bring the scales into float16's range
    bits: int
    columns: int
    extra: Extra = Extra.NONE
    table: Tensor | None = None  # uint8 [16]
    order: Tensor | None = None  # int32 [groups * their width]

    shared_by_rows: ClassVar = ("table", "order")

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.multipliers), self.columns

    def matrix(self, bias: Tensor) -> _native.Matrix:
        """A view, which this weight and the bias must outlive."""
        _, groups, size = self.panels.shape
        runs = (size - self._number_bytes) // (PANEL_ROWS * ACTIVATION_GROUP_SIZE * self.bits // 8)
        tensors = self.panels, self.table, self.order, self.multipliers, bias
        addresses = (0 if tensor is None else tensor.data_ptr() for tensor in tensors)
        return _native.Matrix(self.bits, *self.shape, groups, runs, self.extra, *addresses)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        numbers = self.panels[..., : self._number_bytes].contiguous().view(torch.float16).float()
        scales, *extras = numbers[:, :, None, None, :, None].split(PANEL_ROWS, -2)
        codes = self._codes()
        values = codes.float().sub_(2 ** (self.bits - 1)) if self.table is None else (self.table - 128.0)[codes.int()]
        if self.extra == Extra.ZEROS:
            values += extras[0]
        if self.extra == Extra.HALVES:
            scales = torch.cat([scales, *extras], 3).repeat_interleave(ACTIVATION_GROUP_SIZE // 8, 3)
        rows = values.mul_(scales).movedim(-2, 1).flatten(2).flatten(0, 1)[: self.shape[0]]
        rows = rows[:, : self.columns] if self.order is None else rows[:, self.order.argsort()[: self.columns]]
        return rows.mul_(self.multipliers[:, None]).to(dtype)

    def row_chunks(self, elements: int) -> Iterator["PanelWeight"]:
        step = max(1, elements // self.columns // PANEL_ROWS)
        for panels, multipliers in zip(self.panels.split(step), self.multipliers.split(step * PANEL_ROWS), strict=True):
            yield replace(self, panels=panels, multipliers=multipliers)

    @property
    def _number_bytes(self) -> int:
        return 2 * PANEL_ROWS * (2 if self.extra else 1)

    def _codes(self) -> Tensor:
        """[panels, groups, runs, quads, rows, 4]"""
        words = self.panels[..., self._number_bytes :].unflatten(-1, (-1, self.bits, PANEL_ROWS, 4))
        planes, done = [], 0
        for width in (width for width in (8, 4, 2, 1) if self.bits & width):
            own = words[:, :, :, done : done + width]
            quads = torch.stack([own >> shift & (2**width - 1) for shift in range(0, 8, width)], 4).flatten(3, 4)
            planes.append(quads << done)
            done += width
        return sum(planes[1:], planes[0])
