"""Single tensors, read and written as they are."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from snugfit.checkpoint.header import TORCH_NAMES
from snugfit.checkpoint.reader import Checkpoint
from snugfit.checkpoint.writer import ShardWriter
from snugfit.config.scheme import Scheme
from snugfit.formats.layouts import Entry
from snugfit.utils.errors import InputError

DTYPES: dict[str, torch.dtype] = {name: getattr(torch, torch_name) for name, torch_name in TORCH_NAMES.items()}


def read_tensor(checkpoint: Checkpoint, name: str) -> Tensor:
    return read_dense(checkpoint, Entry(name, checkpoint.tensors[name].shape, (name,)))


def read_dense(checkpoint: Checkpoint, entry: Entry) -> Tensor:
    stored = checkpoint.tensors[entry.tensors[0]]
    tensor = torch.empty(entry.shape, dtype=DTYPES[stored.dtype], device="cpu")
    row_bytes = math.prod(entry.shape[1:]) * tensor.itemsize
    stored.read_into(bytes_of(tensor), entry.first_row * row_bytes)
    return tensor


def read_rows(checkpoint: Checkpoint, entry: Entry, start: int, count: int) -> Tensor:
    """Reads `count` rows of a dense entry, or as many as are left."""
    count = min(count, entry.shape[0] - start)
    shape = (count, *entry.shape[1:])
    return read_dense(checkpoint, replace(entry, shape=shape, first_row=entry.first_row + start))


def read_window(checkpoint: Checkpoint, entry: Entry, rows: range, columns: range) -> Tensor:
    """Reads a rectangle of a dense matrix."""
    stored = checkpoint.tensors[entry.tensors[0]]
    tensor = torch.empty(len(rows), len(columns), dtype=DTYPES[stored.dtype], device="cpu")
    row_bytes = entry.shape[1] * tensor.itemsize
    offset = (entry.first_row + rows.start) * row_bytes + columns.start * tensor.itemsize
    stored.read_strided(bytes_of(tensor), offset, row_bytes, len(rows))
    return tensor


class LayerTensors:
    """Reads the tensors of one quantized layer by the suffixes of their names, such as `qweight`."""

    def __init__(self, checkpoint: Checkpoint, entry: Entry) -> None:
        self.checkpoint = checkpoint
        self.entry = entry
        self.rows, self.columns = entry.shape

    def __getitem__(self, suffix: str) -> Tensor:
        return read_tensor(self.checkpoint, f"{self.entry.stem}.{suffix}")

    def group_indices(self, suffix: str, scheme: Scheme) -> Tensor:
        """Each column's group. If no such tensor is stored, a group's columns are adjacent."""
        if not self.entry.has(suffix):
            group_size = scheme.group_size or self.columns
            return torch.arange(self.columns, dtype=torch.int32, device="cpu") // group_size
        indices = self[suffix].int()
        if indices.min() < 0 or indices.max() >= scheme.groups(self.columns):
            raise InputError(
                f"{self.checkpoint.folder}: {self.entry.stem}.{suffix} points to groups that have no scale."
            )
        return indices

    def per_row(self, suffix: str, scheme: Scheme) -> Tensor:
        """Scales or zero points as [rows, groups], repeated where several rows share them."""
        stored = self[suffix].view(scheme.scale_shape(self.rows, self.columns))
        return stored.repeat_interleave(scheme.block_rows or self.rows, 0)[: self.rows]


def write_tensors(writer: ShardWriter, tensors: dict[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        dtype = DTYPES[writer.tensors[name].dtype]
        stored = torch.empty(tensor.shape, dtype=dtype, device="cpu").copy_(tensor)
        writer.write(name, [bytes_of(stored)])


def bytes_of(tensor: Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor, with no copy."""
    return tensor.view(-1).view(torch.uint8).numpy().data
