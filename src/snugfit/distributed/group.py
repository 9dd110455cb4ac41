"""The links between ranks. Waiting on one that has died is an error, and never a hang."""

import json
import threading
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from snugfit.utils.errors import RankError

SILENCE = timedelta(seconds=20)  # a process that ends is noticed at once; this is for a machine that vanishes
_BEAT_SECONDS = 0.25
_CONNECTING, _IDLING = timedelta(minutes=10), timedelta(days=3650)
_LOOKING_UP = timedelta(seconds=0.5)


class ProcessGroup:
    """Ranks are numbered stage after stage. A rank alone needs no store, and all its exchanges do nothing."""

    def __init__(self, store: Any = None, rank: int = 0, tp_size: int = 1, pp_size: int = 1) -> None:
        self.store, self.rank, self.tp_size, self.pp_size = store, rank, tp_size, pp_size
        self.pp_rank, self.tp_rank = divmod(rank, tp_size)
        self.is_lost = False
        self._links: dict[str, Any] = {}
        self._leaving = threading.Event()
        if store is not None:
            self._everyone, pulse = (self._link(name, rank, tp_size * pp_size) for name in ("everyone", "pulse"))
            self._watch = threading.Thread(target=self._beat, args=(pulse,), name="snugfit-pulse", daemon=True)
            self._watch.start()

    def connect(self, device: torch.device) -> None:
        """Opens the links that carry activations, which pass through `device`."""
        self.device = device
        if self.tp_size > 1:
            self._links["stage"] = self._link(f"stage-{self.pp_rank}", self.tp_rank, self.tp_size, device)
        for sender in range(self.pp_size if self.pp_size > 1 else 0):
            if self.pp_rank in (sender, (sender + 1) % self.pp_size):
                link = self._link(f"hop-{sender}-{self.tp_rank}", int(self.pp_rank != sender), 2, device)
                self._links["next" if self.pp_rank == sender else "previous"] = link

    def all_gather_object(self, value: Any) -> list[Any]:
        """Every rank's, through JSON."""
        return [self.broadcast_object(value, rank) for rank in range(self.tp_size * self.pp_size)]

    def broadcast_object(self, value: Any, by: int = 0) -> Any:
        if self.store is None:
            return value
        text = bytearray(json.dumps(value).encode())
        size = self._broadcast(self._everyone, torch.tensor([len(text)], device="cpu"), by)
        text = text if self.rank == by else bytearray(int(size))
        self._broadcast(self._everyone, torch.frombuffer(text, dtype=torch.uint8), by)
        return json.loads(text)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Over the ranks of this stage."""
        self._wait(self._links["stage"].allreduce([tensor := tensor.contiguous()]), tensor)
        return tensor

    def gather_columns(self, tensor: Tensor, widths: list[int]) -> Tensor:
        """The columns that each rank of this stage has, side by side."""
        padded = torch.nn.functional.pad(tensor, (0, max(widths) - tensor.shape[-1]))
        parts = [torch.empty_like(padded) for _ in widths]
        self._wait(self._links["stage"].allgather([parts], [padded]), tensor)
        return torch.cat([part[..., :width] for part, width in zip(parts, widths, strict=True)], -1)

    def send_to_next_stage(self, tensor: Tensor) -> None:
        self._broadcast(self._links["next"], tensor.contiguous(), 0)

    def recv_from_previous_stage(self, into: Tensor) -> Tensor:
        return self._broadcast(self._links["previous"], into, 0)

    def leave(self) -> None:
        self._leaving.set()
        if self.store is not None:
            self._watch.join()

    def _link(self, name: str, rank: int, size: int, device: torch.device | None = None) -> Any:
        store = dist.PrefixStore(name, self.store)
        if device and device.type == "cuda":
            return dist.ProcessGroupNCCL(store, rank, size, _IDLING)  # type: ignore[arg-type]
        link = dist.ProcessGroupGloo(store, rank, size, _CONNECTING)
        link.set_timeout(SILENCE if name == "pulse" else _IDLING)
        return link

    def _broadcast(self, link: Any, tensor: Tensor, root: int) -> Tensor:
        self._wait(link.broadcast(tensor, root), tensor)
        return tensor

    def _wait(self, work: Any, tensor: Tensor) -> None:
        while not self.is_lost:
            had_ended = work.is_completed()
            try:
                work.wait(_LOOKING_UP) if tensor.is_cpu else work.wait()
                return
            except RuntimeError:  # it is also what waiting in vain raises
                self.is_lost |= had_ended or not tensor.is_cpu
        raise RankError(f"Rank {self.rank} lost contact with another rank, which has died or cannot be reached.")

    def _beat(self, pulse: Any) -> None:
        """NCCL does not notice a death, so gloo does that for it."""
        is_over = torch.zeros(1, device="cpu")
        try:
            while not is_over:
                is_over.fill_(self._leaving.wait(_BEAT_SECONDS))
                pulse.allreduce([is_over]).wait()
        except RuntimeError:
            self.is_lost = True
            for link in list(self._links.values()) if self._links and self.device.type == "cuda" else ():
                with suppress(RuntimeError):
                    link.abort()
