"""Linear layers and experts that run on the Triton kernels."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import silu

from snugfit.kernels import reference
from snugfit.kernels.checks import KernelChecks
from snugfit.kernels.interface import InputFormat, RunExperts
from snugfit.kernels.triton.experts import Routing, Stack, tokens_per_expert
from snugfit.kernels.triton.matmul import launch_config, multiply
from snugfit.kernels.triton.operands import Layout, operand_of
from snugfit.weights import Weight

Layer = Callable[[Tensor], Tensor]
Tiles = dict[tuple[Layout, int], dict[str, Any]]  # tuned configs, by `tile_key`


def tile_key(layout: Layout, tokens: int) -> tuple[Layout, int]:
    return layout, launch_config(layout, tokens).get("BLOCK_M", 1)


class TritonLinear(reference.Linear):
    def __init__(self, weight: Weight, bias: Tensor | None, checks: KernelChecks, tiles: Tiles) -> None:
        super().__init__(weight, bias)
        self.checks = checks
        self.tiles = tiles
        self.label = f"{type(weight).__name__} of {weight.shape}"
        self.input_format: InputFormat | None = None
        self.product: Layer | None = None  # another library's matmul, which has taken the weight over
        self.parts: list[tuple[TritonLinear, range]] = []  # the layers that were merged into this one, and their rows
        self.owner: Callable[[], object] = lambda: None  # a weak reference to what runs this layer along with others
        self.set_weight(weight)

    def set_weight(self, weight: Weight) -> None:
        self.stored = weight
        self.operand = operand_of(weight)

    def can_merge(self, other: "TritonLinear") -> bool:
        is_alike = (self.bias is None) == (other.bias is None) and self.input_format == other.input_format
        return is_alike and self.stored.can_join(other.stored)

    def merged(self, others: Sequence["TritonLinear"]) -> "TritonLinear":
        """One layer with the rows of all. Each of them then holds a view of its rows."""
        layers: list[Any] = [self, *others]
        bias = None if self.bias is None else torch.cat([layer.bias for layer in layers])
        weight = self.stored.joined([layer.stored for layer in others])
        merged = TritonLinear(weight, bias, self.checks, self.tiles)
        merged.input_format = self.input_format
        start = 0
        for layer in layers:
            stop = start + layer.stored.shape[0]
            layer.set_weight(weight.rows(slice(start, stop)))
            layer.owner = weakref.ref(merged)
            merged.parts.append((layer, range(start, stop)))
            start = stop
        return merged

    def forward(self, x: Tensor) -> Tensor:
        if self.product is None and self.operand is None:
            return super().forward(x)
        product = self.product or self._checked_product
        out = product(x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], -1)
        return out if self.bias is None else out.add_(self.bias)

    def _checked_product(self, x: Tensor) -> Tensor:
        operand = self.operand
        assert operand is not None
        key = tile_key(operand.layout, len(x))
        tuned = self.tiles.get(key)
        return self.checks.run(
            case=(self.label, key, operand.zeros is None, tuned is None),
            fast=partial(multiply, x, operand, tuned),
            slow=lambda: reference.Linear(self.stored, None)(x),
        )


class ExpertMatrices(Protocol):
    """The same layer of every expert."""

    @property
    def layout(self) -> Layout: ...

    @property
    def needs_sorting(self) -> bool: ...

    def multiply(self, x: Tensor, routing: Routing) -> Tensor: ...


class TritonExperts:
    """This rank's SiLU-gated experts, with one matmul for each of gate, up and down."""

    def __init__(
        self,
        checks: KernelChecks,
        layers: list[list[TritonLinear]],
        stacks: list[ExpertMatrices],
        first_expert: int,
        one_by_one: RunExperts,
    ) -> None:
        self.checks = checks
        self.layers = layers  # those of gate, of up and of down
        self.stacks = stacks
        self.first_expert = first_expert
        self.one_by_one = one_by_one
        self.expert_count = len(layers[0])
        for same_layers in layers:
            for layer in same_layers:
                layer.owner = weakref.ref(self)

    @property
    def allow_gemv(self) -> bool:
        return not any(stack.needs_sorting for stack in self.stacks)

    def __call__(self, hidden: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        tokens = tokens_per_expert(topk_ids, self.expert_count, self.allow_gemv)
        return self.checks.run(
            case=("experts", *((type(stack), tile_key(stack.layout, tokens)) for stack in self.stacks)),
            fast=partial(self._fused, hidden, topk_ids, topk_weights),
            slow=partial(self.one_by_one, hidden, topk_ids, topk_weights),
            slow_replays=False,
        )

    def _fused(self, hidden: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        gate, up, down = self.stacks
        local_ids = topk_ids - self.first_expert if self.first_expert else topk_ids
        routing = Routing(local_ids, self.expert_count, self.allow_gemv)
        intermediate = silu(gate.multiply(hidden, routing)) * up.multiply(hidden, routing)
        outputs = down.multiply(intermediate, routing).unflatten(0, topk_ids.shape)
        del intermediate
        return (outputs * topk_weights[..., None]).sum(1).to(hidden.dtype)


def stack_of(layers: Sequence[Any]) -> Stack | None:
    operands = []
    for layer in layers:
        operand = getattr(layer, "operand", None)
        if operand is None or layer.bias is not None:  # the experts' kernels add no bias
            return None
        operands.append(operand)
    return Stack.of(operands)
