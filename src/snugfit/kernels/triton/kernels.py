"""The Triton kernels behind the common interface. Each is compared with the reference when it is first used."""

from collections.abc import Callable, Sequence
from functools import partial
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
from snugfit.kernels.triton.experts import Routing, Stack, tokens_per_expert
from snugfit.kernels.triton.matmul import launch_config, multiply
from snugfit.kernels.triton.operands import Operand, arranged, operand_of
from snugfit.kernels.triton.rows import add_rms_norm, rope_and_cache, silu_and_mul
from snugfit.utils.slow_path_log import SlowPathLog
from snugfit.weights import DenseWeight, Weight

_TOLERANCE = 0.03
_LONG_SEQ_LEN = 128  # one page tells little, so attention is checked again for a sequence longer than this

Layer = Callable[[Tensor], Tensor]
# A kernel's name for messages, and then whatever sets apart one variant of it, which is checked by itself.
Case = tuple[Any, ...]


class TritonKernels(reference.ReferenceKernels):
    name = "triton"
    can_fuse = True

    def __init__(self, dtype: torch.dtype, slow_paths: SlowPathLog | None = None) -> None:
        super().__init__(dtype)
        self.slow_paths = slow_paths or SlowPathLog()
        self.passed: dict[Case, bool] = {}  # for each case that has been checked

    @property
    def can_replay(self) -> bool:
        return all(self.passed.values())

    def pack(self, weight: Weight) -> Weight:
        packed = arranged(super().pack(weight))
        if not isinstance(packed, DenseWeight) and operand_of(packed) is None:
            self.slow_paths.report(
                f"Layers of shape {packed.shape} take the reference path: no Triton kernel reads them."
            )
        return packed

    def linear(self, weight: Weight, bias: Tensor | None) -> nn.Module:
        return TritonLinear(weight, bias, self)

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        params: AttentionParams,
        cache: KVCache,
        metadata: BatchMetadata,
    ) -> Tensor:
        reference.store(key, value, cache, metadata)
        return self.attend_to_cache(query, value.shape[-1], params, cache, metadata)

    def attend_to_cache(
        self, query: Tensor, value_dim: int, params: AttentionParams, cache: KVCache, metadata: BatchMetadata
    ) -> Tensor:
        is_decode = metadata.max_query_len == 1
        is_prefill = metadata.max_query_len > attention.MAX_SPLIT_QUERY_LEN
        is_long = metadata.max_seq_len > _LONG_SEQ_LEN
        layout = attention.layout_of(value_dim, params, cache)
        return self.checked(
            case=("attention", layout, cache.keys.dtype, params.sinks is None, is_decode, is_prefill, is_long),
            fast=partial(attention.attend, query, value_dim, params, cache, metadata),
            slow=partial(reference.attend_to_cache, query, value_dim, params, cache, metadata),
        )

    def experts(self, experts: Sequence[Stages], one_by_one: RunExperts) -> RunExperts | None:
        local_ids = [index for index, stages in enumerate(experts) if stages]
        if not local_ids:
            return None
        local_experts = [experts[index] for index in local_ids]
        gate = _stack([gate_up[0] for gate_up, _ in local_experts])
        up = _stack([gate_up[1] for gate_up, _ in local_experts])
        down = _stack([down_stage[0] for _, down_stage in local_experts])
        if gate is None or up is None or down is None:
            return None
        return TritonExperts(self, gate, up, down, first_expert=local_ids[0], one_by_one=one_by_one)

    def block(self, plain: PlainBlock) -> Block:
        return TritonBlock(self, plain)

    def merge(self, layers: Sequence[Any]) -> Layer:
        """Merges layers that read one input into one launch, if they are alike. Each then holds a view of its rows."""
        first, *others = layers
        if not others:
            return first
        if not all(isinstance(layer, TritonLinear) and first.can_merge(layer) for layer in layers):
            self.slow_paths.report("Some layers that read one input are launched separately: they cannot be merged.")
            return lambda x: torch.cat([layer(x) for layer in layers], -1)

        bias = None if first.bias is None else torch.cat([layer.bias for layer in layers])
        weight = first.stored.joined([layer.stored for layer in others])
        merged = TritonLinear(weight, bias, self)
        start = 0
        for layer in layers:
            stop = start + layer.stored.shape[0]
            layer.set_weight(weight.rows(slice(start, stop)))
            start = stop
        return merged

    def checked(self, case: Case, fast: Callable[[], Tensor], slow: Callable[[], Tensor]) -> Tensor:
        """Runs a kernel. The first time for a case it runs the reference too, and keeps to that if the two differ."""
        passed = self.passed.get(case)
        if passed is not None:
            return fast() if passed else slow()

        expected = slow()
        if not expected.isfinite().all():
            return expected
        try:
            result = fast()
            error = float((result.float() - expected).norm() / expected.float().norm().clamp(min=1e-20))
        except torch.OutOfMemoryError:  # that says nothing of the kernel, which is checked again next time
            raise
        except Exception as failure:  # it does not compile for this GPU, or needs more than the GPU has
            self._reject(case, f"does not run here ({type(failure).__name__}: {str(failure)[-300:]})")
            return expected
        if error <= _TOLERANCE:
            self.passed[case] = True
            return result
        self._reject(case, f"differs from the reference by {error:.3g}")
        return expected

    def _reject(self, case: Case, reason: str) -> None:
        self.slow_paths.report(
            f"The GPU kernel for {case[0]} {reason}. The reference path takes its place, without CUDA graphs."
        )
        self.passed[case] = False


