"""Activations on disk. The system's file cache keeps them fast where there is room, and never counts against a cap."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

import torch
from torch import Tensor

from snugfit.formats.tensors import bytes_of

FLOAT_BYTES = 4


class Table:
    """Float32 rows, read and written by a slice or by rising indices."""

    def __init__(self, file: IO[bytes], rows: int, width: int) -> None:
        self.file, self.width = file, width
        file.truncate(rows * width * FLOAT_BYTES)

    def __getitem__(self, index: slice | Tensor) -> Tensor:
        count = index.stop - index.start if isinstance(index, slice) else len(index)
        values = torch.empty(count, self.width, dtype=torch.float32, device="cpu")
        for run in self._runs(index, values):
            self.file.readinto(run)  # type: ignore[attr-defined]
        return values

    def __setitem__(self, index: slice | Tensor, values: Tensor) -> None:
        for run in self._runs(index, values.detach().cpu().contiguous()):
            self.file.write(run)

    def sync(self) -> None:
        self.file.flush()
        os.fsync(self.file.fileno())

    def close(self) -> None:
        self.file.close()

    def _runs(self, index: slice | Tensor, values: Tensor) -> Iterator[memoryview]:
        """The bytes of each run of adjacent rows, with the file's position at that run."""
        data, size = bytes_of(values), self.width * FLOAT_BYTES
        if isinstance(index, slice):
            starts, places = [0], [index.start]
        else:
            starts = [0, *((index.diff() != 1).nonzero()[:, 0] + 1).tolist()]
            places = index[starts].tolist()
        for place, (start, stop) in zip(places, pairwise([*starts, len(values)]), strict=True):
            self.file.seek(place * size)
            yield data[start * size : stop * size]


class Scratch(ExitStack):
    """Tables with a row for each token. All are closed with it."""

    def __init__(self, folder: Path, rows: int) -> None:
        super().__init__()
        self.folder, self.rows = folder, rows
        self._spare: dict[int, list[Table]] = defaultdict(list)
        self._lent: list[Table] = []

    def table(self, width: int) -> Table:
        """One with no name, which a kill leaves no trace of. Its rows start at zero."""
        return self.enter_context(closing(Table(TemporaryFile(dir=self.folder), self.rows, width)))

    def borrowed(self, width: int) -> Table:
        """One that may hold anything, until `lending` ends. Writing over a file is faster than growing one."""
        self._lent.append(self._spare[width].pop() if self._spare[width] else self.table(width))
        return self._lent[-1]

    @contextmanager
    def lending(self) -> Iterator[None]:
        yield
        for table in self._lent:
            self._spare[table.width].append(table)
        self._lent.clear()

    def kept(self, name: str, width: int) -> Table:
        (self.folder / name).touch()
        return self.enter_context(closing(Table((self.folder / name).open("r+b"), self.rows, width)))
