"""Layers whose weights stay on disk until they are used, so that a layerwise run holds only what it needs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce

import torch
from torch import Tensor, nn

from snugfit.checkpoint.reader import Checkpoint
from snugfit.config.constants import chunk_elements
from snugfit.formats.codecs.rows import read_quantized_rows
from snugfit.formats.codecs.tensors import read_dense, read_rows
from snugfit.formats.layouts import Entry
from snugfit.kernels.cpu.products import Int16Matrix, matmul
from snugfit.kernels.reference import Linear
from snugfit.model.weight_view import WeightView
from snugfit.weights import Weight

_CHUNK_ELEMENTS = chunk_elements(on_gpu=False)


class LazyLinear(nn.Module):
    """A linear layer that reads its weight when it is called."""

    def __init__(self, read: Callable[[], Weight], bias: Tensor | None, holds: bool) -> None:
        super().__init__()
        self.read = read
        self.bias = bias
        self.holds = holds  # whether it keeps the weight until `release`. All of a block's experts would not fit.
        self.held: Weight | None = None
        self.input_quantizer: Callable[[Tensor], Tensor] | None = None

    @property
    def weight(self) -> Tensor:
        """The float weight, for model code that reads it directly."""
        return self.read().dequantize()

    def forward(self, x: Tensor) -> Tensor:
        weight = self.held or self.read()
        self.held = weight if self.holds else None
        if self.input_quantizer:
            x = self.input_quantizer(x)
        x_int16 = Int16Matrix.if_faster(x.flatten(0, -2))
        if not x_int16:
            return Linear(weight, self.bias)(x)

        out = x.new_empty(*x.shape[:-1], weight.shape[0])
        chunks = list(weight.row_chunks(_CHUNK_ELEMENTS))
        pieces = out.flatten(0, -2).split([chunk.shape[0] for chunk in chunks], -1)
        for chunk, piece in zip(chunks, pieces, strict=True):
            x_int16.product(Int16Matrix(chunk.dequantize(), x_int16.cpu), piece)
        return out if self.bias is None else out.add_(self.bias)

    def transposed(self, y: Tensor) -> Tensor:
        """Returns `y @ weight`, which is the layer's backward pass."""
        weight = self.held or self.read()
        chunks = list(weight.row_chunks(_CHUNK_ELEMENTS))
        pieces = y.flatten(0, -2).split([chunk.shape[0] for chunk in chunks], -1)
        products = (matmul(piece, chunk.dequantize()) for piece, chunk in zip(pieces, chunks, strict=True))
        return reduce(torch.add, products).view(*y.shape[:-1], weight.shape[1])


@contextmanager
def holding(expert: nn.Module) -> Iterator[None]:
    """Keeps one expert's weights in memory until the context ends."""
    layers = [module for module in expert.modules() if isinstance(module, LazyLinear)]
    for layer in layers:
        layer.holds = True
    yield
    for layer in layers:
        layer.holds = False
        layer.held = None


def release(root: nn.Module) -> None:
    """Frees the weights that the lazy layers in `root` hold."""
    for module in root.modules():
        if isinstance(module, LazyLinear):
            module.held = None


def look_up_on_disk(checkpoint: Checkpoint, entry: Entry, ids: Tensor) -> Tensor:
    """Reads the rows of a matrix that `ids` name, and no others where its layout allows."""
    unique_ids, inverse = ids.cpu().unique(return_inverse=True)
    if entry.scheme:
        return read_quantized_rows(checkpoint, entry, unique_ids).dequantize()[inverse]
    if not entry.has_float_rows:
        return read_dense(checkpoint, entry)[ids.cpu()]
    return torch.cat([read_rows(checkpoint, entry, token, 1) for token in unique_ids.tolist()])[inverse]


class StoredHead(nn.Module):
    """An output layer in floats, which is never in memory whole."""

    def __init__(self, checkpoint: Checkpoint, entry: Entry, bias: Tensor | None, device: torch.device) -> None:
        super().__init__()
        self.checkpoint = checkpoint
        self.entry = entry
        self.bias = bias
        self.device = device
        self.weight = WeightView(entry.shape, torch.float32, device, read=lambda: self.rows(0, entry.shape[0]))

    def rows(self, start: int, count: int) -> Tensor:
        return read_rows(self.checkpoint, self.entry, start, count).to(self.device).float()

    @property
    def _chunk_rows(self) -> int:
        return max(1, _CHUNK_ELEMENTS // self.entry.shape[1])

    def forward(self, x: Tensor) -> Tensor:
        vocab_size = self.entry.shape[0]
        chunk_rows = self._chunk_rows
        tokens = x.flatten(0, -2)
        out = x.new_empty(*x.shape[:-1], vocab_size)
        for start in range(0, vocab_size, chunk_rows):
            out.view(-1, vocab_size)[:, start : start + chunk_rows] = matmul(tokens, self.rows(start, chunk_rows).T)
        return out if self.bias is None else out.add_(self.bias)

    def transposed(self, y: Tensor) -> Tensor:
        """Returns `y @ weight`, which is the layer's backward pass."""
        chunk_rows = self._chunk_rows
        pieces = y.flatten(0, -2).split(chunk_rows, -1)
        products = (matmul(piece, self.rows(index * chunk_rows, chunk_rows)) for index, piece in enumerate(pieces))
        return reduce(torch.add, products).view(*y.shape[:-1], self.entry.shape[1])
