"""A plain block as two native calls, one for each sublayer. They hold only addresses, and check no shape."""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from snugfit.kernels import _native
from snugfit.kernels.cpu.arguments import LayerAttention, float_rows, is_native_cache, native_metadata, state_addresses
from snugfit.kernels.cpu.layers import PackedExperts, PackedLinear, matrices_of
from snugfit.kernels.interface import AttentionParams, BatchMetadata, KVCache
from snugfit.kernels.sublayers import MLA, MLP, DeltaNet, MoE, Norm, PlainBlock, Residual, SelfAttention


def is_packed(plain: PlainBlock) -> bool:
    mixer = plain.mixer
    layers = [*(mixer.qkv if isinstance(mixer, SelfAttention) else mixer.inputs), mixer.out]
    if isinstance(mixer, MLA):
        layers += mixer.query_up
    if isinstance(plain.mlp, MoE) and not isinstance(plain.mlp.experts, PackedExperts):
        return False
    mlp = plain.mlp.shared if isinstance(plain.mlp, MoE) else plain.mlp
    if mlp:
        layers += [*mlp.gate_up, mlp.down]
    return all(isinstance(layer, PackedLinear) for layer in layers)


class _PackedBlock:
    def __init__(self, cpu: _native.Cpu, plain: PlainBlock) -> None:
        self.cpu = cpu
        self.hidden_size = len(plain.mlp_residual.input_norm.weight)
        self._kept_alive: list[object] = [plain]
        residual = _native_residual(plain.mlp_residual)
        self.mlp: _native.DenseMLP | _native.SparseMLP
        if isinstance(plain.mlp, MoE):
            self.mlp = self._sparse_mlp(residual, plain.mlp)
        else:
            self.mlp = _native.DenseMLP(residual, _native_mlp(plain.mlp))

    def _address(self, weight: Tensor | None, width: int) -> int:
        if weight is None:
            return 0
        weight = float_rows(weight, width)
        self._kept_alive.append(weight)
        return weight.data_ptr()

    def _sparse_mlp(self, residual: _native.Residual, moe: MoE) -> _native.SparseMLP:
        assert isinstance(moe.experts, PackedExperts)
        experts = moe.experts.native_experts
        router = _native.Router(
            experts=len(experts),
            top_k=moe.router.top_k,
            weight=self._address(moe.router.weight, self.hidden_size),
            shared_gate=self._address(moe.shared_gate, self.hidden_size),
            choice_bias=self._address(moe.router.choice_bias, len(experts)),
            is_sigmoid=moe.router.is_sigmoid,
            renormalizes=moe.router.renormalizes,
            multiplier=moe.router.multiplier,
            groups=moe.router.groups,
            top_groups=moe.router.top_groups,
        )
        if moe.shared:
            experts = [*experts, _native_mlp(moe.shared)]
        return _native.SparseMLP(residual, router, _native.MoE(experts))


