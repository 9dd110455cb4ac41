"""Sums over calibration tokens, from which a layer is solved."""

import torch
from torch import Tensor

from snugfit.kernels.cpu.products import Rounded

_BAND = 256


class Statistics:
    """The Gram matrix X^T X of a layer's inputs, and T^T X for the targets T that they should predict."""

    def __init__(self, inputs: int, targets: int, device: torch.device) -> None:
        self._gram = torch.zeros(inputs, inputs, device=device)
        self.cross = torch.zeros(targets, inputs, device=device)
        self.tokens = 0

    @property
    def totals(self) -> tuple[Tensor, Tensor]:
        """What ranks add up."""
        return self._gram, self.cross

    def add(self, inputs: Tensor, targets: Tensor) -> None:
        self.tokens += len(inputs)
        if rounded := Rounded.if_faster(inputs.T):
            rounded.add_product(self._gram, rounded)
            Rounded(targets.T.float(), rounded.cpu).add_product(self.cross, rounded)
            return
        # The Gram matrix is symmetric, so bands of its upper triangle do about half the work.
        for start in range(0, inputs.shape[1], _BAND):
            band = slice(start, start + _BAND)
            self._gram[band, start:].addmm_(inputs[:, band].T, inputs[:, start:])
        self.cross.addmm_(targets.T, inputs)

    def gram(self) -> Tensor:
        for start in range(0, len(self._gram), _BAND):
            band = slice(start, start + _BAND)
            self._gram[band, band] = self._gram[band, band].triu() + self._gram[band, band].triu(1).T
            self._gram[band.stop :, band] = self._gram[band, band.stop :].clone().T
        return self._gram

    def is_finite(self) -> bool:
        return all(end.isfinite() for total in self.totals for end in total.aminmax())
