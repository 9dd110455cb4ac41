"""A plain block: two sublayers, which each read through an RMS norm and add to the residual stream."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from snugfit.architectures.dry_pass.plain.attention import QKV, latent_attentions, self_attentions
from snugfit.architectures.dry_pass.plain.delta_net import delta_nets
from snugfit.architectures.dry_pass.plain.mlp import dense_mlps, moes
from snugfit.architectures.dry_pass.plain.modules import TOLERANCE, BlockModules, outside
from snugfit.architectures.dry_pass.trace import Call, is_close
from snugfit.architectures.plain_spec import PlainBlockSpec
from snugfit.architectures.spec import BlockSpec

_Forms = Iterator[tuple[Any, Tensor]]  # the specs that a sublayer may have, each with the output of its formula


def plain_block_of(block: Any, call: Call, spec: BlockSpec, attention_inputs: dict[str, QKV]) -> PlainBlockSpec | None:
    """The tokens of `call` are one whole sequence. `attention_inputs` are from that call, by name in the model."""
    if len(spec.attentions) + len(spec.mixers) != 1 or spec.output_length is not None:
        return None
    if spec.attentions and not isinstance(call.kwargs.get("position_embeddings"), tuple):
        return None
    for norm_offset in (0.0, 1.0):
        try:
            plain = _find(BlockModules(block, call, norm_offset), spec, attention_inputs)
        except Exception:  # its modules or shapes are not those of the formula
            return None
        if plain:
            return plain
    return None


def _find(modules: BlockModules, spec: BlockSpec, attention_inputs: dict[str, QKV]) -> PlainBlockSpec | None:
    """Compares each stage, since an error in a small term would be lost in the block's output."""
    call = modules.call
    mixer_name = (spec.attentions or spec.mixers)[0].name
    norms = outside(mixer_name, modules.norms())
    mixer_output_norm = None
    mlp_output_norm = None
    if len(norms) == 2:
        mixer_norm, mlp_norm = norms
    elif len(norms) == 4:
        mixer_norm, mixer_output_norm, mlp_norm, mlp_output_norm = norms
    else:
        return None
    multiplier = float(getattr(modules.block, "residual_multiplier", 1.0))

    def first_that_gives(expected: Tensor, forms: _Forms, hidden: Tensor, output_norm: str | None) -> Any:
        for form, output in forms:
            if is_close(expected, hidden + multiplier * modules.rms_norm(output_norm, output), TOLERANCE):
                return form
        return None

    hidden = modules.calls[mlp_norm].input
    mixers = _mixers(modules, spec, modules.rms_norm(mixer_norm, call.input), attention_inputs)
    mixer = first_that_gives(hidden, mixers, call.input, mixer_output_norm)
    if mixer is None:
        return None

    x = modules.rms_norm(mlp_norm, hidden)
    layers = outside(mixer_name, modules.matrices())
    mlps = moes(modules, spec.moe, layers, x) if spec.moe else dense_mlps(modules, layers, x)
    mlp = first_that_gives(call.output, mlps, hidden, mlp_output_norm)
    if mlp is None:
        return None
    return PlainBlockSpec(
        mixer=mixer,
        mlp=mlp,
        mixer_norm=mixer_norm,
        mlp_norm=mlp_norm,
        mixer_output_norm=mixer_output_norm,
        mlp_output_norm=mlp_output_norm,
        norm_offset=modules.norm_offset,
        residual_multiplier=multiplier,
        rotary_dim=call.kwargs["position_embeddings"][0].shape[-1] if spec.attentions else 0,
    )


def _mixers(modules: BlockModules, spec: BlockSpec, x: Tensor, attention_inputs: dict[str, QKV]) -> _Forms:
    for mixer in spec.mixers:
        if mixer.has_kernels:
            yield from delta_nets(modules, mixer, x)
    for attention in spec.attentions:
        if attention.kv_source is None:
            forms = latent_attentions if attention.mla else self_attentions
            yield from forms(modules, attention, x, attention_inputs[f"{modules.call.name}.{attention.name}"])
