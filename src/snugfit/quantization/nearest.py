"""Round to nearest: quantization with no calibration data."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from snugfit.config.constants import chunk_elements
from snugfit.quantization.grid import Grid, QuantParams
from snugfit.quantization.pruning import prune_by_magnitude
from snugfit.quantization.search import Search
from snugfit.weights import DenseWeight, Weight

_CHUNK_ELEMENTS = chunk_elements(on_gpu=False)
_SEARCHED_ELEMENTS = _CHUNK_ELEMENTS // 4  # a group's candidates take several times the memory of its weights


def round_to_nearest(weight: Weight, grid: Grid | None, sparse: bool = False) -> Weight:
    """Quantizes each group by itself, after pruning to 2:4 if `sparse`. With no grid, the weights stay in float."""
    columns = weight.shape[1]
    alignment = grid.rows_per_scale if grid else 1
    elements = _SEARCHED_ELEMENTS if grid and grid.is_searched_without_data else _CHUNK_ELEMENTS
    chunk_rows = max(1, elements // columns // alignment) * alignment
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
    if grid.is_searched_without_data:
        return _with_searched_scales(values, grid.fitted(values))
    params = min_max_params(values, grid)
    zero_points = None if params.zero_points is None else params.zero_points[..., None]
    levels = grid.levels.nearest(_grouped(values, grid) / params.scales[..., None], zero_points)
    return grid.to_weight(levels.flatten(1)[:, : values.shape[1]], params)


def _with_searched_scales(values: Tensor, grid: Grid) -> Weight:
    """The solver's search, on a Hessian that is the identity. So all groups can be searched at once."""
    groups = values.reshape(-1, grid.group_size).T.contiguous()  # [group size, rows * groups]
    identity = torch.eye(grid.group_size, device=values.device)
    search = Search(groups, identity, importance=identity.diagonal(), levels=grid.levels)
    levels, params = search.best(grid.candidates(groups.amin(0), groups.amax(0)))
    zero_points = None if params.zero_points is None else params.zero_points.reshape(len(values), -1)
    params = QuantParams(params.scales.reshape(len(values), -1), zero_points)
    return grid.to_weight(levels.T.reshape(values.shape), params)


def _grouped(values: Tensor, grid: Grid) -> Tensor:
    """Reshapes to [rows, groups, group_size]. The last block of FP8 may be partial, and is padded with zeros."""
    padding = -values.shape[1] % grid.group_size
    if padding:
        values = pad(values, (0, padding))
    return values.unflatten(1, (-1, grid.group_size))
