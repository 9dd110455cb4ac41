"""Tensors whose rows a GGUF holds in another order or form. They are put right as they are read."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from gguf import dequantize
from numpy.typing import NDArray

from snugfit.checkpoint.gguf.header import TensorInfo
from snugfit.checkpoint.header import StoredTensor
from snugfit.utils.errors import InputError

# Takes the first row and the one after the last. Gives bytes or floats, with a row of the result for each.
RowReader = Callable[[int, int], NDArray[np.generic]]


@dataclass(frozen=True)
class DerivedTensor(StoredTensor):
    read_rows: RowReader = field(compare=False)

    def read_into(self, buffer: memoryview, start: int) -> None:
        buffer[:] = self._bytes(start, start + buffer.nbytes).data

    def read_strided(self, buffer: memoryview, start: int, stride: int, count: int) -> None:
        size = buffer.nbytes // count
        span = self._bytes(start, start + (count - 1) * stride + size)
        pieces = np.lib.stride_tricks.sliding_window_view(span, size)[::stride]
        np.frombuffer(buffer, np.uint8).reshape(count, size)[:] = pieces

    def _bytes(self, start: int, stop: int) -> NDArray[np.uint8]:
        row_bytes = self.nbytes // self.shape[0]
        first_row = start // row_bytes
        rows = self.read_rows(first_row, math.ceil(stop / row_bytes))
        data = np.ascontiguousarray(rows).reshape(-1).view(np.uint8)
        skipped = first_row * row_bytes
        return data[start - skipped : stop - skipped]


def stored_rows(tensor: TensorInfo) -> RowReader:
    """The bytes of each index of the first dimension."""
    row_bytes = tensor.nbytes // tensor.shape[0]

    def read(start: int, stop: int) -> NDArray[np.uint8]:
        size = (stop - start) * row_bytes
        data = tensor.file.read(tensor.offset + start * row_bytes, size)
        if len(data) != size:
            raise InputError(f"{tensor.file.path} was cut short while it was being read.")
        return np.frombuffer(data, np.uint8).reshape(-1, row_bytes)

    return read


def float_rows(tensor: TensorInfo) -> RowReader:
    read_bytes = stored_rows(tensor)
    return lambda start, stop: dequantize(read_bytes(start, stop), tensor.type)


def all_floats(tensor: TensorInfo) -> NDArray[np.float32]:
    data = np.frombuffer(tensor.file.read(tensor.offset, tensor.nbytes), np.uint8)
    return dequantize(data.reshape(-1, tensor.row_bytes), tensor.type).reshape(tensor.shape)


def computed_rows(compute: Callable[[], NDArray[np.float32]]) -> RowReader:
    """For small tensors, which are made whole at each read."""
    return lambda start, stop: compute()[start:stop]


def gathered_rows(readers: Sequence[RowReader], positions: Sequence[NDArray[np.int64]]) -> RowReader:
    """`positions` says, for each reader, where each of its rows belongs."""

    def read(start: int, stop: int) -> NDArray[np.generic]:
        rows = []
        places = []
        for reader, position in zip(readers, positions, strict=True):
            (needed,) = np.nonzero((start <= position) & (position < stop))
            if len(needed):
                span = reader(int(needed[0]), int(needed[-1]) + 1)
                rows.append(span[needed - needed[0]])
                places.append(position[needed])
        return np.concatenate(rows)[np.argsort(np.concatenate(places))]

    return read
