"""Reads some rows and columns of a layer, without reading the bytes of the rest."""

import torch
from torch import Tensor

from snugfit.checkpoint.reader import Checkpoint
from snugfit.formats.codecs import compacted, read_quantized, read_weight
from snugfit.formats.codecs.tensors import LayerTensors, read_window
from snugfit.formats.layouts import Entry
from snugfit.formats.layouts.views import ADDRESSABLE_ROWS, take_rows
from snugfit.utils.units import ceil_div
from snugfit.weights import DenseWeight, Weight

_TRANSPOSED = ("qweight", "qzeros", "scales")  # GPTQ and AWQ store these as [inputs, outputs]
_CODES = ("qweight", "weight", "weight_packed")


def read_slice(checkpoint: Checkpoint, entry: Entry, rows: range, columns: range) -> Weight:
    if (len(rows), len(columns)) == entry.shape:
        return read_weight(checkpoint, entry)
    if not entry.is_contiguous or entry.layout in ADDRESSABLE_ROWS:
        weight = read_weight(checkpoint, take_rows(entry, rows))
        return weight if len(columns) == entry.shape[1] else compacted(weight.slice_columns(columns))
    if entry.scheme is None:
        return DenseWeight(read_window(checkpoint, entry, rows, columns))

    if entry.scheme.sparse:  # 2:4 layouts interleave their rows, so they are read whole
        whole = read_quantized(LayerTensors(checkpoint, entry))
    else:
        whole = read_quantized(_SlicedTensors(checkpoint, entry, rows, columns))
    sliced = whole.rows(slice(rows.start, rows.stop))
    if len(columns) != entry.shape[1]:
        sliced = sliced.slice_columns(columns)
    return compacted(sliced)


class _SlicedTensors(LayerTensors):
    """Gives each tensor in its stored shape, with zeros outside the slice. So no format's reader knows of slices."""

    def __init__(self, checkpoint: Checkpoint, entry: Entry, rows: range, columns: range) -> None:
        super().__init__(checkpoint, entry)
        self.row_range = rows
        self.column_range = columns

    def __getitem__(self, suffix: str) -> Tensor:
        name = f"{self.entry.stem}.{suffix}"
        shape = self.checkpoint.tensors[name].shape
        if len(shape) != 2:
            return super().__getitem__(suffix)
        rows, columns = self._stored_window(suffix, shape)
        window = read_window(self.checkpoint, Entry(name, shape, (name,)), rows, columns)
        whole = torch.zeros(shape[0], shape[1] * window.itemsize, dtype=torch.uint8, device="cpu").view(window.dtype)
        whole[rows.start : rows.stop, columns.start : columns.stop] = window
        return whole

    def _stored_window(self, suffix: str, shape: tuple[int, ...]) -> tuple[range, range]:
        """The rows and columns of one stored tensor that the slice needs."""
        column_range = self.column_range
        has_g_idx = self.entry.has("g_idx") or self.entry.has("weight_g_idx")
        if has_g_idx and suffix not in _CODES:
            column_range = range(self.columns)  # any group may hold any column
        if suffix in _TRANSPOSED:
            stored_rows = _stored_range(column_range, self.columns, shape[0])
            stored_columns = _stored_range(self.row_range, self.rows, shape[1])
        else:
            stored_rows = _stored_range(self.row_range, self.rows, shape[0])
            stored_columns = _stored_range(column_range, self.columns, shape[1])
        return stored_rows, stored_columns


def _stored_range(wanted: range, size: int, stored_size: int) -> range:
    """Scales a range of weights to a range of words or scales. It starts one early, as the last may be partial."""
    start = max(0, wanted.start * stored_size // size - 1)
    stop = ceil_div(wanted.stop * stored_size, size)
    return range(start, stop)
