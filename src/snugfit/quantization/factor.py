"""Puts a layer's Hessian in activation order, dampens it and takes its Cholesky factor.

All of it happens in place, because the Hessian of a 70B model's widest layer takes 3 GB.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from snugfit.kernels.cpu.products import matmul

DEFAULT_DAMPENING = 0.01  # the fraction of the mean diagonal that is added to the diagonal
_DIAGONAL_RAISE = 0.02  # the dampened diagonal then grows by this fraction of itself
_BLOCK_SIZE = 256  # rows or columns of the Hessian that are handled at a time


class ColumnGroup(NamedTuple):
    """The columns that share a scale."""

    number: int  # among the groups as they are stored
    columns: slice  # where they lie in activation order


@dataclass(frozen=True)
class HessianFactor:
    """The dampened Hessian in activation order, as H + diag(added_diagonal) = U U^T with U upper triangular.

    GPTQ's Cholesky factor of the inverse Hessian is the inverse of U. Working with U needs no inversion.
    """

    order: Tensor  # [columns]: the permutation into activation order
    groups: list[ColumnGroup]  # in activation order
    unit_cholesky: Tensor  # [columns, columns]: U, with each column divided by its diagonal entry
    cholesky_diagonal: Tensor  # [columns]: the diagonal of U
    added_diagonal: Tensor  # [columns]
    dampening: float  # the fraction that was used, which may exceed the one asked for

    @property
    def importance(self) -> Tensor:
        """How much each column's squared rounding error adds to the loss, relative to the largest: [columns]."""
        return (self.cholesky_diagonal / self.cholesky_diagonal.max()).square()

    def solve(self, right_side: Tensor) -> Tensor:
        """Multiplies `right_side` [columns, rows] by the inverse of the dampened Hessian."""
        solution = right_side.clone(memory_format=torch.contiguous_format)
        blocks = [slice(start, start + _BLOCK_SIZE) for start in range(0, len(solution), _BLOCK_SIZE)]
        # By blocks, nearly all the work is in matrix products, which are faster than torch's triangular solves.
        for block in reversed(blocks):
            solution[block] -= matmul(self.unit_cholesky[block, block.stop :], solution[block.stop :])
            corner = self.unit_cholesky[block, block]
            solution[block] = torch.linalg.solve_triangular(corner, solution[block], upper=True, unitriangular=True)
        solution /= self.cholesky_diagonal.square()[:, None]
        for block in blocks:
            solution[block] -= matmul(self.unit_cholesky[: block.start, block].T, solution[: block.start])
            corner = self.unit_cholesky[block, block].T
            solution[block] = torch.linalg.solve_triangular(corner, solution[block], upper=False, unitriangular=True)
        return solution


def factorize(
    hessian: Tensor,
    tokens: int,
    group_size: int,
    run_length: int = 1,
    dampening: float = DEFAULT_DAMPENING,
    shrinkage: float = 0.0,
) -> HessianFactor | None:
    """Overwrites `hessian` with its factor. Returns None if no dampening makes it positive definite.

    Activation order keeps each run of `run_length` adjacent columns together, as 2:4 sparsity needs.
    With `shrinkage`, the diagonal is raised further where there are few tokens a column: correlations are then noisy.
    """
    order, groups = _activation_order(hessian.diagonal(), group_size, run_length)
    _permute_in_place(hessian, order)
    diagonal = hessian.diagonal().clone()

    # Fewer tokens than columns leave directions that the data says nothing about.
    columns_per_token = len(hessian) / max(tokens, 1)
    dampening *= max(1.0, columns_per_token)
    diagonal_raise = max(_DIAGONAL_RAISE, shrinkage * min(columns_per_token, 1.0))
    for attempt in (dampening, dampening * 10, dampening * 100):
        added_diagonal = (1 + diagonal_raise) * attempt * diagonal.mean() + diagonal_raise * diagonal
        if _cholesky_in_place(hessian, diagonal + added_diagonal):
            cholesky_diagonal = hessian.diagonal().clone()
            return HessianFactor(
                order=order,
                groups=groups,
                unit_cholesky=hessian.triu_().div_(cholesky_diagonal),
                cholesky_diagonal=cholesky_diagonal,
                added_diagonal=added_diagonal,
                dampening=attempt,
            )
    return None


def _activation_order(diagonal: Tensor, group_size: int, run_length: int) -> tuple[Tensor, list[ColumnGroup]]:
    """Orders columns by falling Hessian diagonal, so that the strongest have the most left to absorb their error.

    Whole groups are sorted, and then the columns inside each. So the checkpoint needs no g_idx.
    """
    columns = len(diagonal)
    group_means = torch.stack([group.mean() for group in diagonal.split(group_size)])
    group_order = group_means.argsort(descending=True, stable=True)
    group_ranks = group_order.argsort()

    run_means = diagonal.view(-1, run_length).mean(1).repeat_interleave(run_length)
    order = run_means.argsort(descending=True, stable=True)
    # A stable sort by group keeps that order inside each group.
    order = order[group_ranks[order // group_size].argsort(stable=True)]

    groups = []
    start = 0
    for number in group_order.tolist():
        size = min(group_size, columns - number * group_size)  # the last group may be partial
        groups.append(ColumnGroup(number, slice(start, start + size)))
        start += size
    return order, groups


def _permute_in_place(hessian: Tensor, order: Tensor) -> None:
    """Gives hessian[order][:, order] without a second matrix."""
    blocks = [slice(start, start + _BLOCK_SIZE) for start in range(0, len(hessian), _BLOCK_SIZE)]
    for block in blocks:
        hessian[block] = hessian[block].index_select(1, order)
    for block in blocks:
        hessian[:, block] = hessian[:, block].index_select(0, order)


def _cholesky_in_place(matrix: Tensor, diagonal: Tensor) -> bool:
    """Writes U into the upper triangle, where U U^T is `matrix` with this diagonal. Returns whether that worked.

    The values are read from below the diagonal, and stay there for an attempt with more dampening.
    """
    for start in reversed(range(0, len(matrix), _BLOCK_SIZE)):
        end = min(start + _BLOCK_SIZE, len(matrix))
        block = slice(start, end)

        # The panel [end, block] is these columns down to the diagonal, less what U's later columns account for.
        below_diagonal = matrix[block, block].tril(-1)
        diagonal_block = below_diagonal + below_diagonal.T + diagonal[block].diag()
        above_block = matrix[block, :start].T  # by symmetry, from the lower triangle
        panel = torch.cat([above_block, diagonal_block])
        later_columns = matrix[:end, end:]
        panel.addmm_(later_columns, later_columns[block].T, alpha=-1)

        # torch gives L L^T. Reversing the rows and columns before and after turns that into U U^T.
        lower, failed = torch.linalg.cholesky_ex(panel[block].flip(0, 1))
        if failed:
            return False
        upper = lower.flip(0, 1)
        matrix[:start, block] = torch.linalg.solve_triangular(upper.T, panel[:start], upper=False, left=False)
        matrix[block, block] = upper + below_diagonal
    return True
