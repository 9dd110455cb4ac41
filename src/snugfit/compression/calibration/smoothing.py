"""SmoothQuant for one block.

A layer's inputs are divided by folding the divisors into the norm or the layer that makes them. A fold is kept only if
the block still gives the same output.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.compression.calibration.layers import LayerSolver
from snugfit.compression.calibration.streams import Stream
from snugfit.formats.codecs.tensors import DTYPES
from snugfit.model.devices import matmul_precision
from snugfit.model.layerwise import Batch
from snugfit.model.lazy import LazyLinear, release
from snugfit.model.sublayers import Sublayer
from snugfit.quantization.smoothing import smoothing_divisors
from snugfit.weights import DenseWeight, Weight

Stage = tuple[str, ...]  # the layers that read one input

_NUM_BATCHES = 4  # enough to find the large channels, which are large in every text
_TOLERANCE = 2e-3  # relative to what the block adds to a token's hidden state


@dataclass(frozen=True)
class _Fold:
    """Changes to a block that divide a stage's inputs and should leave its outputs as they were."""

    parameters: dict[str, Tensor]  # the new values of norm weights and biases, by name
    weight_factors: dict[str, Tensor]  # what each linear layer's weight is multiplied by: [columns] or [rows, 1]


@dataclass(frozen=True)
class _Outputs:
    block: Tensor
    layers: dict[str, Tensor]  # of each linear layer but the experts, by name


