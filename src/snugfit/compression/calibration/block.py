"""Quantizes a block so that, fed by the quantized blocks before it, it gives the original model's outputs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from snugfit.compression.calibration.experts import calibrate_experts
from snugfit.compression.calibration.layers import LayerBatch, LayerSolver
from snugfit.compression.calibration.residual import residual_factors
from snugfit.compression.calibration.smoothing import Smoother
from snugfit.compression.calibration.spill import Scratch
from snugfit.compression.calibration.streams import Stream
from snugfit.model.layerwise import Batch, Rows
from snugfit.model.lazy import release
from snugfit.model.sublayers import Sublayer, find_sublayers
from snugfit.quantization.activations import KVCacheQuantizer

_PROBE_TOKENS = 13  # of the short run that shows the block's structure, and that checks smoothing
_MAX_CORRECTION = 1.0  # of a token's output, so that a layer that adds little stays the layer that it was


@dataclass(frozen=True)
class BlockCalibration:
    """Solves layers in order of use: q/k/v, o, gate/up, down.

    Each layer takes its inputs from the `quantized` stream and its targets from the `original` one.
    """

    original: Stream
    quantized: Stream
    solver: LayerSolver
    scratch: Scratch

    def run(self, next_original: Rows, next_quantized: Rows) -> None:
        """Quantizes the block, and writes each stream's outputs as the inputs of the next block."""
        probe = self._probe()
        sublayers = find_sublayers(self.original.block, lambda: self.original.output(probe), probe.tokens)
        if any(task.smoothed for task in self.solver.tasks.values()):
            Smoother(self.original, self.solver, probe).smooth(sublayers)
        factors = residual_factors(self.original, sublayers, probe) if self.solver.method.uses_gptq else {}
        own_norms = {sublayer.name: self.original.own_norms(sublayer, probe) for sublayer in sublayers}
        release(self.original.block)

        for sublayer in sublayers:
            if sublayer.stages:
                self._quantize_sublayer(sublayer, factors, own_norms[sublayer.name])
            else:
                calibrate_experts(sublayer, self.original, self.quantized, self.solver, self.scratch)
        self.solver.round_remaining("the block does not pass every token through it once")

        for batch in self._batches:
            next_original[batch.rows] = self.original.final_output(batch)
        for batch in self._batches:
            next_quantized[batch.rows] = self.quantized.final_output(batch)

    def _probe(self) -> Batch:
        first = self._batches[0]
        if self.original.layerwise.spec.hands_on:  # what was handed on is stored for whole batches
            return first
        window = first.windows[0][:_PROBE_TOKENS]
        return Batch([window], slice(0, len(window)))

    @property
    def _batches(self) -> list[Batch]:
        return self.original.layerwise.batches

    def _quantize_sublayer(self, sublayer: Sublayer, factors: dict[str, float], own_norms: list[str]) -> None:
        """Quantizes attention or an MLP. A stage is the layers that read one input, such as q, k and v."""
        has_output_projection = sublayer.writes
        input_stages = sublayer.stages[:-1] if has_output_projection else sublayer.stages
        for stage in input_stages:
            self._quantize_stage(stage)
        spec = self.original.layerwise.spec
        attentions = spec.blocks[spec.steps[self.original.index]].attentions
        if self.solver.method.kv_cache_scales and any(attention.name == sublayer.name for attention in attentions):
            self._calibrate_kv_cache(sublayer)
        if has_output_projection:
            self._quantize_output_projection(sublayer, factors, own_norms)
        release(self.original.block)

    def _quantize_stage(self, stage: tuple[str, ...]) -> None:
        """The targets are the original model's inputs, so that one set of sums serves all the stage's layers."""

        def layer_batch(batch: Batch) -> LayerBatch:
            inputs = self.quantized.input_of(batch, stage[0])
            original_inputs = self.original.input_of(batch, stage[0])
            return LayerBatch(inputs, targets=original_inputs)

        layers = self.solver.quantize(stage, map(layer_batch, self._batches), targets_are_outputs=False)
        self.quantized.replacements.update(layers)

    def _quantize_output_projection(self, sublayer: Sublayer, factors: dict[str, float], own_norms: list[str]) -> None:
        """Quantizes o_proj or down_proj, and saves its outputs so that the sublayer need not run again.

        The targets are the original model's outputs, with what the residual stream has lost so far.
        They are narrower than the inputs, so their sums cost less.
        """
        (name,) = sublayer.stages[-1]
        layerwise = self.original.layerwise
        original_layer = self.original.layer(name)
        rows, columns = layerwise.meta_model.entries[f"{self.solver.prefix}{name}.weight"].shape
        original_outputs = self.scratch.borrow(rows)
        quantized_outputs = self.scratch.borrow(rows)
        # A CPU reads the inputs back faster than it computes them again. A GPU does not.
        saved_inputs = self.scratch.borrow(columns) if layerwise.device.type == "cpu" else None

        def layer_batch(batch: Batch) -> LayerBatch:
            outputs = original_layer(self.original.input_of(batch, name))
            original_outputs[batch.rows] = outputs
            inputs = self.quantized.input_of(batch, name)
            if saved_inputs is not None:
                saved_inputs[batch.rows] = inputs
            if original_layer.bias is not None:
                outputs = outputs - original_layer.bias
            if sublayer.name in factors:
                lost = self.original.residual(batch, factors).sub_(self.quantized.residual(batch, factors))
                correction = lost.div_(factors[sublayer.name])
                outputs.add_(_limited(correction, _MAX_CORRECTION * outputs.norm(dim=1, keepdim=True)))
            return LayerBatch(inputs, targets=outputs)

        layer_batches = map(layer_batch, self._batches)
        layers = self.solver.quantize([name], layer_batches, targets_are_outputs=True)
        # If the layer stays in float, the solver has read no batch, and the tables have yet to be filled.
        for _ in layer_batches:
            pass

        quantized_layer = layers.get(name, original_layer)
        for batch in self._batches:
            inputs = self.quantized.input_of(batch, name) if saved_inputs is None else saved_inputs[batch.rows]
            quantized_outputs[batch.rows] = quantized_layer(inputs)
            del inputs  # before the next batch's are made
        self.quantized.replacements.update(layers)
        self.original.save_outputs(sublayer, original_outputs, own_norms)
        self.quantized.save_outputs(sublayer, quantized_outputs, own_norms)

    def _calibrate_kv_cache(self, attention: Sublayer) -> None:
        """Finds the static scales of an FP8 KV cache. From here on the quantized stream rounds its keys and values."""
        peaks = torch.zeros(2, device=self.original.layerwise.device)

        def observe(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            torch.maximum(peaks, torch.stack([key.abs().max(), value.abs().max()]), out=peaks)
            return key, value

        self.quantized.kv_cache_hook = observe
        last_layer = attention.stages[-1][0]
        for batch in self._batches:
            self.quantized.input_of(batch, last_layer)

        quantizer = KVCacheQuantizer.calibrated(self.solver.ranks.all_reduce_max(peaks), self.solver.dtype)
        self.quantized.kv_cache_hook = quantizer
        key_scale, value_scale = quantizer.scales
        self.solver.results.scale(f"{self.solver.prefix}{attention.name}.k_scale", key_scale)
        self.solver.results.scale(f"{self.solver.prefix}{attention.name}.v_scale", value_scale)


def _limited(vectors: Tensor, max_norms: Tensor) -> Tensor:
    """Shortens each of `vectors` [tokens, features] that is longer than its limit [tokens, 1]."""
    norms = vectors.norm(dim=1, keepdim=True).clamp_(min=1e-30)
    return vectors.mul_((max_norms / norms).clamp_(max=1))
