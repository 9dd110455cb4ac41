"""Stores packed weights on the host: in memory, or on a disk from which they are mapped while in use."""

import errno
import mmap
import os
import tempfile
import warnings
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
from snugfit.utils.numa import spread_over_nodes
from snugfit.utils.units import ceil_div
from snugfit.weights import Weight

_ALIGNMENT = 64
_ARENA_BYTES = 2**30
_HUGE_PAGE = 2**21  # the kernel may map this much around a page that is touched
_READ_AHEAD = 2**20  # the kernel truncates longer requests


class MemoryStore:
    """Lays weights end to end on huge pages, so that decoding misses the TLB less and the heap has no holes."""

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
        target = self.free[: tensor.nbytes]
        if tensor.nbytes:
            spread_over_nodes(target.numpy())
        self.free = self.free[_aligned(tensor.nbytes) :]
        return target.view(tensor.dtype).view(tensor.shape).copy_(tensor)


class _MappedFile(NamedTuple):
    file: IO[bytes]
    mapping: mmap.mmap
    data: Tensor  # the mapping as bytes


class _Region(NamedTuple):
    mapped: _MappedFile
    start: int
    size: int


class DiskStore:
    """Float weights are mapped from the checkpoint itself. Packed ones are first written to a temporary file."""

    def __init__(self, folder: Path, capacity: int, exit_stack: ExitStack) -> None:
        self.folder = folder
        self.capacity = capacity
        self.exit_stack = exit_stack
        self.files: dict[Path | None, _MappedFile] = {}  # None is the temporary file, which has no name
        self.written = 0
        self.reader = exit_stack.enter_context(ThreadPoolExecutor(1, "snugfit-disk"))

    def view(self, stored: StoredTensor, start: int, shape: tuple[int, ...]) -> Tensor | None:
        """Maps a stored tensor from element `start` on. Returns None if it cannot be mapped."""
        dtype = DTYPES[stored.dtype]
        if type(stored) is not StoredTensor or stored.offset % dtype.itemsize:
            return None
        if stored.path not in self.files:
            self._map(stored.path, self.exit_stack.enter_context(stored.path.open("rb")))
        offset = stored.offset + start * dtype.itemsize
        size = prod(shape) * dtype.itemsize
        return self.files[stored.path].data[offset : offset + size].view(dtype).view(shape)

    def keep(self, weight: Weight) -> Weight:
        """Returns the weight with all its tensors mapped from disk."""
        kept = weight.with_tensors(lambda tensor: tensor if self._region(tensor) else self._write(tensor))
        self.release_all()
        return kept

    def release_all(self) -> None:
        """Drops every mapped page from the process's memory."""
        for mapped in self.files.values():
            mapped.mapping.madvise(mmap.MADV_DONTNEED)

    def release_after(self, module: nn.Module, weights: list[Weight]) -> None:
        """Drops the pages of these weights each time that `module` has run."""
        regions = self._regions(weights)

        def hook(*_: object) -> None:
            _release(regions)

        module.register_forward_hook(hook)

    def read_ahead_at(self, module: nn.Module, weights: list[Weight]) -> None:
        """Starts to read these weights into the page cache each time that `module` starts."""
        if not hasattr(os, "posix_fadvise"):
            return
        regions = self._regions(weights)

        def hook(*_: object) -> None:
            self.reader.submit(_read_ahead, regions)

        module.register_forward_pre_hook(hook)

    def _regions(self, weights: list[Weight]) -> list[_Region]:
        regions = [self._region(tensor) for weight in weights for tensor in weight.tensors]
        return [region for region in regions if region]

    def _region(self, tensor: Tensor) -> _Region | None:
        """Returns the part of a file that the tensor is mapped from, or None if it is not mapped."""
        for mapped in self.files.values():
            start = tensor.data_ptr() - mapped.data.data_ptr()
            if 0 <= start < len(mapped.data):
                return _Region(mapped, start, tensor.nbytes)
        return None

    def _write(self, tensor: Tensor) -> Tensor:
        start = self.written
        try:
            mapped = self._temporary_file()
            mapped.file.seek(start)
            mapped.file.write(bytes_of(tensor.contiguous()))
            mapped.file.flush()
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise DoesNotFitError(
                    f"The disk of {self.folder} is full. Choose another with --disk-cache-dir."
                ) from None
            raise
        self.written += _aligned(tensor.nbytes)
        return mapped.data[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)

    def _temporary_file(self) -> _MappedFile:
        if None not in self.files:
            self.folder.mkdir(parents=True, exist_ok=True)
            file = self.exit_stack.enter_context(tempfile.TemporaryFile(dir=self.folder))  # noqa: SIM115
            file.truncate(self.capacity)  # it stays sparse until it is written
            self._map(None, file)
        return self.files[None]

    def _map(self, key: Path | None, file: IO[bytes]) -> None:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        with warnings.catch_warnings(action="ignore"):  # torch has no read-only tensors
            self.files[key] = _MappedFile(file, mapping, torch.frombuffer(mapping, dtype=torch.uint8))


def _aligned(size: int) -> int:
    return ceil_div(size, _ALIGNMENT) * _ALIGNMENT


def _release(regions: list[_Region]) -> None:
    """Also drops a huge page on either side of each region, which the kernel may have mapped with it."""
    for mapped, start, size in regions:
        page_start = start - start % _HUGE_PAGE
        length = start - page_start + size + 2 * _HUGE_PAGE
        mapped.mapping.madvise(mmap.MADV_DONTNEED, max(0, page_start - _HUGE_PAGE), length)


def _read_ahead(regions: list[_Region]) -> None:
    for mapped, start, size in regions:
        end = start + size
        for offset in range(start, end, _READ_AHEAD):
            os.posix_fadvise(mapped.file.fileno(), offset, min(_READ_AHEAD, end - offset), os.POSIX_FADV_WILLNEED)
