"""GGUF's grids. In a K-quant, a group's scale and min are small integers, times two floats of its superblock.

Those floats are fixed before any column is rounded. So groups may go in any order, and each is searched among the
very scales that the file can hold.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from snugfit.config.gguf_types import GgufScheme
from snugfit.formats.codecs.gguf_blocks import IQ4_LEVELS
from snugfit.quantization.grid import Grid, QuantParams, as_stored, multiples, signed_scales
from snugfit.quantization.levels import Levels
from snugfit.weights import CodebookWeight, SuperblockWeight, Weight
from snugfit.weights.packing import pack

_HEADROOM = 1.1  # error propagation may widen a group beyond the widest that its superblock had


class _Effort(NamedTuple):
    """How a type is searched. Ratios are to the scale that just covers a group."""

    max_multiple: int | None  # the largest integer scale or min; None where each is a float16
    min_ratio: float
    max_ratio: float
    num_scales: int
    num_shifts: int = 1  # of the grid's centre, for each scale


_EFFORTS = {
    "Q2_K": _Effort(15, 0.65, 1.15, num_scales=8, num_shifts=7),
    "Q3_K": _Effort(31, 0.75, 1.35, num_scales=16),
    "Q4_K": _Effort(63, 0.88, 1.16, num_scales=12, num_shifts=6),
    "Q5_K": _Effort(63, 0.94, 1.14, num_scales=10, num_shifts=5),
    "Q6_K": _Effort(127, 0.97, 1.16, num_scales=12),
    "IQ4_XS": _Effort(31, 0.80, 1.30, num_scales=14),
    "IQ4_NL": _Effort(None, 0.80, 1.30, num_scales=20),
    "Q4_1": _Effort(None, 0.88, 1.16, num_scales=12, num_shifts=6),
    "Q5_1": _Effort(None, 0.94, 1.14, num_scales=10, num_shifts=5),
}


@dataclass(frozen=True, eq=False)
class SuperblockGrid(Grid):
    scheme: GgufScheme
    group_size: int
    # What each group's integers are multiplied by, as [rows, groups]. Only a fitted K-quant has them.
    super_scales: Tensor | None = None
    super_mins: Tensor | None = None

    @property
    def levels(self) -> Levels:
        if self.scheme.kind == "iq4":
            return Levels(IQ4_LEVELS[0], IQ4_LEVELS[-1], codebook=IQ4_LEVELS)
        if self.scheme.symmetric:
            return Levels.integers(self.scheme.bits)
        return Levels(low=0, high=2**self.scheme.bits - 1)

    @property
    def is_searched_without_data(self) -> bool:
        return True  # as llama.cpp does

    def fitted(self, values: Tensor) -> "SuperblockGrid":
        max_multiple = self._effort.max_multiple
        if max_multiple is None:
            return self
        groups = values.unflatten(1, (-1, self.group_size))
        mins = groups.amin(-1)
        maxes = groups.amax(-1)

        def supers(magnitudes: Tensor) -> Tensor:
            largest = magnitudes.unflatten(1, (-1, self._groups_per_superblock)).amax(-1)
            stored = as_stored(largest * _HEADROOM / max_multiple, torch.float16).abs_()
            return stored.repeat_interleave(self._groups_per_superblock, 1)

        if self.scheme.symmetric:
            finer, _ = signed_scales(mins, maxes, self.levels)
            return replace(self, super_scales=supers(finer.abs()))
        mins = mins.clamp(max=0)
        return replace(self, super_scales=supers((maxes - mins) / 2**self.scheme.bits), super_mins=supers(-mins))

    def of_group(self, number: int) -> "SuperblockGrid":
        super_scales = None if self.super_scales is None else self.super_scales[:, number].contiguous()
        super_mins = None if self.super_mins is None else self.super_mins[:, number].contiguous()
        return replace(self, super_scales=super_scales, super_mins=super_mins)

    def candidates(self, mins: Tensor, maxes: Tensor) -> QuantParams:
        """Takes the ranges of one group's rows, or of all the groups, row after row."""
        effort = self._effort
        if self.scheme.symmetric:
            both_signs = signed_scales(mins, maxes, self.levels)
            by_sign = [multiples(each, effort.min_ratio, effort.max_ratio, effort.num_scales) for each in both_signs]
            return QuantParams(self._stored_scales(torch.cat(by_sign)))

        mins = mins.clamp(max=0)  # a min is only ever subtracted
        covering = (maxes - mins) / 2**self.scheme.bits
        scales = self._stored_scales(multiples(covering, effort.min_ratio, effort.max_ratio, effort.num_scales))
        # Each scale is tried with the grid's centre at several places, up to half a level from the group's.
        shifts = torch.linspace(-0.5, 0.5, 2 * effort.num_shifts + 1, device=mins.device)[1::2, None, None]
        offsets = self._stored_mins(scales * (self.levels.high / 2 + shifts) - (mins + maxes) / 2)
        return QuantParams(scales.repeat(effort.num_shifts, 1), offsets.div_(scales).flatten(0, 1))

    def to_weight(self, levels: Tensor, params: QuantParams) -> Weight:
        bits = self.scheme.bits
        columns = levels.shape[1]
        words = pack(self._codes(levels, params), bits)
        codebook = self.levels.codebook_on(levels.device)
        mins = None if params.zero_points is None else params.zero_points * params.scales
        if self.super_scales is None and codebook is not None:
            return CodebookWeight(words.view(torch.uint8), params.scales.half(), codebook, columns)
        if self.super_scales is None:  # each group is a superblock
            assert mins is not None
            ones = torch.ones_like(params.scales, dtype=torch.int8)
            return SuperblockWeight(words, ones, params.scales.half(), bits, columns, ones, mins.half())

        scales, super_scales = self._split(params.scales, self.super_scales)
        if mins is None or self.super_mins is None:
            return SuperblockWeight(words, scales, super_scales, bits, columns, codebook=codebook)
        return SuperblockWeight(words, scales, super_scales, bits, columns, *self._split(mins, self.super_mins))

    @property
    def _effort(self) -> _Effort:
        return _EFFORTS[self.scheme.type_name]

    @property
    def _groups_per_superblock(self) -> int:
        return (self.scheme.superblock_size or self.group_size) // self.group_size

    def _stored_scales(self, scales: Tensor) -> Tensor:
        if self.super_scales is None:
            return as_stored(scales, torch.float16)
        steps = self.super_scales.flatten()
        return (scales / steps).abs_().round_().clamp_(1, self._effort.max_multiple).mul_(steps).copysign_(scales)

    def _stored_mins(self, mins: Tensor) -> Tensor:
        if self.super_mins is None:
            return mins.half().float()
        steps = self.super_mins.flatten()
        return mins.div_(steps).round_().clamp_(0, self._effort.max_multiple).mul_(steps)

    def _codes(self, levels: Tensor, params: QuantParams) -> Tensor:
        codebook = self.levels.codebook_on(levels.device)
        if codebook is not None:
            return torch.bucketize(levels.contiguous(), codebook, out_int32=True)
        if params.zero_points is None:
            return levels - self.levels.low
        groups = levels.unflatten(1, (-1, self.group_size)) + params.zero_points[..., None]
        return groups.round_().flatten(1)

    def _split(self, values: Tensor, supers: Tensor) -> tuple[Tensor, Tensor]:
        """The integers [rows, groups] and the floats [rows, superblocks] whose products are `values`."""
        integers = (values / supers).round_().to(torch.int8)
        return integers, supers[:, :: self._groups_per_superblock].half()
