"""Layers whose weights stay on disk until they are used, so that a walk holds only what it is working on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from snugfit.checkpoint.reader import Checkpoint
from snugfit.config.constants import chunk_elements
from snugfit.formats.codecs.tensors import read_rows
from snugfit.formats.layouts import Entry
from snugfit.kernels.cpu.products import Int16Matrix
from snugfit.kernels.reference import Linear
from snugfit.weights import Weight

_ELEMENTS = chunk_elements(on_gpu=False)  # read at a time


class LazyLinear(nn.Module):
    def __init__(self, read: Callable[[], Weight], bias: Tensor | None, holds: bool) -> None:
        super().__init__()
        self.read, self.bias = read, bias
        self.holds = holds  # keeps its weight until `release`. A block's experts would not fit.
        self.held: Weight | None = None
        self.round_inputs: Callable[[Tensor], Tensor] | None = None

    @property
    def weight(self) -> Tensor:
        """For code that does not call the layer."""
        return self.read().dequantize()

    def forward(self, x: Tensor) -> Tensor:
        weight = self.held or self.read()
        self.held = weight if self.holds else None
        x = self.round_inputs(x) if self.round_inputs else x
        if not (rounded := Int16Matrix.if_faster(x.flatten(0, -2))):
            return Linear(weight, self.bias)(x)
        chunks = (rows.dequantize() for rows in weight.row_chunks(_ELEMENTS))
        first, *others = (
            rounded.add_product(x.new_zeros(*x.shape[:-1], len(rows)), Int16Matrix(rows, rounded.cpu))
            for rows in chunks
        )
        out = torch.cat([first, *others], -1) if others else first
        return out if self.bias is None else out.add_(self.bias)

    def transposed(self, y: Tensor) -> Tensor:
        """`y` times the weight, as a gradient passes back."""
        chunks = list((self.held or self.read()).row_chunks(_ELEMENTS))
        pieces = y.split([chunk.shape[0] for chunk in chunks], -1)
        return reduce(torch.add, (piece @ chunk.dequantize() for piece, chunk in zip(pieces, chunks, strict=True)))


@contextmanager
def holding(expert: nn.Module) -> Iterator[None]:
    layers = [module for module in expert.modules() if isinstance(module, LazyLinear)]
    for layer in layers:
        layer.holds = True
    yield
    for layer in layers:
        layer.holds, layer.held = False, None


def release(root: nn.Module) -> None:
    for module in root.modules():
        if isinstance(module, LazyLinear):
            module.held = None


class StoredRows(nn.Module):
    """A float matrix with a row for each token of the vocabulary. It is never in memory whole."""

    def __init__(self, checkpoint: Checkpoint, entry: Entry, device: torch.device) -> None:
        super().__init__()
        self.checkpoint, self.entry, self.device = checkpoint, entry, device

    @property
    def weight(self) -> Tensor:
        """For code that does not call the layer."""
        return self.rows(0, self.entry.shape[0])

    def rows(self, start: int, count: int) -> Tensor:
        return read_rows(self.checkpoint, self.entry, start, count).to(self.device).float()


class StoredEmbedding(StoredRows):
    def __init__(self, checkpoint: Checkpoint, entry: Entry, device: torch.device, scale: float) -> None:
        super().__init__(checkpoint, entry, device)
        self.scale = scale

    def forward(self, ids: Tensor) -> Tensor:
        tokens, places = ids.unique(return_inverse=True)
        return torch.cat([self.rows(token, 1) for token in tokens.tolist()]).mul_(self.scale)[places]


class StoredHead(StoredRows):
    bias: Any = None

    def forward(self, x: Tensor) -> Tensor:
        rows, columns = self.entry.shape
        out, step = x.new_empty(*x.shape[:-1], rows), max(1, _ELEMENTS // columns)
        for start in range(0, rows, step):
            out[..., start : start + step] = linear(x, self.rows(start, step))
        return out if self.bias is None else out.add_(self.bias)

    def transposed(self, y: Tensor) -> Tensor:
        step = max(1, _ELEMENTS // self.entry.shape[1])
        return reduce(torch.add, (piece @ self.rows(i * step, step) for i, piece in enumerate(y.split(step, -1))))
