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
    if not is_hub_name(model):
        return Checkpoint(model, separate_vision_encoder=False)
    repository = open_repository(model)
    if names_gguf(model, repository.files):
        return Checkpoint(locate(model, weights=False))
    if not repository.failure:
        return RemoteCheckpoint(repository)
    fetch_weights(repository)  # nothing can be fetched, so this only checks that the cache has them
    return Checkpoint(repository.folder, separate_vision_encoder=False)


class RemoteCheckpoint(Checkpoint):
    def __init__(self, repository: Repository) -> None:
        self.repository = repository
        self.name = repository.name
        super().__init__(repository.name, separate_vision_encoder=False)

    def peek(self, name: str, size: int) -> None:
        return None

    def _open(self, model: str | os.PathLike[str]) -> tuple[Path, set[str]]:
        if model != self.name:  # an adapter's base
            if not is_hub_name(model):
                return super()._open(model)
            self.repository = open_repository(model)
            self.name = self.repository.name
            vars(self).pop("_headers", None)
            if names_gguf(model, self.repository.files):
                return super()._open(locate(model, weights=False))
        fetch_configs(self.repository)
        return self.repository.folder, {file for file in self.repository.files if "/" not in file}

    def _read_tensors(self, file: str) -> dict[str, StoredTensor]:
        if file not in self.files:
            raise InputError(f"{self.name} lacks {file}, though its index lists it.")
        if file not in self._headers:
            raise InputError(f"{self.name}: {file} has no header to fetch. Download the model, and inspect the folder.")
        return parse_header(self._headers[file], Path(self.name, file))

    @cached_property
    def _headers(self) -> dict[str, bytes]:
        files = [file for file in self.files if file.endswith(".safetensors")]
        with ThreadPoolExecutor(8) as pool:
            return dict(zip(files, pool.map(self._fetch_header, files), strict=True))

    def _fetch_header(self, file: str) -> bytes:
        content = self.repository.read_range(file, 0, _FIRST_BYTES)
        length = int.from_bytes(content[:8], "little")
        end = 8 + min(length, MAX_HEADER_BYTES)
        if end > len(content):
            content = self.repository.read_range(file, 0, end)
        return content[8:end]
