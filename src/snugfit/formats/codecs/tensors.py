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
    stored.read_into(bytes_of(tensor), entry.first_row * math.prod(entry.shape[1:]) * tensor.itemsize)
    return tensor


def read_rows(checkpoint: Checkpoint, entry: Entry, start: int, count: int) -> Tensor:
    shape = min(count, entry.shape[0] - start), *entry.shape[1:]
    return read_dense(checkpoint, replace(entry, shape=shape, first_row=entry.first_row + start))


def read_window(checkpoint: Checkpoint, entry: Entry, rows: range, columns: range) -> Tensor:
    stored = checkpoint.tensors[entry.tensors[0]]
    tensor = torch.empty(len(rows), len(columns), dtype=DTYPES[stored.dtype], device="cpu")
    start, stride = (entry.first_row + rows.start) * entry.shape[1] + columns.start, entry.shape[1]
    stored.read_strided(bytes_of(tensor), start * tensor.itemsize, stride * tensor.itemsize, len(rows))
    return tensor


class Parts:
    """The tensors of one quantized layer, by the ends of their names."""

    def __init__(self, checkpoint: Checkpoint, entry: Entry) -> None:
        self.checkpoint, self.entry = checkpoint, entry
        self.rows, self.columns = entry.shape

    def __getitem__(self, part: str) -> Tensor:
        return read_tensor(self.checkpoint, f"{self.entry.stem}.{part}")

    def group_indices(self, part: str, scheme: Scheme) -> Tensor:
        if not self.entry.has(part):
            return torch.arange(self.columns, dtype=torch.int32, device="cpu") // (scheme.group_size or self.columns)
        indices = self[part].int()
        if indices.min() < 0 or indices.max() >= scheme.groups(self.columns):
            raise InputError(f"{self.checkpoint.folder}: {self.entry.stem}.{part} points to groups that have no scale.")
        return indices

    def by_row(self, part: str, scheme: Scheme) -> Tensor:
        """[rows, groups], from values that several rows may share."""
        shared = self[part].view(scheme.scale_shape(self.rows, self.columns))
        return shared.repeat_interleave(scheme.block_rows or self.rows, 0)[: self.rows]


def write_tensors(writer: ShardWriter, tensors: dict[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        stored = torch.empty(tensor.shape, dtype=DTYPES[writer.tensors[name].dtype], device="cpu").copy_(tensor)
        writer.write(name, [bytes_of(stored)])


def bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
