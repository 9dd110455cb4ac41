"""Sums over calibration tokens, from which a layer is solved."""

import torch
from torch import Tensor

from snugfit.kernels.cpu.products import Int16Matrix

_BAND = 256


class LayerStatistics:
    """The Gram matrix X^T X of a layer's inputs, and T^T X for the targets T that they should predict."""

    def __init__(self, inputs: int, targets: int, device: torch.device) -> None:
        self._hessian = torch.zeros(inputs, inputs, device=device)
        self.cross = torch.zeros(targets, inputs, device=device)
        self.tokens = 0

    @property
    def totals(self) -> tuple[Tensor, Tensor]:
        """What ranks add up."""
        return self._hessian, self.cross

    def add(self, inputs: Tensor, targets: Tensor) -> None:
        self.tokens += len(inputs)
        if rounded := Int16Matrix.if_faster(inputs.T):
            rounded.add_product(self._hessian, rounded)
            Int16Matrix(targets.T.float(), rounded.cpu).add_product(self.cross, rounded)
            return
        # The Gram matrix is symmetric, so bands of its upper triangle do about half the work.
        for start in range(0, inputs.shape[1], _BAND):
            band = slice(start, start + _BAND)
            self._hessian[band, start:].addmm_(inputs[:, band].T, inputs[:, start:])
        self.cross.addmm_(targets.T, inputs)

    def hessian(self) -> Tensor:
        for start in range(0, len(self._hessian), _BAND):
            band = slice(start, start + _BAND)
            self._hessian[band, band] = self._hessian[band, band].triu() + self._hessian[band, band].triu(1).T
            self._hessian[band.stop :, band] = self._hessian[band, band.stop :].clone().T
        return self._hessian

    def is_finite(self) -> bool:
        return all(end.isfinite() for total in self.totals for end in total.aminmax())
