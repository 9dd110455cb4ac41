"""Rounding with error feedback, aimed at the original model's outputs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from snugfit.quant.grid import Grid
from snugfit.quant.nearest import round_to_nearest
from snugfit.quant.search import round_group
from snugfit.weights import DenseWeight, IntegerWeight

DAMPING = 0.01
_DIAGONAL_RAISE = 1.02


@dataclass(frozen=True)
class Solution:
    weight: IntegerWeight
    fallback: str | None = None  # what was done in place of the usual


def solve(weight: Tensor, gram: Tensor, cross: Tensor, tokens: int, grid: Grid) -> Solution:
    """Finds Q on the grid with the least |X Q^T - T|, given gram = X^T X and cross = T^T X."""
    order = _column_order(gram.diagonal(), grid.group_size)
    # Fewer tokens than columns leave directions that the data says nothing about.
    damping = DAMPING * max(1.0, len(gram) / max(tokens, 1))
    for attempt in (damping, damping * 10, damping * 100):
        factor = _factor(gram, order, attempt)
        if factor is None:
            continue
        target = weight[:, order].T + _solve_with(factor, (cross - weight @ gram)[:, order].T)
        if target.isfinite().all():
            fallback = None if attempt == DAMPING else f"damping raised to {attempt:.3g}"
            return Solution(_round_in_order(target.contiguous(), factor, order, grid), fallback)
    return Solution(round_to_nearest(DenseWeight(weight), grid), "rounded to nearest: its inputs gave nothing to solve")


def _column_order(energy: Tensor, group_size: int) -> Tensor:
    """The strongest columns first, while others remain to absorb their error. Groups stay whole: no g_idx is needed."""
    groups = energy.view(-1, group_size)
    starts = torch.arange(0, len(energy), group_size, device=energy.device)
    inside = groups.argsort(dim=1, descending=True, stable=True) + starts[:, None]
    return inside[groups.mean(1).argsort(descending=True, stable=True)].flatten()


def _factor(gram: Tensor, order: Tensor, damping: float) -> Tensor | None:
    """Upper triangular U with U U^T = the damped and ordered Gram matrix."""
    backwards = order.flip(0)
    damped = gram.index_select(0, backwards).index_select(1, backwards)
    damped.diagonal().add_(damping * gram.diagonal().mean()).mul_(_DIAGONAL_RAISE)
    lower, failed = torch.linalg.cholesky_ex(damped)
    del damped  # each of these is 3 GB for a 70B model
    return None if failed else lower.flip(0, 1)


def _solve_with(factor: Tensor, right: Tensor) -> Tensor:
    half = torch.linalg.solve_triangular(factor, right, upper=True)
    return torch.linalg.solve_triangular(factor.T, half, upper=False)


def _round_in_order(target: Tensor, factor: Tensor, order: Tensor, grid: Grid) -> IntegerWeight:
    """`target` is [ordered columns, rows]. It and `factor` are used up."""
    pivots = factor.diagonal().clone()
    feedback, importance = factor.div_(pivots), (pivots / pivots.max()).square()
    columns, rows = target.shape
    levels = torch.empty_like(target)
    scales = target.new_empty(columns // grid.group_size, rows)
    errors = target  # a group's rows turn into its errors once it is rounded
    for index, start in enumerate(range(0, columns, grid.group_size)):
        group = slice(start, start + grid.group_size)
        carried = feedback[:start, group].T @ errors[:start]
        levels[group], scales[index] = round_group(
            target[group], carried, feedback[group, group], importance[group], grid
        )
        errors[group] -= levels[group] * scales[index]
    group_order = order[:: grid.group_size] // grid.group_size
    return IntegerWeight.from_levels(
        levels[order.argsort()].T, scales[group_order.argsort()].T.to(grid.scale_dtype), grid.bits
    )
