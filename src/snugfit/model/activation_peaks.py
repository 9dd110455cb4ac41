"""Records the largest activation at each layer, which shows where a model overflows or how near it comes."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

FLOAT16_MAX = 65504.0


class ActivationPeaks:
    def __init__(self) -> None:
        self.by_layer: dict[str, float] = {}  # in order of use; NaN is recorded as infinity

    @contextmanager
    def watching(self, root: nn.Module, prefix: str) -> Iterator[None]:
        """Records the peaks of `root` and of its submodules, whose names start with `prefix`."""
        with ExitStack() as hooks:
            for name, module in root.named_modules(prefix=prefix):
                hooks.enter_context(module.register_forward_hook(partial(self._record, name)))
            yield

    def first_non_finite(self) -> str | None:
        for name, peak in self.by_layer.items():
            if math.isinf(peak):
                return name
        return None

    def _record(self, name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        # A layer's input counts too: the MLP's gated product is the output of no module.
        for value in (*inputs[:1], output):
            if isinstance(value, Tensor) and value.is_floating_point() and value.numel():
                low, high = value.aminmax()
                peak = high.maximum(-low).item()
                if math.isnan(peak):
                    peak = math.inf
                self.by_layer[name] = max(self.by_layer.get(name, 0.0), peak)
