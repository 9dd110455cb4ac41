"""A weight as the kernels take it: its tensors, and the constants that they are compiled for."""

from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from snugfit.weights import CodebookWeight, Float8Weight, IntegerWeight, SuperblockWeight, Weight
from snugfit.weights.codebook import float4_codebook
from snugfit.weights.packing import pack

# The kernels read these scales as bytes, because older GPUs cannot convert them.
_BYTE_SCALES = {torch.float8_e4m3fn: "e4m3", torch.float8_e8m0fnu: "e8m0"}
_SORT_CHUNK_ELEMENTS = 2**22


@dataclass(frozen=True)
class Layout:
    """What a kernel knows of a weight when it is compiled."""

    rows: int
    columns: int
    kind: str  # integers, e4m3, e2m1 or table
    bits: int
    row_words: int  # int32 words in a row of codes
    group_size: int  # 0 where `lookup` holds the group of each column
    scale_kind: str  # float, e4m3 or e8m0
    row_stride: int  # of the scales, and of the zero points or mins
    group_stride: int
    is_sorted: bool  # whether `lookup` holds the input that each column takes
    superblock_size: int = 0  # 0 where there are no super scales
    has_mins: bool = False  # whether `zeros` holds mins


class Operand(NamedTuple):
    codes: Tensor  # int32
    scales: Tensor
    zeros: Tensor | None
    lookup: Tensor | None  # a codebook, or an index for each column
    super_scales: Tensor | None
    super_mins: Tensor | None
    global_scale: float
    layout: Layout

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.codes, self.scales, self.zeros, self.lookup, self.super_scales, self.super_mins


@dataclass(frozen=True, eq=False)
class SortedWeight(IntegerWeight):
    """A `desc_act` weight with the columns of each group side by side, so that a scale is read once for them."""

    order: Tensor = field(kw_only=True)

    shared_by_rows: ClassVar = ("order",)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return super().dequantize(dtype)[:, self.order.argsort()]


def arranged(weight: Weight) -> Weight:
    """Returns the same values in as many bytes, laid out for the kernels."""
    if isinstance(weight, IntegerWeight) and weight.group_of is not None:
        weight = _sort_by_group(weight, weight.group_of)
    return weight.with_tensors(Tensor.contiguous)


def _sort_by_group(weight: IntegerWeight, group_of: Tensor) -> IntegerWeight:
    groups = weight.scales.shape[1]
    if (group_of.bincount() * groups != weight.columns).any():  # a tensor-parallel shard has unequal groups
        return weight
    order = group_of.argsort(stable=True)
    words = torch.cat([pack(rows.codes()[:, order], weight.bits) for rows in weight.row_chunks(_SORT_CHUNK_ELEMENTS)])
    return SortedWeight(words, weight.scales, weight.bits, weight.columns, weight.zeros, order=order.int())


def operand_of(weight: Weight) -> Operand | None:
    """Returns None where no kernel takes the weight."""
    if isinstance(weight, IntegerWeight):
        return _integer_operand(weight)
    if isinstance(weight, CodebookWeight):
        return _codebook_operand(weight)
    if isinstance(weight, SuperblockWeight):
        return _superblock_operand(weight)
    if isinstance(weight, Float8Weight):
        return _operand(weight, weight.values, kind="e4m3", bits=8, group_size=weight.group_size)
    return None


def _integer_operand(weight: IntegerWeight) -> Operand | None:
    group_size = weight.columns // weight.scales.shape[1] if weight.group_of is None else 0
    lookup = weight.order if isinstance(weight, SortedWeight) else weight.group_of
    return _operand(
        weight,
        weight.words,
        kind="integers",
        bits=weight.bits,
        group_size=group_size,
        zeros=weight.zeros,
        lookup=lookup,
    )


def _codebook_operand(weight: CodebookWeight) -> Operand | None:
    is_float4 = torch.equal(weight.codebook, float4_codebook(weight.codebook.device))
    return _operand(
        weight,
        weight.words,
        kind="e2m1" if is_float4 else "table",
        bits=4,
        group_size=weight.columns // weight.scales.shape[1],
        lookup=None if is_float4 else weight.codebook,
        global_scale=1 / weight.divisor,
    )


def _superblock_operand(weight: SuperblockWeight) -> Operand | None:
    kind = "integers" if weight.codebook is None else "table"
    operand = _operand(weight, weight.words, kind=kind, bits=weight.bits, group_size=weight.group_size)
    if operand is None:
        return None
    return operand._replace(
        zeros=weight.mins,
        lookup=weight.codebook,
        super_scales=weight.super_scales,
        super_mins=weight.super_mins,
        layout=replace(operand.layout, superblock_size=weight.superblock_size, has_mins=weight.mins is not None),
    )


def _operand(
    weight: IntegerWeight | CodebookWeight | Float8Weight | SuperblockWeight,
    codes: Tensor,
    *,
    kind: str,
    bits: int,
    group_size: int,
    zeros: Tensor | None = None,
    lookup: Tensor | None = None,
    global_scale: float = 1.0,
) -> Operand | None:
    if codes[0].nbytes % torch.int32.itemsize:
        return None
    codes = codes.view(torch.int32)
    rows, columns = weight.shape
    scales = weight.scales
    layout = Layout(
        rows=rows,
        columns=columns,
        kind=kind,
        bits=bits,
        row_words=codes.shape[1],
        group_size=group_size,
        scale_kind=_BYTE_SCALES.get(scales.dtype, "float"),
        row_stride=scales.stride(0),
        group_stride=scales.stride(1),
        is_sorted=isinstance(weight, SortedWeight),
    )
    if scales.dtype in _BYTE_SCALES:
        scales = scales.view(torch.uint8)
    return Operand(
        codes, scales, zeros, lookup, super_scales=None, super_mins=None, global_scale=global_scale, layout=layout
    )
