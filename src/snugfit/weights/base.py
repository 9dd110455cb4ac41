"""What every weight can do, and the weight that is not quantized."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Weight(ABC):
    """A matrix of [outputs, inputs], in whatever form it is stored."""

    shared_by_rows: ClassVar[tuple[str, ...]] = ()  # every other tensor has one row for each of the matrix's

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @abstractmethod
    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values. In float32 they are exact."""

    @property
    def tensors(self) -> list[Tensor]:
        return list(self._tensors().values())

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def rows(self, index: slice | Tensor) -> Self:
        return replace(self, **{name: tensor[index] for name, tensor in self._row_tensors().items()})

    def inputs(self, columns: range) -> Self:
        """Only these columns, with the same values."""
        raise NotImplementedError

    def is_like(self, other: "Weight") -> bool:
        """Whether the two can be joined."""

        def agree(name: str, ours: object, theirs: object) -> bool:
            if not (isinstance(ours, Tensor) and isinstance(theirs, Tensor)):
                return type(ours) is type(theirs) and ours == theirs
            if name in self.shared_by_rows:
                return torch.equal(ours, theirs)
            return (ours.dtype, ours.shape[1:]) == (theirs.dtype, theirs.shape[1:])

        return type(self) is type(other) and all(agree(n, own, vars(other)[n]) for n, own in vars(self).items())

    def joined(self, others: Sequence[Self]) -> Self:
        """With the rows of others below its own. They must be like it."""
        parts = [self, *others]
        return replace(
            self, **{name: torch.cat([getattr(part, name) for part in parts]) for name in self._row_tensors()}
        )

    def row_chunks(self, elements: int) -> Iterator[Self]:
        """Bounds the memory of work on a large matrix."""
        step = max(1, elements // self.shape[1])
        return (self.rows(slice(start, start + step)) for start in range(0, self.shape[0], step))

    def to(self, device: torch.device) -> Self:
        return self.with_tensors(lambda tensor: tensor.to(device))

    def with_tensors(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, **{name: change(tensor) for name, tensor in self._tensors().items()})

    def __deepcopy__(self, memo: object) -> Self:
        return self  # weights never change, so copies of a module share them

    def _tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def _row_tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self._tensors().items() if name not in self.shared_by_rows}


@dataclass(frozen=True, eq=False)
class DenseWeight(Weight):
    values: Tensor

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[0], self.values.shape[1]

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.values.to(dtype)

    def inputs(self, columns: range) -> "DenseWeight":
        return DenseWeight(self.values[:, columns.start : columns.stop])


def groups_within(columns: range, size: int, width: int) -> tuple[list[int], int]:
    """The groups that these columns of `width` fall in, and their size. A cut through one makes all smaller."""
    if columns.start // size == (columns.stop - 1) // size:
        return [columns.start // size], len(columns)
    smaller = math.gcd(size, columns.start, columns.stop if columns.stop < width else 0)
    return [column // size for column in columns[::smaller]], smaller
