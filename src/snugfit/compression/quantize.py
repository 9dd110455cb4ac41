"""Walks the model, and writes each layer as soon as it is solved."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from snugfit.checkpoint.writer import ShardWriter
from snugfit.compatibility.plan import Move
from snugfit.compression.calibrate import BlockCalibration, start_pairs
from snugfit.conversion.destination import Destination
from snugfit.data.windows import Window
from snugfit.formats import read_weight
from snugfit.formats.tensors import DTYPES
from snugfit.model.devices import matmul_precision
from snugfit.model.loader import Loader
from snugfit.model.skeleton import Skeleton
from snugfit.progress import Update
from snugfit.quant.grid import Grid
from snugfit.quant.nearest import round_to_nearest
from snugfit.quant.solver import Solution

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Quantizer:
    source: Skeleton
    moves: dict[str, Move]  # by module name
    windows: list[Window]  # with none, layers are rounded to nearest
    positive_scales: bool
    device: torch.device

    def write(self, destination: Destination, writer: ShardWriter, update: Update) -> dict[str, str]:
        """Returns the layers that the solver treated specially, and how."""
        fallbacks = {}
        with matmul_precision(self.device, fast=True):
            for name, solution in self._solutions(update):
                destination.write(writer, self.moves[name], solution.weight)
                if solution.fallback:
                    fallbacks[self.moves[name].source.stem] = solution.fallback
        if fallbacks:
            example = ": ".join(next(iter(fallbacks.items())))
            log.warning(
                "%d layers had too little to calibrate on (%s). The report lists them.", len(fallbacks), example
            )
        return fallbacks

    def _solutions(self, update: Update) -> Iterator[tuple[str, Solution]]:
        source, loader = self.source, Loader.exact(self.source, self.device)
        yield from (self._nearest(name) for name in (source.embedding_name, source.head_name) if name in self.moves)
        pairs = start_pairs(loader, self.windows) if self.windows else []
        for index, block in enumerate(source.block_names):
            update(f"layer {index + 1}/{len(source.blocks)}", index / len(source.blocks))
            grids = {n: self._grid(f"{block}.{n}") for n, _ in source.linears(index) if f"{block}.{n}" in self.moves}
            if pairs:
                for name, solution in BlockCalibration(loader, index, grids, pairs).solutions():
                    yield f"{block}.{name}", solution
            else:
                yield from (self._nearest(f"{block}.{name}") for name in grids)

    def _nearest(self, name: str) -> tuple[str, Solution]:
        weight = read_weight(self.source.checkpoint, self.moves[name].source).to(self.device)
        return name, Solution(round_to_nearest(weight, self._grid(name)))

    def _grid(self, name: str) -> Grid:
        entry = self.moves[name].target
        assert entry.scheme
        group_size = entry.scheme.group_size or entry.shape[1]
        return Grid(entry.scheme.bits, group_size, DTYPES[entry.scheme.scale_dtype], self.positive_scales)
