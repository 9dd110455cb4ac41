"""Layers in GGUF's blocks. Any row can be read without the others."""

import torch
from torch import Tensor

from snugfit.checkpoint.reader import Checkpoint
from snugfit.config.constants import chunk_elements
from snugfit.config.scheme import Scheme
from snugfit.formats.codecs.gguf_blocks import decode_blocks, encode_blocks
from snugfit.formats.codecs.tensors import LayerTensors, read_stored
from snugfit.formats.layouts import Entry
from snugfit.weights import CodebookWeight, IntegerWeight, SuperblockWeight, Weight


def read(tensors: LayerTensors, scheme: Scheme) -> Weight:
    """Decodes a chunk of rows at a time, since the codes are unpacked on the way."""
    chunk_rows = max(1, chunk_elements(on_gpu=False) // tensors.columns)
    chunks = []
    for start in range(0, tensors.rows, chunk_rows):
        data = _read_blocks(tensors.checkpoint, tensors.entry, start, min(chunk_rows, tensors.rows - start))
        chunks.append(decode_blocks(str(scheme), data))
    first, *others = chunks
    return first.joined(others) if others else first


def read_rows(checkpoint: Checkpoint, entry: Entry, rows: Tensor) -> Weight:
    data = torch.cat([_read_blocks(checkpoint, entry, row, 1) for row in rows.tolist()])
    return decode_blocks(str(entry.scheme), data)


def encode(weight: IntegerWeight | CodebookWeight | SuperblockWeight, entry: Entry) -> dict[str, Tensor]:
    chunks = weight.row_chunks(chunk_elements(on_gpu=False))
    return {f"weight_{entry.scheme}": torch.cat([encode_blocks(str(entry.scheme), chunk) for chunk in chunks])}


def _read_blocks(checkpoint: Checkpoint, entry: Entry, start: int, count: int) -> Tensor:
    name = entry.tensors[0]
    row_bytes = checkpoint.tensors[name].shape[1]
    return read_stored(checkpoint, name, (count, row_bytes), entry.first_row + start)
