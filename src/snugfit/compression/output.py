"""The output checkpoint: every tensor's name and size, known before any work, and then its bytes."""

import logging
from dataclasses import dataclass
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any

from snugfit.checkpoint.header import TensorSpec
from snugfit.checkpoint.jsonfile import write_json
from snugfit.checkpoint.reader import CONFIG, INDEX
from snugfit.checkpoint.record import RECORD
from snugfit.checkpoint.sidefiles import copy_side_files, find_side_files
from snugfit.checkpoint.writer import ShardWriter
from snugfit.formats.tensors import DTYPES
from snugfit.layouts import Entry, Scheme, compressed_tensors
from snugfit.model.skeleton import Skeleton
from snugfit.quant.grid import Grid

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Output:
    source: Skeleton
    layers: dict[str, Entry]  # what is quantized, by module name
    scheme: Scheme
    positive_scales: bool

    def grid(self, entry: Entry) -> Grid:
        # Engines cast scales to the model's dtype, so a finer one would not survive loading.
        return Grid(self.scheme.bits, self.scheme.group_size or entry.shape[1], self.source.dtype, self.positive_scales)

    @cached_property
    def unchanged(self) -> dict[str, TensorSpec]:
        replaced = {entry.name for entry in self.layers.values()}
        return {name: tensor for name, tensor in self.source.checkpoint.tensors.items() if name not in replaced}

    @cached_property
    def quantized(self) -> dict[str, TensorSpec]:
        dtype = next(name for name, dtype in DTYPES.items() if dtype == self.source.dtype)
        return {
            name: spec
            for entry in self.layers.values()
            for name, spec in compressed_tensors.specs(entry.stem, entry.shape, self.scheme, dtype).items()
        }

    @cached_property
    def side_files(self) -> list[Path]:
        checkpoint = self.source.checkpoint
        return find_side_files(checkpoint.folder, {CONFIG, INDEX, RECORD, *checkpoint.shards})

    @property
    def tensor_bytes(self) -> int:
        return sum(spec.nbytes for spec in (self.unchanged | self.quantized).values())

    @property
    def disk_bytes(self) -> int:
        return self.tensor_bytes + sum(
            (self.source.checkpoint.folder / path).stat().st_size for path in self.side_files
        )

    @property
    def bits_per_weight(self) -> float:
        """Of the quantized layers, scales included."""
        size = sum(spec.nbytes for spec in self.quantized.values())
        return 8 * size / sum(prod(entry.shape) for entry in self.layers.values())

    def begin(self, folder: Path) -> ShardWriter:
        """Copies all that is not quantized."""
        checkpoint = self.source.checkpoint
        copy_side_files(checkpoint.folder, self.side_files, folder)
        writer = ShardWriter(folder, self.unchanged | self.quantized)
        for name in self.unchanged:
            writer.write(name, checkpoint.pieces(name))
        return writer

    def finish(self, writer: ShardWriter) -> None:
        writer.finish()
        write_json(writer.folder / CONFIG, self.source.checkpoint.config | {"quantization_config": self._config()})

    def _config(self) -> dict[str, Any]:
        source = self.source
        in_float = {f"{source.head_name}": None} | {
            alias: None
            for index, block in enumerate(source.block_names)
            for name, entry in source.linears(index)
            if f"{block}.{name}" not in self.layers
            for alias in (f"{block}.{name}", entry.stem)
        }
        ignore = [*in_float, *(f"re:.*{part}.*" for part in source.family.vision_parts)]
        targets = ["Linear", *(["Embedding"] if source.embedding_name in self.layers else [])]
        return compressed_tensors.quantization_config(dict.fromkeys(targets, self.scheme), ignore)
