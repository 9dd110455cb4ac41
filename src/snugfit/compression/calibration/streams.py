"""The calibration text at one block of one model: the original, or the one quantized so far."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from snugfit.model.attention import RoundCache
from snugfit.model.layerwise import Batch, LayerwiseRunner, Rows
from snugfit.model.stubs import arguments_of, replacing
from snugfit.model.sublayers import Sublayer


@dataclass
class Stream:
    layerwise: LayerwiseRunner
    index: int
    block: nn.Module  # the source's, shared by both streams
    hidden: Rows
    layers: dict[str, nn.Module] = field(default_factory=dict)  # that run in place of the block's own
    settled: list[tuple[Sublayer, Rows]] = field(default_factory=list)  # outputs that are final, and so are replayed
    round_cache: RoundCache | None = None

    def output(self, batch: Batch) -> Tensor:
        with replacing(self.block, self._stand_ins(batch)):
            return self._run(batch)

    def arguments_of(self, batch: Batch, name: str) -> tuple[Any, ...]:
        with replacing(self.block, self._stand_ins(batch)):
            positional, keywords = arguments_of(self.block, name, lambda: self._run(batch))
        return (*positional, *keywords.values())

    def input_of(self, batch: Batch, name: str) -> Tensor:
        """[tokens, features]. The block runs only as far as that layer."""
        return self.arguments_of(batch, name)[0].flatten(0, -2)

    def layer(self, name: str) -> nn.Module:
        return self.layers.get(name) or self.block.get_submodule(name)

    def settle(self, part: Sublayer, outputs: Rows) -> None:
        self.settled.append((part, outputs))
        self.layers = {name: layer for name, layer in self.layers.items() if not name.startswith(f"{part.name}.")}

    def _stand_ins(self, batch: Batch) -> dict[str, nn.Module]:
        return self.layers | {
            part.name: part.replay(outputs[batch.rows].to(self.layerwise.device), self.block.get_submodule(part.name))
            for part, outputs in self.settled
        }

    def _run(self, batch: Batch) -> Tensor:
        return self.layerwise.run(self.block, self.index, batch, self.hidden[batch.rows], self.round_cache)
