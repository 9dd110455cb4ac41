"""Finds how a block's sublayers add to the residual stream, so that they can make up for the error that is in it."""

import torch
from torch import Tensor

from snugfit.architectures.experts import Experts
from snugfit.architectures.stubs import replacing
from snugfit.compression.calibration.streams import Stream
from snugfit.model.layerwise import Batch
from snugfit.model.sublayers import Sublayer

_TOLERANCE = 1e-3


def residual_factors(stream: Stream, sublayers: list[Sublayer], probe: Batch) -> dict[str, float]:
    """What each sublayer's output is multiplied by as it joins the residual stream, by the sublayer's name.

    One whose output passes through more than that, such as a norm or a gate, is left out.
    """
    hidden = stream.hidden[probe.rows].to(stream.layerwise.device)
    writers = [sublayer for sublayer in sublayers if sublayer.writes or not sublayer.stages]
    if stream.layerwise.spec.hands_on:  # a replay would hand nothing on
        return {}
    if any(_output_size(stream, sublayer) != hidden.shape[1] for sublayer in writers):
        return {}
    if any(inner.name.startswith(f"{outer.name}.") for inner in writers for outer in writers):
        return {}

    def added_by(active: Sublayer | None, output: Tensor) -> Tensor:
        """What the block adds to its input if one sublayer gives `output`, and the others give zeros."""
        replays = {}
        for sublayer in writers:
            values = output.clone() if sublayer is active else torch.zeros_like(output)
            replays[sublayer.name] = sublayer.replay(values, stream.block.get_submodule(sublayer.name))
        with replacing(stream.block, replays):
            return stream.output(probe) - hidden

    # The tokens differ in size, which a norm would undo.
    sizes = torch.linspace(0.5, 2, len(hidden), device=hidden.device)
    output = hidden.flip(1) * sizes[:, None]
    if not added_by(None, output).norm() <= _TOLERANCE * hidden.norm():
        return {}

    factors = {}
    for sublayer in writers:
        added = added_by(sublayer, output)
        factor = (added * output).sum() / output.square().sum()
        if (added - factor * output).norm() < _TOLERANCE * added.norm():
            factors[sublayer.name] = factor.item()
    return factors


def _output_size(stream: Stream, sublayer: Sublayer) -> int:
    module = stream.block.get_submodule(sublayer.name)
    if isinstance(module, Experts):
        return module.expert_hidden_size
    layerwise = stream.layerwise
    block_name = layerwise.meta_model.block_names[layerwise.spec.steps[stream.index]]
    (name,) = sublayer.stages[-1]
    rows, _ = layerwise.meta_model.entries[f"{block_name}.{name}.weight"].shape
    return rows
