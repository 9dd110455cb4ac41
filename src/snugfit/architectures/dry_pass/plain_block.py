"""Tells whether a block computes just what the fused kernels do, by working their formula out beside it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, linear, silu

from snugfit.architectures.dry_pass.paged_attention import attend
from snugfit.architectures.dry_pass.trace import Call, is_close
from snugfit.architectures.spec import AttentionSpec, BlockSpec, MoESpec, PlainBlockSpec

_QKV = tuple[Tensor, Tensor, Tensor]
_TOLERANCE = 1e-4
_ACTIVATION_TOLERANCE = 1e-5


def norm_epsilon(norm: Any) -> float | None:
    return getattr(norm, "variance_epsilon", None) or getattr(norm, "eps", None)


def plain_block_of(block: Any, call: Call, spec: BlockSpec, qkv: _QKV) -> PlainBlockSpec | None:
    """`qkv` are what the block gave its attention function in `call`, whose tokens are one whole sequence."""
    plain = _guess_modules(block, call, spec)
    if plain is None:
        return None
    for candidate in _variants(plain):
        try:
            if _agrees(block, call, spec, candidate, qkv):
                return candidate
        except RuntimeError:  # its shapes are not those of the formula
            return None
    return None


def _variants(plain: PlainBlockSpec) -> Iterator[PlainBlockSpec]:
    """What the names of the modules do not tell, the most common first."""
    for norm_offset in (0.0, 1.0):
        variant = replace(plain, norm_offset=norm_offset)
        yield variant
        yield replace(variant, renormalizes=False) if plain.router else replace(variant, is_gelu=True)


def _guess_modules(block: Any, call: Call, spec: BlockSpec) -> PlainBlockSpec | None:
    """Names the modules by the order of their calls."""
    cos_sin = call.kwargs.get("position_embeddings")
    if not isinstance(cos_sin, tuple) or spec.mixers or spec.output_length is not None:
        return None
    (attention,) = spec.attentions
    if attention.mla or attention.kv_source is not None or attention.value_dim != attention.head_dim:
        return None
    sinks = f"{attention.name}.sinks" if attention.has_sinks else None
    if sinks and sinks not in dict(block.named_parameters()):
        return None

    names = [inner.name.removeprefix(f"{call.name}.") for inner in call.walk()][1:]
    norms = [name for name in names if _weight_ndim(block, name) == 1 and norm_epsilon(block.get_submodule(name))]
    matrices = [name for name in names if _weight_ndim(block, name) == 2]
    in_attention = [name for name in matrices if name.startswith(f"{attention.name}.")]
    in_mlp = [name for name in matrices if name not in in_attention]
    qk_norms = [name for name in norms if name.startswith(f"{attention.name}.")]
    norms = [name for name in norms if name not in qk_norms]
    has_sandwich_norms = len(norms) == 4 and not spec.moe
    if (len(norms) != 2 and not has_sandwich_norms) or len(qk_norms) not in (0, 2) or len(in_attention) not in (2, 4):
        return None
    if len(in_mlp) not in ((1,) if spec.moe else (2, 3)) or (spec.moe and not spec.moe.is_plain):
        return None
    if spec.moe and "." not in spec.moe.name:  # the kernels call one module that holds the router and the experts
        return None
    linears = in_attention if spec.moe else matrices
    if any(type(block.get_submodule(name)) is not nn.Linear for name in linears):
        return None

    return PlainBlockSpec(
        attention_norm=norms[0],
        query_norm=qk_norms[0] if qk_norms else None,
        key_norm=qk_norms[1] if qk_norms else None,
        mlp_norm=norms[2] if has_sandwich_norms else norms[1],
        qkv=tuple(in_attention[:-1]),
        out=in_attention[-1],
        gate_up=tuple(in_mlp[:-1]),
        down=None if spec.moe else in_mlp[-1],
        router=in_mlp[0] if spec.moe else None,
        renormalizes=True,
        residual=float(getattr(block, "residual_multiplier", 1.0)),
        rotary_dim=cos_sin[0].shape[-1],
        attention_output_norm=norms[1] if has_sandwich_norms else None,
        mlp_output_norm=norms[3] if has_sandwich_norms else None,
        sinks=sinks,
    )


def _weight_ndim(block: Any, name: str) -> int | None:
    weight = block.get_submodule(name)._parameters.get("weight")
    return None if weight is None else weight.ndim


def _agrees(block: Any, call: Call, spec: BlockSpec, plain: PlainBlockSpec, qkv: _QKV) -> bool:
    """Compares each stage, since an error in a small term would be lost in the block's output."""
    (attention,) = spec.attentions
    calls = {inner.name.removeprefix(f"{call.name}."): inner for inner in call.walk()}
    if plain.is_gelu and not any(_is_gelu_with_tanh(module) for module in block.modules()):
        return False
    expected_qkv = _queries_keys_values(block, plain, attention, call.input, *call.kwargs["position_embeddings"])
    if not all(is_close(actual, expected, _TOLERANCE) for actual, expected in zip(qkv, expected_qkv, strict=True)):
        return False

    attended = attend(attention, *qkv, sinks=block.get_parameter(plain.sinks) if plain.sinks else None)
    added = block.get_submodule(plain.out)(attended.flatten(2))
    hidden = call.input + plain.residual * _rms_norm(block, plain, plain.attention_output_norm, added)
    if not is_close(calls[plain.mlp_norm].input, hidden, _TOLERANCE):
        return False

    x = _rms_norm(block, plain, plain.mlp_norm, hidden)
    if spec.moe:
        added = _moe(block, plain, spec.moe, x[0])[None]
    else:
        gate, up = _project(block, plain.gate_up, x).chunk(2, -1)
        gate = gelu(gate, approximate="tanh") if plain.is_gelu else silu(gate)
        added = _rms_norm(block, plain, plain.mlp_output_norm, block.get_submodule(plain.down)(gate * up))
    return is_close(call.output, hidden + plain.residual * added, _TOLERANCE)


