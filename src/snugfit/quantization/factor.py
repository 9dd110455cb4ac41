"""Puts a layer's Hessian in activation order, dampens it and takes its Cholesky factor, all in place."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from snugfit.quantization.cholesky import blocks_of, cholesky_in_place

DEFAULT_DAMPENING = 0.01  # the fraction of the mean diagonal that is added to the diagonal
# The dampened diagonal then grows by a fraction of itself. With few tokens a column, correlations are noisy.
_MIN_SHRINKAGE = 0.02
_MAX_SHRINKAGE = 0.8  # at one token a column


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


def factorize(
    hessian: Tensor,
    tokens: int,
    group_size: int,
    run_length: int = 1,
    dampening: float = DEFAULT_DAMPENING,
) -> HessianFactor | None:
    """Overwrites `hessian` with its factor. Returns None if no dampening makes it positive definite.

    Activation order keeps each run of `run_length` adjacent columns together, as 2:4 sparsity needs.
    """
    order, groups = _activation_order(hessian.diagonal(), group_size, run_length)
    _permute_in_place(hessian, order)
    diagonal = hessian.diagonal().clone()

    # Fewer tokens than columns leave directions that the data says nothing about.
    columns_per_token = len(hessian) / max(tokens, 1)
    dampening *= max(1.0, columns_per_token)
    shrinkage = max(_MIN_SHRINKAGE, _MAX_SHRINKAGE * min(columns_per_token, 1.0))
    for attempt in (dampening, dampening * 10, dampening * 100):
        added_diagonal = (1 + shrinkage) * attempt * diagonal.mean() + shrinkage * diagonal
        if cholesky_in_place(hessian, diagonal + added_diagonal):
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
    blocks = blocks_of(len(hessian))
    for block in blocks:
        hessian[block] = hessian[block].index_select(1, order)
    for block in blocks:
        hessian[:, block] = hessian[:, block].index_select(0, order)
