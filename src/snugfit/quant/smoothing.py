"""SmoothQuant: moves the range of a few large activation channels into the weights that read them."""

import torch
from torch import Tensor

_MOST = 2.0**12  # keeps what a divisor is folded into within float16's range


def smoothing_divisors(activation_peaks: Tensor, weight_peaks: Tensor, strength: float) -> Tensor:
    """One for each channel. Typical channels keep their size, and one that never fired is not blown up."""

    def relative(peaks: Tensor) -> Tensor:
        typical = peaks.median()
        return (peaks / typical).clamp(min=1 / 8) if typical > 0 else torch.ones_like(peaks)

    return (relative(activation_peaks) ** strength / relative(weight_peaks) ** (1 - strength)).clamp(1 / _MOST, _MOST)
