"""Round to nearest: quantization with no calibration data."""

import torch

from snugfit.quant.grid import Grid
from snugfit.weights import IntegerWeight, Weight

_CHUNK_ELEMENTS = 2**21


def round_to_nearest(weight: Weight, grid: Grid) -> IntegerWeight:
    parts = [_round_rows(rows, grid) for rows in weight.row_chunks(_CHUNK_ELEMENTS)]
    words, scales = torch.cat([part.words for part in parts]), torch.cat([part.scales for part in parts])
    return IntegerWeight(words, scales, grid.bits, weight.shape[1])


def _round_rows(weight: Weight, grid: Grid) -> IntegerWeight:
    groups = weight.dequantize().unflatten(1, (-1, grid.group_size))
    scales = grid.as_stored(grid.covering_scales(groups.amin(-1), groups.amax(-1))[0])
    levels = (groups / scales[..., None]).round_().clamp_(*grid.levels)
    return IntegerWeight.from_levels(levels.flatten(1), scales.to(grid.scale_dtype), grid.bits)
