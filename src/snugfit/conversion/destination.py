"""An output checkpoint: every tensor's name and size, known before any work, and then its bytes."""

import shutil
from dataclasses import dataclass
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any

import torch

from snugfit.checkpoint.copying import SideFiles, copy_files
from snugfit.checkpoint.header import TensorSpec
from snugfit.checkpoint.jsonfile import write_json
from snugfit.checkpoint.localpaths import remove_local_paths
from snugfit.checkpoint.reader import CONFIG, Checkpoint
from snugfit.checkpoint.writer import ShardWriter
from snugfit.conversion.compatibility.plan import Move, Plan
from snugfit.formats.codecs import encode_weight, read_weight
from snugfit.formats.codecs.tensors import DTYPES, write_tensors
from snugfit.formats.layouts.catalog import OLD_CONFIGS
from snugfit.formats.layouts.writing import quantization_config, tensor_specs
from snugfit.weights import Weight

_ABOUT_WEIGHTS = ("quantization_config", "compression_config", "sparsity_config", "transformers_weights")


@dataclass(frozen=True)
class Destination:
    source: Checkpoint
    plan: Plan
    side_files: SideFiles

    @cached_property
    def specs(self) -> dict[str, TensorSpec]:
        specs: dict[str, TensorSpec] = {}
        for move in self.plan.moves:
            specs |= {name: self.source.tensors[stored] for name, stored in self._copies(move).items()}
            if move.target.scheme:
                specs |= tensor_specs(self.plan.format, move.target, move.target.scheme)
            elif move.dtype:
                specs[move.target.name] = TensorSpec(move.dtype, move.target.shape)
        return specs | self.plan.added

    @property
    def tensor_bytes(self) -> int:
        return sum(spec.nbytes for spec in self.specs.values())

    @property
    def disk_bytes(self) -> int:
        return self.tensor_bytes + sum((self.source.folder / path).stat().st_size for path in self.side_files.paths)

    @property
    def bits_per_weight(self) -> float:
        """Of the quantized layers, scales included."""
        layers = {entry: entry.scheme for entry in self.plan.entries.values() if entry.scheme}
        if not layers:
            return 8 * self.tensor_bytes / sum(prod(spec.shape) for spec in self.specs.values())
        size = sum(
            spec.nbytes for e, scheme in layers.items() for spec in tensor_specs(self.plan.format, e, scheme).values()
        )
        return 8 * size / sum(prod(entry.shape) for entry in layers)

    def begin(self, folder: Path) -> ShardWriter:
        """Writes all that is not quantized."""
        copy_files(self.source.folder, self.side_files.paths, folder)
        writer = ShardWriter(folder, self.specs)
        for move in self.plan.moves:
            copies = self._copies(move)
            for name, stored in copies.items():
                writer.write(name, self.source.pieces(stored))
            if move.dtype and not copies:
                weight = read_weight(self.source, move.source)
                write_tensors(writer, {move.target.name: _grown(weight, move).dequantize(DTYPES[move.dtype])})
        return writer

    def reopen(self, folder: Path, checksums: dict[str, int]) -> ShardWriter:
        return ShardWriter(folder, self.specs, checksums=checksums)

    def renew_side_files(self, writer: ShardWriter) -> None:
        """The run that began the folder may have copied files that this one leaves out."""
        for path in set(writer.folder.iterdir()) - writer.headers.keys():
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
        copy_files(self.source.folder, self.side_files.paths, writer.folder)

    def write(self, writer: ShardWriter, move: Move, weight: Weight) -> None:
        target, weight = move.target, _grown(weight, move)
        write_tensors(writer, encode_weight(target, weight) if target.scheme else {target.name: weight.dequantize()})

    def finish(self, writer: ShardWriter, **changes: Any) -> None:
        writer.finish()
        config = _without_quantization(self.source.config | changes, self.plan.format == "bf16")
        if quantization := quantization_config(self.plan.format, self.plan.entries.values(), self.plan.added):
            config["quantization_config"] = quantization
            if self.plan.format == "gptq":  # where its own libraries look
                write_json(writer.folder / OLD_CONFIGS[0], quantization)
        write_json(writer.folder / CONFIG, config)
        remove_local_paths(writer.folder)

    def _copies(self, move: Move) -> dict[str, str]:
        """Tensors that pass byte for byte: the new name to the old."""
        source, target = move.source, move.target
        if target.scheme:
            return {name: source.stem + name.removeprefix(target.stem) for name in target.tensors}
        stored = self.source.tensors[source.tensors[0]]
        same = source.scheme is None and (stored.dtype, stored.shape) == (move.dtype, target.shape)
        return {target.name: source.tensors[0]} if same else {}


def _grown(weight: Weight, move: Move) -> Weight:
    """Tokens that are added to a vocabulary repeat its first row."""
    if move.target.shape == move.source.shape:
        return weight
    rows = torch.arange(move.target.shape[0])
    return weight.rows(rows.where(rows < move.source.shape[0], 0))


def _without_quantization(config: dict[str, Any], to_bfloat16: bool) -> dict[str, Any]:
    def value(key: str) -> Any:
        if key.endswith("_config") and isinstance(config[key], dict):
            return _without_quantization(config[key], to_bfloat16)
        return "bfloat16" if to_bfloat16 and key in ("dtype", "torch_dtype") else config[key]

    return {key: value(key) for key in config if key not in _ABOUT_WEIGHTS}
