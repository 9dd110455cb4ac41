"""The Hessian of a layer and its other sums over the calibration tokens, which are all that the solver needs."""

import torch
from torch import Tensor

from snugfit.kernels.cpu.products import Int16Matrix
from snugfit.quantization.cholesky import blocks_of, mirror_upper_triangle


class LayerStatistics:
    """Accumulates the Hessian X^T X of a layer's inputs X, and `cross` = T^T X for the targets T to be predicted."""

    def __init__(self, input_size: int, target_size: int, device: torch.device) -> None:
        # The Hessian is symmetric, so only its upper triangle is accumulated. That about halves the work.
        self._hessian = torch.zeros(input_size, input_size, device=device)
        self.cross = torch.zeros(target_size, input_size, device=device)
        self.tokens = 0

    @property
    def sums(self) -> tuple[Tensor, Tensor]:
        """The tensors that data-parallel ranks must all-reduce."""
        return self._hessian, self.cross

    def add(self, inputs: Tensor, targets: Tensor | None = None) -> None:
        """Adds a batch of inputs [tokens, input_size] and targets [tokens, target_size]."""
        self.tokens += len(inputs)
        int16_inputs = Int16Matrix.if_faster(inputs.T)
        if int16_inputs is not None:
            int16_inputs.add_product(self._hessian, int16_inputs)
            if targets is not None:
                int16_targets = Int16Matrix(targets.T.float(), int16_inputs.cpu)
                int16_targets.add_product(self.cross, int16_inputs)
            return
        for block in blocks_of(inputs.shape[1]):
            self._hessian[block, block.start :].addmm_(inputs[:, block].T, inputs[:, block.start :])
        if targets is not None:
            self.cross.addmm_(targets.T, inputs)

    def hessian(self) -> Tensor:
        """Mirrors the upper triangle into the lower one, and returns the Hessian itself, not a copy."""
        mirror_upper_triangle(self._hessian)
        return self._hessian

    def is_finite(self) -> bool:
        for total in self.sums:
            low, high = total.aminmax()
            if not (low.isfinite() and high.isfinite()):
                return False
        return True
