"""Offloaded layers run on the host for a few tokens. For many, their weights are copied to a GPU one layer ahead."""

import math
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from snugfit.config.constants import chunk_elements
from snugfit.kernels.cpu.panels import PanelWeight
from snugfit.kernels.interface import Kernels
from snugfit.kernels.peaks import best_seconds
from snugfit.model.devices import to_device
from snugfit.weights import Weight

_TIMED_TOKENS = 32


class _PendingCopy(NamedTuple):
    layer: "PrefetchedLinear"
    weight: Future[Weight]


class Prefetcher:
    """Runs offloaded layers on a GPU, and copies the next layer's weight while one is computed."""

    def __init__(self, kernels: Kernels, device: torch.device, dtype: torch.dtype) -> None:
        self.kernels = kernels
        self.device = device
        self.dtype = dtype
        self.min_tokens = math.inf  # from this many tokens on, the GPU is faster in spite of the copy
        self.layers: list[PrefetchedLinear] = []
        self.executor = ThreadPoolExecutor(1, "snugfit-fetch")
        self.stream = torch.cuda.Stream(device)
        self.pending: _PendingCopy | None = None

    def wrap(self, layer: nn.Module, copy_ahead: bool = True) -> "PrefetchedLinear":
        """Layers must be wrapped in order of use. One that may well be skipped should not be copied ahead."""
        wrapped = PrefetchedLinear(layer, self)
        if copy_ahead:
            if self.layers:
                self.layers[-1].next_layers = [wrapped]
            self.layers.append(wrapped)
        return wrapped

    def measure_min_tokens(self, dtype: torch.dtype) -> None:
        """Times the largest layer on the GPU and on the host. Only the host's time grows with the tokens."""
        layer = max(self.layers, key=lambda layer: layer.stored.nbytes)
        x = torch.ones(_TIMED_TOKENS, layer.stored.shape[1], dtype=dtype, device="cpu")
        gpu_seconds = best_seconds(lambda: self.compute(layer, x), x.device, 0)
        host_seconds = best_seconds(lambda: layer.host_layer(x), x.device, 0)
        self.min_tokens = max(2, _TIMED_TOKENS * gpu_seconds / host_seconds)

    def compute(self, layer: "PrefetchedLinear", x: Tensor) -> Tensor:
        torch.cuda.synchronize(self.device)  # the next copy may reuse the memory of the last weight
        pending = self.pending
        self.pending = None
        weight = pending.weight.result() if pending and pending.layer is layer else self._copy_to_gpu(layer.stored)
        for next_layer in layer.next_layers:
            self.pending = _PendingCopy(next_layer, self.executor.submit(self._copy_to_gpu, next_layer.stored))

        bias = layer.host_layer.bias
        if bias is not None:
            bias = to_device(bias, self.device, self.dtype)
        output = self._multiply(to_device(x, self.device, self.dtype), weight)
        if bias is not None:
            output += bias
        return to_device(output, x.device, x.dtype)

    def _multiply(self, x: Tensor, weight: Weight) -> Tensor:
        """The CPU's panels cross the bus as they are. The GPU unpacks them for its own kernels, a chunk at a time."""
        if not isinstance(weight, PanelWeight):
            return self.kernels.linear(weight, None)(x)
        x = weight.inputs(x)
        elements = chunk_elements(on_gpu=True)
        if 8 % weight.bits:  # codes that straddle bytes are packed in 64 bits
            elements //= 2
        outputs = []
        for rows in weight.row_chunks(elements):
            outputs.append(self.kernels.linear(self.kernels.pack(rows.unpacked()), None)(x))
        return torch.cat(outputs, -1)

    def _copy_to_gpu(self, weight: Weight) -> Weight:
        """Uses a separate stream, so that it overlaps the computation. It returns once the copy has ended."""
        with torch.cuda.stream(self.stream):
            return weight.to(self.device)


class PrefetchedLinear(nn.Module):
    def __init__(self, host_layer: Any, prefetcher: Prefetcher) -> None:
        super().__init__()
        self.host_layer = host_layer
        self.prefetcher = prefetcher
        self.stored = host_layer.stored
        self.next_layers: list[PrefetchedLinear] = []  # one at most. The list keeps it from becoming a submodule.

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu or x.numel() >= self.prefetcher.min_tokens * x.shape[-1]:
            return self.prefetcher.compute(self, x)
        return self.host_layer(x)
