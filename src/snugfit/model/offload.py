"""Where packed weights lie on the host: in memory, or on a disk from which they are mapped while in use."""

import errno
import mmap
import os
import tempfile
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from math import prod
from pathlib import Path
from typing import IO, NamedTuple

import torch
from torch import Tensor, nn

from snugfit.checkpoint.header import StoredTensor
from snugfit.formats.codecs.tensors import DTYPES, bytes_of
from snugfit.utils.errors import DoesNotFitError
from snugfit.weights import Weight

_ALIGNMENT = 64
_ARENA_BYTES = 2**30
_HUGE_PAGE = 2**21  # the kernel may map this much around a page that is touched
_READ_AHEAD = 2**20  # it cuts longer requests short


class MemoryStore:
    """Weights lie end to end on huge pages: decoding then misses the TLB less, and the heap has no holes."""

    def __init__(self) -> None:
        self.free = torch.empty(0, dtype=torch.uint8, device="cpu")

    def keep(self, weight: Weight) -> Weight:
        return weight.with_tensors(self._copy)

    def _copy(self, tensor: Tensor) -> Tensor:
        if tensor.nbytes > len(self.free):
            arena = mmap.mmap(-1, max(tensor.nbytes, _ARENA_BYTES), flags=mmap.MAP_PRIVATE)
            with suppress(AttributeError, OSError):  # not every system has huge pages
                arena.madvise(mmap.MADV_HUGEPAGE)
            self.free = torch.frombuffer(arena, dtype=torch.uint8)
        own, self.free = self.free[: tensor.nbytes], self.free[tensor.nbytes + -tensor.nbytes % _ALIGNMENT :]
        return own.view(tensor.dtype).view(tensor.shape).copy_(tensor)


class _File(NamedTuple):
    file: IO[bytes]
    mapping: mmap.mmap
    data: Tensor


class _Region(NamedTuple):
    file: _File
    start: int
    size: int


class DiskStore:
    """Float weights are mapped from the checkpoint itself. Packed ones are first written to a file with no name."""

    def __init__(self, folder: Path, capacity: int, exit_stack: ExitStack) -> None:
        self.folder, self.capacity, self.exit_stack = folder, capacity, exit_stack
        self.files: dict[Path | None, _File] = {}  # None is our own
        self.written = 0
        self.reader = exit_stack.enter_context(ThreadPoolExecutor(1, "snugfit-disk"))

    def view(self, stored: StoredTensor, start: int, shape: tuple[int, ...]) -> Tensor | None:
        """From element `start` of a stored tensor, or None where that cannot be mapped."""
        dtype = DTYPES[stored.dtype]
        if type(stored) is not StoredTensor or stored.offset % dtype.itemsize:
            return None
        if stored.path not in self.files:
            self._map(stored.path, self.exit_stack.enter_context(stored.path.open("rb")))
        data = self.files[stored.path].data[stored.offset + start * dtype.itemsize :]
        return data[: prod(shape) * dtype.itemsize].view(dtype).view(shape)

    def keep(self, weight: Weight) -> Weight:
        kept = weight.with_tensors(lambda tensor: tensor if self._region(tensor) else self._write(tensor))
        self.release_all()
        return kept

    def release_all(self) -> None:
        for file in self.files.values():
            file.mapping.madvise(mmap.MADV_DONTNEED)

    def release_after(self, module: nn.Module, weights: list[Weight]) -> None:
        self._hook(module.register_forward_hook, _release, weights)

    def read_ahead_at(self, module: nn.Module, weights: list[Weight]) -> None:
        if hasattr(os, "posix_fadvise"):
            self._hook(
                module.register_forward_pre_hook, lambda regions: self.reader.submit(_read_ahead, regions), weights
            )

    def _hook(
        self, register: Callable[..., object], act: Callable[[list[_Region]], object], weights: list[Weight]
    ) -> None:
        regions = [region for weight in weights for tensor in weight.tensors if (region := self._region(tensor))]

        def hook(*_: object) -> None:
            act(regions)

        register(hook)

    def _region(self, tensor: Tensor) -> _Region | None:
        for file in self.files.values():
            if 0 <= (start := tensor.data_ptr() - file.data.data_ptr()) < len(file.data):
                return _Region(file, start, tensor.nbytes)
        return None

    def _write(self, tensor: Tensor) -> Tensor:
        try:
            if None not in self.files:
                self.folder.mkdir(parents=True, exist_ok=True)
                file = self.exit_stack.enter_context(tempfile.TemporaryFile(dir=self.folder))  # noqa: SIM115
                file.truncate(self.capacity)  # it stays sparse until it is written
                self._map(None, file)
            own, start = self.files[None], self.written
            own.file.seek(start)
            own.file.write(bytes_of(tensor.contiguous()))
            own.file.flush()
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise DoesNotFitError(
                    f"The disk of {self.folder} is full. Choose another with --disk-cache-dir."
                ) from None
            raise
        self.written += tensor.nbytes + -tensor.nbytes % _ALIGNMENT
        return own.data[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)

    def _map(self, key: Path | None, file: IO[bytes]) -> None:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        with warnings.catch_warnings(action="ignore"):  # torch has no read-only tensors
            self.files[key] = _File(file, mapping, torch.frombuffer(mapping, dtype=torch.uint8))


def _release(regions: list[_Region]) -> None:
    for file, start, size in regions:
        first = start - start % _HUGE_PAGE
        file.mapping.madvise(mmap.MADV_DONTNEED, max(0, first - _HUGE_PAGE), start - first + size + 2 * _HUGE_PAGE)


def _read_ahead(regions: list[_Region]) -> None:
    for file, start, size in regions:
        for offset in range(start, start + size, _READ_AHEAD):
            os.posix_fadvise(
                file.file.fileno(), offset, min(_READ_AHEAD, start + size - offset), os.POSIX_FADV_WILLNEED
            )
