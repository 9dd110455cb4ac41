"""The Triton kernels behind the common interface. Each is compared with the reference when it is first used."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from snugfit.kernels import reference
from snugfit.kernels.interface import (
    AttentionParams,
    BatchMetadata,
    Block,
    KVCache,
    MoE,
    PlainBlock,
    RunExperts,
    Stages,
)
from snugfit.kernels.triton import attention
from snugfit.kernels.triton.experts import Routing, Stack
from snugfit.kernels.triton.matmul import multiply, tiling
from snugfit.kernels.triton.operands import arranged, operand_of
from snugfit.kernels.triton.rows import gated, normalized, rotated_queries
from snugfit.utils.slow_path_log import SlowPathLog
from snugfit.weights import DenseWeight, Weight

_TOLERANCE = 0.03

Layer = Callable[[Tensor], Tensor]


class TritonKernels(reference.ReferenceKernels):
    name = "triton"
    can_fuse = True

    def __init__(self, dtype: torch.dtype, slow_paths: SlowPathLog | None = None) -> None:
        super().__init__(dtype)
        self.slow_paths = slow_paths or SlowPathLog()
        self.verdicts: dict[tuple[Any, ...], bool] = {}

    @property
    def can_replay(self) -> bool:
        return all(self.verdicts.values())

    def pack(self, weight: Weight) -> Weight:
        return arranged(super().pack(weight))

    def linear(self, weight: Weight, bias: Tensor | None) -> nn.Module:
        return TritonLinear(weight, bias, self)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, settings: AttentionParams, cache: KVCache, step: BatchMetadata
    ) -> Tensor:
        reference.store(key, value, cache, step)
        return self.attend_to_cache(query, value.shape[-1], settings, cache, step)

    def attend_to_cache(
        self, query: Tensor, value_dim: int, settings: AttentionParams, cache: KVCache, step: BatchMetadata
    ) -> Tensor:
        arguments = query, value_dim, settings, cache, step
        # One page tells little, so a longer sequence is checked again.
        case = "attention", settings, step.max_query_len == 1, step.max_query_len > 16, step.max_seq_len > 128
        return self.checked(case, partial(attention.attend, *arguments), partial(reference.attend_to_cache, *arguments))

    def experts(self, experts: Sequence[Stages], one_by_one: RunExperts) -> RunExperts | None:
        held = [index for index, stages in enumerate(experts) if stages]
        operands = [[getattr(layer, "operand", None) for stage in experts[i] for layer in stage] for i in held]
        if not held or not all(map(all, operands)):
            return None
        gate, up, down = (Stack.of(list(layers)) for layers in zip(*operands, strict=True))
        if not (gate and up and down):
            return None
        forms = [stack.operands[0].form for stack in (gate, up, down)]
        may_go_singly = all(form.group for form in forms)

        def fast(hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
            routing = Routing(chosen - held[0] if held[0] else chosen, len(held), may_go_singly)
            outputs = down.multiply(silu(gate.multiply(hidden, routing)) * up.multiply(hidden, routing), routing)
            return (outputs.unflatten(0, chosen.shape) * weights[..., None]).sum(1).to(hidden.dtype)

        def run(*routed: Tensor) -> Tensor:
            sizes = tiling(forms[0], Routing.tokens_an_expert(routed[1], len(held), may_go_singly))
            return self.checked(
                ("experts", *forms, *sizes.values()), partial(fast, *routed), partial(one_by_one, *routed)
            )

        return run

    def block(self, plain: PlainBlock) -> Block:
        return TritonBlock(self, plain)

    def joined(self, layers: Sequence[Any]) -> Layer:
        """One launch for layers that read one input, if they are alike. Each then holds a view of its own rows."""
        first, *others = layers
        if not others:
            return first
        if not all(isinstance(layer, TritonLinear) and first.can_join(layer) for layer in layers):
            return lambda x: torch.cat([layer(x) for layer in layers], -1)
        bias = None if first.bias is None else torch.cat([layer.bias for layer in layers])
        whole = TritonLinear(first.stored.joined([layer.stored for layer in others]), bias, self)
        borders = [0, *accumulate(layer.stored.shape[0] for layer in layers)]
        for layer, (start, stop) in zip(layers, pairwise(borders), strict=True):
            layer.hold(whole.stored.rows(slice(start, stop)))
        return whole

    def checked(self, case: tuple[Any, ...], fast: Callable[[], Tensor], slow: Callable[[], Tensor]) -> Tensor:
        if (verdict := self.verdicts.get(case)) is not None:
            return fast() if verdict else slow()
        if not (expected := slow()).isfinite().all():
            return expected
        try:
            result = fast()
            error = float((result.float() - expected).norm() / expected.float().norm().clamp(min=1e-20))
            fault = None if error <= _TOLERANCE else f"differs from the reference by {error:.3g}"
        except torch.OutOfMemoryError:  # that says nothing of the kernel, which is checked again next time
            raise
        except Exception as failure:  # it does not compile for this GPU, or needs more than it has
            fault = f"does not run here ({type(failure).__name__}: {str(failure)[-300:]})"
        if fault:
            self.slow_paths.report(
                f"The GPU kernel for {case[0]} {fault}. The reference path takes its place, without CUDA graphs."
            )
        self.verdicts[case] = not fault
        return expected if fault else result


class TritonLinear(reference.Linear):
    def __init__(self, weight: Weight, bias: Tensor | None, kernels: TritonKernels) -> None:
        super().__init__(weight, bias)
        self.kernels, self.label = kernels, f"{type(weight).__name__} of {weight.shape}"
        self.hold(weight)
        if not self.operand and not isinstance(weight, DenseWeight):
            kernels.slow_paths.report(f"The reference path runs {self.label}: no Triton kernel takes that weight.")

    def hold(self, weight: Weight) -> None:
        self.stored, self.operand = weight, operand_of(weight)

    def can_join(self, other: "TritonLinear") -> bool:
        return self.stored.is_like(other.stored) and (self.bias is None) == (other.bias is None)

    def forward(self, x: Tensor) -> Tensor:
        if not (operand := self.operand):
            return super().forward(x)

        def fast() -> Tensor:
            out = multiply(rows, operand).view(*x.shape[:-1], -1)
            return out if self.bias is None else out.add_(self.bias)

        rows = x.reshape(-1, x.shape[-1])
        case = self.label, operand.form, operand.zeros is None, *tiling(operand.form, rows.shape[0]).values()
        return self.kernels.checked(case, fast, partial(super().forward, x))


class TritonBlock:
    """Eleven launches, where transformers' code takes about forty."""

    def __init__(self, kernels: TritonKernels, plain: PlainBlock) -> None:
        self.kernels, self.plain = kernels, plain
        self.qkv, self.out = map(kernels.joined, plain.attention)
        if isinstance(mixture := plain.mlp, MoE):
            self.mlp: Layer = lambda x: mixture.module(x[None])[0]
        else:
            gate_up, down = map(kernels.joined, mixture)
            self.mlp = lambda x: down(gated(gate_up(x)))

    def __call__(
        self, hidden: Tensor, cos: Tensor, sin: Tensor, settings: AttentionParams, cache: KVCache, step: BatchMetadata
    ) -> Tensor:
        plain = self.plain
        with torch.cuda.device_of(hidden):
            x, normed = normalized(hidden[0].contiguous(), plain.attention_norm)
            query = rotated_queries(self.qkv(normed), (plain.query_norm, plain.key_norm), cos, sin, cache, step)
            attended = self.kernels.attend_to_cache(query, query.shape[-1], settings, cache, step)
            x, normed = normalized(x, plain.mlp_norm, self.out(attended.flatten(1)), plain.residual)
            return torch.add(x, self.mlp(normed), alpha=plain.residual)[None]
