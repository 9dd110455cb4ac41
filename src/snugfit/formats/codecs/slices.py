"""Some rows and columns of a layer, for which only their own bytes are read."""

import torch
from torch import Tensor

from snugfit.checkpoint.reader import Checkpoint
from snugfit.formats.codecs import read_parts, read_weight
from snugfit.formats.codecs.tensors import Parts, read_window
from snugfit.formats.layouts import Entry
from snugfit.utils.units import ceil_div
from snugfit.weights import DenseWeight, Weight

_TRANSPOSED = ("qweight", "qzeros", "scales")  # GPTQ's and AWQ's
_CODES = ("qweight", "weight", "weight_packed")


def read_slice(checkpoint: Checkpoint, entry: Entry, rows: range, columns: range) -> Weight:
    if (len(rows), len(columns)) == entry.shape:
        return read_weight(checkpoint, entry)
    if entry.scheme is None:
        return DenseWeight(read_window(checkpoint, entry, rows, columns))
    # 2:4 layouts interleave their rows, and are read whole.
    whole = read_parts(Parts(checkpoint, entry) if entry.scheme.sparse else _Window(checkpoint, entry, rows, columns))
    own = whole.rows(slice(rows.start, rows.stop))
    own = own if len(columns) == entry.shape[1] else own.inputs(columns)
    return own.with_tensors(lambda tensor: tensor.clone(memory_format=torch.contiguous_format))


class _Window(Parts):
    """Each tensor has its stored shape, and zeros outside the slice. So no format's reader need know of slices."""

    def __init__(self, checkpoint: Checkpoint, entry: Entry, rows: range, columns: range) -> None:
        super().__init__(checkpoint, entry)
        self.wanted = rows, columns

    def __getitem__(self, part: str) -> Tensor:
        name = f"{self.entry.stem}.{part}"
        if len(shape := self.checkpoint.tensors[name].shape) != 2:
            return super().__getitem__(part)
        order = slice(None, None, -1 if part in _TRANSPOSED else 1)
        rows, columns = self.wanted
        if part not in _CODES and (self.entry.has("g_idx") or self.entry.has("weight_g_idx")):
            columns = range(self.columns)  # any group may hold any column
        rows, columns = map(_stored_span, [rows, columns][order], self.entry.shape[order], shape)
        window = read_window(self.checkpoint, Entry(name, shape, (name,)), rows, columns)
        whole = torch.zeros(shape[0], shape[1] * window.itemsize, dtype=torch.uint8, device="cpu").view(window.dtype)
        whole[rows.start : rows.stop, columns.start : columns.stop] = window
        return whole


def _stored_span(wanted: range, real: int, stored: int) -> range:
    """One more is taken before it, since the last word or block may be partial."""
    return range(max(0, wanted.start * stored // real - 1), ceil_div(wanted.stop * stored, real))
