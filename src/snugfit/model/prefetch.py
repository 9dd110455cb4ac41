"""Offloaded matrices are computed where they lie for a few tokens, and brought to a GPU for many."""

import math
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.kernels.interface import Kernels
from snugfit.kernels.peaks import best_seconds
from snugfit.model.devices import to_device
from snugfit.weights import Weight

_TIMED_TOKENS = 32


class Prefetcher:
    def __init__(self, kernels: Kernels, device: torch.device, dtype: torch.dtype) -> None:
        self.kernels, self.device, self.dtype = kernels, device, dtype
        self.min_tokens = math.inf  # for which fetching is faster
        self.layers: list[PrefetchedLinear] = []
        self.courier, self.stream = ThreadPoolExecutor(1, "snugfit-fetch"), torch.cuda.Stream(device)
        self.coming: tuple[PrefetchedLinear, Future[Weight]] | None = None

    def wrap(self, layer: nn.Module, is_expert: bool) -> "PrefetchedLinear":
        """Layers must come in order of use. Which experts come next is not known, so they are not sent ahead."""
        wrapped = PrefetchedLinear(layer, self)
        if not is_expert:
            if self.layers:
                self.layers[-1].following = [wrapped]
            self.layers.append(wrapped)
        return wrapped

    def time_both_ways(self, dtype: torch.dtype) -> None:
        layer = max(self.layers, key=lambda layer: layer.stored.nbytes)
        x = torch.ones(_TIMED_TOKENS, layer.stored.shape[1], dtype=dtype, device="cpu")
        fetched, here = (
            best_seconds(run, x.device, 0) for run in (lambda: self.compute(layer, x), lambda: layer.here(x))
        )
        self.min_tokens = max(2, _TIMED_TOKENS * fetched / here)

    def compute(self, layer: "PrefetchedLinear", x: Tensor) -> Tensor:
        coming, self.coming = self.coming, None
        weight = coming[1].result() if coming and coming[0] is layer else self._brought(layer.stored)
        for following in layer.following:
            self.coming = following, self.courier.submit(self._brought, following.stored)
        bias = None if layer.here.bias is None else to_device(layer.here.bias, self.device, self.dtype)
        return to_device(self.kernels.linear(weight, bias)(to_device(x, self.device, self.dtype)), x.device, x.dtype)

    def _brought(self, weight: Weight) -> Weight:
        with torch.cuda.stream(self.stream):  # beside the computation. It returns once the copy has ended.
            return weight.to(self.device)


class PrefetchedLinear(nn.Module):
    def __init__(self, here: Any, prefetcher: Prefetcher) -> None:
        super().__init__()
        self.here, self.prefetcher, self.stored = here, prefetcher, here.stored
        self.following: list[PrefetchedLinear] = []  # a list, so that it is not taken for a submodule

    def forward(self, x: Tensor) -> Tensor:
        return (
            self.prefetcher.compute(self, x) if x.numel() >= self.prefetcher.min_tokens * x.shape[-1] else self.here(x)
        )
