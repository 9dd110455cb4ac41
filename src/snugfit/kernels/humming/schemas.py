"""Describes a weight and its input in humming's terms."""

import torch
from humming import dtypes
from humming.device import DeviceInfo
from humming.schema import HummingInputSchema, HummingWeightSchema
from torch import Tensor

from snugfit.kernels.interface import InputFormat
from snugfit.kernels.triton.operands import Layout, Operand
from snugfit.weights.packing import pack

_FLOAT_CODES = {"e4m3": dtypes.float8e4m3, "e2m1": dtypes.float4e2m1}
_BYTE_SCALES = {"e4m3": torch.float8_e4m3fn, "e8m0": torch.float8_e8m0fnu}
_ALIGNMENT = 32  # so many codes, or zero points, fill whole words
_MIN_GROUP_SIZE = 16


def obstacle(layout: Layout, is_stacked: bool) -> str | None:
    """Why humming cannot take a weight."""
    group_size = _group_size(layout)
    if layout.kind == "table":
        return "humming has no codebooks"
    if layout.superblock_size:  # it would need rounded scales, and up to half as much memory again
        return "humming has no superblocks or mins"
    if not layout.group_size or layout.columns % (group_size or 1):
        return "humming needs groups of one size"
    if group_size and (group_size.bit_count() > 1 or group_size < _MIN_GROUP_SIZE):
        return f"humming needs groups of a power of two, from {_MIN_GROUP_SIZE}"
    if layout.rows % _ALIGNMENT or layout.columns % _ALIGNMENT:
        return f"humming needs sides that are multiples of {_ALIGNMENT}"
    if is_stacked and layout.is_sorted:
        return "humming's experts cannot each reorder their input"
    return None


def weight_schema(operand: Operand, dtype: torch.dtype) -> HummingWeightSchema:
    layout = operand.layout
    return HummingWeightSchema(
        b_dtype=_FLOAT_CODES.get(layout.kind) or dtypes.DataType.from_str(f"uint{layout.bits}"),
        bs_dtype=dtypes.DataType.from_torch_dtype(_BYTE_SCALES.get(layout.scale_kind, dtype)),
        weight_scale_group_size=_group_size(layout),
        weight_scale_2_type="tensor" if layout.scale_kind == "e4m3" else None,
        has_zero_point=operand.zeros is not None,
    )


def weight_tensors(operand: Operand, dtype: torch.dtype) -> dict[str, Tensor]:
    """The tensors of `weight_schema`. The codes are packed alike already."""
    layout = operand.layout
    tensors = {"weight": operand.codes}
    if layout.scale_kind == "float":
        tensors["weight_scale"] = (operand.scales.float() * operand.global_scale).to(dtype)
    else:
        tensors["weight_scale"] = operand.scales.view(_BYTE_SCALES[layout.scale_kind])
    if layout.scale_kind == "e4m3":
        tensors["weight_scale_2"] = operand.codes.new_full((1,), operand.global_scale, dtype=torch.float32)
    if operand.zeros is not None:
        tensors["zero_point"] = pack(operand.zeros.T.contiguous(), layout.bits).T.contiguous()
    return tensors


def input_schema(
    inputs: InputFormat, weight: HummingWeightSchema, dtype: torch.dtype, device: torch.device, is_stacked: bool
) -> HummingInputSchema | None:
    """Inputs of 8 bits, scaled as they come. None if this GPU cannot multiply those with the weight."""
    if inputs.is_float and is_stacked and 100 <= DeviceInfo(device).sm_version < 120:
        return None  # humming can choose invalid tiles there, so vLLM avoids it too
    if weight.bs_dtype.num_bits == 8:
        return None  # humming would round the weight's scales again
    a_dtype = dtypes.float8e4m3 if inputs.is_float else dtypes.int8
    schema = HummingInputSchema(a_dtype=a_dtype, input_scale_group_size=inputs.group_size or 0)
    return schema if weight.is_compatible_with(schema, dtype) else None


def _group_size(layout: Layout) -> int:
    """It is 0 for a whole row."""
    return layout.group_size if layout.group_size < layout.columns else 0
