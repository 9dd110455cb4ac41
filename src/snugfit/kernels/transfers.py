"""Copies between the host and a GPU that make neither wait for the other."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]  # of int64 or float64

_ALIGNMENT = 2  # elements. Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes.


class Staged:
    """An array on its way to the device."""

    tensor: Tensor  # once its upload has been sent


class Upload:
    """Gathers a step's small arrays, and sends them in one copy from pinned memory."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._staged: list[tuple[Staged, Array]] = []

    def add(self, array: Array) -> Staged:
        staged = Staged()
        self._staged.append((staged, array))
        return staged

    def add_integers(self, values: Any) -> Staged:
        return self.add(np.array(values, dtype=np.int64))

    def add_floats(self, values: Any) -> Staged:
        return self.add(np.array(values, dtype=np.float64))

    def send(self) -> None:
        """Sends what has been added since the last call."""
        if self.device.type == "cpu":
            for staged, array in self._staged:
                staged.tensor = torch.from_numpy(array)
        elif self._staged:
            self._send_packed()
        self._staged = []

    def _send_packed(self) -> None:
        sizes = []
        for _, array in self._staged:
            sizes += [array.size, -array.size % _ALIGNMENT]
        # torch keeps pinned memory from reuse until the copy from it has run.
        pinned = torch.empty(sum(sizes), dtype=torch.int64, device="cpu", pin_memory=True)
        places = np.split(pinned.numpy(), np.cumsum(sizes))[::2]
        for (_, array), place in zip(self._staged, places, strict=False):
            place[:] = array.reshape(-1).view(np.int64)

        tensors = pinned.to(self.device, non_blocking=True).split(sizes)[::2]
        for (staged, array), tensor in zip(self._staged, tensors, strict=True):
            if array.dtype == np.float64:
                tensor = tensor.view(torch.float64)
            staged.tensor = tensor.view(array.shape)


class Download:
    """A copy to the host that has been queued. Waiting for it does not wait for work that was queued later."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self._done = None
        if not tensor.is_cpu:
            self._tensor = tensor.to("cpu", non_blocking=True)
            self._done = torch.cuda.Event()
            self._done.record(torch.cuda.current_stream(tensor.device))

    def wait(self) -> list[Any]:
        if self._done:
            self._done.synchronize()
        return self._tensor.tolist()
