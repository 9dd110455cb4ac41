"""Runs the calibration text through one block of one model: the original, or the one quantized so far."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from snugfit.architectures.stubs import Stub, arguments_of, replacing
from snugfit.model.attention import RoundCache
from snugfit.model.layerwise import Batch, Handovers, LayerwiseRunner, Rows
from snugfit.model.sublayers import Sublayer


@dataclass
class Stream:
    """One model's hidden states at the input of a block, and the changes that this model makes to the block."""

    layerwise: LayerwiseRunner
    index: int  # of the step
    block: nn.Module  # the source model's, which both streams share
    hidden: Rows  # [tokens, hidden_size]
    handovers: Handovers
    replacements: dict[str, nn.Module] = field(default_factory=dict)  # layers that run in place of the block's
    saved_outputs: list[tuple[Sublayer, Rows]] = field(default_factory=list)
    kv_cache_hook: RoundCache | None = None  # attention passes its keys and values through it

    def output(self, batch: Batch) -> Tensor:
        with replacing(self.block, self._stand_ins(batch)):
            return self._run(batch, Handovers(self.handovers.source))

    def final_output(self, batch: Batch) -> Tensor:
        """The input of the next block. What else this one hands on is stored too."""
        with replacing(self.block, self._stand_ins(batch)):
            return self._run(batch, self.handovers)

    def arguments_of(self, batch: Batch, name: str) -> tuple[Any, ...]:
        """What the module `name` is called with. The block runs only as far as that module."""
        with replacing(self.block, self._stand_ins(batch)):
            positional, keywords = arguments_of(self.block, name, lambda: self._run(batch, self.handovers))
        return positional + tuple(keywords.values())

    def input_of(self, batch: Batch, name: str) -> Tensor:
        """The input of the layer `name`, as [tokens, features]."""
        return self.arguments_of(batch, name)[0].flatten(0, -2)

    def residual(self, batch: Batch, factors: dict[str, float]) -> Tensor:
        """The residual stream after the sublayers whose outputs are saved, given their `residual_factors`."""
        device = self.layerwise.device
        residual = self.hidden[batch.rows].to(device)
        for sublayer, outputs in self.saved_outputs:
            if sublayer.name in factors:
                residual.add_(outputs[batch.rows].to(device), alpha=factors[sublayer.name])
        return residual

    def layer(self, name: str) -> nn.Module:
        if name in self.replacements:
            return self.replacements[name]
        return self.block.get_submodule(name)

    def own_norms(self, sublayer: Sublayer, probe: Batch) -> list[str]:
        """The norms that only this sublayer reads, and that so need not run while it is replayed."""
        if self.layerwise.spec.hands_on or not sublayer.writes:
            return []
        module = self.block.get_submodule(sublayer.name)
        (last_layer,) = sublayer.stages[-1]
        replay = sublayer.replay(self.layer(last_layer)(self.input_of(probe, last_layer)), module)
        with replacing(self.block, {sublayer.name: replay}):
            expected = self.output(probe)
            norms = [name for name in sublayer.norms.values() if not name.startswith(f"{sublayer.name}.")]
            with replacing(self.block, self._skipped(norms)):
                return norms if self.output(probe).equal(expected) else []

    def save_outputs(self, sublayer: Sublayer, outputs: Rows, own_norms: Sequence[str] = ()) -> None:
        """Later runs replay these final outputs instead of running the sublayer, so its layers are dropped."""
        if self.layerwise.spec.hands_on and sublayer.stages:  # a replay would hand nothing on
            return
        self.saved_outputs.append((sublayer, outputs))
        prefix = f"{sublayer.name}."
        self.replacements = {name: layer for name, layer in self.replacements.items() if not name.startswith(prefix)}
        self.replacements |= self._skipped(own_norms)

    def _skipped(self, norms: Sequence[str]) -> dict[str, nn.Module]:
        return {name: Stub(lambda x, *_, **__: x, self.block.get_submodule(name)) for name in norms}

    def _stand_ins(self, batch: Batch) -> dict[str, nn.Module]:
        stand_ins = dict(self.replacements)
        for sublayer, outputs in self.saved_outputs:
            output = outputs[batch.rows].to(self.layerwise.device)
            stand_ins[sublayer.name] = sublayer.replay(output, self.block.get_submodule(sublayer.name))
        return stand_ins

    def _run(self, batch: Batch, handovers: Handovers) -> Tensor:
        hidden = self.hidden[batch.rows]
        return self.layerwise.run(self.block, self.index, batch, hidden, self.kv_cache_hook, handovers)
