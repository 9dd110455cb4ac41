"""The Triton kernels behind the common interface. Each is compared with the reference as the model loads."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import triton
from torch import Tensor, nn

from snugfit.config.constants import PAGE_SIZE
from snugfit.kernels import reference, varlen
from snugfit.kernels.checks import PROBE_TOKENS, KernelChecks, probe
from snugfit.kernels.interface import (
    AttentionParams,
    BatchMetadata,
    Block,
    InputFormat,
    KVCache,
    RunExperts,
    Span,
    Stages,
)
from snugfit.kernels.sublayers import MLP, MoE, PlainBlock, Residual, SelfAttention
from snugfit.kernels.triton import attention
from snugfit.kernels.triton.layers import ExpertMatrices, Layer, Tiles, TritonExperts, TritonLinear, stack_of, tile_key
from snugfit.kernels.triton.matmul import launch_config, multiply
from snugfit.kernels.triton.mixers import TritonMixers
from snugfit.kernels.triton.operands import arranged, operand_of
from snugfit.kernels.triton.rows import add_rms_norm, rope_and_cache, silu_and_mul
from snugfit.kernels.triton.tuning import MIN_TUNED_ELEMENTS, Tuner
from snugfit.utils.slow_path_log import SlowPathLog
from snugfit.weights import DenseWeight, Weight

_PROBE_PAGES = [5, 0, 3, 1, 6, 2, 4]
_PROBE_QUERY_LENS = (1, attention.MAX_SPLIT_QUERY_LEN, 70)  # decode, draft tokens and prefill


class TritonKernels(reference.ReferenceKernels):
    name = "triton"
    can_fuse = True
    mixers = TritonMixers()

    def __init__(self, dtype: torch.dtype, slow_paths: SlowPathLog | None = None) -> None:
        super().__init__(dtype)
        self.dtype = dtype
        self.slow_paths = slow_paths or SlowPathLog()
        self.checks = KernelChecks(self.slow_paths)
        self.tuner = Tuner(self.slow_paths)
        self.tiles: Tiles = {}
        self.checks_ahead = not triton.knobs.runtime.interpret  # the interpreter is slow, and has nothing to compile
        self._probed: set[object] = set()

    @property
    def can_replay(self) -> bool:
        return self.checks.can_replay

    def pack(self, weight: Weight) -> Weight:
        packed = arranged(super().pack(weight))
        if not isinstance(packed, DenseWeight) and operand_of(packed) is None:
            self.slow_paths.report(
                f"Layers of shape {packed.shape} take the reference path: no Triton kernel reads them."
            )
        return packed

    def linear(self, weight: Weight, bias: Tensor | None) -> TritonLinear:
        return TritonLinear(weight, bias, self.checks, self.tiles)

    def allow_8bit_inputs(self, layer: nn.Module, inputs: InputFormat) -> None:
        if isinstance(layer, TritonLinear):
            layer.input_format = inputs

    def finish(self, block: nn.Module) -> None:
        layers = [module for module in block.modules() if isinstance(module, TritonLinear)]
        for owner in dict.fromkeys(layer.owner() or layer for layer in layers):
            if isinstance(owner, TritonExperts):
                self.finish_experts(owner)
            elif isinstance(owner, TritonLinear):
                self.finish_linear(owner)
        if any(layer.input_format and layer.product is None for layer in layers):
            self.slow_paths.report("Some layers use no 8-bit tensor cores: Triton's matmul takes 16-bit activations.")

    def finish_linear(self, layer: TritonLinear) -> None:
        """Tunes, compiles and checks each size of tile, so that no request waits for that."""
        operand = layer.operand
        if operand is None or not self._should_probe((operand.layout, operand.zeros is None)):
            return
        layout = operand.layout
        try:
            for tokens in PROBE_TOKENS:
                x = probe((tokens, layout.columns), self.dtype, operand.codes.device)
                if layout.rows * layout.columns >= MIN_TUNED_ELEMENTS:
                    with torch.cuda.device_of(x):
                        self.tiles[tile_key(layout, tokens)] = self.tuner.best(
                            key=(layout, operand.zeros is None, self.dtype),
                            default=launch_config(layout, tokens),
                            run=partial(multiply, x, operand),
                            expected=reference.Linear(layer.stored, None)(x),
                        )
                layer(x)
        except torch.OutOfMemoryError:
            self.slow_paths.report("Some Triton tiles are not tuned, and are checked at first use: memory was short.")

    def finish_experts(self, experts: TritonExperts) -> None:
        """Triton's experts were checked as they were fused."""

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
        form = (attention.layout_of(value_dim, params, cache), cache.keys.dtype, params.sinks is None)
        if self._should_probe(form):
            self._probe_attention(query.shape[1:], value_dim, params, cache)
        is_prefill = metadata.max_query_len > attention.MAX_SPLIT_QUERY_LEN
        paged = partial(
            self.checks.run,
            case=("attention", form, metadata.max_query_len == 1, is_prefill),
            fast=partial(attention.attend, query, value_dim, params, cache, metadata),
            slow=partial(reference.attend_to_cache, query, value_dim, params, cache, metadata),
            slow_replays=is_prefill,  # no graph holds a prefill
        )
        if not (
            is_prefill and varlen.runs_on(query.device) and varlen.takes(query, value_dim, params, cache, metadata)
        ):
            return paged()
        flash = partial(varlen.attend, query, params, cache, metadata)
        return self.checks.run(("flash attention", form), fast=flash, slow=paged, fallback="Triton's")

    def _probe_attention(
        self, query_shape: Sequence[int], value_dim: int, params: AttentionParams, like: KVCache
    ) -> None:
        """Checks each variant on a long sequence and a short one, since a warm-up has only one page."""
        kv_heads, _, dim, _ = like.keys.shape
        pages = len(_PROBE_PAGES)
        device = like.keys.device
        if like.is_mla:
            cache = KVCache.for_mla(pages, dim, like.values.shape[-1], like.keys.dtype, device)
        else:
            cache = KVCache.empty(kv_heads, pages, dim, like.keys.dtype, device)
        cache = replace(cache, scales=like.scales)
        for tensor in (cache.values, cache.keys):
            tensor.copy_(probe(tensor.shape, self.dtype, device))
        end = pages * PAGE_SIZE - 3
        for query_len in _PROBE_QUERY_LENS:
            metadata = BatchMetadata([Span(end - query_len, end, _PROBE_PAGES), Span(4, 5, [3])], device)
            query = probe((query_len + 1, *query_shape), self.dtype, device)
            self.attend_to_cache(query, value_dim, params, cache, metadata)

    def _should_probe(self, form: object) -> bool:
        """It is true once for each form."""
        if not self.checks_ahead or form in self._probed:
            return False
        self._probed.add(form)
        return True

    def experts(self, experts: Sequence[Stages], one_by_one: RunExperts) -> RunExperts | None:
        local_ids = [index for index, stages in enumerate(experts) if stages]
        if not local_ids:
            return None
        local_experts = [experts[index] for index in local_ids]
        layers: list[list[Any]] = [
            [gate_up[0] for gate_up, _ in local_experts],
            [gate_up[1] for gate_up, _ in local_experts],
            [down[0] for _, down in local_experts],
        ]
        stacks: list[ExpertMatrices] = [stack for stack in map(stack_of, layers) if stack]
        if len(stacks) < len(layers):
            return None
        return TritonExperts(self.checks, layers, stacks, first_expert=local_ids[0], one_by_one=one_by_one)

    def block(self, plain: PlainBlock) -> Block | None:
        return TritonBlock(self, plain) if plain.is_llama_like else None

    def merge(self, layers: Sequence[Any]) -> Layer:
        """Merges layers that read one input into one launch for each stretch of them that are alike."""
        stretches = [[layers[0]]]
        for previous, layer in pairwise(layers):
            if isinstance(previous, TritonLinear) and isinstance(layer, TritonLinear) and previous.can_merge(layer):
                stretches[-1].append(layer)
            else:
                stretches.append([layer])
        launches = [first.merged(others) if others else first for first, *others in stretches]
        if len(launches) == 1:
            return launches[0]
        self.slow_paths.report("Some layers that read one input are launched separately: they cannot be merged.")
        return lambda x: torch.cat([launch(x) for launch in launches], -1)


