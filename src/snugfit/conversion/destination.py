"""The output checkpoint. Every tensor's name and size is known in advance, and its bytes are written later."""

import shutil
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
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
from snugfit.formats.layouts import mxfp4
from snugfit.formats.layouts.catalog import OLD_CONFIGS
from snugfit.formats.layouts.writing import quantization_config, tensor_specs
from snugfit.weights import Weight

_WEIGHT_KEYS = ("quantization_config", "compression_config", "sparsity_config", "transformers_weights")


@dataclass(frozen=True)
class Destination:
    source: Checkpoint
    plan: Plan
    side_files: SideFiles

    @cached_property
    def specs(self) -> dict[str, TensorSpec]:
        specs: dict[str, TensorSpec] = {}
        for move in self.plan.moves:
            for name, source_name in self._copies(move).items():
                specs[name] = self.source.tensors[source_name]
            if move.target.scheme:
                specs |= tensor_specs(self.plan.format, move.target, move.target.scheme)
            elif move.dtype:
                shape = move.target.shape[::-1] if move.source in self.plan.transposed else move.target.shape
                specs[move.target.name] = TensorSpec(move.dtype, shape)
        return specs | self.plan.added

    @property
    def tensor_bytes(self) -> int:
        return sum(spec.nbytes for spec in self.specs.values())

    @property
    def disk_bytes(self) -> int:
        side_file_bytes = sum((self.source.folder / path).stat().st_size for path in self.side_files.paths)
        return self.tensor_bytes + side_file_bytes

    @property
    def bits_per_weight(self) -> float:
        """The mean over the quantized layers, scales included, or over all tensors if none is quantized."""
        layers = {entry: entry.scheme for entry in self.plan.entries.values() if entry.scheme}
        if not layers:
            return 8 * self.tensor_bytes / sum(prod(spec.shape) for spec in self.specs.values())
        total_bytes = 0
        num_weights = 0
        for entry, scheme in layers.items():
            specs = tensor_specs(self.plan.format, entry, scheme)
            total_bytes += sum(spec.nbytes for spec in specs.values())
            num_weights += prod(entry.shape)
        return 8 * total_bytes / num_weights

    def begin(self, folder: Path) -> ShardWriter:
        """Copies the side files, lays out the shards, and writes every tensor that is not quantized."""
        copy_files(self.source.folder, self.side_files.paths, folder)
        writer = ShardWriter(folder, self.specs)
        for move in self.plan.moves:
            copies = self._copies(move)
            for name, source_name in copies.items():
                writer.write(name, self.source.pieces(source_name))
            if self._is_copied_in_parts(move):  # such a table may be larger than memory
                writer.write(move.target.name, chain.from_iterable(map(self.source.pieces, move.source.tensors)))
            elif move.dtype and not copies:
                weight = _with_added_rows(read_weight(self.source, move.source), move)
                self._write_floats(writer, move, weight.dequantize(DTYPES[move.dtype]))
        return writer

    def reopen(self, folder: Path, checksums: dict[str, int]) -> ShardWriter:
        return ShardWriter(folder, self.specs, checksums=checksums)

    def renew_side_files(self, writer: ShardWriter) -> None:
        """Replaces all but the shards on resuming, since the first run may have copied files that this one omits."""
        for path in set(writer.folder.iterdir()) - writer.headers.keys():
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
        copy_files(self.source.folder, self.side_files.paths, writer.folder)

    def write(self, writer: ShardWriter, move: Move, weight: Weight) -> None:
        weight = _with_added_rows(weight, move)
        if move.target.scheme:
            write_tensors(writer, encode_weight(move.target, weight))
        else:
            self._write_floats(writer, move, weight.dequantize())

    def finish(self, writer: ShardWriter, **config_changes: Any) -> None:
        """Writes the index and the config."""
        writer.finish()
        plan = self.plan
        config = _without_quantization(self.source.config | config_changes, to_bfloat16=self.plan.format == "bf16")
        quantization = quantization_config(plan.format, plan.entries.values(), plan.added, plan.modules)
        if plan.format == mxfp4.METHOD:  # its tensors are copied
            quantization = self.source.config.get("quantization_config")
        if quantization:
            config["quantization_config"] = quantization
            if self.plan.format == "gptq":  # GPTQ's libraries look for it in a separate file
                write_json(writer.folder / OLD_CONFIGS[0], quantization)
        write_json(writer.folder / CONFIG, config)
        remove_local_paths(writer.folder)

    def _write_floats(self, writer: ShardWriter, move: Move, values: torch.Tensor) -> None:
        write_tensors(writer, {move.target.name: values.T if move.source in self.plan.transposed else values})

    def _is_copied_in_parts(self, move: Move) -> bool:
        source = move.source
        if not (source.parts and source.has_float_rows and move.dtype and move.target.shape == source.shape):
            return False
        stored = [self.source.tensors[name] for name in source.tensors]
        return [(move.dtype, part.shape) for part in source.parts] == [(each.dtype, each.shape) for each in stored]

    def _copies(self, move: Move) -> dict[str, str]:
        """The tensors that are copied byte for byte, as a map from the output's name to the source's."""
        source = move.source
        target = move.target
        if target.scheme:  # only its activation scales are copied
            return {name: source.stem + name.removeprefix(target.stem) for name in target.tensors}
        stored = self.source.tensors[source.tensors[0]]
        is_whole = source.is_contiguous and stored.shape == target.shape
        if source.scheme is None and is_whole and stored.dtype == move.dtype:
            return {target.name: source.tensors[0]}
        return {}


def _with_added_rows(weight: Weight, move: Move) -> Weight:
    """Extends the weight to a larger vocabulary. The added rows repeat the first."""
    if move.target.shape == move.source.shape:
        return weight
    rows = torch.arange(move.target.shape[0])
    rows[move.source.shape[0] :] = 0
    return weight.rows(rows)


def _without_quantization(config: dict[str, Any], to_bfloat16: bool) -> dict[str, Any]:
    """The config, and those nested in it, without the keys that describe the source's weights."""
    cleaned = {}
    for key, value in config.items():
        if key in _WEIGHT_KEYS:
            continue
        if key.endswith("_config") and isinstance(value, dict):
            value = _without_quantization(value, to_bfloat16)
        elif to_bfloat16 and key in ("dtype", "torch_dtype"):
            value = "bfloat16"
        cleaned[key] = value
    return cleaned