class PackedBlock(_PackedBlock):
    """One with attention."""

    def __init__(self, cpu: _native.Cpu, plain: PlainBlock) -> None:
        super().__init__(cpu, plain)
        assert not isinstance(plain.mixer, DeltaNet)
        self.weights = plain.mixer
        self.attention: LayerAttention | None = None  # of the last call, which the next usually repeats
        residual = _native_residual(plain.mixer_residual)
        self.mixer: _native.MLA | _native.SelfAttention
        if isinstance(plain.mixer, MLA):
            self.mixer = self._mla(residual, plain.mixer)
        else:
            self.mixer = _native_self_attention(residual, plain.mixer)

    def __call__(
        self, hidden: Tensor, cos: Tensor, sin: Tensor, params: AttentionParams, cache: KVCache, metadata: BatchMetadata
    ) -> Tensor:
        """Updates `hidden` in place."""
        rotary_dim = cos.shape[-1]
        hidden = float_rows(hidden, self.hidden_size)
        cos = float_rows(cos, rotary_dim)
        sin = float_rows(sin, rotary_dim)
        attention = self.attention
        if attention is None or attention.params is not params or attention.cache() is not cache:
            attention = self._checked_attention(params, cache)
            self.attention = attention
        batch = native_metadata(metadata)
        address = hidden.data_ptr()
        self.mixer.forward(self.cpu, attention.native, batch, cos.data_ptr(), sin.data_ptr(), rotary_dim, address)
        self.mlp.forward(self.cpu, hidden.numel() // self.hidden_size, address)
        return hidden

    def _mla(self, residual: _native.Residual, mla: MLA) -> _native.MLA:
        _, rank, nope_dim = mla.to_keys.shape
        return _native.MLA(
            residual,
            inputs=matrices_of(mla.inputs),
            query_up=matrices_of(mla.query_up),
            out=matrices_of([mla.out]),
            query_norm=_native_norm(mla.query_norm),
            kv_norm=_native_norm(mla.kv_norm),
            to_keys=self._address(mla.to_keys, nope_dim),
            to_values=self._address(mla.to_values, rank),
            nope_dim=nope_dim,
            value_dim=mla.to_values.shape[1],
            is_interleaved=mla.is_interleaved,
        )

    def _checked_attention(self, params: AttentionParams, cache: KVCache) -> LayerAttention:
        if not is_native_cache(cache):
            raise ValueError("a fused block needs a contiguous bfloat16 or FP8 KV cache on the CPU")
        attention = LayerAttention(params, cache)
        weights: Any = self.weights
        if isinstance(self.weights, MLA):
            if (params.heads, attention.value_dim) != weights.to_keys.shape[:2] or not cache.is_mla:
                raise ValueError("the heads or the KV cache are not those of the block's MLA")
            return attention
        width = sum(layer.rows for layer in weights.qkv)
        if weights.has_gate:
            width -= weights.out.columns
        if attention.qkv_width != width:
            raise ValueError(f"the heads have {attention.qkv_width} elements, but the block projects {width}")
        return attention


class PackedDeltaNetBlock(_PackedBlock):
    def __init__(self, cpu: _native.Cpu, plain: PlainBlock) -> None:
        super().__init__(cpu, plain)
        delta_net = plain.mixer
        assert isinstance(delta_net, DeltaNet)
        self.conv_shape, self.state_shape = delta_net.state_shapes
        width, channels = delta_net.conv_weight.shape
        heads, _, value_dim = self.state_shape
        self.kept_widths = (channels + heads * (value_dim + 2), channels, heads, heads)
        self.mixer = _native.DeltaNet(
            _native_residual(plain.mixer_residual),
            inputs=matrices_of(delta_net.inputs),
            out=matrices_of([delta_net.out]),
            key_heads=delta_net.key_heads,
            key_dim=self.state_shape[1],
            conv_width=width,
            conv_weight=self._address(delta_net.conv_weight, channels),
            decay_rates=delta_net.decay_rates.tolist(),
            time_step_bias=delta_net.time_step_bias.tolist(),
            norm=_native_norm(delta_net.norm),
        )

    def __call__(
        self, hidden: Tensor, lengths: list[int], conv_states: list[Tensor], states: list[Tensor], keeps_inputs: bool
    ) -> tuple[Tensor, list[Tensor]]:
        hidden = float_rows(hidden, self.hidden_size)
        tokens = sum(lengths)
        if not tokens or hidden.numel() != tokens * self.hidden_size:
            raise ValueError(f"the sequences have {tokens} tokens, and the hidden states are {list(hidden.shape)}")
        conv_addresses = state_addresses(conv_states, *self.conv_shape)
        addresses = state_addresses(states, *self.state_shape)
        kept = [hidden.new_empty(tokens, width) for width in self.kept_widths] if keeps_inputs else []
        kept_addresses = [tensor.data_ptr() for tensor in kept]
        self.mixer.forward(self.cpu, lengths, conv_addresses, addresses, kept_addresses, hidden.data_ptr())
        self.mlp.forward(self.cpu, tokens, hidden.data_ptr())
        return hidden, self._as_inputs(*kept) if kept else []

    def _as_inputs(self, projected: Tensor, mixed: Tensor, decay: Tensor, beta: Tensor) -> list[Tensor]:
        heads, key_dim, value_dim = self.state_shape
        channels = mixed.shape[1]
        queries_and_keys, value = mixed.split([channels - heads * value_dim, heads * value_dim], 1)
        query, key = queries_and_keys.unflatten(1, (2, -1, key_dim)).unbind(1)
        return [projected[:, :channels], query, key, value.unflatten(1, (heads, value_dim)), decay, beta]


def _native_self_attention(residual: _native.Residual, attention: SelfAttention) -> _native.SelfAttention:
    return _native.SelfAttention(
        residual,
        qkv=matrices_of(attention.qkv),
        out=matrices_of([attention.out]),
        query_norm=_native_norm(attention.query_norm),
        key_norm=_native_norm(attention.key_norm),
        has_gate=attention.has_gate,
    )


def _native_mlp(mlp: MLP) -> _native.Expert:
    return _native.Expert(matrices_of(mlp.gate_up), matrices_of([mlp.down]), mlp.is_gelu)


def _native_residual(residual: Residual) -> _native.Residual:
    all_reduce = partial(_all_reduce_at, residual.all_reduce) if residual.all_reduce else None
    input_norm = _native_norm(residual.input_norm)
    return _native.Residual(input_norm, _native_norm(residual.output_norm), residual.multiplier, all_reduce)


def _all_reduce_at(all_reduce: Callable[[Tensor], Tensor], address: int, size: int) -> None:
    values = torch.frombuffer((ctypes.c_float * size).from_address(address), dtype=torch.float32)
    values.copy_(all_reduce(values))


def _native_norm(norm: Norm | None) -> _native.Norm:
    if norm is None:
        return _native.Norm(weight=[], epsilon=0)
    return _native.Norm(norm.weight.tolist(), norm.epsilon)
