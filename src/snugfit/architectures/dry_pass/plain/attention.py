"""The forms of attention that have a fused kernel. Each that gives the module's own heads comes with its output."""

from collections.abc import Iterator

import torch
from torch import Tensor

from snugfit.architectures.dry_pass.paged_attention import attend
from snugfit.architectures.dry_pass.plain.modules import TOLERANCE, BlockModules, inside
from snugfit.architectures.dry_pass.trace import is_close
from snugfit.architectures.plain_spec import PlainMLASpec, SelfAttentionSpec
from snugfit.architectures.spec import AttentionSpec

QKV = tuple[Tensor, Tensor, Tensor]  # what a module gave its attention function


def self_attentions(
    modules: BlockModules, attention: AttentionSpec, x: Tensor, qkv: QKV
) -> Iterator[tuple[SelfAttentionSpec, Tensor]]:
    layers = inside(attention.name, modules.matrices())
    norms = inside(attention.name, modules.norms())
    if len(layers) not in (2, 4) or len(norms) not in (0, 2) or not modules.are_linear(layers):
        return
    sinks = f"{attention.name}.sinks" if attention.has_sinks else None
    if attention.value_dim != attention.head_dim or (sinks and sinks not in dict(modules.block.named_parameters())):
        return

    heads = _heads(modules.project(layers[:-1], x), attention.head_dim)
    num_kv_heads = attention.num_kv_heads
    query, key, value = heads.split([heads.shape[1] - 2 * num_kv_heads, num_kv_heads, num_kv_heads], 1)
    gate = None
    if query.shape[1] == 2 * attention.num_heads:
        query, gate = query.unflatten(1, (-1, 2)).unbind(2)
    query_norm, key_norm = norms or (None, None)
    query = _rotate(modules, modules.rms_norm(query_norm, query))
    key = _rotate(modules, modules.rms_norm(key_norm, key))
    if not _are_close(qkv, (query, key, value)):
        return

    attended = attend(attention, *qkv, sinks=modules.block.get_parameter(sinks) if sinks else None)
    if gate is not None:
        attended = attended * gate.transpose(1, 2).sigmoid()
    spec = SelfAttentionSpec(tuple(layers[:-1]), layers[-1], query_norm, key_norm, sinks, has_gate=gate is not None)
    yield spec, modules[spec.out](attended.flatten(2))


def latent_attentions(
    modules: BlockModules, attention: AttentionSpec, x: Tensor, qkv: QKV
) -> Iterator[tuple[PlainMLASpec, Tensor]]:
    assert attention.mla
    layers = inside(attention.name, modules.matrices())
    norms = inside(attention.name, modules.norms())
    if (len(layers), len(norms)) not in ((4, 1), (5, 2)) or not modules.are_linear(layers) or attention.has_sinks:
        return
    query_in, *_, kv_in, kv_up, out = layers
    query_norm = norms[0] if len(norms) == 2 else None
    query_up = layers[1] if query_norm else None
    rope_dim = attention.mla.qk_rope_head_dim
    nope_dim = attention.head_dim - rope_dim
    if modules.call.kwargs["position_embeddings"][0].shape[-1] != rope_dim:
        return

    query = modules[query_in](x)
    if query_up:
        query = modules[query_up](modules.rms_norm(query_norm, query))
    query_nope, query_rope = _heads(query, attention.head_dim).split([nope_dim, rope_dim], -1)
    compressed_kv, key_rope = modules[kv_in](x).split([attention.mla.kv_lora_rank, rope_dim], -1)
    expanded = _heads(modules[kv_up](modules.rms_norm(norms[-1], compressed_kv)), nope_dim + attention.value_dim)
    key_nope, value = expanded.split([nope_dim, attention.value_dim], -1)
    key_rope = key_rope[:, None].expand_as(query_rope)

    for is_interleaved in (True, False):
        query = torch.cat([query_nope, _rotate(modules, query_rope, is_interleaved)], -1)
        key = torch.cat([key_nope, _rotate(modules, key_rope, is_interleaved)], -1)
        if _are_close(qkv, (query, key, value)):
            spec = PlainMLASpec((query_in, kv_in), query_norm, query_up, norms[-1], kv_up, out, is_interleaved)
            yield spec, modules[out](attend(attention, *qkv, sinks=None).flatten(2))


def _heads(x: Tensor, dim: int) -> Tensor:
    return x.unflatten(-1, (-1, dim)).transpose(1, 2)


def _rotate(modules: BlockModules, x: Tensor, is_interleaved: bool = False) -> Tensor:
    cos, sin = modules.call.kwargs["position_embeddings"]
    if is_interleaved:
        x = torch.cat([x[..., 0::2], x[..., 1::2]], -1)
    half = cos.shape[-1] // 2
    first, second, rest = x.split([half, half, x.shape[-1] - 2 * half], -1)
    cos = cos[:, None, :, :half]
    sin = sin[:, None, :, :half]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)


def _are_close(actual: QKV, expected: QKV) -> bool:
    return all(is_close(a, b, TOLERANCE) for a, b in zip(actual, expected, strict=True))
