"""Reads single rows of a quantized table, for a look-up."""

import torch
from torch import Tensor

from snugfit.checkpoint.reader import Checkpoint
from snugfit.formats.codecs import gguf, read_quantized, read_weight
from snugfit.formats.codecs.tensors import LayerTensors, read_stored
from snugfit.formats.layouts import Entry
from snugfit.formats.layouts.compressed_tensors import FP4, PACKED, PLAIN
from snugfit.formats.layouts.gguf import LAYOUT as GGUF
from snugfit.weights import Weight
from snugfit.weights.packing import pack, unpack

_BY_ROW = ("weight", "weight_packed", "weight_scale", "weight_zero_point")


def read_quantized_rows(checkpoint: Checkpoint, entry: Entry, rows: Tensor) -> Weight:
    """The table is read whole if its rows do not lie apart, as in GPTQ and AWQ, or if blocks of them share scales."""
    assert entry.scheme
    if entry.is_contiguous and entry.layout == GGUF:
        return gguf.read_rows(checkpoint, entry, rows)
    if entry.is_contiguous and entry.layout in (PACKED, PLAIN, FP4) and entry.scheme.block_rows in (1, None):
        return read_quantized(_RowTensors(checkpoint, entry, rows))
    return read_weight(checkpoint, entry).rows(rows)


class _RowTensors(LayerTensors):
    """The tensors of a layer that would have only these rows."""

    def __init__(self, checkpoint: Checkpoint, entry: Entry, rows: Tensor) -> None:
        super().__init__(checkpoint, entry)
        self.indices = rows
        self.rows = len(rows)

    def __getitem__(self, suffix: str) -> Tensor:
        name = f"{self.entry.stem}.{suffix}"
        stored = self.checkpoint.tensors[name]
        num_rows = self.entry.shape[0]
        if suffix in _BY_ROW and stored.shape[:1] == (num_rows,):
            row_shape = (1, *stored.shape[1:])
            return torch.cat([read_stored(self.checkpoint, name, row_shape, row) for row in self.indices.tolist()])
        whole = super().__getitem__(suffix)
        if suffix == "weight_zero_point" and stored.dtype == "I32":  # packed along the rows
            assert self.entry.scheme
            bits = self.entry.scheme.bits
            return pack(unpack(whole.T, bits, num_rows)[:, self.indices], bits).T
        return whole
