"""Calibrates a block's experts one at a time, each on the tokens that the router sends it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.compression.calibration.layers import Example, LayerSolver
from snugfit.compression.calibration.spill import Scratch
from snugfit.compression.calibration.streams import Stream
from snugfit.model.layerwise import batch_tokens
from snugfit.model.lazy import holding
from snugfit.model.stubs import replacing
from snugfit.model.sublayers import Sublayer

TOKENS_PER_COLUMN = 2  # an expert with fewer borrows other tokens
_BORROWED_EMPHASIS = 0.3  # of a typical routing weight


class _Routing:
    """What one stream gives the experts, and the sum of what they give back."""

    def __init__(self, stream: Stream, part: Sublayer, scratch: Scratch) -> None:
        self.device, self.width = stream.layerwise.device, stream.layerwise.hidden_size
        self.inputs, self.outputs = scratch.borrowed(self.width), scratch.borrowed(self.width)
        choices = []
        for batch in stream.layerwise.batches:
            self.inputs[batch.rows], chosen, weights = stream.arguments_of(batch, part.name)
            self.outputs[batch.rows] = torch.zeros(batch.tokens, self.width, device=self.device)
            choices.append((chosen.to("cpu", torch.int16), weights.cpu()))
        self.chosen, self.weights = (torch.cat(column) for column in zip(*choices, strict=True))

    def weights_of(self, expert: int) -> tuple[Tensor, Tensor]:
        """Whether each token goes to the expert, and with what weight."""
        hits = self.chosen == expert
        return hits.any(1), (self.weights * hits).sum(1, keepdim=True)

    def chunks(self, wanted: Tensor) -> Iterator[Tensor]:
        return iter(wanted.nonzero()[:, 0].split(batch_tokens(self.device)) if wanted.any() else ())

    def read(self, rows: Tensor) -> Tensor:
        return self.inputs[rows].to(self.device)

    def add_outputs(self, index: int, expert: nn.Module) -> None:
        routed, weights = self.weights_of(index)
        for rows in self.chunks(routed):
            so_far = self.outputs[rows].to(self.device)
            self.outputs[rows] = so_far.addcmul_(expert(self.read(rows)), weights[rows].to(self.device))


def calibrate_experts(
    part: Sublayer, original: Stream, quantized: Stream, solver: LayerSolver, scratch: Scratch
) -> None:
    theirs, ours = _Routing(original, part, scratch), _Routing(quantized, part, scratch)
    experts: Any = original.block.get_submodule(part.name)
    for index, expert in enumerate(experts):
        with holding(expert):
            _calibrate(index, expert, f"{part.name}.{index}.", theirs, ours, solver)
    for stream, routing in ((original, theirs), (quantized, ours)):
        stream.settle(part, routing.outputs)


def _calibrate(index: int, expert: Any, prefix: str, theirs: _Routing, ours: _Routing, solver: LayerSolver) -> None:
    routed, weights = ours.weights_of(index)
    widest = max([ours.width, *(t.shape[1] for name, t in solver.tasks.items() if name.startswith(prefix))])
    borrowed = _spread(~routed, TOKENS_PER_COLUMN * widest // solver.ranks.world_size - int(routed.sum()))
    # An expert's error reaches the model times its routing weight.
    emphasis = weights.abs() / ours.weights.abs().mean() + _BORROWED_EMPHASIS * borrowed[:, None]
    counts = solver.ranks.all_gather_object((int(routed.sum()), int(borrowed.sum())))
    if own := next((name for name in solver.tasks if name.startswith(prefix)), None):
        solver.results.expert(solver.prefix + own, *map(sum, zip(*counts, strict=True)))

    def examples() -> Iterator[Example]:
        for rows in ours.chunks(routed | borrowed):
            yield Example(ours.read(rows), theirs.read(rows), emphasis[rows].to(ours.device))

    def through_readers(example: Example) -> Example:
        targets = expert(example.targets)
        with replacing(solver.root, layers):
            return Example(expert.intermediate(example.inputs), targets, example.emphasis)

    layers = solver.fit([f"{prefix}gate_proj", f"{prefix}up_proj"], examples(), to_outputs=False)
    layers |= solver.fit([f"{prefix}down_proj"], map(through_readers, examples()), to_outputs=True)
    theirs.add_outputs(index, expert)
    with replacing(solver.root, layers):
        ours.add_outputs(index, expert)


def _spread(allowed: Tensor, count: int) -> Tensor:
    """A mask of up to `count` of the allowed places, evenly spaced."""
    places, mask = allowed.nonzero()[:, 0], torch.zeros_like(allowed)
    if (count := min(count, len(places))) > 0:
        mask[places[torch.arange(count, device=places.device) * len(places) // count]] = True
    return mask
