"""torch's `linear`, through oneDNN where that is faster. torch's own choice, MKL, leaves AVX-512 unused on AMD."""

from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import linear

_MIN_MULTIPLICATIONS = 2**26  # oneDNN compiles code for each shape, which a smaller product does not repay


def exact_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    is_float32 = x.dtype == weight.dtype == torch.float32
    is_large = x.numel() * len(weight) >= _MIN_MULTIPLICATIONS
    has_gradient = x.requires_grad or weight.requires_grad
    if x.is_cpu and is_float32 and is_large and not has_gradient and _has_onednn_avx512():
        if not weight.T.is_contiguous():  # with gaps between rows, oneDNN takes a loop that is 1,000 times slower
            weight = weight.contiguous()
        return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")
    return linear(x, weight, bias)


@cache
def _has_onednn_avx512() -> bool:
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