@dataclass(frozen=True)
class Smoother:
    stream: Stream
    solver: LayerSolver
    probe: Batch  # a few tokens, on which each fold is checked

    def smooth(self, sublayers: list[Sublayer]) -> None:
        # A router reads the same input as its experts, so nothing in an MoE layer is smoothed.
        moe_names = tuple(sublayer.name.rpartition(".")[0] for sublayer in sublayers if not sublayer.stages)
        sublayers = [sublayer for sublayer in sublayers if sublayer.norms and not sublayer.name.startswith(moe_names)]
        if not sublayers:
            return
        input_sizes = self._input_sizes([stage for sublayer in sublayers for stage in sublayer.stages])
        with matmul_precision(self.stream.layerwise.device, fast=False):
            expected = self._run_probe()
            for sublayer in sublayers:
                self._smooth_sublayer(sublayer, input_sizes, expected)

    def _smooth_sublayer(self, sublayer: Sublayer, input_sizes: dict[Stage, Tensor], expected: _Outputs) -> None:
        any_folded = False
        for stage, norm_name in sublayer.norms.items():
            if self._are_smoothed(stage):
                folds = self._folds_into_norm(stage, norm_name, input_sizes[stage])
                if self._apply_first_exact(stage, folds, expected):
                    any_folded = True

        # The inputs of o_proj and down_proj come from no norm, but from the rows of v_proj and up_proj.
        if any_folded and sublayer.writes and len(sublayer.stages) == 2:
            input_stage, output_stage = sublayer.stages
            producer = input_stage[-1]
            if self._are_smoothed((producer,)) and self._are_smoothed(output_stage):
                folds = self._folds_into_rows(output_stage, sublayer, producer, input_sizes[output_stage])
                self._apply_first_exact(output_stage, folds, expected)

    def _are_smoothed(self, names: Stage) -> bool:
        return all(name in self.solver.tasks and self.solver.tasks[name].smoothed for name in names)

    def _input_sizes(self, stages: list[Stage]) -> dict[Stage, Tensor]:
        """The size of each input channel [columns] of each stage, over all ranks."""
        sizes_by_batch: dict[Stage, list[Tensor]] = {stage: [] for stage in stages}

        def observe(stage: Stage, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            sizes_by_batch[stage].append(self._measure_batch(stage, inputs[0]))

        # The block stops at the last stage's input, and hooks catch the earlier ones on the way.
        last_stage = stages[-1]
        with ExitStack() as hooks:
            for stage in stages[:-1]:
                hooks.enter_context(self._module(stage[0]).register_forward_pre_hook(partial(observe, stage)))
            for batch in self.stream.layerwise.batches[:_NUM_BATCHES]:
                sizes = self._measure_batch(last_stage, self.stream.input_of(batch, last_stage[0]))
                sizes_by_batch[last_stage].append(sizes)
        return {stage: self._reduce_sizes(stage, torch.stack(sizes_by_batch[stage])) for stage in stages}

    def _measure_batch(self, stage: Stage, x: Tensor) -> Tensor:
        """Each channel's peak, if one scale must cover all tokens. Otherwise its sum of squares over the tokens."""
        x = x.flatten(0, -2).abs()
        strategy = self._input_strategy(stage)
        if strategy == "tensor":
            return x.amax(0)
        # Tokens have their own scales, so all are brought to one size and count alike. Under one scale a token, a
        # massive channel rounds all the others away. Dividing by the mean rather than the peak lets it stand out.
        token_sizes = x.mean(1, keepdim=True) if strategy == "token" else x.amax(1, keepdim=True)
        return x.div_(token_sizes.clamp_(min=1e-30)).square_().sum(0)

    def _reduce_sizes(self, stage: Stage, sizes_by_batch: Tensor) -> Tensor:
        if self._input_strategy(stage) == "tensor":
            return self.solver.ranks.all_reduce_max(sizes_by_batch.amax(0))
        squares = sizes_by_batch.sum(0)
        self.solver.ranks.all_reduce(squares)
        return squares.sqrt()

    def _weight_sizes(self, stage: Stage) -> Tensor:
        """The size of each column [columns] of the stage's weights, by the same norm as its inputs."""
        norm_order = torch.inf if self._input_strategy(stage) == "tensor" else 2
        by_layer = [torch.linalg.vector_norm(self._module(name).weight, norm_order, dim=0) for name in stage]
        return torch.linalg.vector_norm(torch.stack(by_layer), norm_order, dim=0)

    def _input_strategy(self, stage: Stage) -> str | None:
        task = self.solver.tasks.get(stage[0])
        if task is None or task.input_quantizer is None:
            return None
        return task.input_quantizer.strategy

    def _folds_into_norm(self, stage: Stage, norm_name: str, input_sizes: Tensor) -> Iterator[_Fold]:
        """Yields a fold for a norm that multiplies by its weight, then one for Gemma's, which use 1 + weight."""
        norm = self._module(norm_name)
        ideal_divisors = smoothing_divisors(input_sizes, self._weight_sizes(stage), self.solver.method.smoothing)
        for offset in (0, 1):
            weight = self._as_stored(f"{norm_name}.weight", (offset + norm.weight) / ideal_divisors - offset)
            is_usable = weight.isfinite() & (offset + weight != 0)
            weight = weight.where(is_usable, norm.weight)
            # These are the divisors that the stored weight really gives, so that storing it changes nothing.
            divisors = ((offset + norm.weight) / (offset + weight)).nan_to_num(1.0)
            parameters = {f"{norm_name}.weight": weight} | self._divided_bias(norm_name, divisors)
            yield _Fold(parameters, weight_factors=dict.fromkeys(stage, divisors))

    def _folds_into_rows(self, stage: Stage, sublayer: Sublayer, producer: str, input_sizes: Tensor) -> Iterator[_Fold]:
        """Yields a fold into the last rows of `producer`, if they fit. They are the values, or the MLP's `up`."""
        module = self._module(sublayer.name)
        queries_per_kv = getattr(module, "num_key_value_groups", 1)
        head_dim = getattr(module, "head_dim", 1)
        if len(input_sizes) % (queries_per_kv * head_dim):
            return
        fused_rows = self.solver.tasks[producer].shape[0] - len(input_sizes) // queries_per_kv  # of q and k, or gate
        if fused_rows < 0:
            return

        def per_kv_head(sizes: Tensor) -> Tensor:
            """Query heads that share a value head must share its divisors."""
            return sizes.view(-1, queries_per_kv, head_dim).amax(1).flatten()

        weight_sizes = self._weight_sizes(stage)
        divisors = smoothing_divisors(per_kv_head(input_sizes), per_kv_head(weight_sizes), self.solver.method.smoothing)
        if self._module(producer).bias is not None:  # with powers of two, the divided bias is stored exactly
            divisors = divisors.log2().round().exp2()
        row_divisors = nn.functional.pad(divisors, (fused_rows, 0), value=1.0)
        column_divisors = divisors.view(-1, 1, head_dim).expand(-1, queries_per_kv, -1).flatten()
        weight_factors = dict.fromkeys(stage, column_divisors)
        weight_factors[producer] = 1 / row_divisors[:, None]
        yield _Fold(self._divided_bias(producer, row_divisors), weight_factors)

    def _run_probe(self) -> _Outputs:
        layers: dict[str, Tensor] = {}

        def record(name: str, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
            layers[name] = output.clone()

        with ExitStack() as hooks:
            for name, module in self.stream.block.named_modules():
                if isinstance(module, LazyLinear) and ".experts." not in name:
                    hooks.enter_context(module.register_forward_hook(partial(record, name)))
            return _Outputs(self.stream.output(self.probe), layers)

    def _is_exact(self, fold: _Fold, outputs: _Outputs, expected: _Outputs) -> bool:
        """The layers are compared too: an indexer changes the block's output only on texts longer than the probe."""
        block_update = expected.block - self.stream.hidden[self.probe.rows].to(expected.block.device)
        errors = (outputs.block - expected.block).norm(dim=-1)
        if not (errors <= _TOLERANCE * block_update.norm(dim=-1)).all():
            return False
        for name in expected.layers.keys() - fold.weight_factors.keys():
            error = (outputs.layers[name] - expected.layers[name]).norm()
            if not error <= _TOLERANCE * expected.layers[name].norm():
                return False
        return True

    def _apply_first_exact(self, stage: Stage, folds: Iterator[_Fold], expected: _Outputs) -> bool:
        """Keeps the first fold under which the block still gives `expected`. If none does, it reports a fallback."""
        for fold in folds:
            with ExitStack() as undo:
                self._apply(fold, undo)
                outputs = self._run_probe()
                is_exact = self._is_exact(fold, outputs, expected)
                if all(self.solver.ranks.all_gather_object(is_exact)):
                    undo.pop_all()
                    expected.layers.update(outputs.layers)  # a fold into a layer's rows changes its output
                    for name, factors in fold.weight_factors.items():
                        if factors.ndim == 2:
                            self.solver.row_scales[name] = factors
                    for name, values in fold.parameters.items():
                        self.solver.results.weight(self.solver.prefix + name, DenseWeight(values))
                    return True
        layer = self.solver.prefix + stage[0]
        self.solver.results.fallback(layer, "not smoothed: that would change the block's output")
        return False

    def _apply(self, fold: _Fold, undo: ExitStack) -> None:
        """Changes the block, and pushes onto `undo` the callbacks that change it back."""

        def assign(module: nn.Module, attribute: str, value: Any) -> None:
            undo.callback(setattr, module, attribute, getattr(module, attribute))
            setattr(module, attribute, value)

        undo.callback(release, self.stream.block)
        for name, values in fold.parameters.items():
            module_name, _, attribute = name.rpartition(".")
            module = self._module(module_name)
            is_parameter = isinstance(getattr(module, attribute), nn.Parameter)
            assign(module, attribute, nn.Parameter(values, requires_grad=False) if is_parameter else values)
        for name, factors in fold.weight_factors.items():
            layer = self._module(name)
            assign(layer, "read", partial(_read_scaled, layer.read, factors))
        release(self.stream.block)

    def _divided_bias(self, name: str, divisors: Tensor) -> dict[str, Tensor]:
        bias = getattr(self._module(name), "bias", None)
        return {} if bias is None else {f"{name}.bias": bias / divisors}

    def _as_stored(self, name: str, values: Tensor) -> Tensor:
        """Rounds `values` to the dtype that the checkpoint stores this parameter in."""
        meta_model = self.stream.layerwise.meta_model
        entry = meta_model.entries[self.solver.prefix + name]
        stored = meta_model.checkpoint.tensors[entry.tensors[0]]
        return values.to(DTYPES[stored.dtype]).float()

    def _module(self, name: str) -> Any:
        return self.stream.block.get_submodule(name)


def _read_scaled(read: Callable[[], Weight], factors: Tensor) -> Weight:
    return DenseWeight(read().dequantize().mul_(factors))
