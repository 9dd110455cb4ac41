"""Round to nearest: quantization with no calibration data."""

import torch

from snugfit.quant.grid import Grid
from snugfit.weights import Float8Weight, IntegerWeight, Weight

_CHUNK_ELEMENTS = 2**21


def round_to_nearest(weight: Weight, grid: Grid) -> IntegerWeight:
    first, *others = (_round_rows(rows, grid) for rows in weight.row_chunks(_CHUNK_ELEMENTS))
    return first.joined(others)


def _round_rows(weight: Weight, grid: Grid) -> IntegerWeight:
    groups = weight.dequantize().unflatten(1, (-1, grid.group_size))
    scales = grid.as_stored(grid.covering_scales(groups.amin(-1), groups.amax(-1))[0])
    levels = (groups / scales[..., None]).round_().clamp_(*grid.levels)
    return IntegerWeight.from_levels(levels.flatten(1), scales.to(grid.scale_dtype), grid.bits)


def round_to_float8(weight: Weight) -> Float8Weight:
    """One scale for the whole tensor, which every engine takes. Floats lose little by sharing one."""
    values, largest = weight.dequantize(), torch.finfo(torch.float8_e4m3fn).max
    scale = (values.abs().max() / largest).clamp(min=2.0**-64)
    rounded = (values / scale).clamp_(-largest, largest).to(torch.float8_e4m3fn)
    return Float8Weight(rounded, scale.expand(len(values), 1), values.shape[1])
