"""Looks through stored tensors for NaN and infinity."""

import zlib
from collections.abc import Callable, Iterable

import torch

from snugfit.checkpoint.header import FLOAT_DTYPES
from snugfit.checkpoint.reader import Checkpoint
from snugfit.formats.codecs.tensors import DTYPES, bytes_of
from snugfit.formats.layouts import Entry
from snugfit.utils.errors import InputError
from snugfit.weights import Weight

_NAN_BITS = {"F8_E4M3": 0x7F, "F8_E8M0": 0xFF}  # these have no infinity, and torch cannot reduce them
_ROWS = 256  # looked through at a time


def non_finite_tensors(
    checkpoint: Checkpoint, entries: Iterable[Entry], also: Callable[[memoryview], object] | None = None
) -> list[str]:
    """`also` is shown every byte, which spares a second reading."""
    # bitsandbytes may label its packed codes as floats.
    are_values = {name: not (entry.scheme and name == entry.name) for entry in entries for name in entry.tensors}
    found = {}
    for name, is_values in are_values.items():
        dtype = checkpoint.tensors[name].dtype
        is_float = (is_values and dtype in FLOAT_DTYPES) or dtype in _NAN_BITS
        for piece in checkpoint.pieces(name) if is_float or also else ():
            if also:
                also(piece)
            if is_float and not _is_finite(piece, dtype):
                found[name] = True
    return list(found)


def require_finite(checkpoint: Checkpoint, entries: Iterable[Entry]) -> int:
    """Returns a checksum of all their bytes."""
    checksum = 0

    def add(piece: memoryview) -> None:
        nonlocal checksum
        checksum = zlib.crc32(piece, checksum)

    for name in non_finite_tensors(checkpoint, entries, add):
        raise InputError(f"{checkpoint.tensors[name].path}: {name} holds NaN or infinity. The source model is damaged.")
    return checksum


def require_finite_fp8(checkpoint: Checkpoint, entry: Entry, weight: Weight) -> Weight:
    """Kernels decode FP8 by its bits, and would take a NaN for a large number."""
    for tensor in weight.tensors:
        if tensor.dtype != torch.float8_e4m3fn:
            continue
        for rows in tensor.split(_ROWS):
            if not _is_finite(bytes_of(rows.contiguous()), "F8_E4M3"):
                raise InputError(f"{checkpoint.folder}: {entry.name} holds NaN. The model is damaged.")
    return weight


def _is_finite(piece: memoryview, dtype: str) -> bool:
    if bits := _NAN_BITS.get(dtype):
        return int((torch.frombuffer(piece, dtype=torch.uint8) & bits).max()) != bits
    return all(end.isfinite() for end in torch.frombuffer(piece, dtype=DTYPES[dtype]).aminmax())
