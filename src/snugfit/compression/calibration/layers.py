"""Quantizes the layers that read one input, from examples of that input and of what they should give."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from snugfit.compression.calibration.data_parallel import DataParallelGroup
from snugfit.compression.calibration.tasks import Method, Results, Task
from snugfit.formats.layouts.names import fused_set
from snugfit.kernels.cpu.kernels import CpuKernels
from snugfit.model.devices import matmul_precision
from snugfit.model.lazy import LazyLinear, release
from snugfit.quantization.factor import HessianFactor, factorize
from snugfit.quantization.grid import Grid
from snugfit.quantization.nearest import largest_magnitude, round_to_nearest
from snugfit.quantization.pruning import QUAD
from snugfit.quantization.schemes import grid_of, needs_peak
from snugfit.quantization.solver import row_slices, solve
from snugfit.quantization.statistics import LayerStatistics
from snugfit.utils.errors import InputError, NumericalError
from snugfit.utils.machine import return_freed_memory
from snugfit.weights import CodebookWeight, DenseWeight, IntegerWeight, Weight


class Example(NamedTuple):
    inputs: Tensor  # in the quantized model
    targets: Tensor  # the original's inputs or outputs
    emphasis: Tensor | None = None  # [tokens, 1]


@dataclass
class LayerSolver:
    """Layers are named from `root`, whose own name is `prefix`."""

    root: nn.Module
    prefix: str
    tasks: dict[str, Task]
    method: Method
    ranks: DataParallelGroup
    results: Results
    dtype: torch.dtype  # that engines will run the model in
    done: set[str] = field(default_factory=set)

    def fit(self, stage: Iterable[str], examples: Iterable[Example], *, to_outputs: bool) -> dict[str, nn.Module]:
        """Returns the quantized layers, ready to run. Only a stage of one can have outputs as its targets."""
        names = [name for name in stage if name in self.tasks]
        if not names:
            return {}
        solved = [n for n in names if self.method.solves and (self.tasks[n].scheme or self.tasks[n].sparse)]
        statistics, peak = self._sum(names[0], examples, to_outputs, wanted=bool(solved))
        release(self.root)
        return_freed_memory()
        factors: dict[tuple[int, int], HessianFactor | None] = {}
        layers = {}
        for name in names:
            weight, grid = self._source(name).read(), self._grid(name)
            if statistics and name in solved:
                order = grid.group_size if grid else weight.shape[1], QUAD if self.tasks[name].sparse else 1
                if order not in factors:  # siblings nearly always share one
                    hessian = statistics.hessian().clone() if len(solved) > 1 else statistics.hessian()
                    with matmul_precision(self.ranks.device, fast=False):
                        factors[order] = factorize(hessian, statistics.tokens, *order, self.method.damping)
                weight = self._solve(name, weight, statistics.cross, factors[order], grid, to_outputs)
            else:
                weight = round_to_nearest(weight, grid, self.tasks[name].sparse)
            layers[name] = self._finish(name, weight, peak)
        return layers

    def round_the_rest(self, why: str | None = None) -> None:
        for name, task in self.tasks.items():
            if name not in self.done:
                if task.has_static_scale:
                    raise InputError(f"{self.prefix}{name} needs a static activation scale, but {why}.")
                weight = round_to_nearest(self._source(name).read(), self._grid(name), task.sparse)
                self.results.weight(f"{self.prefix}{name}.weight", weight)
                if why:
                    self.results.fallback(self.prefix + name, f"rounded to nearest: {why}")

    def _sum(
        self, name: str, examples: Iterable[Example], to_outputs: bool, wanted: bool
    ) -> tuple[LayerStatistics | None, Tensor]:
        task, device = self.tasks[name], self.ranks.device
        rows, columns = task.shape
        statistics = LayerStatistics(columns, rows if to_outputs else columns, device) if wanted else None
        peak = torch.zeros((), device=device)
        for inputs, targets, emphasis in examples:
            peak = torch.maximum(peak, torch.stack(inputs.aminmax()).abs().max().nan_to_num(torch.inf, torch.inf))
            if statistics:
                statistics.add(*((inputs, targets) if emphasis is None else (inputs * emphasis, targets * emphasis)))
            del inputs, targets  # before the next are made
        if statistics:
            self.ranks.all_reduce(*statistics.totals)
            statistics.tokens = sum(self.ranks.all_gather_object(statistics.tokens))
        if not self.ranks.all_reduce_max(peak).isfinite() or (statistics and not statistics.is_finite()):
            raise NumericalError(
                f"The activations at {self.prefix}{name} are not finite, though the weights are: the source model "
                "overflows float32 on the calibration text."
            )
        return statistics, peak

    def _solve(
        self,
        name: str,
        weight: Weight,
        cross: Tensor,
        factor: HessianFactor | None,
        grid: Grid | None,
        to_outputs: bool,
    ) -> Weight:
        sparse, device = self.tasks[name].sparse, self.ranks.device
        if factor is None:
            self.results.fallback(self.prefix + name, "rounded to nearest: its inputs gave nothing to solve")
            return round_to_nearest(weight, grid, sparse)
        if factor.damping != self.method.damping:
            self.results.fallback(self.prefix + name, f"damping raised to {factor.damping:.3g}")

        def solve_rows(rows: slice) -> Weight:
            values = weight.rows(rows).dequantize()
            solved = solve(values, cross[rows] if to_outputs else values @ cross, factor, grid, sparse)
            return (solved if grid else DenseWeight(solved.dequantize(self.dtype))).to(torch.device("cpu"))

        pieces = row_slices(weight.shape, grid, device, self.ranks.world_size)
        with matmul_precision(device, fast=False):
            first, *others = self.ranks.map_sharded(lambda some: list(map(solve_rows, some)), pieces)
        return first.joined(others).to(device)

    def _finish(self, name: str, weight: Weight, peak: Tensor) -> nn.Module:
        task = self.tasks[name]
        self.done.add(name)
        self.results.weight(f"{self.prefix}{name}.weight", weight)
        rounding = (
            task.rounding.calibrated(peak, self.dtype) if task.rounding and task.has_static_scale else task.rounding
        )
        for part, scale in rounding.stored.items() if rounding else ():
            self.results.scale(f"{self.prefix}{name}.{part}", scale)
        return _runnable(weight, self._source(name).bias, self.ranks.device)

    def _grid(self, name: str) -> Grid | None:
        task = self.tasks[name]
        if task.scheme is None:
            return None
        peak = self._fused_peaks[fused_set(name)] if needs_peak(task.scheme) else 0.0
        return grid_of(task.scheme, task.shape[1], peak, self.method.positive_scales)

    @cached_property
    def _fused_peaks(self) -> dict[str, float]:
        """Engines give fused layers one scale."""
        peaks: dict[str, float] = defaultdict(float)
        for name, task in self.tasks.items():
            if task.scheme and needs_peak(task.scheme):
                peaks[fused_set(name)] = max(peaks[fused_set(name)], largest_magnitude(self._source(name).read()))
        return peaks

    def _source(self, name: str) -> Any:
        return self.root.get_submodule(name)


def _runnable(weight: Weight, bias: Tensor | None, device: torch.device) -> nn.Module:
    # The packed kernels are faster than float32, and their int8 activations are lost in the error of 4 bits or fewer.
    if device.type == "cpu" and (
        isinstance(weight, CodebookWeight) or (isinstance(weight, IntegerWeight) and weight.bits <= 4)
    ):
        return CpuKernels().linear(weight, bias)
    return LazyLinear(lambda: weight, bias, holds=False)
