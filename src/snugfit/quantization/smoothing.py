"""SmoothQuant: moves the range of a few large activation channels into the weights that read them."""

import torch
from torch import Tensor

_MAX_DIVISOR = 2.0**12  # keeps the parameter that a divisor is folded into within float16's range


def smoothing_divisors(activation_sizes: Tensor, weight_sizes: Tensor, strength: float) -> Tensor:
    """What to divide each input channel by, given its size in the activations and in the weights."""
    divisors = _relative(activation_sizes) ** strength / _relative(weight_sizes) ** (1 - strength)
    return divisors.clamp(1 / _MAX_DIVISOR, _MAX_DIVISOR)


def _relative(sizes: Tensor) -> Tensor:
    """Sizes over their median, so that typical channels keep theirs. The floor keeps a dead one from blowing up."""
    median = sizes.median()
    if median > 0:
        return (sizes / median).clamp(min=1 / 8)
    return torch.ones_like(sizes)
