"""Rounding with error feedback, aimed at the original model's outputs."""

import math

import torch
from torch import Tensor

from snugfit.quantization.factor import HessianFactor
from snugfit.quantization.grid import Grid, Scales
from snugfit.quantization.nearest import covering_scales
from snugfit.quantization.pruning import prune_in_order
from snugfit.quantization.search import Search
from snugfit.utils.units import ceil_div
from snugfit.weights import DenseWeight, Weight

CPU_ELEMENTS, GPU_ELEMENTS = 2**22, 2**27  # weights solved at a time
_BAND = 128  # columns between matrix products, where scales are not searched


def row_slices(shape: tuple[int, int], grid: Grid | None, device: torch.device, parts: int = 1) -> list[slice]:
    """Rows are solved apart from one another. Pieces bound the memory, and ranks can share them."""
    rows, columns = shape
    together = math.lcm(_BAND, grid.rows_together if grid else 1)
    most = min((CPU_ELEMENTS if device.type == "cpu" else GPU_ELEMENTS) // columns, ceil_div(rows, parts))
    step = max(1, ceil_div(most, together)) * together
    return [slice(start, start + step) for start in range(0, rows, step)]


def solve(weight: Tensor, cross: Tensor, factor: HessianFactor, grid: Grid | None, sparse: bool = False) -> Weight:
    """Finds Q near `weight` with the least |X Q^T - T|, given cross = T^T X. With no grid, Q stays in float."""
    order = factor.order
    target = factor.divide(cross[:, order].addcmul_(weight[:, order], factor.added).T).contiguous()
    if grid and not sparse and grid.correction < 1:
        target.lerp_(weight[:, order].T, 1 - grid.correction)
    if sparse:
        target = prune_in_order(target, factor.feedback, factor.importance)
    if grid is None:
        return DenseWeight(target[order.argsort()].T.contiguous())
    return _round_in_order(target, factor, grid, sparse)


def _round_in_order(target: Tensor, factor: HessianFactor, grid: Grid, sparse: bool) -> Weight:
    """`target` is [ordered columns, rows], and is used up."""
    unorder, importance = factor.order.argsort(), factor.importance
    fixed = None if grid.is_searched else covering_scales(target[unorder].T, grid)
    levels, errors = torch.empty_like(target), target  # a column turns into its errors once it is rounded
    chosen: dict[int, Scales] = {}
    for index, group in factor.groups:
        step = _BAND if fixed else grid.group_size
        for start in range(group.start, group.stop, step):
            band = slice(start, min(start + step, group.stop))
            lower = factor.feedback[band, band].T.contiguous()
            aims = torch.addmm(factor.feedback[:start, band].T @ errors[:start], lower, target[band])
            if fixed:
                steps, zeros = fixed
                steps = chosen[index].steps[None] if index in chosen else grid.variations(steps[:, index])
                candidates = Scales(steps, None if zeros is None else zeros[:, index].expand_as(steps))
            else:
                unrounded = torch.linalg.solve_triangular(lower, aims, upper=False, unitriangular=True)
                candidates = grid.candidates(unrounded.amin(0), unrounded.amax(0))
            keep = (target[band] != 0).float() if sparse else None
            levels[band], chosen[index] = Search(aims, lower, importance[band], grid.levels, keep).best(candidates)
            errors[band] -= levels[band] * chosen[index].steps
    by_group = [chosen[index] for index in sorted(chosen)]
    zero_points = [scales.zeros for scales in by_group if scales.zeros is not None]
    steps = torch.stack([scales.steps for scales in by_group], 1)
    return grid.weight(levels[unorder].T, Scales(steps, torch.stack(zero_points, 1) if zero_points else None))
