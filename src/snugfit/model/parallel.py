"""Layers that are sharded over the tensor-parallel ranks, and the collectives that join their outputs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from snugfit.distributed.group import ProcessGroup
from snugfit.model.devices import to_device


@dataclass
class Collectives:
    """They work on the group's device and in one dtype, since another rank may have offloaded the same layer."""

    group: ProcessGroup
    gpu_dtype: torch.dtype
    cpu_dtype: torch.dtype
    _sums: bool = True

    @contextmanager
    def without_sums(self) -> Iterator[None]:
        """`all_reduce` gives this rank's part, and so waits for no rank that may have failed to load."""
        self._sums = False
        try:
            yield
        finally:
            self._sums = True

    def all_reduce(self, tensor: Tensor) -> Tensor:
        if not self._sums:
            return tensor
        return to_device(self.group.all_reduce(self._on_group(tensor)), tensor.device, tensor.dtype)

    def all_gather(self, tensor: Tensor, shard_sizes: list[int]) -> Tensor:
        gathered = self.group.all_gather_columns(self._on_group(tensor), shard_sizes)
        return to_device(gathered, tensor.device, tensor.dtype)

    def _on_group(self, tensor: Tensor) -> Tensor:
        device = self.group.device
        return to_device(tensor, device, self.cpu_dtype if device.type == "cpu" else self.gpu_dtype)


class GatheredLinear(nn.Module):
    """Each rank computes some of the outputs, and all get all of them."""

    def __init__(self, layer: nn.Module, collectives: Collectives, shard_sizes: list[int]) -> None:
        super().__init__()
        self.layer = layer
        self.collectives = collectives
        self.shard_sizes = shard_sizes

    def forward(self, x: Tensor) -> Tensor:
        return self.collectives.all_gather(self.layer(x), self.shard_sizes)


class RowParallelLinear(nn.Module):
    """Each rank takes some of the inputs, and the outputs are summed."""

    def __init__(self, layer: nn.Module, collectives: Collectives, columns: range | None) -> None:
        super().__init__()
        self.layer = layer
        self.collectives = collectives
        self.columns = columns  # to take from the input, unless that is sharded already

    def forward(self, x: Tensor) -> Tensor:
        if self.columns is not None:
            x = x[..., self.columns.start : self.columns.stop]
        return self.collectives.all_reduce(self.layer(x))
