"""Chooses the static scale of a layer's integer inputs by the error that it gives."""

import torch
from torch import Tensor

from snugfit.quantization.activations import ActivationQuantizer

MAX_SAMPLE_TOKENS = 256
_HEADROOMS = [2 ** (step / 4) for step in range(-4, 5)]  # the largest value that a scale holds, over the largest seen
_GROWTHS = (1.0, 1.4, 2.0)  # of the largest value, on other text
_CLIPPING_WEIGHT = 0.02  # of that value's relative error, beside the mean over the tokens
_MASSIVE = 4  # times the largest value of the sampled tokens. A model depends on such a value, so it is never clipped.


class InputSample:
    """A layer's largest input, and tokens from all over the calibration text."""

    def __init__(self, device: torch.device, keeps_tokens: bool) -> None:
        self.peak = torch.zeros((), device=device)
        self.tokens: Tensor | None = None
        self._keeps_tokens = keeps_tokens
        self._stride = 1

    def add(self, inputs: Tensor) -> None:
        peak = torch.stack(inputs.aminmax()).abs().max()
        self.peak = torch.maximum(self.peak, peak.nan_to_num(nan=torch.inf, posinf=torch.inf))
        if not self._keeps_tokens:
            return
        earlier = [] if self.tokens is None else [self.tokens]
        # Not from the start: a window's first token is unlike the others.
        self.tokens = torch.cat([*earlier, inputs[self._stride - 1 :: self._stride]])
        while len(self.tokens) > MAX_SAMPLE_TOKENS:
            self.tokens = self.tokens[1::2].clone()
            self._stride *= 2

    def errors(self, quantizer: ActivationQuantizer, dtype: torch.dtype) -> Tensor:
        """The loss under each headroom. All tokens count alike, however large they are."""
        errors = torch.zeros(len(_HEADROOMS), device=self.peak.device)
        if self.tokens is None or len(self.tokens) == 0:  # this rank gave an expert no token
            return errors
        is_massive = self.peak > _MASSIVE * self.tokens.abs().max()
        squared_sizes = self.tokens.square().sum(1).clamp(min=1e-30)
        for index, headroom in enumerate(_HEADROOMS):
            if headroom < 1 and is_massive:
                errors[index] = torch.inf
                continue
            rounded = quantizer.calibrated(self.peak, dtype, headroom)(self.tokens)
            rounding = (rounded.sub_(self.tokens).square_().sum(1) / squared_sizes).mean()
            clipping = sum(max(0.0, 1 - headroom / growth) ** 2 for growth in _GROWTHS) / len(_GROWTHS)
            errors[index] = rounding + _CLIPPING_WEIGHT * clipping
        return errors


def best_headroom(errors: Tensor) -> float:
    return _HEADROOMS[int(errors.argmin())]
