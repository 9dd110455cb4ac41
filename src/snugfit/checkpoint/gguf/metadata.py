"""What a GGUF says of its model, from all of its parts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gguf import dequantize
from numpy.typing import NDArray

from snugfit.checkpoint.gguf.header import GgufFile, read_header
from snugfit.utils.errors import InputError

PROBLEMS_KEY = "snugfit.problems"  # the reasons why a file failed its verification
SMOOTHED_KEY = "snugfit.smoothed"
_MAX_TABLE_BYTES = 2**20


class Metadata:
    """A key is looked up under the architecture's name first, so `block_count` finds `llama.block_count`."""

    def __init__(self, files: Sequence[GgufFile]) -> None:
        first, *others = [read_header(file) for file in files]
        self.path = first.path
        self.values = first.metadata
        self.tensors = dict(first.tensors)
        for part in others:
            self.tensors |= part.tensors
        if self.values.get("split.count", 1) > len(files):
            raise InputError(
                f"{self.path} is one of {self.values['split.count']} parts. Give them back their names, "
                "which end like -00001-of-00002.gguf."
            )
        self.architecture = str(self.values.get("general.architecture"))

    def __getitem__(self, key: str) -> Any:
        value = self.get(key)
        if value is None:
            raise InputError(f"{self.path} lacks {self.architecture}.{key}, so its model cannot be built.")
        return value

    def get(self, key: str, default: Any = None) -> Any:
        return self.values.get(f"{self.architecture}.{key}", self.values.get(key, default))

    def per_block(self, key: str, num_blocks: int) -> list[Any]:
        """Some keys have one value for all blocks, or one for each."""
        value = self[key]
        return value[:num_blocks] if isinstance(value, list) else [value] * num_blocks

    def has(self, tensor: str) -> bool:
        """Whether the file has this tensor, by itself or in any block."""
        return any(name == tensor or name.endswith(f".{tensor}") for name in self.tensors)

    def shape(self, tensor: str) -> tuple[int, ...]:
        """That of this tensor, or of the first block's that has it."""
        for name, info in self.tensors.items():
            if name == tensor or name.endswith(f".{tensor}"):
                return info.shape
        raise InputError(f"{self.path} lacks the tensor {tensor}.")

    def table(self, name: str) -> NDArray[np.float32]:
        """The values of a small tensor that stands for a part of the config."""
        tensor = self.tensors[name]
        if tensor.nbytes > _MAX_TABLE_BYTES:
            raise InputError(f"{self.path}: {name} has shape {list(tensor.shape)}, which is too large for what it is.")
        data = np.frombuffer(tensor.file.read(tensor.offset, tensor.nbytes), np.uint8)
        return dequantize(data, tensor.type)