class TritonBlock:
    """A transformer block in eleven launches, where transformers' code takes about forty."""

    def __init__(self, kernels: TritonKernels, plain: PlainBlock) -> None:
        self.kernels = kernels
        self.plain = plain
        assert isinstance(plain.mixer, SelfAttention)
        self.attention = plain.mixer
        self.qkv = kernels.merge(plain.mixer.qkv)
        self.out = _summed(kernels.merge([plain.mixer.out]), plain.mixer_residual)
        self.mlp = _mlp(kernels, plain.mlp, plain.mlp_residual)

    def __call__(
        self, hidden: Tensor, cos: Tensor, sin: Tensor, params: AttentionParams, cache: KVCache, metadata: BatchMetadata
    ) -> Tensor:
        first = self.plain.mixer_residual
        second = self.plain.mlp_residual
        query_norm = self.attention.query_norm
        with torch.cuda.device_of(hidden):
            x, normed = add_rms_norm(hidden[0].contiguous(), first.input_norm)
            query = rope_and_cache(self.qkv(normed), query_norm, self.attention.key_norm, cos, sin, cache, metadata)
            attended = self.kernels.attend_to_cache(query, query.shape[-1], params, cache, metadata)
            added = self.out(attended.flatten(1))
            x, normed = add_rms_norm(x, second.input_norm, added=added, multiplier=first.multiplier)
            return torch.add(x, self.mlp(normed), alpha=second.multiplier)[None]


def _mlp(kernels: TritonKernels, mlp: MLP | MoE, residual: Residual) -> Layer:
    if isinstance(mlp, MoE):
        module = mlp.module  # its experts sum over the ranks themselves
        return lambda x: module(x[None])[0]
    gate_up = kernels.merge(mlp.gate_up)
    down = _summed(kernels.merge([mlp.down]), residual)
    return lambda x: down(silu_and_mul(gate_up(x)))


def _summed(layer: Layer, residual: Residual) -> Layer:
    all_reduce = residual.all_reduce
    return layer if all_reduce is None else lambda x: all_reduce(layer(x))
