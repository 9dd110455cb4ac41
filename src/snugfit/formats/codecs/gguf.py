"""Layers in GGUF's blocks. Any row can be read without the others."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from snugfit.checkpoint.reader import Checkpoint
from snugfit.config.constants import chunk_elements
from snugfit.config.scheme import Scheme
from snugfit.formats.codecs.gguf_blocks import decode_blocks, encode_blocks
from snugfit.formats.codecs.tensors import LayerTensors, read_stored, read_tensor
from snugfit.formats.layouts import Entry
from snugfit.formats.layouts.gguf import HEAD_ORDER
from snugfit.weights import CodebookWeight, IntegerWeight, SuperblockWeight, Weight


def read(tensors: LayerTensors, scheme: Scheme) -> Weight:
    """Decodes a chunk of rows at a time, since the codes are unpacked on the way."""
    chunk_rows = max(1, chunk_elements(on_gpu=False) // tensors.columns)
    order_names = [name for name in tensors.entry.tensors if name.endswith(HEAD_ORDER)]
    head_order = read_tensor(tensors.checkpoint, order_names[0]) if order_names else None
    chunks = []
    for start in range(0, tensors.rows, chunk_rows):
        data = _read_blocks(tensors.checkpoint, tensors.entry, start, min(chunk_rows, tensors.rows - start))
        chunk = decode_blocks(str(scheme), data)
        if head_order is not None:
            assert isinstance(chunk, SuperblockWeight)
            chunk = _with_heads_in_order(chunk, head_order)
        chunks.append(chunk)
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


def _with_heads_in_order(weight: SuperblockWeight, order: Tensor) -> SuperblockWeight:
    """A head may be a part of a superblock. Each part then gets a copy of the superblock's scales."""
    copies = weight.superblock_size // math.gcd(weight.superblock_size, weight.columns // len(order))

    def ordered(tensor: Tensor, repeats: int = 1) -> Tensor:
        return tensor.repeat_interleave(repeats, 1).unflatten(1, (len(order), -1))[:, order].flatten(1)

    result = replace(
        weight,
        words=ordered(weight.words),
        scales=ordered(weight.scales),
        super_scales=ordered(weight.super_scales, copies),
    )
    if weight.mins is None or weight.super_mins is None:
        return result
    return replace(result, mins=ordered(weight.mins), super_mins=ordered(weight.super_mins, copies))
