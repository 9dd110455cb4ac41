"""Error propagation from row to row, so that a layer's errors fall where the model's output is least sensitive.

The loss of an error E [rows, columns] is taken as tr(G E H E^T), with the output Hessian G and the input Hessian H.
Rows are rounded in steps. Each makes up for the errors of the earlier ones through G's block Cholesky factor, as each
column does through H's.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from snugfit.utils.units import ceil_div

MAX_FEEDBACK_ROWS = 2048  # G is taken as block diagonal, so that its size grows only in step with the rows
_NUM_STEPS = 12
_DIAGONAL_RAISE = 0.1
_DAMPENING = 1e-3  # of the mean diagonal


def feedback_slices(rows: int) -> list[slice]:
    """Splits a layer's rows evenly into the diagonal blocks of G."""
    return _even_slices(rows, count=ceil_div(rows, MAX_FEEDBACK_ROWS))


@dataclass(frozen=True)
class RowFactor:
    """The dampened output Hessian in the order of rounding, as U U^T with U upper triangular."""

    order: Tensor  # [rows]
    cholesky: Tensor  # [rows, rows]: U

    @classmethod
    def of(cls, hessian: Tensor, row_variances: Tensor) -> "RowFactor | None":
        """The rows whose errors cost most go first. Returns None if the Hessian is zero or not finite."""
        order = (hessian.diagonal() * row_variances).argsort(descending=True, stable=True)
        # torch gives L L^T. Reversing the rows and columns before and after turns that into U U^T.
        backwards = order.flip(0)
        dampened = hessian[backwards[:, None], backwards]
        diagonal = dampened.diagonal()
        diagonal += _DIAGONAL_RAISE * diagonal + _DAMPENING * diagonal.mean()
        lower, failed = torch.linalg.cholesky_ex(dampened)
        if failed or not lower.isfinite().all():
            return None
        return cls(order, lower.flip(0, 1))

    @property
    def steps(self) -> list[slice]:
        return _even_slices(len(self.order), count=_NUM_STEPS)

    def feedback(self, step: slice) -> Tensor:
        """How much of each earlier row's error is added to each row of the step: [earlier rows, its rows]."""
        above = self.cholesky[: step.start, step]
        return torch.linalg.solve_triangular(self.cholesky[step, step], above, upper=True, left=False)


def _even_slices(size: int, count: int) -> list[slice]:
    length = ceil_div(size, count)
    return [slice(start, min(start + length, size)) for start in range(0, size, length)]
