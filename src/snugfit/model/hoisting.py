"""Takes calls that need the host out of a CUDA graph. They run before each replay, which reads their results."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from snugfit.architectures.tensors import map_tensors, tensors_in


class HoistedCall(NamedTuple):
    """Its arguments must be the graph's own inputs, since they are not computed again."""

    call: Callable[[], Any]
    output: Any

    def run(self) -> None:
        for static, new in zip(tensors_in(self.output), tensors_in(self.call()), strict=True):
            static.copy_(new)


class Hoister:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._recorded: list[HoistedCall] | None = None
        self._substitutes: Iterator[HoistedCall] | None = None

    def wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return partial(self._call, function)

    @contextmanager
    def recording(self) -> Iterator[list[HoistedCall]]:
        self._recorded = []
        try:
            yield self._recorded
        finally:
            self._recorded = None

    @contextmanager
    def substituting(self, calls: list[HoistedCall]) -> Iterator[None]:
        self._substitutes = iter(calls)
        try:
            yield
        finally:
            self._substitutes = None

    def _call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._substitutes is not None:
            return next(self._substitutes).output
        output = function(*args, **kwargs)
        if self._recorded is not None:
            static = map_tensors(lambda tensor: tensor.to(self._device, copy=True), output)
            self._recorded.append(HoistedCall(partial(function, *args, **kwargs), static))
        return output
