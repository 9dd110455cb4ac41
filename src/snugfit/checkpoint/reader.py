"""A checkpoint opened from its headers. Tensor data is read on demand and never mapped."""

import os
from collections.abc import Iterator
from pathlib import PurePosixPath

from snugfit.checkpoint.header import StoredTensor, read_header
from snugfit.checkpoint.jsonfile import read_json
from snugfit.checkpoint.locate import locate
from snugfit.errors import InputError

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
SINGLE_SHARD = "model.safetensors"
PIECE_BYTES = 16 * 2**20


class Checkpoint:
    def __init__(self, model: str | os.PathLike[str]) -> None:
        self.folder = locate(model)
        if not (self.folder / CONFIG).is_file():
            raise InputError(f"{self.folder} has no {CONFIG}, so it is not a checkpoint.")
        self.config = read_json(self.folder / CONFIG)
        self.tensors: dict[str, StoredTensor] = {}
        listed = self._read_index()
        self.shards = sorted(set(listed.values())) or self._unlisted_shards()
        for shard in self.shards:
            self._add_shard(shard)
        for name, shard in listed.items():
            if name not in self.tensors:
                raise InputError(f"{self.folder / INDEX} puts {name} in {shard}, which does not hold it.")

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def read_into(self, name: str, buffer: memoryview, start: int = 0) -> None:
        tensor = self.tensors[name]
        with tensor.path.open("rb") as file:
            file.seek(tensor.offset + start)
            if file.readinto(buffer) != buffer.nbytes:
                raise InputError(f"{tensor.path} was cut short while {name} was being read.")

    def pieces(self, name: str) -> Iterator[memoryview]:
        size = self.tensors[name].nbytes
        for start in range(0, size, PIECE_BYTES):
            piece = memoryview(bytearray(min(PIECE_BYTES, size - start)))
            self.read_into(name, piece, start)
            yield piece

    def _read_index(self) -> dict[str, str]:
        path = self.folder / INDEX
        if not path.is_file() or (self.folder / SINGLE_SHARD).is_file():  # transformers prefers the single file too
            return {}
        listed = read_json(path).get("weight_map")
        if not isinstance(listed, dict) or not all(isinstance(shard, str) for shard in listed.values()):
            raise InputError(f"{path} has no weight_map from tensor names to file names.")
        for shard in set(listed.values()):
            if PurePosixPath(shard).is_absolute() or ".." in PurePosixPath(shard).parts:
                raise InputError(f"{path} points to {shard}, outside the model's folder.")
            if not (self.folder / shard).is_file():
                raise InputError(f"{self.folder / shard} is missing, though {INDEX} lists it. Download it again.")
        return listed

    def _unlisted_shards(self) -> list[str]:
        if not (self.folder / SINGLE_SHARD).is_file():
            raise InputError(f"{self.folder} has neither {SINGLE_SHARD} nor {INDEX}. Weights must be safetensors.")
        return [SINGLE_SHARD]

    def _add_shard(self, shard: str) -> None:
        for name, tensor in read_header(self.folder / shard).items():
            if name in self.tensors:
                raise InputError(f"{name} is stored twice, in {self.tensors[name].path} and in {tensor.path}.")
            self.tensors[name] = tensor
