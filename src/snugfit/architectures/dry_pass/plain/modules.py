"""The modules that one call of a block used, and the operations that every sublayer's formula has."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.architectures.dry_pass.trace import Call

TOLERANCE = 1e-4


def norm_epsilon(norm: Any) -> float | None:
    return getattr(norm, "variance_epsilon", None) or getattr(norm, "eps", None)


@dataclass
class BlockModules:
    block: Any
    call: Call
    norm_offset: float = 0.0

    def __post_init__(self) -> None:
        _, *inner_calls = self.call.walk()
        self.calls = {inner.name.removeprefix(f"{self.call.name}."): inner for inner in inner_calls}

    def __getitem__(self, name: str) -> Any:
        return self.block.get_submodule(name)

    def norms(self) -> list[str]:
        """In the order of their calls, as are the matrices."""
        return [name for name in self.calls if self._weight_ndim(name) == 1 and norm_epsilon(self[name])]

    def matrices(self) -> list[str]:
        return [name for name in self.calls if self._weight_ndim(name) == 2]

    def are_linear(self, names: Iterable[str]) -> bool:
        return all(type(self[name]) is nn.Linear for name in names)

    def project(self, names: Iterable[str], x: Tensor) -> Tensor:
        return torch.cat([self[name](x) for name in names], -1)

    def rms_norm(self, name: str | None, x: Tensor) -> Tensor:
        if name is None:
            return x
        norm = self[name]
        return nn.functional.rms_norm(x, x.shape[-1:], norm.weight + self.norm_offset, norm_epsilon(norm))

    def _weight_ndim(self, name: str) -> int | None:
        weight = self[name]._parameters.get("weight")
        return None if weight is None else weight.ndim


def inside(parent: str, names: list[str]) -> list[str]:
    return [name for name in names if name.startswith(f"{parent}.")]


def outside(parent: str, names: list[str]) -> list[str]:
    return [name for name in names if not name.startswith(f"{parent}.")]
