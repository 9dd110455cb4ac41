"""A GGUF file's metadata and list of tensors. The gguf library's reader takes ten seconds over a large vocabulary."""

import math
import os
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from snugfit.checkpoint.header import refuse_lfs_pointer
from snugfit.utils.errors import InputError

MAX_HEADER_BYTES = 2**28  # a vocabulary of 262,144 tokens takes 16 MB
_FIRST_BYTES = 2**20
_MAX_DIMENSIONS = 4
_LENGTH = struct.Struct("<Q")
_NUMBER_FORMATS = {
    GGUFValueType.UINT8: "<u1",
    GGUFValueType.INT8: "<i1",
    GGUFValueType.UINT16: "<u2",
    GGUFValueType.INT16: "<i2",
    GGUFValueType.UINT32: "<u4",
    GGUFValueType.INT32: "<i4",
    GGUFValueType.UINT64: "<u8",
    GGUFValueType.INT64: "<i8",
    GGUFValueType.FLOAT32: "<f4",
    GGUFValueType.FLOAT64: "<f8",
    GGUFValueType.BOOL: "?",
}


@dataclass(frozen=True)
class GgufFile:
    path: Path
    read: Callable[[int, int], bytes]  # takes an offset and a size, and gives fewer bytes at the file's end
    size: int | None = None  # unknown for a file on the hub

    @classmethod
    def local(cls, path: Path) -> "GgufFile":
        def read(offset: int, size: int) -> bytes:
            with path.open("rb") as file:
                return os.pread(file.fileno(), size, offset)

        refuse_lfs_pointer(path)
        return cls(path, read, path.stat().st_size)


@dataclass(frozen=True)
class TensorInfo:
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # in torch's order, with the columns last
    file: GgufFile
    offset: int

    @property
    def row_bytes(self) -> int:
        block_size, block_bytes = GGML_QUANT_SIZES[self.type]
        return self.shape[-1] // block_size * block_bytes

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes


@dataclass(frozen=True)
class Header:
    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]


def read_header(file: GgufFile) -> Header:
    cursor = _Cursor(file)
    magic = cursor.take(4)
    if magic != b"GGUF":
        raise InputError(f"{file.path} is not a GGUF file: it starts with {magic!r}. Download it again.")
    version = cursor.number(GGUFValueType.UINT32)
    if version not in (2, 3):
        kind = "is for big-endian machines" if version % 2**16 == 0 else f"has version {version} of GGUF"
        raise InputError(f"{file.path} {kind}. snugfit reads versions 2 and 3, in little-endian.")
    try:
        num_tensors = cursor.count()
        num_keys = cursor.count()
        metadata = {}
        for _ in range(num_keys):
            key = cursor.string()
            metadata[key] = cursor.value(cursor.value_type())
        listed = [_read_listing(cursor) for _ in range(num_tensors)]
        alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or alignment < 1:
            raise ValueError(f"its alignment is {alignment!r}")
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{file.path} has a damaged header ({error}). Download it again.") from None

    data_start = cursor.position + -cursor.position % alignment
    tensors = {}
    for name, shape, type_number, offset in listed:
        if name in tensors:
            raise InputError(f"{file.path} lists {name} twice. Download it again.")
        tensors[name] = TensorInfo(_tensor_type(file, name, type_number), shape, file, data_start + offset)
    _check_extents(file, tensors)
    return Header(file.path, metadata, tensors)


def _read_listing(cursor: "_Cursor") -> tuple[str, tuple[int, ...], int, int]:
    """A tensor's name, shape, type and offset."""
    name = cursor.string()
    num_dimensions = cursor.number(GGUFValueType.UINT32)
    if num_dimensions > _MAX_DIMENSIONS:
        raise ValueError(f"{name!r:.80} has {num_dimensions} dimensions")
    shape = tuple(cursor.numbers(GGUFValueType.UINT64, num_dimensions))[::-1] or (1,)
    type_number = cursor.number(GGUFValueType.UINT32)
    offset = cursor.number(GGUFValueType.UINT64)
    return name, shape, type_number, offset


def _tensor_type(file: GgufFile, name: str, number: int) -> GGMLQuantizationType:
    try:
        return GGMLQuantizationType(number)
    except ValueError:
        raise InputError(
            f"{file.path}: {name} has type {number}, which the gguf library does not know. It may be from a fork of "
            "llama.cpp, or be newer than the library: pip install --upgrade gguf."
        ) from None


def _check_extents(file: GgufFile, tensors: dict[str, TensorInfo]) -> None:
    position = 0
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1].offset):
        block_size, _ = GGML_QUANT_SIZES[tensor.type]
        if tensor.shape[-1] % block_size or 0 in tensor.shape:
            raise InputError(f"{file.path}: {name}, of {list(tensor.shape)}, is not in blocks of {tensor.type.name}.")
        if tensor.offset < position:
            raise InputError(f"{file.path}: the header places {name} over other data. Download the file again.")
        position = tensor.offset + tensor.nbytes
        if file.size is not None and position > file.size:
            raise InputError(f"{file.path} is cut short: it ends at byte {file.size:,}, in {name}. Download it again.")


class _Cursor:
    """Reads more of the file as it needs it, since a header does not state its length."""

    def __init__(self, file: GgufFile) -> None:
        self.file = file
        self.data = b""
        self.position = 0

    def take(self, size: int) -> bytes:
        end = self.position + size
        if end > len(self.data):
            self._read_to(end)
        self.position = end
        return self.data[end - size : end]

    def count(self) -> int:
        (count,) = _LENGTH.unpack(self.take(8))
        if count > MAX_HEADER_BYTES:
            raise ValueError(f"it gives a length of {count:,}")
        return count

    def string(self) -> str:
        return self.take(self.count()).decode(errors="replace")

    def value_type(self) -> GGUFValueType:
        return GGUFValueType(self.number(GGUFValueType.UINT32))

    def value(self, kind: GGUFValueType) -> Any:
        if kind == GGUFValueType.STRING:
            return self.string()
        if kind != GGUFValueType.ARRAY:
            return self.number(kind)
        item_kind = self.value_type()
        count = self.count()
        if item_kind == GGUFValueType.ARRAY:
            raise ValueError("it has an array of arrays, which llama.cpp refuses too")
        if item_kind == GGUFValueType.STRING:
            return [self.string() for _ in range(count)]
        return self.numbers(item_kind, count)

    def number(self, kind: GGUFValueType) -> Any:
        (value,) = self.numbers(kind, 1)
        return shortest_float(value) if kind == GGUFValueType.FLOAT32 else value

    def numbers(self, kind: GGUFValueType, count: int) -> list[Any]:
        dtype = np.dtype(_NUMBER_FORMATS[kind])
        return np.frombuffer(self.take(count * dtype.itemsize), dtype).tolist()

    def _read_to(self, end: int) -> None:
        if end > MAX_HEADER_BYTES:
            raise ValueError(f"it is longer than {MAX_HEADER_BYTES:,} bytes")
        size = min(max(end, 4 * len(self.data), _FIRST_BYTES), MAX_HEADER_BYTES)
        self.data = self.file.read(0, size)
        if end > len(self.data):
            raise InputError(f"{self.file.path} is cut short: it ends inside its header. Download it again.")


def shortest_float(value: float) -> float:
    """The number that a config had before it was rounded to float32: 1e-05, and not 9.999999747e-06."""
    return float(str(np.float32(value)))
