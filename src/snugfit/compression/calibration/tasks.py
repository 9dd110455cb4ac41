"""What calibration is asked to do, and where its results go."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from snugfit.config.scheme import Scheme
from snugfit.quantization.activations import ActivationQuantizer
from snugfit.quantization.factor import DEFAULT_DAMPENING
from snugfit.weights import Weight


@dataclass(frozen=True)
class Task:
    """What is to be done to one layer."""

    shape: tuple[int, int]
    scheme: Scheme | None  # None leaves the weights in float
    sparse: bool = False
    smoothed: bool = False
    input_quantizer: ActivationQuantizer | None = None  # how engines will quantize its inputs

    @property
    def has_static_scale(self) -> bool:
        return self.scheme is not None and self.scheme.activations == "static"

    @property
    def has_static_integer_scale(self) -> bool:
        """Such a scale is chosen by its error on a sample of the inputs."""
        return self.has_static_scale and self.input_quantizer is not None and not self.input_quantizer.levels.is_float


@dataclass(frozen=True)
class Method:
    """The options that apply to all layers."""

    uses_gptq: bool = True  # with GPTQ; otherwise weights are rounded to nearest
    high_effort: bool = False  # with output Hessians, and the model's own samples beside the user's
    dampening: float = DEFAULT_DAMPENING
    smoothing: float = 0.5  # SmoothQuant's strength, for the layers that are smoothed
    positive_scales: bool = False
    kv_cache_scales: bool = False  # whether to calibrate scales for an FP8 KV cache


class Results(Protocol):
    """Receives each result as soon as it is known. Names are those of the model's modules and parameters."""

    def weight(self, parameter: str, weight: Weight) -> None: ...
    def scale(self, name: str, scale: Tensor) -> None: ...
    def fallback(self, layer: str, what: str) -> None: ...
    def expert(self, layer: str, routed: int, borrowed: int) -> None: ...
