"""Activations on disk, where the file cache keeps them fast and counts against no cap, or on a GPU with room."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

import torch
from torch import Tensor

from snugfit.config.constants import FLOAT32_BYTES
from snugfit.formats.codecs.tensors import bytes_of
from snugfit.model.layerwise import LayerwiseRunner, Rows


class Table:
    """Float32 rows, read and written by a slice or by rising indices."""

    def __init__(self, file: IO[bytes], rows: int, width: int, is_for_gpu: bool) -> None:
        self.file, self.width = file, width
        self._buffer = partial(torch.empty, dtype=torch.float32, device="cpu", pin_memory=is_for_gpu)
        file.truncate(rows * width * FLOAT32_BYTES)

    def __getitem__(self, index: slice | Tensor) -> Tensor:
        count = index.stop - index.start if isinstance(index, slice) else len(index)
        values = self._buffer(count, self.width)
        for run in self._runs(index, values):
            self.file.readinto(run)  # type: ignore[attr-defined]
        return values

    def __setitem__(self, index: slice | Tensor, values: Tensor) -> None:
        values = values.detach().contiguous() if values.is_cpu else self._buffer(values.shape).copy_(values.detach())
        for run in self._runs(index, values):
            self.file.write(run)

    def sync(self) -> None:
        self.file.flush()
        os.fsync(self.file.fileno())

    def close(self) -> None:
        self.file.close()

    def _runs(self, index: slice | Tensor, values: Tensor) -> Iterator[memoryview]:
        """The bytes of each run of adjacent rows, with the file's position at that run."""
        data, size = bytes_of(values), self.width * FLOAT32_BYTES
        if isinstance(index, slice):
            starts, places = [0], [index.start]
        else:
            starts = [0, *((index.diff() != 1).nonzero()[:, 0] + 1).tolist()]
            places = index[starts].tolist()
        for place, (start, stop) in zip(places, pairwise([*starts, len(values)]), strict=True):
            self.file.seek(place * size)
            yield data[start * size : stop * size]


class GpuTable:
    def __init__(self, values: Tensor) -> None:
        self.values = values

    def __getitem__(self, index: slice | Tensor) -> Tensor:
        return self.values[index].clone()

    def __setitem__(self, index: slice | Tensor, values: Tensor) -> None:
        self.values[index] = values.to(self.values.device)


class Scratch(ExitStack):
    """Tables with a row for each token. All are closed with it."""

    def __init__(self, folder: Path, layerwise: LayerwiseRunner, gpu_budget: int = 0) -> None:
        super().__init__()
        self.folder, self.layerwise, self.gpu_budget = folder, layerwise, gpu_budget
        self._spare: dict[int, list[Rows]] = defaultdict(list)
        self._lent: list[tuple[int, Rows]] = []

    def table(self, width: int) -> Table:
        """One with no name, which a kill leaves no trace of."""
        return self._table(TemporaryFile(dir=self.folder), width)

    def kept(self, name: str, width: int) -> Table:
        (self.folder / name).touch()
        return self._table((self.folder / name).open("r+b"), width)

    def borrowed(self, width: int) -> Rows:
        """One that may hold anything, until `lending` ends. Writing over a file is faster than growing one."""
        table = self._on_gpu(width) or (self._spare[width].pop() if self._spare[width] else self.table(width))
        self._lent.append((width, table))
        return table

    def at_hand(self, table: Table) -> Rows:
        """A copy on the GPU, if there is room, until `lending` ends."""
        if not (copy := self._on_gpu(table.width)):
            return table
        for batch in self.layerwise.batches:
            copy[batch.rows] = table[batch.rows]
        self._lent.append((table.width, copy))
        return copy

    @contextmanager
    def lending(self) -> Iterator[None]:
        room = self.gpu_budget
        yield
        for width, table in self._lent:
            self._spare[width] += [table] * isinstance(table, Table)
        self._lent, self.gpu_budget = [], room

    def _on_gpu(self, width: int) -> GpuTable | None:
        if (size := self.layerwise.tokens * width * FLOAT32_BYTES) > self.gpu_budget:
            return None
        self.gpu_budget -= size
        return GpuTable(torch.empty(self.layerwise.tokens, width, dtype=torch.float32, device=self.layerwise.device))

    def _table(self, file: IO[bytes], width: int) -> Table:
        return self.enter_context(
            closing(Table(file, self.layerwise.tokens, width, self.layerwise.device.type != "cpu"))
        )
