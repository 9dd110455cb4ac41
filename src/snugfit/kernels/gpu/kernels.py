"""The Triton kernels behind the common interface. Each is compared with the reference when it is first used."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.kernels import reference
from snugfit.kernels.gpu import attention
from snugfit.kernels.gpu.matmul import Stack, multiply, tiling
from snugfit.kernels.gpu.tiles import Operand, operand_of
from snugfit.kernels.interface import AttentionSettings, LayerCache, Step
from snugfit.weights import Weight

log = logging.getLogger(__name__)

_TOLERANCE = 0.03


class GpuKernels(reference.ReferenceKernels):
    name = "triton"

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__(dtype)
        self.verdicts: dict[tuple[Any, ...], bool] = {}

    @property
    def can_replay(self) -> bool:
        return all(self.verdicts.values())

    def pack(self, weight: Weight) -> Weight:
        return super().pack(weight).with_tensors(lambda tensor: tensor.contiguous())

    def linear(self, weight: Weight, bias: Tensor | None) -> nn.Module:
        operand = operand_of(weight)
        return GpuLinear(weight, bias, operand, self) if operand else super().linear(weight, bias)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, settings: AttentionSettings, cache: LayerCache, step: Step
    ) -> Tensor:
        def fast() -> Tensor:
            reference.store(key, value, cache, step)
            return attention.attend(query, value.shape[-1], settings, cache, step)

        def slow() -> Tensor:
            return reference.paged_attention(query, key, value, settings, cache, step)

        # One page tells little, so a longer sequence is checked again.
        is_long = max(span.end for span in step.spans) > 128
        return self.checked(("attention", settings, len(query) == len(step.spans), is_long), fast, slow)

    def checked(self, case: tuple[Any, ...], fast: Callable[[], Tensor], slow: Callable[[], Tensor]) -> Tensor:
        if case in self.verdicts:
            return fast() if self.verdicts[case] else slow()
        if not (expected := slow()).isfinite().all():
            return expected
        try:
            error = float((fast().float() - expected).norm() / expected.float().norm().clamp(min=1e-20))
            fault = None if error <= _TOLERANCE else f"differs from the reference by {error:.3g}"
        except Exception as failure:  # it does not compile for this GPU, or needs more than it has
            fault = f"does not run here ({type(failure).__name__}: {failure!s:.200})"
        if fault:
            log.warning("The GPU kernel for %s %s. The slow reference path takes its place.", case[0], fault)
        self.verdicts[case] = not fault
        return expected


class GpuLinear(reference.Linear):
    def __init__(self, weight: Weight, bias: Tensor | None, operand: Operand, kernels: GpuKernels) -> None:
        super().__init__(weight, bias)
        self.operand, self.kernels = operand, kernels
        self.case = f"{type(weight).__name__} of {weight.shape}", *operand.constants.values()

    def forward(self, x: Tensor) -> Tensor:
        def fast() -> Tensor:
            out = multiply(rows, self.operand).view(*x.shape[:-1], -1)
            return out if self.bias is None else out.add_(self.bias)

        rows, slow = x.reshape(-1, x.shape[-1]), super().forward
        return self.kernels.checked((*self.case, *tiling(len(rows)).values()), fast, lambda: slow(x))


Run = Callable[[Tensor, Tensor, Tensor], Tensor]


def experts_together(kernels: GpuKernels, experts: Sequence[Any], one_by_one: Run) -> Run | None:
    """Three launches for all experts, with no wait for the host. Those of other ranks are None."""
    held = [index for index, expert in enumerate(experts) if expert is not None]
    stages = [[getattr(experts[index], f"{name}_proj") for index in held] for name in ("gate", "up", "down")]
    if not held or not all(isinstance(layer, GpuLinear) for stage in stages for layer in stage):
        return None
    gate, up, down = (Stack.of([layer.operand for layer in stage]) for stage in stages)
    if not (gate and up and down):
        return None
    borders = torch.arange(held[0], held[-1] + 2, device=gate.factors.device)

    def fast(hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        ranked, order = chosen.flatten().sort()
        starts = torch.searchsorted(ranked, borders)
        inner = experts[held[0]].activation(gate.multiply(hidden, order, starts)) * up.multiply(hidden, order, starts)
        outputs = down.multiply(inner, order, starts).unflatten(0, chosen.shape)
        return (outputs * weights[..., None]).sum(1).to(hidden.dtype)

    def run(*routed: Tensor) -> Tensor:
        case = (
            "experts",
            *stages[0][0].case,
            *stages[2][0].case,
            *tiling(max(2, routed[1].numel() // len(held))).values(),
        )
        return kernels.checked(case, lambda: fast(*routed), lambda: one_by_one(*routed))

    return run
