"""What an adapter does to one parameter. Its tensors are read only when they are needed."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

from snugfit.checkpoint.header import StoredTensor
from snugfit.formats.codecs.tensors import DTYPES, bytes_of

_COMPARED_ROWS = 1024


@dataclass(frozen=True)
class LowRank:
    """Adds `up @ down`, which `read` gives in float32, as [rows, rank] and [rank, columns], scaled."""

    rank: int
    read: Callable[[], tuple[Tensor, Tensor]]
    read_bias: Callable[[], Tensor] | None = None  # PEFT's lora_bias, scaled
    magnitude: StoredTensor | None = None  # DoRA's: the length that each row then gets


@dataclass(frozen=True)
class TokenRows:
    """New values for the rows of some tokens."""

    tokens: list[int]
    values: StoredTensor


@dataclass
class Change:
    """The parts apply in this order."""

    saved: StoredTensor | None = None  # takes the place of the base's tensor
    token_rows: TokenRows | None = None
    low_rank: LowRank | None = None
    is_transposed: bool = False  # whether `saved` is a Conv1D's weight

    def __bool__(self) -> bool:
        return bool(self.saved or self.token_rows or self.low_rank)

    def saved_values(self) -> Tensor:
        assert self.saved
        values = read_values(self.saved)
        return values.T if self.is_transposed else values


def read_values(stored: StoredTensor, rows: range | None = None) -> Tensor:
    """All of a tensor in its own dtype, or some adjacent rows of it."""
    shape = stored.shape if rows is None else (len(rows), *stored.shape[1:])
    values = torch.empty(shape, dtype=DTYPES[stored.dtype], device="cpu")
    first_row = 0 if rows is None else rows.start
    stored.read_into(bytes_of(values), first_row * prod(shape[1:]) * values.itemsize)
    return values


def have_same_values(first: StoredTensor | None, second: StoredTensor | None) -> bool:
    """In whatever dtypes: a trainer may have widened what it saved."""
    if first is None or second is None or first is second:
        return first is second
    if first.shape != second.shape or not first.shape:
        return False
    for start in range(0, first.shape[0], _COMPARED_ROWS):
        rows = range(first.shape[0])[start : start + _COMPARED_ROWS]
        if not torch.equal(read_values(first, rows).float(), read_values(second, rows).float()):
            return False
    return True
