"""The form in which a quantized layer runs for the rest of calibration."""

from typing import Any

import torch
from torch import Tensor, nn

from snugfit.kernels.cpu.kernels import CpuKernels
from snugfit.model.lazy import LazyLinear
from snugfit.model.weight_view import WeightView
from snugfit.weights import CodebookWeight, IntegerWeight, SuperblockWeight, Weight


def runnable_layer(weight: Weight, bias: Tensor | None, device: torch.device) -> nn.Module:
    # The packed kernels are faster than float32, and their int8 activations are lost in the error of 4 bits or fewer.
    is_low_bit = isinstance(weight, CodebookWeight)
    if isinstance(weight, IntegerWeight | SuperblockWeight):
        is_low_bit = weight.bits <= 4
    layer: nn.Module
    if device.type == "cpu" and is_low_bit:
        layer = CpuKernels().linear(weight, bias)
        packed: Any = layer.stored
        vars(layer)["weight"] = WeightView(weight.shape, torch.float32, device, read=packed.dequantize)
    else:
        layer = LazyLinear(lambda: weight, bias, holds=False)
    rows, columns = weight.shape
    vars(layer).update(in_features=columns, out_features=rows)
    return layer
