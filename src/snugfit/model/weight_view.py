"""What model code finds as a layer's `weight`, where the real one is packed, sharded or on disk."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True, eq=False)
class WeightView:
    """Its shape, dtype and device cost nothing, and nor does looking rows up. Any other use reads the whole matrix."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    read: Callable[[], Tensor]
    look_up: Callable[[Tensor], Tensor] | None = None
    multiply: Callable[[Tensor], Tensor] | None = None  # the linear layer, with its bias

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is functional.embedding and args[1].look_up:
            return args[1].look_up(args[0])
        if function is functional.linear and args[1].multiply:
            return args[1].multiply(args[0])
        return function(*map(_read, args), **{key: _read(value) for key, value in (kwargs or {}).items()})

    def size(self, dim: int | None = None) -> Any:
        return torch.Size(self.shape) if dim is None else self.shape[dim]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.read(), name)

    def __getitem__(self, index: Any) -> Tensor:
        return self.read()[index]

    def __matmul__(self, other: Tensor) -> Tensor:
        return self.read() @ other

    def __mul__(self, other: Tensor | float) -> Tensor:
        return self.read() * other


def _read(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_read, value))
    return value.read() if isinstance(value, WeightView) else value
