"""A weight as the kernels take it: its tensors, and the constants that they are compiled for."""

from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from snugfit.weights import CodebookWeight, Float8Weight, IntegerWeight, Weight
from snugfit.weights.codebook import float4_codebook
from snugfit.weights.packing import pack

_BYTE_SCALES = {torch.float8_e4m3fn: "e4m3", torch.float8_e8m0fnu: "e8m0"}  # older GPUs cannot convert these
_SORTED_AT_A_TIME = 2**22


@dataclass(frozen=True)
class Form:
    rows: int
    columns: int
    kind: str  # integers, e4m3, e2m1 or table
    bits: int
    words: int  # of a row
    group: int  # its size, or 0 where `lookup` has each column's
    scale_kind: str
    row_step: int  # between scales, and between zero points
    group_step: int
    is_sorted: bool  # `lookup` has the input that each column takes


class Operand(NamedTuple):
    codes: Tensor  # int32
    scales: Tensor
    zeros: Tensor | None
    lookup: Tensor | None  # a codebook, or a number for each column
    factor: float
    form: Form


@dataclass(frozen=True, eq=False)
class SortedWeight(IntegerWeight):
    """A `desc_act` weight with the columns of each group side by side, so that a scale is read once for them."""

    order: Tensor = field(kw_only=True)

    shared_by_rows: ClassVar = ("order",)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return super().dequantize(dtype)[:, self.order.argsort()]


def arranged(weight: Weight) -> Weight:
    """The same values in as many bytes, laid out for the kernels."""
    if isinstance(weight, IntegerWeight) and weight.group_of is not None:
        weight = _sorted(weight, weight.group_of)
    return weight.with_tensors(Tensor.contiguous)


def _sorted(weight: IntegerWeight, group_of: Tensor) -> IntegerWeight:
    if (group_of.bincount() * weight.scales.shape[1] != weight.columns).any():  # a rank's cut leaves groups unequal
        return weight
    order = group_of.argsort(stable=True)
    words = torch.cat([pack(rows.codes()[:, order], weight.bits) for rows in weight.row_chunks(_SORTED_AT_A_TIME)])
    return SortedWeight(words, weight.scales, weight.bits, weight.columns, weight.zeros, order=order.int())


def operand_of(weight: Weight) -> Operand | None:
    """None where no kernel takes the weight."""
    if not isinstance(weight, IntegerWeight | CodebookWeight | Float8Weight):
        return None
    (rows, columns), scales = weight.shape, weight.scales
    zeros, lookup, factor, group = None, None, 1.0, columns // scales.shape[1]
    if isinstance(weight, IntegerWeight):
        kind, codes, bits, zeros = "integers", weight.words, weight.bits, weight.zeros
        lookup = weight.order if isinstance(weight, SortedWeight) else weight.group_of
        group = group if weight.group_of is None else 0
    elif isinstance(weight, Float8Weight):
        kind, codes, bits, group = "e4m3", weight.values, 8, weight.group_size
    else:
        is_float4 = torch.equal(weight.codebook, float4_codebook(weight.codebook.device))
        kind, lookup = ("e2m1", None) if is_float4 else ("table", weight.codebook)
        codes, bits, factor = weight.words, 4, 1 / weight.divisor
    if codes[0].nbytes % 4:
        return None
    codes, scale_kind = codes.view(torch.int32), _BYTE_SCALES.get(scales.dtype, "float")
    steps, is_sorted = (scales.stride(0), scales.stride(1)), isinstance(weight, SortedWeight)
    form = Form(rows, columns, kind, bits, codes.shape[1], group, scale_kind, *steps, is_sorted)
    return Operand(codes, scales if scale_kind == "float" else scales.view(torch.uint8), zeros, lookup, factor, form)