class TritonLinear(reference.Linear):
    def __init__(self, weight: Weight, bias: Tensor | None, kernels: TritonKernels) -> None:
        super().__init__(weight, bias)
        self.kernels = kernels
        self.label = f"{type(weight).__name__} of {weight.shape}"
        self.set_weight(weight)

    def set_weight(self, weight: Weight) -> None:
        self.stored = weight
        self.operand = operand_of(weight)

    def can_merge(self, other: "TritonLinear") -> bool:
        return self.stored.can_join(other.stored) and (self.bias is None) == (other.bias is None)

    def forward(self, x: Tensor) -> Tensor:
        operand = self.operand
        if operand is None:
            return super().forward(x)
        rows = x.reshape(-1, x.shape[-1])

        def fast() -> Tensor:
            out = multiply(rows, operand).view(*x.shape[:-1], -1)
            return out if self.bias is None else out.add_(self.bias)

        config = launch_config(operand.layout, rows.shape[0])
        case = (self.label, operand.layout, operand.zeros is None, tuple(config.values()))
        return self.kernels.checked(case, fast, slow=partial(super().forward, x))


class TritonExperts:
    """This rank's SiLU-gated experts, with one launch for each of gate, up and down."""

    def __init__(
        self, kernels: TritonKernels, gate: Stack, up: Stack, down: Stack, first_expert: int, one_by_one: RunExperts
    ) -> None:
        self.kernels = kernels
        self.gate = gate
        self.up = up
        self.down = down
        self.first_expert = first_expert
        self.one_by_one = one_by_one
        self.expert_count = len(gate.operands)
        self.layouts = tuple(stack.operands[0].layout for stack in (gate, up, down))
        self.allow_gemv = all(layout.group_size for layout in self.layouts)

    def __call__(self, hidden: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        tokens = tokens_per_expert(topk_ids, self.expert_count, self.allow_gemv)
        config = launch_config(self.layouts[0], tokens)
        return self.kernels.checked(
            case=("experts", self.layouts, tuple(config.values())),
            fast=partial(self._fused, hidden, topk_ids, topk_weights),
            slow=partial(self.one_by_one, hidden, topk_ids, topk_weights),
        )

    def _fused(self, hidden: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        local_ids = topk_ids - self.first_expert if self.first_expert else topk_ids
        routing = Routing(local_ids, self.expert_count, self.allow_gemv)
        intermediate = silu(self.gate.multiply(hidden, routing)) * self.up.multiply(hidden, routing)
        outputs = self.down.multiply(intermediate, routing).unflatten(0, topk_ids.shape)
        del intermediate
        return (outputs * topk_weights[..., None]).sum(1).to(hidden.dtype)


class TritonBlock:
    """A transformer block in eleven launches, where transformers' code takes about forty."""

    def __init__(self, kernels: TritonKernels, plain: PlainBlock) -> None:
        self.kernels = kernels
        self.plain = plain
        qkv_layers, out_layers = plain.attention
        self.qkv = kernels.merge(qkv_layers)
        self.out = kernels.merge(out_layers)
        self.mlp = _mlp(kernels, plain.mlp)

    def __call__(
        self, hidden: Tensor, cos: Tensor, sin: Tensor, params: AttentionParams, cache: KVCache, metadata: BatchMetadata
    ) -> Tensor:
        plain = self.plain
        with torch.cuda.device_of(hidden):
            x, normed = add_rms_norm(hidden[0].contiguous(), plain.attention_norm)
            query = rope_and_cache(self.qkv(normed), plain.query_norm, plain.key_norm, cos, sin, cache, metadata)
            attended = self.kernels.attend_to_cache(query, query.shape[-1], params, cache, metadata)
            x, normed = add_rms_norm(x, plain.mlp_norm, added=self.out(attended.flatten(1)), multiplier=plain.residual)
            return torch.add(x, self.mlp(normed), alpha=plain.residual)[None]


def _mlp(kernels: TritonKernels, mlp: Stages | MoE) -> Layer:
    if isinstance(mlp, MoE):
        module = mlp.module
        return lambda x: module(x[None])[0]
    gate_up_layers, down_layers = mlp
    gate_up = kernels.merge(gate_up_layers)
    down = kernels.merge(down_layers)
    return lambda x: down(silu_and_mul(gate_up(x)))


def _stack(layers: list[nn.Module]) -> Stack | None:
    operands: list[Operand] = []
    for layer in layers:
        operand = getattr(layer, "operand", None)
        if operand is None or layer.bias is not None:  # the experts' kernels add no bias
            return None
        operands.append(operand)
    return Stack.of(operands)
