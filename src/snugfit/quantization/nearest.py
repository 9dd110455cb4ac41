"""Round to nearest: quantization with no calibration data."""

from torch import Tensor
from torch.nn.functional import pad

from snugfit.config.constants import chunk_elements
from snugfit.quantization.grid import Grid, Scales
from snugfit.quantization.pruning import prune_smallest
from snugfit.weights import DenseWeight, Weight

_CHUNK_ELEMENTS = chunk_elements(on_gpu=False)


def round_to_nearest(weight: Weight, grid: Grid | None, sparse: bool = False) -> Weight:
    """With no grid, the weights stay in float."""
    together = grid.rows_together if grid else 1
    rows = max(1, _CHUNK_ELEMENTS // weight.shape[1] // together) * together
    chunks = (chunk.dequantize() for chunk in weight.row_chunks(rows * weight.shape[1]))
    first, *others = (_round_rows(prune_smallest(values) if sparse else values, grid) for values in chunks)
    return first.joined(others)


def covering_scales(values: Tensor, grid: Grid) -> Scales:
    groups = _grouped(values, grid)
    return grid.covering(groups.amin(-1), groups.amax(-1))


def largest_magnitude(weight: Weight) -> float:
    return max(chunk.dequantize().abs().max().item() for chunk in weight.row_chunks(_CHUNK_ELEMENTS))


def _round_rows(values: Tensor, grid: Grid | None) -> Weight:
    if grid is None:
        return DenseWeight(values)
    steps, zeros = scales = covering_scales(values, grid)
    levels = grid.levels.nearest(_grouped(values, grid) / steps[..., None], None if zeros is None else zeros[..., None])
    return grid.weight(levels.flatten(1)[:, : values.shape[1]], scales)


def _grouped(values: Tensor, grid: Grid) -> Tensor:
    """The last block of FP8 may be partial."""
    missing = -values.shape[1] % grid.group_size
    return (pad(values, (0, missing)) if missing else values).unflatten(1, (-1, grid.group_size))
