"""Keeps the activations of all calibration tokens on disk, or on a GPU that has memory to spare.

On disk, the file cache keeps them fast, and does not count against the memory limit.
"""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO

import torch
from torch import Tensor

from snugfit.config.constants import FLOAT32_BYTES
from snugfit.formats.codecs.tensors import bytes_of
from snugfit.model.layerwise import LayerwiseRunner, Rows


class Table:
    """A float32 matrix [rows, width] in a file. Rows are read and written by a slice or by ascending indices."""

    def __init__(self, file: IO[bytes], rows: int, width: int, pin_memory: bool) -> None:
        self.file = file
        self.width = width
        self.pin_memory = pin_memory
        file.truncate(rows * width * FLOAT32_BYTES)

    def __getitem__(self, index: slice | Tensor) -> Tensor:
        rows = index.stop - index.start if isinstance(index, slice) else len(index)
        values = self._empty((rows, self.width))
        for run in self._seek_runs(index, values):
            self.file.readinto(run)  # type: ignore[attr-defined]
        return values

    def __setitem__(self, index: slice | Tensor, values: Tensor) -> None:
        values = values.detach()
        values = values.contiguous() if values.is_cpu else self._empty(values.shape).copy_(values)
        for run in self._seek_runs(index, values):
            self.file.write(run)

    def sync(self) -> None:
        self.file.flush()
        os.fsync(self.file.fileno())

    def close(self) -> None:
        self.file.close()

    def _empty(self, shape: tuple[int, ...]) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device="cpu", pin_memory=self.pin_memory)

    def _seek_runs(self, index: slice | Tensor, values: Tensor) -> Iterator[memoryview]:
        """For each run of adjacent rows in `index`, seeks to it in the file and yields its bytes in `values`."""
        data = bytes_of(values)
        row_bytes = self.width * FLOAT32_BYTES
        starts = [0]
        if isinstance(index, slice):
            file_rows = [index.start]
        else:
            gaps = (index.diff() != 1).nonzero()[:, 0]
            starts += (gaps + 1).tolist()
            file_rows = index[starts].tolist()
        for file_row, (start, stop) in zip(file_rows, pairwise([*starts, len(values)]), strict=True):
            self.file.seek(file_row * row_bytes)
            yield data[start * row_bytes : stop * row_bytes]


class GpuTable:
    """A table in GPU memory. Reading gives a copy, as it does from a file."""

    def __init__(self, values: Tensor) -> None:
        self.values = values

    def __getitem__(self, index: slice | Tensor) -> Tensor:
        return self.values[index].clone()

    def __setitem__(self, index: slice | Tensor, values: Tensor) -> None:
        self.values[index] = values.to(self.values.device)


@dataclass(frozen=True)
class BatchFiles:
    """Bytes for each batch, by its first row, in files that outlive the process."""

    folder: Path
    prefix: str
    suffix: str = ""

    def path(self, row: int) -> Path:
        return self.folder / f"{self.prefix}{row}{self.suffix}"

    def __getitem__(self, row: int) -> bytes:
        return self.path(row).read_bytes()

    def __setitem__(self, row: int, data: bytes) -> None:
        with self.path(row).open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())


class Scratch(ExitStack):
    """Makes tables with a row for each calibration token, and closes them all when it exits."""

    def __init__(self, folder: Path, layerwise: LayerwiseRunner, gpu_budget: int = 0) -> None:
        super().__init__()
        self.folder = folder
        self.layerwise = layerwise
        self.gpu_budget = gpu_budget  # the bytes of GPU memory that tables may still take
        self._free_tables: dict[int, list[Table]] = defaultdict(list)  # by width
        self._lent_tables: list[Table | GpuTable] = []

    def table(self, width: int) -> Table:
        """A table in a file with no name, so that a killed process leaves nothing behind."""
        return self._open_table(TemporaryFile(dir=self.folder), width)

    def temporary_folder(self) -> Path:
        return Path(self.enter_context(TemporaryDirectory(dir=self.folder)))

    def named_table(self, name: str, width: int) -> Table:
        """A table in a named file, which outlives the process and keeps what it held before."""
        path = self.folder / name
        path.touch()
        return self._open_table(path.open("r+b"), width)

    def borrow(self, width: int) -> Rows:
        """An uninitialized table, valid until `lending` ends."""
        table: Table | GpuTable | None = self._gpu_table(width)
        if table is None:
            # Writing over a file is faster than growing a new one.
            free_tables = self._free_tables[width]
            table = free_tables.pop() if free_tables else self.table(width)
        self._lent_tables.append(table)
        return table

    def on_gpu_if_fits(self, table: Table) -> Rows:
        """A copy of `table` on the GPU, valid until `lending` ends, or `table` itself if no copy fits."""
        copy = self._gpu_table(table.width)
        if copy is None:
            return table
        for batch in self.layerwise.batches:
            copy[batch.rows] = table[batch.rows]
        self._lent_tables.append(copy)
        return copy

    @contextmanager
    def lending(self) -> Iterator[None]:
        """On exit, takes back the tables that `borrow` and `on_gpu_if_fits` gave out."""
        gpu_budget = self.gpu_budget
        yield
        for table in self._lent_tables:
            if isinstance(table, Table):
                self._free_tables[table.width].append(table)
        self._lent_tables = []
        self.gpu_budget = gpu_budget

    def _gpu_table(self, width: int) -> GpuTable | None:
        nbytes = self.layerwise.tokens * width * FLOAT32_BYTES
        if nbytes > self.gpu_budget:
            return None
        self.gpu_budget -= nbytes
        return GpuTable(torch.empty(self.layerwise.tokens, width, dtype=torch.float32, device=self.layerwise.device))

    def _open_table(self, file: IO[bytes], width: int) -> Table:
        table = Table(file, self.layerwise.tokens, width, pin_memory=self.layerwise.device.type != "cpu")
        return self.enter_context(closing(table))
