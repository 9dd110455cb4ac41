"""Single tensors, read and written as they are."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from snugfit.checkpoint.header import FLOAT_DTYPES, TORCH_NAMES
from snugfit.checkpoint.reader import Checkpoint
from snugfit.checkpoint.writer import ShardWriter
from snugfit.errors import InputError
from snugfit.layouts import Entry, Scheme

DTYPES: dict[str, torch.dtype] = {name: getattr(torch, torch_name) for name, torch_name in TORCH_NAMES.items()}


def read_tensor(checkpoint: Checkpoint, name: str) -> Tensor:
    return read_dense(checkpoint, Entry(name, checkpoint.tensors[name].shape, (name,)))


def read_dense(checkpoint: Checkpoint, entry: Entry) -> Tensor:
    stored = checkpoint.tensors[entry.tensors[0]]
    tensor = torch.empty(entry.shape, dtype=DTYPES[stored.dtype], device="cpu")
    stored.read_into(_bytes_of(tensor), entry.first_row * math.prod(entry.shape[1:]) * tensor.itemsize)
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
        writer.write(name, [_bytes_of(stored)])


def non_finite_tensors(checkpoint: Checkpoint, entries: Iterable[Entry]) -> list[str]:
    def is_finite(name: str) -> bool:
        dtype = DTYPES[checkpoint.tensors[name].dtype]
        extremes = (torch.frombuffer(piece, dtype=dtype).aminmax() for piece in checkpoint.pieces(name))
        return all(low.isfinite() and high.isfinite() for low, high in extremes)

    # bitsandbytes may label its packed codes as floats.
    names = dict.fromkeys(name for e in entries for name in e.tensors if not (e.scheme and name == e.name))
    return [name for name in names if checkpoint.tensors[name].dtype in FLOAT_DTYPES and not is_finite(name)]


def require_finite(checkpoint: Checkpoint, entries: Iterable[Entry]) -> None:
    for name in non_finite_tensors(checkpoint, entries):
        raise InputError(f"{checkpoint.tensors[name].path}: {name} holds NaN or infinity. The source model is damaged.")


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
