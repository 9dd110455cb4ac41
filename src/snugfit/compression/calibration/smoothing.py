"""Divides a layer's inputs by folding the divisors into whatever makes them, and checks that nothing else changed."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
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
from snugfit.model.lazy import release
from snugfit.model.sublayers import Sublayer
from snugfit.quantization.smoothing import smoothing_divisors
from snugfit.weights import DenseWeight, Weight

Stage = tuple[str, ...]

_BATCHES = 4  # enough to find the large channels, which are large in every text
_TOLERANCE = 2e-3


@dataclass(frozen=True)
class _Fold:
    stage: Stage
    parameters: dict[str, Tensor]  # new values, by name
    divisors: Tensor
    rows_of: tuple[str, Tensor] | None = None  # a layer that makes the inputs, and what divides each of its rows


@dataclass(frozen=True)
class Smoother:
    stream: Stream
    solver: LayerSolver
    probe: Batch

    def smooth(self, parts: list[Sublayer]) -> None:
        # A router reads the same input as its experts, and is left as it is.
        mixtures = tuple(part.name.rpartition(".")[0] for part in parts if not part.stages)
        parts = [part for part in parts if part.norms and not part.name.startswith(mixtures)]
        if not parts:
            return
        sizes = self._channel_sizes([stage for part in parts for stage in part.stages])
        with matmul_precision(self.stream.layerwise.device, fast=False):
            expected = self.stream.output(self.probe)
            for part in parts:
                stages = [stage for stage in part.norms if self._all_wanted(stage)]
                folded = [
                    self._try(stage, self._into_norm(stage, part.norms[stage], sizes[stage]), expected)
                    for stage in stages
                ]
                if any(folded) and part.writes and len(part.stages) == 2:
                    (*_, reader), stage = part.stages
                    if self._all_wanted((reader, *stage)):
                        self._try(stage, self._into_rows(stage, part, reader, sizes[stage]), expected)

    def _all_wanted(self, names: Stage) -> bool:
        return all(name in self.solver.tasks and self.solver.tasks[name].smoothed for name in names)

    def _channel_sizes(self, stages: list[Stage]) -> dict[Stage, Tensor]:
        """One scale for all tokens must cover the peaks. Where each token has its own, all tokens count alike."""
        seen: dict[Stage, list[Tensor]] = {stage: [] for stage in stages}

        def record(stage: Stage, x: Tensor) -> None:
            x = x.flatten(0, -2).abs()
            if self._has_one_scale(stage):
                seen[stage].append(x.amax(0))
                return
            # Under one scale a token, a massive channel rounds all the others away. Beside their mean it stands out.
            unit = x.mean(1, keepdim=True) if self._strategy(stage) == "token" else x.amax(1, keepdim=True)
            seen[stage].append(x.div_(unit.clamp_(min=1e-30)).square_().sum(0))

        def combined(stage: Stage) -> Tensor:
            if self._has_one_scale(stage):
                return self.solver.ranks.all_reduce_max(torch.stack(seen[stage]).amax(0))
            self.solver.ranks.all_reduce(squares := torch.stack(seen[stage]).sum(0))
            return squares.sqrt()

        with ExitStack() as hooks:
            for stage in stages[:-1]:
                hook = partial(lambda stage, _, inputs: record(stage, inputs[0]), stage)
                hooks.enter_context(self._module(stage[0]).register_forward_pre_hook(hook))
            for batch in self.stream.layerwise.batches[:_BATCHES]:
                record(stages[-1], self.stream.input_of(batch, stages[-1][0]))
        return {stage: combined(stage) for stage in stages}

    def _has_one_scale(self, stage: Stage) -> bool:
        return self._strategy(stage) == "tensor"

    def _strategy(self, stage: Stage) -> str | None:
        task = self.solver.tasks.get(stage[0])
        return task.rounding.strategy if task and task.rounding else None

    def _divisors(self, stage: Stage, sizes: Tensor, shared: Callable[[Tensor], Tensor] = lambda x: x) -> Tensor:
        norm = partial(torch.linalg.vector_norm, ord=torch.inf if self._has_one_scale(stage) else 2, dim=0)
        weights = norm(torch.stack([norm(self._module(name).weight) for name in stage]))
        return smoothing_divisors(shared(sizes), shared(weights), self.solver.method.smoothing)

    def _into_norm(self, stage: Stage, name: str, sizes: Tensor) -> Iterator[_Fold]:
        norm, wanted = self._module(name), self._divisors(stage, sizes)
        for offset in (0, 1):  # Gemma's norms multiply by 1 + weight
            # The divisors are those that the weight gives once it is stored, so that storing it changes nothing.
            weight = self._as_stored(f"{name}.weight", (offset + norm.weight) / wanted - offset)
            weight = weight.where(weight.isfinite() & (offset + weight != 0), norm.weight)
            divisors = ((offset + norm.weight) / (offset + weight)).nan_to_num(1.0)
            yield _Fold(stage, {f"{name}.weight": weight} | self._divided_bias(name, divisors), divisors)

    def _into_rows(self, stage: Stage, part: Sublayer, reader: str, sizes: Tensor) -> Iterator[_Fold]:
        """Values make attention's output, and `up` the MLP's product. Each is the last rows of the last reader."""
        module = self._module(part.name)
        sharing, head = getattr(module, "num_key_value_groups", 1), getattr(module, "head_dim", 1)
        if len(sizes) % (sharing * head) or (others := self.solver.tasks[reader].shape[0] - len(sizes) // sharing) < 0:
            return
        own = self._divisors(stage, sizes, lambda x: x.view(-1, sharing, head).amax(1).flatten())
        own = own.log2().round().exp2()  # a bias is then stored exactly
        rows = nn.functional.pad(own, (others, 0), value=1.0)
        divisors = own.view(-1, 1, head).expand(-1, sharing, -1).flatten()
        yield _Fold(stage, self._divided_bias(reader, rows), divisors, (reader, rows))

    def _try(self, stage: Stage, folds: Iterator[_Fold], expected: Tensor) -> bool:
        allowed = _TOLERANCE * (expected - self.stream.hidden[self.probe.rows].to(expected.device)).norm(dim=-1)
        for fold in folds:
            with self._applied(fold) as undo:
                errors = (self.stream.output(self.probe) - expected).norm(dim=-1)
                if all(self.solver.ranks.all_gather_object(bool((errors <= allowed).all()))):
                    undo.pop_all()
                    for name, values in fold.parameters.items():
                        self.solver.results.weight(self.solver.prefix + name, DenseWeight(values))
                    return True
        self.solver.results.fallback(
            self.solver.prefix + stage[0], "not smoothed: that would change the block's output"
        )
        return False

    @contextmanager
    def _applied(self, fold: _Fold) -> Iterator[ExitStack]:
        with ExitStack() as undo:
            undo.callback(release, self.stream.block)

            def put(module: str, attribute: str, value: Any) -> None:
                undo.callback(setattr, self._module(module), attribute, getattr(self._module(module), attribute))
                setattr(self._module(module), attribute, value)

            for name, values in fold.parameters.items():
                module, _, attribute = name.rpartition(".")
                is_parameter = isinstance(getattr(self._module(module), attribute), nn.Parameter)
                put(module, attribute, nn.Parameter(values, requires_grad=False) if is_parameter else values)
            factors = dict.fromkeys(fold.stage, fold.divisors)
            if fold.rows_of:
                factors[fold.rows_of[0]] = 1 / fold.rows_of[1][:, None]
            for name, factor in factors.items():
                put(name, "read", partial(_scaled, self._module(name).read, factor))
            release(self.stream.block)
            yield undo

    def _divided_bias(self, name: str, divisors: Tensor) -> dict[str, Tensor]:
        bias = getattr(self._module(name), "bias", None)
        return {} if bias is None else {f"{name}.bias": bias / divisors}

    def _as_stored(self, name: str, values: Tensor) -> Tensor:
        meta_model = self.stream.layerwise.meta_model
        stored = meta_model.checkpoint.tensors[meta_model.entries[self.solver.prefix + name].tensors[0]]
        return values.to(DTYPES[stored.dtype]).float()

    def _module(self, name: str) -> Any:
        return self.stream.block.get_submodule(name)


def _scaled(read: Callable[[], Weight], factors: Tensor) -> Weight:
    return DenseWeight(read().dequantize().mul_(factors))
