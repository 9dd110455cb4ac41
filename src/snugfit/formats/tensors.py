"""Single tensors, read and written as they are."""

from collections.abc import Iterable

import torch
from torch import Tensor

from snugfit.checkpoint.header import FLOAT_DTYPES
from snugfit.checkpoint.reader import Checkpoint
from snugfit.checkpoint.writer import ShardWriter

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
}


def read_tensor(checkpoint: Checkpoint, name: str) -> Tensor:
    stored = checkpoint.tensors[name]
    tensor = torch.empty(stored.shape, dtype=DTYPES[stored.dtype], device="cpu")
    checkpoint.read_into(name, _bytes_of(tensor))
    return tensor


def write_tensors(writer: ShardWriter, tensors: dict[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        writer.write(name, [_bytes_of(tensor.cpu().contiguous())])


def non_finite_tensors(checkpoint: Checkpoint, names: Iterable[str]) -> list[str]:
    def is_finite(name: str) -> bool:
        dtype = DTYPES[checkpoint.tensors[name].dtype]
        extremes = (torch.frombuffer(piece, dtype=dtype).aminmax() for piece in checkpoint.pieces(name))
        return all(low.isfinite() and high.isfinite() for low, high in extremes)

    return [name for name in names if checkpoint.tensors[name].dtype in FLOAT_DTYPES and not is_finite(name)]


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
