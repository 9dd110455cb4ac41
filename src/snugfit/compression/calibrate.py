"""Quantizes each block so that, fed by the quantized blocks before it, it gives the original model's outputs."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from snugfit.data.windows import Window
from snugfit.errors import NumericalError
from snugfit.model.devices import matmul_precision
from snugfit.model.loader import Loader
from snugfit.model.walk import Batch, enter
from snugfit.quant.grid import Grid
from snugfit.quant.solver import Solution, solve
from snugfit.quant.statistics import Statistics
from snugfit.weights import DenseWeight

Examples = Iterable[tuple[Tensor, Tensor]]  # a layer's inputs in the quantized model, and what they should predict
RESIDUAL = float(os.environ.get("RESIDUAL", 0))


class Calibration:
    """Carries the text through the original and through the quantized model, side by side."""

    def __init__(self, loader: Loader, windows: list[Window]) -> None:
        self.loader = loader
        self.family = loader.skeleton.family
        self.pairs = [(batch, replace(batch)) for batch in enter(loader, windows)]

    def quantize_block(self, index: int, grids: dict[str, Grid]) -> Iterator[tuple[str, Solution]]:
        """Blocks must come in order. Layers are named from the block, and those without a grid stay in float."""
        self.name, self.grids = self.loader.skeleton.block_names[index], grids
        self.source = self.loader.block(index)
        self.working = self.loader.twin(self.source)
        family, device = self.family, self.loader.device

        yield from self._solve_readers(family.attention_inputs)

        # Attention is costly and its result is small, so each stream computes it once.
        output = family.attention_output
        yield from self._solve_writer(output, self._attention_examples(output))
        for _, quantized in self.pairs:
            quantized.attention = self.working.get_submodule(output)(self.contexts.pop(0).to(device)).cpu()

        yield from self._solve_readers(family.mlp_inputs)
        yield from self._solve_writer(family.mlp_output, self._mlp_examples(family.mlp_output))
        for _, quantized in self.pairs:
            quantized.advance(self.working)
        del self.source, self.working

    def _attention_examples(self, name: str) -> Examples:
        self.contexts = []
        for original, quantized in self.pairs:
            drift = self._drift(original, quantized)
            outputs = self.source.get_submodule(name)(original.input_of(self.source, name))
            original.attention = outputs.cpu()
            inputs = quantized.input_of(self.working, name)
            self.contexts.append(inputs.cpu())
            yield inputs, outputs + drift

    def _mlp_examples(self, name: str) -> Examples:
        for original, quantized in self.pairs:
            drift = self._drift(original, quantized)
            outputs: list[Tensor] = []
            with self.source.get_submodule(name).register_forward_hook(lambda *call: outputs.append(call[2][0])):
                original.advance(self.source)
            yield quantized.input_of(self.working, name), outputs[0] + drift

    def _drift(self, original: Batch, quantized: Batch) -> Tensor | float:
        if not self.family.plain_block or not RESIDUAL:
            return 0.0
        drift = (original.hidden - quantized.hidden)[0]
        if quantized.attention is not None and original.attention is not None:
            drift += original.attention - quantized.attention
        return RESIDUAL * drift.to(self.loader.device)

    def _solve_readers(self, names: tuple[str, ...]) -> Iterator[tuple[str, Solution]]:
        """Layers that share an input. They share their sums too, taken against the original's inputs."""
        statistics = self._sum(
            names[0],
            ((q.input_of(self.working, names[0]), o.input_of(self.source, names[0])) for o, q in self.pairs),
        )
        for name in names:
            if name in self.grids:
                yield name, self._solve(name, statistics, None)

    def _solve_writer(self, name: str, examples: Examples) -> Iterator[tuple[str, Solution]]:
        """A layer that narrows its input, so that sums against the original's outputs are the cheaper ones."""
        bias = _layer(self.source, name).bias
        statistics = self._sum(name, ((x, y if bias is None else y - bias) for x, y in examples))
        if name in self.grids:
            yield name, self._solve(name, statistics, statistics.cross)

    def _sum(self, name: str, examples: Examples) -> Statistics:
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

    def _solve(self, name: str, statistics: Statistics, cross: Tensor | None) -> Solution:
        layer = _layer(self.working, name)
        weight = layer.stored.dequantize()
        with matmul_precision(self.loader.device, fast=False):
            cross = weight @ statistics.cross if cross is None else cross
            solution = solve(weight, statistics.gram(), cross, statistics.tokens, self.grids[name])
        layer.stored = DenseWeight(solution.weight.dequantize())
        return solution


def _layer(block: nn.Module, name: str) -> Any:
    return block.get_submodule(name)
