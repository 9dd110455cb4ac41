"""GPTQ, with each group's scale searched under error propagation.

Weights come and go as [rows, columns]. In between they are [columns, rows], with the columns in activation order.

With M = `factor.unit_cholesky`, column j is rounded from

    target[j] + sum over l < j of M[l, j] * (target[l] - quantized[l])

This is GPTQ's update, gathered when a column's turn comes rather than spread after each column is rounded.
"""

import math

import torch
from torch import Tensor

from snugfit.kernels.cpu.products import matmul
from snugfit.quantization.factor import HessianFactor
from snugfit.quantization.grid import Grid, QuantParams
from snugfit.quantization.nearest import min_max_params
from snugfit.quantization.pruning import prune_with_error_propagation
from snugfit.quantization.row_feedback import RowFactor
from snugfit.quantization.search import Search
from snugfit.utils.units import ceil_div
from snugfit.weights import DenseWeight, Weight

# Weights that are solved at a time.
CPU_ELEMENTS = 2**22
GPU_ELEMENTS = 2**27

_BLOCK_SIZE = 128  # columns between matrix products, where scales are not searched
_ROW_ALIGNMENT = 128


def solve(
    weight: Tensor, factor: HessianFactor, grid: Grid | None, sparse: bool = False, row_factor: RowFactor | None = None
) -> Weight:
    """Finds the Q on `grid` that minimizes |X (Q - weight)^T|. With no grid, Q stays in float.

    X is the layer's inputs, whose Hessian `factor` holds. With `row_factor`, the norm is that of the output Hessian.
    """
    target = weight.T.contiguous()[factor.order]
    if row_factor is None:
        return _round(target, factor, grid, sparse)

    errors = target[:, row_factor.order]  # a row is replaced by its error once it is rounded
    del target
    pieces = []
    for step in row_factor.steps:
        adjusted = matmul(errors[:, : step.start], row_factor.feedback(step)).add_(errors[:, step])
        piece = _round(adjusted, factor, grid, sparse)
        errors[:, step] -= piece.dequantize()[:, factor.order].T
        pieces.append(piece)
    return pieces[0].joined(pieces[1:]).rows(row_factor.order.argsort())


def _round(target: Tensor, factor: HessianFactor, grid: Grid | None, sparse: bool) -> Weight:
    """Prunes and quantizes `target` [columns, rows], and overwrites it."""
    if sparse:
        target = prune_with_error_propagation(target, factor.unit_cholesky, factor.importance)
    if grid is None:
        return DenseWeight(target[factor.order.argsort()].T.contiguous())
    return _quantize_columns(target, factor, grid, sparse)


def _quantize_columns(target: Tensor, factor: HessianFactor, grid: Grid, sparse: bool) -> Weight:
    """Rounds `target` [columns, rows] one block of columns after another, and overwrites it."""
    inverse_order = factor.order.argsort()
    importance = factor.importance
    in_stored_order = target[inverse_order].T
    grid = grid.fitted(in_stored_order)
    if grid.is_searched:
        block_size = grid.group_size
        min_max = None
    else:
        block_size = _BLOCK_SIZE
        min_max = min_max_params(in_stored_order, grid)  # [rows, groups]
    del in_stored_order

    levels = torch.empty_like(target)
    errors = target  # to save memory, a column is replaced by its error once it is rounded
    group_params: dict[int, QuantParams] = {}
    for group, columns in factor.groups:
        for start in range(columns.start, columns.stop, block_size):
            block = slice(start, min(start + block_size, columns.stop))

            # Propagate the errors of earlier blocks, and this block's as if its columns were rounded to zero.
            # The search takes off what they are really rounded to, which differs for each candidate scale.
            cholesky = factor.unit_cholesky[block, block].T.contiguous()  # [block, block], lower triangular
            from_earlier = factor.unit_cholesky[:start, block].T  # [block, start]
            propagated = torch.addmm(from_earlier @ errors[:start], cholesky, target[block])  # [block, rows]

            if min_max is None:
                candidates = _search_candidates(grid.of_group(group), propagated, cholesky)
            else:
                candidates = _min_max_candidates(grid, min_max, group, chosen=group_params.get(group))

            mask = (target[block] != 0).float() if sparse else None
            levels[block], params = Search(propagated, cholesky, importance[block], grid.levels, mask).best(candidates)
            errors[block] -= levels[block] * params.scales
            group_params[group] = params

    return grid.to_weight(levels[inverse_order].T, _stack_groups(group_params))


def _search_candidates(grid: Grid, propagated: Tensor, cholesky: Tensor) -> QuantParams:
    """Candidates [candidates, rows] for the range that a group has once earlier groups' errors have reached it."""
    updated = torch.linalg.solve_triangular(cholesky, propagated, upper=False, unitriangular=True)
    return grid.candidates(updated.amin(0), updated.amax(0))


def _min_max_candidates(grid: Grid, min_max: QuantParams, group: int, chosen: QuantParams | None) -> QuantParams:
    """A group's first block chooses among scales near the min-max one. Its later blocks keep what was `chosen`."""
    scales = grid.scale_variations(min_max.scales[:, group]) if chosen is None else chosen.scales[None]
    if min_max.zero_points is None:
        return QuantParams(scales)
    return QuantParams(scales, min_max.zero_points[:, group].expand_as(scales))


def _stack_groups(group_params: dict[int, QuantParams]) -> QuantParams:
    """Joins each group's parameters [rows] into [rows, groups], in the order that is stored."""
    in_order = [group_params[group] for group in sorted(group_params)]
    scales = torch.stack([params.scales for params in in_order], 1)
    zero_points = [params.zero_points for params in in_order if params.zero_points is not None]
    return QuantParams(scales, torch.stack(zero_points, 1) if zero_points else None)


def row_slices(shape: tuple[int, int], grid: Grid | None, device: torch.device, world_size: int = 1) -> list[slice]:
    """Splits a layer's rows, which are solved independently, to bound the memory and to give each rank some."""
    rows, columns = shape
    max_elements = CPU_ELEMENTS if device.type == "cpu" else GPU_ELEMENTS
    max_rows = min(max_elements // columns, ceil_div(rows, world_size))
    alignment = math.lcm(_ROW_ALIGNMENT, grid.rows_per_scale if grid else 1)
    slice_rows = max(1, ceil_div(max_rows, alignment)) * alignment
    return [slice(start, start + slice_rows) for start in range(0, rows, slice_rows)]
