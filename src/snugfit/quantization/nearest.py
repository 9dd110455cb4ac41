"""Round to nearest: quantization with no calibration data."""

from torch import Tensor
from torch.nn.functional import pad

from snugfit.config.constants import chunk_elements
from snugfit.quantization.grid import Grid, QuantParams
from snugfit.quantization.pruning import prune_by_magnitude
from snugfit.weights import DenseWeight, Weight

_CHUNK_ELEMENTS = chunk_elements(on_gpu=False)


def round_to_nearest(weight: Weight, grid: Grid | None, sparse: bool = False) -> Weight:
    """Quantizes with min-max scales, after pruning to 2:4 if `sparse`. With no grid, the weights stay in float."""
    columns = weight.shape[1]
    alignment = grid.rows_per_scale if grid else 1
    chunk_rows = max(1, _CHUNK_ELEMENTS // columns // alignment) * alignment
    rounded = [_round_chunk(chunk, grid, sparse) for chunk in weight.row_chunks(chunk_rows * columns)]
    return rounded[0].joined(rounded[1:])


def min_max_params(values: Tensor, grid: Grid) -> QuantParams:
    """The parameters [rows, groups] that just cover `values` [rows, columns]."""
    groups = _grouped(values, grid)
    return grid.min_max_params(groups.amin(-1), groups.amax(-1))


def largest_magnitude(weight: Weight) -> float:
    return max(chunk.dequantize().abs().max().item() for chunk in weight.row_chunks(_CHUNK_ELEMENTS))


def _round_chunk(chunk: Weight, grid: Grid | None, sparse: bool) -> Weight:
    values = chunk.dequantize()
    if sparse:
        values = prune_by_magnitude(values)
    if grid is None:
        return DenseWeight(values)
    params = min_max_params(values, grid)
    zero_points = None if params.zero_points is None else params.zero_points[..., None]
    levels = grid.levels.nearest(_grouped(values, grid) / params.scales[..., None], zero_points)
    return grid.to_weight(levels.flatten(1)[:, : values.shape[1]], params)


def _grouped(values: Tensor, grid: Grid) -> Tensor:
    """Reshapes to [rows, groups, group_size]. The last block of FP8 may be partial, and is padded with zeros."""
    padding = -values.shape[1] % grid.group_size
    if padding:
        values = pad(values, (0, padding))
    return values.unflatten(1, (-1, grid.group_size))
