"""Gathers the weights of a loaded plain block for a fused kernel."""

from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from torch import nn

from snugfit.architectures.dry_pass.plain.modules import norm_epsilon
from snugfit.architectures.plain_spec import (
    DeltaNetSpec,
    MLPSpec,
    PlainBlockSpec,
    PlainMLASpec,
    PlainMoESpec,
    SelfAttentionSpec,
)
from snugfit.architectures.spec import MoESpec
from snugfit.kernels.sublayers import MLA, MLP, DeltaNet, MoE, Norm, PlainBlock, Residual, Router, SelfAttention
from snugfit.model.parallel import RowParallelLinear
from snugfit.model.resident import ResidentLoader


def local_layer(layer: nn.Module) -> Any:
    """The layer without its sum over ranks. Of one that may be prefetched to a GPU, it is the one on the host."""
    if isinstance(layer, RowParallelLinear):
        layer = layer.layer
    return getattr(layer, "host_layer", layer)


@dataclass(frozen=True)
class PlainWeights:
    block: nn.Module
    plain: PlainBlockSpec
    moe: MoESpec | None
    loader: ResidentLoader

    def gather(self) -> PlainBlock:
        plain = self.plain
        mixer_residual = self._residual(plain.mixer_norm, plain.mixer_output_norm, self._is_sharded(plain.mixer.out))
        mlp: MLP | MoE
        if isinstance(plain.mlp, PlainMoESpec):
            mlp = self._moe(plain.mlp)
            is_sharded = self.loader.shard_plan.tp_size > 1
        else:
            mlp = self._mlp(plain.mlp)
            is_sharded = self._is_sharded(plain.mlp.down)
        mlp_residual = self._residual(plain.mlp_norm, plain.mlp_output_norm, is_sharded)
        return PlainBlock(mixer_residual, self._mixer(), mlp_residual, mlp, plain.is_llama_like)

    def _mixer(self) -> SelfAttention | MLA | DeltaNet:
        spec = self.plain.mixer
        if isinstance(spec, SelfAttentionSpec):
            return self._self_attention(spec)
        if isinstance(spec, PlainMLASpec):
            return self._mla(spec)
        return self._delta_net(spec)

    def _self_attention(self, spec: SelfAttentionSpec) -> SelfAttention:
        return SelfAttention(
            qkv=[self._layer(name) for name in spec.qkv],
            out=self._layer(spec.out),
            query_norm=self._optional_norm(spec.query_norm),
            key_norm=self._optional_norm(spec.key_norm),
            has_gate=spec.has_gate,
        )

    def _mla(self, spec: PlainMLASpec) -> MLA:
        absorbed = self._get(spec.kv_up)
        return MLA(
            inputs=[self._layer(name) for name in spec.inputs],
            query_up=[self._layer(spec.query_up)] if spec.query_up else [],
            out=self._layer(spec.out),
            query_norm=self._optional_norm(spec.query_norm),
            kv_norm=self._norm(spec.kv_norm),
            to_keys=absorbed.to_keys,
            to_values=absorbed.to_values,
            is_interleaved=spec.is_interleaved,
        )

    def _delta_net(self, spec: DeltaNetSpec) -> DeltaNet:
        norm = self._get(spec.norm)
        return DeltaNet(
            inputs=[self._layer(name) for name in spec.inputs],
            out=self._layer(spec.out),
            key_heads=spec.key_heads,
            conv_weight=self._get(spec.conv).weight.squeeze(1).T.contiguous(),
            decay_rates=self._get(spec.log_decay_rates).exp(),
            time_step_bias=self._get(spec.time_step_bias),
            norm=Norm(norm.weight, norm_epsilon(norm) or 0.0),
        )

    def _mlp(self, spec: MLPSpec) -> MLP:
        return MLP([self._layer(name) for name in spec.gate_up], self._layer(spec.down), spec.is_gelu)

    def _moe(self, spec: PlainMoESpec) -> MoE:
        assert self.moe
        router = Router(
            weight=self._get(spec.router).weight,
            top_k=self.moe.top_k,
            renormalizes=spec.renormalizes,
            is_sigmoid=spec.is_sigmoid,
            choice_bias=self._get(spec.choice_bias) if spec.choice_bias else None,
            multiplier=spec.multiplier,
            groups=spec.groups,
            top_groups=spec.top_groups,
        )
        shared = self._mlp(spec.shared) if spec.shared else None
        shared_gate = self._get(spec.shared_gate).weight if spec.shared_gate else None
        module = self._get(self.moe.name.rpartition(".")[0])
        return MoE(module, self._get(self.moe.name).fused, router, shared, shared_gate)

    def _residual(self, input_norm: str, output_norm: str | None, is_sharded: bool) -> Residual:
        return Residual(
            input_norm=self._norm(input_norm),
            output_norm=self._optional_norm(output_norm),
            multiplier=self.plain.residual_multiplier,
            all_reduce=self.loader.collectives.all_reduce if is_sharded else None,
        )

    def _norm(self, name: str) -> Norm:
        module = self._get(name)
        offset = self.plain.norm_offset
        return Norm(module.weight + offset if offset else module.weight, norm_epsilon(module) or 0.0)

    def _optional_norm(self, name: str | None) -> Norm | None:
        return self._norm(name) if name else None

    def _is_sharded(self, layer: str) -> bool:
        return isinstance(self._get(layer), RowParallelLinear)

    def _layer(self, name: str) -> Any:
        return local_layer(self._get(name))

    def _get(self, name: str) -> Any:
        return attrgetter(name)(self.block)
