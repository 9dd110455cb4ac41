"""Runs the routed experts of a block on a GPU, when some or all of them lie on the host."""

import copy
from typing import Any

import torch
from torch import Tensor

from snugfit.architectures.experts import Experts
from snugfit.kernels.interface import RunExperts
from snugfit.model.devices import to_device
from snugfit.model.prefetch import Prefetcher

_HOST = torch.device("cpu")


class SplitExperts:
    """With few tokens for each expert, the CPU computes its experts while the GPU computes the others.

    With many, the host's experts are streamed to the GPU, one matrix ahead of the one in use.
    """

    def __init__(
        self, on_gpu: Experts, on_host: Experts, host_dtype: torch.dtype, prefetcher: Prefetcher | None
    ) -> None:
        self.run_on_gpu: RunExperts | None = None
        if any(expert is not None for expert in on_gpu):
            self.run_on_gpu = on_gpu.fused or on_gpu.one_by_one
        self.on_host = on_host
        self.run_on_host = on_host.fused or on_host.one_by_one
        self.host_dtype = host_dtype
        self.prefetcher = prefetcher
        self.streamed = _streamed(on_gpu, on_host, prefetcher) if prefetcher else None

    def __call__(self, hidden: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        inputs = (hidden, topk_ids, topk_weights)
        tokens_per_expert = topk_ids.numel() / len(self.on_host)
        if self.prefetcher and self.streamed and tokens_per_expert >= self.prefetcher.min_tokens:
            output = self.streamed.one_by_one(*inputs)
            return output + self.run_on_gpu(*inputs) if self.run_on_gpu else output

        # The download waits for the GPU, so it comes before the GPU's share is launched.
        host_inputs = to_device(inputs, _HOST, self.host_dtype)
        gpu_output = self.run_on_gpu(*inputs) if self.run_on_gpu else None
        output = to_device(self.run_on_host(*host_inputs), hidden.device, hidden.dtype)
        return output if gpu_output is None else output + gpu_output


def can_stream(on_host: Experts) -> bool:
    """Whether each layer is one matrix, and no more."""
    layers = [layer for expert in on_host if expert is not None for layer in expert.children()]
    return all(hasattr(layer, "stored") for layer in layers)


def _streamed(on_gpu: Experts, on_host: Experts, prefetcher: Prefetcher) -> Experts:
    """The host's experts, with the gate and the norm that lie on the GPU. No weight is copied."""
    streamed = _shallow_copy(on_gpu)
    for index, host_expert in enumerate(on_host):
        expert = None
        if host_expert is not None:
            expert = _shallow_copy(host_expert)
            expert.activate = on_gpu.activate
            for name, layer in host_expert.named_children():
                expert.register_module(name, prefetcher.wrap(layer))
        streamed.register_module(str(index), expert)
    return streamed


def _shallow_copy(module: Any) -> Any:
    """A copy whose children can be replaced."""
    copied = copy.copy(module)
    copied._modules = dict(module._modules)
    return copied
