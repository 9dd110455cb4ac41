"""A layer's Gram matrix, ordered, damped and factored in its own memory: it is 3 GB for a 70B model."""

from dataclasses import dataclass

import torch
from torch import Tensor

DAMPING = 0.01
_DIAGONAL_RAISE = 0.02
_BAND = 256


@dataclass(frozen=True)
class HessianFactor:
    """With columns taken in `order`, H + diag(added) = feedback diag(pivots)^2 feedback^T."""

    order: Tensor
    groups: list[tuple[int, slice]]  # each group's number, and its place in the order
    feedback: Tensor  # unit upper triangular
    pivots: Tensor
    added: Tensor
    damping: float

    @property
    def importance(self) -> Tensor:
        return (self.pivots / self.pivots.max()).square()

    def divide(self, right: Tensor) -> Tensor:
        """The damped matrix's inverse times `right`."""
        half = torch.linalg.solve_triangular(self.feedback, right, upper=True, unitriangular=True)
        half /= self.pivots.square()[:, None]
        return torch.linalg.solve_triangular(self.feedback.T, half, upper=False, unitriangular=True)


def factorize(
    hessian: Tensor, tokens: int, group_size: int, unit: int = 1, damping: float = DAMPING
) -> HessianFactor | None:
    """Uses `gram` up. Runs of `unit` columns stay together. None if no damping makes it positive definite."""
    order, groups = _column_order(hessian.diagonal(), group_size, unit)
    for start in range(0, len(hessian), _BAND):
        hessian[start : start + _BAND] = hessian[start : start + _BAND].index_select(1, order)
    for start in range(0, len(hessian), _BAND):
        hessian[:, start : start + _BAND] = hessian[:, start : start + _BAND].index_select(0, order)
    energy = hessian.diagonal().clone()
    # Fewer tokens than columns leave directions that the data says nothing about.
    damping *= max(1.0, len(hessian) / max(tokens, 1))
    for attempt in (damping, damping * 10, damping * 100):
        added = (1 + _DIAGONAL_RAISE) * attempt * energy.mean() + _DIAGONAL_RAISE * energy
        if _factor_in_place(hessian, energy + added):
            pivots = hessian.diagonal().clone()
            return HessianFactor(order, groups, hessian.triu_().div_(pivots), pivots, added, attempt)
    return None


def _column_order(energy: Tensor, group_size: int, unit: int) -> tuple[Tensor, list[tuple[int, slice]]]:
    """The strongest columns first, while others remain to absorb their error. Groups stay whole: no g_idx is needed."""
    group = torch.arange(len(energy), device=energy.device) // group_size
    means = torch.stack([part.mean() for part in energy.split(group_size)])
    ranking = means.argsort(descending=True, stable=True)
    order = energy.view(-1, unit).mean(1).repeat_interleave(unit).argsort(descending=True, stable=True)
    order = order[ranking.argsort()[group[order]].argsort(stable=True)]
    groups, start = [], 0
    for index in ranking.tolist():
        size = min(group_size, len(energy) - index * group_size)
        groups.append((index, slice(start, start + size)))
        start += size
    return order, groups


def _factor_in_place(matrix: Tensor, diagonal: Tensor) -> bool:
    """Writes U with U U^T = the matrix into the upper triangle. The lower one is kept, for another attempt."""
    for start in reversed(range(0, len(matrix), _BAND)):
        end = min(start + _BAND, len(matrix))
        band, done = slice(start, end), matrix[:end, end:]
        below = matrix[band, band].tril(-1)
        panel = torch.cat([matrix[band, :start].T, below + below.T + diagonal[band].diag()])
        panel.addmm_(done, done[band].T, alpha=-1)
        lower, failed = torch.linalg.cholesky_ex(panel[band].flip(0, 1))
        if failed:
            return False
        upper = lower.flip(0, 1)
        matrix[:start, band] = torch.linalg.solve_triangular(upper.T, panel[:start], upper=False, left=False)
        matrix[band, band] = upper + below
    return True
