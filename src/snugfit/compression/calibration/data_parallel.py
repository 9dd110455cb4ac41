"""The processes that torchrun started, or this one alone. Each calibrates on its share of the text."""

import io
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from snugfit.model.devices import choose_device
from snugfit.utils.errors import InputError, SnugfitError
from snugfit.utils.machine import torchrun_size

T = TypeVar("T")
R = TypeVar("R")

_PATIENCE = timedelta(hours=24)  # others wait while the first proves. torchrun ends them if it dies.


@dataclass(frozen=True)
class DataParallelGroup:
    device: torch.device
    rank: int = 0
    world_size: int = 1

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def shard(self, items: Sequence[T]) -> list[T]:
        return list(items[self.rank :: self.world_size])

    def all_reduce(self, *tensors: Tensor) -> None:
        for tensor in tensors if self.world_size > 1 else ():
            dist.all_reduce(tensor)

    def all_reduce_max(self, tensor: Tensor) -> Tensor:
        if self.world_size > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor

    def all_gather_object(self, value: T) -> list[T]:
        if self.world_size == 1:
            return [value]
        buffer, packets = io.BytesIO(), [b""] * self.world_size
        torch.save(value, buffer)  # plain pickle cannot carry FP8 tensors
        dist.all_gather_object(packets, buffer.getvalue())
        return [torch.load(io.BytesIO(packet), weights_only=False) for packet in packets]

    def from_first(self, compute: Callable[[], T]) -> T:
        """If it fails, all raise its error, and none is left waiting."""
        try:
            value = compute() if self.is_first else None
        except Exception as error:
            self.all_gather_object(
                error if isinstance(error, SnugfitError | OSError) else SnugfitError(f"Rank 0: {error!r}")
            )
            raise
        if isinstance(value := self.all_gather_object(value)[0], Exception):
            raise value
        return value  # type: ignore[return-value]

    def map_sharded(self, work: Callable[[list[T]], list[R]], items: Sequence[T]) -> list[R]:
        """Each works on its share, and all get every result, in order."""
        shares = self.all_gather_object(work(self.shard(items)))
        return [shares[place % self.world_size][place // self.world_size] for place in range(len(items))]


@contextmanager
def join_data_parallel(device_name: str) -> Iterator[DataParallelGroup]:
    if torchrun_size() == 1:
        yield DataParallelGroup(choose_device(device_name))
        return
    device = choose_device(device_name)
    if device.type == "cuda":
        if ":" in str(device_name):
            raise InputError(f"--device {device_name}: under torchrun each rank takes its own GPU. Use --device cuda.")
        device = choose_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}")
        torch.cuda.set_device(device)
    if ours := not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
    yield DataParallelGroup(device, dist.get_rank(), dist.get_world_size())
    if ours:  # not after an error: that would wait for ranks that are waiting for this one
        dist.destroy_process_group()
