"""Replaces a plain block by one native call, after checking that the two agree."""

import logging
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.kernels.cpu import CpuKernels, PackedBlock, PackedLinear
from snugfit.kernels.interface import AttentionSettings, LayerCache, Span, Step
from snugfit.model.attention import PagedSequences
from snugfit.model.devices import moved
from snugfit.model.rotary import Rotary
from snugfit.model.skeleton import Skeleton

log = logging.getLogger(__name__)

_NORMS = ("input_layernorm", "self_attn.q_norm", "self_attn.k_norm", "post_attention_layernorm")
_PROBE_TOKENS = 5
# The two round the same activations to int8, but a last-bit difference can flip a rounding.
_TOLERANCE = 0.03


class FusedBlock(nn.Module):
    def __init__(self, packed: PackedBlock, settings: AttentionSettings) -> None:
        super().__init__()
        self.packed, self.settings = packed, settings

    def forward(
        self, hidden: Tensor, *, position_embeddings: tuple[Tensor, Tensor], sequences: PagedSequences, **_: Any
    ) -> Tensor:
        return self.packed(hidden, *position_embeddings, self.settings, sequences.cache, sequences.step)


class _Probe(PagedSequences):
    """Notes the settings that a block asks for, which no config states reliably."""

    settings: AttentionSettings

    def attend(self, query: Tensor, key: Tensor, value: Tensor, settings: AttentionSettings) -> Tensor:
        self.settings = settings
        return super().attend(query, key, value, settings)


def fuse(
    block: nn.Module, index: int, skeleton: Skeleton, kernels: CpuKernels, rotary: Rotary, cache: LayerCache
) -> nn.Module:
    """The fused block, or `block` itself where it has another shape."""
    if not skeleton.family.plain_block or skeleton.config.hidden_act != "silu":
        return block
    modules: dict[str, Any] = dict(block.named_modules())
    stages = [[modules.get(f"{name}.here", modules[name]) for name in stage] for stage in skeleton.family.stages]
    if not all(isinstance(layer, PackedLinear) for stage in stages for layer in stage):
        return block

    hidden = torch.randn(
        1, _PROBE_TOKENS, skeleton.config.hidden_size, generator=torch.Generator().manual_seed(index), device="cpu"
    )
    step = Step([Span(0, _PROBE_TOKENS, [0])], hidden.device)
    probe = _Probe(kernels, cache, step)
    arguments = {
        "position_embeddings": moved(
            rotary.angles([(step.spans[0], _PROBE_TOKENS)], None), hidden.device, hidden.dtype
        ),
        "sequences": probe,
    }
    expected = block(hidden, **arguments)

    norms = [(modules[name].weight, modules[name].variance_epsilon) if name in modules else None for name in _NORMS]
    fused = FusedBlock(PackedBlock(kernels, norms, stages), probe.settings)
    if (fused(hidden.clone(), **arguments) - expected).norm() <= _TOLERANCE * (expected - hidden).norm():
        return fused
    log.warning("%s runs unfused and slower: the fused block gave another result.", skeleton.block_names[index])
    return block
