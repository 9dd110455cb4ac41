"""Quantized weights in the layout of the native kernels, which csrc/kernels.h describes.

A panel is PANEL_ROWS interleaved rows. A run is the ACTIVATION_GROUP_SIZE columns whose activations have one scale,
and a quad is four of them.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from snugfit.config.constants import ACTIVATION_GROUP_SIZE, PANEL_ROWS
from snugfit.kernels import _native
from snugfit.weights import CodebookWeight, IntegerWeight, Weight
from snugfit.weights.packing import pack

BYTE_ZERO = 128  # the unsigned byte that stands for zero
_QUADS_PER_RUN = ACTIVATION_GROUP_SIZE // 4


class Extra(IntEnum):
    """What a panel stores after the scales of each group."""

    NONE = 0
    ZEROS = 1  # how far each zero point lies below the middle code
    HALVES = 2  # the scales of the run's second half
    MINS = 3  # in a superblock, what its groups' mins are multiplied by


def run_bytes(bits: int) -> int:
    """The size of the codes of one run of a panel."""
    return PANEL_ROWS * ACTIVATION_GROUP_SIZE * bits // 8


@dataclass(frozen=True, eq=False)
class PanelWeight(Weight):
    panels: Tensor  # uint8 [panels, groups, bytes]
    multipliers: Tensor  # [rows], which bring the scales into float16's range
    bits: int
    columns: int
    extra: Extra = Extra.NONE
    table: Tensor | None = None  # uint8 [16]: a codebook in int8, plus BYTE_ZERO
    order: Tensor | None = None  # int32 [groups * their width]: the input column at each position

    shared_by_rows: ClassVar = ("table", "order")

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.multipliers), self.columns

    def matrix(self, bias: Tensor | None) -> _native.Matrix:
        """Returns the native view, which this weight and the bias must outlive. Only filling it needs no bias."""
        rows, columns = self.shape
        _, groups, group_bytes = self.panels.shape
        return _native.Matrix(
            bits=self.bits,
            rows=rows,
            columns=columns,
            groups=groups,
            runs_per_group=(group_bytes - self._header_bytes) // run_bytes(self.bits),
            extra=self.extra,
            panels=self.panels.data_ptr(),
            table=_address(self.table),
            order=_address(self.order),
            multipliers=self.multipliers.data_ptr(),
            bias=_address(bias),
            subscales=self._subscales,
        )

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        qparams = self.panels[..., : self._qparam_bytes].contiguous().view(torch.float16).float()
        scales, *extras = qparams[:, :, None, None, :, None].split(PANEL_ROWS, -2)
        codes = self._codes()
        if self.table is None:
            values = codes.float().sub_(2 ** (self.bits - 1))
        else:
            values = (self.table.float() - BYTE_ZERO)[codes.int()]
        if self.extra == Extra.ZEROS:
            values += extras[0]
        if self.extra == Extra.HALVES:
            scales = torch.cat([scales, extras[0]], 3).repeat_interleave(_QUADS_PER_RUN // 2, 3)

        values.mul_(scales)
        by_panel = values.movedim(-2, 1).flatten(2)  # [panels, PANEL_ROWS, padded columns]
        rows = by_panel.flatten(0, 1)[: self.shape[0]]
        columns = slice(self.columns) if self.order is None else self.order.argsort()[: self.columns]
        rows = rows[:, columns]
        return rows.mul_(self.multipliers[:, None]).to(dtype)

    def unpacked(self) -> Weight:
        """The same values in a form that GPU kernels read. Its columns are the panels', as `inputs` gives them."""
        codes = self._row_codes()
        words = pack(codes, self.bits)
        qparams = self._by_row(self.panels[..., : self._qparam_bytes].view(torch.float16))
        scales = qparams.flatten(1) if self.extra == Extra.HALVES else qparams[..., 0]
        scales = (scales.float() * self.multipliers[:, None]).contiguous()
        if self.table is not None:
            return CodebookWeight(words.view(torch.uint8), scales, self.table.float() - BYTE_ZERO, codes.shape[1])
        zeros = None
        if self.extra == Extra.ZEROS:
            zeros = (2 ** (self.bits - 1) - qparams[..., 1]).to(torch.uint8).contiguous()
        return IntegerWeight(words, scales, self.bits, codes.shape[1], zeros)

    def inputs(self, x: Tensor) -> Tensor:
        """The columns of `x` in the order of the panels, with zeros where those are padded."""
        if self.order is not None:
            return pad(x, (0, 1)).index_select(-1, self.order)
        padding = -self.columns % ACTIVATION_GROUP_SIZE
        return pad(x, (0, padding)) if padding else x

    def row_chunks(self, elements: int) -> Iterator["PanelWeight"]:
        panels_per_chunk = max(1, elements // self.columns // PANEL_ROWS)
        panel_chunks = self.panels.split(panels_per_chunk)
        multiplier_chunks = self.multipliers.split(panels_per_chunk * PANEL_ROWS)
        for panels, multipliers in zip(panel_chunks, multiplier_chunks, strict=True):
            yield replace(self, panels=panels, multipliers=multipliers)

    @property
    def _qparam_bytes(self) -> int:
        """The size of the scales and extras at the start of each group."""
        per_row = 1 if self.extra == Extra.NONE else 2
        return PANEL_ROWS * per_row * torch.float16.itemsize

    @property
    def _subscales(self) -> _native.Subscales:
        return _native.Subscales(per_run=0, bits=0, lowest=0, words=0)

    @property
    def _subscale_words(self) -> int:
        """Only superblocks have any."""
        return 0

    @property
    def _header_bytes(self) -> int:
        """The size of all that comes before a group's codes."""
        return self._qparam_bytes + PANEL_ROWS * self._subscale_words * torch.int32.itemsize

    def _by_row(self, interleaved: Tensor) -> Tensor:
        """Turns [panels, groups, n * PANEL_ROWS] into [rows, groups, n]."""
        return interleaved.unflatten(-1, (-1, PANEL_ROWS)).movedim(-1, 1).flatten(0, 1)[: self.shape[0]]

    def _row_codes(self) -> Tensor:
        return self._codes().movedim(-2, 1).flatten(2).flatten(0, 1)[: self.shape[0]]

    def _codes(self) -> Tensor:
        """Joins the bit planes into codes, as [panels, groups, runs, quads, rows, 4]."""
        words = self.panels[..., self._header_bytes :].unflatten(-1, (-1, self.bits, PANEL_ROWS, 4))
        planes = []
        done_bits = 0
        for width in (8, 4, 2, 1):
            if not self.bits & width:
                continue
            plane_words = words[:, :, :, done_bits : done_bits + width]
            mask = 2**width - 1
            quads = torch.stack([(plane_words >> shift) & mask for shift in range(0, 8, width)], 4).flatten(3, 4)
            planes.append(quads << done_bits)
            done_bits += width
        return sum(planes[1:], planes[0])


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