def _is_gelu_with_tanh(module: nn.Module) -> bool:
    """The exact GELU differs only on small inputs, of which the dry pass has few."""
    if type(module).__module__ not in ("transformers.activations", "torch.nn.modules.activation"):
        return False
    x = torch.linspace(-3, 3, 13, device="cpu")
    return is_close(module(x), gelu(x, approximate="tanh"), _ACTIVATION_TOLERANCE)


def _queries_keys_values(
    block: Any, plain: PlainBlockSpec, attention: AttentionSpec, hidden: Tensor, cos: Tensor, sin: Tensor
) -> list[Tensor]:
    x = _rms_norm(block, plain, plain.attention_norm, hidden)
    heads = _project(block, plain.qkv, x).unflatten(-1, (-1, attention.head_dim)).transpose(1, 2)
    query, key, value = heads.split([attention.num_heads, attention.num_kv_heads, attention.num_kv_heads], 1)
    query = _rms_norm(block, plain, plain.query_norm, query)
    key = _rms_norm(block, plain, plain.key_norm, key)
    return [_rotate(query, cos, sin), _rotate(key, cos, sin), value]


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = cos.shape[-1] // 2
    first, second, rest = x.split([half, half, x.shape[-1] - 2 * half], -1)
    cos = cos[:, None, :, :half]
    sin = sin[:, None, :, :half]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)


def _moe(block: Any, plain: PlainBlockSpec, moe: MoESpec, x: Tensor) -> Tensor:
    probabilities = linear(x, block.get_submodule(plain.router).weight).softmax(-1)
    topk_weights, topk_ids = probabilities.topk(moe.top_k)
    if plain.renormalizes:
        topk_weights = topk_weights / topk_weights.sum(-1, keepdim=True)
    return block.get_submodule(moe.name)(x, topk_ids, topk_weights)


def _project(block: Any, names: tuple[str, ...], x: Tensor) -> Tensor:
    return torch.cat([block.get_submodule(name)(x) for name in names], -1)


def _rms_norm(block: Any, plain: PlainBlockSpec, name: str | None, x: Tensor) -> Tensor:
    if name is None:
        return x
    norm = block.get_submodule(name)
    return nn.functional.rms_norm(x, x.shape[-1:], norm.weight + plain.norm_offset, norm_epsilon(norm))
