"""What every weight can do, and the weight that is not quantized."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Weight(ABC):
    """A matrix of [outputs, inputs], in whatever form it is stored."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @abstractmethod
    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values. In float32 they are exact."""

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors().values())

    def rows(self, index: slice | Tensor) -> Self:
        return self._map(lambda tensor: tensor[index])

    def row_chunks(self, elements: int) -> Iterator[Self]:
        """Bounds the memory of work on a large matrix."""
        step = max(1, elements // self.shape[1])
        return (self.rows(slice(start, start + step)) for start in range(0, self.shape[0], step))

    def to(self, device: torch.device) -> Self:
        return self._map(lambda tensor: tensor.to(device))

    def __deepcopy__(self, memo: object) -> Self:
        return self  # weights never change, so copies of a module share them

    def _tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def _map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, **{name: change(tensor) for name, tensor in self._tensors().items()})


@dataclass(frozen=True, eq=False)
class DenseWeight(Weight):
    values: Tensor

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[0], self.values.shape[1]

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.values.to(dtype)
