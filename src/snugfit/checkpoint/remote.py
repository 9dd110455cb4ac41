"""A checkpoint on the Hugging Face hub, opened from its headers without fetching weights."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

from snugfit.checkpoint.downloads import fetch_configs, fetch_weights
from snugfit.checkpoint.header import MAX_HEADER_BYTES, StoredTensor, parse_header
from snugfit.checkpoint.hub import Repository
from snugfit.checkpoint.locate import is_hub_name, locate, names_gguf, open_repository
from snugfit.checkpoint.reader import Checkpoint
from snugfit.utils.errors import InputError

_FIRST_BYTES = 2**17  # most headers are smaller, and so take one request


def open_headers(model: str | os.PathLike[str]) -> Checkpoint:
    return RemoteCheckpoint(model, separate_vision_encoder=False)


class RemoteCheckpoint(Checkpoint):
    """What is on this machine is opened as usual. Of an adapter and its base, either may be."""

    repository: Repository | None = None  # None if the weights are read from files

    def peek(self, name: str, size: int) -> bytes | None:
        return None if self.repository else super().peek(name, size)

    def _open(self, model: str | os.PathLike[str]) -> tuple[Path, set[str]]:
        self.repository = None
        if not is_hub_name(model):
            return super()._open(model)
        repository = open_repository(model)
        if names_gguf(model, repository.files):
            return super()._open(locate(model, weights=False))
        if repository.failure:
            fetch_weights(repository)  # nothing can be fetched, so this only checks that the cache has them
            return super()._open(repository.folder)
        fetch_configs(repository)
        self.repository = repository
        return repository.folder, {file for file in repository.files if "/" not in file}

    def _read_tensors(self, file: str) -> dict[str, StoredTensor]:
        if not self.repository:
            return super()._read_tensors(file)
        name = self.repository.name
        if file not in self.files:
            raise InputError(f"{name} lacks {file}, though its index lists it.")
        if file not in self._headers:
            raise InputError(f"{name}: {file} has no header to fetch. Download the model, and inspect the folder.")
        return parse_header(self._headers[file], Path(name, file))

    @cached_property
    def _headers(self) -> dict[str, bytes]:
        files = [file for file in self.files if file.endswith(".safetensors")]
        with ThreadPoolExecutor(8) as pool:
            return dict(zip(files, pool.map(self._fetch_header, files), strict=True))

    def _fetch_header(self, file: str) -> bytes:
        assert self.repository
        content = self.repository.read_range(file, 0, _FIRST_BYTES)
        length = int.from_bytes(content[:8], "little")
        end = 8 + min(length, MAX_HEADER_BYTES)
        if end > len(content):
            content = self.repository.read_range(file, 0, end)
        return content[8:end]
