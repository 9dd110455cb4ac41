"""Quantizes each block so that, fed by the quantized blocks before it, it gives the original model's outputs."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor

from snugfit.data.windows import Window
from snugfit.errors import NumericalError
from snugfit.kernels.cpu import CpuKernels, is_packable
from snugfit.machine import available_memory
from snugfit.model.devices import matmul_precision
from snugfit.model.families import Sublayer
from snugfit.model.loader import Loader
from snugfit.model.walk import Batch, enter
from snugfit.quant.grid import Grid
from snugfit.quant.solver import Solution, solve
from snugfit.quant.statistics import Statistics

Pair = tuple[Batch, Batch]  # the same text in the original and in the quantized model
Solutions = Iterator[tuple[str, Solution]]

# Keeping a writer's inputs spares computing them twice. Past these limits they are computed twice.
_KEEP_BYTES, _KEEP_SHARE = 2**29, 0.25


def start_pairs(loader: Loader, windows: list[Window]) -> list[Pair]:
    return [(batch, replace(batch, settled={})) for batch in enter(loader, windows)]


class BlockCalibration:
    """Layers are named from the block. Those without a grid stay in float."""

    def __init__(self, loader: Loader, index: int, grids: dict[str, Grid], pairs: list[Pair]) -> None:
        self.loader, self.grids, self.pairs = loader, grids, pairs
        self.family, self.name = loader.skeleton.family, loader.skeleton.block_names[index]
        self.source: Any = loader.block(index)
        self.working: Any = loader.twin(self.source)

    def solutions(self) -> Solutions:
        """Also carries the pairs on to the next block."""
        for sublayer in (self.family.attention, self.family.mlp):
            yield from self._solve_readers(sublayer)
            yield from self._solve_writer(sublayer)

    def _solve_readers(self, sublayer: Sublayer) -> Solutions:
        """They share an input, and so share sums taken against the original's input."""
        first = sublayer.readers[0]
        statistics = self._sum(
            first, ((q.input_of(self.working, first), o.input_of(self.source, first)) for o, q in self.pairs)
        )
        for name in sublayer.readers:
            if name in self.grids:
                yield name, self._solve(name, statistics, targets_are_inputs=True)

    def _solve_writer(self, sublayer: Sublayer) -> Solutions:
        """It narrows its input, so sums against the original's output are the cheaper ones."""
        name = sublayer.writer
        kept: list[Tensor] = []
        statistics = self._sum(name, self._writer_examples(sublayer, kept))
        if name in self.grids:
            yield name, self._solve(name, statistics, targets_are_inputs=False)
        for _, quantized in self.pairs:
            inputs = kept.pop(0).to(self.loader.device) if kept else quantized.input_of(self.working, name)
            self._settle(quantized, self.working, sublayer, inputs)

    def _writer_examples(self, sublayer: Sublayer, kept: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        name, room = sublayer.writer, min(_KEEP_BYTES, _KEEP_SHARE * available_memory())
        bias = self.source.get_submodule(name).bias
        for original, quantized in self.pairs:
            outputs = self._settle(original, self.source, sublayer, original.input_of(self.source, name))
            inputs = quantized.input_of(self.working, name)
            if (room := room - inputs.nbytes) >= 0:
                kept.append(inputs.cpu())
            yield inputs, outputs if bias is None else outputs - bias

    def _settle(self, batch: Batch, block: Any, sublayer: Sublayer, inputs: Tensor) -> Tensor:
        outputs = block.get_submodule(sublayer.writer)(inputs)
        batch.settled[sublayer.module] = outputs.cpu()
        if sublayer is self.family.mlp:
            batch.advance(block)
        return outputs

    def _sum(self, name: str, examples: Iterable[tuple[Tensor, Tensor]]) -> Statistics:
        statistics = None
        for inputs, targets in examples:
            statistics = statistics or Statistics(inputs.shape[1], targets.shape[1], inputs.device)
            statistics.add(inputs, targets)
        if statistics is None or not statistics.is_finite():
            raise NumericalError(
                f"The activations at {self.name}.{name} are not finite, though the weights are: the source model "
                "overflows float32 on the calibration text."
            )
        return statistics

    def _solve(self, name: str, statistics: Statistics, targets_are_inputs: bool) -> Solution:
        layer, grid, device = self.source.get_submodule(name), self.grids[name], self.loader.device
        weight = layer.stored.dequantize()
        with matmul_precision(device, fast=False):
            cross = weight @ statistics.cross if targets_are_inputs else statistics.cross
            solution = solve(weight, statistics.gram(), cross, statistics.tokens, grid)
        # The packed kernels are faster than float32, and their int8 activations are lost in the error of 4 bits.
        if device.type == "cpu" and grid.bits <= 4 and is_packable(grid.group_size):
            quantized = CpuKernels().linear(solution.weight, layer.bias)
        else:
            quantized = self.loader.kernels.linear(self.loader.prepare(solution.weight), layer.bias)
        self.working.set_submodule(name, quantized)
        return solution
