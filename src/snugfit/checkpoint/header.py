"""The header of a safetensors file, checked against the file's size."""

import json
import math
import operator
import os
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from snugfit.utils.errors import InputError

MAX_HEADER_BYTES = 100_000_000  # the safetensors library's own limit
PIECE_BYTES = 4 * 2**20
DTYPE_BITS = {
    **dict.fromkeys(["F64", "I64", "U64", "C64"], 64),
    **dict.fromkeys(["F32", "I32", "U32"], 32),
    **dict.fromkeys(["F16", "BF16", "I16", "U16"], 16),
    **dict.fromkeys(["F8_E4M3", "F8_E5M2", "F8_E8M0", "I8", "U8", "BOOL"], 8),
    "F4": 4,
}
TORCH_NAMES = {
    "F16": "float16",
    "F32": "float32",
    "F64": "float64",
    "I8": "int8",
    "I16": "int16",
    "I32": "int32",
    "I64": "int64",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E8M0": "float8_e8m0fnu",
    "U8": "uint8",
    "BOOL": "bool",
}
FLOAT_DTYPES = ("BF16", "F16", "F32")


@dataclass(frozen=True)
class TensorSpec:
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return _nbytes(self.dtype, *self.shape)


@dataclass(frozen=True)
class Dequantized:
    """How a tensor that is given in floats lies in its file."""

    type_name: str
    nbytes: int


@dataclass(frozen=True)
class StoredTensor(TensorSpec):
    """A tensor whose data starts at `offset` in a file, and is read on demand."""

    path: Path
    offset: int
    dequantized: Dequantized | None = field(default=None, kw_only=True)

    def read_into(self, buffer: memoryview, start: int) -> None:
        with self.path.open("rb") as file:
            file.seek(self.offset + start)
            if file.readinto(buffer) != buffer.nbytes:
                raise InputError(f"{self.path} was cut short while it was being read.")

    def read_strided(self, buffer: memoryview, start: int, stride: int, count: int) -> None:
        """Fills the buffer with `count` pieces of one size, which lie `stride` bytes apart."""
        size = buffer.nbytes // count
        if size == stride:
            self.read_into(buffer, start)
            return
        with self.path.open("rb", buffering=0) as file:
            for index in range(count):
                piece = buffer[index * size : (index + 1) * size]
                position = self.offset + start + index * stride
                if os.preadv(file.fileno(), [piece], position) != size:
                    raise InputError(f"{self.path} was cut short while it was being read.")

    def pieces(self) -> Iterator[memoryview]:
        for start in range(0, self.nbytes, PIECE_BYTES):
            piece = memoryview(bytearray(min(PIECE_BYTES, self.nbytes - start)))
            self.read_into(piece, start)
            yield piece

    def checksum(self) -> int:
        checksum = 0
        for piece in self.pieces():
            checksum = zlib.crc32(piece, checksum)
        return checksum


@dataclass(frozen=True)
class HeldTensor(StoredTensor):
    """A tensor whose data is already in memory, or memory-mapped."""

    data: memoryview

    def read_into(self, buffer: memoryview, start: int) -> None:
        buffer[:] = self.data[start : start + buffer.nbytes]

    def read_strided(self, buffer: memoryview, start: int, stride: int, count: int) -> None:
        size = buffer.nbytes // count
        for index in range(count):
            piece = buffer[index * size : (index + 1) * size]
            self.read_into(piece, start + index * stride)


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(8) == b"version ":
            raise InputError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.")


def read_header(path: Path) -> dict[str, StoredTensor]:
    """A safetensors file holds 8 bytes that give the header's length, the header in JSON, and then the data."""
    refuse_lfs_pointer(path)
    file_size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > min(file_size - 8, MAX_HEADER_BYTES):
            raise InputError(f"{path} is cut short or is not a safetensors file. Download it again.")
        header = file.read(length)
    tensors = parse_header(header, path)
    _check_extents(tensors, path, data_start=8 + length, file_size=file_size)
    return tensors


def parse_header(header: bytes, path: Path) -> dict[str, StoredTensor]:
    try:
        entries = json.loads(header).items()
    except (ValueError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} has a damaged header ({error}). Download it again.") from None
    data_start = 8 + len(header)
    return {name: _parse_entry(name, entry, path, data_start) for name, entry in entries if name != "__metadata__"}


def _parse_entry(name: str, entry: Any, path: Path, data_start: int) -> StoredTensor:
    try:
        dtype = entry["dtype"]
        shape = tuple(entry["shape"])
        begin, end = entry["data_offsets"]
        size = _nbytes(dtype, *shape)
        offset = data_start + operator.index(begin)  # operator.index refuses anything but an integer
        stated = operator.index(end) - begin
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{path}: the header's entry for {name} has no valid dtype, shape and offsets.") from None
    if stated != size:
        raise InputError(f"{path}: the header gives {name} {stated:,} bytes, but {dtype} {list(shape)} takes {size:,}.")
    return StoredTensor(dtype, shape, path, offset)


@lru_cache(maxsize=1024, typed=True)  # a hundred thousand tensors have a few dozen shapes
def _nbytes(dtype: str, *shape: int) -> int:
    if min(map(operator.index, shape), default=0) < 0:
        raise ValueError(shape)
    return math.prod(shape) * DTYPE_BITS[dtype] // 8


def _check_extents(tensors: Mapping[str, StoredTensor], path: Path, data_start: int, file_size: int) -> None:
    """Refuses tensors that overlap, or that run past the end of the file."""
    extents = sorted((tensor.offset, tensor.nbytes, name) for name, tensor in tensors.items())
    position = data_start
    for offset, nbytes, name in extents:
        if offset < position:
            raise InputError(f"{path}: the header places {name} over other data. Download the file again.")
        position = offset + nbytes
        if position > file_size:
            raise InputError(f"{path} is cut short: it ends at byte {file_size:,}, inside {name}. Download it again.")


def encode_header(specs: Mapping[str, TensorSpec]) -> bytes:
    """The length prefix and the padded header of a file that holds these tensors in this order."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    position = 0
    for name, spec in specs.items():
        entries[name] = {"dtype": spec.dtype, "shape": spec.shape, "data_offsets": [position, position + spec.nbytes]}
        position += spec.nbytes
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header
