"""The gated delta net that has a fused kernel: one with a layer of its own for each kind of input, as Qwen3.5 has."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.functional import conv1d, rms_norm, silu, softplus

from snugfit.architectures.batched_mixers import l2_normalized
from snugfit.architectures.dry_pass.plain.modules import BlockModules, inside, norm_epsilon
from snugfit.architectures.plain_spec import DeltaNetSpec
from snugfit.architectures.spec import MixerSpec


def delta_nets(modules: BlockModules, mixer: MixerSpec, x: Tensor) -> Iterator[tuple[DeltaNetSpec, Tensor]]:
    """Yields it with its output, if the mixer has its modules."""
    module = modules[mixer.name]
    layers = inside(mixer.name, modules.matrices())
    norms = inside(mixer.name, modules.norms())
    convs = [name for name, child in module.named_children() if isinstance(child, nn.Conv1d) and child.bias is None]
    if (len(layers), len(norms), len(convs)) != (5, 1, 1) or not modules.are_linear(layers):
        return
    if not all(hasattr(module, name) for name in ("A_log", "dt_bias", "num_k_heads")):
        return
    spec = DeltaNetSpec(
        inputs=tuple(layers[:-1]),
        out=layers[-1],
        conv=f"{mixer.name}.{convs[0]}",
        log_decay_rates=f"{mixer.name}.A_log",
        time_step_bias=f"{mixer.name}.dt_bias",
        norm=norms[0],
        key_heads=module.num_k_heads,
    )
    yield spec, _output(modules, spec, x[0])[None]


def _output(modules: BlockModules, spec: DeltaNetSpec, x: Tensor) -> Tensor:
    qkv, gate, beta_logits, time_steps = (modules[name](x) for name in spec.inputs)
    conv_weight = modules[spec.conv].weight
    channels, _, width = conv_weight.shape
    mixed = silu(conv1d(qkv.T, conv_weight, padding=width - 1, groups=channels)[:, : len(x)].T)
    value_width = gate.shape[-1]
    key_width = (channels - value_width) // 2
    query, key, value = mixed.split([key_width, key_width, value_width], -1)

    heads = beta_logits.shape[-1]
    query = l2_normalized(query.unflatten(1, (spec.key_heads, -1))).repeat_interleave(heads // spec.key_heads, 1)
    key = l2_normalized(key.unflatten(1, (spec.key_heads, -1))).repeat_interleave(heads // spec.key_heads, 1)
    decay_rates = modules.block.get_parameter(spec.log_decay_rates).exp()
    decay = torch.exp(-decay_rates * softplus(time_steps + modules.block.get_parameter(spec.time_step_bias)))
    query = query * query.shape[-1] ** -0.5
    outputs = _delta_rule(query, key, value.unflatten(1, (heads, -1)), decay, beta_logits.sigmoid())

    norm = modules[spec.norm]
    outputs = rms_norm(outputs, outputs.shape[-1:], norm.weight, norm_epsilon(norm))
    return modules[spec.out](outputs.flatten(1) * silu(gate))


def _delta_rule(query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
    """All begin with [tokens, heads]."""
    state = key.new_zeros(*key.shape[1:], value.shape[-1])
    outputs = []
    for token in range(len(key)):
        state = state * decay[token, :, None, None]
        update = (value[token, :, None] - key[token, :, None] @ state) * beta[token, :, None, None]
        state = state + key[token, :, :, None] * update
        outputs.append((query[token, :, None] @ state)[:, 0])
    return torch.stack(outputs)
