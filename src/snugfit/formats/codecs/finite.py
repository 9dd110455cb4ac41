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
_CHUNK_ROWS = 256


def non_finite_tensors(
    checkpoint: Checkpoint, entries: Iterable[Entry], on_bytes: Callable[[memoryview], object] | None = None
) -> list[str]:
    """The names of the tensors that hold NaN or infinity. `on_bytes` gets every byte, which spares a second read."""
    # bitsandbytes may label its packed codes as floats.
    holds_codes = {}
    for entry in entries:
        for name in entry.tensors:
            holds_codes[name] = entry.scheme is not None and name == entry.name

    non_finite = []
    for name, is_codes in holds_codes.items():
        dtype = checkpoint.tensors[name].dtype
        is_float = (dtype in FLOAT_DTYPES and not is_codes) or dtype in _NAN_BITS
        if not is_float and on_bytes is None:
            continue
        is_finite = True
        for piece in checkpoint.pieces(name):
            if on_bytes is not None:
                on_bytes(piece)
            if is_float and not _is_finite(piece, dtype) and not _is_open_bound(name, piece, dtype):
                is_finite = False
        if not is_finite:
            non_finite.append(name)
    return non_finite


def require_finite(checkpoint: Checkpoint, entries: Iterable[Entry]) -> int:
    """Raises if a tensor of `entries` holds NaN or infinity. Otherwise returns a checksum of all their bytes."""
    checksum = 0

    def add_to_checksum(piece: memoryview) -> None:
        nonlocal checksum
        checksum = zlib.crc32(piece, checksum)

    non_finite = non_finite_tensors(checkpoint, entries, add_to_checksum)
    if non_finite:
        name = non_finite[0]
        raise InputError(f"{checkpoint.tensors[name].path}: {name} holds NaN or infinity. The source model is damaged.")
    return checksum


def require_finite_fp8(checkpoint: Checkpoint, entry: Entry, weight: Weight) -> Weight:
    """Returns `weight` unless it has an FP8 NaN. Kernels decode FP8 by its bits, and would read a large number."""
    for tensor in weight.tensors:
        if tensor.dtype != torch.float8_e4m3fn:
            continue
        for rows in tensor.split(_CHUNK_ROWS):
            if not _is_finite(bytes_of(rows.contiguous()), "F8_E4M3"):
                raise InputError(f"{checkpoint.folder}: {entry.name} holds NaN. The model is damaged.")
    return weight


def _is_open_bound(name: str, piece: memoryview, dtype: str) -> bool:
    """A layer that clamps its inputs or outputs stores infinity for no bound, as in Gemma 4's vision encoder."""
    if not name.endswith(("_min", "_max")) or dtype not in FLOAT_DTYPES:
        return False
    values = torch.frombuffer(piece, dtype=DTYPES[dtype])
    return values.numel() == 1 and bool(values.isinf())


def _is_finite(piece: memoryview, dtype: str) -> bool:
    if dtype in _NAN_BITS:
        nan_bits = _NAN_BITS[dtype]
        return int((torch.frombuffer(piece, dtype=torch.uint8) & nan_bits).max()) != nan_bits
    low, high = torch.frombuffer(piece, dtype=DTYPES[dtype]).aminmax()
    return bool(low.isfinite() and high.isfinite())
