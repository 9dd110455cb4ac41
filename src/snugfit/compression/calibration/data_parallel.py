"""The processes that torchrun started, or this one alone. Each calibrates on its shard of the text."""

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

# The other ranks wait while rank 0 verifies the model. If it dies, torchrun ends them.
_TIMEOUT = timedelta(hours=24)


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
        if self.world_size > 1:
            for tensor in tensors:
                dist.all_reduce(tensor)

    def all_reduce_max(self, tensor: Tensor) -> Tensor:
        if self.world_size > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor

    def all_gather_object(self, value: T) -> list[T]:
        if self.world_size == 1:
            return [value]
        buffer = io.BytesIO()
        torch.save(value, buffer)  # plain pickle cannot carry FP8 tensors
        payloads = [b""] * self.world_size
        dist.all_gather_object(payloads, buffer.getvalue())
        return [torch.load(io.BytesIO(payload), weights_only=False) for payload in payloads]

    def run_on_first_rank(self, compute: Callable[[], T]) -> T:
        """Runs `compute` on rank 0, and gives all ranks the result. If it fails, all raise, so none is left waiting."""
        try:
            local_result = compute() if self.is_first else None
        except Exception as error:
            if isinstance(error, SnugfitError | OSError):
                self.all_gather_object(error)
            else:
                self.all_gather_object(SnugfitError(f"Rank 0: {error!r}"))
            raise
        result = self.all_gather_object(local_result)[0]
        if isinstance(result, Exception):
            raise result
        return result  # type: ignore[return-value]

    def map_sharded(self, process: Callable[[list[T]], list[R]], items: Sequence[T]) -> list[R]:
        """Each rank processes its shard of `items`, and all get every result, in the order of `items`."""
        results_by_rank = self.all_gather_object(process(self.shard(items)))
        results = []
        for index in range(len(items)):
            position, rank = divmod(index, self.world_size)
            results.append(results_by_rank[rank][position])
        return results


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
    creates_group = not dist.is_initialized()
    if creates_group:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_TIMEOUT)
    yield DataParallelGroup(device, dist.get_rank(), dist.get_world_size())
    # This is skipped after an error, when it would wait for ranks that are waiting for this one.
    if creates_group:
        dist.destroy_process_group()
