"""The collectives between ranks. Waiting on a rank that has died is an error, and never a hang."""

import json
import threading
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from snugfit.utils.errors import RankError

_HEARTBEAT_SECONDS = 0.25
_HEARTBEAT_TIMEOUT = timedelta(seconds=20)  # a process that ends is noticed at once; this is for a lost machine
_CONNECT_TIMEOUT = timedelta(minutes=10)
_NO_TIMEOUT = timedelta(days=3650)  # workers wait for as long as the driver is idle
_POLL_INTERVAL = timedelta(seconds=0.5)  # how often a waiting rank checks whether the group is lost


class ProcessGroup:
    """Ranks are numbered one pipeline stage after another. A single rank needs no store, and exchanges nothing."""

    def __init__(self, store: Any = None, rank: int = 0, tp_size: int = 1, pp_size: int = 1) -> None:
        self.store = store
        self.rank = rank
        self.tp_size = tp_size
        self.pp_size = pp_size
        self.world_size = tp_size * pp_size
        self.pp_rank, self.tp_rank = divmod(rank, tp_size)
        self.is_lost = False
        self._device_groups: dict[str, Any] = {}  # those that carry activations
        self._closing = threading.Event()
        if store is not None:
            self._world_group = self._new_gloo_group("world", rank, self.world_size, _NO_TIMEOUT)
            heartbeat_group = self._new_gloo_group("heartbeat", rank, self.world_size, _HEARTBEAT_TIMEOUT)
            self._heartbeat_thread = threading.Thread(
                target=self._heartbeat, args=(heartbeat_group,), name="snugfit-heartbeat", daemon=True
            )
            self._heartbeat_thread.start()

    def connect(self, device: torch.device) -> None:
        """Opens the tensor-parallel and pipeline groups, whose tensors must be on `device`."""
        self.device = device
        if self.tp_size > 1:
            self._device_groups["tp"] = self._new_device_group(f"tp-{self.pp_rank}", self.tp_rank, self.tp_size)
        if self.pp_size > 1:
            # Each stage has a group of two with the next, and the last has one with the first.
            for sender in range(self.pp_size):
                name = f"pp-{sender}-{self.tp_rank}"
                receiver = (sender + 1) % self.pp_size
                if self.pp_rank == sender:
                    self._device_groups["next"] = self._new_device_group(name, rank=0, size=2)
                elif self.pp_rank == receiver:
                    self._device_groups["previous"] = self._new_device_group(name, rank=1, size=2)

    def close(self) -> None:
        """Ends the heartbeat on every rank."""
        self._closing.set()
        if self.store is not None:
            self._heartbeat_thread.join()

    def all_gather_object(self, value: Any) -> list[Any]:
        """Returns the value of every rank. Values travel as JSON."""
        return [self.broadcast_object(value, src) for src in range(self.world_size)]

    def broadcast_object(self, value: Any, src: int = 0) -> Any:
        """Returns the value of rank `src`. It travels as JSON."""
        if self.store is None:
            return value
        return json.loads(self.broadcast_bytes(json.dumps(value).encode(), src))

    def broadcast_bytes(self, data: bytes, src: int = 0) -> bytes:
        """Returns the bytes of rank `src`."""
        return self._broadcast_bytes(self._world_group, data, src, is_sender=self.rank == src, device="cpu")

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sums over the tensor-parallel ranks."""
        tensor = tensor.contiguous()
        self._wait(self._device_groups["tp"].allreduce([tensor]), tensor)
        return tensor

    def all_gather_columns(self, tensor: Tensor, shard_sizes: list[int]) -> Tensor:
        """Concatenates the tensor-parallel ranks' shards along the last dimension. Their sizes may differ."""
        padded = pad(tensor, (0, max(shard_sizes) - tensor.shape[-1]))
        gathered = [torch.empty_like(padded) for _ in shard_sizes]
        self._wait(self._device_groups["tp"].allgather([gathered], [padded]), tensor)
        shards = [shard[..., :size] for shard, size in zip(gathered, shard_sizes, strict=True)]
        return torch.cat(shards, -1)

    def broadcast_from_driver(self, tensor: Tensor) -> Tensor:
        """Gives the tensor-parallel ranks the first one's values."""
        return self._broadcast(self._device_groups["tp"], tensor.contiguous(), src=0)

    def send_to_next_stage(self, tensor: Tensor) -> None:
        self._broadcast(self._device_groups["next"], tensor.contiguous(), src=0)

    def recv_from_previous_stage(self, buffer: Tensor) -> Tensor:
        return self._broadcast(self._device_groups["previous"], buffer, src=0)

    def send_bytes_to_next_stage(self, data: bytes) -> None:
        self._broadcast_bytes(self._device_groups["next"], data, src=0, is_sender=True, device=self.device)

    def recv_bytes_from_previous_stage(self) -> bytes:
        return self._broadcast_bytes(self._device_groups["previous"], b"", src=0, is_sender=False, device=self.device)

    def _broadcast_bytes(self, group: Any, data: bytes, src: int, is_sender: bool, device: torch.device | str) -> bytes:
        size = self._broadcast(group, torch.tensor([len(data)], device=device), src)
        if is_sender:
            self._broadcast(group, torch.frombuffer(bytearray(data), dtype=torch.uint8).to(device), src)
            return data
        received = self._broadcast(group, torch.empty(int(size), dtype=torch.uint8, device=device), src)
        return received.cpu().numpy().tobytes()

    def _new_device_group(self, name: str, rank: int, size: int) -> Any:
        if self.device.type != "cuda":
            return self._new_gloo_group(name, rank, size, _NO_TIMEOUT)
        store = dist.PrefixStore(name, self.store)
        return dist.ProcessGroupNCCL(store, rank, size, _NO_TIMEOUT)  # type: ignore[arg-type]

    def _new_gloo_group(self, name: str, rank: int, size: int, timeout: timedelta) -> Any:
        store = dist.PrefixStore(name, self.store)
        group = dist.ProcessGroupGloo(store, rank, size, _CONNECT_TIMEOUT)
        group.set_timeout(timeout)
        return group

    def _broadcast(self, group: Any, tensor: Tensor, src: int) -> Tensor:
        self._wait(group.broadcast(tensor, src), tensor)
        return tensor

    def _wait(self, handle: Any, tensor: Tensor) -> None:
        """Waits for a collective on `tensor` to end, or raises RankError once the group is lost."""
        while not self.is_lost:
            was_completed = tensor.is_cpu and handle.is_completed()  # asking a GPU would end a graph's capture
            try:
                if tensor.is_cpu:
                    handle.wait(_POLL_INTERVAL)
                else:
                    handle.wait()
                return
            except RuntimeError:
                # A poll that times out raises this too. A collective that had ended cannot have timed out.
                if was_completed or not tensor.is_cpu:
                    self.is_lost = True
        raise RankError(f"Rank {self.rank} lost contact with another rank, which has died or cannot be reached.")

    def _heartbeat(self, group: Any) -> None:
        """NCCL does not notice that a rank has died, so a regular all-reduce over gloo does that for it."""
        num_closing = torch.zeros(1, device="cpu")
        try:
            while not num_closing:
                is_closing = self._closing.wait(_HEARTBEAT_SECONDS)
                num_closing.fill_(is_closing)
                group.allreduce([num_closing]).wait()
        except RuntimeError:
            self.is_lost = True
            self._abort_nccl_groups()

    def _abort_nccl_groups(self) -> None:
        if self._device_groups and self.device.type == "cuda":
            for group in list(self._device_groups.values()):
                with suppress(RuntimeError):
                    group.abort()
