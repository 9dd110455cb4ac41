"""Fake quantization of activations and of the KV cache, which rounds them as engines do."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from snugfit.quantization.floats import mxfp4_scales, nvfp4_scales
from snugfit.quantization.grid import MIN_SCALE, QuantParams, as_stored
from snugfit.quantization.levels import FLOAT4, FLOAT8, Levels

# Other text will have larger activations than the calibration text, and floats lose little by a larger scale.
_HEADROOM = 2.0


@dataclass(frozen=True)
class ActivationQuantizer:
    """Rounds a layer's inputs. Until a static scale is stored, each input's own range stands in for it."""

    levels: Levels
    strategy: str  # tensor, token, group or tensor_group, as in compressed-tensors
    group_size: int | None = None
    symmetric: bool = True
    has_power_scales: bool = False  # as in MXFP8
    stored: Mapping[str, Tensor] = field(default_factory=dict)  # static parameters by suffix, such as input_scale

    @classmethod
    def from_config(cls, arguments: dict[str, Any]) -> "ActivationQuantizer":
        """Builds one from the `input_activations` of a compressed-tensors config."""
        bits = arguments.get("num_bits", 8)
        if arguments.get("type", "int") == "int":
            levels = Levels.integers(bits)
        elif bits == 8:
            levels = FLOAT8
        else:
            levels = FLOAT4
        group_size = arguments.get("group_size")
        default_strategy = "group" if group_size else "tensor"
        strategy = arguments.get("strategy") or default_strategy
        return cls(
            levels=levels,
            strategy=strategy,
            group_size=group_size if "group" in strategy else None,
            symmetric=arguments.get("symmetric", True),
            has_power_scales=arguments.get("scale_dtype") == "torch.uint8",
        )

    def calibrated(self, peak: Tensor, dtype: torch.dtype, headroom: float = _HEADROOM) -> "ActivationQuantizer":
        """A copy with the static scale for activations of up to `headroom` times `peak`."""
        peak = peak.view(1).clamp(min=MIN_SCALE) * headroom
        if self.strategy == "tensor_group":
            return replace(self, stored={"input_global_scale": FLOAT8.high * FLOAT4.high / peak})
        return replace(self, stored={"input_scale": as_stored(peak / self._half_range, dtype)})

    def __call__(self, x: Tensor) -> Tensor:
        features = x.shape[-1]
        group_size = self.group_size or features
        padding = -features % group_size
        if padding:
            x = pad(x, (0, padding))
        groups = x.unflatten(-1, (-1, group_size))
        scales, zero_points = self._params(groups)
        rounded = self.levels.nearest(groups / scales, zero_points).mul_(scales)
        return rounded.flatten(-2)[..., :features]

    @property
    def _half_range(self) -> float:
        return (self.levels.high - self.levels.low) / 2

    def _params(self, groups: Tensor) -> QuantParams:
        if "input_scale" in self.stored:
            zero_point = None if self.symmetric else self.stored.get("input_zero_point")
            return QuantParams(self.stored["input_scale"], zero_point)

        mins = groups.amin(-1, keepdim=True)
        maxes = groups.amax(-1, keepdim=True)
        if self.strategy == "tensor":
            mins = mins.min()
            maxes = maxes.max()
        if self.symmetric:
            return QuantParams(self._symmetric_scales(torch.maximum(maxes, -mins)))

        mins = mins.clamp(max=0)
        maxes = maxes.clamp(min=0)
        scales = ((maxes - mins) / (2 * self._half_range)).clamp_(min=MIN_SCALE)
        return QuantParams(scales, (self.levels.low - mins / scales).round_())

    def _symmetric_scales(self, peaks: Tensor) -> Tensor:
        if self.strategy == "tensor_group":
            stored = self.stored or self.calibrated(peaks.max(), torch.float32).stored
            return nvfp4_scales(peaks / FLOAT4.high, stored["input_global_scale"])
        if self.levels == FLOAT4:
            return mxfp4_scales(peaks)
        if self.has_power_scales:  # the least that clips nothing
            return (peaks / FLOAT8.high).clamp_(min=MIN_SCALE).log2_().ceil_().exp2_()
        return (peaks / self._half_range).clamp_(min=MIN_SCALE)


@dataclass(frozen=True)
class KVCacheQuantizer:
    """Rounds keys and values as an FP8 KV cache does."""

    scales: tuple[Tensor, Tensor]  # of the keys, and of the values

    @classmethod
    def calibrated(cls, peaks: Tensor, dtype: torch.dtype) -> "KVCacheQuantizer":
        """`peaks` holds the largest magnitude of the keys and that of the values."""
        key_scale, value_scale = as_stored(peaks * _HEADROOM / FLOAT8.high, dtype)
        return cls((key_scale, value_scale))

    def __call__(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        key_scale, value_scale = self.scales
        return _round_to_float8(key, key_scale), _round_to_float8(value, value_scale)


def _round_to_float8(x: Tensor, scale: Tensor) -> Tensor:
    scale = scale.view(-1, 1)  # other tools may give each head its own
    return FLOAT8.nearest(x / scale).mul_(scale)
