"""Quantizes the layers that read one input: accumulates their Hessian, factorizes it, and solves each layer."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from snugfit.compression.calibration.data_parallel import DataParallelGroup
from snugfit.compression.calibration.output_hessians import OutputHessians, hessian_name
from snugfit.compression.calibration.runnable import runnable_layer
from snugfit.compression.calibration.tasks import Method, Results, Task
from snugfit.formats.layouts.names import fused_set
from snugfit.kernels.cpu.products import matmul
from snugfit.model.devices import matmul_precision
from snugfit.model.lazy import release
from snugfit.quantization.activations import ActivationQuantizer
from snugfit.quantization.factor import HessianFactor, factorize
from snugfit.quantization.grid import Grid
from snugfit.quantization.nearest import largest_magnitude, round_to_nearest
from snugfit.quantization.pruning import QUAD
from snugfit.quantization.regression import ridge_regression
from snugfit.quantization.row_feedback import RowFactor, feedback_slices
from snugfit.quantization.schemes import grid_of, needs_peak
from snugfit.quantization.solver import row_slices, solve
from snugfit.quantization.static_scales import InputSample, best_headroom
from snugfit.quantization.statistics import LayerStatistics
from snugfit.utils.errors import InputError, NumericalError
from snugfit.utils.machine import return_freed_memory
from snugfit.weights import DenseWeight, Weight


class LayerBatch(NamedTuple):
    """The activations of one batch of tokens at one layer."""

    inputs: Tensor  # [tokens, columns]: what the layer gets in the quantized model
    targets: Tensor  # its inputs [tokens, columns] or its outputs [tokens, rows] in the original model
    token_weights: Tensor | None = None  # [tokens, 1]: how much each token's error counts


class _Ordering(NamedTuple):
    """What a layer's activation order depends on, besides the Hessian."""

    group_size: int
    run_length: int


