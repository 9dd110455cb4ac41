"""What calibration is asked to do, and where its results go."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from snugfit.config.scheme import Scheme
from snugfit.quantization.activations import ActivationQuantizer
from snugfit.quantization.factor import DAMPING
from snugfit.weights import Weight


@dataclass(frozen=True)
class Task:
    """For one layer."""

    shape: tuple[int, int]
    scheme: Scheme | None  # None leaves the weights in float
    sparse: bool = False
    smoothed: bool = False
    rounding: ActivationQuantizer | None = None  # of its inputs

    @property
    def has_static_scale(self) -> bool:
        return bool(self.scheme and self.scheme.activations == "static")


@dataclass(frozen=True)
class Method:
    """For all layers."""

    solves: bool = True  # otherwise weights are rounded to nearest
    damping: float = DAMPING
    smoothing: float = 0.5  # its strength, for the layers that are smoothed
    positive_scales: bool = False
    cache_scales: bool = False


class Results(Protocol):
    """Names are those of the model's modules and parameters."""

    def weight(self, parameter: str, weight: Weight) -> None: ...
    def scale(self, name: str, scale: Tensor) -> None: ...
    def fallback(self, layer: str, what: str) -> None: ...
    def expert(self, layer: str, routed: int, borrowed: int) -> None: ...
