"""Activations and cache entries, rounded as engines round them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from snugfit.quantization.floats import mxfp4_steps, nvfp4_steps
from snugfit.quantization.grid import MIN_SCALE, as_stored
from snugfit.quantization.levels import FLOAT4, FLOAT8, Levels

_HEADROOM = 2.0  # other text will have larger activations than the calibration's, and floats lose little by it


@dataclass(frozen=True)
class ActivationQuantizer:
    """Where a static scale is not stored yet, each input's own range stands in for it."""

    levels: Levels
    strategy: str  # tensor, token, group or tensor_group, as in compressed-tensors
    group_size: int | None = None
    symmetric: bool = True
    stored: Mapping[str, Tensor] = field(default_factory=dict)  # by the ends of their names

    @classmethod
    def described_by(cls, arguments: dict[str, Any]) -> "ActivationQuantizer":
        bits, is_integer = arguments.get("num_bits", 8), arguments.get("type", "int") == "int"
        levels = Levels.integers(bits) if is_integer else FLOAT8 if bits == 8 else FLOAT4
        size = arguments.get("group_size")
        strategy = arguments.get("strategy") or ("group" if size else "tensor")
        return cls(levels, strategy, size if "group" in strategy else None, arguments.get("symmetric", True))

    def calibrated(self, peak: Tensor, dtype: torch.dtype) -> "ActivationQuantizer":
        """With the static scale for activations that reach `peak`."""
        peak = peak.view(1).clamp(min=MIN_SCALE) * (_HEADROOM if self.levels.spacing else 1.0)
        if self.strategy == "tensor_group":
            return replace(self, stored={"input_global_scale": FLOAT8.high * FLOAT4.high / peak})
        return replace(self, stored={"input_scale": as_stored(peak / self._half_span, dtype)})

    def __call__(self, x: Tensor) -> Tensor:
        width = x.shape[-1]
        size = self.group_size or width
        groups = (pad(x, (0, -width % size)) if width % size else x).unflatten(-1, (-1, size))
        steps, zeros = self._scales(groups)
        return self.levels.nearest(groups / steps, zeros).mul_(steps).flatten(-2)[..., :width]

    @property
    def _half_span(self) -> float:
        return (self.levels.high - self.levels.low) / 2

    def _scales(self, groups: Tensor) -> tuple[Tensor, Tensor | None]:
        if "input_scale" in self.stored:
            return self.stored["input_scale"], None if self.symmetric else self.stored.get("input_zero_point")
        low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
        if self.strategy == "tensor":
            low, high = low.min(), high.max()
        if not self.symmetric:
            low, high = low.clamp(max=0), high.clamp(min=0)
            steps = ((high - low) / (2 * self._half_span)).clamp_(min=MIN_SCALE)
            return steps, (self.levels.low - low / steps).round_()
        peaks = torch.maximum(high, -low)
        if self.strategy == "tensor_group":
            stored = self.stored or self.calibrated(peaks.max(), torch.float32).stored
            return nvfp4_steps(peaks / FLOAT4.high, stored["input_global_scale"]), None
        if self.levels == FLOAT4:
            return mxfp4_steps(peaks), None
        return (peaks / self._half_span).clamp_(min=MIN_SCALE), None


@dataclass(frozen=True)
class KVCacheQuantizer:
    """An FP8 cache, with one scale for the keys and one for the values."""

    scales: tuple[Tensor, Tensor]

    @classmethod
    def calibrated(cls, peaks: Tensor, dtype: torch.dtype) -> "KVCacheQuantizer":
        keys, values = as_stored(peaks * _HEADROOM / FLOAT8.high, dtype)
        return cls((keys, values))

    def __call__(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        scales = (scale.view(-1, 1) for scale in self.scales)  # other tools may give each head its own
        key, value = (FLOAT8.nearest(x / scale).mul_(scale) for x, scale in zip((key, value), scales, strict=True))
        return key, value
