"""The interface of every weight, and the weight that is not quantized."""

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

    # The fields that all rows share. Every other tensor has one row for each row of the matrix.
    shared_by_rows: ClassVar[tuple[str, ...]] = ()

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @abstractmethod
    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values of the matrix. In float32 they are exact."""

    @property
    def tensors(self) -> list[Tensor]:
        return list(self._tensors().values())

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def rows(self, index: slice | Tensor) -> Self:
        return replace(self, **{name: tensor[index] for name, tensor in self._row_tensors().items()})

    def slice_columns(self, columns: range) -> Self:
        """A weight of only these columns, whose values are unchanged."""
        raise NotImplementedError

    def can_join(self, other: "Weight") -> bool:
        """Whether the two are stored in the same form, so that their rows can be joined."""
        if type(self) is not type(other):
            return False
        return all(self._fields_match(name, value, getattr(other, name)) for name, value in vars(self).items())

    def joined(self, others: Sequence[Self]) -> Self:
        """A weight with the rows of `others` below these. Each of them must satisfy `can_join`."""
        weights = [self, *others]
        tensors = {name: torch.cat([getattr(weight, name) for weight in weights]) for name in self._row_tensors()}
        return replace(self, **tensors)

    def row_chunks(self, elements: int) -> Iterator[Self]:
        """Yields whole rows, about `elements` weights at a time, which bounds the memory of work on a large matrix."""
        rows, columns = self.shape
        chunk_rows = max(1, elements // columns)
        for start in range(0, rows, chunk_rows):
            yield self.rows(slice(start, start + chunk_rows))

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

    def _fields_match(self, name: str, first: object, second: object) -> bool:
        if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
            return type(first) is type(second) and first == second
        if name in self.shared_by_rows:
            return torch.equal(first, second)
        return first.dtype == second.dtype and first.shape[1:] == second.shape[1:]


@dataclass(frozen=True, eq=False)
class DenseWeight(Weight):
    values: Tensor

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[0], self.values.shape[1]

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.values.to(dtype)

    def slice_columns(self, columns: range) -> "DenseWeight":
        return DenseWeight(self.values[:, columns.start : columns.stop])


def groups_within(columns: range, group_size: int, total_columns: int) -> tuple[list[int], int]:
    """For a slice of columns, returns the old group whose scale each new group takes, and the new group size.

    If the slice starts or stops inside a group, all groups are made small enough to align with it.
    """
    first_group = columns.start // group_size
    last_group = (columns.stop - 1) // group_size
    if first_group == last_group:
        return [first_group], len(columns)
    new_size = math.gcd(group_size, columns.start)
    if columns.stop < total_columns:  # the matrix's last group may be partial
        new_size = math.gcd(new_size, columns.stop)
    return [column // group_size for column in columns[::new_size]], new_size
