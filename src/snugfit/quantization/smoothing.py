"""SmoothQuant: moves the range of a few large activation channels into the weights that read them."""

import torch
from torch import Tensor

_MOST = 2.0**12  # keeps what a divisor is folded into within float16's range


def smoothing_divisors(activations: Tensor, weights: Tensor, strength: float) -> Tensor:
    """From the size of each channel. Typical channels keep their size, and one that never fired is not blown up."""

    def relative(sizes: Tensor) -> Tensor:
        typical = sizes.median()
        return (sizes / typical).clamp(min=1 / 8) if typical > 0 else torch.ones_like(sizes)

    return (relative(activations) ** strength / relative(weights) ** (1 - strength)).clamp(1 / _MOST, _MOST)
