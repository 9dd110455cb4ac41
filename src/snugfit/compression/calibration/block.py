"""Quantizes a block so that, fed by the quantized blocks before it, it gives the original model's outputs."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from snugfit.compression.calibration.experts import calibrate_experts
from snugfit.compression.calibration.layers import Example, LayerSolver
from snugfit.compression.calibration.smoothing import Smoother
from snugfit.compression.calibration.spill import Scratch
from snugfit.compression.calibration.streams import Stream
from snugfit.model.layerwise import Batch, Rows
from snugfit.model.lazy import release
from snugfit.model.sublayers import Sublayer, find_sublayers
from snugfit.quantization.activations import KVCacheQuantizer

_PROBE_TOKENS = 13


@dataclass(frozen=True)
class BlockCalibration:
    original: Stream
    quantized: Stream
    solver: LayerSolver
    scratch: Scratch

    def run(self, next_original: Rows, next_quantized: Rows) -> None:
        """Also carries the two streams on to the next block."""
        window = self._batches[0].windows[0][:_PROBE_TOKENS]
        probe = Batch([window], slice(0, len(window)))
        parts = find_sublayers(self.original.block, lambda: self.original.output(probe), probe.tokens)
        if any(task.smoothed for task in self.solver.tasks.values()):
            Smoother(self.original, self.solver, probe).smooth(parts)
        release(self.original.block)
        for part in parts:
            if not part.stages:
                calibrate_experts(part, self.original, self.quantized, self.solver, self.scratch)
                continue
            for stage in part.stages[: -1 if part.writes else None]:
                self._solve_readers(stage)
            if part.name == "self_attn" and self.solver.method.cache_scales:
                self._measure_cache(part)
            if part.writes:
                self._solve_writer(part)
            release(self.original.block)
        self.solver.round_the_rest("the block does not pass every token through it once")
        for stream, following in ((self.original, next_original), (self.quantized, next_quantized)):
            for batch in self._batches:
                following[batch.rows] = stream.output(batch)

    @property
    def _batches(self) -> list[Batch]:
        return self.original.layerwise.batches

    def _solve_readers(self, stage: tuple[str, ...]) -> None:
        """They share an input, and so share sums taken against the original's input."""
        streams = self.quantized, self.original
        examples = (Example(*(stream.input_of(batch, stage[0]) for stream in streams)) for batch in self._batches)
        self.quantized.layers |= self.solver.fit(stage, examples, to_outputs=False)

    def _solve_writer(self, part: Sublayer) -> None:
        """It narrows its input, so sums against the original's output are the cheaper ones."""
        (name,), layerwise = part.stages[-1], self.original.layerwise
        source = self.original.layer(name)
        rows, columns = layerwise.meta_model.entries[f"{self.solver.prefix}{name}.weight"].shape
        expected, actual = self.scratch.borrowed(rows), self.scratch.borrowed(rows)
        # A CPU reads the inputs back faster than it computes them again. A GPU does not.
        kept = self.scratch.borrowed(columns) if layerwise.device.type == "cpu" else None

        def example(batch: Batch) -> Example:
            expected[batch.rows] = outputs = source(self.original.input_of(batch, name))
            inputs = self.quantized.input_of(batch, name)
            if kept:
                kept[batch.rows] = inputs
            return Example(inputs, outputs if source.bias is None else outputs - source.bias)

        examples: Iterator[Example] = map(example, self._batches)
        layer = self.solver.fit([name], examples, to_outputs=True).get(name, source)
        for _ in examples:  # a layer left in float took none
            pass
        for batch in self._batches:
            actual[batch.rows] = layer(kept[batch.rows] if kept else self.quantized.input_of(batch, name))
        self.original.settle(part, expected)
        self.quantized.settle(part, actual)

    def _measure_cache(self, part: Sublayer) -> None:
        peaks = torch.zeros(2, device=self.original.layerwise.device)

        def observe(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            torch.maximum(peaks, torch.stack([key.abs().max(), value.abs().max()]), out=peaks)
            return key, value

        self.quantized.round_cache = observe
        for batch in self._batches:
            self.quantized.input_of(batch, part.stages[-1][0])
        self.quantized.round_cache = rounding = KVCacheQuantizer.calibrated(
            self.solver.ranks.all_reduce_max(peaks), self.solver.dtype
        )
        for letter, scale in zip("kv", rounding.scales, strict=True):
            self.solver.results.scale(f"{self.solver.prefix}{part.name}.{letter}_scale", scale)
