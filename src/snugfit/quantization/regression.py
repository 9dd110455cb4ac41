"""The float weight that best gives a layer's targets from the inputs that it gets in the quantized model.

Most of the error of earlier layers is noise, which a plain least-squares fit would learn by heart. So this is a ridge
regression towards the layer's own weight, and the fewer tokens there are for each column, the stronger the ridge.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch import Tensor

from snugfit.quantization.cholesky import cholesky_in_place, cholesky_solve, mirror_upper_triangle

_RIDGE = 24  # times the Hessian's diagonal, at one token a column
_MIN_RIDGE = 0.02
_DAMPENING = 0.01  # of the mean diagonal, for the columns that no token uses


@dataclass(frozen=True)
class RidgeRegression:
    factor: Tensor  # [columns, columns]: its upper triangle is the Cholesky factor of the Hessian with the ridge
    ridge: Tensor  # [columns]

    def fit(self, cross: Tensor, prior: Tensor) -> Tensor:
        """`cross` is T^T X for the targets T and the inputs X. If `prior` gives T exactly, it is the result.

        Both are [rows, columns].
        """
        return cholesky_solve(self.factor, cross.addcmul(prior, self.ridge))


@contextmanager
def ridge_regression(hessian: Tensor, tokens: int) -> Iterator[RidgeRegression | None]:
    """Borrows the Hessian's memory until the context ends. Gives None if the inputs were all zero."""
    diagonal = hessian.diagonal().clone()
    strength = max(_MIN_RIDGE, _RIDGE * len(hessian) / max(tokens, 1))
    ridge = strength * (diagonal + _DAMPENING * diagonal.mean())
    yield RidgeRegression(hessian, ridge) if cholesky_in_place(hessian, diagonal + ridge) else None
    mirror_upper_triangle(hessian.T)
    hessian.diagonal().copy_(diagonal)
