"""Single tensors, read and written as they are."""

import math
from functools import reduce

import torch
from torch import Tensor

from snugfit.checkpoint.header import TORCH_NAMES
from snugfit.checkpoint.reader import Checkpoint
from snugfit.checkpoint.writer import ShardWriter
from snugfit.config.scheme import Scheme
from snugfit.formats.layouts import Entry
from snugfit.formats.layouts.mxfp8 import EXPONENT_DTYPES
from snugfit.formats.layouts.views import take_rows
from snugfit.utils.errors import InputError

DTYPES: dict[str, torch.dtype] = {name: getattr(torch, torch_name) for name, torch_name in TORCH_NAMES.items()}


def read_tensor(checkpoint: Checkpoint, name: str) -> Tensor:
    return read_stored(checkpoint, name, checkpoint.tensors[name].shape)


def read_stored(checkpoint: Checkpoint, name: str, shape: tuple[int, ...], first_row: int = 0) -> Tensor:
    """Reads adjacent elements of a stored tensor. `first_row` counts rows of `shape`."""
    stored = checkpoint.tensors[name]
    tensor = torch.empty(shape, dtype=DTYPES[stored.dtype], device="cpu")
    row_bytes = math.prod(shape[1:]) * tensor.itemsize
    stored.read_into(bytes_of(tensor), first_row * row_bytes)
    return tensor


def read_dense(checkpoint: Checkpoint, entry: Entry) -> Tensor:
    """Reads an entry that is not quantized, in its stored dtype."""
    if entry.compute:
        return entry.compute().contiguous()
    if entry.view:
        base = read_dense(checkpoint, entry.view.base)
        rows = entry.view.rows
        matrix = base.T if entry.view.is_transposed else base
        return matrix[rows.start : rows.stop : rows.step].clone(memory_format=torch.contiguous_format)
    if entry.parts:
        return _read_parts(checkpoint, entry)
    return read_stored(checkpoint, entry.tensors[0], entry.shape, entry.first_row)


def _read_parts(checkpoint: Checkpoint, entry: Entry) -> Tensor:
    """Fills the result part by part, since torch.cat would hold a large table twice."""
    dtypes = {DTYPES[checkpoint.tensors[name].dtype] for name in entry.tensors}
    tensor = torch.empty(entry.shape, dtype=reduce(torch.promote_types, dtypes), device="cpu")
    for part, rows in zip(entry.parts, tensor.split([part.shape[0] for part in entry.parts]), strict=True):
        rows.copy_(read_dense(checkpoint, part))
    return tensor


def read_rows(checkpoint: Checkpoint, entry: Entry, start: int, count: int) -> Tensor:
    """Reads `count` rows of a dense entry, or as many as are left."""
    return read_dense(checkpoint, take_rows(entry, range(start, min(start + count, entry.shape[0]))))


def read_window(checkpoint: Checkpoint, entry: Entry, rows: range, columns: range) -> Tensor:
    """Reads a rectangle of a dense matrix that is contiguous."""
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

    def float_scales(self, suffix: str, scheme: Scheme) -> Tensor:
        """As `per_row`, for scales that may be stored as their exponents."""
        if self.checkpoint.tensors[f"{self.entry.stem}.{suffix}"].dtype not in EXPONENT_DTYPES:
            return self.per_row(suffix, scheme)
        return self.per_row(suffix, scheme).view(torch.float8_e8m0fnu).to(DTYPES[scheme.scale_dtype])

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