@dataclass
class LayerSolver:
    """Quantizes the layers of `root` that have a task. Names are relative to `root`, whose own name is `prefix`."""

    root: nn.Module
    prefix: str
    tasks: dict[str, Task]
    method: Method
    ranks: DataParallelGroup
    results: Results
    dtype: torch.dtype  # that engines will run the model in
    output_hessians: OutputHessians | None = None
    row_scales: dict[str, Tensor] = field(default_factory=dict)  # what smoothing has multiplied a layer's rows by
    done: set[str] = field(default_factory=set)

    def quantize(
        self, stage: Iterable[str], batches: Iterable[LayerBatch], *, targets_are_outputs: bool
    ) -> dict[str, nn.Module]:
        """Quantizes layers that read the same input, and returns them ready to run.

        The targets can be outputs only if there is a single layer. If no layer has a task, `batches` is not read.
        """
        names = [name for name in stage if name in self.tasks]
        if not names:
            return {}
        to_solve = [name for name in names if self._needs_solver(name)]
        statistics = self._empty_statistics(names[0], targets_are_outputs) if to_solve else None
        keeps_tokens = any(self.tasks[name].has_static_integer_scale for name in names)
        sample = InputSample(self.ranks.device, keeps_tokens)
        self._accumulate(names[0], batches, statistics, sample)
        release(self.root)
        return_freed_memory()
        if statistics is not None:
            self._regress(statistics, self._module(names[0]).read() if targets_are_outputs else None)

        factors: dict[_Ordering, HessianFactor | None] = {}  # the layers nearly always share one
        layers = {}
        for name in names:
            weight = self._module(name).read()
            grid = self._grid(name)
            sparse = self.tasks[name].sparse
            if statistics is not None and name in to_solve:
                group_size = grid.group_size if grid else weight.shape[1]
                ordering = _Ordering(group_size, run_length=QUAD if sparse else 1)
                if ordering not in factors:
                    factors[ordering] = self._factorize(statistics, ordering, keep_hessian=len(to_solve) > 1)
                weight = self._solve(name, weight, statistics.cross, factors[ordering], grid, targets_are_outputs)
            else:
                weight = round_to_nearest(weight, grid, sparse)
            self._save(name, weight, self._input_quantizer(name, sample))
            layers[name] = runnable_layer(weight, self._module(name).bias, self.ranks.device)
        return layers

    def round_remaining(self, why: str | None = None) -> None:
        """Rounds every layer that is not yet quantized to nearest. With a reason, each is reported as a fallback."""
        for name, task in self.tasks.items():
            if name in self.done:
                continue
            if task.has_static_scale:
                raise InputError(f"{self.prefix}{name} needs a static activation scale, but {why}.")
            weight = round_to_nearest(self._module(name).read(), self._grid(name), task.sparse)
            self.results.weight(f"{self.prefix}{name}.weight", weight)
            if why:
                self.results.fallback(self.prefix + name, f"rounded to nearest: {why}")

    def _needs_solver(self, name: str) -> bool:
        task = self.tasks[name]
        return self.method.uses_gptq and (task.scheme is not None or task.sparse)

    def _empty_statistics(self, name: str, targets_are_outputs: bool) -> LayerStatistics:
        rows, columns = self.tasks[name].shape
        target_size = rows if targets_are_outputs else columns
        return LayerStatistics(columns, target_size, self.ranks.device)

    def _accumulate(
        self, name: str, batches: Iterable[LayerBatch], statistics: LayerStatistics | None, sample: InputSample
    ) -> None:
        """Adds every rank's batches to `statistics` and to the peak of `sample`."""
        for inputs, targets, token_weights in batches:
            sample.add(inputs)
            if statistics is not None:
                if token_weights is None:
                    statistics.add(inputs, targets)
                else:
                    statistics.add(inputs * token_weights, targets * token_weights)
            del inputs, targets  # before the next batch's are made

        if statistics is not None:
            self.ranks.all_reduce(*statistics.sums)
            statistics.tokens = sum(self.ranks.all_gather_object(statistics.tokens))
        self.ranks.all_reduce_max(sample.peak)
        if not sample.peak.isfinite() or (statistics is not None and not statistics.is_finite()):
            raise NumericalError(
                f"The activations at {self.prefix}{name} are not finite, though the weights are: the source model "
                "overflows float32 on the calibration text."
            )

    def _regress(self, statistics: LayerStatistics, weight: Weight | None) -> None:
        """Overwrites `statistics.cross` with the matrix that predicts the targets from the inputs.

        `weight` is the layer's if the targets are its outputs. The rows are divided among the ranks.
        """
        cross = statistics.cross
        device = self.ranks.device
        slices = row_slices((len(cross), cross.shape[1]), None, device, self.ranks.world_size)
        local_slices = self.ranks.shard(slices)
        with matmul_precision(device, fast=False), ridge_regression(statistics.hessian(), statistics.tokens) as ridge:
            for rows in slices:
                if rows not in local_slices:
                    cross[rows] = 0
                    continue
                if weight is None:
                    prior = torch.zeros_like(cross[rows])
                    prior.diagonal(rows.start).fill_(1)
                else:
                    prior = weight.rows(rows).dequantize()
                cross[rows] = ridge.fit(cross[rows], prior) if ridge else prior
        self.ranks.all_reduce(cross)

    def _factorize(self, statistics: LayerStatistics, ordering: _Ordering, keep_hessian: bool) -> HessianFactor | None:
        hessian = statistics.hessian()
        if keep_hessian:  # factorizing overwrites it, and another layer may need another ordering
            hessian = hessian.clone()
        with matmul_precision(self.ranks.device, fast=False):
            return factorize(
                hessian,
                tokens=statistics.tokens,
                group_size=ordering.group_size,
                run_length=ordering.run_length,
                dampening=self.method.dampening,
            )

    def _solve(
        self,
        name: str,
        weight: Weight,
        regressed: Tensor,
        factor: HessianFactor | None,
        grid: Grid | None,
        targets_are_outputs: bool,
    ) -> Weight:
        """Runs GPTQ on one layer, with its rows divided among the ranks. Without a factor, it rounds to nearest."""
        sparse = self.tasks[name].sparse
        device = self.ranks.device
        if factor is None:
            self.results.fallback(self.prefix + name, "rounded to nearest: its inputs gave nothing to solve")
            return round_to_nearest(weight, grid, sparse)
        if factor.dampening != self.method.dampening:
            self.results.fallback(self.prefix + name, f"damping raised to {factor.dampening:.3g}")

        has_feedback = self.output_hessians is not None and hessian_name(self.prefix + name, self.tasks[name])

        lacks_gradient = []

        def solve_rows(rows: slice) -> Weight:
            values = weight.rows(rows).dequantize()
            target = regressed[rows] if targets_are_outputs else matmul(values, regressed)
            row_factor = self._row_factor(name, rows, values) if has_feedback else None
            lacks_gradient.append(row_factor is None)
            del values
            solved = solve(target, factor, grid, sparse, row_factor)
            del target
            if grid is None:
                solved = DenseWeight(solved.dequantize(self.dtype))
            return solved.to(torch.device("cpu"))

        if has_feedback:
            slices = feedback_slices(weight.shape[0])
        else:
            slices = row_slices(weight.shape, grid, device, self.ranks.world_size)
        with matmul_precision(device, fast=False):
            pieces = self.ranks.map_sharded(lambda local_slices: [solve_rows(rows) for rows in local_slices], slices)
        if has_feedback and any(self.ranks.all_gather_object(any(lacks_gradient))):
            self.results.fallback(self.prefix + name, "solved at the default effort: its outputs had no gradient")
        return pieces[0].joined(pieces[1:]).to(device)

    def _row_factor(self, name: str, rows: slice, values: Tensor) -> RowFactor | None:
        assert self.output_hessians is not None
        hessian = self.output_hessians.read(self.prefix + name, rows)
        if name in self.row_scales:  # the Hessian is of the outputs before smoothing
            scales = self.row_scales[name][rows]
            hessian.div_(scales).div_(scales.T)
        return RowFactor.of(hessian, values.square().mean(1))

    def _input_quantizer(self, name: str, sample: InputSample) -> ActivationQuantizer | None:
        """How engines will round the layer's inputs, with its static scale if it has one."""
        task = self.tasks[name]
        quantizer = task.input_quantizer
        if quantizer is None or not task.has_static_scale:
            return quantizer
        if not task.has_static_integer_scale:
            return quantizer.calibrated(sample.peak, self.dtype)
        errors = sample.errors(quantizer, self.dtype)
        self.ranks.all_reduce(errors)
        return quantizer.calibrated(sample.peak, self.dtype, best_headroom(errors))

    def _save(self, name: str, weight: Weight, input_quantizer: ActivationQuantizer | None) -> None:
        self.done.add(name)
        self.results.weight(f"{self.prefix}{name}.weight", weight)
        if input_quantizer:
            for suffix, scale in input_quantizer.stored.items():
                self.results.scale(f"{self.prefix}{name}.{suffix}", scale)

    def _grid(self, name: str) -> Grid | None:
        task = self.tasks[name]
        if task.scheme is None:
            return None
        peak = self._fused_peaks[fused_set(name)] if needs_peak(task.scheme) else 0.0
        return grid_of(task.scheme, task.shape[1], peak, self.method.positive_scales)

    @cached_property
    def _fused_peaks(self) -> dict[str, float]:
        """The largest weight magnitude in each set of layers that engines fuse, and so give one scale."""
        peaks: dict[str, float] = defaultdict(float)
        for name, task in self.tasks.items():
            if task.scheme and needs_peak(task.scheme):
                fused_name = fused_set(name)
                peaks[fused_name] = max(peaks[fused_name], largest_magnitude(self._module(name).read()))
        return peaks

    def _module(self, name: str) -> Any:
        return self.root.get_submodule(name)
